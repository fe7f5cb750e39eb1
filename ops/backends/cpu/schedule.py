"""The CPU's schedule for a kernel: which axis lies along a vector, how the loops nest, and how they are tiled."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from tensorops.ops.backends.cpu.codegen import loops
from tensorops.ops.backends.cpu.codegen.blocks import SIDE
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.frames import STREAMED_BYTES
from tensorops.ops.backends.cpu.launch import Command, Pointer, Word
from tensorops.ops.backends.cpu.nest import CACHE_BYTES, Mode, Nest, axes_of_registers
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.ir.orders import LANES
from tensorops.ops.ir.symbolic import deferred, typical
from tensorops.ops.planning.kernel import Axis, Body, Layout, Load, Position, Reduce, Scan

_LONGEST_PACKED = 8
_TASK = 2**12  # positions
_TILE_SIDE = 256
_OPERATIONS_PER_BYTE = 4  # that a core does while it waits for memory

# Roughly in cycles: for moving one vector; for starting a loop, combining a vector's lanes, and a total in memory.
_COSTS = {Mode.UNIFORM: 0, Mode.CONTIGUOUS: 1, Mode.REVERSED: 1.5, Mode.PACKED: 3, Mode.TRANSPOSED: 6, Mode.STRIDED: 20}
_LOOP_COST, _FOLD_COST, _TOTALS_COST = 4, 6, 5

_WORTH_CACHING = 8  # instructions
_LIGHT_BODY = 32


class Tiles(NamedTuple):
    """For each kept axis."""

    sizes: Sequence[int]
    counts: Sequence[int]


class Schedule(NamedTuple):
    nest: Nest
    layout: Layout
    """With its axes in the order of the loops."""

    def command(self, pointers: Sequence[Pointer], tiles: Tiles | None = None) -> Command:
        """`pointers` are to the step's operands and results."""
        nest, body, (kept, reduced, offsets, index_strides) = self.nest, self.nest.body, self.layout
        sizes, strides = zip(*kept, *reduced, strict=True)
        if tiles is None:
            vector_axis = len(sizes) if nest.vector_axis is None else nest.vector_axis
            found = deferred(_tiles, nest.lanes, vector_axis, prod(sizes[len(kept) :]), *sizes[: len(kept)])
            tiles = Tiles(found[::2], found[1::2])
        arrays = [(each.address, each.dtype) for each in body.instructions if isinstance(each, Load)]
        arrays += [(store.address, body.instructions[store.register].dtype) for store in body.stores]
        touched = {
            nest.arrays[address]: dtype.itemsize * prod(size for size, own in (*kept, *reduced) if own[address])
            for address, dtype in arrays
            if nest.arrays[address] is not None
        }
        moved = sum(dtype.itemsize for address, dtype in arrays if nest.moves[-1][address])
        operations = (body.length() - len(arrays) + len(body.stores)) * (16 if nest.lanes == 1 else 1)
        frame: list[Word] = [
            offset if array is None else pointers[array].moved(offset)
            for array, offset in zip(nest.arrays, offsets, strict=True)
        ]
        frame += [*deferred(_is_cached, sum(touched.values())), *sizes, *tiles.sizes, *tiles.counts]
        frame += [*(stride for each in strides for stride in each), *index_strides]
        traffic = prod(sizes) * (moved + operations // _OPERATIONS_PER_BYTE)
        return Command(Spec(loops.render, (nest,)), frame, prod(tiles.counts), traffic)


def _is_cached(nbytes: int) -> list[int]:
    return [nbytes < STREAMED_BYTES]


def _tiles(lanes: int, vector_axis: int, line: int, *kept: int) -> list[int]:
    """A tile's size and the number of tiles, for each kept axis."""
    room, found = max(_TASK // line, 1), list[int]()
    for axis in reversed(range(len(kept))):
        size = _TILE_SIDE if vector_axis == axis - 1 else -(-room // lanes) * lanes if axis == vector_axis else room
        size = size if 2 * size <= kept[axis] else kept[axis]
        found[:0], room = (size, -(-kept[axis] // size)), max(room // size, 1)
    return found


class _Choice(NamedTuple):
    kept: list[Axis]
    vector_axis: int | None


def schedule(body: Body, arrays: Sequence[int | None], layout: Layout, target: Target) -> Schedule:
    reduced = layout.reduced
    kept, vector_axis = min(_choices(body, layout), key=lambda choice: _cost(body, choice, reduced))
    axes = [*kept, *reduced]
    modes = _modes(body, axes, vector_axis)
    lanes = (
        1
        if vector_axis is None
        else _lanes(body, modes, typical(axes[vector_axis].size), vector_axis < len(kept), target)
    )

    # Telling strides apart on the outer axes would gain little, and take more kernels.
    is_moved = tuple(map(any, zip(*(axis.strides for axis in axes), strict=True)))
    first_exact = min(len(kept) - 1, len(axes) if vector_axis is None else vector_axis)
    moves = tuple(
        tuple(map(bool, axis.strides)) if number >= first_exact and axis.size > 1 else is_moved
        for number, axis in enumerate(axes)
    )
    line = prod(axis.size for axis in reduced)
    cached = _cached(body, moves, len(kept), line + lanes if vector_axis == len(axes) - 1 else line * lanes)
    packed = axes[-1].size * (Mode.PACKED in modes)
    nest = Nest(body, tuple(arrays), len(kept), moves, vector_axis, lanes, modes, packed, cached)
    return Schedule(nest, layout._replace(kept=kept))


def _choices(body: Body, layout: Layout) -> Iterator[_Choice]:
    """There are always two kept axes or more, so that the simplest ranks share their kernels."""
    kept = [Axis(1, (0,) * len(layout.offsets))] * (2 - len(layout.kept)) + layout.kept
    real = [number for number, axis in enumerate(kept) if axis.size > 1][::-1]
    for vector in real:
        others = [axis for number, axis in enumerate(kept) if number != vector]
        yield _Choice([*others, kept[vector]], len(others))
        for inner in (number for number in real if number != vector and not layout.reduced):
            others = [axis for number, axis in enumerate(kept) if number not in (vector, inner)]
            axes = [*others, kept[vector], kept[inner]]
            if max(_modes(body, axes, len(others))) >= Mode.TRANSPOSED:  # Only blocks repay jumping from row to row.
                yield _Choice(axes, len(others))
    if layout.reduced and not any(map(_is_serial, body.instructions)):
        yield _Choice(kept, len(kept) + len(layout.reduced) - 1)
    yield _Choice(kept, None)


def _is_serial(instruction: object) -> bool:
    """Whether it has to take a line's elements one at a time."""
    if isinstance(instruction, Reduce):
        return instruction.dtype.is_float and instruction.how in ("add", "multiply") and instruction.totals == 1
    return isinstance(instruction, Scan)


def _modes(body: Body, axes: Sequence[Axis], vector_axis: int | None) -> tuple[Mode, ...]:
    if vector_axis is None:
        return (Mode.UNIFORM,) * len(axes[0].strides)
    along, inner = axes[vector_axis], axes[-1]
    modes = [Mode.STRIDED if stride else Mode.UNIFORM for stride in along.strides]
    arrays = [(each.address, each.dtype, not each.registers) for each in body.instructions if isinstance(each, Load)]
    arrays += [(store.address, body.instructions[store.register].dtype, True) for store in body.stores]
    for address, dtype, is_plain in arrays:
        stride = along.strides[address]
        if abs(stride) == dtype.itemsize:
            modes[address] = Mode.CONTIGUOUS if stride > 0 else Mode.REVERSED
        elif stride and is_plain and inner.strides[address] == dtype.itemsize:
            is_packed = typical(inner.size) <= _LONGEST_PACKED and stride == inner.size * dtype.itemsize
            modes[address] = Mode.PACKED if is_packed else Mode.TRANSPOSED
    return tuple(modes)


def _cost(body: Body, choice: _Choice, reduced: list[Axis]) -> float:
    """Roughly the cycles for each position."""
    axes, vector_axis = [*choice.kept, *reduced], choice.vector_axis
    inner, line = typical(axes[-1].size), prod(typical(axis.size) for axis in reduced)
    work = 1 + body.length() / 2
    if vector_axis is None:
        return work + _LOOP_COST / inner
    modes = list(_modes(body, axes, vector_axis))
    gathers = [each for each in body.instructions if isinstance(each, Load) and each.indices]
    changes = axes_of_registers(body, [axis.strides for axis in axes], len(choice.kept)) if gathers else []
    for load in gathers:
        if any(vector_axis in changes[index] for index in load.indices):
            modes[load.address] = Mode.STRIDED
    for position in (each.address for each in body.instructions if isinstance(each, Position)):
        modes[position] = min(modes[position], Mode.CONTIGUOUS)  # It is computed, so its stride costs nothing.
    for address, mode in enumerate(modes):
        is_outside_the_line = (
            reduced and vector_axis < len(choice.kept) and not any(axis.strides[address] for axis in reduced)
        )
        work += _COSTS[mode] * (_waste(inner) if mode is Mode.TRANSPOSED else 1) / (line if is_outside_the_line else 1)
    work += 2 * any(store.address for store in body.stores if modes[store.address] is Mode.TRANSPOSED)
    if vector_axis < len(choice.kept):
        work += _TOTALS_COST * sum(isinstance(each, Reduce) and each.totals > 1 for each in body.instructions)
    per_position = work * _waste(typical(axes[vector_axis].size)) / LANES
    if vector_axis < len(axes) - 1:
        return per_position + _LOOP_COST / LANES / min(inner, SIDE)
    folds = sum(isinstance(each, Reduce) for each in body.instructions)
    return per_position + _LOOP_COST / inner + _FOLD_COST * folds / line


def _waste(size: int) -> float:
    """How many lanes it takes to hold each element."""
    return -(-size // LANES) * LANES / size


def _lanes(body: Body, modes: Sequence[Mode], size: int, is_kept: bool, target: Target) -> int:
    if not is_kept or body.length() > _LIGHT_BODY or any(mode > Mode.REVERSED for mode in modes):
        return LANES
    # With totals in registers, a vector takes several cache lines of each row at a time.
    has_state = any(isinstance(each, Reduce | Scan) for each in body.instructions)
    width = target.vector_bytes // (1 if has_state else max(each.dtype.itemsize for each in body.instructions))
    return width if width > LANES and 4 * (size % width) <= size else LANES


def _cached(body: Body, moves: Sequence[Sequence[bool]], kept: int, elements: int) -> tuple[int, ...]:
    """What a later pass needs of an earlier one's work, if that is costly and so many elements of it fit."""
    changes = axes_of_registers(body, moves, kept)
    outer = {register for register, axes in enumerate(changes) if all(axis < kept for axis in axes)}
    earlier, cached = set[int](), set[int]()
    for reductions, stores in body.passes():
        targets = [*(body.instructions[each].registers[0] for each in reductions), *(each.register for each in stores)]
        new = body.needed_for(targets, outer | earlier)
        reused = earlier.intersection([*targets, *(used for each in new for used in body.instructions[each].registers)])
        cached.update(
            register for register in reused if body.length(body.needed_for([register], outer | cached)) > _WORTH_CACHING
        )
        earlier.update(new)
    widest = max((body.instructions[register].dtype.itemsize for register in cached), default=0)
    return tuple(sorted(cached)) if elements * widest * len(cached) <= CACHE_BYTES else ()
