"""Sorting and searching. NumPy cannot be interrupted, so it is given no more than a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import replaced
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array

LONGEST_RUN = 2**21
"""The most elements that are sorted at once."""

_BATCH = 2**16  # elements of short rows
_SAMPLES = 8  # from each run, for each run that there is
_WORTH_PACKING = 1024

Map: TypeAlias = Callable[[Callable[[int], None], range], Iterable[None]]
"""Does each task, perhaps on several threads."""


def sort(x: Array, *, axis: int, each: Map = map) -> Array:
    return _by_rows(_sort_into, x, axis, x.shape[axis], x.dtype, each)


def argsort(x: Array, *, axis: int, each: Map = map) -> Array:
    return _by_rows(lambda rows, out: np.copyto(out, _order(rows)), x, axis, x.shape[axis], np.dtype(np.int64), each)


def top_k(x: Array, *, k: int, axis: int, each: Map = map) -> Array:
    def fill(rows: Array, out: Array) -> None:
        out[...] = top_k_in_runs(_top_k, rows, k)

    return _by_rows(fill, x, axis, k, np.dtype(np.int64), each)


def searchsorted(ordered: Array, values: Array, *, side: Literal["left", "right"]) -> Array:
    ordered, flat = np.require(ordered, requirements=["C", "A"]), values.reshape(-1)
    found = np.empty(flat.shape, np.int64)
    for start in range(0, flat.size, _BATCH):
        check_cancelled()
        found[start : start + _BATCH] = np.searchsorted(ordered, flat[start : start + _BATCH], side)
    return found.reshape(values.shape)


def _by_rows(
    function: Callable[[Array, Array], None], x: Array, axis: int, length: int, dtype: np.dtype[Any], each: Map
) -> Array:
    """Along any axis, apply a function that is given a matrix's rows and writes their results."""
    rows = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
    out, batch = buffers.empty((len(rows), length), dtype), max(_BATCH // rows.shape[1], 1)

    def fill(start: int) -> None:
        check_cancelled()
        function(rows[start : start + batch], out[start : start + batch])

    list(each(fill, range(0, len(rows), batch)))
    return np.moveaxis(out.reshape(*replaced(x.shape, axis), length), -1, axis)


def _sorted(rows: Array) -> Array:
    _sort_into(rows, ordered := np.empty(rows.shape, rows.dtype))
    return ordered


def _sort_into(rows: Array, ordered: Array) -> None:
    if rows.shape[1] > LONGEST_RUN:
        ordered[...] = _merged(rows[0], positions=False)
        return
    # Transposing is far quicker within the cache, so strided rows are first gathered in the order that they lie in.
    ordered[...] = rows if rows.flags.c_contiguous else rows.copy("K")
    if rows.dtype.kind != "f":
        ordered.sort()
        return
    # The quick sort is not stable, which shows only in signed zeros and in NaNs.
    rows = rows if rows.flags.c_contiguous else ordered.copy()
    ordered.sort()
    if np.isnan(ordered[:, -1]).any():
        _restore_order(ordered, np.isnan(ordered), rows, np.isnan(rows))
    if (is_zero := ordered == 0).any():
        _restore_order(ordered, is_zero, rows, rows == 0)


def _restore_order(ordered: Array, places: Array, rows: Array, are_tied: Array) -> None:
    """Puts the tied elements in their places in their first order. Mostly they all have the same bits."""
    bits, ordered_bits = (each.view(f"u{rows.itemsize}") for each in (rows, ordered))
    first = bits[np.unravel_index(are_tied.argmax(), rows.shape)]
    if np.count_nonzero(bits == first) == np.count_nonzero(are_tied):
        np.copyto(ordered_bits, first, where=places)
    else:
        ordered[places] = rows[are_tied]


def _order(rows: Array) -> Array:
    if rows.shape[1] > LONGEST_RUN:
        return _merged(rows[0], positions=True)[None]
    if rows.itemsize != 4 or rows.size < _WORTH_PACKING:
        return np.argsort(rows, stable=True)
    # With its position in its low half, no key equals another, and so the quick sort is stable.
    packed = np.left_shift(_keys(rows), 32, dtype=np.int64)
    packed |= np.arange(rows.shape[1])
    packed.sort()
    packed &= 2**32 - 1
    return packed


def _keys(x: Array) -> Array:
    """int32 values in the order of some 32-bit numbers."""
    bits = x.view(np.int32)
    if x.dtype.kind != "f":
        return bits if x.dtype.kind == "i" else bits ^ np.int32(-(2**31))
    sign = bits >> 31
    keys = ((bits & 2**31 - 1) ^ sign) - sign
    np.copyto(keys, 2**31 - 1, where=np.isnan(x))
    return keys


def _merged(row: Array, *, positions: bool) -> Array:
    """Sort a long row in runs, and then merge what the runs hold between one sampled value and the next."""
    values, order = np.empty_like(row), np.empty(row.size * positions, np.int64)
    starts = range(0, row.size, LONGEST_RUN)
    runs = [values[start : start + LONGEST_RUN] for start in starts]
    for start, run in zip(starts, runs, strict=True):
        check_cancelled()
        part = row[None, start : start + LONGEST_RUN]
        if positions:
            order[start : start + LONGEST_RUN] = (within := _order(part)[0]) + start
        run[:] = part[0, within] if positions else _sorted(part)[0]

    out, done = np.empty(row.size, np.int64 if positions else row.dtype), 0
    for spans in _buckets(runs):
        check_cancelled()
        bucket = np.concatenate([values[span] for span in spans])[None]
        if positions:
            out[done : done + bucket.size] = np.concatenate([order[span] for span in spans])[_order(bucket)[0]]
        else:
            out[done : done + bucket.size] = _sorted(bucket)[0]
        done += bucket.size
    return out


def _buckets(runs: list[Array]) -> Iterator[list[slice]]:
    """Spans of sorted runs that lie end to end, in groups that follow one another in the sorted whole.

    Regular sampling bounds a group's size (Shi and Schaeffer, "Parallel sorting by regular sampling", 1992). What
    equals a splitter has no such bound, but needs no merging: each run's share of it is a group of its own.
    """
    step = max(LONGEST_RUN // (_SAMPLES * len(runs)), 1)
    splitters = np.unique(np.sort(np.concatenate([run[::step] for run in runs]))[:: 2 * len(runs)])
    edges = []
    for number, run in enumerate(runs):
        cuts = np.stack([np.searchsorted(run, splitters, "left"), np.searchsorted(run, splitters, "right")], 1)
        edges.append(number * LONGEST_RUN + np.concatenate([[0], cuts.ravel(), [run.size]]))
    for number, (starts, stops) in enumerate(pairwise(np.transpose(edges))):
        spans = [slice(starts[run], stops[run]) for run in np.flatnonzero(starts < stops)]
        yield from ([span] for span in spans) if number % 2 else [spans] * bool(spans)


def top_k_in_runs(select: Callable[[Array, int], Array], rows: Array, k: int) -> Array:
    """The top k of rows of any length, given a way to find them in rows no longer than a run."""
    length = rows.shape[1]
    if length <= LONGEST_RUN:
        return select(rows, k)
    if k > LONGEST_RUN // 4:
        return np.stack([length - 1 - _order(_widened(row[None, ::-1]))[0, ::-1][:k] for row in rows])
    found = []
    for start in range(0, length, LONGEST_RUN):
        check_cancelled()
        found.append(start + select(rows[:, start : start + LONGEST_RUN], min(k, length - start)))
    candidates = np.concatenate(found, 1)
    return np.take_along_axis(candidates, top_k_in_runs(select, np.take_along_axis(rows, candidates, 1), k), 1)


def _top_k(rows: Array, k: int) -> Array:
    rows = _widened(rows)
    threshold = np.partition(rows, -k)[:, -k, None]  # NaN sorts last, so it counts as largest
    is_nan, threshold_is_nan = rows != rows, threshold != threshold
    chosen = (rows > threshold) | (is_nan & ~threshold_is_nan)
    tied = (rows == threshold) | (is_nan & threshold_is_nan)
    if np.count_nonzero(chosen) + np.count_nonzero(tied) > k * len(rows):
        tied &= tied.cumsum(axis=1) <= k - np.count_nonzero(chosen, axis=1, keepdims=True)
    # A stable ascending sort of the positions taken backwards, read backwards, has the lowest first on ties.
    positions = (np.flatnonzero(chosen | tied) % rows.shape[1]).reshape(-1, k)[:, ::-1]
    return np.take_along_axis(positions, _order(np.take_along_axis(rows, positions, 1))[:, ::-1], 1)


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.itemsize == 2 and x.dtype.kind not in "iu" else x


FUNCTIONS: dict[Structural, Callable[..., Any]] = {
    Structural.SORT: sort,
    Structural.ARGSORT: argsort,
    Structural.TOP_K: top_k,
    Structural.SEARCHSORTED: searchsorted,
}
