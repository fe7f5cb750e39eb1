"""The closed set of primitives that every op lowers to, and that every back end runs.

Dialect differences end here: casts and value checks are explicit, and differing arithmetic has
differing primitives.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Elementwise(StrEnum):
    """Primitives that map elements to elements. Operands broadcast, and share a dtype unless noted.

    Each means what the NumPy ufunc of its name means, but for those that `functions` defines. float16 and bfloat16
    results are rounded at every step.
    """

    CAST = auto()  # to the result's dtype; to the same dtype, a copy
    BITCAST = auto()  # the same bits, between a float and an integer of its width
    SELECT = auto()  # a bool, then two values, whose bits are copied
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FMA = auto()  # a * b + c in float32 or float64, rounded once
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
    THREEFRY = auto()  # random bits, from a uint64 key and a uint64 counter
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
    SIZES = auto()  # a small constant in which some elements are symbolic sizes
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
    SUPPRESS = auto()
    DESCEND = auto()
    LOOP = auto()  # See `loops` for these two.
    RESULT = auto()


class Category(Enum):
    """What the planner can do with a primitive."""

    LEAF = auto()
    VIEW = auto()  # It becomes index arithmetic.
    POINTWISE = auto()  # A kernel can compute any one element.
    ALONG_AXES = auto()  # A kernel computes it a line at a time.
    CONTRACTION = auto()  # It heads a kernel.
    OPAQUE = auto()  # It is a step of its own.


class Traits(NamedTuple):
    category: Category
    work: int = 1
    """Operations for each element, of its result or its largest operand."""
    scratch: int = 0
    """Bytes of working memory for each element of its first operand."""
    takes_whole_lines: bool = False
    """Whether any part of its result needs all of its operand along its axes."""


_SORT = Traits(Category.OPAQUE, work=32, scratch=16, takes_whole_lines=True)
_VIEW = Traits(Category.VIEW, work=0)
_LINE = Traits(Category.ALONG_AXES, takes_whole_lines=True)

TRAITS: dict[Elementwise | Structural, Traits] = {
    **dict.fromkeys(Elementwise, Traits(Category.POINTWISE)),
    Structural.INPUT: Traits(Category.LEAF),
    Structural.CONSTANT: Traits(Category.LEAF),
    Structural.SIZES: Traits(Category.LEAF),
    Structural.GUARD: Traits(Category.OPAQUE),
    Structural.RESHAPE: _VIEW,
    Structural.TRANSPOSE: _VIEW,
    Structural.BROADCAST: _VIEW,
    Structural.SLICE: _VIEW,
    Structural.WINDOWS: _VIEW,
    Structural.IOTA: Traits(Category.POINTWISE),
    Structural.CONCAT: Traits(Category.POINTWISE),
    Structural.GATHER: Traits(Category.POINTWISE),
    Structural.SCATTER: Traits(Category.OPAQUE, work=32),
    Structural.NONZERO: Traits(Category.OPAQUE),
    Structural.REDUCE: _LINE,
    Structural.ARG_REDUCE: _LINE,
    Structural.SCAN: _LINE,
    Structural.SORT: _SORT,
    Structural.ARGSORT: _SORT,
    Structural.TOP_K: _SORT,
    Structural.SEARCHSORTED: _SORT._replace(takes_whole_lines=False),
    Structural.MATMUL: Traits(Category.CONTRACTION),
    Structural.SUPPRESS: Traits(Category.OPAQUE, work=64),
    Structural.DESCEND: Traits(Category.OPAQUE, work=32),
    Structural.LOOP: Traits(Category.OPAQUE),
    Structural.RESULT: Traits(Category.OPAQUE, work=0),
}

LEAVES, VIEWS, ALONG_AXES = (
    frozenset(primitive for primitive, traits in TRAITS.items() if traits.category is category)
    for category in (Category.LEAF, Category.VIEW, Category.ALONG_AXES)
)
