"""Rearranging tensors."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite.common import MOST_AXES, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import sizes_of
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import rank_at_most
from tensorops.schemas.dtypes import Array

X = Operand("x")
MATRIX = [[1, 2, 3], [4, 5, 6]]


@dialect.op("reshape", [X, known("shape")], example={"inputs": [MATRIX, [3, -1]]})
def reshape(x: Value, shape: Array) -> Value:
    """The same elements in another shape. One size may be -1."""
    return prim.reshape(x, composites.vector("shape", shape))


@dialect.op("broadcast_to", [X, known("shape")], example={"inputs": [MATRIX, [2, 2, 3]]})
def broadcast_to(x: Value, shape: Array) -> Value:
    """Stretch size-1 and missing axes to a shape."""
    return prim.broadcast_to(x, sizes_of(composites.vector("shape", shape)))


@dialect.op("transpose", [X, known("perm")], shape=[rank_at_most(MOST_AXES)], example={"inputs": [MATRIX, [1, 0]]})
def transpose(x: Value, perm: Array) -> Value:
    """Put the axes in this order. Negative ones count from the end."""
    return prim.transpose(x, composites.vector("perm", perm))
