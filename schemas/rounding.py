"""Conversion to a float dtype with a single rounding to nearest even.

Going through a wider float rounds twice, and can land on the wrong neighbour. Rounding to odd on
the way keeps a trace of what was dropped, so that the last rounding comes out right
(Boldo and Melquiond, "When double rounding is odd", 2005).
"""

import numpy as np

from tensorops.schemas.dtypes import Array, DType


def round_to(array: Array, dtype: DType) -> Array:
    """Convert to a float dtype. Overflow gives an infinity."""
    with np.errstate(all="ignore"):
        if dtype is DType.BFLOAT16:
            exact = array.itemsize <= 2 or array.dtype == np.float32
            array = array.astype(np.float32, copy=False) if exact else _to_odd_float32(_to_odd_float64(array))
        elif array.dtype == DType.BFLOAT16.numpy:
            array = array.astype(np.float32)
        return array.astype(dtype.numpy, copy=False)


def integer_to_odd(value: int) -> int:
    """A Python integer rounded to odd at float64's 53 bits."""
    magnitude = abs(value)
    spare = max(magnitude.bit_length() - 53, 0)
    kept = (magnitude >> spare | (magnitude % (1 << spare) != 0)) << spare
    return -kept if value < 0 else kept


def _to_odd_float64(array: Array) -> Array:
    if array.dtype.kind in "iu" and array.itemsize == 8:
        sticky = (array & 0x7FF != 0).astype(array.dtype) << 11
        array = np.where((array >= 2**53) | (array <= -(2**53)), array >> 11 << 11 | sticky, array)
    return array.astype(np.float64, copy=False)


def _to_odd_float32(wide: Array) -> Array:
    narrow = wide.astype(np.float32)
    rounded_outward = np.abs(narrow) > np.abs(wide)
    inexact = (narrow != wide) & ~np.isnan(wide)
    return np.asarray((narrow.view(np.uint32) - rounded_outward) | inexact).view(np.float32)
