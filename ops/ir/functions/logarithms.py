"""log, and the functions that are made of it. Each takes x as (1 + f) * 2^e, with 1 + f near 1."""

from fractions import Fraction
from math import inf, nan, sqrt

import numpy as np

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.functions import coefficients
from tensorops.ops.ir.functions.exponentials import exp_of_pair
from tensorops.ops.ir.functions.floats import (
    LN_2,
    LN_10,
    Pair,
    as_bits,
    as_float,
    copysign,
    exponent_bias,
    fast_two_sum,
    fma,
    fraction_bits,
    polynomial,
    two_product,
    two_sum,
    with_sign_of,
)
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Term, Value, constant, elementwise, select
from tensorops.schemas.dtypes import DType


def log(x: Value) -> Value:
    return _corrected_log(x, 0)


def log2(x: Value) -> Value:
    return _log_to_base(x, LN_2)


def log10(x: Value) -> Value:
    return _log_to_base(x, LN_10)


def log1p(x: Value) -> Value:
    total = x + 1
    return select(x.eq(0), x, _corrected_log(total, (x - (total - 1)) / total))


def logaddexp(a: Value, b: Value) -> Value:
    """With more digits than the result has, since the larger operand and the logarithm may cancel."""
    larger, smaller = (select(a < b, *pair).to(DType.FLOAT64) for pair in ((b, a), (a, b)))
    high, low = two_sum(smaller, -larger)
    ratio = exp_of_pair(Pair(select(a.eq(b), 0, high), select(a.eq(b), 0, low)))  # Infinities have no difference.
    if a.dtype is DType.FLOAT32:
        return (larger + log1p(ratio.high)).to(a.dtype)
    total = fast_two_sum(1, ratio.high)
    logarithm = _log_as_pair(total.high)
    high, low = two_sum(larger, logarithm.high)
    rest = low + (logarithm.low + (total.low + ratio.low) / total.high)
    return select(prim.isinf(larger), larger + ratio.high, high + rest)


def asinh(x: Value) -> Value:
    return with_sign_of(x, _unless_tiny(size := abs(x), _log_of_sum_with_root(size, 1)))


def acosh(x: Value) -> Value:
    return select(x < 1, nan, _log_of_sum_with_root(x, -1))


def atanh(x: Value) -> Value:
    above, below = fast_two_sum(1, size := abs(x)), fast_two_sum(1, -size)
    ratio = above.high / below.high
    return with_sign_of(
        x, _unless_tiny(size, _corrected_log(ratio, above.minus_multiple(ratio, below) / above.high) * 0.5)
    )


def power(x: Value, y: Value) -> Value:
    """With the special values of C's `pow`."""
    size, half = abs(x), y * 0.5
    logarithm = _log_as_pair(size)
    result = exp_of_pair(Pair(_in_domain(size, logarithm.high), logarithm.low).times(y)).high
    result = select(y.eq(0) | x.eq(1) | (size.eq(1) & prim.isinf(y)), 1, result)
    is_integer, is_even = (elementwise(Elementwise.TRUNC, each).eq(each) for each in (y, half))
    result = select(is_integer, select(is_even, result, copysign(result, x)), select((x < 0) & (x > -inf), nan, result))
    for exponent in simple_exponents(x.dtype):
        result = select(y.eq(exponent), simple_power(x, exponent), result)
    return result


def simple_exponents(dtype: DType) -> tuple[float, ...]:
    """The powers that take a few exact primitives, to which the planner rewrites a constant exponent."""
    return (-1, 0.5, 1, 2) if dtype is DType.FLOAT64 else (-1, 0.5, 1, 2, 3, 4)


def simple_power(x: Value, exponent: float) -> Value:
    if exponent == 0.5:  # `pow` differs from `sqrt` at -0.0 and -inf.
        return select(x.eq(-inf), inf, prim.sqrt(x + 0))
    if exponent <= 2:
        return 1 / x if exponent == -1 else x * x if exponent == 2 else x
    wide = x.to(DType.FLOAT64)
    square = wide * wide
    return (square * (wide if exponent == 3 else square)).to(x.dtype)


def _split(x: Value) -> tuple[Value, Value]:
    """e and f, for a positive and finite x. e is converted by laying it in the fraction of a float."""
    digits, bias = fraction_bits(x), exponent_bias(x)
    one, root_half, carrier = np.array([1, sqrt(0.5), 1 << digits], x.dtype.numpy).view(f"u{x.dtype.itemsize}").tolist()
    is_subnormal = x < float(Fraction(2, 1 << bias))
    bits = as_bits(select(is_subnormal, x * (1 << digits), x))
    biased = (bits + (one - root_half)) >> digits
    offset = select(is_subnormal, (1 << digits) + bias + digits, constant((1 << digits) + bias, x.dtype))
    return as_float(biased | carrier) - offset, as_float(bits + one - (biased << digits)) - 1


def _in_domain(x: Value, logarithm: Value) -> Value:
    return select((x > 0) & (x < inf), logarithm, select(x < 0, nan, select(x.eq(0), -inf, x)))


def _corrected_log(x: Value, correction: Term) -> Value:
    """log(x) plus a small correction, which is added before the last roundings."""
    (e, f), ln_2 = _split(x), Pair.of(LN_2, x.dtype)
    tail = fma(f * f, polynomial(f, coefficients.LOG), fma(e, ln_2.low, correction))
    return _in_domain(x, fma(e, ln_2.high, f + tail))


def _log_to_base(x: Value, ln_base: Fraction) -> Value:
    """Powers of the base give whole numbers."""
    e, f = _split(x)
    near = Pair(f, f * f * polynomial(f, coefficients.LOG)).times(Pair.of(1 / ln_base, x.dtype))
    high, low = Pair.of(LN_2 / ln_base, x.dtype).times(e).plus_smaller(near)
    return _in_domain(x, high + low)


def _log_as_pair(x: Value) -> Pair:
    """log(1 + f) is 2 atanh(s), for s = f / (2 + f)."""
    e, f = _split(x)
    below, two_thirds = fast_two_sum(2, f), Pair.of(Fraction(2, 3), x.dtype)
    high = f * (reciprocal := 1 / below.high)
    s = Pair(high, fma(-high, below.low, fma(-high, below.high, f)) * reciprocal)
    square = s.times(s)
    series = fast_two_sum(
        two_thirds.high, fma(square.high, polynomial(square.high, coefficients.ATANH), two_thirds.low)
    )
    near = Pair(s.high * 2, s.low * 2).plus_smaller(square.times(s).times(series))
    return Pair.of(LN_2, x.dtype).times(e).plus_smaller(near)


def _log_of_sum_with_root(x: Value, addend: int) -> Value:
    """log(x + sqrt(x^2 + addend)), which is log(x) + log(2) where x is large."""
    is_large = x > 8 << fraction_bits(x) // 2
    square, root = two_product(x, x), prim.sqrt(fma(x, x, addend))
    radicand = two_sum(square.high, addend)
    rest = fma(-root, root, radicand.high) + (radicand.low + square.low)
    total = two_sum(x, root)
    correction = fma(total.low, root, rest * 0.5) / (root * total.high)
    correction = select(is_large, float(LN_2), select(root.eq(0), 0, correction))
    return _corrected_log(select(is_large, x, total.high), correction)


def _unless_tiny(x: Value, result: Value) -> Value:
    """An odd function that starts as x rounds to x, where x^2 is below the last place of 1."""
    return select(x < 0.5 / (1 << fraction_bits(x) // 2), x, result)
