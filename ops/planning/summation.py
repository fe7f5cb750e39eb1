"""The one order in which every back end combines a reduction's elements. It depends on the shape and the axes alone.

A long reduction is rewritten as reductions of chunks and a reduction of their results, which lets threads share it and
keeps rounding errors from piling up. Within one reduction, floats are added into `totals` interleaved running totals.
"""

from dataclasses import replace
from math import prod

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, replaced
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType

LANES = 16
"""How many running totals a sum along the last axes has, which suits a vector of any width."""

# The longest line that is left whole, and the length of a chunk.
_ALONG_ROWS = 2**18, 2**14
_DOWN_COLUMNS = 2**8, 2**7  # Few rows at a time, so that reading them side by side still uses whole pages.
_FITS_THE_CACHE = 2**16  # elements, whose columns are left whole
_OF_FLOAT64 = 2**11, 2**10  # Their accumulator is no wider than they are.
_OF_PRODUCTS = 2**14  # The kernels keep subtotals within a chunk.


def in_order(value: Value) -> Value:
    """What a reduction comes to."""
    (x,), how, axes = value.operands, value.params["how"], value.axes
    length, after = value.line_length, prod(x.shape[max(axes, default=0) + 1 :])
    is_float_sum = how == "add" and x.dtype.is_float
    longest, chunk = _DOWN_COLUMNS if after >= LANES else [limit // max(after, 1) for limit in _ALONG_ROWS]
    if is_float_sum and x.dtype is DType.FLOAT64:
        longest, chunk = min((longest, chunk), _OF_FLOAT64)
    else:
        longest = max(longest, _FITS_THE_CACHE // max(after, 1))
    # Whether a product of floats overflows depends on its order, so it goes from first to last, as in NumPy.
    if length <= longest or not x.size or (how == "multiply" and x.dtype.is_float):
        totals = LANES if is_float_sum and after < LANES <= length else 1
        return replace(value, params={**value.params, "totals": totals})

    first, *others = (axis for axis in axes if x.shape[axis] > 1)
    rows = chunk // (length // x.shape[first])
    if rows <= 1:
        return in_order(prim.reduced(how, in_order(prim.reduced(how, x, tuple(others))), (first,)))
    # Chunks that leave no rest save a step.
    rows = next((each for each in range(rows, rows * 3 // 4, -1)[:256] if not x.shape[first] % each), rows)
    count, rest = divmod(x.shape[first], rows)
    whole = prim.slice_axis(x, first, slice(count * rows)) if rest else x
    chunks = prim.reshape(whole, replaced(x.shape, first, count, rows))
    partials = in_order(prim.reduced(how, chunks, tuple(axis + 1 for axis in (first, *others))))
    partials = prim.reshape(partials, replaced(value.shape, first, count))
    if rest:
        last = in_order(prim.reduced(how, prim.slice_axis(x, first, slice(count * rows, None)), axes))
        partials = prim.concat([partials, last], first)
    return in_order(prim.reduced(how, partials, (first,)))


def in_chunks(product: Value) -> Value:
    """A float product with a long inner axis, as a float64 sum of shorter ones. Its error then stops growing."""
    (a, b), last, chunk = product.operands, product.rank - 1, _OF_PRODUCTS
    if a.shape[last] <= chunk or not product.size:
        return product
    # Windows are views of any layout, whereas a reshape of a slice would be a copy.
    stack, rest = range(last - 1), slice(a.shape[last] // chunk * chunk, None)
    left = prim.transpose(prim.windows(a, [Window(last, chunk, chunk)]), [*stack, last, last - 1, last + 1])
    right = prim.transpose(prim.windows(b, [Window(last - 1, chunk, chunk)]), [*stack, last - 1, last + 1, last])
    partials = prim.matmul(left, right, product.dtype)
    total = prim.reshape(in_order(prim.reduced("add", partials, (last - 1,))), product.shape)
    if a.shape[last] % chunk:
        tail = prim.matmul(prim.slice_axis(a, last, rest), prim.slice_axis(b, last - 1, rest), product.dtype)
        total += tail.to(total.dtype)
    return total.to(product.dtype)
