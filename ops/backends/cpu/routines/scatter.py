"""Updating rows of a copy of an array. Threads own different rows of it, so updates follow the indices' order."""

from collections.abc import Callable
from math import prod

import numpy as np

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import apply, can_compile, from_memory, stored_kind, to_memory
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, elementwise
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import Limits

_LANES = 16
_BATCH = 4096  # indices, from which a task picks out its own before it applies them
_ROUND = 2**24  # updates, between two looks at whether the caller still waits
_AHEAD = 16  # rows that are fetched before their turn


def routine(value: Value, limits: Limits, runtime: Runtime) -> Callable[[Array, Array, Array], Array | None]:
    dtype, axis, count = value.dtype, value.params["axis"], value.operands[1].size
    planes, length, width = prod(value.shape[:axis]), value.shape[axis], prod(value.shape[axis + 1 :])
    # Picking out a share's single elements would take longer than applying them all.
    share = length if width == 1 else -(-length // max(runtime.threads.count // planes, 1))
    how = value.params["how"]
    combine = None if how == "replace" else Elementwise(elementwise(Elementwise(how), value, value).primitive)
    shares, batch, spec = -(-length // share), max(_ROUND // width, 1), Spec(_update_rows, (combine, dtype, width == 1))

    def run(x: Array, indices: Array, updates: Array) -> Array | None:
        if combine and not can_compile(combine, dtype, dtype, runtime.kernels.target):
            return None
        if not (loaded := runtime.load(spec, 32 * updates.size, is_common=spec in COMMON)):
            return None
        x, out = np.ascontiguousarray(x), buffers.empty(x.shape, x.dtype)
        indices, updates = indices.reshape(count), updates.reshape(planes, count, width)
        for start in range(0, count, batch):
            check_cancelled()
            rows = min(batch, count - start)
            words = [not start, rows, length, width, share, shares, *indices.strides, *updates.strides]
            launch = loaded.launch(
                4,
                words,
                planes * shares,
                planes * rows * (2 * width * dtype.itemsize + 16) + 2 * x.nbytes * (not start),
            )
            launch(x, out, indices[start:], updates[:, start:])
        return out

    return run


def _update_rows(f: Function, combine: Elementwise | None, dtype: DType, has_one_column: bool) -> None:
    """A task is a share of one plane's rows. With nothing to combine them by, updates replace what is there."""
    x, out, indices, updates, is_first, rows, length, width, share, shares, index_stride = f.words(11)
    plane_stride, row_stride, column_stride = f.words(3)
    kind, itemsize = stored_kind(dtype), dtype.itemsize

    def update(place: Register, source: Register, lanes: int) -> None:
        new = f.load(source, kind, lanes)
        if combine:
            operands = from_memory(f.load(place, kind, lanes), dtype), from_memory(new, dtype)
            new = to_memory(apply(combine, dtype, dtype, *operands), dtype)
        f.store(place, new)

    places, sources = f.reserve(8 * (_BATCH + _AHEAD)), f.reserve(8 * (_BATCH + _AHEAD))
    in_vectors = column_stride.eq(itemsize).select(width & -_LANES, 0)
    for task in f.range(f.start, f.stop):
        plane, lowest = task // shares, task % shares * share
        with f.when(is_first.ne(0)):
            own, nbytes = (
                (each * width) * itemsize for each in (plane * length + lowest, (length - lowest).min(share))
            )
            f.call("memcpy", [f.pointer(out + own), f.pointer(x + own), nbytes], "ptr")
        if has_one_column:
            totals, terms = out + plane * length * itemsize, updates + plane * plane_stride
            for row in f.range(0, rows):
                update(totals + f.load(indices + row * index_stride) * itemsize, terms + row * row_stride, 1)
            continue
        for first in f.range(0, rows, _BATCH):
            found = Variable(f.constant(0))
            for row in f.range(first, (first + _BATCH).min(rows)):
                index = f.load(indices + row * index_stride)
                f.store(places + 8 * found.value, out + (plane * length + index) * (width * itemsize))
                f.store(sources + 8 * found.value, updates + plane * plane_stride + row * row_stride)
                found.value += (index - lowest).compare("ult", share).resize("i64")
            for number in f.range(0, found.value):
                place, source = f.load(places + 8 * number), f.load(sources + 8 * number)
                later = [f.load(each + 8 * (number + _AHEAD)) for each in (places, sources)]
                for column in f.range(0, in_vectors, _LANES):
                    for address in later:
                        f.prefetch(address + column * itemsize)
                    update(place + column * itemsize, source + column * itemsize, _LANES)
                for address in later:
                    f.prefetch(address + (width * itemsize - 1))
                for column in f.range(in_vectors, width):
                    update(place + column * itemsize, source + column * column_stride, 1)


COMMON = tuple(Spec(_update_rows, (Elementwise.ADD, DType.FLOAT32, has_one_column)) for has_one_column in (False, True))
