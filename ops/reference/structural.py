"""Views, and the primitives that move elements about."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import Window, replaced, windowed, windowed_strides
from tensorops.ops.reference.multiply_add import matmul
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.limits import Limits

# NumPy cannot be interrupted, so it is given about a tenth of a second's work at a time.
_MOST_UPDATES = 2**21


def guard(x: Array, refused: Array, *, error: TensorOpsError, sizes: Sequence[int]) -> Array:
    if refused:  # The plan is cached, and raising its own error would pin this call's arrays to it.
        start, *rests = error.detail.rsplit("{}", len(sizes))
        raise type(error)(start + "".join(f"{size}{rest}" for size, rest in zip(sizes, rests, strict=True)), error.loc)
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
            check_cancelled()
            places: Any = (*before, indices[start : start + batch])
            apply(result, places, updates[*before, start : start + batch])
        if how in ("maximum", "minimum") and x.dtype in (np.float32, np.float64) and not result.all():
            zeros, last = np.nonzero(updates == 0), x.copy()  # Which of two zeros NumPy keeps depends on the processor.
            last[*zeros[:axis], indices[zeros[axis]], *zeros[axis + 1 :]] = updates[zeros]
            np.copyto(result, last, where=result == 0)
    return result


def suppress(boxes: Array, eligible: Array, threshold: Array, *, most: int) -> Array:
    kept = np.zeros(eligible.shape, np.bool_)
    for row in np.flatnonzero(eligible.any(1)):
        left = np.flatnonzero(eligible[row])
        lower, upper = boxes[row, left, :2].T, boxes[row, left, 2:].T
        areas = (upper - lower).prod(0)
        for _ in range(most):
            check_cancelled()
            kept[row, left[0]] = True
            sides = np.minimum(upper, upper[:, :1]) - np.maximum(lower, lower[:, :1])
            shared = sides[0] * sides[1]
            stays = ~((sides > 0).all(0) & (shared / (areas[0] + areas - shared) > threshold))
            stays[0] = False
            if not stays.any():
                break
            left, lower, upper, areas = left[stays], lower[:, stays], upper[:, stays], areas[stays]
    return kept


def descend(x: Array, roots: Array, splits: Array, thresholds: Array, *, depth: int) -> Array:
    nodes = roots.repeat(len(x))
    walking = np.arange(nodes.size)
    for _ in range(depth):
        check_cancelled()
        walking = walking[nodes[walking] >= 0]
        at = nodes[walking]
        nodes[walking] = splits[at, 1 + (x[walking % len(x), splits[at, 0]] >= thresholds[at])]
    return ~nodes.reshape(len(roots), len(x))


def enforce_coordinates(count: int, rank: int, limits: Limits) -> None:
    """The one size that a plan cannot know."""
    limits.enforce("max_result_bytes", count * rank * 8, "the coordinates would take {} bytes", "submit a job")


def nonzero(mask: Array, *, axis_first: bool, limits: Limits) -> Array:
    enforce_coordinates(int(np.count_nonzero(mask)), mask.ndim, limits)
    coordinates = np.argwhere(mask).astype(np.int64, copy=False)
    return coordinates.T if axis_first else coordinates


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
    Structural.SUPPRESS: suppress,
    Structural.DESCEND: descend,
    Structural.RESULT: lambda results, n: results.item()[n],
}
