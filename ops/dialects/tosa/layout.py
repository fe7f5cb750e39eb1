"""Rearranging tensors."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa.common import MOST_AXES, STORABLE, TENSOR, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import RankExceeded, ShapeMismatch
from tensorops.schemas.inputs import Ints

INPUT = Operand("input1", STORABLE)
WITH_AXES = [*TENSOR, rank_of("input1", at_least=1)]
MATRIX = {"dtype": "int32", "data": [[1, 2, 3], [4, 5, 6]]}


def _positive(name: str, operand: Array) -> list[int]:
    numbers = composites.vector(name, operand)
    if len(numbers) > MOST_AXES:
        raise RankExceeded(f"the result may have rank {MOST_AXES} at most, got rank {len(numbers)}")
    if any(number < 1 for number in numbers):
        raise ShapeMismatch(f"every number in {name} must be 1 or more; TOSA infers none, and has no empty tensors")
    return numbers


@dialect.op("reshape", [INPUT, known("shape")], example={"inputs": [MATRIX, [3, 2]]})
def reshape(x: Value, shape: Array) -> Value:
    """The same elements in another shape, whose sizes are all stated."""
    return prim.reshape(x, _positive("shape", shape))


@dialect.op("tile", [INPUT, known("multiples")], shape=WITH_AXES, example={"inputs": [MATRIX, [1, 2]]})
def tile(x: Value, multiples: Array) -> Value:
    """Repeat the whole tensor along each axis."""
    counts = _positive("multiples", multiples)
    if len(counts) != x.rank:
        raise ShapeMismatch(f"multiples needs one count for each of {x.rank} axes, got {len(counts)}")
    return composites.tiled(x, tuple(counts))


@dialect.op("transpose", [INPUT], shape=WITH_AXES, example={"inputs": [MATRIX], "attrs": {"perms": [1, 0]}})
def transpose(x: Value, *, perms: Ints) -> Value:
    """Put the axes in this order. None is counted from the end."""
    return composites.permuted(x, perms)
