"""Choosing a kernel for a product of matrices, and dividing it into tasks. They run on our threads, not BLAS's."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from tensorops.ops.backends.cpu.codegen import contractions
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Launch, Runtime
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.shapes import row_major
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.kernel import Axis, merged
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import Shape

_FEW = 4  # rows or columns, for which packing the other operand would cost more than multiplying by it
_FEW_ROWS = 24  # the same, where the rows of b are contiguous
_MOST_ROWS = 1024  # of a task
_LONGEST_STRETCH = 2**12  # of the inner axis in one blocked task, so that each ends within a fraction of a second
_THIN_TASK = 2**16  # elements of the large operand
_PRODUCTS_PER_BYTE = 4  # that a core does while it waits for memory
_MOST_LAYOUTS = 8

COMMON = (
    *(Spec(contractions.blocked, (DType.FLOAT32, DType.FLOAT32, False, has_table)) for has_table in (False, True)),
    Spec(contractions.by_rows, (DType.FLOAT32, DType.FLOAT32)),
    *(Spec(contractions.by_columns, (DType.FLOAT32, DType.FLOAT32, has_one_row)) for has_one_row in (False, True)),
)


class _Product(NamedTuple):
    """Strides are those of a, b and the result."""

    batch: list[Axis]
    rows: Axis
    columns: Axis
    inner: Axis

    def transposed(self) -> "_Product":
        """The product of the transposes in the other order, which is the result's transpose."""
        *batch, rows, columns, inner = (
            Axis(size, (b, a, out)) for size, (a, b, out) in (*self.batch, self.columns, self.rows, self.inner)
        )
        return _Product(batch, rows, columns, inner)


class _Prepared(NamedTuple):
    launches: list[Launch]
    is_transposed: bool


def routine(value: Value, limits: Limits, runtime: Runtime) -> Callable[[Array, Array], Array | None]:
    dtype, (rows, columns) = value.operands[0].dtype, value.shape[-2:]
    itemsize, by_strides = dtype.itemsize, dict[tuple[Shape, Shape], _Prepared]()

    def run(a: Array, b: Array) -> Array | None:
        if dtype is DType.FLOAT16 and not runtime.kernels.target.has_float16:
            return None
        if (columns <= _FEW and a.strides[-1] == itemsize) or itemsize not in b.strides[-2:]:
            b = b if b.strides[-2] == itemsize else np.ascontiguousarray(b.mT).mT
        if rows <= _FEW_ROWS and a.strides[-1] != itemsize:
            a = np.ascontiguousarray(a)
        if not (prepared := by_strides.get((a.strides, b.strides))):
            if not (prepared := _prepare(_product(value, a.strides, b.strides), dtype, value.dtype, runtime)):
                return None
            if len(by_strides) >= _MOST_LAYOUTS:
                by_strides.clear()
            by_strides[a.strides, b.strides] = prepared
        out = buffers.empty(value.shape, value.dtype.numpy)
        for launch in prepared.launches:
            checkpoint()
            launch(*((b, a) if prepared.is_transposed else (a, b)), out)
        return out

    return run


def correlation(value: Value, limits: Limits, runtime: Runtime) -> Callable[[Array, Array, Array], Array | None]:
    """The blocked product, with a table of where each row of b starts."""
    (groups, filters, depth), (batch, _, channels, length) = (each.shape for each in value.operands[:2])
    dtype, out_strides = value.operands[0].dtype, row_major(value.shape, value.dtype.itemsize)
    a, b = row_major((groups, filters, depth), dtype.itemsize), row_major(value.operands[1].shape, dtype.itemsize)
    product = _Product(
        merged([Axis(batch, (0, b[0], out_strides[0])), Axis(groups, (a[0], b[1], out_strides[1]))]),
        Axis(filters, (a[1], 0, out_strides[2])),
        Axis(value.shape[-1], (0, dtype.itemsize, value.dtype.itemsize)),
        Axis(depth, (dtype.itemsize, 0, 0)),
    )
    prepared = None

    def run(weights: Array, signals: Array, shifts: Array) -> Array | None:
        nonlocal prepared
        if dtype is DType.FLOAT16 and not runtime.kernels.target.has_float16:
            return None
        if not (prepared := prepared or _prepare(product, dtype, value.dtype, runtime, has_table=True)):
            return None
        table = (np.arange(0, channels * length, length)[:, None] + shifts) * dtype.itemsize
        operands, out = [*map(np.ascontiguousarray, (weights, signals))], buffers.empty(value.shape, value.dtype.numpy)
        for launch in prepared.launches:
            checkpoint()
            launch(*operands, out, table)
        return out

    return run


