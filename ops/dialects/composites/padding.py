"""Lengthening an axis at its ends."""

from typing import Literal, TypeAlias

from tensorops.ops.dialects.composites import filled
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.symbolic import is_symbolic
from tensorops.ops.ir.value import Value, constant, select
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import Number

Copying: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]


def with_value(x: Value, axis: int, before: int, after: int, fill: Value | Number = 0) -> Value:
    if is_symbolic(before, after):  # Amounts of 0 and 1 are planned apart, so it takes more and drops the rest.
        return prim.slice_axis(_padded(x, axis, before + 2, after + 2, fill), axis, slice(2, -2))
    return _padded(x, axis, before, after, fill)


def _padded(x: Value, axis: int, before: int, after: int, fill: Value | Number) -> Value:
    value = fill if isinstance(fill, Value) else constant(fill, x.dtype)
    lead, trail = ([filled(value, replaced(x.shape, axis, size))] if size else [] for size in (before, after))
    return prim.concat([*lead, x, *trail], axis) if before or after else x


def with_copies(x: Value, axis: int, before: int, after: int, mode: Copying) -> Value:
    """The modes are NumPy's."""
    size = x.shape[axis]
    if not (before or after):
        return x
    if size == 0:
        raise ShapeMismatch(f"an empty axis has nothing to pad with in mode {mode}")
    position = prim.iota(before + size + after) - before
    if mode == "wrap":
        return prim.gather(x, position % size, axis)
    if mode == "edge" or size == 1:
        return prim.gather(x, prim.minimum(prim.maximum(position, 0), size - 1), axis)
    repeats_edge = mode == "symmetric"
    period = 2 * size if repeats_edge else 2 * size - 2
    phase = position % period
    return prim.gather(x, select(phase < size, phase, period - repeats_edge - phase), axis)
