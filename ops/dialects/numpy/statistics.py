"""Reductions and running totals."""

from collections.abc import Callable
from math import nan
from typing import Annotated

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.numpy.promotion import dialect, promoted_to_float
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.builders import Reduction
from tensorops.ops.ir.shapes import one_axis, replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.inputs import Ints
from tensorops.schemas.tensors import show

X = [Operand("x")]


def _accumulated(x: Value, dtype: DType | None) -> Value:
    """x in the dtype asked for, or else in NumPy's for a sum: integers and bools widen to 64 bits."""
    default = x.dtype if x.dtype.is_float else DType.UINT64 if x.dtype.numpy.kind == "u" else DType.INT64
    return x.to(dtype or default)


def _as_float(x: Value) -> Value:
    return x if x.dtype.is_float else x.to(DType.FLOAT64)


def _without_nans(x: Value, instead: float) -> Value:
    return select(prim.isnan(x), instead, x) if x.dtype.is_float else x


@dialect.op("sum", X)
def sum_(x: Value, *, axis: Ints | None = None, dtype: DType | None = None, keepdims: bool = False) -> Value:
    """The sum. Integers and bools add up in 64 bits, and 16-bit floats in float32."""
    return prim.reduce("add", _accumulated(x, dtype), axis, keepdims=keepdims)


@dialect.op("prod", X)
def prod(x: Value, *, axis: Ints | None = None, dtype: DType | None = None, keepdims: bool = False) -> Value:
    """The product. Integers and bools multiply in 64 bits, and 16-bit floats in float32."""
    return prim.reduce("multiply", _accumulated(x, dtype), axis, keepdims=keepdims)


@dialect.op("nansum", X)
def nansum(x: Value, *, axis: Ints | None = None, dtype: DType | None = None, keepdims: bool = False) -> Value:
    """The sum, with NaN counted as 0."""
    return sum_(_without_nans(x, 0), axis=axis, dtype=dtype, keepdims=keepdims)


