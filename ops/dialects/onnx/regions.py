"""Pooling regions of interest. Each step of a loop takes one more sample into every bin.

Bins are `[regions, rows, columns]`. What differs along the two axes of an image comes as a pair, y and then x.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import interpolation, positions, with_unit_axes
from tensorops.ops.dialects.composites.convolution import channels_last, channels_second
from tensorops.ops.dialects.composites.repetition import repeat
from tensorops.ops.dialects.onnx.common import IMAGE, INT64, Count, floats, index_into, require_shape, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.ops.op import indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue
from tensorops.schemas.tensors import Shape

Pooling: TypeAlias = Literal["avg", "max"]
Ratio: TypeAlias = Annotated[int, Field(ge=0, le=256)]

_SHAPES = [rank_of("X", exactly=4), rank_of("rois", exactly=2)]
_ALIGNED = [*floats("X", "rois"), indices("batch_indices", INT64)]
_ONE_REGION = {"inputs": [IMAGE, [[0.0, 0.0, 2.0, 2.0]], [0]]}
_LARGEST_BIN = 4  # times the image's size, which bounds the samples that a region can ask for


def _columns(rois: Value, count: int) -> list[Value]:
    rois = with_unit_axes(prim.widened(require_shape("rois", rois, (rois.shape[0], count))), (1, 2))
    return [prim.slice_axis(rois, -1, column) for column in range(count)]


def _pooled(
    how: Literal["add", "maximum"],
    read: Callable[..., Value],
    images: Value,
    bins: Shape,
    counts: Sequence[Value],
    captured: Sequence[Value],
    fixed_count: int = 0,
) -> Value:
    """`[*bins, channels]`, from a grid of `counts` samples in each bin. The maximum of none is 0.

    `read` takes a sample's row and column in that grid, the images, and the captured tensors.
    """
    identity = 0 if how == "add" else images.dtype.bounds[0]

    def step(total: Value, number: Value, width: Value, rows: Value, columns: Value, *given: Value) -> list[Value]:
        row, column = number // width, number % width
        term = select(with_unit_axes((row < rows) & (column < columns), -1), read(row, column, *given), identity)
        return [elementwise(Elementwise(how), total, term), number + 1]

    height, width = (prim.maximum(prim.reduce("maximum", count), 1) for count in counts)
    carried = [composites.filled(constant(identity, images.dtype), (*bins, images.shape[-1])), constant(0, DType.INT64)]
    total, _ = repeat(step, fixed_count or height * width, carried, [width, *counts, images, *captured])
    return select(with_unit_axes((counts[0] > 0) & (counts[1] > 0), -1), total, 0)


@within_rounding.op("RoiAlign", _ALIGNED, shape=_SHAPES, example=_ONE_REGION)
def roi_align(
    x: Value, rois: Value, batch_indices: Value, *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel", mode: Pooling = "avg",
    output_height: Count = 1, output_width: Count = 1, sampling_ratio: Ratio = 0, spatial_scale: float = 1.0,
) -> Value:  # fmt: skip
    """Cut each region, `[x1, y1, x2, y2]`, into bins, and pool a grid of bilinear samples of X in each.

    As in onnxruntime, `max` takes the largest of the samples' weighted corners.
    """
    is_centred = coordinate_transformation_mode == "half_pixel"
    left, top, right, bottom = (each * spatial_scale - 0.5 * is_centred for each in _columns(rois, 4))
    which = index_into("batch_indices", require_shape("batch_indices", batch_indices, rois.shape[:1]), x.shape[0])
    bins, starts, extents, counts = (rois.shape[0], output_height, output_width), [], [], []
    for axis, start, end in ((1, top, bottom), (2, left, right)):
        extent = (end - start if is_centred else prim.maximum(end - start, 1)) / bins[axis]
        count = constant(sampling_ratio, extent.dtype)
        if not sampling_ratio:
            error = InvalidValue(f"a region's bins are NaN or over {_LARGEST_BIN} times X's size; set sampling_ratio")
            count = prim.guard(prim.ceil(extent), refuse=~(extent <= _LARGEST_BIN * x.shape[axis + 1]), error=error)
        starts.append(start + positions(bins, axis).to(start.dtype) * extent)
        extents.append(extent)
        counts.append(interpolation.to_position(count))

    def read(row: Value, column: Value, images: Value, which: Value, *pairs: Value) -> Value:
        coordinates, is_near = [], constant(True, DType.BOOL)
        for axis, number in enumerate((row, column)):
            (start, extent, count), size = pairs[axis::2], images.shape[axis + 1]
            point = start + (number.to(start.dtype) + 0.5) * extent / count.to(start.dtype)
            coordinates.append(prim.minimum(prim.maximum(point, 0), size - 1))
            is_near = is_near & (point >= -1) & (point <= size)
        terms = interpolation.weighted_pixels(images, which, coordinates, "linear", "edge")
        return select(with_unit_axes(is_near, -1), reduce(composites.add if mode == "avg" else prim.maximum, terms), 0)

    images, captured = channels_last(prim.widened(x)), [with_unit_axes(which, (1, 2)), *starts, *extents, *counts]
    total = _pooled("add" if mode == "avg" else "maximum", read, images, bins, counts, captured, sampling_ratio**2)
    if mode == "avg":
        total = total / with_unit_axes(prim.maximum(counts[0] * counts[1], 1), -1).to(total.dtype)
    return channels_second(total.to(x.dtype))


@within_rounding.op("RoiAlign@10", _ALIGNED, shape=_SHAPES, example=_ONE_REGION)
def roi_align_10(
    x: Value, rois: Value, batch_indices: Value, *, mode: Pooling = "avg",
    output_height: Count = 1, output_width: Count = 1, sampling_ratio: Ratio = 0, spatial_scale: float = 1.0,
) -> Value:  # fmt: skip
    """RoiAlign as it was before opset 16, with coordinates as in `output_half_pixel`."""
    return roi_align(
        x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", mode=mode,
        output_height=output_height, output_width=output_width, sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )  # fmt: skip


@within_rounding.op(
    "MaxRoiPool",
    floats("X", "rois"),
    shape=_SHAPES,
    example={"inputs": [IMAGE, [[0.0, 0.0, 0.0, 1.0, 1.0]]], "attrs": {"pooled_shape": [1, 1]}},
)
def max_roi_pool(
    x: Value, rois: Value, *,
    pooled_shape: Annotated[list[Count], Field(min_length=2, max_length=2)], spatial_scale: float = 1.0,
) -> Value:  # fmt: skip
    """Cut each region, `[image, x1, y1, x2, y2]`, into bins of whole pixels, and give the largest of each, or 0."""
    image, *corners = _columns(rois, 5)
    left, top, right, bottom = (_rounded_away(each * spatial_scale) for each in corners)
    which = index_into("rois", interpolation.to_position(image), x.shape[0])
    bins, starts, counts = (rois.shape[0], *pooled_shape), [], []
    for axis, first, last in ((1, top, bottom), (2, left, right)):
        extent, number = prim.maximum(last - first + 1, 1) / bins[axis], positions(bins, axis).to(first.dtype)
        start, stop = (
            prim.minimum(prim.maximum(interpolation.to_position(first + end), 0), x.shape[axis + 1])
            for end in (prim.floor(number * extent), prim.ceil((number + 1) * extent))
        )
        starts.append(start)
        counts.append(stop - start)

    def read(row: Value, column: Value, images: Value, which: Value, top: Value, left: Value) -> Value:
        return interpolation.pixels(images, which, [top + row, left + column])

    return channels_second(_pooled("maximum", read, channels_last(x), bins, counts, [which, *starts]))


def _rounded_away(x: Value) -> Value:
    """C's `round`, which takes halves away from 0."""
    whole = elementwise(Elementwise.TRUNC, x)
    return whole + elementwise(Elementwise.TRUNC, 2 * (x - whole))
