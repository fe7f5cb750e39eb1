"""Where two arrays of one dtype and shape differ, and by how much."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.dtypes import Array, DType

_BLOCK = 2**16  # elements, so that the scratch memory does not grow with the arrays


def measure(actual: Array, expected: Array, tolerance: Tolerance | None = None) -> dict[str, Any] | None:
    """`count`, `first_index` and `max_ulps` of the elements that differ, or `None` if none does.

    Without a tolerance the bits must be equal, so two NaNs or two zeros can differ, by 0 ULPs.
    With one, any NaN equals any other, and -0.0 equals 0.0.
    """
    count, first, farthest, is_measurable = 0, 0, 0, True
    for places, ulps, has_lone_nan in _differences(actual, expected, tolerance):
        first = first if count else int(places[0])
        count, farthest = count + places.size, max(farthest, int(ulps.max()))
        is_measurable = is_measurable and not has_lone_nan
    if not count:
        return None
    index = [int(position) for position in np.unravel_index(first, actual.shape)]
    return {"count": count, "first_index": index, **({"max_ulps": farthest} if is_measurable else {})}


def differing(actual: Array, expected: Array, tolerance: Tolerance | None = None) -> Array:
    """A flat mask of the elements that `measure` counts."""
    if tolerance is None:
        return np.asarray(_bits(actual) != _bits(expected)).reshape(-1)
    mask = np.zeros(actual.size, bool)
    for places, _, _ in _differences(actual, expected, tolerance):
        mask[places] = True
    return mask


@np.errstate(all="ignore")
def largest_gap(actual: Array, expected: Array) -> int | float | None:
    """The largest absolute difference, or `None` if a NaN or an infinity stands against something else."""
    if not DType.of(actual.dtype).is_float:
        return max((int(ulps.max()) for _, ulps, _ in _differences(actual, expected, None)), default=0)
    largest = 0.0
    for _, a, b in _blocks(actual, expected):
        if not np.isfinite(gap := (gaps := abs(a.astype(np.float64) - b.astype(np.float64))).max()):
            gap = gaps[(a != b) & ((a == a) | (b == b))].max(initial=0)
        largest = float(np.maximum(largest, gap))
    return largest if np.isfinite(largest) else None


def _blocks(actual: Array, expected: Array) -> Iterator[tuple[int, Array, Array]]:
    a, b = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, a.size, _BLOCK):
        check_cancelled()
        yield start, a[start : start + _BLOCK], b[start : start + _BLOCK]


def _bits(array: Array) -> Array:
    return array if array.dtype == bool else array.view(f"u{array.itemsize}")


def _differences(actual: Array, expected: Array, tolerance: Tolerance | None) -> Iterator[tuple[Array, Array, bool]]:
    """For each block with any: their flat indices, their sizes in ULPs, and whether one is a NaN against a number."""
    dtype = DType.of(actual.dtype)
    for start, a, b in _blocks(actual, expected):
        places = np.flatnonzero(_bits(a) != _bits(b))
        if not places.size:
            continue
        a, b = a[places], b[places]
        with np.errstate(all="ignore"):
            nans = (a != a).astype(np.int8) + (b != b)
            ulps = np.where(nans > 0, np.uint64(0), _ulps_between(a, b, dtype))
            kept = np.ones(places.size, bool) if tolerance is None else (nans == 1) | ~_within(a, b, ulps, tolerance)
        if kept.any():
            yield start + places[kept], ulps[kept], bool((nans == 1).any())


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
