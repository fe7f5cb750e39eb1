"""Where two arrays of one dtype and shape differ, and by how much."""

from typing import Any

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.dtypes import Array, DType

_BLOCK = 2**16  # elements, so that the scratch memory does not grow with the arrays


def measure(actual: Array, expected: Array, tolerance: Tolerance | None = None) -> dict[str, Any] | None:
    """`count`, `first_index` and `max_ulps` of the elements that differ, or `None` if none does.

    Without a tolerance the bits must be equal, so two NaNs or two zeros can differ, by 0 ULPs.
    With one, any NaN equals any other, and -0.0 equals 0.0.
    """
    dtype = DType.of(actual.dtype)
    count, first, farthest, is_measurable = 0, 0, 0, True
    flat = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, actual.size, _BLOCK):
        checkpoint()
        a, b = (array[start : start + _BLOCK] for array in flat)
        bits = dtype.numpy if dtype is DType.BOOL else f"u{dtype.itemsize}"
        places = np.flatnonzero(a.view(bits) != b.view(bits))
        if not places.size:
            continue
        a, b = a[places], b[places]
        with np.errstate(all="ignore"):
            nans = (a != a).astype(np.int8) + (b != b)
            ulps = np.where(nans > 0, np.uint64(0), _ulps_between(a, b, dtype))
            kept = np.ones(places.size, bool) if tolerance is None else (nans == 1) | ~_within(a, b, ulps, tolerance)
        if kept.any():
            first = first if count else start + int(places[kept][0])
            count, farthest = count + int(kept.sum()), max(farthest, int(ulps[kept].max()))
            is_measurable = is_measurable and not (nans == 1).any()
    if not count:
        return None
    index = [int(position) for position in np.unravel_index(first, actual.shape)]
    return {"count": count, "first_index": index, **({"max_ulps": farthest} if is_measurable else {})}


def _within(actual: Array, expected: Array, ulps: Array, tolerance: Tolerance) -> Array:
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    # Between large integers, float64 would round the gap away.
    gap = abs(a - b) if DType.of(actual.dtype).is_float else ulps.astype(np.float64)
    is_near = np.isfinite(gap) & (gap <= tolerance.atol + tolerance.rtol * abs(b))
    return np.asarray((ulps <= np.uint64(tolerance.ulps)) | is_near)


def _ulps_between(a: Array, b: Array, dtype: DType) -> Array:
    """The distance in units in the last place (ULPs), as uint64."""
    first, second = _ordered_bits(a, dtype), _ordered_bits(b, dtype)
    return np.asarray(np.maximum(first, second).view(np.uint64) - np.minimum(first, second).view(np.uint64))


def _ordered_bits(x: Array, dtype: DType) -> Array:
    """Maps values to 64-bit integers, so that neighbouring values differ by 1."""
    if not dtype.is_float:
        return np.asarray(x, np.int64 if dtype.is_signed else np.uint64)
    bits = x.view(f"i{dtype.itemsize}").astype(np.int64)
    magnitude = bits & (2 ** (dtype.bits - 1) - 1)
    return np.asarray(np.where(bits < 0, -magnitude, magnitude))
