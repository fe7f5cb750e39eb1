"""The running state of a reduction or a scan.

Its lanes either belong to different lines, or lie along one line and are combined at the end.
"""

import operator
from math import nan
from typing import NamedTuple, Protocol

from tensorops.ops.backends.cpu.codegen import ordering
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import from_memory, stored_kind, to_memory
from tensorops.ops.ir.orders import LANES, SUM_BLOCK, in_a_tree
from tensorops.ops.planning.kernel import Reduce, Scan
from tensorops.schemas.dtypes import DType

_LEVELS = 32  # of a tree of blocks, at most


class Lanes(NamedTuple):
    width: int
    are_along_the_line: bool
    may_resume: bool
    """Whether a line can go on after a vector that was not full."""


class Progress(NamedTuple):
    done: Register
    """How many of the line's elements came before these."""
    active: Register | None = None
    """How many lanes along the line hold elements, if not all do."""


class Accumulator(Protocol):
    def add(self, x: Register, progress: Progress) -> None: ...

    def result(self) -> Register: ...


def accumulator(f: Function, instruction: Reduce | Scan, source: DType, lanes: Lanes) -> Accumulator:
    how = instruction.how
    if how in ("argmax", "argmin"):
        return _Position(f, source, lanes, largest=how == "argmax")
    if how in ("maximum", "minimum") and source is not DType.BOOL:
        return _Extreme(f, source, lanes, largest=how == "maximum")
    if isinstance(instruction, Reduce) and instruction.totals > 1:
        return (_SumInPieces if lanes.may_resume else SumAlong)(f) if lanes.are_along_the_line else _SumAcross(f, lanes)
    return _Total(f, instruction, lanes)


def _where_active(x: Register, progress: Progress, otherwise: float) -> Register:
    return x if progress.active is None else x.f.first_lanes(progress.active, x.lanes).select(x, otherwise)


def _with_one_nan(x: Register) -> Register:
    return x.ne(x).select(nan, x) if x.is_float else x


class _Total:
    """A sum or a product that has one running total, or whose order makes no difference."""

    def __init__(self, f: Function, instruction: Reduce | Scan, lanes: Lanes) -> None:
        dtype, grows = instruction.dtype, instruction.how in ("add", "maximum")
        self._lanes, self._kind = lanes, "i1" if dtype is DType.BOOL else stored_kind(dtype)
        self._operation = (
            ("or" if grows else "and") if dtype is DType.BOOL else "f" * dtype.is_float + instruction.how[:3]
        )
        self._identity = (-0.0 if isinstance(instruction, Scan) else 0) if grows else 1  # A scan keeps a first -0.0.
        self._total = Variable(f.constant(self._identity, self._kind).splat(lanes.width))

    def add(self, x: Register, progress: Progress) -> None:
        term = _where_active(x.resize(self._kind), progress, self._identity)
        self._total.value = self._total.value.binary(self._operation, term)

    def result(self) -> Register:
        total = self._total.value
        return total.reduce(self._operation) if self._lanes.are_along_the_line else _with_one_nan(total)


class _Tree:
    """The totals of a sum's finished blocks. Those that wait for a partner are on a stack in scratch memory."""

    def __init__(self, f: Function, width: int) -> None:
        self._f, self._width, self._bottom = f, width, f.reserve(8 * width * _LEVELS)
        self._top, self._count = Variable(self._bottom), Variable(f.constant(0))

    def push(self, block: Register) -> None:
        self._count.value += 1
        node, count = Variable(block), Variable(self._count.value)
        for leave in self._f.forever():
            leave((count.value & 1).ne(0))
            node.value, count.value = self._pop() + node.value, count.value >> 1
        self._f.store(self._top.value, node.value)
        self._top.value += 8 * self._width

    def root(self, last: Register) -> Register:
        node = Variable(last)
        for leave in self._f.forever():
            leave(self._top.value.eq(self._bottom))
            node.value = self._pop() + node.value
        return _with_one_nan(node.value)

    def _pop(self) -> Register:
        self._top.value -= 8 * self._width
        return self._f.load(self._top.value, "double", self._width)


def _folded(lanes: Register) -> Register:
    while lanes.lanes > 1:
        lanes = lanes.shuffle(range(0, lanes.lanes, 2)) + lanes.shuffle(range(1, lanes.lanes, 2))
    return lanes


class SumAlong:
    """A vector holds the lanes of one line. The loop says where blocks end, since a test in it would cost a third."""

    def __init__(self, f: Function) -> None:
        self._tree, self._totals = _Tree(f, 1), Variable(f.constant(0, "double").splat(LANES))

    def add(self, x: Register, progress: Progress) -> None:
        self._totals.value += _where_active(x, progress, 0).resize("double")

    def end_block(self) -> None:
        self._tree.push(_folded(self._totals.value))
        self._totals.value = 0

    def result(self) -> Register:
        return self._tree.root(_folded(self._totals.value))


