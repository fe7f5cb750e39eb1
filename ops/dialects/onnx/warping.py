"""Operators that read an image at computed points."""

from math import prod
from typing import Literal, TypeAlias

from tensorops.ops.dialects.composites import interpolation, positions, with_unit_axes
from tensorops.ops.dialects.composites.convolution import channels_last, channels_second
from tensorops.ops.dialects.onnx import convolution
from tensorops.ops.dialects.onnx.common import (
    IMAGE,
    INT64,
    Count,
    floats,
    ints,
    require_shape,
    saturated,
    within_rounding,
)
from tensorops.ops.dialects.onnx.convolution import Amounts, Counts
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import row_major, sizes_of
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand, sizes
from tensorops.ops.rules import as_given, rank_at_most, rank_of
from tensorops.schemas.dtypes import NUMERIC, Array, DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

Padding: TypeAlias = Literal["zeros", "border", "reflection"]

_IMAGES = [rank_of("X", at_least=3), rank_at_most(6)]
_SAMPLED = [Operand("X", NUMERIC), *floats("grid")]
_SAMPLING = {"dtype": as_given, "shape": _IMAGES, "example": {"inputs": [IMAGE, [[[[0.0, 0.0], [0.5, -0.5]]]]]}}


@within_rounding.op("GridSample", _SAMPLED, **_SAMPLING)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: interpolation.Mode = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    """X, `[batch, channels, ...]`, at the grid's points. Their coordinates go from -1 to 1, the last axis's first."""
    space = x.shape[2:]
    if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(space)):
        raise ShapeMismatch(f"grid needs X's rank and shape [{x.shape[0]}, ..., {len(space)}], got {show(grid.shape)}")
    coordinates = []
    for axis, size in enumerate(space):
        shifted = prim.widened(prim.slice_axis(grid, -1, len(space) - 1 - axis)) + 1
        coordinates.append(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    edges: dict[Padding, interpolation.Edge] = {
        "border": "edge",
        "reflection": "reflect" if align_corners else "symmetric",
    }
    images, which = channels_last(x), positions(grid.shape[:-1], 0)
    images = prim.widened(images) if x.dtype.is_float else images if mode == "nearest" else images.to(DType.FLOAT64)
    sampled = interpolation.sample(images, which, coordinates, mode, edges.get(padding_mode, "zeros"))
    return channels_second(saturated(sampled, x.dtype))


@within_rounding.op("GridSample@16", _SAMPLED, **_SAMPLING)
def grid_sample_16(
    x: Value, grid: Value, *, align_corners: bool = False,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear", padding_mode: Padding = "zeros",
) -> Value:  # fmt: skip
    """GridSample as it was before opset 20, with other names for the modes."""
    modes: dict[str, interpolation.Mode] = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
    return grid_sample(x, grid, align_corners=align_corners, mode=modes[mode], padding_mode=padding_mode)


@within_rounding.op(
    "AffineGrid",
    [*floats("theta"), sizes("size", INT64)],
    example={"inputs": [[[[1.0, 0.0, 0.5], [0.0, 1.0, 0.0]]], [1, 1, 2, 2]]},
)
def affine_grid(theta: Value, size: Array, *, align_corners: bool = False) -> Value:
    """A grid for GridSample: the pixels of images of this size, `[batch, channels, ...]`, each moved by its matrix."""
    shape = sizes_of(ints(size))
    if len(shape) not in (4, 5):
        raise ShapeMismatch(f"size needs 4 or 5 numbers, got {len(shape)}")
    batch, _, *space = shape
    matrices = require_shape("theta", theta, (batch, len(space), len(space) + 1)).to(DType.FLOAT64)
    matrices = with_unit_axes(matrices, range(1, 1 + len(space)))
    grid = prim.slice_axis(matrices, -1, len(space))
    for axis, count in enumerate(space):
        centred = (2 * positions((*space, 1), axis) - (count - 1)).to(DType.FLOAT64)
        column = prim.slice_axis(matrices, -1, len(space) - 1 - axis)
        grid = grid + column * (centred / max(count - align_corners, 1))
    return grid.to(theta.dtype)


@within_rounding.op(
    "DeformConv",
    [*floats("X", "W", "offset"), *floats("B", "mask", optional=True)],
    shape=_IMAGES,
    example={"inputs": [IMAGE, [[[[2.0]]]], [[[[0.5]], [[1.0]]]]], "attrs": {"strides": [3, 3]}},
)
def deform_conv(
    x: Value, weights: Value, offset: Value, bias: Value | None, mask: Value | None, *,
    dilations: Counts | None = None, group: Count = 1, kernel_shape: Counts | None = None, offset_group: Count = 1,
    pads: Amounts | None = None, strides: Counts | None = None,
) -> Value:  # fmt: skip
    """Conv, with each tap of each window moved by its offset, read by linear interpolation, and scaled by its mask."""
    lengths = convolution.kernel_of(weights, kernel_shape)
    slides = convolution.slides_of(x, lengths, strides, dilations, pads)
    (batch, channels, *space), filters, taps = x.shape, weights.shape[0], prod(lengths)
    if channels != weights.shape[1] * group or filters % group or channels % offset_group:
        raise ShapeMismatch(
            f"W needs shape [a multiple of group, channels / group, ...], and offset_group must divide the channels; "
            f"got {show(weights.shape)} for {channels} channels"
        )
    places = convolution.places_of(x, slides)
    points = (batch * offset_group, taps, *places)
    offset = require_shape("offset", offset, (batch, offset_group * taps * len(space), *places))
    offset = prim.reshape(prim.widened(offset), (*points[:2], len(space), *places))
    coordinates = []
    for number, ((axis, length, step, dilation), before, _) in enumerate(slides):
        tap = positions(points, 1) // row_major(lengths)[number] % length
        unmoved = positions(points, axis) * step + tap * dilation - before
        coordinates.append(unmoved.to(offset.dtype) + prim.slice_axis(offset, 2, number))
    images = channels_last(prim.reshape(prim.widened(x), (points[0], channels // offset_group, *space)))
    seen = channels_second(interpolation.sample(images, positions(points, 0), coordinates, "linear", "zeros"))
    if mask:
        mask = require_shape("mask", mask, (batch, offset_group * taps, *places))
        seen = seen * prim.reshape(prim.widened(mask), (points[0], 1, *points[1:]))
    depth = channels // group * taps
    matrices = prim.reshape(prim.widened(weights), (group, filters // group, depth))
    product = prim.matmul(matrices, prim.reshape(seen, (batch, group, depth, prod(places))))
    return convolution.biased(prim.reshape(product, (batch, filters, *places)), bias).to(x.dtype)
