"""gemmlowp's functions in fixed point, for building tables.

The arrays are int64, and stand for numbers of a sign and `bits` further bits, which are 15 or 31.
"""

from functools import cache

import numpy as np

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import constant
from tensorops.ops.reference import evaluate
from tensorops.schemas.dtypes import Array, DType


def times(a: Array | int, b: Array | int, bits: int) -> Array:
    """a * b / 2^bits, with a half rounded up."""
    return _saturated(np.asarray(a * b + (1 << bits - 1)) >> bits, bits)


def shifted(x: Array, places: int, bits: int) -> Array:
    """x * 2^places. It saturates, or rounds a half away from zero."""
    return _saturated(x << places, bits) if places >= 0 else np.asarray((x + (1 << -places - 1) - (x < 0)) >> -places)


def _saturated(x: Array, bits: int) -> Array:
    return np.asarray(np.clip(x, -(1 << bits), (1 << bits) - 1))


def _fixed(real: float, bits: int) -> int:
    return int(shifted(np.array(round(real * 2**31)), bits - 31, 31))


@cache
def _exp_of_minus(x: float) -> float:
    return float(evaluate(prim.exp(constant(-x, DType.FLOAT64))))


def exp(x: Array, fraction_bits: int, bits: int) -> Array:
    """For x up to 0. A Taylor series about -1/8 takes the last quarter of x, and each higher bit is a factor."""
    quarter = 1 << fraction_bits - 2
    rest = x % quarter - quarter
    offset = (rest << bits - fraction_bits) + (1 << bits - 3)
    square = times(offset, offset, bits)
    fourth, third = times(square, square, bits), times(square, offset, bits)
    higher = times(shifted(fourth, -2, bits) + third, _fixed(1 / 3, bits), bits)
    centre = _fixed(_exp_of_minus(1 / 8), bits)
    result = _saturated(centre + times(centre, offset + shifted(higher + square, -1, bits), bits), bits)
    for power in range(-2, 5):
        factor = _fixed(_exp_of_minus(2.0**power), bits)
        result = np.where((rest - x) >> fraction_bits + power & 1, times(result, factor, bits), result)
    return np.where(x == 0, (1 << bits) - 1, np.where(x < -32 << fraction_bits, 0, result))


def _two_over_one_plus(x: Array) -> Array:
    """For an int16 from 0 to 1, by three of Newton's steps with 13 bits of fraction."""
    half = (x + 2**15) >> 1
    estimate = _fixed(48 / 17 / 4, 15) + times(half, _fixed(-32 / 17 / 4, 15), 15)
    for _ in range(3):
        estimate = estimate + shifted(times(estimate, 2**13 - times(half, estimate, 15), 15), 2, 15)
    return estimate


@cache
def logistic_table(fraction_bits: int) -> Array:
    """Of every int16 in ascending order, with 15 bits of fraction."""
    x = np.arange(-(2**15), 2**15)
    above = shifted(_two_over_one_plus(exp(-abs(x), fraction_bits, 15)), 1, 15)
    return np.select([x > 0, x < 0], [above, 2**15 - 1 - above], 2**14).astype(np.int16)


@cache
def tanh_table(fraction_bits: int) -> Array:
    """As `logistic_table`."""
    x = np.arange(-(2**15), 2**15)
    above = shifted(_two_over_one_plus(exp(-abs(x), fraction_bits - 1, 15)) - 2**13, 2, 15)
    return np.asarray(np.sign(x) * above, np.int16)


def reciprocal_root(x: int) -> tuple[int, int]:
    """For x below 2^27, as a 31-bit fraction and a power of two. Five of Newton's steps have 28 bits of fraction."""
    if x <= 1:
        return 2**31 - 1, 0
    pairs = (31 - x.bit_length()) // 2 - 1
    half, estimate = x << 2 * pairs - 2, np.array(2**28)
    for _ in range(5):
        cube = shifted(times(times(estimate, estimate, 31), estimate, 31), 6, 31)
        estimate = shifted(times(3 * 2**27, estimate, 31) - times(half, cube, 31), 3, 31)
    return int(times(estimate, 1518500250, 31)) << max(pairs - 11, 0), min(pairs - 11, 0)  # over the root of 2
