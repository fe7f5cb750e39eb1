"""Calling a formula's compiled loop on arrays of any strides."""

import struct
import threading
from functools import lru_cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from tensorops.ops.backends.cpu.kernels import Kernel
from tensorops.ops.backends.cpu.specs import LONGEST_FORMULA
from tensorops.ops.backends.cpu.threads import PARALLEL_BYTES, Threads
from tensorops.ops.tiling import Tiling
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

_TILE_BYTES = 8192  # of the widest operand; a few of these fit in the L1 cache
_SLOT_BYTES = _TILE_BYTES + 320  # room for a vector store to overrun, and no two slots on one cache set
_MOST_OPERANDS = 2 * LONGEST_FORMULA + 2
_DIRECT = -1

_local = threading.local()


def address(array: Array) -> int:
    return array.ctypes.data


def pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def scratch() -> int:
    """The address of this thread's working memory for kernels."""
    if not hasattr(_local, "address"):
        _local.memory = np.empty((_MOST_OPERANDS + 2) * _SLOT_BYTES, np.uint8)
        _local.address = -(-address(_local.memory) // 64) * 64
    return int(_local.address)


def launch(loop: Kernel, walk: Kernel, *operands: Array, out: Array, threads: Threads | None = None) -> None:
    """Fill `out`, which is contiguous. The operands broadcast to it, and are never expanded in memory.

    On one thread, `out` may also be stretched along leading axes and be one of the operands: a running total.
    """
    arrays, size = (out, *operands), out.size
    kernel, frame = loop, pack(*[array.ctypes.data for array in arrays])
    if not all(array.size == size and array.flags.c_contiguous for array in arrays):
        layout = _layout(out.shape, tuple([(array.itemsize, array.shape, array.strides) for array in arrays]))
        is_a_total = not out.flags.c_contiguous
        kernel, frame, size = walk, pack(loop.address, is_a_total, len(arrays)) + frame + layout.frame, layout.tiles
    traffic = sum([array.nbytes for array in arrays]) if threads else 0
    if threads and traffic >= PARALLEL_BYTES:
        threads.map(lambda span: kernel.call(frame, span[0], span[1], scratch()), threads.spans(size, traffic))
    else:
        kernel.call(frame, 0, size, scratch())


class _Layout(NamedTuple):
    frame: bytes
    tiles: int


@lru_cache(128)
def _layout(shape: Shape, arrays: tuple[tuple[int, Shape, Shape], ...]) -> _Layout:
    """The part of the `walk` kernel's frame that depends on shapes and strides alone. `walk` describes it."""
    shape, strides = _merge_axes(shape, [_stretched(own, steps, len(shape)) for _, own, steps in arrays])
    distinct = prod(
        size for size, step in zip(shape, strides[0], strict=True) if step
    )  # No tile may hold a total twice.
    tiling = Tiling.of(shape, min(_TILE_BYTES // max(itemsize for itemsize, _, _ in arrays), distinct))
    records: list[int] = []
    row_offsets: list[int] = []
    for (itemsize, _, _), steps in zip(arrays, strides, strict=True):
        within_tile = list(zip(tiling.tile_shape, steps[tiling.split :], strict=True))
        is_direct = _is_contiguous(within_tile, itemsize)
        records += [itemsize, _DIRECT if is_direct else len(row_offsets), *steps]
        if not is_direct:
            along_axes = [np.arange(size) * step for size, step in within_tile[:-1]]
            row_offsets += reduce(np.add.outer, along_axes, np.zeros(1, np.int64)).ravel().tolist()
    frame = pack(len(shape), tiling.split, tiling.chunk, _SLOT_BYTES, *shape, *records, *row_offsets)
    return _Layout(frame, tiling.total)


def _stretched(shape: Shape, strides: Shape, rank: int) -> Shape:
    return (*[0] * (rank - len(shape)), *(0 if size == 1 else step for size, step in zip(shape, strides, strict=True)))


def _merge_axes(shape: Shape, strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop size-1 axes, and join neighbours that every array steps through evenly."""
    sizes: list[int] = []
    columns: list[Shape] = []
    for size, column in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(columns[-1], column, strict=True)):
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    return tuple(sizes), list(zip(*columns, strict=True))


def _is_contiguous(axes: list[tuple[int, int]], itemsize: int) -> bool:
    expected = itemsize
    for size, step in reversed(axes):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True
