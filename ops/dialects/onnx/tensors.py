"""Making, reshaping, cutting and passing on tensors."""

from itertools import accumulate, pairwise
from math import prod
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.onnx.common import (
    INDEX,
    INT64,
    MATRIX,
    Count,
    DataType,
    dialect,
    distinct_axes,
    ints,
    within_rounding,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import broadcast_shapes, one_axis, sizes_of, some_axes
from tensorops.ops.ir.symbolic import is_symbolic
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, indices, known, sizes
from tensorops.ops.rules import Arguments, as_given, one_element, rank_of
from tensorops.schemas.dtypes import BOOL, FLOATS, Array, DType, dtypes
from tensorops.schemas.errors import DTypeMismatch, InvalidRequest, InvalidValue, ShapeMismatch
from tensorops.schemas.inputs import Int64, Ints
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import show
from tensorops.schemas.values import to_array

Padding: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
BlockOrder: TypeAlias = Literal["DCR", "CRD"]

DATA = Operand("data")

dialect.add("Identity", [Operand("input")], composites.identity, "The input, unchanged.")


@dialect.op("Constant", [Operand("value", optional=True)], example={"inputs": [], "attrs": {"value_ints": [1, 2]}})
def constant_(
    value: Value | None,
    *,
    value_float: float | None = None,
    value_floats: Annotated[list[float], Field(fail_fast=True)] | None = None,
    value_int: int | None = None,
    value_ints: Annotated[list[int], Field(fail_fast=True)] | None = None,
) -> Value:
    """A tensor given as `value`, or float32 or int64 values given by one of the attrs."""
    forms = [
        (value_float, DType.FLOAT32),
        (value_floats, DType.FLOAT32),
        (value_int, DType.INT64),
        (value_ints, DType.INT64),
    ]
    given = [(data, dtype) for data, dtype in forms if data is not None]
    if len(given) + (value is not None) != 1:
        raise InvalidRequest("needs exactly one of value, value_float, value_floats, value_int and value_ints")
    if value is not None:
        return value
    ((data, dtype),) = given
    return constant(to_array(data, dtype) if isinstance(data, list) else to_array([data], dtype).reshape(()), dtype)


@dialect.op(
    "ConstantOfShape",
    [sizes("input", INT64), Operand("value", optional=True)],
    shape=[one_element("value")],
    example={"inputs": [[2, 3]], "attrs": {"value": 7}},
)
def constant_of_shape(shape: Array, value: Value | None) -> Value:
    """A tensor of the shape that the input holds, filled with value, or with float32 zeros."""
    return composites.filled(constant(0, DType.FLOAT32) if value is None else value, sizes_of(ints(shape)))


RANGE = FLOATS | dtypes("int16 int32 int64")


def _of_one_dtype(arguments: Arguments) -> None:
    """They have one dtype."""
    if len({argument.dtype for argument in arguments}) > 1:
        got = listing(argument.dtype for argument in arguments)
        raise DTypeMismatch(f"start, limit and delta need the same dtype, got {got}; cast them to one dtype first")


@dialect.op(
    "Range",
    [sizes("start", RANGE), sizes("limit", RANGE), known("delta", RANGE)],
    shape=[one_element("start", "limit", "delta"), _of_one_dtype],
    example={"inputs": [1, 10, 3]},
)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: DataType = DType.FLOAT32) -> Value:
    """start, start + delta and so on, up to but without limit. 16-bit floats are computed in stash_type."""
    dtype, numbers = DType.of(delta.dtype), [each.item() for each in (start, limit, delta)]
    if is_symbolic(*numbers):  # Only a count in integers stays so.
        numbers = [int(each) if type(each) is float and each.is_integer() else each for each in numbers]
    count = composites.count_of_steps(*numbers)
    if not (wide := stash_type if dtype.is_half else dtype).is_float and dtype.is_float:
        raise InvalidValue(f"stash_type must be a float dtype, got {stash_type}")
    return (prim.iota(count).to(wide) * constant(delta.item(), wide) + constant(start.item(), wide)).to(dtype)


