"""How alike two tensors of one shape are, estimated from a sample of their real values."""

import numpy as np

from tensorops.ops.diffing.quantization import Values
from tensorops.schemas.dtypes import Array, DType

_SAMPLE = 2**12  # elements


@np.errstate(all="ignore")
def distance(actual: Values, expected: Values, *, clips: bool = False) -> float:
    """The mean gap, as a share of how much the expected values vary. It is 0 only if they are equal.

    With `clips`, the expected values are first held to the range of the actual ones' quantisation.
    """
    if actual.array.shape != expected.array.shape or not actual.is_comparable(expected):
        return np.inf
    a, b = _samples(actual, expected)
    if (a == b).all() and np.array_equal(*in_one_dtype(actual, expected), equal_nan=actual.is_real):
        return 0.0
    if clips and actual.quantization and not actual.is_stored_as(expected):
        least, greatest, _ = actual.grid()
        b = b.clip(least.min(), greatest.max())
    return max(float(abs(a - b).mean() / (abs(b - b.mean()).mean() or abs(b).mean() or abs(a).mean() or 1)), 1e-30)


@np.errstate(all="ignore")
def correlation(actual: Values, expected: Values) -> float:
    """It stays high under a wrong scale, offset or activation. It is 0 if either is constant."""
    a, b = (each - each.sum() / max(each.size, 1) for each in _samples(actual, expected))
    return float(np.nan_to_num((a * b).sum() / np.sqrt((a * a).sum()) / np.sqrt((b * b).sum())))


def noise(expected: Values) -> float:
    """The distance that another order of summing can cause."""
    dtype = DType.of(expected.array.dtype)
    return 0 if not dtype.is_float else 1e-4 if dtype.itemsize > 2 else 1e-2


def in_one_dtype(a: Values, b: Values) -> tuple[Array, Array]:
    """As they are if they are stored alike, and else as real values, among which -0.0 is 0."""
    if a.is_stored_as(b):
        return a.array, b.array
    first, second = a.real(), b.real()
    dtype = np.promote_types(*(np.float32 if DType.of(x.dtype).is_half else x.dtype for x in (first, second)))
    return np.asarray(np.add(first, 0, dtype=dtype)), np.asarray(np.add(second, 0, dtype=dtype))


def _samples(a: Values, b: Values) -> list[Array]:
    stride = a.array.size // _SAMPLE | 1
    plain = (Values(x.real()) if x.quantization and x.quantization.axis is not None else x for x in (a, b))
    taken = in_one_dtype(*(each._replace(array=each.array.flat[::stride]) for each in plain))
    return [np.clip(np.nan_to_num(each.astype(np.float64)), -1e100, 1e100) for each in taken]
