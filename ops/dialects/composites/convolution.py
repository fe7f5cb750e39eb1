"""Convolution and pooling, as windows that a matrix product or a reduction then combines.

Tensors are `[batch, channels, *space]`, so the first window is on axis 2.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tensorops.ops.dialects.composites import filled, padding, positions
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, replaced, row_major, windowed
from tensorops.ops.ir.value import Value, constant
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import Number

_PIECE_BYTES = 32 * MIB  # of windows that are laid out as a matrix at one time
_MOST_PIECES = 64
_MOST_WASTE = 1.5


class Slide(NamedTuple):
    """A window, and the padding at the two ends of its axis."""

    window: Window
    before: int = 0
    after: int = 0


def pool(how: prim.Reduction, x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    """Reduce each window, one axis at a time."""
    for window, before, after in slides:
        x = prim.reduce(how, prim.windows(padding.with_value(x, window.axis, before, after, fill), [window]), -1)
    return x


def windows(x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    return prim.windows(_padded(x, slides, fill), [slide.window for slide in slides])


def convolve(x: Value, weights: Value, slides: Sequence[Slide], groups: int, dtype: DType) -> Value:
    """Cross-correlation with weights `[filters, channels / groups, *window]`, summed and given in `dtype`."""
    x, sliding = _padded(x, slides, 0), [slide.window for slide in slides]
    shape = windowed(x.shape, sliding)
    if weights.shape[0] > groups and _suits_a_line(x, sliding):
        return _correlated(x, weights, sliding, groups, dtype)
    pieces = min(-(-prod(shape) * dtype.itemsize // _PIECE_BYTES), _MOST_PIECES)
    axis = 0 if pieces <= shape[0] else 2
    if (pieces := min(pieces, shape[axis])) <= 1:
        return _convolved(x, weights, sliding, groups, dtype)
    parts = []
    for piece in range(pieces):
        places = range(shape[axis] * piece // pieces, shape[axis] * (piece + 1) // pieces)
        needed = sliding[0].covering(places) if axis else places
        part = prim.slice_axis(x, axis, slice(needed.start, needed.stop))
        parts.append(_convolved(part, weights, sliding, groups, dtype))
    return prim.concat(parts, axis)


def convolve_transposed(x: Value, weights: Value, slides: Sequence[Slide], groups: int, dtype: DType) -> Value:
    """Each element adds a window's worth to the result. Weights are `[channels, filters / groups, *window]`.

    The slides' padding is cut from the result; where it is negative, zeros are added.
    """
    (batch, channels, *space), (_, filters, *lengths) = x.shape, weights.shape
    by_group = prim.reshape(weights, [groups, channels // groups, filters * prod(lengths)])
    inputs = prim.reshape(x, [batch, groups, channels // groups, prod(space)])
    terms = prim.matmul(prim.transpose(by_group, [0, 2, 1]), inputs, dtype)
    terms = prim.reshape(terms, [batch, groups * filters, *lengths, *space])
    paired = [axis for number in range(len(space)) for axis in (2 + number, 2 + len(space) + number)]
    terms = prim.transpose(terms, [0, 1, *paired])
    for (axis, length, step, dilation), before, after in slides:
        pair, full = terms.shape[axis : axis + 2], (terms.shape[axis + 1] - 1) * step + (length - 1) * dilation + 1
        places = positions(pair, 0) * dilation + positions(pair, 1) * step + max(-before, 0)
        size = full + max(-before, 0) + max(-after, 0)
        zeros = filled(constant(0, dtype), replaced(replaced(terms.shape, axis), axis, size))
        total = prim.scatter("add", zeros, places, terms, axis)
        terms = prim.slice_axis(total, axis, slice(max(before, 0), max(before, 0) + full - before - after))
    return terms


def _padded(x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    for window, before, after in slides:
        x = padding.with_value(x, window.axis, before, after, fill)
    return x


def _suits_a_line(x: Value, sliding: Sequence[Window]) -> bool:
    """Whether windows can slide along each flattened channel. That also computes those that wrap round an edge."""
    space = windowed(x.shape, sliding)[2 : x.rank]
    is_dense = all(window.step == 1 for window in sliding) and any(window.length > 1 for window in sliding)
    return is_dense and x.size > 0 and prod(x.shape[3:]) <= _MOST_WASTE * prod(space[1:])


def _correlated(x: Value, weights: Value, sliding: Sequence[Window], groups: int, dtype: DType) -> Value:
    (batch, channels, *space), filters, lengths = x.shape, weights.shape[0], weights.shape[2:]
    shifts, reach = constant(0, DType.INT64), 0
    for number, (window, stride) in enumerate(zip(sliding, row_major(tuple(space)), strict=True)):
        shifts = shifts + positions(lengths, number) * (window.dilation * stride * (window.length > 1))
        reach += (window.span - 1) * stride
    matrices = prim.reshape(weights, [groups, filters // groups, -1])
    signals = prim.reshape(x, [batch, groups, channels // groups, -1])
    sums = prim.correlate(matrices, signals, prim.reshape(shifts, [-1]), reach, dtype)
    result = prim.reshape(sums, [batch, filters, sums.shape[-1]])
    for window, stride in zip(sliding[:-1], row_major(tuple(space)), strict=False):  # The last axis is cut into rows.
        rows = window.places(x.shape[window.axis])
        result = prim.windows(result, [Window(window.axis, result.shape[-1] - (rows - 1) * stride, stride)])
    return result


def _convolved(x: Value, weights: Value, sliding: Sequence[Window], groups: int, dtype: DType) -> Value:
    batch, filters, depth = x.shape[0], weights.shape[0], prod(weights.shape[1:])
    space = windowed(x.shape, sliding)[2 : x.rank]
    if any(window.length > 1 or window.step > 1 for window in sliding):
        within = range(x.rank, x.rank + len(sliding))
        x = prim.transpose(prim.windows(x, sliding), [0, 1, *within, *range(2, x.rank)])
    if filters > groups:
        matrices = prim.reshape(weights, [groups, filters // groups, depth])
        product = prim.matmul(matrices, prim.reshape(x, [batch, groups, depth, prod(space)]), dtype)
        return prim.reshape(product, [batch, filters, *space])
    # A lone filter reads each window once, so laying them out as a matrix would cost more than the products.
    terms = prim.reshape(x.to(dtype), [batch, *weights.shape, *space])
    factors = prim.reshape(weights.to(dtype), [*weights.shape, *[1] * len(space)])
    return prim.reduce("add", terms * factors, range(2, weights.rank + 1))
