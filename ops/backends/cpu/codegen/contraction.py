"""The one kernel for matrix products and convolutions of each dtype: a register-tiled GEMM.

A task is a box of the result. One of its axes, the columns, lies along vectors; the others are its rows. For each run
of terms, it packs the rows of a and, unless they are prepared weights, the panels of b. Weights of a few bits have a
kernel of their own, which unpacks each panel. With an epilogue it sums into scratch memory, and then calls that kernel
on the same task, while the sums are still in the cache.

Calls that run together have their frames linked. Their rows then share the tiles, and each has its own epilogue.

The frame holds, in order:

- the address of the next call's frame, or 0;
- what those have in common: the address of b, whether it is packed, where the terms start and stop, the number of inner
  axes, and for each of them, innermost first, its size and the strides of a and b;
- the fields of `_Call`;
- for each kept axis, innermost first: its size, a tile's size, the number of tiles, and the three strides;
- the epilogue's frame.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from tensorops.ops.backends.cpu.codegen.blocks import SIDE
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.packing import MOST_ROWS, Format, Operands
from tensorops.ops.backends.cpu.codegen.unpacking import unpack
from tensorops.ops.backends.cpu.nest import PRODUCT_BYTES
from tensorops.ops.ir.blocks import Coding
from tensorops.ops.ir.orders import RUN
from tensorops.schemas.dtypes import DType

_TALLEST_BY_POINTERS = 8  # rows, each of which takes a register
_UNROLLED = 4  # steps
_NARROW = 4  # panels, which do not repay packing a


def render(f: Function, a: DType, b: DType, is_lanewise: bool, coding: Coding | None = None) -> None:
    """In a lanewise product, such as a depthwise convolution, each column has an a of its own."""
    form = Format.of(a, b, is_lanewise, f.target)
    block, zeros = f.reserve(PRODUCT_BYTES), f.reserve(form.width * form.sum.itemsize)
    _, corner_of_b, is_prepared, start, stop, inner_rank = f.words(6)
    inner = f.rest_of_frame()
    own = inner - f.frame + 24 * inner_rank
    for task in f.range(f.start, f.stop):
        frame = Variable(f.frame)
        for leave in f.forever():
            f.store(zeros, f.constant(0, form.kind).splat(form.width))  # An epilogue uses the same scratch memory.
            served, shift = Variable(frame.value), Variable(f.constant(0))
            box = _gather(task, frame, own, corner_of_b, block)
            operands = Operands._make([form, box.a_rows, box.rows, *box.columns, inner, inner_rank])
            for first in f.range(start, stop, RUN * form.terms):
                count = (stop - first).min(RUN * form.terms)
                _RunOfTerms(operands, box.out_rows, first, count, first.eq(start), zeros).multiply(
                    is_prepared.ne(0), stop, coding
                )
            for end in f.forever():
                call = _Call.at(served.value + own)
                with f.when(call.epilogue.ne(0)):  # It finds its sums at the start of its scratch memory.
                    f.call_kernel(call.epilogue, call.axes + 48 * call.rank, task, task + 1, f.scratch + shift.value)
                served.value, shift.value = f.load(served.value), shift.value + call.tile_bytes
                end(served.value.eq(frame.value))
            leave(frame.value.eq(0))


class _Call(NamedTuple):
    a: Register
    out: Register
    epilogue: Register
    """Its address, or 0."""
    tile_bytes: Register
    """What the sums of a task take of scratch memory."""
    column_axis: Register
    rank: Register
    axes: Register

    @classmethod
    def at(cls, address: Register) -> "_Call":
        a, out, epilogue, tile_bytes, column_axis, rank = address.f.words_at(address, 6)
        return cls(a, out, epilogue, (tile_bytes + 63) & -64, column_axis, rank, address + 48)


class _Box(NamedTuple):
    a_rows: Register
    out_rows: Register
    """Both are tables of addresses."""
    rows: Register
    columns: Sequence[Register]
    """Where they start in b, how many they are, and the strides of a and of b from one to the next."""


def _gather(task: Register, frame: Variable, own: Register, b: Register, block: Register) -> _Box:
    """The task's rows in as many calls as fit and have the same columns. It moves `frame` past those."""
    f = task.f
    tables = [f.reserve(2 * 8 * MOST_ROWS) for _ in range(2)]  # with room for a call that turns out not to fit
    rows, taken, *columns = (Variable(f.constant(0)) for _ in range(6))
    for leave in f.forever():
        call = _Call.at(frame.value + own)
        box = _locate(task, call, b, block + taken.value, [table + 8 * rows.value for table in tables])
        fits = (rows.value + box.rows <= MOST_ROWS) & (taken.value + call.tile_bytes <= PRODUCT_BYTES)
        for known, found in zip(columns, box.columns, strict=True):
            fits &= known.value.eq(found)
        leave(rows.value.ne(0) & ~fits)
        for known, found in zip(columns, box.columns, strict=True):
            known.value = found
        rows.value, taken.value = rows.value + box.rows, taken.value + call.tile_bytes
        frame.value = f.load(frame.value)
        leave(frame.value.eq(0))
    return _Box(tables[0], tables[1], rows.value, [each.value for each in columns])