def _product(value: Value, a: Shape, b: Shape) -> _Product:
    """Matrices that share their b are taken as one, where their rows follow on evenly."""
    (left, right), out = value.operands, row_major(value.shape, value.dtype.itemsize)
    batch = merged(
        Axis(size, (a[axis] * (left.shape[axis] > 1), b[axis] * (right.shape[axis] > 1), out[axis]))
        for axis, size in enumerate(value.shape[:-2])
    )
    rows = Axis(value.shape[-2], (a[-2], 0, out[-2]))
    if batch and not batch[-1].strides[1] and len(joined := merged([batch[-1], rows])) == 1:
        batch, (rows,) = batch[:-1], joined
    return _Product(batch, rows, Axis(value.shape[-1], (0, b[-1], out[-1])), Axis(left.shape[-1], (a[-1], b[-2], 0)))


def _prepare(
    product: _Product, dtype: DType, result: DType, runtime: Runtime, *, has_table: bool = False
) -> _Prepared | None:
    is_by_rows = (
        product.inner.strides[:2] == (dtype.itemsize,) * 2 and min(product.rows.size, product.columns.size) <= _FEW
    )
    if is_transposed := is_by_rows and product.rows.size < product.columns.size:
        product = product.transposed()
    batch, rows, columns, inner = product
    matrices, threads = prod(axis.size for axis in batch), runtime.threads.count
    shares = -(-threads // matrices)
    stretch, products = 2**24, matrices * rows.size * columns.size * inner.size
    if is_by_rows:
        spec, tile = (
            Spec(contractions.by_rows, (dtype, result)),
            (_rounded_up(_THIN_TASK / inner.size, 4), columns.size),
        )
    elif not has_table and rows.size <= _FEW_ROWS and columns.strides[1] == inner.strides[0] == dtype.itemsize:
        spec, tile = (
            Spec(contractions.by_columns, (dtype, result, rows.size == 1)),
            (rows.size, min(_rounded_up(columns.size / shares, 64), 4096)),
        )
        stretch = 2**16
    else:
        is_narrow = 2 * columns.size <= contractions.register_tile(dtype, runtime.kernels.target, is_narrow=False)[1]
        height, width = contractions.register_tile(dtype, runtime.kernels.target, is_narrow=is_narrow)
        across = -(-columns.size * contractions.accumulator_bytes(dtype) // contractions.WIDEST_BLOCK)
        if rows.size < columns.size / across:
            across = _rounded_up(across, shares)
        down = -(-_rounded_up(-(-rows.size // _MOST_ROWS) * across, shares) // across)
        spec, stretch = Spec(contractions.blocked, (dtype, result, is_narrow, has_table)), _LONGEST_STRETCH
        tile = _rounded_up(rows.size / down, height), _rounded_up(columns.size / across, width)
    loaded = runtime.load(spec, products * (1 if dtype.is_float else 8), is_common=spec in COMMON)
    if not loaded and dtype.is_float and runtime.is_repeatable:
        loaded = runtime.load_now(spec)
    if not loaded:
        return None

    counts = [-(-axis.size // size) for axis, size in zip((rows, columns), tile, strict=True)]
    strides = (
        rows.strides[0],
        inner.strides[0],
        inner.strides[1],
        columns.strides[1],
        rows.strides[2],
        columns.strides[2],
    )
    batches = [len(batch), *(word for size, steps in reversed(batch) for word in (size, *steps))]
    each_step = matrices * (
        (rows.size + columns.size) * dtype.itemsize + rows.size * columns.size // _PRODUCTS_PER_BYTE
    )
    launches = []
    for start in range(0, inner.size, stretch):
        stop = min(start + stretch, inner.size)
        words = [rows.size, columns.size, start, stop, *tile, *counts, *strides, *batches]
        launches.append(loaded.launch(3 + has_table, words, matrices * prod(counts), each_step * (stop - start + 16)))
    return _Prepared(launches, is_transposed)


def _rounded_up(amount: float, unit: int) -> int:
    return int(-(-amount // unit)) * unit
