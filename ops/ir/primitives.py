"""The closed set of primitives that every op lowers to, and that every back end runs.

Dialect differences end here: casts and value checks are explicit, and differing arithmetic has
differing primitives.
"""

from enum import StrEnum, auto


class Elementwise(StrEnum):
    """Primitives that map elements to elements. Operands broadcast, and share a dtype unless noted.

    Each means what the NumPy ufunc of its name means, but for those that `transcendentals` defines. float16 and
    bfloat16 results are rounded at every step.
    """

    CAST = auto()  # to the result's dtype; to the same dtype, a copy
    BITCAST = auto()  # the same bits, between a float and an integer of its width
    SELECT = auto()  # a bool, then two values, whose bits are copied
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FMA = auto()  # a * b + c in float32, rounded once
    DIVIDE = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    FMOD = auto()
    POWER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    NEGATIVE = auto()
    ABSOLUTE = auto()
    SIGN = auto()
    COPYSIGN = auto()
    NEXTAFTER = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    SQRT = auto()
    HYPOT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOGADDEXP = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    INVERT = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    ISNAN = auto()
    ISINF = auto()
    SIGNBIT = auto()


PREDICATES = frozenset(
    Elementwise(name) for name in ("equal", "not_equal", "less", "less_equal", "isnan", "isinf", "signbit")
)


class Structural(StrEnum):
    """Every other primitive. The functions that build them, in `builders`, say what each means."""

    INPUT = auto()
    CONSTANT = auto()
    GUARD = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    BROADCAST = auto()
    SLICE = auto()
    WINDOWS = auto()
    IOTA = auto()
    CONCAT = auto()
    GATHER = auto()
    SCATTER = auto()
    NONZERO = auto()
    REDUCE = auto()
    ARG_REDUCE = auto()
    SCAN = auto()
    SORT = auto()
    ARGSORT = auto()
    TOP_K = auto()
    SEARCHSORTED = auto()
    MATMUL = auto()
    CORRELATE = auto()
    SUPPRESS = auto()


LEAVES = frozenset({Structural.INPUT, Structural.CONSTANT})
VIEWS = frozenset(
    {Structural.RESHAPE, Structural.TRANSPOSE, Structural.BROADCAST, Structural.SLICE, Structural.WINDOWS}
)
ALONG_AXES = frozenset({Structural.REDUCE, Structural.ARG_REDUCE, Structural.SCAN})

EXACT = PREDICATES | frozenset(
    Elementwise(name)
    for name in """
        cast bitcast select add subtract multiply fma divide maximum minimum negative absolute sign copysign
        floor ceil trunc rint sqrt bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    """.split()  # noqa: SIM905
)
"""The primitives that give the same bits in any correct implementation, as all of them do on integers."""
