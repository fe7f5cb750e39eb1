"""Views, and the primitives that move elements about or multiply matrices."""

import copy
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import replaced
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


def scatter_add(x: Array, indices: Array, updates: Array, *, axis: int) -> Array:
    result = x.copy()
    if updates.size:
        updates, indices = updates.reshape(replaced(x.shape, axis, -1)), indices.reshape(-1)
        before, batch = [slice(None)] * axis, max(_MOST_UPDATES * indices.size // updates.size, 1)
        for start in range(0, indices.size, batch):
            checkpoint()
            places: Any = (*before, indices[start : start + batch])
            np.add.at(result, places, updates[*before, start : start + batch])
    return result


def enforce_coordinates(count: int, rank: int, limits: Limits) -> None:
    """The one size that a plan cannot know."""
    limits.enforce("max_result_bytes", count * rank * 8, "the coordinates would take {} bytes", "submit a job")


def nonzero(mask: Array, *, axis_first: bool, limits: Limits) -> Array:
    enforce_coordinates(int(np.count_nonzero(mask)), mask.ndim, limits)
    coordinates = np.argwhere(mask).astype(np.int64, copy=False)
    return coordinates.T if axis_first else coordinates


def matmul(a: Array, b: Array) -> Array:
    """Of stacks of matrices that have one rank."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = np.empty((*batch, a.shape[-2], b.shape[-1]), np.float32 if DType.of(a.dtype).is_half else a.dtype)
    _multiply_into(out, a, b)
    return out


def _multiply_into(out: Array, a: Array, b: Array) -> None:
    most = _MOST_FLOAT_PRODUCTS if out.dtype.kind == "f" else _MOST_INTEGER_PRODUCTS
    axis = int(np.argmax(out.shape))
    if out.shape[axis] == 1 or (prod(out.shape) * a.shape[-1] <= most and out.size <= _MOST_RESULTS):
        checkpoint()
        np.matmul(a.astype(out.dtype, copy=False), b.astype(out.dtype, copy=False), out=out)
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
    Structural.IOTA: lambda size: np.arange(size, dtype=np.int64),
    Structural.CONCAT: lambda *parts, axis: np.concatenate(parts, axis),
    Structural.GATHER: np.take,
    Structural.SCATTER_ADD: scatter_add,
    Structural.NONZERO: nonzero,
    Structural.MATMUL: matmul,
}
