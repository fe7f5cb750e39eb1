"""Rearranging a tensor's elements."""

from typing import Literal

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.numpy.promotion import dialect, first_decides
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import broadcast_shapes, one_axis, replaced, sizes_of, some_axes, try_broadcast
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import as_given, broadcast, equal_values, rank_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.inputs import Ints, listed
from tensorops.schemas.tensors import show

X = [Operand("x")]
ARRAYS = [Operand("arrays", variadic=True)]


def _with(**attrs: object) -> dict[str, object]:
    return {"inputs": [[[1, 2, 3], [4, 5, 6]]], "attrs": attrs}


@dialect.op("reshape", X, example=_with(shape=[3, -1]))
def reshape(x: Value, *, shape: Ints) -> Value:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    return prim.reshape(x, listed(shape))


@dialect.op("broadcast_to", X, example=_with(shape=[2, 2, 3]))
def broadcast_to(x: Value, *, shape: Ints) -> Value:
    """Stretch size-1 and missing axes to a shape."""
    return prim.broadcast_to(x, sizes_of(listed(shape)))


@dialect.op("broadcast_arrays", ARRAYS, dtype=as_given, shape=[broadcast], outputs=None)
def broadcast_arrays(*arrays: Value) -> list[Value]:
    """Each operand, stretched to the shape that they all broadcast to."""
    shape = broadcast_shapes(*(array.shape for array in arrays))
    return [prim.broadcast_to(array, shape) for array in arrays]


@dialect.op("expand_dims", X)
def expand_dims(x: Value, *, axis: Ints = 0) -> Value:
    """Insert size-1 axes, at positions counted in the result."""
    return composites.with_unit_axes(x, axis)


@dialect.op("squeeze", X, example={"inputs": [[[1, 2]]], "attrs": {"axis": 0}})
def squeeze(x: Value, *, axis: Ints | None = None) -> Value:
    """Drop these size-1 axes, or all that there are."""
    return composites.without_unit_axes(x, axis)


@dialect.op("permute_dims", X, example=_with(axes=[1, 0]))
def permute_dims(x: Value, *, axes: Ints | None = None) -> Value:
    """Put the axes in this order, or reverse them."""
    return prim.transpose(x, range(x.rank)[::-1] if axes is None else listed(axes))


@dialect.op("matrix_transpose", X, shape=[rank_of("x", at_least=2)])
def matrix_transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return moveaxis(x, source=-1, destination=-2)


@dialect.op("moveaxis", X, example=_with(source=0, destination=-1))
def moveaxis(x: Value, *, source: Ints, destination: Ints) -> Value:
    """Move some axes to new positions. The others keep their order."""
    sources, destinations = some_axes(source, x.rank), some_axes(destination, x.rank)
    if len(sources) != len(destinations):
        raise ShapeMismatch(f"source and destination need equal lengths, got {len(sources)} and {len(destinations)}")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.rank) if axis not in sources)
    return prim.transpose(x, [moved[place] if place in moved else next(others) for place in range(x.rank)])


@dialect.op("flip", X)
def flip(x: Value, *, axis: Ints | None = None) -> Value:
    """Reverse along these axes, or all."""
    for each in some_axes(axis, x.rank):
        x = composites.flipped(x, each)
    return x


@dialect.op("roll", X, example=_with(shift=1, axis=1))
def roll(x: Value, *, shift: Ints, axis: Ints | None = None) -> Value:
    """Shift elements along axes, wrapping round. With no axis, shift the flattened tensor."""
    if axis is None:
        return prim.reshape(roll(prim.reshape(x, [x.size]), shift=shift, axis=0), x.shape)
    shifts, axes = listed(shift), listed(axis)
    (count,) = broadcast_shapes((len(shifts),), (len(axes),))
    for number in range(count):
        along = one_axis(axes[number % len(axes)], x.rank)
        if cut := -shifts[number % len(shifts)] % max(x.shape[along], 1):
            x = prim.concat([prim.slice_axis(x, along, part) for part in (slice(cut, None), slice(cut))], along)
    return x


