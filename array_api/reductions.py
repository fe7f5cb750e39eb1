"""Reductions, running totals and products."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from tensorops.array_api.array_object import Array, Axes
from tensorops.array_api.graph import apply


def all(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether no element is zero. True if there are none."""
    return Array(apply("all", x, axis=axis, keepdims=keepdims))


def any(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether any element is not zero. False if there are none."""
    return Array(apply("any", x, axis=axis, keepdims=keepdims))


def count_nonzero(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero, as int64."""
    return Array(apply("count_nonzero", x, axis=axis, keepdims=keepdims))


def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one."""
    return Array(apply("max", x, axis=axis, keepdims=keepdims))


def mean(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The mean: float64 for integers and bools, and NaN if there are no elements."""
    return Array(apply("mean", x, axis=axis, keepdims=keepdims))


def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one."""
    return Array(apply("min", x, axis=axis, keepdims=keepdims))


def sum(x: Array, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    """The sum. Integers and bools add up in 64 bits, and 16-bit floats in float32."""
    return Array(apply("sum", x, axis=axis, dtype=dtype, keepdims=keepdims))


def prod(x: Array, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    """The product. Integers and bools multiply in 64 bits, and 16-bit floats in float32."""
    return Array(apply("prod", x, axis=axis, dtype=dtype, keepdims=keepdims))


def std(x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The standard deviation: the square root of `var`."""
    return Array(apply("std", x, axis=axis, correction=correction, keepdims=keepdims))


def var(x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The variance: the squared deviations summed, over the count less `correction`."""
    return Array(apply("var", x, axis=axis, correction=correction, keepdims=keepdims))


def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """Running sums along an axis."""
    return Array(apply("cumulative_sum", x, axis=axis, dtype=dtype, include_initial=include_initial))


def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """Running products along an axis."""
    return Array(apply("cumulative_prod", x, axis=axis, dtype=dtype, include_initial=include_initial))


def diff(
    x: Array, /, *, axis: int = -1, n: int = 1, prepend: Array | None = None, append: Array | None = None
) -> Array:
    """Differences of neighbours along an axis, taken n times. Bools differ by exclusive or."""
    return Array(apply("diff", x, prepend, append, axis=axis, n=n))


def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product. Leading axes broadcast, and a vector stands for one row or one column."""
    return Array(apply("matmul", x1, x2))


def tensordot(x1: Array, x2: Array, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Array:
    """Sums of products over paired axes: so many last ones of x1 and first ones of x2, or those of two lists."""
    return Array(apply("tensordot", x1, x2, axes=axes))


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """Dot products along an axis, which has one size in both. The other axes broadcast."""
    return Array(apply("vecdot", x1, x2, axis=axis))
