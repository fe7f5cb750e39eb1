"""Register-tiled products of matrices, for every dtype.

Each kernel adds into its result, so that a long inner axis can be done a stretch at a time. Its frame holds, in order:

- the addresses of a, b and the result, and then of the table of where b's rows start, if it has one;
- the rows, the columns, and where the stretch starts and stops;
- a task's rows and columns, and how many tasks there are down a matrix and across it;
- the strides of a, of b and of the result, each from row to row and from column to column;
- the number of batch axes, and for each, innermost first, its size and the three strides.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from tensorops.ops.backends.cpu.codegen.blocks import SIDE, Block
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable, bits_of
from tensorops.ops.backends.cpu.codegen.elementwise import from_memory, stored_kind, widened
from tensorops.ops.backends.cpu.target import Target
from tensorops.schemas.dtypes import DType

DEPTH = 256
"""How much of the inner axis is packed at a time."""
WIDEST_BLOCK = 2048
"""The bytes in a packed row of b. `DEPTH` of them stay in the L2 cache."""

_LANES = SIDE
_ROWS_AT_ONCE = 4
_SHALLOW = 32  # rows of b that are read side by side, when it is not packed


def accumulator_bytes(dtype: DType) -> int:
    return max(dtype.itemsize, 4)


def register_tile(dtype: DType, target: Target, *, is_narrow: bool) -> tuple[int, int]:
    """The rows and columns of the result that three quarters of the vector registers hold."""
    for_a_vector = _LANES * accumulator_bytes(dtype) // target.vector_bytes
    vectors = 1 if is_narrow else max(target.vector_registers // 8 // for_a_vector, 1)
    return min(max(target.vector_registers * 3 // 4 // (vectors * for_a_vector), 1), 12), vectors * _LANES


class _Matrix(NamedTuple):
    address: Register
    row_stride: Register
    column_stride: Register
    row_offsets: Register | None = None
    """The address of a table that stands in for the row stride."""

    def at(self, row: Register | int, column: Register | int) -> Register:
        table = self.row_offsets
        down = self.row_stride * row if table is None else table.f.load(table + 8 * row)
        return self.address + down + self.column_stride * column

    def moved(self, row: Register | int, column: Register | int) -> "_Matrix":
        if self.row_offsets is None:
            return self._replace(address=self.at(row, column))
        return self._replace(address=self.address + self.column_stride * column, row_offsets=self.row_offsets + 8 * row)


class _Task(NamedTuple):
    """A block of the result, with the operands' corners moved to suit."""

    a: _Matrix
    b: _Matrix
    out: _Matrix
    rows: Register
    columns: Register
    depth: Register
    is_first: Register
    """Whether the result holds nothing yet."""


class _Arithmetic:
    """Floats are multiplied and added with one rounding. Narrow integers and bools are summed in 32 bits."""

    def __init__(self, f: Function, dtype: DType, result: DType) -> None:
        self.f, self.dtype, self.itemsize = f, dtype, accumulator_bytes(dtype)
        self.kind = ("float" if self.itemsize == 4 else "double") if dtype.is_float else f"i{8 * self.itemsize}"
        self.result_kind = self.kind if dtype.is_float else stored_kind(result)
        self.result_bytes = bits_of(self.result_kind) // 8

    def zeros(self) -> Variable:
        return Variable(self.f.constant(0, self.kind).splat(_LANES))

    def load(self, address: Register, lanes: int = _LANES, active: Register | None = None) -> Register:
        mask = None if active is None else self.f.first_lanes(active, lanes)
        stored = self.f.load(address, stored_kind(self.dtype), lanes, mask)
        return widened(from_memory(stored, self.dtype), self.dtype).resize(self.kind, signed=self.dtype.is_signed)

    def multiply_add(self, total: Variable, a: Register, b: Register) -> None:
        total.value = a.intrinsic("fmuladd", b, total.value) if self.dtype.is_float else total.value + a * b

    def add_into(
        self, places: list[tuple[Register, Register]], is_first: Register, active: Register | None = None
    ) -> None:
        """Each place is an address in the result, with its sums."""
        f, is_bool = self.f, self.dtype is DType.BOOL
        mask = None if active is None else f.first_lanes(active, _LANES)
        for overwrites in f.either(is_first):
            for address, sums in places:
                total = (sums.ne(0) if is_bool else sums).resize(self.result_kind)
                if not overwrites:
                    earlier = f.load(address, self.result_kind, sums.lanes, mask)
                    total = earlier | total if is_bool else earlier + total
                f.store(address, total, mask)


