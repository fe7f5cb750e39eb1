"""The other functions of two floats."""

from math import inf, ldexp

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.functions.floats import as_bits, copysign, exponent_bias, fma
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise, select


def remainder(a: Value, b: Value) -> Value:
    """As in Python, it takes the divisor's sign."""
    rest = elementwise(Elementwise.FMOD, a, b)
    return select(rest.eq(0), copysign(0, b), select((rest < 0) ^ (b < 0), rest + b, rest))


def floor_divide(a: Value, b: Value) -> Value:
    """The whole number that goes with the remainder."""
    rest, quotient = elementwise(Elementwise.FMOD, a, b), a / b
    near = (a - rest) / b - (rest.ne(0) & ((rest < 0) ^ (b < 0))).to(a.dtype)
    whole = prim.floor(near)
    rounded = select(near.eq(0), copysign(0, quotient), select(near - whole > 0.5, whole + 1, whole))
    return select(b.eq(0), quotient, rounded)


def nextafter(a: Value, b: Value) -> Value:
    """Of two zeros the second, as in C and the array API standard."""
    bits = as_bits(select(a.eq(0), copysign(0, b), a))
    moved = prim.bitcast(select(a.eq(0) | (a < b).eq(a > 0), bits + 1, bits - 1), a.dtype)
    return select(a.eq(b), b, select(prim.isnan(a) | prim.isnan(b), a + b, moved))


def hypot(a: Value, b: Value) -> Value:
    """Scaled where a square would overflow or lose digits."""
    larger, smaller = (abs(select(abs(a) < abs(b), *pair)) for pair in ((b, a), (a, b)))
    edge, factor = (ldexp(1, exponent_bias(a) * tenths // 10) for tenths in (4, 7))
    scale, back = (
        select(larger > edge, 1 / each, select(larger < 1 / edge, each, constant(1, a.dtype)))
        for each in (factor, 1 / factor)
    )
    x, y = larger * scale, smaller * scale
    return select(prim.isinf(a) | prim.isinf(b), inf, prim.sqrt(fma(x, x, y * y)) * back)
