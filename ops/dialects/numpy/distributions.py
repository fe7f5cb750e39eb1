"""How values are distributed: medians, quantiles and histograms."""

from collections.abc import Callable
from math import nan
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.numpy.creation import evenly_spaced
from tensorops.ops.dialects.numpy.promotion import dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import some_axes
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Checker, Operand, known
from tensorops.ops.rules import as_given, equal_values, rank_of
from tensorops.schemas.dtypes import BOOL, INTEGERS, NUMERIC, Array, DType
from tensorops.schemas.errors import InvalidValue, RankMismatch
from tensorops.schemas.inputs import Ints, Size
from tensorops.schemas.tensors import Shape, show

Method: TypeAlias = Literal[
    "linear",
    "lower",
    "higher",
    "nearest",
    "midpoint",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
]
_PICKING = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
# Alpha and beta, from Hyndman and Fan, "Sample quantiles in statistical packages", 1996.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


class _Sorted(NamedTuple):
    """One sorted row for each result, along the last axis and with NaN last. The others have one column."""

    rows: Value
    length: Value
    """How many elements of each row take part, as float64."""
    is_spoiled: Value
    shape: Shape

    @classmethod
    def of(cls, x: Value, axis: Ints | None, keepdims: bool, *, skip_nans: bool) -> "_Sorted":
        along, length = some_axes(axis, x.rank), composites.count_along(x, axis)
        kept = [each for each in range(x.rank) if each not in along]
        shape = tuple(size if each in kept else 1 for each, size in enumerate(x.shape) if keepdims or each in kept)
        sizes = [x.shape[each] for each in kept] or [1]  # Left apart, so that a job can cut any of them.
        if length == 0:
            rows = composites.filled(constant(nan, _real(x.dtype)), [*sizes, 1])
        else:
            rows = prim.sort(prim.reshape(prim.transpose(x, [*kept, *along]), [*sizes, length]), -1)
        last = prim.slice_axis(rows, -1, slice(-1, None))
        if not (skip_nans and rows.dtype.is_float):
            return cls(rows, constant(rows.shape[-1], DType.FLOAT64), last.ne(last), shape)
        count = prim.reduce("add", rows.eq(rows).to(DType.INT64), -1, keepdims=True)
        return cls(rows, count.to(DType.FLOAT64), count.eq(0), shape)

    def at(self, position: Value) -> Value:
        """Each row's elements at these whole positions, or the nearest that take part."""
        within = prim.maximum(prim.minimum(position, self.length - 1), 0).to(DType.INT64)
        return composites.take_along(self.rows, within, self.rows.rank - 1)

    def finished(self, columns: Value, leading: Shape = ()) -> Value:
        columns = select(self.is_spoiled, nan, columns) if columns.dtype.is_float else columns
        return prim.reshape(prim.transpose(columns, [-1, *range(columns.rank - 1)]), [*leading, *self.shape])


def _real(dtype: DType) -> DType:
    return dtype if dtype.is_float else DType.FLOAT64


def _median(*, skip_nans: bool) -> Callable[..., Value]:
    def lower(x: Value, *, axis: Ints | None = None, keepdims: bool = False) -> Value:
        found = _Sorted.of(x, axis, keepdims, skip_nans=skip_nans)
        middle = (found.length - 1) / 2
        low, high = (found.at(side(middle)).to(DType.FLOAT64) for side in (prim.floor, prim.ceil))
        mean = select(prim.isinf(low + high), low / 2 + high / 2, (low + high) / 2)
        return found.finished(mean.to(_real(x.dtype)))

    return lower


