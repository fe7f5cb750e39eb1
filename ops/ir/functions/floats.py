"""What the definitions are written in. Each of these serves float32 and float64 alike."""

from decimal import Context
from fractions import Fraction
from typing import NamedTuple

from tensorops.ops.ir.builders import bitcast, isnan
from tensorops.ops.ir.functions.coefficients import Polynomial
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Term, Value, constant, elementwise, select
from tensorops.schemas.dtypes import DType

LN_2, LN_10 = (Fraction(Context(prec=60).ln(number)) for number in (2, 10))


class Branch(NamedTuple):
    """A function's result, where some arguments take a costly way that is computed for them alone."""

    is_rare: Value
    rare: Value
    usual: Value


class Pair(NamedTuple):
    """A number as the sum of two floats, which has about twice their digits."""

    high: Value
    low: Value

    @classmethod
    def of(cls, number: Fraction, dtype: DType) -> "Pair":
        return cls(*(constant(part, dtype) for part in split(number, dtype, 2)))

    def times(self, other: "Pair | Value") -> "Pair":
        factor = other.high if isinstance(other, Pair) else other
        high, low = two_product(self.high, factor)
        low = fma(self.low, factor, low)
        return Pair(high, fma(self.high, other.low, low) if isinstance(other, Pair) else low)

    def plus_smaller(self, other: "Pair") -> "Pair":
        high, low = fast_two_sum(self.high, other.high)
        return Pair(high, low + (self.low + other.low))

    def minus_multiple(self, factor: Value, other: "Pair") -> Value:
        """What is left over, if the factor is the rounded quotient of the two."""
        return fma(-factor, other.low, fma(-factor, other.high, self.high) + self.low)


def two_sum(a: Value, b: Term) -> Pair:
    """Knuth's. Like the next two, it gives the rounded result and exactly what the rounding lost."""
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def fast_two_sum(larger: Term, smaller: Value) -> Pair:
    total = larger + smaller
    return Pair(total, smaller - (total - larger))


def two_product(a: Value, b: Term) -> Pair:
    product = a * b
    return Pair(product, fma(a, b, -product))


def split(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Ever smaller floats that add up to nearly the number."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.numpy.type(float(number - sum(map(Fraction, parts))))))
    return parts


def fraction_bits(x: Value) -> int:
    return 52 if x.dtype.bits == 64 else 23


def exponent_bias(x: Value) -> int:
    return 1023 if x.dtype.bits == 64 else 127


def as_bits(x: Value) -> Value:
    return bitcast(x, DType(f"uint{x.dtype.bits}"))


def as_float(bits: Value) -> Value:
    return bitcast(bits, DType(f"float{bits.dtype.bits}"))


def fma(a: Term, b: Term, c: Term) -> Value:
    return elementwise(Elementwise.FMA, a, b, c)


def copysign(magnitude: Term, sign: Value) -> Value:
    return elementwise(Elementwise.COPYSIGN, magnitude, sign)


def polynomial(x: Value, coefficients: Polynomial) -> Value:
    *others, last = map(float, coefficients[x.dtype is DType.FLOAT64].split())
    total = constant(last, x.dtype)
    for coefficient in reversed(others):
        total = fma(total, x, coefficient)
    return total


def odd_tail(x: Value, coefficients: Polynomial) -> Value:
    """What an odd function that starts as x adds to it."""
    square = x * x
    return x * square * polynomial(square, coefficients)


def nearest_integer(x: Value, factor: Fraction) -> tuple[Value, Value]:
    """To their product: as a float, and in the lowest bits of an integer."""
    rounder = 1.5 * (1 << fraction_bits(x))
    rounded = fma(x, float(factor), rounder)
    return rounded - rounder, as_bits(rounded)


def at_most(x: Value, bound: float) -> Value:
    """NaN becomes the bound."""
    return select(x < bound, x, bound)


def with_sign_of(x: Value, magnitude: Value) -> Value:
    """A NaN comes back as it went in."""
    return select(isnan(x), x, copysign(magnitude, x))
