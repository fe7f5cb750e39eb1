"""Adding rows into a copy of an array. Threads take different columns, so each sum follows the indices' order."""

from collections.abc import Callable
from math import prod

import numpy as np

from tensorops.ops.backends.cpu.codegen.builder import Function, Register
from tensorops.ops.backends.cpu.codegen.elementwise import apply, can_compile, from_memory, stored_kind, to_memory
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import Limits

_LANES = 16
_NARROWEST_TASK = 128  # bytes of a row
_ROUND = 2**24  # updates, between two looks at whether the caller still waits
_AHEAD = 8  # rows that are fetched before their turn


def routine(value: Value, limits: Limits, runtime: Runtime) -> Callable[[Array, Array, Array], Array | None]:
    dtype, axis, count = value.dtype, value.params["axis"], value.operands[1].size
    planes, length, width = prod(value.shape[:axis]), value.shape[axis], prod(value.shape[axis + 1 :])
    unit = _NARROWEST_TASK // dtype.itemsize
    columns = -(-width // (unit * max(runtime.threads.count // planes, 1))) * unit
    pieces, batch, spec = -(-width // columns), max(_ROUND // width, 1), Spec(_add_rows, (dtype,))

    def run(x: Array, indices: Array, updates: Array) -> Array | None:
        if not can_compile(Elementwise.ADD, dtype, dtype, runtime.kernels.target):
            return None
        if not (loaded := runtime.load(spec, 32 * updates.size, is_common=spec in COMMON)):
            return None
        np.copyto(out := buffers.empty(x.shape, x.dtype), x)
        indices, updates = indices.reshape(count), updates.reshape(planes, count, width)
        for start in range(0, count, batch):
            checkpoint()
            rows = min(batch, count - start)
            words = [rows, length, width, columns, pieces, *indices.strides, *updates.strides]
            launch = loaded.launch(3, words, planes * pieces, 3 * planes * rows * width * dtype.itemsize)
            launch(out, indices[start:], updates[:, start:])
        return out

    return run


def _add_rows(f: Function, dtype: DType) -> None:
    """A task is a piece of one plane's columns."""
    out, indices, updates, rows, length, width, columns, pieces, index_stride = f.words(9)
    plane_stride, row_stride, column_stride = f.words(3)
    kind, itemsize = stored_kind(dtype), dtype.itemsize

    def add(place: Register, source: Register, lanes: int) -> None:
        operands = [from_memory(f.load(address, kind, lanes), dtype) for address in (place, source)]
        primitive = Elementwise.BITWISE_OR if dtype is DType.BOOL else Elementwise.ADD
        f.store(place, to_memory(apply(primitive, dtype, dtype, *operands), dtype))

    for task in f.range(f.start, f.stop):
        plane, first = task // pieces, task % pieces * columns
        size = (width - first).min(columns)
        in_vectors = column_stride.eq(itemsize).select(size & -_LANES, 0)
        target = out + (plane * length * width + first) * itemsize
        for row in f.range(0, rows):
            place, later = (
                target + f.load(indices + each * index_stride) * width * itemsize
                for each in (row, (row + _AHEAD).min(rows - 1))
            )
            source = updates + plane * plane_stride + row * row_stride + first * column_stride
            for column in f.range(0, in_vectors, _LANES):
                f.prefetch(later + column * itemsize)
                add(place + column * itemsize, source + column * itemsize, _LANES)
            for column in f.range(in_vectors, size):
                add(place + column * itemsize, source + column * column_stride, 1)


COMMON = (Spec(_add_rows, (DType.FLOAT32,)),)
