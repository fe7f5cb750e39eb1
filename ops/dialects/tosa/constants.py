"""The data nodes, which give their operand as it is."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa.common import STORABLE, dialect
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import dtypes

dialect.add("identity", [Operand("input1", STORABLE)], composites.identity, "The input, unchanged.")
dialect.add("const", [Operand("values", STORABLE)], composites.identity, "A tensor that is written in the graph.")
dialect.add(
    "const_shape",
    [Operand("values", dtypes("int64"))],
    composites.identity,
    "Sizes or positions that are written in the graph. There may be none, as in the shape of a scalar.",
    shape=[rank_of("values", exactly=1)],
    example={"inputs": [{"dtype": "int64", "data": [2, 3]}]},
)