def _tasks(f: Function, *, has_table: bool = False) -> Iterator[_Task]:
    addresses, table = f.words(3), f.words(1)[0] if has_table else None
    rows, columns, start, stop, task_rows, task_columns, down, across = f.words(8)
    strides, (batch_rank,) = [f.words(2) for _ in addresses], f.words(1)
    for task in f.range(f.start, f.stop):
        row, column = task // across % down * task_rows, task % across * task_columns
        rest, corners = Variable(task // across // down), [Variable(address) for address in addresses]
        for axis in f.range(0, batch_rank):
            size, *steps = (f.load(f.rest_of_frame() + 8 * (4 * axis + word)) for word in range(4))
            for corner, step in zip(corners, steps, strict=True):
                corner.value += rest.value % size * step
            rest.value //= size
        a, b, out = (_Matrix(corner.value, *own) for corner, own in zip(corners, strides, strict=True))
        yield _Task(
            a.moved(row, start),
            b._replace(row_offsets=table).moved(start, column),
            out.moved(row, column),
            (rows - row).min(task_rows),
            (columns - column).min(task_columns),
            stop - start,
            start.eq(0),
        )


def blocked(f: Function, dtype: DType, result: DType, is_narrow: bool, has_table: bool) -> None:
    """For a result whose rows are contiguous, and a b that is contiguous one way or the other.

    A block of b is packed into panels as wide as the register tile, and a few rows of a at a time are run across them.
    """
    math, (height, width) = _Arithmetic(f, dtype, result), register_tile(dtype, f.target, is_narrow=is_narrow)
    packed_b = f.reserve((DEPTH + SIDE) * WIDEST_BLOCK)
    for task in _tasks(f, has_table=has_table):
        for start in f.range(0, task.depth, DEPTH):
            depth = (task.depth - start).min(DEPTH)
            _pack_panels(math, task.b.moved(start, 0), depth, task.columns, packed_b, width)
            for top in f.range(0, task.rows, height):
                a, rows = task.a.moved(top, start), (task.rows - top).min(height)
                a_rows = _contiguous_rows(math, a, rows, depth, height)
                for left in f.range(0, task.columns, width):
                    out = task.out.moved(top, left)
                    for row in range(height):  # this tile of the result, and a share of the next rows of a
                        for offset in range(0, width * math.itemsize, 64):
                            f.prefetch(out.at(row, 0) + offset, level=1)
                            f.prefetch(a.at(height + row, left) + offset)
                    panel, columns = packed_b + left * depth * math.itemsize, task.columns - left
                    for first, lanes in _strips(f, columns, width):
                        totals = _tile(math, a_rows, panel + first * math.itemsize, depth, width, lanes)
                        own = (columns - first).min(lanes)
                        _add_tile(math, totals, out.moved(0, first), rows, own, task.is_first & start.eq(0))


def _strips(f: Function, columns: Register, width: int) -> Iterator[tuple[Register | int, int]]:
    """Where each part of a panel starts, and its width. One that is mostly padding is done a vector at a time."""
    for is_whole in f.either(columns > width // 2) if width > _LANES else [True]:
        yield from [(0, width)] if is_whole else ((first, _LANES) for first in f.range(0, columns, _LANES))


def _tile(
    math: _Arithmetic, a_rows: list[Register], panel: Register, depth: Register, width: int, lanes: int
) -> list[list[Register]]:
    f, size, lefts = math.f, math.itemsize, range(0, lanes, _LANES)
    totals = [[math.zeros() for _ in lefts] for _ in a_rows]
    for k in f.range(0, depth):
        vectors = [f.load(panel + k * (width * size) + left * size, math.kind, _LANES) for left in lefts]
        for row, line in zip(a_rows, totals, strict=True):
            factor = f.load(row + k * size, math.kind).splat(_LANES)
            for total, vector in zip(line, vectors, strict=True):
                math.multiply_add(total, factor, vector)
    return [[total.value for total in line] for line in totals]


def _add_tile(
    math: _Arithmetic, totals: list[list[Register]], out: _Matrix, rows: Register, columns: Register, is_first: Register
) -> None:
    """A tile that overhangs the result goes by way of scratch memory."""
    f, height, width = math.f, len(totals), len(totals[0]) * _LANES
    cells = [(row, number * _LANES, total) for row, line in enumerate(totals) for number, total in enumerate(line)]
    for is_whole in f.either(rows.eq(height) & columns.eq(width)):
        if is_whole:
            math.add_into([(out.at(row, 0) + left * math.result_bytes, total) for row, left, total in cells], is_first)
            continue
        spilled = f.reserve(height * width * math.itemsize)
        for row, left, total in cells:
            f.store(spilled + (row * width + left) * math.itemsize, total)
        for number in f.range(0, rows):
            for column, active in f.vectors(0, columns, _LANES):
                sums = f.load(spilled + (number * width + column) * math.itemsize, math.kind, _LANES)
                math.add_into([(out.at(number, column), sums)], is_first, active)


def _contiguous_rows(math: _Arithmetic, a: _Matrix, rows: Register, depth: Register, height: int) -> list[Register]:
    """Where each row is, as a run of the accumulator's dtype. Past the end, the last row is repeated."""
    f, stride = (
        math.f,
        (DEPTH + _LANES) * math.itemsize,
    )  # not a power of two, so that rows fall in different cache sets
    packed = f.reserve(height * stride)
    is_ready = a.column_stride.eq(math.itemsize) & (math.dtype.itemsize == math.itemsize)
    with f.when(~is_ready):
        for row in f.range(0, rows):
            _pack_row(math, a.moved(row, 0), depth, packed + row * stride)
    first, step = is_ready.select(a.address, packed), is_ready.select(a.row_stride, stride)
    return [first + (rows - 1).min(row) * step for row in range(height)]


def _pack_row(math: _Arithmetic, a: _Matrix, depth: Register, target: Register) -> None:
    f, source = math.f, a.address
    in_vectors = a.column_stride.eq(math.dtype.itemsize).select(depth & -_LANES, 0)
    for k in f.range(0, in_vectors, _LANES):
        f.store(target + k * math.itemsize, math.load(source + k * math.dtype.itemsize))
    for k in f.range(in_vectors, depth):
        f.store(target + k * math.itemsize, math.load(source + k * a.column_stride, 1))


def _pack_panels(
    math: _Arithmetic, b: _Matrix, depth: Register, columns: Register, target: Register, width: int
) -> None:
    """Into panels of so many columns, each row after row, with zeros past the last column."""
    f, itemsize = math.f, math.dtype.itemsize
    buffer, padded = f.reserve(SIDE * SIDE * itemsize), (columns + width - 1) // width * width

    def place(k: Register, column: Register) -> Register:
        return target + (column // width * width * depth + k * width + column % width) * math.itemsize

    for column in f.range(columns & -_LANES, padded, _LANES):  # Stale subnormals would be slow to multiply.
        for k in f.range(0, depth):
            f.store(place(k, column), math.zeros().value)
    for is_by_rows in f.either(b.column_stride.eq(itemsize)) if b.row_offsets is None else [True]:
        if is_by_rows:
            for k in f.range(0, depth):
                row = b.at(k, 0)
                for column, active in f.vectors(0, columns, _LANES):
                    f.store(place(k, column), math.load(row + column * itemsize, _LANES, active))
            continue
        for column in f.range(0, columns, SIDE):
            for first in f.range(0, depth, SIDE):
                runs, length = (columns - column).min(SIDE), (depth - first).min(SIDE)
                block = Block(f, stored_kind(math.dtype), buffer, b.at(first, column), b.column_stride, runs, length)
                block.read()
                for k in f.range(0, length):
                    vector = f.first_lanes(runs, SIDE).select(math.load(block.vector_at(k)), 0)
                    f.store(place(first + k, column), vector)


def by_rows(f: Function, dtype: DType, result: DType) -> None:
    """For a few columns: dot products, where a and b are both contiguous along the inner axis."""
    math = _Arithmetic(f, dtype, result)
    for task in _tasks(f):
        for top in f.range(0, task.rows, _ROWS_AT_ONCE):
            rows = [task.a.at((top + row).min(task.rows - 1), 0) for row in range(_ROWS_AT_ONCE)]
            for column in f.range(0, task.columns):
                totals = [math.zeros() for _ in rows]
                for start in f.range(0, task.depth, DEPTH * _LANES):
                    subtotals = [math.zeros() for _ in rows]
                    for k, active in f.vectors(start, task.depth.min(start + DEPTH * _LANES), _LANES):
                        vector = math.load(task.b.at(0, column) + k * dtype.itemsize, _LANES, active)
                        for subtotal, row in zip(subtotals, rows, strict=True):
                            math.multiply_add(subtotal, math.load(row + k * dtype.itemsize, _LANES, active), vector)
                            f.prefetch(row + k * dtype.itemsize + task.a.row_stride * (2 * _ROWS_AT_ONCE))
                    for total, subtotal in zip(totals, subtotals, strict=True):
                        total.value += subtotal.value
                for number, total in enumerate(totals):
                    lanes = total.value
                    while half := lanes.lanes // 2:
                        lanes = lanes.shuffle(range(half)) + lanes.shuffle(range(half, 2 * half))
                    with f.when(top + number < task.rows):
                        math.add_into([(task.out.at(top + number, column), lanes)], task.is_first)


def by_columns(f: Function, dtype: DType, result: DType, has_one_row: bool) -> None:
    """For a few rows, which do not repay packing b. Its rows are read where they are, and must be contiguous."""
    math, (most_rows, widest) = _Arithmetic(f, dtype, result), register_tile(dtype, f.target, is_narrow=False)
    height, width = (1, 4 * _LANES) if has_one_row else (8, 2 * _LANES) if widest == 4 * _LANES else (most_rows, widest)
    for task in _tasks(f):
        whole = task.columns - task.columns % width
        for start in f.range(0, task.depth, _SHALLOW):
            depth, is_first = (task.depth - start).min(_SHALLOW), task.is_first & start.eq(0)
            rest = ((left, _LANES, active) for left, active in f.vectors(whole, task.columns, _LANES))
            for left, lanes, active in chain(((left, width, None) for left in f.range(0, whole, width)), rest):
                for top in f.range(0, task.rows, height):
                    rows, columns = (task.rows - top).min(height), f.constant(lanes) if active is None else active
                    a_rows = [task.a.moved(top + (rows - 1).min(row), start) for row in range(height)]
                    totals = _unpacked_tile(math, a_rows, task.b.moved(start, left), depth, lanes, active)
                    _add_tile(math, totals, task.out.moved(top, left), rows, columns, is_first)


def _unpacked_tile(
    math: _Arithmetic, a_rows: list[_Matrix], b: _Matrix, depth: Register, lanes: int, active: Register | None
) -> list[list[Register]]:
    f, offsets = math.f, [left * math.dtype.itemsize for left in range(0, lanes, _LANES)]
    totals = [[math.zeros() for _ in offsets] for _ in a_rows]
    for k in f.range(0, depth):
        vectors = [math.load(b.at(k, 0) + offset, _LANES, active) for offset in offsets]
        for offset in range(0, lanes * math.dtype.itemsize, 64):
            f.prefetch(b.at(k + _SHALLOW, 0) + offset)
        for row, line in zip(a_rows, totals, strict=True):
            factor = math.load(row.address + k * math.dtype.itemsize, 1).splat(_LANES)
            for total, vector in zip(line, vectors, strict=True):
                math.multiply_add(total, factor, vector)
    return [[total.value for total in line] for line in totals]
