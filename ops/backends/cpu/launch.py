"""Calling a formula's compiled loop on arrays of any strides."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from operator import attrgetter
from struct import Struct
from typing import NamedTuple

import numpy as np

from tensorops.ops.backends.cpu.frames import SLOT_BYTES, STREAMED_BYTES, TILE_BYTES, address, pack, scratch
from tensorops.ops.backends.cpu.kernel_cache import Kernel
from tensorops.ops.backends.cpu.parallel.team import Rounds, Team
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.tiling import Tiling
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

_WHOLE_LINES = 64  # So many elements of any dtype fill whole cache lines.
_MOST_LAYOUTS = 8
_DIRECT = -1

_strides = attrgetter("strides")


def launch(loop: Kernel, walk: Kernel, *operands: Array, out: Array) -> None:
    """Fill `out` on this thread. The operands broadcast to it, and are never expanded in memory.

    `out` is contiguous, or else stretched along leading axes and one of the operands: a running total.
    """
    arrays = (out, *operands)
    addresses = pack(*map(address, arrays))
    if _are_dense(arrays):
        loop.call(addresses, 0, out.size, 0)
    else:
        before, (after, tiles) = _walking(loop.address, arrays)
        walk.call(before + addresses + after, 0, tiles, scratch())


class _Pass(NamedTuple):
    before: bytes
    after: bytes
    """The frame on either side of the arrays' addresses."""
    frame: Struct
    rounds: Rounds


class Launcher:
    """Computes a whole result with the team. Shapes never change, so all but the addresses is worked out once."""

    def __init__(self, result: Value, loop: Kernel, walk: Kernel, team: Team) -> None:
        self._shape, self._dtype = result.shape, result.dtype.numpy
        self._loop, self._walk, self._team = loop, walk, team
        self._by_strides: dict[tuple[Shape, ...], _Pass] = {}

    def compute(self, *operands: Array) -> Array:
        out = buffers.empty(self._shape, self._dtype)
        before, after, frame, rounds = self._by_strides.get(tuple(map(_strides, operands))) or self._plan(out, operands)
        self._team.run(frame.pack(before, address(out), *map(address, operands), after), rounds)
        return out

    def _plan(self, out: Array, operands: Sequence[Array]) -> _Pass:
        arrays = (out, *operands)
        traffic = sum(array.nbytes for array in arrays)
        loop = self._loop.streaming if traffic >= STREAMED_BYTES else self._loop.address
        if _are_dense(arrays):
            kernel, size, unit, before, after = loop, out.size, _WHOLE_LINES, b"", b""
        else:
            kernel, unit, (before, (after, size)) = self._walk.address, 1, _walking(loop, arrays)
        orders, rounds = self._team.plan(kernel, size, traffic, unit)
        before = orders + before
        planned = _Pass(before, after, Struct(f"{len(before)}s{len(arrays)}q{len(after)}s"), rounds)
        if len(self._by_strides) >= _MOST_LAYOUTS:
            self._by_strides.clear()
        self._by_strides[tuple(map(_strides, operands))] = planned
        return planned


def _are_dense(arrays: Sequence[Array]) -> bool:
    return all(array.size == arrays[0].size and array.flags.c_contiguous for array in arrays)


def _walking(loop: int, arrays: Sequence[Array]) -> tuple[bytes, "_Layout"]:
    """The `walk` kernel's frame, before and after the arrays' addresses."""
    is_a_total = not arrays[0].flags.c_contiguous
    layout = _layout(arrays[0].shape, tuple([(array.itemsize, array.shape, array.strides) for array in arrays]))
    return pack(loop, is_a_total, len(arrays)), layout


class _Layout(NamedTuple):
    frame: bytes
    tiles: int


@lru_cache(128)
def _layout(shape: Shape, arrays: tuple[tuple[int, Shape, Shape], ...]) -> _Layout:
    """The part of the `walk` kernel's frame that depends on shapes and strides alone. `walk` describes it."""
    shape, strides = _merge_axes(shape, [_stretched(own, steps, len(shape)) for _, own, steps in arrays])
    # No tile may hold a total twice.
    distinct = prod(size for size, step in zip(shape, strides[0], strict=True) if step)
    tiling = Tiling.of(shape, min(TILE_BYTES // max(itemsize for itemsize, _, _ in arrays), distinct))
    if _WHOLE_LINES <= tiling.chunk < shape[tiling.split]:  # so that every tile is as aligned as the first
        tiling = tiling._replace(chunk=tiling.chunk - tiling.chunk % _WHOLE_LINES)
    records: list[int] = []
    row_offsets: list[int] = []
    for (itemsize, _, _), steps in zip(arrays, strides, strict=True):
        within_tile = list(zip(tiling.tile_shape, steps[tiling.split :], strict=True))
        is_direct = _is_contiguous(within_tile, itemsize)
        records += [itemsize, _DIRECT if is_direct else len(row_offsets), *steps]
        if not is_direct:
            along_axes = [np.arange(size) * step for size, step in within_tile[:-1]]
            row_offsets += reduce(np.add.outer, along_axes, np.zeros(1, np.int64)).ravel().tolist()
    frame = pack(len(shape), tiling.split, tiling.chunk, SLOT_BYTES, *shape, *records, *row_offsets)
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
