"""Elementwise functions. Operands broadcast, and are promoted as in NumPy 2."""

from tensorops.array_api.array_object import Array, Operand
from tensorops.array_api.graph import apply


def abs(x: Array, /) -> Array:
    """The magnitude. The lowest signed integer stays as it is."""
    return Array(apply("abs", x))


def acos(x: Array, /) -> Array:
    """The inverse cosine, in radians."""
    return Array(apply("acos", x))


def acosh(x: Array, /) -> Array:
    """The inverse hyperbolic cosine."""
    return Array(apply("acosh", x))


def add(x1: Operand, x2: Operand, /) -> Array:
    """Add. Integers wrap, and bools are or-ed."""
    return Array(apply("add", x1, x2))


def asin(x: Array, /) -> Array:
    """The inverse sine, in radians."""
    return Array(apply("asin", x))


def asinh(x: Array, /) -> Array:
    """The inverse hyperbolic sine."""
    return Array(apply("asinh", x))


def atan(x: Array, /) -> Array:
    """The inverse tangent, in radians."""
    return Array(apply("atan", x))


def atan2(x1: Operand, x2: Operand, /) -> Array:
    """The angle, in radians, of the point whose y is x1 and whose x is x2."""
    return Array(apply("atan2", x1, x2))


def atanh(x: Array, /) -> Array:
    """The inverse hyperbolic tangent."""
    return Array(apply("atanh", x))


def bitwise_and(x1: Operand, x2: Operand, /) -> Array:
    """And, bit by bit."""
    return Array(apply("bitwise_and", x1, x2))


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Array:
    """Shift left. A count that is negative or past the width gives 0."""
    return Array(apply("bitwise_left_shift", x1, x2))


def bitwise_invert(x: Array, /) -> Array:
    """Flip every bit."""
    return Array(apply("bitwise_invert", x))


def bitwise_or(x1: Operand, x2: Operand, /) -> Array:
    """Or, bit by bit."""
    return Array(apply("bitwise_or", x1, x2))


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Array:
    """Shift right. A count that is negative or past the width gives 0 or -1."""
    return Array(apply("bitwise_right_shift", x1, x2))


def bitwise_xor(x1: Operand, x2: Operand, /) -> Array:
    """Exclusive or, bit by bit."""
    return Array(apply("bitwise_xor", x1, x2))


def ceil(x: Array, /) -> Array:
    """Round up."""
    return Array(apply("ceil", x))


def clip(x: Array, /, min: Operand | None = None, max: Operand | None = None) -> Array:
    """Limit x to the range from min to max; either may be left out. NaN in any operand gives NaN."""
    return Array(apply("clip", x, min, max))


def conj(x: Array, /) -> Array:
    """The values unchanged, since no dtype is complex."""
    return Array(apply("conj", x))


def copysign(x1: Operand, x2: Operand, /) -> Array:
    """The magnitude of x1 with the sign of x2."""
    return Array(apply("copysign", x1, x2))


def cos(x: Array, /) -> Array:
    """The cosine of an angle in radians."""
    return Array(apply("cos", x))


def cosh(x: Array, /) -> Array:
    """The hyperbolic cosine."""
    return Array(apply("cosh", x))


def divide(x1: Operand, x2: Operand, /) -> Array:
    """Divide x1 by x2, giving a float."""
    return Array(apply("divide", x1, x2))


def equal(x1: Operand, x2: Operand, /) -> Array:
    """x1 == x2. NaN equals nothing."""
    return Array(apply("equal", x1, x2))


def exp(x: Array, /) -> Array:
    """e to the power x."""
    return Array(apply("exp", x))


def expm1(x: Array, /) -> Array:
    """exp(x) - 1, accurate near 0."""
    return Array(apply("expm1", x))


def floor(x: Array, /) -> Array:
    """Round down."""
    return Array(apply("floor", x))


def floor_divide(x1: Operand, x2: Operand, /) -> Array:
    """Divide and round down. An integer over 0 is 0, and the lowest integer over -1 is itself."""
    return Array(apply("floor_divide", x1, x2))


def greater(x1: Operand, x2: Operand, /) -> Array:
    """x1 > x2."""
    return Array(apply("greater", x1, x2))


def greater_equal(x1: Operand, x2: Operand, /) -> Array:
    """x1 >= x2."""
    return Array(apply("greater_equal", x1, x2))


def hypot(x1: Operand, x2: Operand, /) -> Array:
    """The square root of the sum of the squares, without overflow on the way."""
    return Array(apply("hypot", x1, x2))


def imag(x: Array, /) -> Array:
    """Zeros, since no dtype is complex."""
    return Array(apply("zeros_like", x))


def isfinite(x: Array, /) -> Array:
    """Whether an element is neither NaN nor an infinity."""
    return Array(apply("isfinite", x))


