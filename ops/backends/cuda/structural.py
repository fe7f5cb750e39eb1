"""The primitives that no fused kernel holds. Sizes are read from the arrays, since a plan's may depend on data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorops.ops.backends.cuda import fused
from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.launch import for_each
from tensorops.ops.backends.cuda.stream import Stream
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import Window, replaced, row_major, windowed, windowed_strides, with_free_axis_filled
from tensorops.ops.reference import structural as reference
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import Limits

_RUN = 64  # elements that one task of a scan takes


def guard(stream: Stream, x: DeviceArray, refused: DeviceArray, **refusal: Any) -> DeviceArray:
    """This waits for the answer, so no kernel ever runs on a refused index."""
    flag = stream.download(refused)
    reference.guard(flag, flag, **refusal)
    return x


def reshape(stream: Stream, x: DeviceArray, *, shape: Sequence[int]) -> DeviceArray:
    target = with_free_axis_filled(shape, x.shape)
    return fused.contiguous(stream, x).viewed(target, row_major(target, x.dtype.itemsize))


def windows(stream: Stream, x: DeviceArray, *, windows: Sequence[Window]) -> DeviceArray:
    return x.viewed(windowed(x.shape, windows), windowed_strides(x.strides, x.shape, windows))


def concat(stream: Stream, *parts: DeviceArray, axis: int) -> DeviceArray:
    out = stream.empty(replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)
    stop = 0
    for part in parts:
        start, stop = stop, stop + part.shape[axis]
        fused.copy_into(stream, out.sliced([*[slice(None)] * axis, slice(start, stop)]), part)
    return out


def gather(stream: Stream, x: DeviceArray, indices: DeviceArray, *, axis: int) -> DeviceArray:
    out = stream.empty(replaced(x.shape, axis, *indices.shape), x.dtype)
    starts = x.viewed(out.shape, replaced(x.strides, axis, *[0] * indices.rank))
    views = [out, starts, indices.padded(axis, x.rank - axis - 1)]
    for_each(stream, f"gather<uint{x.dtype.bits}>", views, x.strides[axis])
    return out


def scatter(
    stream: Stream, x: DeviceArray, indices: DeviceArray, updates: DeviceArray, *, how: str, axis: int
) -> DeviceArray:
    out = fused.copy(stream, x)
    if not updates.size:
        return out
    flat = reshape(stream, indices, shape=[indices.size])
    order = _order(stream, flat)
    updates = reshape(stream, updates, shape=replaced(x.shape, axis, flat.size)).moved(axis, -1)
    target = out.moved(axis, -1)
    views = [target.lines().padded(0, 1), updates.lines().padded(0, 1), order, order.lines(), flat.lines()]
    for_each(stream, f"scatter<{x.dtype}, Update::{how}>", views, flat.size, target.strides[-1], updates.strides[-1])
    return out


def nonzero(stream: Stream, mask: DeviceArray, *, axis_first: bool, limits: Limits) -> DeviceArray:
    """Count each run of the mask, scan the counts, and have each run write its coordinates where the scan says."""
    flat = reshape(stream, mask, shape=[mask.size]).lines()
    counts = stream.empty((-(-mask.size // _RUN),), DType.INT64)
    for_each(stream, "count_true", [counts, flat], mask.size, _RUN)
    ends = _running_sum(stream, counts)
    found = int(stream.download(ends.sliced([-1]))) if mask.size else 0
    reference.enforce_coordinates(found, mask.rank, limits)
    out = stream.empty((mask.rank, found) if axis_first else (found, mask.rank), DType.INT64)
    if out.size:
        views = [out.viewed((), ()), flat, ends, stream.upload(np.array(mask.shape, np.int64)).lines()]
        for_each(stream, "coordinates", views, mask.size, _RUN, mask.rank, *out.strides[:: -1 if axis_first else 1])
    return out


def _running_sum(stream: Stream, counts: DeviceArray) -> DeviceArray:
    out, runs = stream.empty(counts.shape, counts.dtype), -(-counts.size // _RUN)
    line, ends = counts.lines(), counts
    if runs > 1:
        totals = stream.empty((runs,), counts.dtype)
        for_each(stream, "running_sum<true>", [totals.lines(), line, line], counts.size, _RUN, tasks_each=runs)
        ends = _running_sum(stream, totals)
    for_each(stream, "running_sum<false>", [out.lines(), line, ends.lines()], counts.size, _RUN, tasks_each=runs)
    return out


def sort(stream: Stream, x: DeviceArray, *, axis: int) -> DeviceArray:
    along = x.moved(axis, -1)
    order, out = _order(stream, along), stream.empty(x.shape, x.dtype)
    views = [out.moved(axis, -1), along.lines().padded(0, 1), order]
    for_each(stream, f"gather<uint{x.dtype.bits}>", views, along.strides[-1])
    return out


def argsort(stream: Stream, x: DeviceArray, *, axis: int) -> DeviceArray:
    return fused.contiguous(stream, _order(stream, x.moved(axis, -1)).moved(-1, axis))


def top_k(stream: Stream, x: DeviceArray, *, k: int, axis: int) -> DeviceArray:
    order = _order(stream, x.moved(axis, -1), descending=True).moved(-1, axis)
    return fused.copy(stream, order.sliced([*[slice(None)] * axis, slice(k)]))


def searchsorted(stream: Stream, ordered: DeviceArray, values: DeviceArray, *, side: str) -> DeviceArray:
    out = stream.empty(values.shape, DType.INT64)
    numbers = (ordered.size, ordered.strides[0], side == "right")
    for_each(stream, f"searchsorted<{ordered.dtype}>", [out, ordered.lines(), values], *numbers)
    return out


def suppress(
    stream: Stream, boxes: DeviceArray, eligible: DeviceArray, threshold: DeviceArray, *, most: int
) -> DeviceArray:
    out, corners = fused.copy(stream, eligible), fused.contiguous(stream, boxes)
    for_each(stream, "suppress", [out.lines(), corners.lines().lines(), threshold], out.shape[-1], most)
    return out


def descend(stream: Stream, *operands: DeviceArray, depth: int) -> DeviceArray:
    x, roots, splits, thresholds = (fused.contiguous(stream, each) for each in operands)
    out = stream.empty((roots.size, x.shape[0]), DType.INT32)
    for_each(stream, "descend", [out, x.lines(), roots.padded(0, 1), splits.lines().lines(), thresholds.lines()])
    return out


def matmul(
    stream: Stream, a: DeviceArray, b: DeviceArray, *, dtype: DType, terms: tuple[int, int | None] = (0, None)
) -> DeviceArray:
    a, b = (x.sliced([*[slice(None)] * (x.rank - last), slice(*terms)]) for last, x in enumerate((a, b), 1))
    columns, batch = b.moved(-1, -2), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = stream.empty((*batch, a.shape[-2], b.shape[-1]), dtype)
    views = [out, a.lines().padded(0, 1), columns.lines().padded(0, 1).moved(-1, -2)]
    function = f"matmul<{a.dtype}, {b.dtype}, {dtype}>"
    for_each(stream, function, views, a.shape[-1], a.strides[-1], columns.strides[-1])
    return out


def _order(stream: Stream, x: DeviceArray, *, descending: bool = False) -> DeviceArray:
    """The positions that sort the last axis, the lowest first on ties."""
    length, function = x.shape[-1], f"merge<{x.dtype}, {int(descending)}>"
    order, spare = stream.empty(x.shape, DType.INT64), stream.empty(x.shape, DType.INT64)
    for level in range(max((length - 1).bit_length(), 1)):
        order, spare = spare, order
        views = [order.lines(), x.lines(), spare.lines()]
        for_each(stream, function, views, length, 2**level, x.strides[-1], tasks_each=length)
    return order


FUNCTIONS: dict[Structural, Callable[..., DeviceArray]] = {
    Structural.GUARD: guard,
    Structural.RESHAPE: reshape,
    Structural.TRANSPOSE: lambda stream, x, axes: x.transposed(axes),
    Structural.BROADCAST: lambda stream, x, shape: x.broadcast(shape),
    Structural.SLICE: lambda stream, x, key: x.sliced(key),
    Structural.WINDOWS: windows,
    Structural.CONCAT: concat,
    Structural.GATHER: gather,
    Structural.SCATTER: scatter,
    Structural.NONZERO: nonzero,
    Structural.SORT: sort,
    Structural.ARGSORT: argsort,
    Structural.TOP_K: top_k,
    Structural.SEARCHSORTED: searchsorted,
    Structural.MATMUL: matmul,
    Structural.SUPPRESS: suppress,
    Structural.DESCEND: descend,
}
