"""Cutting long reductions and products into pieces that threads can share. No bit changes: see `ir.orders`."""

from dataclasses import replace
from math import prod
from operator import add

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.orders import LANES, PRODUCT_BLOCK, SUM_BLOCK, in_a_tree
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import Window, replaced
from tensorops.ops.ir.symbolic import hint, is_symbolic
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.planning.products import im2col_views

# The longest line that is left whole, and the length of a chunk.
_ALONG_ROWS = 2**18, 2**14
_DOWN_COLUMNS = 2**8, 2**7  # Few rows at a time, so that reading them side by side still uses whole pages.
_FITS_THE_CACHE = 2**16  # elements, whose columns are left whole
_MOST_STEPS = 256


def in_pieces(value: Value) -> Value:
    """What a reduction comes to. Its choices take no guard, since each gives the same bits."""
    (x,), how, axes = value.operands, value.params["how"], value.axes
    length, after = hint(value.line_length), max(hint(prod(x.shape[max(axes, default=0) + 1 :])), 1)
    is_summed, is_columns = is_float_sum(value), after >= LANES
    longest, chunk = _DOWN_COLUMNS if is_columns else [max(limit // after, SUM_BLOCK) for limit in _ALONG_ROWS]
    first, *others = [axis for axis in axes if x.shape[axis] > 1] or [0]
    # Whether a product of floats overflows depends on its order, so it goes from first to last, as in NumPy.
    if not x.size or (how == "multiply" and x.dtype.is_float):
        return _whole(value, 1)
    if others and (is_summed or is_symbolic(value.line_length)):
        return one_axis_at_a_time(value)
    if length <= max(longest, _FITS_THE_CACHE // after):
        is_in_turn = not is_summed or (length <= 3 and not is_symbolic(value.line_length))  # as a tree of three is
        return _whole(value, 1 if is_in_turn else LANES)
    if is_summed and is_columns:
        rounds = -(-min(x.shape[first], SUM_BLOCK) // LANES)
        return _tree(in_turn(_grouped(x, first, rounds, LANES), first), first)

    rows = 1 << chunk.bit_length() - 1 if is_summed else chunk // (length // hint(x.shape[first]))
    if rows <= 1:
        return one_axis_at_a_time(value)
    count, rest = divmod(x.shape[first], rows)
    whole = prim.slice_axis(x, first, slice(count * rows)) if rest else x
    chunks = prim.reshape(whole, replaced(x.shape, first, count, rows))
    partials = prim.reduced(how, chunks, tuple(axis + 1 for axis in (first, *others)))
    partials = prim.reshape(partials, replaced(value.shape, first, count))
    if rest:
        last = prim.reduced(how, prim.slice_axis(x, first, slice(count * rows, None)), axes)
        partials = prim.concat([partials, last], first)
    return _tree(partials, first) if is_summed else prim.reduced(how, partials, (first,))


def is_float_sum(value: Value) -> bool:
    return value.primitive is Structural.REDUCE and value.params["how"] == "add" and value.dtype.is_float


def one_axis_at_a_time(value: Value) -> Value:
    (x,) = value.operands
    for axis in reversed(value.axes):
        x = prim.reduced(value.params["how"], x, (axis,))
    return x


def in_turn(x: Value, axis: int) -> Value:
    """From `[blocks, rounds, lanes]` at this axis, each block's lanes. A lane takes its terms one after another."""
    blocks, _, lanes = x.shape[axis : axis + 3]
    totals = _whole(prim.reduced("add", x, (axis + 1,)), 1)
    return prim.reshape(totals, (*x.shape[:axis], blocks * lanes, *x.shape[axis + 3 :]))


def _whole(value: Value, totals: int) -> Value:
    return replace(value, params={**value.params, "totals": totals})


def _grouped(x: Value, axis: int, *sizes: int) -> Value:
    """With an axis cut into groups of this shape. Zeros fill the last."""
    count = -(-x.shape[axis] // prod(sizes))
    if missing := count * prod(sizes) - x.shape[axis]:
        x = prim.concat([x, prim.broadcast_to(constant(0, x.dtype), replaced(x.shape, axis, missing))], axis)
    return prim.reshape(x, replaced(x.shape, axis, count, *sizes))


def _tree(x: Value, axis: int) -> Value:
    """A sum with one term in each lane is four levels of it."""
    while x.shape[axis] > LANES:
        sums = prim.reduced("add", _grouped(x, axis, LANES), (axis + 1,))
        x = prim.reshape(sums, replaced(sums.shape, axis + 1))
    return prim.reduced("add", x, (axis,))


def in_blocks(product: Value) -> Value:
    """A product whose inner axis is longer than a block, as a tree of the blocks' products."""
    (a, b), last = product.operands, product.rank - 1
    if "terms" in product.params or (depth := a.shape[last]) <= PRODUCT_BLOCK or not product.size:
        return product
    # A slice of a convolution's inner axis would have to be laid out.
    if im2col_views([product]) and depth <= _MOST_STEPS * PRODUCT_BLOCK:
        spans = [(start, min(start + PRODUCT_BLOCK, depth)) for start in range(0, depth, PRODUCT_BLOCK)]
        return in_a_tree(add, (replace(product, params={**product.params, "terms": span}) for span in spans))
    # Windows are views of any layout, whereas a reshape of a slice would be a copy.
    stack, rest = range(last - 1), slice(a.shape[last] // PRODUCT_BLOCK * PRODUCT_BLOCK, None)
    left = prim.transpose(
        prim.windows(a, [Window(last, PRODUCT_BLOCK, PRODUCT_BLOCK)]), [last, *stack, last - 1, last + 1]
    )
    right = prim.transpose(
        prim.windows(b, [Window(last - 1, PRODUCT_BLOCK, PRODUCT_BLOCK)]), [last - 1, *stack, last + 1, last]
    )
    level, tail = prim.matmul(left, right, product.dtype), None
    if a.shape[last] % PRODUCT_BLOCK:
        tail = prim.matmul(prim.slice_axis(a, last, rest), prim.slice_axis(b, last - 1, rest), product.dtype)
    while True:  # `tail` is the level's last node, where that covers fewer blocks than the others.
        if (count := level.shape[0]) % 2:
            odd = prim.slice_axis(level, 0, count - 1)
            tail = odd + tail if tail else odd
        if count == 1 and tail:
            return tail
        level = prim.slice_axis(level, 0, slice(0, count - 1, 2)) + prim.slice_axis(level, 0, slice(1, count, 2))