def _locate(task: Register, call: _Call, corner_of_b: Register, block: Register, tables: Sequence[Register]) -> _Box:
    f, is_direct = task.f, call.epilogue.eq(0)
    for table, address in zip(tables, (call.a, is_direct.select(call.out, block)), strict=True):
        f.store(table, address)
    rest, b, rows, columns = map(Variable, (task, corner_of_b, f.constant(1), f.constant(1)))
    for axis in f.range(0, call.rank):
        size, tile, count, a_stride, b_stride, out_stride = f.words_at(call.axes + 48 * axis, 6)
        first = rest.value % count * tile
        rest.value //= count
        b.value += first * b_stride
        extent, before = (size - first).min(tile), rows.value
        columns.value = axis.eq(call.column_axis).select(extent, columns.value)
        copies = axis.eq(call.column_axis).select(1, extent)
        for row in f.range(0, before):
            for table, stride, start in zip(
                tables, (a_stride, out_stride), (first, is_direct.select(first, 0)), strict=True
            ):
                corner = f.load(table + 8 * row) + start * stride
                for copy in f.range(0, copies):
                    f.store(table + 8 * (copy * before + row), corner + copy * stride)
        rows.value = before * copies
    strides = f.words_at(call.axes + 48 * call.column_axis + 24, 2)
    return _Box(tables[0], tables[1], rows.value, [b.value, columns.value, *strides])


class _Panel(NamedTuple):
    address: Register
    left: Register
    columns: Register
    following: Register
    """The panel to prefetch."""
    first_totals: Sequence[Register]


_LoadRow: TypeAlias = Callable[[Register, int, Register | None], Register]
"""Gives a row's factor for a step, an offset in columns and a mask."""