@dialect.op("concat", ARRAYS)
def concat(*arrays: Value, axis: int | None = 0) -> Value:
    """Join along an axis. With a null axis, flatten each first."""
    return prim.concat([prim.reshape(x, [x.size]) for x in arrays] if axis is None else arrays, axis or 0)


@dialect.op("stack", ARRAYS, shape=[equal_values])
def stack(*arrays: Value, axis: int = 0) -> Value:
    """Join along a new axis."""
    return prim.concat([composites.with_unit_axes(x, axis) for x in broadcast_arrays(*arrays)], axis)


@dialect.op("unstack", X, outputs=None)
def unstack(x: Value, *, axis: int = 0) -> list[Value]:
    """One result for each position along an axis."""
    count = composites.result_count(x.shape[one_axis(axis, x.rank)])
    return [prim.slice_axis(x, axis, position) for position in range(count)]


@dialect.op("tile", X, aliases={"reps": "repetitions"}, example=_with(repetitions=[1, 2]))
def tile(x: Value, *, repetitions: Ints) -> Value:
    """Repeat the whole tensor along each axis. The shorter of the shape and the repetitions is led by ones."""
    counts = sizes_of(listed(repetitions))
    rank = max(x.rank, len(counts))
    return composites.tiled(prim.reshape(x, (1,) * (rank - x.rank) + x.shape), (1,) * (rank - len(counts)) + counts)


@dialect.op("repeat", [Operand("x"), known("repeats")], example={"inputs": [[1, 2, 3], [2, 0, 1]]})
def repeat(x: Value, repeats: Array, *, axis: int | None = None) -> Value:
    """Repeat each position along an axis, by one count or by one for each. With no axis, flatten first."""
    x = prim.reshape(x, [x.size]) if axis is None else x
    along = one_axis(axis or 0, x.rank)
    size = x.shape[along]
    if repeats.shape not in ((), (1,), (size,)):
        raise ShapeMismatch(f"repeats needs one count, or {size}, got shape {show(repeats.shape)}")
    if (repeats < 0).any():
        raise InvalidValue("repeats cannot be negative")
    if repeats.size == 1:
        count = int(repeats.item())
        stretched = prim.broadcast_to(composites.with_unit_axes(x, along + 1), replaced(x.shape, along, size, count))
        return prim.reshape(stretched, replaced(x.shape, along, size * count))
    ends = constant(np.cumsum(repeats, dtype=np.int64), DType.INT64)
    return prim.gather(x, prim.searchsorted(ends, prim.iota(sum(repeats.tolist())), "right"), along)


@dialect.op(
    "pad",
    [Operand("x"), known("pad_width"), Operand("constant_values", optional=True)],
    dtype=first_decides,
    aliases={"array": "x"},
    example={"inputs": [[[1, 2], [3, 4]], [[0, 1], [2, 0]]]},
)
def pad(
    x: Value, widths: Array, fill: Value | None, *, mode: Literal["constant", padding.Copying] = "constant"
) -> Value:
    """Lengthen each axis. pad_width and constant_values hold a before and an after for each, or broadcast to that."""
    pairs, fill = (x.rank, 2), constant(0, x.dtype) if fill is None else fill
    for name, shape in (("pad_width", widths.shape), ("constant_values", fill.shape)):
        if try_broadcast(shape, pairs) != pairs:
            raise ShapeMismatch(f"{name} must broadcast to {show(pairs)}, got shape {show(shape)}")
    for axis, pair in enumerate(np.broadcast_to(widths, pairs).tolist()):
        before, after = sizes_of(pair)
        if mode != "constant":
            x = padding.with_copies(x, axis, before, after, mode)
        elif fill.size == 1:
            x = padding.with_value(x, axis, before, after, fill)
        else:
            own = prim.slice_axis(prim.broadcast_to(fill, pairs), 0, axis)
            x = padding.with_value(x, axis, before, 0, prim.slice_axis(own, 0, 0))
            x = padding.with_value(x, axis, 0, after, prim.slice_axis(own, 0, 1))
    return x
