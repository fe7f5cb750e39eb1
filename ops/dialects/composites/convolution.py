"""Convolution and pooling, as windows that a matrix product or a reduction then combines.

Tensors are `[batch, channels, *space]`, so the first window is on axis 2.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tensorops.ops.dialects.composites import filled, padding, positions
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, replaced
from tensorops.ops.ir.value import Value, constant
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import Number

_SMALL_WINDOW = 9
_FEW_FILTERS = 8  # in each group


class Slide(NamedTuple):
    """A window, and the padding at the two ends of its axis."""

    window: Window
    before: int = 0
    after: int = 0


def same_padding(window: Window, size: int) -> int:
    """How much padding, at both ends together, gives a window one place for each step that starts within an axis."""
    return max(window.reach(-(-size // window.step)) - size, 0)


def channels_second(x: Value) -> Value:
    return prim.transpose(x, [0, -1, *range(1, x.rank - 1)])


def channels_last(x: Value) -> Value:
    return prim.transpose(x, [0, *range(2, x.rank), 1])


def pool(how: prim.Reduction, x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    """Reduce each window, one axis at a time unless it is so small that one pass is quicker."""
    if how != "add" and prod(slide.window.length for slide in slides) <= _SMALL_WINDOW:
        return prim.reduce(how, windows(x, slides, fill), range(x.rank, x.rank + len(slides)))
    for window, before, after in slides:
        x = prim.reduce(how, prim.windows(padding.with_value(x, window.axis, before, after, fill), [window]), -1)
    return x


def windows(x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    for window, before, after in slides:
        x = padding.with_value(x, window.axis, before, after, fill)
    return prim.windows(x, [slide.window for slide in slides])


def convolve(x: Value, weights: Value, slides: Sequence[Slide], groups: int, dtype: DType) -> Value:
    """Cross-correlation with weights `[filters, channels / groups, *window]`, summed and given in `dtype`.

    It is a product whose rows are windows, tap by tap with the channels innermost. That im2col matrix is only a view.
    """
    (filters, channels, *lengths), batch, count = weights.shape, x.shape[0], len(slides)
    depth, by_group = channels * prod(lengths), replaced(x.shape, 1, groups, channels)
    matrices = prim.reshape(weights, [groups, filters // groups, channels, *lengths])
    matrices = prim.reshape(
        prim.transpose(matrices, [0, *range(3, matrices.rank), 2, 1]), [groups, depth, filters // groups]
    )
    if has_few_filters := filters // groups < min(groups, _FEW_FILTERS):  # Then vectors go across the groups.
        moved = [slide._replace(window=slide.window._replace(axis=slide.window.axis + 1)) for slide in slides]
        seen = windows(prim.reshape(x, by_group), moved, 0)
    else:
        seen = windows(x, slides, 0)
        seen = prim.reshape(seen, replaced(seen.shape, 1, groups, channels))
    space, places = seen.shape[3 : 3 + count], range(1, 1 + count)
    rows = prim.transpose(seen, [0, *range(3, 3 + count), 1, *range(3 + count, seen.rank), 2])
    if has_few_filters:
        matrices = prim.reshape(prim.transpose(matrices, [2, 0, 1]), [filters // groups, groups, depth, 1])
        product = prim.matmul(prim.reshape(rows, [batch, *space, 1, groups, 1, depth]), matrices, dtype)
        product = prim.transpose(prim.reshape(product, product.shape[:-2]), [0, -1, -2, *places])
        return prim.reshape(product, [batch, filters, *space])
    stack = [groups, 1] if groups > 1 else []
    product = prim.matmul(prim.reshape(rows, [batch, *space, *stack, depth]), matrices, dtype)
    return channels_second(prim.reshape(product, [batch, *space, filters]))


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
