"""Reductions and scans. Their order of combining is part of their meaning, and they give only one kind of NaN."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tensorops.ops.ir.orders import LANES, SUM_BLOCK
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import replaced
from tensorops.schemas.dtypes import Array, DType


def identity(how: str, dtype: DType) -> Array:
    """What nothing combines to."""
    start = {"add": 0, "multiply": 1, "maximum": dtype.bounds[0], "minimum": dtype.bounds[1]}[how]
    return np.array(start, dtype.numpy)


def reduce(x: Array, *, how: str, axes: tuple[int, ...], totals: int = LANES) -> Array:
    dtype = DType.of(x.dtype)
    if dtype.is_float and how == "add" and totals > 1:
        for axis in axes[::-1]:
            x = _sum(_in_lines(x, (axis,))).reshape(replaced(x.shape, axis, 1))
        return with_one_nan(np.asarray(np.add(x, 0, dtype=np.float64)))
    if dtype.is_float and how in ("add", "multiply"):
        lines = _in_turn(getattr(np, how), _in_lines(x, axes), np.float64 if how == "add" else None)
        return with_one_nan(lines).reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    result = np.asarray(getattr(np, how).reduce(x, axes, x.dtype, keepdims=True, initial=identity(how, dtype)))
    if dtype.is_float and not result.all():  # -0.0 is less than 0.0
        winner = np.array(0.0 if how == "maximum" else -0.0, x.dtype)
        is_there = (x.view(f"u{x.itemsize}") == winner.view(f"u{x.itemsize}")).any(axes, keepdims=True)
        np.copyto(result, np.where(is_there, winner, -winner), where=result == 0)
    return with_one_nan(result)


def _in_lines(x: Array, axes: tuple[int, ...]) -> Array:
    """As `[before, reduced, after]`, where `after` has the axes that follow the last reduced one."""
    last = max(axes, default=-1)
    before = [axis for axis in range(last) if axis not in axes]
    parts = (before, axes, range(last + 1, x.ndim))
    moved = x.transpose([axis for part in parts for axis in part])
    return np.ascontiguousarray(moved).reshape([prod(x.shape[axis] for axis in part) for part in parts])


def _sum(lines: Array) -> Array:
    """Of the middle axis, in the order that `orders` gives."""
    before, length, after = lines.shape
    if not length or length > LANES:
        blocks, rounds = max(-(-length // SUM_BLOCK), 1), -(-min(length, SUM_BLOCK) // LANES)
        if missing := blocks * rounds * LANES - length:
            lines = np.concatenate([lines, np.zeros((before, missing, after), lines.dtype)], 1)
        lanes = _in_turn(np.add, lines.reshape(before * blocks, rounds, LANES * after), np.float64)
        lines = lanes.reshape(before, blocks * LANES, after)
    while lines.shape[1] > 1:
        lines, later = lines[:, ::2].astype(np.float64), lines[:, 1::2]
        lines[:, : later.shape[1]] += later
    return lines


def _in_turn(ufunc: np.ufunc, lines: Array, dtype: Any) -> Array:
    """Combine the middle axis, one element after another. NumPy does so unless it is the innermost axis."""
    if lines.shape[2] == 1 and lines.shape[1]:
        return np.asarray(ufunc(ufunc.identity, ufunc.accumulate(lines, 1, dtype)[:, -1]))
    return np.asarray(ufunc.reduce(lines, 1, dtype, initial=ufunc.identity))


def scan(x: Array, *, how: str, axis: int) -> Array:
    running: Array = getattr(np, how).accumulate(x, axis, x.dtype)
    return with_one_nan(running) if np.isnan(running.take(-1, axis)).any() else running  # A NaN lasts to the end.


def with_one_nan(result: Array) -> Array:
    if result.dtype.kind == "f" and (is_nan := np.isnan(result)).any():
        np.copyto(result, np.nan, where=is_nan)
    return result


FUNCTIONS: dict[Structural, Callable[..., Any]] = {
    Structural.REDUCE: reduce,
    Structural.ARG_REDUCE: lambda x, how, axis: getattr(np, how)(x, axis, keepdims=True),
    Structural.SCAN: scan,
}
