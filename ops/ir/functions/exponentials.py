"""exp, and the functions that are made of it. Each takes x as r + n ln 2, for the nearest such n."""

from math import ceil

from tensorops.ops.ir.functions import coefficients
from tensorops.ops.ir.functions.floats import (
    LN_2,
    Pair,
    as_bits,
    as_float,
    at_most,
    exponent_bias,
    fast_two_sum,
    fma,
    fraction_bits,
    nearest_integer,
    odd_tail,
    polynomial,
    split,
    with_sign_of,
)
from tensorops.ops.ir.value import Term, Value, constant, select


def exp(x: Value) -> Value:
    is_above_zero, bounded = _bounded(x)
    return select(is_above_zero, _scaled(*_exp_in_parts(bounded)), select(x < 0, 0, x))


def exp_of_pair(x: Pair) -> Pair:
    """So nearly correctly rounded that a result which a float can hold comes out exactly."""
    is_above_zero, bounded = _bounded(x.high)
    (r, r_low), n = _reduced(bounded, select(bounded.eq(x.high), x.low, 0))
    head, tail = fast_two_sum(1, r), r * r * polynomial(r, coefficients.EXPM1)
    high, low = fast_two_sum(head.high, fma(r_low, head.high + tail, head.low + tail))
    result = select(is_above_zero, _scaled(high, n), select(x.high < 0, 0, x.high))
    return Pair(result, low / high * result)


def expm1(x: Value) -> Value:
    """Half of it is computed, since 2^n may overflow where the result does not."""
    (head, low), n = _reduced(select(x < -40, -40, at_most(x, _highest(x) - 1)))
    r, scale = head + low, _times_power_of_two(constant(0.5, x.dtype), n)
    half = fma(scale, fma(r * r, polynomial(r, coefficients.EXPM1), low), fma(scale, head, scale - 0.5))
    return select(abs(x) > 0.25 / (1 << fraction_bits(x)), half * 2, x)


def sinh(x: Value) -> Value:
    half = _half_exp(size := abs(x))
    return with_sign_of(x, select(size < 1, size + odd_tail(size, coefficients.SINH), half - 0.25 / half))


def cosh(x: Value) -> Value:
    half = _half_exp(size := abs(x))
    return select(size >= 0, half + 0.25 / half, x)


def tanh(x: Value) -> Value:
    size = at_most(abs(x), 20)
    square = size * size
    small = fma(size * square, polynomial(square, coefficients.TANH), size)
    large = 1 - 2 / (_times_power_of_two(*_exp_in_parts(size * 2)) + 1)
    return with_sign_of(x, select(size < 0.625, small, large))


def erf(x: Value) -> Value:
    size = at_most(abs(x), 6 if x.dtype.bits == 64 else 4)
    small = fma(size, polynomial(size * size, coefficients.ERF), size)
    root = polynomial(size - 1, coefficients.ROOT_OF_ERFC)
    square = root * root
    return with_sign_of(x, select(size < 1, small, fma(-square, square, 1)))


def _highest(x: Value) -> int:
    """Past this, even half of exp(x) overflows."""
    return ceil((exponent_bias(x) + 2) * LN_2)


def _bounded(x: Value) -> tuple[Value, Value]:
    """Whether exp(x) is above 0, and an x that is safe to reduce. Underflow is slow on some processors."""
    is_above_zero = x > -ceil((exponent_bias(x) + fraction_bits(x)) * LN_2)
    return is_above_zero, select(is_above_zero, at_most(x, _highest(x)), 0)


def _reduced(x: Value, low: Term = 0) -> tuple[Pair, Value]:
    """r, and an integer whose lowest bits are n."""
    (n, bits), (ln_high, ln_low) = nearest_integer(x, 1 / LN_2), split(LN_2, x.dtype, 2)
    return Pair(fma(n, -ln_high, x), fma(n, -ln_low, low)), bits


def _exp_in_parts(x: Value) -> tuple[Value, Value]:
    """exp(r), and n."""
    (n, bits), (ln_high, ln_low) = nearest_integer(x, 1 / LN_2), split(LN_2, x.dtype, 2)
    r = fma(n, -ln_low, fma(n, -ln_high, x))
    return fma(fma(polynomial(r, coefficients.EXP), r, 1), r, 1), bits


def _half_exp(size: Value) -> Value:
    power, n = _exp_in_parts(at_most(size, _highest(size)))
    return _scaled(power, n - 1)


def _times_power_of_two(x: Value, n: Value) -> Value:
    """Neither x nor the result may be subnormal or infinite."""
    return as_float(as_bits(x) + (n << fraction_bits(x)))


def _scaled(x: Value, n: Value) -> Value:
    """x * 2^n. It takes two steps, so that the result can overflow or become subnormal."""
    half = n >> 1
    return _times_power_of_two(x, half) * _times_power_of_two(constant(1, x.dtype), n - half)