@dialect.op("Shape", [DATA])
def shape_(data: Value, *, start: int = 0, end: int | None = None) -> Value:
    """The sizes of the axes from start up to end, as int64."""
    return constant(list(data.shape[start:end]), DType.INT64)


@dialect.op("Size", [DATA])
def size_(data: Value) -> Value:
    """The number of elements, as an int64 scalar."""
    return constant(data.size, DType.INT64)


@dialect.op("Reshape", [DATA, sizes("shape", INT64)], example={"inputs": [MATRIX, [3, -1]]})
def reshape(data: Value, shape: Array, *, allowzero: bool = False) -> Value:
    """The same elements in another shape. One size may be -1. Unless allowzero is set, 0 keeps an axis's size."""
    kept = [] if allowzero else data.shape
    return prim.reshape(
        data, [kept[axis] if axis < len(kept) and size == 0 else size for axis, size in enumerate(ints(shape))]
    )


@dialect.op("Flatten", [Operand("input")])
def flatten(x: Value, *, axis: int = 1) -> Value:
    """A matrix whose rows are the axes before `axis`, and whose columns are the rest."""
    cut = axis if axis == x.rank else one_axis(axis, x.rank)
    return prim.reshape(x, [prod(x.shape[:cut]), prod(x.shape[cut:])])


@dialect.op("Squeeze", [DATA, known("axes", INT64, optional=True)], example={"inputs": [[[1, 2]], [0]]})
def squeeze(data: Value, axes: Array | None) -> Value:
    """Drop these size-1 axes, or all that there are if none is named."""
    return composites.without_unit_axes(data, distinct_axes(axes, data.rank) or None)


@dialect.op("Unsqueeze", [DATA, known("axes", INT64)], example={"inputs": [[1, 2], [0]]})
def unsqueeze(data: Value, axes: Array) -> Value:
    """Insert size-1 axes, at positions counted in the result."""
    return composites.with_unit_axes(data, ints(axes))


@dialect.op("Transpose", [DATA])
def transpose(data: Value, *, perm: Ints | None = None) -> Value:
    """Put the axes in this order, or reverse them."""
    return prim.transpose(data, range(data.rank)[::-1] if perm is None else some_axes(perm, data.rank))


@dialect.op("Expand", [Operand("input"), sizes("shape", INT64)], example={"inputs": [[1, 2], [2, 1]]})
def expand(x: Value, shape: Array) -> Value:
    """Broadcast the input against a shape. Either may stretch."""
    return prim.broadcast_to(x, broadcast_shapes(x.shape, sizes_of(ints(shape))))


@dialect.op("Tile", [Operand("input"), sizes("repeats", INT64)], example={"inputs": [MATRIX, [1, 2]]})
def tile(x: Value, repeats: Array) -> Value:
    """Repeat the whole tensor along each axis."""
    if repeats.size != x.rank:
        raise ShapeMismatch(f"repeats needs one count for each of {x.rank} axes, got {repeats.size}")
    return composites.tiled(x, sizes_of(ints(repeats)))


@dialect.op("Concat", [Operand("inputs", variadic=True)], example={"attrs": {"axis": 0}})
def concat(*inputs: Value, axis: int) -> Value:
    """Join along an axis."""
    return prim.concat(inputs, axis)


