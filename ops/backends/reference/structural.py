"""The primitives that are not elementwise, in NumPy."""

import copy
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tensorops.ops.ir.primitives import Structural
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.limits import Limits

_TOP_K_BATCH = 2**18  # elements


def guard(x: Array, refused: Array, *, error: TensorOpsError) -> Array:
    if refused:
        raise copy.copy(error)  # The plan is cached, and a raised error would pin this call's arrays to it.
    return x


def scatter_add(x: Array, indices: Array, updates: Array, *, axis: int) -> Array:
    result = x.copy()
    places: Any = (*[slice(None)] * axis, indices)
    np.add.at(result, places, updates)
    return result


def enforce_coordinates(count: int, rank: int, limits: Limits) -> None:
    """The one size that a plan cannot know."""
    limits.enforce("max_result_bytes", count * rank * 8, "the coordinates would take {} bytes", "submit a job")


def nonzero(mask: Array, *, axis_first: bool, limits: Limits) -> Array:
    enforce_coordinates(int(np.count_nonzero(mask)), mask.ndim, limits)
    coordinates = np.argwhere(mask).astype(np.int64, copy=False)
    return coordinates.T if axis_first else coordinates


def reduce(x: Array, *, how: str, axes: tuple[int, ...]) -> Array:
    start = {} if how in ("add", "multiply") else {"initial": DType.of(x.dtype).bounds[how == "minimum"]}
    return np.asarray(getattr(np, how).reduce(x, axes, x.dtype, keepdims=True, **start))


def sort(x: Array, *, axis: int) -> Array:
    # The quicker, unstable sort can be told from a stable one only by signed zeros and NaN payloads.
    telling = x.dtype.kind == "f" and (np.isnan(x).any() or np.signbit(x[x == 0]).any())
    return np.sort(x, axis, stable=bool(telling))


def top_k(x: Array, *, k: int, axis: int) -> Array:
    along_last = np.moveaxis(x, axis, -1)
    rows = along_last.reshape(-1, x.shape[axis])
    batch = max(_TOP_K_BATCH // rows.shape[1], 1)
    found = [_top_k_of_rows(rows[start : start + batch], k) for start in range(0, len(rows), batch)]
    return np.moveaxis(np.concatenate(found).reshape(*along_last.shape[:-1], k), -1, axis)


def _top_k_of_rows(rows: Array, k: int) -> Array:
    threshold = np.partition(rows, -k)[:, -k, None]  # NaN sorts last, so it counts as largest
    is_nan, threshold_is_nan = rows != rows, threshold != threshold
    chosen = (rows > threshold) | (is_nan & ~threshold_is_nan)
    tied = (rows == threshold) | (is_nan & threshold_is_nan)
    if np.count_nonzero(chosen) + np.count_nonzero(tied) > k * len(rows):
        tied &= tied.cumsum(axis=1) <= k - np.count_nonzero(chosen, axis=1, keepdims=True)
    # A stable ascending sort of the positions taken backwards, read backwards, has the lowest first on ties.
    positions = (np.flatnonzero(chosen | tied) % rows.shape[1]).reshape(-1, k)[:, ::-1]
    order = np.argsort(np.take_along_axis(rows, positions, 1), stable=True)[:, ::-1]
    return np.take_along_axis(positions, order, 1)


def searchsorted(ordered: Array, values: Array, *, side: Literal["left", "right"]) -> Array:
    return np.searchsorted(ordered, values, side)


FUNCTIONS: dict[Structural, Callable[..., Any]] = {
    Structural.GUARD: guard,
    Structural.RESHAPE: lambda x, shape: x.reshape(shape),
    Structural.TRANSPOSE: np.transpose,
    Structural.BROADCAST: np.broadcast_to,
    Structural.SLICE: lambda x, key: x[key],
    Structural.IOTA: lambda size: np.arange(size, dtype=np.int64),
    Structural.CONCAT: lambda *parts, axis: np.concatenate(parts, axis),
    Structural.GATHER: np.take,
    Structural.SCATTER_ADD: scatter_add,
    Structural.NONZERO: nonzero,
    Structural.REDUCE: reduce,
    Structural.ARG_REDUCE: lambda x, how, axis: getattr(np, how)(x, axis, keepdims=True),
    Structural.SCAN: lambda x, how, axis: getattr(np, how).accumulate(x, axis, x.dtype),
    Structural.SORT: sort,
    Structural.ARGSORT: lambda x, axis: np.argsort(x, axis, stable=True),
    Structural.TOP_K: top_k,
    Structural.SEARCHSORTED: searchsorted,
    Structural.MATMUL: np.matmul,
}
