"""Shapes as tensors, tensors from shapes, and stacking, splitting and repeating."""

from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.tflite.common import MATRIX, Axes, Count, as_layers
from tensorops.ops.dialects.tflite.reductions import IndexType
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import broadcast_shapes, one_axis, sizes_of, some_axes
from tensorops.ops.ir.value import Value, constant, from_sizes
from tensorops.ops.op import Operand, known, sizes
from tensorops.ops.rules import equal_values, one_element
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import DTypeMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import Shape, show

INPUT = Operand("input")


def _as_tensor(shape: Shape, dtype: DType) -> Value:
    if any(size > dtype.bounds[1] for size in shape):
        raise InvalidValue(f"shape {show(shape)} does not fit in {dtype}")
    return from_sizes(np.array(shape, object), dtype)


def one_for_each_axis(name: str, operand: Array, x: Value) -> list[int]:
    if len(numbers := composites.vector(name, operand)) != x.rank:
        raise ShapeMismatch(f"{name} needs one number for each axis of shape {show(x.shape)}, got {len(numbers)}")
    return numbers


@as_layers.op("shape", [INPUT])
def shape_(x: Value, *, out_type: IndexType = "int32") -> Value:
    """The sizes of the axes."""
    return _as_tensor(x.shape, DType(out_type))


@as_layers.op("broadcast_args", [sizes("s0"), sizes("s1")], example={"inputs": [[2, 1], [3]]})
def broadcast_args(s0: Array, s1: Array, *, out_data_type: IndexType = "int32") -> Value:
    """The shape that two shapes broadcast to."""
    shapes = (sizes_of(composites.vector(name, each)) for name, each in (("s0", s0), ("s1", s1)))
    return _as_tensor(broadcast_shapes(*shapes), DType(out_data_type))


@as_layers.op("fill", [sizes("dims"), Operand("value")], shape=[one_element("value")], example={"inputs": [[2, 3], 7]})
def fill(dims: Array, value: Value) -> Value:
    """A tensor of this shape, with one value everywhere."""
    return composites.filled(value, sizes_of(composites.vector("dims", dims)))


@as_layers.op("zeros_like", [INPUT])
def zeros_like(x: Value) -> Value:
    """Zeros of the input's dtype and shape."""
    return composites.filled(constant(0, x.dtype), x.shape)


@as_layers.op(
    "range",
    [
        sizes("start", dtypes("int32 int64")),
        sizes("limit", dtypes("int32 int64")),
        known("delta", dtypes("int32 int64")),
    ],
    shape=[one_element("start", "limit", "delta")],
    example={"inputs": [1, 8, 3]},
)
def range_(start: Array, limit: Array, delta: Array) -> Value:
    """The integers from start up to limit, in steps of delta, which must lead toward it."""
    first, stop, step = start.item(), limit.item(), delta.item()
    if any(each.dtype not in (delta.dtype, object) for each in (start, limit)):
        raise DTypeMismatch("start, limit and delta need the same dtype")
    if (stop - first) * step < 0:
        raise InvalidValue("delta leads away from limit")
    steps: Value = prim.iota(composites.count_of_steps(first, stop, step)) * step
    return (steps + constant(first, DType.INT64)).to(DType.of(delta.dtype))


@as_layers.op("squeeze", [INPUT], example={"inputs": [[[1], [2]]]})
def squeeze(x: Value, *, squeeze_dims: Axes = ()) -> Value:
    """Drop these size-1 axes, or else all that there are."""
    return composites.without_unit_axes(x, sorted({one_axis(each, x.rank) for each in squeeze_dims}) or None)


@as_layers.op("expand_dims", [INPUT, known("axis")], shape=[one_element("axis")], example={"inputs": [MATRIX, 1]})
def expand_dims(x: Value, axis: Array) -> Value:
    """Insert a size-1 axis, at a position counted in the result."""
    return composites.with_unit_axes(x, axis.item())


@as_layers.op("pack", [Operand("values", variadic=True)], shape=[equal_values])
def pack(*values: Value, axis: int = 0) -> Value:
    """Stack along a new axis."""
    return prim.concat([composites.with_unit_axes(each, axis) for each in values], axis)


