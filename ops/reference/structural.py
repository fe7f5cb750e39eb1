"""Views, and the primitives that move elements about or multiply matrices."""

import copy
from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import Window, replaced, windowed, windowed_strides
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.limits import Limits

# NumPy cannot be interrupted, so it is given about a tenth of a second's work at a time.
_MOST_UPDATES = 2**21
_MOST_FLOAT_PRODUCTS, _MOST_INTEGER_PRODUCTS = 2**32, 2**25
_MOST_RESULTS = 2**22


def guard(x: Array, refused: Array, *, error: TensorOpsError) -> Array:
    if refused:
        raise copy.copy(error)  # The plan is cached, and a raised error would pin this call's arrays to it.
    return x


def windows(x: Array, *, windows: Sequence[Window]) -> Array:
    strides = windowed_strides(x.strides, x.shape, windows)
    bits = np.lib.stride_tricks.as_strided(
        x.view(f"u{x.itemsize}"), windowed(x.shape, windows), strides, writeable=False
    )
    return bits.view(x.dtype)  # `as_strided` loses bfloat16.


def scatter(x: Array, indices: Array, updates: Array, *, how: str, axis: int) -> Array:
    result, apply = x.copy(), np.ndarray.__setitem__ if how == "replace" else getattr(np, how).at
    if updates.size:
        updates, indices = updates.reshape(replaced(x.shape, axis, -1)), indices.reshape(-1)
        before, batch = [slice(None)] * axis, max(_MOST_UPDATES * indices.size // updates.size, 1)
        for start in range(0, indices.size, batch):
            checkpoint()
            places: Any = (*before, indices[start : start + batch])
            apply(result, places, updates[*before, start : start + batch])
    return result


def suppress(boxes: Array, eligible: Array, threshold: Array, *, most: int) -> Array:
    kept = np.zeros(eligible.shape, np.bool_)
    for row in np.flatnonzero(eligible.any(1)):
        left = np.flatnonzero(eligible[row])
        lower, upper = boxes[row, left, :2].T, boxes[row, left, 2:].T
        areas = (upper - lower).prod(0)
        for _ in range(most):
            checkpoint()
            kept[row, left[0]] = True
            sides = np.minimum(upper, upper[:, :1]) - np.maximum(lower, lower[:, :1])
            shared = sides[0] * sides[1]
            stays = ~((sides > 0).all(0) & (shared / (areas[0] + areas - shared) > threshold))
            stays[0] = False
            if not stays.any():
                break
            left, lower, upper, areas = left[stays], lower[:, stays], upper[:, stays], areas[stays]
    return kept


def enforce_coordinates(count: int, rank: int, limits: Limits) -> None:
    """The one size that a plan cannot know."""
    limits.enforce("max_result_bytes", count * rank * 8, "the coordinates would take {} bytes", "submit a job")


def nonzero(mask: Array, *, axis_first: bool, limits: Limits) -> Array:
    enforce_coordinates(int(np.count_nonzero(mask)), mask.ndim, limits)
    coordinates = np.argwhere(mask).astype(np.int64, copy=False)
    return coordinates.T if axis_first else coordinates


def matmul(a: Array, b: Array, *, dtype: DType) -> Array:
    """Of stacks of matrices that have one rank."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = np.empty((*batch, a.shape[-2], b.shape[-1]), dtype.numpy)
    _multiply_into(out, a, b)
    return out


def correlate(weights: Array, signals: Array, shifts: Array, *, reach: int, dtype: DType) -> Array:
    (groups, filters, depth), columns = weights.shape, signals.shape[-1] - reach
    out = np.empty((len(signals), groups, filters, columns), dtype.numpy)
    shifted, step = windows(signals, windows=[Window(3, columns)]), max(_MOST_RESULTS // (groups * depth), 1)
    for item, start in product(range(len(signals)), range(0, columns, step)):
        laid_out = shifted[item, :, :, :, start : start + step][:, :, shifts].reshape(groups, depth, -1)
        _multiply_into(out[item, :, :, start : start + step], weights, laid_out)
    return out


def _for_blas(x: Array, dtype: np.dtype[Any]) -> Array:
    """Before 2.3, NumPy adds up matrices that are strided both ways term by term, which loses digits."""
    is_strided = dtype.kind == "f" and x.itemsize not in x.strides[-2:]
    return x.astype(dtype, "C" if is_strided else "K", copy=False)


def _multiply_into(out: Array, a: Array, b: Array) -> None:
    most = _MOST_FLOAT_PRODUCTS if out.dtype.kind == "f" else _MOST_INTEGER_PRODUCTS
    axis = int(np.argmax(out.shape))
    if out.shape[axis] == 1 or (prod(out.shape) * a.shape[-1] <= most and out.size <= _MOST_RESULTS):
        checkpoint()
        np.matmul(_for_blas(a, out.dtype), _for_blas(b, out.dtype), out=out)
        return
    for half in (slice(out.shape[axis] // 2), slice(out.shape[axis] // 2, None)):
        key = (*[slice(None)] * axis, half)
        cuts_a, cuts_b = axis != out.ndim - 1 and a.shape[axis] > 1, axis != out.ndim - 2 and b.shape[axis] > 1
        _multiply_into(out[key], a[key] if cuts_a else a, b[key] if cuts_b else b)


FUNCTIONS: dict[Structural, Callable[..., Any]] = {
    Structural.GUARD: guard,
    Structural.RESHAPE: lambda x, shape: x.reshape(shape),
    Structural.TRANSPOSE: np.transpose,
    Structural.BROADCAST: np.broadcast_to,
    Structural.SLICE: lambda x, key: x[key],
    Structural.WINDOWS: windows,
    Structural.IOTA: lambda size: np.arange(size, dtype=np.int64),
    Structural.CONCAT: lambda *parts, axis: np.concatenate(parts, axis),
    Structural.GATHER: np.take,
    Structural.SCATTER: scatter,
    Structural.NONZERO: nonzero,
    Structural.MATMUL: matmul,
    Structural.CORRELATE: correlate,
    Structural.SUPPRESS: suppress,
}