def _position(method: Method, count: Value, q: Value) -> Value:
    """Where a quantile lies among the sorted values. Between two, it is interpolated."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return count * q + (alpha + q * (1 - alpha - beta)) - 1
    if method in ("inverted_cdf", "averaged_inverted_cdf", "closest_observation"):
        exact = count * q - 1
        if method == "closest_observation":
            return prim.rint(exact + 1) - 1
        return prim.ceil(exact) if method == "inverted_cdf" else (prim.ceil(exact) + prim.floor(exact) + 1) / 2
    exact = (count - 1) * q
    lower, higher = prim.floor(exact), prim.ceil(exact)
    by_method = {"lower": lower, "higher": higher, "nearest": prim.rint(exact), "midpoint": (lower + higher) / 2}
    return by_method.get(method, exact)


def _quantile(*, skip_nans: bool) -> Callable[..., Value]:
    def lower(
        x: Value, q: Array, *, axis: Ints | None = None, method: Method = "linear", keepdims: bool = False
    ) -> Value:
        if q.ndim > 1:
            raise RankMismatch(f"q is a number or a vector, got shape {show(q.shape)}")
        if not ((q >= 0) & (q <= 1)).all():
            raise InvalidValue("q must be between 0 and 1")
        found = _Sorted.of(x, axis, keepdims, skip_nans=skip_nans)
        position = _position(method, found.length, constant(q.astype(np.float64).reshape(1, q.size), DType.FLOAT64))
        if method in _PICKING:
            return found.finished(found.at(position), q.shape)
        dtype = _real(x.dtype) if q.ndim == 0 or DType.of(q.dtype) is x.dtype else DType.FLOAT64
        low, high = (found.at(side(position)).to(DType.FLOAT64) for side in (prim.floor, prim.ceil))
        share, gap = position - prim.floor(position), high - low
        between = select(share < 0.5, low + gap * share, high - gap * (1 - share))
        beyond_range = select(low.eq(high), low, low * (1 - share) + high * share)
        return found.finished(select(abs(gap) < np.inf, between, beyond_range).to(dtype), q.shape)

    return lower


dialect.add("median", [Operand("x")], _median(skip_nans=False), "The median, or NaN if there is one, or no element.")
dialect.add("nanmedian", [Operand("x")], _median(skip_nans=True), "The median of the elements that are not NaN.")
for _name, _summary in {
    "quantile": "The value below which the share q of the elements lies, or NaN if there is one.",
    "nanquantile": "The quantile of the elements that are not NaN.",
}.items():
    dialect.add(
        _name,
        [Operand("x", NUMERIC), known("q", NUMERIC)],
        _quantile(skip_nans=_name == "nanquantile"),
        f"{_summary} A vector q adds a first axis.",
        notes=[
            "Next to an infinity, NumPy gives NaN. This gives the element that is met exactly, or else the infinity."
        ],
        example={"inputs": [[1.0, 2.0, 3.0, 4.0], 0.25]},
    )


@dialect.op(
    "histogram",
    [Operand("x"), known("bins", NUMERIC, optional=True), Operand("weights", NUMERIC, optional=True)],
    dtype=as_given,
    shape=[equal_values],
    outputs=["hist", "bin_edges"],
    example={"inputs": [[0.1, 0.2, 0.7, 1.0], 2], "attrs": {"range": [0, 1]}},
)
def histogram(
    x: Value,
    bins: Array | None,
    weights: Value | None,
    *,
    range: tuple[Annotated[float, Field(allow_inf_nan=False)], Annotated[float, Field(allow_inf_nan=False)]]
    | None = None,
    density: bool = False,
) -> tuple[Value, Value]:
    """How many elements, or how much weight, each bin holds. A bin has its lower edge, and the last also its upper.

    bins is the edges, or how many equal bins the range is cut into, by default 10. The range defaults to that of x.
    """
    if bins is None or bins.ndim == 0:
        edges = _equal_bins(x, 10 if bins is None else bins.item(), range)
    elif bins.ndim == 1 and bins.size > 1 and (bins[:-1] <= bins[1:]).all():
        edges = constant(bins, DType.of(bins.dtype))
    else:
        raise InvalidValue("bins is a count, or a vector of two or more edges that ascend")
    count, common = edges.size - 1, x.dtype if x.dtype is edges.dtype else DType.FLOAT64
    values, bounds = x.to(common), edges.to(common)
    first, last = prim.slice_axis(bounds, 0, 0), prim.slice_axis(bounds, 0, count)
    are_even = (bins is None or bins.ndim == 0) and common in (DType.FLOAT32, DType.FLOAT64)
    found = (
        _even_bin(values, bounds) if are_even else prim.minimum(prim.searchsorted(bounds, values, "right"), count) - 1
    )
    totals = _totals(select((values >= first) & (values <= last), found, count), weights, count + 1)
    hist = prim.slice_axis(totals, 0, slice(count))
    if not density:
        return hist.to(weights.dtype) if weights else hist, edges
    widths = prim.slice_axis(edges, 0, slice(1, None)) - prim.slice_axis(edges, 0, slice(-1))
    return hist.to(DType.FLOAT64) / widths.to(DType.FLOAT64) / prim.reduce("add", hist).to(DType.FLOAT64), edges


def _equal_bins(x: Value, count: float, ends: tuple[float, float] | None) -> Value:
    if type(count) is not int or count < 1:
        raise InvalidValue("a count of bins is an integer, 1 or more")
    if ends and ends[0] > ends[1]:
        raise InvalidValue("range holds the lower end, then the upper")
    if ends or x.size == 0:
        low, high = (constant(end, DType.FLOAT64) for end in ends or (0, 1))
    else:
        low, high = (prim.reduce(how, x).to(_real(x.dtype)) for how in ("minimum", "maximum"))
        error = InvalidValue("x holds a NaN or an infinity, so it has no finite range; give the attr range")
        low = prim.guard(low, refuse=~((abs(low) < np.inf) & (abs(high) < np.inf)), error=error)
    low, high = select(low.eq(high), low - 0.5, low), select(low.eq(high), high + 0.5, high)
    edges = evenly_spaced(low, high, count + 1).to(_real(x.dtype))
    ascend = prim.slice_axis(edges, 0, slice(-1)) < prim.slice_axis(edges, 0, slice(1, None))
    return prim.guard(
        edges, refuse=~ascend, error=InvalidValue(f"{edges.dtype} cannot cut the range into so many bins")
    )


def _even_bin(values: Value, edges: Value) -> Value:
    """Division finds the bin or its neighbour, and the edges themselves settle which."""
    count, (first, last) = edges.size - 1, (prim.slice_axis(edges, 0, end).to(DType.FLOAT64) for end in (0, -1))
    guess = (values.to(DType.FLOAT64) / 2 - first / 2) / (last / 2 - first / 2) * count
    near = select(guess > 0, prim.minimum(guess, count - 1), 0).to(DType.INT64)
    is_below, is_above = values < prim.gather(edges, near, 0), values >= prim.gather(edges, near + 1, 0)
    return prim.minimum(near - is_below.to(DType.INT64) + is_above.to(DType.INT64), count - 1)


def _totals(bins: Value, weights: Value | None, count: int) -> Value:
    """Floats add up in float64, and integers in 64 bits."""
    terms = constant(1, DType.INT64) if weights is None else weights
    terms = terms.to(DType.FLOAT64 if terms.dtype.is_float else DType.INT64)
    zeros = composites.filled(constant(0, terms.dtype), [count])
    return prim.scatter("add", zeros, bins, terms, 0)


@dialect.op(
    "bincount",
    [Operand("x", INTEGERS | BOOL), Operand("weights", optional=True)],
    dtype=as_given,
    shape=[rank_of("x", exactly=1), equal_values],
    takes_checker=True,
    notes=["The values of x decide the result's length, so a dry run needs them."],
    example={"inputs": [[0, 1, 1, 3]]},
)
def bincount(checker: Checker, x: Value, weights: Value | None, *, minlength: Size = 0) -> Value:
    """How often each of 0, 1, 2 and so on occurs, as int64; or the sum of its weights, as float64."""
    wide = x.to(DType.INT64)
    wide = prim.guard(wide, refuse=wide < 0, error=InvalidValue("x holds a negative number, or one beyond int64"))
    count = max(checker.values_of(prim.reduce("maximum", wide)).item() + 1, minlength)
    return _totals(wide, weights and weights.to(DType.FLOAT64), count)