def isinf(x: Array, /) -> Array:
    """Whether an element is an infinity."""
    return Array(apply("isinf", x))


def isnan(x: Array, /) -> Array:
    """Whether an element is NaN."""
    return Array(apply("isnan", x))


def less(x1: Operand, x2: Operand, /) -> Array:
    """x1 < x2."""
    return Array(apply("less", x1, x2))


def less_equal(x1: Operand, x2: Operand, /) -> Array:
    """x1 <= x2."""
    return Array(apply("less_equal", x1, x2))


def log(x: Array, /) -> Array:
    """The natural logarithm."""
    return Array(apply("log", x))


def log1p(x: Array, /) -> Array:
    """log(1 + x), accurate near 0."""
    return Array(apply("log1p", x))


def log2(x: Array, /) -> Array:
    """The logarithm to base 2."""
    return Array(apply("log2", x))


def log10(x: Array, /) -> Array:
    """The logarithm to base 10."""
    return Array(apply("log10", x))


def logaddexp(x1: Operand, x2: Operand, /) -> Array:
    """log(exp(x1) + exp(x2)), without overflow on the way."""
    return Array(apply("logaddexp", x1, x2))


def logical_and(x1: Operand, x2: Operand, /) -> Array:
    """Whether both are not zero."""
    return Array(apply("logical_and", x1, x2))


def logical_not(x: Array, /) -> Array:
    """Whether an element is zero."""
    return Array(apply("logical_not", x))


def logical_or(x1: Operand, x2: Operand, /) -> Array:
    """Whether either is not zero."""
    return Array(apply("logical_or", x1, x2))


def logical_xor(x1: Operand, x2: Operand, /) -> Array:
    """Whether exactly one is not zero."""
    return Array(apply("logical_xor", x1, x2))


def maximum(x1: Operand, x2: Operand, /) -> Array:
    """The larger value, or NaN if either is."""
    return Array(apply("maximum", x1, x2))


def minimum(x1: Operand, x2: Operand, /) -> Array:
    """The smaller value, or NaN if either is."""
    return Array(apply("minimum", x1, x2))


def multiply(x1: Operand, x2: Operand, /) -> Array:
    """Multiply. Integers wrap, and bools are and-ed."""
    return Array(apply("multiply", x1, x2))


def negative(x: Array, /) -> Array:
    """Negate. Integers wrap."""
    return Array(apply("negative", x))


def nextafter(x1: Operand, x2: Operand, /) -> Array:
    """The next float after x1, toward x2."""
    return Array(apply("nextafter", x1, x2))


def not_equal(x1: Operand, x2: Operand, /) -> Array:
    """x1 != x2. NaN differs from everything."""
    return Array(apply("not_equal", x1, x2))


def positive(x: Array, /) -> Array:
    """The values unchanged."""
    return Array(apply("positive", x))


def pow(x1: Operand, x2: Operand, /) -> Array:
    """Raise x1 to the power x2. A negative integer exponent is `invalid_value`."""
    return Array(apply("pow", x1, x2))


def real(x: Array, /) -> Array:
    """The values unchanged, since no dtype is complex."""
    return x


def reciprocal(x: Array, /) -> Array:
    """1 / x. For integers the quotient is truncated."""
    return Array(apply("reciprocal", x))


def remainder(x1: Operand, x2: Operand, /) -> Array:
    """The remainder of floor_divide, with the sign of x2. An integer modulo 0 is 0."""
    return Array(apply("remainder", x1, x2))


def round(x: Array, /) -> Array:
    """Round to the nearest integer, and ties to even. As in NumPy, a bool becomes a float16."""
    return Array(apply("round", x))


def sign(x: Array, /) -> Array:
    """-1, 0 or 1, and NaN for NaN."""
    return Array(apply("sign", x))


def signbit(x: Array, /) -> Array:
    """Whether the sign bit is set, as it is in -0.0."""
    return Array(apply("signbit", x))


def sin(x: Array, /) -> Array:
    """The sine of an angle in radians."""
    return Array(apply("sin", x))


def sinh(x: Array, /) -> Array:
    """The hyperbolic sine."""
    return Array(apply("sinh", x))


def square(x: Array, /) -> Array:
    """Square. Integers wrap."""
    return Array(apply("square", x))


def sqrt(x: Array, /) -> Array:
    """The square root."""
    return Array(apply("sqrt", x))


def subtract(x1: Operand, x2: Operand, /) -> Array:
    """Subtract x2 from x1. Integers wrap."""
    return Array(apply("subtract", x1, x2))


def tan(x: Array, /) -> Array:
    """The tangent of an angle in radians."""
    return Array(apply("tan", x))


def tanh(x: Array, /) -> Array:
    """The hyperbolic tangent."""
    return Array(apply("tanh", x))


def trunc(x: Array, /) -> Array:
    """Round toward zero."""
    return Array(apply("trunc", x))
