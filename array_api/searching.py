"""Searching, sorting, and finding the distinct elements."""

from typing import Literal, NamedTuple

from tensorops.array_api.array_object import Array, Operand
from tensorops.array_api.graph import apply, apply_for_all


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The first position of the largest element, or of a NaN."""
    return Array(apply("argmax", x, axis=axis, keepdims=keepdims))


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The first position of the smallest element, or of a NaN."""
    return Array(apply("argmin", x, axis=axis, keepdims=keepdims))


def nonzero(x: Array, /) -> tuple[Array, ...]:
    """The coordinates of the elements that are not zero: one int64 vector for each axis."""
    return tuple(map(Array, apply_for_all("nonzero", x)))


def searchsorted(
    x1: Array, x2: Operand, /, *, side: Literal["left", "right"] = "left", sorter: Array | None = None
) -> Array:
    """Where each of x2 would go in x1, which is ascending, or is so in the order that sorter gives."""
    return Array(apply("searchsorted", x1, x2, sorter, side=side))


def where(condition: Array, x1: Operand, x2: Operand, /) -> Array:
    """Pick from x1 where the condition is true, and else from x2."""
    return Array(apply("where", condition, x1, x2))


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """Sort along an axis. It is always stable, and NaN counts as largest."""
    return Array(apply("sort", x, axis=axis, descending=descending, stable=stable))


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The positions that sort along an axis. It is always stable, and NaN counts as largest."""
    return Array(apply("argsort", x, axis=axis, descending=descending, stable=stable))


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Array:
    """Whether each element of x1 equals some element of x2. NaN equals nothing."""
    return Array(apply("isin", x1, x2, invert=invert))


def unique_all(x: Array, /) -> UniqueAll:
    """The distinct elements, where each first occurs, the inverse and the counts."""
    return UniqueAll(*map(Array, apply_for_all("unique_all", x)))


def unique_counts(x: Array, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    return UniqueCounts(*map(Array, apply_for_all("unique_counts", x)))


def unique_inverse(x: Array, /) -> UniqueInverse:
    """The distinct elements, and which of them each element is."""
    return UniqueInverse(*map(Array, apply_for_all("unique_inverse", x)))


def unique_values(x: Array, /) -> Array:
    """The distinct elements."""
    return Array(apply("unique_values", x))
