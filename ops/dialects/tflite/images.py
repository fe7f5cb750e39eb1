"""Resizing images, and moving their blocks between axes. They are `[batch, height, width, channels]`."""

from collections.abc import Callable
from functools import reduce
from math import prod
from operator import mul

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import ACTIVATIONS, IMAGE, Count, as_layers
from tensorops.ops.dialects.tflite.layout import pad
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, known, sizes
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.inputs import Int64
from tensorops.schemas.tensors import show

INPUT = Operand("input")
IS_IMAGE = [rank_of("input", exactly=4)]
RESIZED = {"inputs": [IMAGE, [3, 4]]}
_BITS = 10  # of a coordinate's fraction, for signed integers


def _new_sizes(x: Value, size: Array) -> list[tuple[int, int]]:
    """Each of the two axes, with its new size."""
    new = composites.vector("size", size)
    if len(new) != 2 or any(each < 1 for each in (*new, *x.shape[1:3])):
        raise ShapeMismatch(f"size needs a height and a width of 1 or more, and so does shape {show(x.shape)}")
    return [*enumerate(new, 1)]


def _ratio(old: int, new: int, align_corners: bool) -> tuple[int, int]:
    return (old - 1, new - 1) if align_corners and new > 1 else (old, new)


def _coordinates(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Value:
    """In float32, as LiteRT has them."""
    above, below = (constant(each, DType.FLOAT32) for each in _ratio(old, new, align_corners))
    return (prim.iota(new).to(DType.FLOAT32) + half_pixel_centers / 2) * (above / below)


def _index(place: Value, size: int) -> Value:
    return prim.minimum(prim.maximum(place.to(DType.INT64), 0), size - 1)


@as_layers.op(
    "resize_nearest_neighbor", [Operand("input", ACTIVATIONS), sizes("size")], shape=IS_IMAGE, example=RESIZED
)
def resize_nearest_neighbor(
    x: Value, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    """Resize to a height and a width by copying. Coordinates are rounded down, or with align_corners to the nearest."""
    rounding: Callable[[Value], Value] = fixed.rounded if align_corners else prim.floor
    for axis, new in _new_sizes(x, size)[::-1]:
        places = rounding(_coordinates(x.shape[axis], new, align_corners, half_pixel_centers))
        x = prim.gather(x, _index(places, x.shape[axis]), axis)
    return x


@as_layers.op("resize_bilinear", [Operand("input", ACTIVATIONS), sizes("size")], shape=IS_IMAGE, example=RESIZED)
def resize_bilinear(x: Value, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    """Resize to a height and a width from four neighbours. For int8 and int16, a coordinate has 10 bits of fraction."""
    if align_corners and half_pixel_centers:
        raise InvalidValue("align_corners and half_pixel_centers exclude each other")
    dtype = {DType.INT8: DType.INT32, DType.INT16: DType.INT64}.get(x.dtype, DType.FLOAT32)
    rows, columns = (
        _neighbours(x.shape[axis], new, dtype, align_corners, half_pixel_centers) for axis, new in _new_sizes(x, size)
    )
    terms = (
        prim.gather(prim.gather(x, column, 2), row, 1).to(dtype)
        * composites.with_unit_axes(by_row, [1, 2])
        * composites.with_unit_axes(by_column, 1)
        for column, by_column in columns
        for row, by_row in rows
    )
    total = reduce(composites.add, terms)
    if dtype.is_float:
        return total if x.dtype.is_float else (total + 0.5).to(x.dtype)
    return ((total + (total >> dtype.bits - 1) + (1 << 2 * _BITS - 1)) >> 2 * _BITS).to(x.dtype)


def _neighbours(
    old: int, new: int, dtype: DType, align_corners: bool, half_pixel_centers: bool
) -> list[tuple[Value, Value]]:
    """The lower one's positions and weights, and the upper one's."""
    if dtype.is_float:
        places = _coordinates(old, new, align_corners, half_pixel_centers) - half_pixel_centers / 2
        one, lower, upper = 1, _index(prim.floor(places), old), _index(prim.ceil(places), old)
    else:
        one, (above, below) = 1 << _BITS, _ratio(old, new, align_corners)
        step = (one * above + below // 2) // below
        places = prim.iota(new) * step + (step // 2 - one // 2) * int(half_pixel_centers)
        lower, upper = _index(places >> _BITS, old), _index((places + (one - 1)) >> _BITS, old)
    fraction = (places - (lower * one).to(places.dtype)).to(dtype)
    return [(lower, one - fraction), (upper, fraction)]


@as_layers.op(
    "depth_to_space", [INPUT], shape=IS_IMAGE, example={"inputs": [[[[[1, 2, 3, 4]]]]], "attrs": {"block_size": 2}}
)
def depth_to_space(x: Value, *, block_size: Count) -> Value:
    """Spread each pixel's channels, row by row, over a square of pixels."""
    batch, height, width, channels = x.shape
    depth, rest = divmod(channels, block_size**2)
    if rest:
        raise ShapeMismatch(f"{channels} channels do not divide into squares of {block_size}")
    blocks = prim.reshape(x, [batch, height, width, block_size, block_size, depth])
    return prim.reshape(
        prim.transpose(blocks, [0, 1, 3, 2, 4, 5]), [batch, height * block_size, width * block_size, depth]
    )


def _in_blocks(x: Value, block: list[int]) -> Value:
    """Each axis after the first becomes two: which block, and where in it."""
    space = [*zip(x.shape[1:-1], block, strict=True)]
    if any(size % length for size, length in space):
        raise ShapeMismatch(f"shape {show(x.shape)} does not divide into blocks of {show(tuple(block))}")
    return prim.reshape(
        x, [x.shape[0], *(each for size, length in space for each in (size // length, length)), x.shape[-1]]
    )


@as_layers.op(
    "space_to_depth",
    [INPUT],
    shape=IS_IMAGE,
    example={"inputs": [[[[[1], [2]], [[3], [4]]]]], "attrs": {"block_size": 2}},
)
def space_to_depth(x: Value, *, block_size: Count) -> Value:
    """Undoes depth_to_space."""
    blocks = prim.transpose(_in_blocks(x, [block_size] * 2), [0, 1, 3, 2, 4, 5])
    return prim.reshape(blocks, [*blocks.shape[:3], prod(blocks.shape[3:])])


def _block(x: Value, block_shape: Array, name: str, ends: Array) -> list[int]:
    block = composites.vector("block_shape", block_shape)
    if len(block) != x.rank - 2 or ends.shape != (len(block), 2) or min(block, default=0) < 1 or ends.min() < 0:
        raise ShapeMismatch(
            f"each inner axis of shape {show(x.shape)} needs a positive block_shape, and two {name} of 0 or more"
        )
    return block


@as_layers.op(
    "space_to_batch_nd",
    [INPUT, known("block_shape"), known("paddings")],
    example={"inputs": [IMAGE, [2, 2], [[0, 0], [0, 1]]]},
)
def space_to_batch_nd(x: Value, block_shape: Array, paddings: Array, *, output_zero_point: Int64 = 0) -> Value:
    """Pad the inner axes with the zero point, and make a batch of each position within a block."""
    block = _block(x, block_shape, "paddings", paddings)
    blocks = _in_blocks(pad(x, np.pad(paddings, ((1, 1), (0, 0))), None, output_zero_point=output_zero_point), block)
    moved = prim.transpose(blocks, [*range(2, blocks.rank - 1, 2), 0, *range(1, blocks.rank, 2)])
    return prim.reshape(moved, [prod(block) * x.shape[0], *moved.shape[len(block) + 1 :]])


@as_layers.op(
    "batch_to_space_nd",
    [INPUT, known("block_shape"), known("crops")],
    example={"inputs": [[[[1], [2]], [[3], [4]]], [2], [[0, 1]]]},
)
def batch_to_space_nd(x: Value, block_shape: Array, crops: Array) -> Value:
    """Undoes space_to_batch_nd."""
    count = len(block := _block(x, block_shape, "crops", crops))
    batch, rest = divmod(x.shape[0], prod(block))
    space = [*map(mul, x.shape[1:-1], block)]
    if rest or any(sum(ends) > size for ends, size in zip(crops.tolist(), space, strict=True)):
        raise ShapeMismatch(f"shape {show(x.shape)} does not make whole blocks, or is too small for the crops")
    pairs = (each for axis in range(count) for each in (count + 1 + axis, axis))
    moved = prim.transpose(prim.reshape(x, [*block, batch, *x.shape[1:]]), [count, *pairs, -1])
    x = prim.reshape(moved, [batch, *space, x.shape[-1]])
    for axis, (before, after) in enumerate(crops.tolist(), 1):
        x = prim.slice_axis(x, axis, slice(before, x.shape[axis] - after))
    return x
