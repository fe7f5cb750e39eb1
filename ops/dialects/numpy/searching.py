"""Searching, sorting, and finding the distinct elements."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import flipped
from tensorops.ops.dialects.composites.unique import Unique, unique
from tensorops.ops.dialects.numpy.promotion import dialect, promoted_exactly
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

X = [Operand("x")]


def _flat(x: Value) -> Value:
    return prim.reshape(x, [x.size])


@dialect.op("argwhere", X)
def argwhere(x: Value) -> Value:
    """The coordinates of the elements that are not zero, as int64 `[count, rank]` in row-major order."""
    return prim.nonzero(x)


@dialect.op("nonzero", X, shape=[rank_of("x", at_least=1)], outputs=None)
def nonzero(x: Value) -> list[Value]:
    """The coordinates of the elements that are not zero: one int64 vector for each axis."""
    coordinates = prim.nonzero(x, axis_first=True)
    return [prim.slice_axis(coordinates, 0, axis) for axis in range(x.rank)]


def _position_of(how: Literal["argmax", "argmin"]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int | None = None, keepdims: bool = False) -> Value:
        if axis is not None:
            return prim.arg_reduce(how, x, axis, keepdims=keepdims)
        return prim.reshape(prim.arg_reduce(how, _flat(x), 0), [1] * x.rank if keepdims else [])

    return lower


dialect.add("argmax", X, _position_of("argmax"), "The first position of the largest element, or of a NaN.")
dialect.add("argmin", X, _position_of("argmin"), "The first position of the smallest element, or of a NaN.")


@dialect.op("sort", X)
def sort(x: Value, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """Sort along an axis. It is always stable, and NaN counts as largest."""
    return flipped(prim.sort(flipped(x, axis), axis), axis) if descending else prim.sort(x, axis)


@dialect.op("argsort", X)
def argsort(x: Value, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """The positions that sort along an axis. It is always stable, and NaN counts as largest."""
    if not descending:
        return prim.argsort(x, axis)
    from_the_end = flipped(prim.argsort(flipped(x, axis), axis), axis)
    return x.shape[axis] - 1 - from_the_end


@dialect.op("top_k", X, outputs=["values", "indices"], example={"inputs": [[3, 9, 1, 9]], "attrs": {"k": 3}})
def top_k(x: Value, *, k: Annotated[int, Field(lt=2**63)], axis: int = -1) -> tuple[Value, Value]:
    """The k largest along an axis, and their positions: descending, the lowest position first on ties, NaN largest."""
    found = prim.top_k(x, k, axis)
    return composites.take_along(x, found, one_axis(axis, x.rank)), found


@dialect.op(
    "searchsorted",
    [Operand("x1"), Operand("x2"), indices("sorter", optional=True)],
    shape=[rank_of("x1", exactly=1), rank_of("sorter", exactly=1)],
    example={"inputs": [[1, 3, 5], [0, 3, 6]]},
)
def searchsorted(x1: Value, x2: Value, sorter: Value | None, *, side: Literal["left", "right"] = "left") -> Value:
    """Where each of x2 would go in x1, which is ascending, or is so in the order that sorter gives."""
    if sorter is not None and sorter.shape != x1.shape:
        raise ShapeMismatch(f"sorter needs the shape of x1, {show(x1.shape)}, got {show(sorter.shape)}")
    return prim.searchsorted(x1 if sorter is None else composites.take(x1, sorter, 0), x2, side)


@dialect.op("isin", [Operand("x1"), Operand("x2")], dtype=promoted_exactly, example={"inputs": [[1, 2, 3], [3, 1]]})
def isin(x1: Value, x2: Value, *, invert: bool = False) -> Value:
    """Whether each element of x1 equals some element of x2. NaN equals nothing."""
    if x2.size == 0:
        return composites.filled(constant(invert, DType.BOOL), x1.shape)
    ordered = prim.sort(_flat(x2.to(x1.dtype)), 0)
    nearest = prim.gather(ordered, prim.minimum(prim.searchsorted(ordered, x1, "left"), x2.size - 1), 0)
    found = nearest.eq(x1)
    if x1.dtype is not x2.dtype:  # Between int64 and uint64, equal bits are equal values only below 2^63.
        found = found & (x1.to(DType.INT64) >= 0)
    return ~found if invert else found


def _unique(name: str, results: list[str], summary: str) -> None:
    def lower(x: Value) -> list[Value]:
        found = unique(x)
        found = found._replace(inverse_indices=prim.reshape(found.inverse_indices, x.shape))
        return [getattr(found, result) for result in results]

    dialect.add(
        name,
        X,
        lower,
        summary,
        outputs=results if len(results) > 1 else ["output"],
        notes=["The values ascend. No NaN equals another, and -0.0 equals 0.0."],
        example={"inputs": [[1, 1, 2, 5]]},
    )


_unique("unique_values", ["values"], "The distinct elements.")
_unique("unique_counts", ["values", "counts"], "The distinct elements, and how often each occurs.")
_unique("unique_inverse", ["values", "inverse_indices"], "The distinct elements, and which of them each element is.")
_unique(
    "unique_all", list(Unique._fields), "The distinct elements, where each first occurs, the inverse and the counts."
)