@as_layers.op("unpack", [INPUT], outputs=None, example={"inputs": [MATRIX], "attrs": {"num": 2}})
def unpack(x: Value, *, num: Count, axis: int = 0) -> list[Value]:
    """Each of the num slices along an axis, without that axis."""
    if x.shape[one_axis(axis, x.rank)] != num:
        raise ShapeMismatch(f"num is {num}, which is not the size of axis {axis} of shape {show(x.shape)}")
    return [prim.slice_axis(x, axis, place) for place in range(composites.result_count(num))]


def _pieces(x: Value, axis: int, lengths: list[int]) -> list[Value]:
    if sum(sizes_of(lengths)) != x.shape[axis]:
        raise ShapeMismatch(f"the pieces do not make up axis {axis} of shape {show(x.shape)}")
    return [prim.slice_axis(x, axis, slice(*ends)) for ends in pairwise([0, *accumulate(lengths)])]


@as_layers.op(
    "split",
    [known("axis"), INPUT],
    shape=[one_element("axis")],
    outputs=None,
    example={"inputs": [1, MATRIX], "attrs": {"num_splits": 3}},
)
def split(axis: Array, x: Value, *, num_splits: Count) -> list[Value]:
    """Equal pieces along an axis."""
    along = one_axis(axis.item(), x.rank)
    return _pieces(x, along, [x.shape[along] // num_splits] * composites.result_count(num_splits))


@as_layers.op(
    "split_v",
    [INPUT, known("size_splits"), known("axis")],
    shape=[one_element("axis")],
    outputs=None,
    example={"inputs": [MATRIX, [1, -1], 1], "attrs": {"num_splits": 2}},
)
def split_v(x: Value, size_splits: Array, axis: Array, *, num_splits: Count) -> list[Value]:
    """Pieces of these sizes along an axis. One size may be -1, for the rest."""
    if size_splits.shape != (composites.result_count(num_splits),):
        raise ShapeMismatch(f"size_splits needs shape [{num_splits}], got {show(size_splits.shape)}")
    along, lengths = one_axis(axis.item(), x.rank), size_splits.tolist()
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.shape[along] - sum(lengths) - 1
    return _pieces(x, along, lengths)


@as_layers.op("slice", [INPUT, sizes("begin"), sizes("size")], example={"inputs": [MATRIX, [0, 1], [1, -1]]})
def slice_(x: Value, begin: Array, size: Array) -> Value:
    """A box that lies within the input. A size of -1 goes to the end."""
    box = zip(one_for_each_axis("begin", begin, x), one_for_each_axis("size", size, x), x.shape, strict=True)
    for axis, (start, length, whole) in enumerate(box):
        if not 0 <= start <= (stop := whole if length == -1 else start + length) <= whole:
            raise ShapeMismatch(f"a size of {length} from position {start} leaves axis {axis}, which has {whole}")
        x = prim.slice_axis(x, axis, slice(start, stop))
    return x


@as_layers.op("tile", [INPUT, sizes("multiples")], example={"inputs": [MATRIX, [2, 1]]})
def tile(x: Value, multiples: Array) -> Value:
    """Repeat the whole of each axis."""
    return composites.tiled(x, sizes_of(one_for_each_axis("multiples", multiples, x)))


@as_layers.op("reverse_v2", [INPUT, known("axis")], example={"inputs": [MATRIX, [1]]})
def reverse_v2(x: Value, axis: Array) -> Value:
    """Reverse some axes."""
    for each in some_axes(composites.vector("axis", axis), x.rank):
        x = composites.flipped(x, each)
    return x


@as_layers.op("mirror_pad", [INPUT, known("paddings")], example={"inputs": [MATRIX, [[0, 1], [2, 0]]]})
def mirror_pad(x: Value, paddings: Array, *, mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT") -> Value:
    """Lengthen each axis by a before and an after, with its mirror image. SYMMETRIC repeats the edge."""
    if paddings.shape != (x.rank, 2):
        raise ShapeMismatch(f"paddings needs shape [{x.rank}, 2], got {show(paddings.shape)}")
    for axis, amounts in enumerate(paddings.tolist()):
        before, after = sizes_of(amounts)
        if max(amounts) > max(x.shape[axis] - (mode == "REFLECT"), 0):
            raise ShapeMismatch(f"axis {axis} of shape {show(x.shape)} is too short to mirror {max(amounts)} elements")
        x = padding.with_copies(x, axis, before, after, "reflect" if mode == "REFLECT" else "symmetric")
    return x