class _SumInPieces:
    """The same for a line whose vectors need not be full. A block's terms are first laid end to end."""

    def __init__(self, f: Function) -> None:
        self._f, self._tree, self._filled = f, _Tree(f, 1), Variable(f.constant(0))
        self._terms = f.reserve(8 * (SUM_BLOCK + LANES))

    def add(self, x: Register, progress: Progress) -> None:
        f = self._f
        f.store(self._terms + 8 * self._filled.value, x.resize("double"))
        self._filled.value += LANES if progress.active is None else progress.active
        with f.when(self._filled.value >= SUM_BLOCK):
            self._tree.push(self._block(SUM_BLOCK))
            f.store(self._terms, f.load(self._terms + 8 * SUM_BLOCK, "double", LANES))
            self._filled.value -= SUM_BLOCK

    def result(self) -> Register:
        self._f.store(self._terms + 8 * self._filled.value, self._f.constant(0, "double").splat(LANES))
        return self._tree.root(self._block(self._filled.value))

    def _block(self, length: Register | int) -> Register:
        totals = Variable(self._f.constant(0, "double").splat(LANES))
        for position in self._f.range(0, length, LANES):
            totals.value += self._f.load(self._terms + 8 * position, "double", LANES)
        return _folded(totals.value)


class _SumAcross:
    """The same for lines that lie side by side. Their lanes are in scratch memory."""

    def __init__(self, f: Function, lanes: Lanes) -> None:
        self._f, self._width, self._tree = f, lanes.width, _Tree(f, lanes.width)
        self._filled, self._memory = Variable(f.constant(0)), f.reserve(8 * lanes.width * LANES)

    def add(self, x: Register, progress: Progress) -> None:
        f, filled = self._f, self._filled.value
        for is_first in f.either(filled < LANES):
            term = x.resize("double")
            f.store(self._place(filled % LANES), term if is_first else self._lane(filled % LANES) + term)
        self._filled.value = filled + 1
        with f.when(filled.eq(SUM_BLOCK - 1)):
            self._tree.push(self._block())
            self._filled.value = 0

    def result(self) -> Register:
        return self._tree.root(self._block())

    def _block(self) -> Register:
        f, used, step = self._f, self._filled.value.min(LANES), Variable(self._f.constant(1))
        with f.when(used.eq(LANES)):  # In registers, which spares the stores.
            width, step.value = min(self._width, LANES // 2), LANES
            for column in f.range(0, 8 * self._width, 8 * width):
                lanes = (f.load(self._place(lane) + column, "double", width) for lane in range(LANES))
                f.store(self._memory + column, in_a_tree(operator.add, lanes))
        for leave in f.forever():
            leave(step.value >= used)
            for lane in f.range(0, used - step.value, 2 * step.value):
                f.store(self._place(lane), self._lane(lane) + self._lane(lane + step.value))
            step.value *= 2
        return used.eq(0).select(0, self._lane(0) + 0)  # That 0 is the one that each lane starts from.

    def _place(self, lane: Register | int) -> Register:
        return self._memory + lane * (8 * self._width)

    def _lane(self, lane: Register | int) -> Register:
        return self._f.load(self._place(lane), "double", self._width)


class _Extreme:
    def __init__(self, f: Function, dtype: DType, lanes: Lanes, *, largest: bool) -> None:
        self._dtype, self._lanes, self._largest = dtype, lanes, largest
        self._best = Variable(f.constant(ordering.lowest(dtype), f"i{dtype.bits}").splat(lanes.width))

    def add(self, x: Register, progress: Progress) -> None:
        key = ordering.value_key(x, self._dtype, largest=self._largest)
        self._best.value = self._best.value.max(_where_active(key, progress, ordering.lowest(self._dtype)))

    def result(self) -> Register:
        best = self._best.value.reduce("smax") if self._lanes.are_along_the_line else self._best.value
        bits = ordering.from_value_key(best, self._dtype, largest=self._largest)
        return _with_one_nan(from_memory(bits.view(stored_kind(self._dtype)), self._dtype))


class _Position:
    """For lines of fewer than 2^31 elements."""

    def __init__(self, f: Function, dtype: DType, lanes: Lanes, *, largest: bool) -> None:
        self._f, self._dtype, self._lanes, self._largest = f, dtype, lanes, largest
        self._best = Variable(f.constant(ordering.lowest(dtype), f"i{dtype.bits}").splat(lanes.width))
        self._found = Variable(f.constant(0, "i32").splat(lanes.width))

    def add(self, x: Register, progress: Progress) -> None:
        key = ordering.rank_key(to_memory(x, self._dtype), self._dtype, largest=self._largest)
        key, best = _where_active(key, progress, ordering.lowest(self._dtype)), self._best.value
        self._found.value = (key > best).select(progress.done.resize("i32"), self._found.value)
        self._best.value = best.max(key)

    def result(self) -> Register:
        best, found = self._best.value, self._found.value
        if self._lanes.are_along_the_line:
            positions = found + self._f.iota(found.lanes, "i32")
            found = best.eq(best.reduce("smax")).select(positions, -1).reduce("umin")
        return found.resize("i64")