@dialect.op("count_nonzero", X)
def count_nonzero(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
    """How many elements are not zero, as int64."""
    return sum_(x.to(DType.BOOL), axis=axis, keepdims=keepdims)


@dialect.op("any", X)
def any_(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
    """Whether any element is not zero. False if there are none."""
    return prim.reduce("maximum", x.to(DType.BOOL), axis, keepdims=keepdims)


@dialect.op("all", X)
def all_(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
    """Whether no element is zero. True if there are none."""
    return prim.reduce("minimum", x.to(DType.BOOL), axis, keepdims=keepdims)


def _extreme(how: Reduction, *, skip_nans: bool) -> Callable[..., Value]:
    def lower(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
        if composites.count_along(x, axis) == 0:
            raise ShapeMismatch(f"x has no {how} along an empty axis, got shape {show(x.shape)}")
        if not (skip_nans and x.dtype.is_float):
            return prim.reduce(how, x, axis, keepdims=keepdims)
        extreme = prim.reduce(how, _without_nans(x, x.dtype.bounds[how == "minimum"]), axis, keepdims=keepdims)
        return select(all_(prim.isnan(x), axis=axis, keepdims=keepdims), nan, extreme)

    return lower


dialect.add("max", X, _extreme("maximum", skip_nans=False), "The largest element, or NaN if there is one.")
dialect.add("min", X, _extreme("minimum", skip_nans=False), "The smallest element, or NaN if there is one.")
dialect.add("nanmax", X, _extreme("maximum", skip_nans=True), "The largest element that is not NaN, or else NaN.")
dialect.add("nanmin", X, _extreme("minimum", skip_nans=True), "The smallest element that is not NaN, or else NaN.")


@dialect.op("mean", X)
def mean(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
    """The mean: float64 for integers and bools, and NaN if there are no elements."""
    return composites.mean(_as_float(x), axis, keepdims)


@dialect.op("nanmean", X)
def nanmean(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
    """The mean of the elements that are not NaN, or NaN if there are none."""
    if not x.dtype.is_float:
        return mean(x, axis=axis, keepdims=keepdims)
    total = nansum(prim.widened(x), axis=axis, keepdims=keepdims)
    return (total / count_nonzero(~prim.isnan(x), axis=axis, keepdims=keepdims).to(total.dtype)).to(x.dtype)


def _spread(*, skip_nans: bool, root: bool) -> Callable[..., Value]:
    def lower(x: Value, *, axis: Ints | None = None, correction: float = 0, keepdims: bool = False) -> Value:
        wide = prim.widened(_as_float(x))
        if skip_nans and x.dtype.is_float:
            deviation = select(prim.isnan(wide), 0, wide - nanmean(wide, axis=axis, keepdims=True))
            count = count_nonzero(~prim.isnan(wide), axis=axis, keepdims=keepdims).to(DType.FLOAT64) - correction
            divisor = select(count > 0, count, nan).to(wide.dtype)
        else:
            deviation = wide - composites.mean(wide, axis, True)
            divisor = constant(max(composites.count_along(x, axis) - correction, 0), wide.dtype)
        variance = prim.reduce("add", deviation * deviation, axis, keepdims=keepdims) / divisor
        return (prim.sqrt(variance) if root else variance).to(_as_float(x).dtype)

    return lower


for _name, _summary in {
    "var": "The variance: the squared deviations summed, over the count less `correction`.",
    "std": "The standard deviation: the square root of `var`.",
    "nanvar": "The variance of the elements that are not NaN, or NaN if there are no more than `correction`.",
    "nanstd": "The square root of `nanvar`.",
}.items():
    _lower = _spread(skip_nans=_name.startswith("nan"), root=_name.endswith("std"))
    dialect.add(_name, X, _lower, _summary, aliases={"ddof": "correction"})


def _cumulative(how: prim.Scan) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False) -> Value:
        if axis is None and x.rank > 1:
            raise ShapeMismatch(f"x has shape {show(x.shape)}, so the attr axis is required")
        x = _accumulated(x if x.rank else prim.reshape(x, [1]), dtype)
        along = one_axis(axis or 0, x.rank)
        running = prim.scan(how, x, along)
        initial = composites.filled(constant(how == "multiply", x.dtype), replaced(x.shape, along, 1))
        return prim.concat([initial, running], along) if include_initial else running

    return lower


A_VECTOR = {"inputs": [[1, 2, 3]]}
dialect.add("cumulative_sum", X, _cumulative("add"), "Running sums along an axis.", example=A_VECTOR)
dialect.add("cumulative_prod", X, _cumulative("multiply"), "Running products along an axis.", example=A_VECTOR)


@dialect.op(
    "diff", [Operand("x"), Operand("prepend", optional=True), Operand("append", optional=True)], example=A_VECTOR
)
def diff(
    x: Value, prepend: Value | None, append: Value | None, *, axis: int = -1, n: Annotated[int, Field(ge=0, le=64)] = 1
) -> Value:
    """Differences of neighbours along an axis, taken n times. Bools differ by exclusive or."""
    edge = replaced(x.shape, one_axis(axis, x.rank), 1)
    parts = [part if part.rank else composites.filled(part, edge) for part in (prepend, x, append) if part is not None]
    x = prim.concat(parts, axis) if n and len(parts) > 1 else x
    for _ in range(n):
        later, earlier = prim.slice_axis(x, axis, slice(1, None)), prim.slice_axis(x, axis, slice(None, -1))
        x = later ^ earlier if x.dtype is DType.BOOL else later - earlier
    return x


@dialect.op("softmax", X, dtype=promoted_to_float)
def softmax(x: Value, *, axis: int = -1) -> Value:
    """exp(x) over its sum along an axis, without overflow. 16-bit floats are computed in float32."""
    return composites.softmax(x, axis)


@dialect.op("log_softmax", X, dtype=promoted_to_float)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The logarithm of softmax, accurate where that underflows."""
    return composites.log_softmax(x, axis)