class _RunOfTerms:
    """One run of terms, for all of a task."""

    def __init__(
        self,
        operands: Operands,
        out_rows: Register,
        first: Register,
        count: Register,
        is_first: Register,
        zeros: Register,
    ) -> None:
        self.f, self.form, self.operands, self.out_rows = first.f, operands.form, operands, out_rows
        self.first, self.count, self.is_first, self.zeros = first, count, is_first, zeros
        self.steps = (count + self.form.terms - 1) // self.form.terms

    def multiply(self, is_prepared: Register, stop: Register, coding: Coding | None) -> None:
        f, form, operands = self.f, self.form, self.operands
        if form.is_lanewise:
            taps = operands.tap_offsets(self.first, self.count)
            for panel in self._panels(is_prepared, stop):
                self._multiply_lanewise(panel, taps)
            return
        is_in_place = operands.inner_rank.eq(1) & f.load(operands.inner + 8).eq(form.a.itemsize)
        is_in_place &= (operands.columns <= _NARROW * form.width) & (form.a is form.sum)
        packed = f.reserve(MOST_ROWS * form.row_pitch)
        with f.when(~is_in_place):
            operands.pack_a(self.first, self.count, packed)

        def row_at(address: Register) -> _LoadRow:
            return lambda step, offset, mask: form.load_a(address + step * form.a_step_bytes)

        for panel in self._unpacked_panels(coding) if coding else self._panels(is_prepared, stop):
            for in_place in f.either(is_in_place) if form.a is form.sum else [False]:
                for top, height, vectors in self._tiles(panel, _TALLEST_BY_POINTERS if in_place else form.height):
                    if in_place:
                        starts = [
                            each + self.first * form.a.itemsize
                            for each in f.words_at(operands.a_rows + 8 * top, height)
                        ]
                    else:
                        starts = [packed + top * form.row_pitch + row * form.row_pitch for row in range(height)]
                    self._tile(panel, top, [*map(row_at, starts)], vectors)

    def _multiply_lanewise(self, panel: _Panel, taps: Register) -> None:
        f, form, operands, size = self.f, self.form, self.operands, self.form.a.itemsize

        def row_at(place: Callable[[Register], Register]) -> _LoadRow:
            return lambda step, offset, mask: form.load_wide(place(step) + offset * size, form.a, form.lanes, mask)

        def tapped(start: Register) -> _LoadRow:
            return row_at(lambda step: start + f.load(taps + 8 * step))

        for is_in_place in f.either(operands.a_column_stride.eq(size)):
            if is_in_place:
                for top, height, vectors in self._tiles(panel, 6 if form.sum.is_float else 4):
                    starts = f.words_at(operands.a_rows + 8 * top, height)
                    self._tile(panel, top, [tapped(start + panel.left * size) for start in starts], vectors)
                continue
            packed = f.reserve((RUN + SIDE) * form.width * size)
            for top, _, vectors in self._tiles(panel, 1):
                operands.pack_panel(self.first, self.count, panel.left, packed, top)
                self._tile(panel, top, [row_at(lambda step, at=packed: at + step * (form.width * size))], vectors)  # type: ignore[misc]

    def _panels(self, is_prepared: Register, stop: Register) -> Iterator[_Panel]:
        f, form, operands = self.f, self.form, self.operands
        packed, is_by_rows = f.reserve(form.panels_bytes), operands.b_column_stride.eq(form.b.itemsize)
        with f.when(~is_prepared & is_by_rows):
            operands.pack_rows_of_b(self.first, self.count, packed)
        done = self.first * (form.width * form.b.itemsize)
        first = is_prepared.select(operands.b + done, packed)
        pitch = is_prepared.select(operands.b_column_stride * form.width, is_by_rows.select(form.panel_pitch, 0))
        for left in f.range(0, operands.columns, form.width):
            with f.when(~is_prepared & ~is_by_rows):
                operands.pack_panel(self.first, self.count, left, packed)
            panel = first + left // form.width * pitch
            # After the last panel comes the next run's first, or else the next task's.
            wrapped = (self.first + self.count < stop).select(first + form.run_bytes, panel + pitch - done)
            following = ((left + form.width < operands.columns) | ~is_prepared).select(panel + pitch, wrapped)
            columns = (operands.columns - left).min(form.width)
            yield _Panel(panel, left, columns, following, form.first_totals(panel, self.steps))

    def _unpacked_panels(self, coding: Coding) -> Iterator[_Panel]:
        f, form, operands = self.f, self.form, self.operands
        panel, pitch = f.reserve(form.run_bytes), operands.b_column_stride * form.width
        first = operands.b + self.first // coding.size * (coding.nbytes * form.width)
        for left in f.range(0, operands.columns, form.width):
            unpack(form, coding, first + left * operands.b_column_stride, self.count, panel, pitch)
            columns = (operands.columns - left).min(form.width)
            yield _Panel(panel, left, columns, panel, form.first_totals(panel, self.steps))

    def _tiles(self, panel: _Panel, tallest: int) -> Iterator[tuple[Register, int, int]]:
        """Each register tile's first row, its height, and its width in vectors."""
        f, tallest = self.f, min(tallest, self.form.height)
        for is_wide in f.either(panel.columns > self.form.lanes):
            top = Variable(f.constant(0))
            for height in (tallest, *(each for each in (8, 4, 2, 1) if each < tallest)):
                for leave in f.forever():
                    leave(top.value + height > self.operands.rows)
                    yield top.value, height, 1 + is_wide
                    top.value += height

    def _tile(self, panel: _Panel, top: Register, rows: Sequence[_LoadRow], vectors: int) -> None:
        f, form, offsets = self.f, self.form, range(0, vectors * self.form.lanes, self.form.lanes)
        totals = [[*map(Variable, panel.first_totals[:vectors])] for _ in rows]

        def outs() -> list[Register]:
            return [each + panel.left * form.sum.itemsize for each in f.words_at(self.out_rows + 8 * top, len(rows))]

        def masks() -> Iterator[list[Register | None]]:
            for is_whole in f.either(panel.columns.eq(vectors * form.lanes)):
                yield [
                    *[None] * (vectors - 1),
                    None if is_whole else f.first_lanes(panel.columns - offsets[-1], form.lanes),
                ]

        # The tiles share the prefetching of the next panel.
        pace = f.constant(form.step_bytes * len(rows)) // self.operands.rows
        ahead = panel.following + form.step_bytes * top // self.operands.rows * self.steps
        for out, line in product(outs(), range(0, form.width * form.sum.itemsize, 64)) if not form.is_lanewise else ():
            f.prefetch(out + line + 63, level=1)

        def multiply(step: Register, later: int, active: Sequence[Register | None]) -> None:
            columns = panel.address + step * form.step_bytes + later * form.step_bytes
            right = [form.load_b(columns, offset) for offset in offsets]
            for load, row_totals in zip(rows, totals, strict=True):
                for total, vector, offset, mask in zip(row_totals, right, offsets, active, strict=True):
                    total.value = form.multiply_add(load(step + later, offset, mask), vector, total.value)

        # Where multiplying and adding are two instructions, LLVM reorders an unrolled loop until it spills.
        group = _UNROLLED if form.sum.is_float or form.terms == 4 else 1
        unrolled = f.constant(0) if form.is_lanewise else self.steps & -group
        for step in () if form.is_lanewise else f.range(0, unrolled, group):
            for owed in f.range(0, pace * group, 64):
                f.prefetch(ahead + step * pace + owed)
            for later in range(group):
                multiply(step, later, [None] * vectors)
        for active in masks() if form.is_lanewise else [[None] * vectors]:
            for step in f.range(unrolled, self.steps):
                multiply(step, 0, active)
        for active in masks():
            for out, row_totals in zip(outs(), totals, strict=True):
                earlier = self.is_first.select(self.zeros, out)  # So a result is never -0.0.
                for total, offset, mask in zip(row_totals, offsets, active, strict=True):
                    place = offset * form.sum.itemsize
                    f.store(out + place, f.load(earlier + place, form.kind, form.lanes, mask) + total.value, mask)
