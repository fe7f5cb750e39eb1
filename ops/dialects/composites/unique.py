"""The distinct elements or slices of a tensor, found by sorting. No NaN equals another."""

from math import prod
from typing import NamedTuple

from tensorops.ops.dialects.composites import filled, padding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.schemas.dtypes import DType


class Unique(NamedTuple):
    values: Value
    indices: Value
    """Where each first occurs."""
    inverse_indices: Value
    """For each element or slice, as a vector, which of the values it is."""
    counts: Value


def unique(x: Value, axis: int | None = None, *, ascending: bool = True) -> Unique:
    """With no axis, of the flattened elements. If not ascending, they come in the order of first occurrence."""
    x = prim.reshape(x, [x.size]) if axis is None else x
    axis = one_axis(axis or 0, x.rank)
    keys, count = x if x.rank == 1 else _ranks_of_slices(x, axis), x.shape[axis]
    if count == 0:
        return Unique(x, *[prim.iota(0)] * 3)
    order, ordered = prim.argsort(keys, 0), prim.sort(keys, 0)
    differs = prim.slice_axis(ordered, 0, slice(1, None)).ne(prim.slice_axis(ordered, 0, slice(-1)))
    is_first = padding.with_value(differs, 0, 1, 0, True)
    starts, ends = _where_true(is_first), _where_true(padding.with_value(differs, 0, 0, 1, True)) + 1
    groups = _unsorted(_running_count(is_first) - 1, order)
    if ascending:
        firsts = prim.gather(order, starts, 0)
        values = prim.gather(ordered, starts, 0) if x.rank == 1 else prim.gather(x, firsts, axis)
        return Unique(values, firsts, groups, ends - starts)
    is_first = _unsorted(is_first, order)
    firsts, zeros = _where_true(is_first), filled(constant(0, DType.INT64), [count])
    numbers = prim.scatter("maximum", zeros, groups, select(is_first, _running_count(is_first) - 1, 0), 0)
    counts = prim.gather(prim.scatter("add", zeros, groups, constant(1, DType.INT64), 0), groups, 0)
    return Unique(prim.gather(x, firsts, axis), firsts, prim.gather(numbers, groups, 0), prim.gather(counts, firsts, 0))


def _where_true(mask: Value) -> Value:
    return prim.slice_axis(prim.nonzero(mask, axis_first=True), 0, 0)


def _running_count(mask: Value) -> Value:
    return prim.scan("add", mask.to(DType.INT64), 0)


def _unsorted(ordered: Value, order: Value) -> Value:
    return prim.scatter("replace", ordered, order, ordered, 0)


def _ranks_of_slices(x: Value, axis: int) -> Value:
    """A number for each slice, in their lexicographic order. Each round ranks pairs of the last round's ranks."""
    count, width = x.shape[axis], prod(replaced(x.shape, axis))
    if x.size == 0:
        return filled(constant(0, DType.INT64), [count])
    keys = prim.reshape(prim.transpose(x, [axis, *replaced(tuple(range(x.rank)), axis)]), [count, width])
    while keys.shape[1] > 1:
        ranks = prim.searchsorted(prim.sort(prim.reshape(keys, [keys.size]), 0), keys, "left")
        if keys.dtype.is_float:
            ranks = ranks + select(prim.isnan(keys), prim.reshape(prim.iota(count), [count, 1]), 0)
        ranks = padding.with_value(ranks, 1, 0, keys.shape[1] % 2)
        even, odd = (prim.slice_axis(ranks, 1, slice(start, None, 2)) for start in (0, 1))
        keys = even * (keys.size + count) + odd
    return prim.reshape(keys, [count])
