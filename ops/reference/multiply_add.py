"""a * b + c with one rounding, which NumPy lacks, and the matrix product that is made of it."""

import ctypes
from functools import reduce

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.orders import PRODUCT_BLOCK, RUN, in_a_tree
from tensorops.ops.ir.tiling import Tiling, narrowed
from tensorops.schemas.dtypes import Array, DType

_IN_CACHE = 2**13  # elements
_MOST_INTEGER_PRODUCTS = 2**25  # NumPy cannot be interrupted, so it is given about a tenth of a second's work.
_FEW = 32  # elements, for which a call each is quicker than forty passes
_SAFE = 2.0**900

# IEEE 754 fixes this one's result, so it is the same in every C library.
_one_by_one = np.frompyfunc(ctypes.PYFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL(None))), 3, 1)


def fma(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond, "Emulation of FMA and correctly rounded sums", 2008."""
    if a.dtype == np.float32:
        product = np.multiply(a, b, dtype=np.float64)  # It is exact.
        total = np.asarray(product + c)
        may_be_a_tie = (total.view(np.int64) & 2**28 - 1 == 0).any()
        return (_sum_rounded_to_odd(product, c) if may_be_a_tie else total).astype(np.float32)
    if np.broadcast(a, b, c).size <= _FEW:
        return np.asarray(_one_by_one(a, b, c), np.float64)
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low  # Dekker's
    total, rest = _two_sum(product, c)
    result = np.where(lost == 0, total, total + _sum_rounded_to_odd(rest, lost))
    is_extreme = ~np.isfinite(result) | ((abs(product) < 1 / _SAFE) & (a != 0) & (b != 0))
    if is_extreme.any():
        result[is_extreme] = _one_by_one(*(each[is_extreme] for each in np.broadcast_arrays(a, b, c)))
    return result


def _halves(x: Array) -> tuple[Array, Array]:
    high = (scaled := x * (2**27 + 1)) - (scaled - x)
    return high, x - high


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    part = (total := np.asarray(a + b)) - a
    return total, (a - (total - part)) + (b - part)


def _sum_rounded_to_odd(a: Array, b: Array) -> Array:
    total, lost = _two_sum(a, b)
    is_inexact = abs(lost) > 0
    return np.asarray(total.view(np.int64) - (is_inexact & ((lost > 0) != (total > 0))) | is_inexact).view(np.float64)


def matmul(a: Array, b: Array, *, dtype: DType, terms: tuple[int, int | None] = (0, None)) -> Array:
    """Of stacks of matrices that have one rank, over a stretch of the inner axis."""
    rows, columns = a[..., None, slice(*terms)], b.swapaxes(-1, -2)[..., None, :, slice(*terms)]
    out, depth = np.zeros(np.broadcast_shapes(rows.shape[:-1], columns.shape[:-1]), dtype.numpy), rows.shape[-1]
    if out.size and depth:
        most = _IN_CACHE // -(-min(depth, PRODUCT_BLOCK) // RUN) if dtype.is_float else _MOST_INTEGER_PRODUCTS // depth
        tiling, inner_products = Tiling.of(out.shape, max(most, 1)), _in_order if dtype.is_float else np.vecdot
        for tile in map(tiling.tile, range(tiling.total)):
            check_cancelled()
            factors = (each[narrowed(tile, each.shape[:-1], out.ndim)].astype(out.dtype) for each in (rows, columns))
            out[tile] = inner_products(*factors)
    return out


def _in_order(a: Array, b: Array) -> Array:
    """Inner products along the last axis."""
    blocks = (np.s_[..., start : start + PRODUCT_BLOCK] for start in range(0, a.shape[-1], PRODUCT_BLOCK))
    return in_a_tree(np.add, (_block(a[block], b[block]) for block in blocks))


def _block(a: Array, b: Array) -> Array:
    """Its runs go side by side."""
    a, b = (np.ascontiguousarray(np.moveaxis(each, -1, 0)) for each in (a, b))
    runs = np.zeros(np.broadcast_shapes(a[::RUN].shape, b[::RUN].shape), a.dtype)
    for term in range(min(len(a), RUN)):
        check_cancelled()
        going = runs[: len(a[term::RUN])]
        going[...] = fma(a[term::RUN], b[term::RUN], going)
    return np.asarray(reduce(np.add, runs, a.dtype.type(0)))
