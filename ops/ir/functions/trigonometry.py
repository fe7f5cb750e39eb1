"""sin, cos and tan, which take x as r + n pi/2 for the nearest such n, and their inverses."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import pairwise
from math import inf, ldexp

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.functions import coefficients
from tensorops.ops.ir.functions.floats import (
    Branch,
    Pair,
    as_bits,
    as_float,
    copysign,
    fast_two_sum,
    fma,
    fraction_bits,
    nearest_integer,
    odd_tail,
    polynomial,
    split,
    two_product,
    two_sum,
)
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.schemas.dtypes import DType

_TWO_OVER_PI = bytes.fromhex(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1deb1c"
    "b129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a6d1f"
    "6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6bab"
)
"""Its bits after the point."""
_HALF_PI = Fraction(256 ** len(_TWO_OVER_PI), int.from_bytes(_TWO_OVER_PI))


def sin(x: Value) -> Branch:
    return _periodic(x, lambda r, n: _negated_if(_sine(r, n), as_bits(x) >> x.dtype.bits - 1))


def cos(x: Value) -> Branch:
    return _periodic(x, lambda r, n: _sine(r, n + 1))


def tan(x: Value) -> Branch:
    return _periodic(x, lambda r, n: _negated_if(_tangent(r, n), as_bits(x) >> x.dtype.bits - 1))


def asin(x: Value) -> Value:
    is_small, t = _sine_of_a_small_angle(x)
    turns, factor = (select(is_small, small, constant(large, x.dtype)) for small, large in ((0, 1), (1, -2)))
    return copysign(_turned(turns, factor, t, odd_tail(t, coefficients.ASIN)), x)


def acos(x: Value) -> Value:
    is_small, t = _sine_of_a_small_angle(x)
    turns = select(is_small, 1, select(x < 0, 2, constant(0, x.dtype)))
    return _turned(turns, select(is_small, -copysign(1, x), copysign(2, x)), t, odd_tail(t, coefficients.ASIN))


def atan(x: Value) -> Value:
    return atan2(x, constant(1, x.dtype))


def atan2(y: Value, x: Value) -> Value:
    rise, run, zero, one = abs(y), abs(x), constant(0, x.dtype), constant(1, x.dtype)
    is_steep, is_left = rise > run, elementwise(Elementwise.SIGNBIT, x)
    t = select(is_steep, run, rise) / select(is_steep, rise, run)
    t = select(rise.eq(run), select(rise.eq(0), 0, one), t)  # Zeros and infinities have no quotient.
    turns, factor = select(is_steep, one, select(is_left, 2, zero)), select(is_steep ^ is_left, -1, one)
    return copysign(_turned(turns, factor, t, odd_tail(t, coefficients.ATAN)), y)


def _sine_of_a_small_angle(x: Value) -> tuple[Value, Value]:
    """Whether |x| is one. If not, that of half the angle whose cosine it is."""
    is_small = abs(x) <= 0.5
    return is_small, select(is_small, abs(x), prim.sqrt(fma(abs(x), -0.5, 0.5)))


def _turned(turns: Value, factor: Value, t: Value, tail: Value) -> Value:
    """turns * pi/2 + factor * (t + tail)"""
    high, low = Pair.of(_HALF_PI, t.dtype)
    head = fma(factor, t, turns * high)
    lost = fma(factor, t, turns * high - head)  # A whole ulp, where the head is above 1 and the result below.
    return head + fma(factor, tail, fma(turns, low, lost))


def _periodic(x: Value, function: Callable[[Pair, Value], Value]) -> Branch:
    """The function is given the r of |x|, and an integer whose lowest bits are n."""
    size = abs(x)
    is_large = (size > 1 << fraction_bits(x) - 6) & (size < inf)
    return Branch(is_large, function(*_payne_hanek(size)), function(*_cody_waite(size)))


def _cody_waite(x: Value) -> tuple[Pair, Value]:
    (n, bits), (first, second, third) = nearest_integer(x, 1 / _HALF_PI), split(-_HALF_PI, x.dtype, 3)
    product = two_product(n, second)
    high, low = two_sum(fma(n, first, x), product.high)
    return Pair(high, fma(n, third, low + product.low)), bits


def _payne_hanek(x: Value) -> tuple[Pair, Value]:
    """x * 2/pi modulo 4 in 128 bits, from x's significand and the 192 bits of 2/pi that matter at its exponent."""
    bits = as_bits(x.to(DType.FLOAT64))
    significand = bits & 2**52 - 1 | 2**52
    first, second, third = _bits_of_two_over_pi((bits >> 52) - 1013)
    product = significand * second
    lower = product + _upper_half_of_product(significand, third)
    upper = significand * first + _upper_half_of_product(significand, second) + (lower < product).to(DType.UINT64)
    fraction = (upper << 2 | lower >> 62).to(DType.INT64)
    pieces = fraction >> 21, (fraction & 2**21 - 1) << 22 | (lower << 2 >> 42).to(DType.INT64), lower & 2**40 - 1
    top, middle, bottom = (
        piece.to(DType.FLOAT64) * ldexp(1, -place) for piece, place in zip(pieces, (43, 86, 126), strict=True)
    )
    high, low = two_sum(top, middle)
    r = fast_two_sum(high, low + bottom).times(Pair.of(_HALF_PI, DType.FLOAT64))
    head = r.high.to(x.dtype)
    return Pair(head, (r.high - head.to(DType.FLOAT64) + r.low).to(x.dtype)), (upper + 2**61 >> 62).to(as_bits(x).dtype)