@dialect.op(
    "Split",
    [Operand("input"), sizes("split", INT64, optional=True)],
    outputs=None,
    example={"inputs": [[1, 2, 3], [1, 2]]},
)
def split(
    x: Value, lengths: Array | None, *, axis: int = 0, num_outputs: Annotated[int, Field(ge=1)] | None = None
) -> list[Value]:
    """Cut along an axis, into the lengths in split, or into num_outputs parts of which the last may be shorter."""
    size = x.shape[one_axis(axis, x.rank)]
    if lengths is not None and num_outputs is None:
        ends = [*accumulate(sizes_of(ints(lengths, composites.result_count(lengths.size))), initial=0)]
        if ends[-1] != size:
            raise ShapeMismatch(f"split must add up to the axis's size, {size}, got {ends[-1]}")
    elif lengths is None and num_outputs is not None:
        ends = [part * -(-size // num_outputs) for part in range(composites.result_count(num_outputs) + 1)]
    else:
        raise InvalidRequest("needs either the operand split or the attr num_outputs")
    return [prim.slice_axis(x, axis, slice(start, end)) for start, end in pairwise(ends)]


@dialect.op(
    "Slice",
    [
        DATA,
        sizes("starts", INDEX),
        sizes("ends", INDEX),
        *(known(name, INDEX, optional=True) for name in ("axes", "steps")),
    ],
    example={"inputs": [MATRIX, [0, 1], [2, 3]]},
)
def slice_(data: Value, starts: Array, ends: Array, axes: Array | None, steps: Array | None) -> Value:
    """Slice along some axes. Negative positions count from the end, and all are then clamped to the axis."""
    count = len(ints(starts))
    along = some_axes(range(count) if axes is None else ints(axes), data.rank)
    columns = (along, ints(starts), ints(ends), [1] * count if steps is None else ints(steps))
    if any(len(column) != count for column in columns):
        raise ShapeMismatch("starts, ends, axes and steps need equal lengths")
    for axis, start, end, step in zip(*columns, strict=True):
        # Going backwards from before the first element, ONNX starts at it, where Python gives nothing.
        data = prim.slice_axis(data, axis, slice(max(start, -data.shape[axis]), end, step))
    return data


@dialect.op(
    "Pad",
    [DATA, sizes("pads", INT64), Operand("constant_value", optional=True), known("axes", INDEX, optional=True)],
    shape=[one_element("constant_value")],
    aliases={"value": "constant_value"},
    example={"inputs": [MATRIX, [0, 1, 0, 2]]},
)
def pad(
    data: Value,
    pads: Array,
    fill: Value | None,
    axes: Array | None,
    *,
    mode: Padding = "constant",
) -> Value:
    """Lengthen each axis: pads holds every amount to go before, then every one after. Negative ones remove."""
    along, amounts = some_axes(None if axes is None else ints(axes), data.rank), ints(pads)
    if len(amounts) != 2 * len(along):
        raise ShapeMismatch(f"pads needs two numbers for each of {len(along)} axes, got {len(amounts)}")
    for axis, before, after in zip(along, amounts, amounts[len(along) :], strict=False):
        size, start, end = data.shape[axis], max(-before, 0), max(-after, 0)
        if before + size + after < 0:
            raise ShapeMismatch(f"pads removes more than the {size} elements of axis {axis}")
        if mode == "constant":  # Here, what is removed at one end may have been added at the other.
            data = padding.with_value(data, axis, max(before, 0), max(after, 0), fill or 0)
            data = prim.slice_axis(data, axis, slice(start, -end or None))
        else:
            data = prim.slice_axis(data, axis, slice(start, -end or None))
            data = padding.with_copies(data, axis, max(before, 0), max(after, 0), mode)
    return data


@within_rounding.op("Pad@2", [Operand("data", FLOATS), known("pads", INT64)], example={"inputs": [[1.0, 2.0], [1, 2]]})
def pad_by_attrs(data: Value, pads: Array, *, mode: Padding = "constant", value: float = 0.0) -> Value:
    """Pad as it was before opset 11. A value beyond the dtype's range becomes an infinity."""
    return pad(data, pads, constant(value, data.dtype), None, mode=mode)


@within_rounding.op(
    "CenterCropPad",
    [Operand("input_data"), known("shape", INDEX)],
    example={"inputs": [MATRIX, [5]], "attrs": {"axes": [1]}},
)
def center_crop_pad(x: Value, shape: Array, *, axes: Ints | None = None) -> Value:
    """Crop, or pad with zeros, evenly on both sides, to these sizes on these axes or on all."""
    along, wanted = some_axes(axes or None, x.rank), sizes_of(ints(shape))
    if len(wanted) != len(along):
        raise ShapeMismatch(f"shape needs one size for each of {len(along)} axes, got {len(wanted)}")
    for axis, size in zip(along, wanted, strict=True):
        start, missing = max(x.shape[axis] - size, 0) // 2, max(size - x.shape[axis], 0)
        x = prim.slice_axis(x, axis, slice(start, start + size))
        x = padding.with_value(x, axis, missing // 2, missing - missing // 2)
    return x


@within_rounding.op(
    "DepthToSpace",
    [Operand("input")],
    shape=[rank_of("input", exactly=4)],
    example={"inputs": [[[[[1]], [[2]], [[3]], [[4]]]]], "attrs": {"blocksize": 2}},
)
def depth_to_space(x: Value, *, blocksize: Count, mode: BlockOrder = "DCR") -> Value:
    """Move channels into square blocks of pixels. In mode DCR the place in the block varies slowest."""
    (batch, channels, height, width), block = x.shape, [blocksize, blocksize]
    depth, rest = divmod(channels, blocksize**2)
    if rest:
        raise ShapeMismatch(f"the channels must be a multiple of blocksize squared, {blocksize**2}, got {channels}")
    parts, order = ([*block, depth], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, *block], [0, 1, 4, 2, 5, 3])
    blocks = prim.transpose(prim.reshape(x, [batch, *parts, height, width]), order)
    return prim.reshape(blocks, [batch, depth, height * blocksize, width * blocksize])


@within_rounding.op(
    "SpaceToDepth",
    [Operand("input")],
    shape=[rank_of("input", exactly=4)],
    example={"inputs": [[[[[1, 2], [3, 4]]]]], "attrs": {"blocksize": 2}},
)
def space_to_depth(x: Value, *, blocksize: Count, mode: BlockOrder = "DCR") -> Value:
    """Move square blocks of pixels into channels, undoing DepthToSpace in the same mode."""
    batch, channels, height, width = x.shape
    if height % blocksize or width % blocksize:
        raise ShapeMismatch(f"the height and width must be multiples of {blocksize}, got shape {show(x.shape)}")
    blocks = prim.reshape(x, [batch, channels, height // blocksize, blocksize, width // blocksize, blocksize])
    moved = prim.transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return prim.reshape(moved, [batch, channels * blocksize**2, height // blocksize, width // blocksize])


@within_rounding.op("EyeLike", [Operand("input")], shape=[rank_of("input", exactly=2)])
def eye_like(x: Value, *, dtype: DataType | None = None, k: Int64 = 0) -> Value:
    """A matrix of the input's shape, and by default of its dtype, with ones on diagonal k."""
    return composites.eye(x.shape, k, dtype or x.dtype)


@within_rounding.op(
    "Trilu",
    [Operand("input"), indices("k", INT64, optional=True)],
    shape=[rank_of("input", at_least=2), one_element("k")],
)
def trilu(x: Value, k: Value | None, *, upper: bool = True) -> Value:
    """The upper or lower triangle of the last two axes, from diagonal k on, and zeros elsewhere."""
    return composites.triangle(x, prim.reshape(k or constant(0, DType.INT64), []), upper=upper)


@within_rounding.op("Dropout@7", [Operand("data", FLOATS)], optional_outputs=["mask"])
def dropout_with_float_mask(data: Value, *, ratio: float = 0.5) -> list[Value]:
    """Dropout as it was before opset 10: data, unchanged, and a mask of ones in its dtype."""
    return [data, composites.filled(constant(1, data.dtype), data.shape)]


@dialect.op(
    "If",
    [known("cond", BOOL), Operand("then_value", optional=True), Operand("else_value", optional=True)],
    dtype=as_given,
    shape=[one_element("cond")],
    notes=["A model's branches become nodes with `when`, so that only the one taken is checked and computed."],
    example={"inputs": [True, [1, 2], [3, 4]]},
)
def if_(cond: Array, then_value: Value | None, else_value: Value | None) -> Value:
    """One of two tensors, whose shapes and dtypes may differ."""
    if (taken := then_value if cond.item() else else_value) is None:
        raise InvalidRequest(f"cond is {str(cond.item()).lower()}, but there is no value for that")
    return taken
