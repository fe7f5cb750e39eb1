"""Rearranging tensors."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.numpy.indexing import Subscript, getitem
from tensorops.ops.dialects.tflite.common import MATRIX, MOST_AXES, as_layers, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, sizes_of
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, known, sizes
from tensorops.ops.rules import one_element, rank_at_most
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.inputs import Int64
from tensorops.schemas.tensors import show
from tensorops.schemas.values import scalar_to_array

X = Operand("x")


@dialect.op("reshape", [X, sizes("shape")], example={"inputs": [MATRIX, [3, -1]]})
def reshape(x: Value, shape: Array) -> Value:
    """The same elements in another shape. One size may be -1."""
    return prim.reshape(x, composites.vector("shape", shape))


@dialect.op("broadcast_to", [X, sizes("shape")], example={"inputs": [MATRIX, [2, 2, 3]]})
def broadcast_to(x: Value, shape: Array) -> Value:
    """Stretch size-1 and missing axes to a shape."""
    return prim.broadcast_to(x, sizes_of(composites.vector("shape", shape)))


@dialect.op("transpose", [X, known("perm")], shape=[rank_at_most(MOST_AXES)], example={"inputs": [MATRIX, [1, 0]]})
def transpose(x: Value, perm: Array) -> Value:
    """Put the axes in this order. Negative ones count from the end."""
    return prim.transpose(x, composites.vector("perm", perm))


@as_layers.op(
    "pad",
    [Operand("input"), known("paddings"), Operand("constant_values", optional=True)],
    shape=[one_element("constant_values")],
    example={"inputs": [MATRIX, [[0, 1], [2, 0]]]},
)
def pad(x: Value, paddings: Array, fill: Value | None, *, output_zero_point: Int64 = 0) -> Value:
    """PAD and PADV2: lengthen each axis by a before and an after, with constant_values or else the zero point."""
    if paddings.shape != (x.rank, 2):
        raise ShapeMismatch(f"paddings needs shape [{x.rank}, 2], got {show(paddings.shape)}")
    zero = constant(scalar_to_array(output_zero_point, x.dtype) if output_zero_point else 0, x.dtype)
    for axis, amounts in enumerate(paddings.tolist()):
        before, after = sizes_of(amounts)
        x = padding.with_value(x, axis, before, after, fill or zero)
    return x


@as_layers.op("concatenation", [Operand("values", variadic=True)])
def concatenation(*values: Value, axis: int = 0, fused_activation_function: Literal["NONE"] = "NONE") -> Value:
    """Join along an axis. Quantised tensors must have one scale and zero point."""
    return prim.concat(values, axis)


Mask: TypeAlias = Annotated[int, Field(ge=-(2**31), lt=2**31)]


@as_layers.op(
    "strided_slice",
    [Operand("input"), known("begin"), sizes("end"), known("strides")],
    example={"inputs": [MATRIX, [0, 2], [2, 0], [1, -1]]},
)
def strided_slice(
    x: Value,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: Mask = 0,
    end_mask: Mask = 0,
    ellipsis_mask: Mask = 0,
    new_axis_mask: Mask = 0,
    shrink_axis_mask: Mask = 0,
    offset: bool = False,
) -> Value:
    """Python's subscript, with one bit of each mask for each of its entries.

    With offset, end is the distance from where the slice starts, whatever end_mask says, and must stay within the axis.
    """
    columns = [composites.vector(name, each) for name, each in (("begin", begin), ("end", end), ("strides", strides))]
    if len(set(map(len, columns))) > 1:
        raise ShapeMismatch("begin, end and strides need equal lengths")
    if offset and ellipsis_mask:
        raise InvalidValue("LiteRT has no defined result for offset with ellipsis_mask; give an entry for each axis")
    key: list[Subscript] = []
    for place, (start, stop, step) in enumerate(zip(*columns, strict=True)):
        if (ellipsis_mask | new_axis_mask) >> place & 1:
            key.append("..." if ellipsis_mask >> place & 1 else None)
        elif shrink_axis_mask >> place & 1:
            key.append(0 if begin_mask >> place & 1 else start)
        elif offset and step:
            size = x.shape[one_axis(place - key.count(None), x.rank)]
            key.append(_by_distance(size, None if begin_mask >> place & 1 else start, stop, step))
        else:
            key.append((None if begin_mask >> place & 1 else start, None if end_mask >> place & 1 else stop, step))
    return getitem(x, key=key)


def _by_distance(size: int, start: int | None, distance: int, step: int) -> Subscript:
    first = slice(start, None, step).indices(size)[0]
    if not (picked := range(first, first + distance, step)):
        return 0, 0, 1
    if not (0 <= first < size and 0 <= picked[-1] < size):
        raise ShapeMismatch(f"with offset, an end of {distance} from position {first} leaves an axis of size {size}")
    return first, None if picked.stop < 0 else picked.stop, step