def _bits_of_two_over_pi(start: Value) -> list[Value]:
    """Three words from this bit on, where 64 zeros come first. Each bit of the position shifts the table or not."""
    table = (bytes(8) + _TWO_OVER_PI).ljust(8 * 35, b"\0")
    words = [constant(int.from_bytes(table[at : at + 8]), DType.UINT64) for at in range(0, len(table), 8)]
    for step in (16, 8, 4, 2, 1):
        is_shifted = (start & 64 * step).ne(0)
        words = [select(is_shifted, later, word) for word, later in zip(words, words[step:], strict=False)]
    return [word << (start & 63) | following >> 64 - (start & 63) for word, following in pairwise(words)]


def _upper_half_of_product(a: Value, b: Value) -> Value:
    (a_low, a_high), (b_low, b_high) = ((each & 2**32 - 1, each >> 32) for each in (a, b))
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 2**32 - 1)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _sine_and_cosine(r: Pair) -> tuple[Pair, Pair]:
    """Each as its first terms, and a smaller rest."""
    square = r.high * r.high
    head = fma(square, -0.5, 1)
    rest = fma(square * square, polynomial(square, coefficients.COS), fma(-r.high, r.low, fma(square, -0.5, 1 - head)))
    return Pair(r.high, fma(r.high * square, polynomial(square, coefficients.SIN), r.low * head)), Pair(head, rest)


def _sine(r: Pair, n: Value) -> Value:
    sine, cosine = (high + low for high, low in _sine_and_cosine(r))
    return _negated_if(select(n & 1, cosine, sine), n >> 1)


def _tangent(r: Pair, n: Value) -> Value:
    sine, cosine = (fast_two_sum(*each) for each in _sine_and_cosine(r))
    above, below = (Pair(*map(partial(select, n & 1), *each)) for each in ((cosine, sine), (sine, cosine)))
    quotient = above.high * (reciprocal := 1 / below.high)
    return _negated_if(fma(above.minus_multiple(quotient, below), reciprocal, quotient), n)


def _negated_if(x: Value, bits: Value) -> Value:
    """If the lowest bit is set."""
    return as_float(as_bits(x) ^ bits << x.dtype.bits - 1)
