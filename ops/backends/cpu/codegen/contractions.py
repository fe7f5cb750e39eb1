"""Register-tiled products of matrices, for every dtype.

Each kernel adds into its result, so that a long inner axis can be done a stretch at a time. Its frame holds, in order:

- the addresses of a, b and the result;
- the rows, the columns, and where the stretch starts and stops;
- a task's rows and columns, and how many tasks there are down a matrix and across it;
- the strides of a, of b and of the result, each from row to row and from column to column;
- the number of batch axes, and for each, innermost first, its size and the three strides.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorops.ops.backends.cpu.codegen.blocks import SIDE, Block
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import from_memory, stored_kind, widened
from tensorops.ops.backends.cpu.target import Target
from tensorops.schemas.dtypes import DType

DEPTH = 256
"""How much of the inner axis is packed at a time."""
WIDEST_BLOCK = 2048
"""The bytes in a packed row of b. `DEPTH` of them stay in the L2 cache."""

_LANES = SIDE
_ROWS_AT_ONCE = 4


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

    def at(self, row: Register | int, column: Register | int) -> Register:
        return self.address + self.row_stride * row + self.column_stride * column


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

    def __init__(self, f: Function, dtype: DType) -> None:
        self.f, self.dtype, self.itemsize = f, dtype, accumulator_bytes(dtype)
        self.kind = ("float" if self.itemsize == 4 else "double") if dtype.is_float else f"i{8 * self.itemsize}"
        self.result_kind = self.kind if dtype.is_float else stored_kind(dtype)

    def zeros(self) -> Variable:
        return Variable(self.f.constant(0, self.kind).splat(_LANES))

    def load(self, address: Register, lanes: int = _LANES, active: Register | None = None) -> Register:
        mask = None if active is None else self.f.first_lanes(active, lanes)
        stored = self.f.load(address, stored_kind(self.dtype), lanes, mask)
        return widened(from_memory(stored, self.dtype), self.dtype).resize(self.kind)

    def multiply_add(self, total: Variable, a: Register, b: Register) -> None:
        total.value = a.intrinsic("fmuladd", b, total.value) if self.dtype.is_float else total.value + a * b

    def add_into(self, address: Register, sums: Register, is_first: Register, active: Register | None = None) -> None:
        f, mask = self.f, None if active is None else self.f.first_lanes(active, sums.lanes)
        total = Variable((sums.ne(0) if self.dtype is DType.BOOL else sums).resize(self.result_kind))
        with f.when(~is_first):
            earlier = f.load(address, self.result_kind, sums.lanes, mask)
            total.value = earlier | total.value if self.dtype is DType.BOOL else earlier + total.value
        f.store(address, total.value, mask)


def _tasks(f: Function) -> Iterator[_Task]:
    addresses, (rows, columns, start, stop, task_rows, task_columns, down, across) = f.words(3), f.words(8)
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
            a._replace(address=a.at(row, start)),
            b._replace(address=b.at(start, column)),
            out._replace(address=out.at(row, column)),
            (rows - row).min(task_rows),
            (columns - column).min(task_columns),
            stop - start,
            start.eq(0),
        )


def blocked(f: Function, dtype: DType, is_narrow: bool) -> None:
    """For a result whose rows are contiguous, and a b that is contiguous one way or the other.

    A block of b is packed into panels as wide as the register tile, and a few rows of a at a time are run across them.
    """
    math, (height, width) = _Arithmetic(f, dtype), register_tile(dtype, f.target, is_narrow=is_narrow)
    size, lefts = math.itemsize, range(0, width, _LANES)
    a_stride = (DEPTH + _LANES) * size  # not a power of two, so that the rows fall in different cache sets
    packed_b, packed_a, sums = (
        f.reserve((DEPTH + SIDE) * WIDEST_BLOCK),
        f.reserve(height * a_stride),
        f.reserve(height * width * size),
    )

    for task in _tasks(f):
        for start in f.range(0, task.depth, DEPTH):
            depth = (task.depth - start).min(DEPTH)
            _pack_panels(math, task.b._replace(address=task.b.at(start, 0)), depth, task.columns, packed_b, width)
            for top in f.range(0, task.rows, height):
                rows = (task.rows - top).min(height)
                for row in f.range(0, height):  # Past the end, the last row is repeated and its sums are dropped.
                    _pack_row(math, task.a, top + row.min(rows - 1), start, depth, packed_a + row * a_stride)
                for left in f.range(0, task.columns, width):
                    totals = [[math.zeros() for _ in lefts] for _ in range(height)]
                    for k in f.range(0, depth):
                        panel_row = packed_b + (left * depth + k * width) * size
                        vectors = [f.load(panel_row + each * size, math.kind, _LANES) for each in lefts]
                        for number, line in enumerate(totals):
                            factor = f.load(packed_a + number * a_stride + k * size, math.kind).splat(_LANES)
                            for total, vector in zip(line, vectors, strict=True):
                                math.multiply_add(total, factor, vector)
                    for number, total in enumerate(total for line in totals for total in line):
                        f.store(sums + number * _LANES * size, total.value)
                    for row in f.range(0, rows):
                        for column, active in f.vectors(0, (task.columns - left).min(width), _LANES):
                            vector = f.load(sums + (row * width + column) * size, math.kind, _LANES)
                            math.add_into(
                                task.out.at(top + row, left + column), vector, task.is_first & start.eq(0), active
                            )


def _pack_row(math: _Arithmetic, a: _Matrix, row: Register, start: Register, depth: Register, target: Register) -> None:
    f, source = math.f, a.at(row, start)
    in_vectors = a.column_stride.eq(math.dtype.itemsize).select(depth & -_LANES, 0)
    for k in f.range(0, in_vectors, _LANES):
        f.store(target + k * math.itemsize, math.load(source + k * math.dtype.itemsize))
    for k in f.range(in_vectors, depth):
        f.store(target + k * math.itemsize, math.load(source + k * a.column_stride, 1))


def _pack_panels(
    math: _Arithmetic, b: _Matrix, depth: Register, columns: Register, target: Register, width: int
) -> None:
    """Lanes past the last column keep whatever is there, as zeros or as b's own values."""
    f, itemsize = math.f, math.dtype.itemsize
    buffer, padded = f.reserve(SIDE * SIDE * itemsize), (columns + width - 1) // width * width

    def place(k: Register, column: Register) -> Register:
        return target + (column // width * width * depth + k * width + column % width) * math.itemsize

    for column in f.range(columns & -_LANES, padded, _LANES):  # Stale subnormals would be slow to multiply.
        for k in f.range(0, depth):
            f.store(place(k, column), math.zeros().value)
    for is_by_rows in f.either(b.column_stride.eq(itemsize)):
        if is_by_rows:
            for k in f.range(0, depth):
                for column, active in f.vectors(0, columns, _LANES):
                    f.store(place(k, column), math.load(b.at(k, 0) + column * itemsize, _LANES, active))
            continue
        for column in f.range(0, columns, SIDE):
            for first in f.range(0, depth, SIDE):
                runs, length = (columns - column).min(SIDE), (depth - first).min(SIDE)
                block = Block(f, stored_kind(math.dtype), buffer, b.at(first, column), b.column_stride, runs, length)
                block.read()
                for k in f.range(0, length):
                    vector = f.first_lanes(runs, SIDE).select(math.load(block.vector_at(k)), 0)
                    f.store(place(first + k, column), vector)


def by_rows(f: Function, dtype: DType) -> None:
    """For a few columns: dot products, where a and b are both contiguous along the inner axis."""
    math = _Arithmetic(f, dtype)
    for task in _tasks(f):
        for top in f.range(0, task.rows, _ROWS_AT_ONCE):
            rows = [task.a.at((top + row).min(task.rows - 1), 0) for row in range(_ROWS_AT_ONCE)]
            for column in f.range(0, task.columns):
                totals = [math.zeros() for _ in rows]
                for k, active in f.vectors(0, task.depth, _LANES):
                    vector = math.load(task.b.at(0, column) + k * dtype.itemsize, _LANES, active)
                    for total, row in zip(totals, rows, strict=True):
                        math.multiply_add(total, math.load(row + k * dtype.itemsize, _LANES, active), vector)
                for number, total in enumerate(totals):
                    lanes = total.value
                    while half := lanes.lanes // 2:
                        lanes = lanes.shuffle(range(half)) + lanes.shuffle(range(half, 2 * half))
                    with f.when(top + number < task.rows):
                        math.add_into(task.out.at(top + number, column), lanes, task.is_first)


def by_columns(f: Function, dtype: DType) -> None:
    """For a few rows: sums of b's rows, where those and the result's are contiguous."""
    math, stretch = _Arithmetic(f, dtype), 4 * _ROWS_AT_ONCE
    for task in _tasks(f):
        for start in f.range(0, task.depth, stretch):
            for row in f.range(0, task.rows):
                for column, active in f.vectors(0, task.columns, _LANES):
                    total = math.zeros()
                    for k in f.range(start, (start + stretch).min(task.depth)):
                        vector = math.load(task.b.at(k, 0) + column * dtype.itemsize, _LANES, active)
                        math.multiply_add(total, math.load(task.a.at(row, k), 1).splat(_LANES), vector)
                    math.add_into(task.out.at(row, column), total.value, task.is_first & start.eq(0), active)
