"""Reductions and scans. Their order of combining is part of their meaning, and they give only one kind of NaN."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tensorops.ops.ir.primitives import Structural
from tensorops.schemas.dtypes import Array, DType


def identity(how: str, dtype: DType) -> Array:
    """What nothing combines to."""
    start = {"add": 0, "multiply": 1, "maximum": dtype.bounds[0], "minimum": dtype.bounds[1]}[how]
    return np.array(start, dtype.numpy)


def reduce(x: Array, *, how: str, axes: tuple[int, ...], totals: int) -> Array:
    dtype = DType.of(x.dtype)
    if dtype.is_float and how in ("add", "multiply"):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        lines = _in_lines(x, axes)
        return _with_one_nan(_sum(lines, totals) if how == "add" else _in_order(np.multiply, lines)).reshape(shape)
    result = np.asarray(getattr(np, how).reduce(x, axes, x.dtype, keepdims=True, initial=identity(how, dtype)))
    if dtype.is_float and not result.all():  # -0.0 is less than 0.0
        winner = np.array(0.0 if how == "maximum" else -0.0, x.dtype)
        is_there = (x.view(f"u{x.itemsize}") == winner.view(f"u{x.itemsize}")).any(axes, keepdims=True)
        np.copyto(result, np.where(is_there, winner, -winner), where=result == 0)
    return _with_one_nan(result)


def _in_lines(x: Array, axes: tuple[int, ...]) -> Array:
    """As `[before, reduced, after]`, where `after` has the axes that follow the last reduced one."""
    last = max(axes, default=-1)
    before = [axis for axis in range(last) if axis not in axes]
    parts = (before, axes, range(last + 1, x.ndim))
    moved = x.transpose([axis for part in parts for axis in part])
    return np.ascontiguousarray(moved).reshape([prod(x.shape[axis] for axis in part) for part in parts])


def _sum(lines: Array, totals: int) -> Array:
    """Element i goes into running total i mod `totals`. The upper half of those is added to the lower, and so on."""
    before, length, after = lines.shape
    rounds, rest = divmod(length, totals)
    sums = _in_order(np.add, lines[:, : length - rest].reshape(before, rounds, totals * after), np.float64)
    sums = sums.reshape(before, totals, after)
    sums[:, :rest] += lines[:, length - rest :]
    while totals := totals // 2:
        sums = sums[:, :totals] + sums[:, totals:]
    return sums


def _in_order(ufunc: np.ufunc, lines: Array, dtype: Any = None) -> Array:
    """Combine the middle axis, one element after another. NumPy does so unless it is the innermost axis."""
    if lines.shape[2] == 1 and lines.shape[1]:
        return np.asarray(ufunc(ufunc.identity, ufunc.accumulate(lines, 1, dtype)[:, -1]))
    return np.asarray(ufunc.reduce(lines, 1, dtype, initial=ufunc.identity))


def scan(x: Array, *, how: str, axis: int) -> Array:
    running: Array = getattr(np, how).accumulate(x, axis, x.dtype)
    return _with_one_nan(running) if np.isnan(running.take(-1, axis)).any() else running  # A NaN lasts to the end.


def _with_one_nan(result: Array) -> Array:
    if result.dtype.kind == "f":
        np.copyto(result, np.nan, where=np.isnan(result))
    return result


FUNCTIONS: dict[Structural, Callable[..., Any]] = {
    Structural.REDUCE: reduce,
    Structural.ARG_REDUCE: lambda x, how, axis: getattr(np, how)(x, axis, keepdims=True),
    Structural.SCAN: scan,
}
