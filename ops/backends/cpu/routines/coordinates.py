"""The coordinates of true elements: count each tile of the mask, then fill its share of the result.

Both kernels' frames end with the rank, the tiling's `split` and `chunk`, the elements under each position on the split
axis, and the shape. No branch depends on one element.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.frames import STREAMED_BYTES
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.ir.tiling import Tiling
from tensorops.ops.ir.value import Value
from tensorops.ops.reference.structural import enforce_coordinates
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import Shape

_TILE = 2048

# For each byte, the positions of its set bits, followed by whatever.
_SET_BITS = np.argsort(1 - np.unpackbits(np.arange(256, dtype="u1")[:, None], axis=1, bitorder="little"), stable=True)
_SET_BITS = _SET_BITS.astype(np.uint16)


def routine(value: Value, limits: Limits, runtime: Runtime) -> Callable[[Array], Array | None]:
    shape, axis_first = value.operands[0].shape, value.params["axis_first"]
    rank, tiling = len(shape), Tiling.of(shape, _TILE)
    tiles = [rank, tiling.split, tiling.chunk, prod(shape[tiling.split + 1 :]), *shape]

    def run(mask: Array) -> Array | None:
        tally, fill = (runtime.load(spec, 0, is_common=True) for spec in COMMON)
        if not (tally and fill):
            return None
        mask, starts = np.ascontiguousarray(mask), np.zeros(tiling.total + 1, np.int64)
        tally.launch(2, tiles, tiling.total, mask.size)(mask, starts[1:])
        count = int(np.cumsum(starts, out=starts)[-1])
        enforce_coordinates(count, rank, limits)

        out = buffers.empty((rank, count) if axis_first else (count, rank), np.dtype(np.int64))
        traffic, steps = mask.size + out.nbytes, (1, count) if axis_first else (rank, 1)
        launch = fill.launch(5, [*steps, steps[0] == 1 and traffic >= STREAMED_BYTES, *tiles], tiling.total, traffic)
        launch(mask, starts, out, _SET_BITS, _within_tile(tiling.tile_shape))
        return out

    return run


@lru_cache(32)
def _within_tile(shape: Shape) -> Array:
    """For each axis, the coordinate of every position in a tile."""
    return np.indices(shape, np.uint16).reshape(len(shape), -1)


class _Tile(NamedTuple):
    number: Register
    outer: Register
    """Its position over the axes before the split one."""
    first: Register
    """Where it starts on the split axis."""
    offset: Register
    size: Register


def _tiles(f: Function, split: Register, chunk: Register, inner: Register) -> Iterator[_Tile]:
    extent = f.load(f.rest_of_frame() + 8 * split)
    pieces = (extent + chunk - 1) // chunk
    for number in f.range(f.start, f.stop):
        outer, first = number // pieces, number % pieces * chunk
        yield _Tile(number, outer, first, (outer * extent + first) * inner, (extent - first).min(chunk) * inner)


def _true_bits(address: Register) -> Register:
    return address.f.load(address, "i8", 64).ne(0).view("i64")


def _tally(f: Function) -> None:
    """Count each tile's true elements. The frame starts with the addresses of the mask and of the counts."""
    mask, counts, _, split, chunk, inner = f.words(6)
    for tile in _tiles(f, split, chunk, inner):
        found, whole = Variable(f.constant(0)), tile.size & -64
        for base in f.range(0, whole, 64):
            found.value += _true_bits(mask + tile.offset + base).intrinsic("ctpop")
        for position in f.range(whole, tile.size):
            found.value += f.load(mask + tile.offset + position, "i8").ne(0).resize("i64")
        f.store(counts + 8 * tile.number, found.value)


def _find(mask: Register, size: Register, set_bits: Register, positions: Register) -> Register:
    """List the positions of the true bytes as uint16, and count them.

    Eight candidates are stored for every eight bytes, and the end moves past those that were real.
    """
    f, whole = mask.f, size & -64
    found = Variable(f.constant(0))
    for base in f.range(0, whole, 64):
        with f.when((bits := _true_bits(mask + base)).ne(0)):
            for first in range(0, 64, 8):
                pattern = (bits >> first) & 0xFF
                candidates = f.load(set_bits + 16 * pattern, "i16", 8) + (base + first).resize("i16")
                f.store(positions + 2 * found.value, candidates)
                found.value += pattern.intrinsic("ctpop")
    for position in f.range(whole, size):
        f.store(positions + 2 * found.value, position.resize("i16"))
        found.value += f.load(mask + position, "i8").ne(0).resize("i64")
    return found.value


def _fill(f: Function) -> None:
    """The frame starts with:

    - the addresses of the mask, of each tile's first place in the result, and of the result;
    - the addresses of the table of set bits and of the table of coordinates within a tile;
    - the result's steps from one true element to the next, and from one axis to the next;
    - whether to write the last axis past the caches.
    """
    mask, starts, result, set_bits, within, element_step, axis_step, streams, rank, split, chunk, inner = f.words(12)
    positions = f.reserve(2 * _TILE + 16)

    def position(number: Register, lanes: int = 1) -> Register:
        return f.load(positions + 2 * number, "i16", lanes).resize("i64")

    for tile in _tiles(f, split, chunk, inner):
        written = f.load(starts + 8 * tile.number)
        counted = f.load(starts + 8 * tile.number + 8) - written
        with f.when(counted > 0):
            # The bound matters only if the caller's mask changes under us, between the count and now.
            found, outer = _find(mask + tile.offset, tile.size, set_bits, positions).min(counted), Variable(tile.outer)
            for turn in f.range(0, rank):
                axis = rank - 1 - turn
                out = result + 8 * (written * element_step + axis * axis_step)
                with f.when(axis < split):
                    size = f.load(f.rest_of_frame() + 8 * axis)
                    fixed, outer.value = outer.value % size, outer.value // size
                    for number in f.range(0, found):
                        f.store(out + number * (8 * element_step), fixed)
                with f.when((axis >= split) & (split < rank - 1)):
                    table, origin = within + 2 * (axis - split) * chunk * inner, axis.eq(split).select(tile.first, 0)
                    for number in f.range(0, found):
                        coordinate = f.load(table + 2 * position(number), "i16").resize("i64")
                        f.store(out + number * (8 * element_step), origin + coordinate)
                with f.when(axis.eq(split) & split.eq(rank - 1)):
                    # Whole cache lines are written as vectors, if the coordinates lie side by side.
                    head = element_step.eq(1).select(((out.like(0) - out) % 64 // 8).min(found), found)
                    tail = found - (found - head) % 8
                    for number in f.range(head, tail, 8):
                        line = position(number, 8) + tile.first
                        for is_streamed in f.either(streams.ne(0)):
                            f.store_non_temporal(out + 8 * number, line, 64) if is_streamed else f.store(
                                out + 8 * number, line
                            )
                    for start, stop in ((f.constant(0), head), (tail, found)):
                        for number in f.range(start, stop):
                            f.store(out + number * (8 * element_step), tile.first + position(number))


COMMON = (Spec(_tally), Spec(_fill))
