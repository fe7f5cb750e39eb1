"""The running state of a reduction or a scan.

Its lanes either belong to different lines, or lie along one line and are combined at the end.
"""

from math import nan
from typing import NamedTuple, Protocol

from tensorops.ops.backends.cpu.codegen import ordering
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import from_memory, stored_kind, to_memory
from tensorops.ops.planning.kernel import Reduce, Scan
from tensorops.schemas.dtypes import DType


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
        return _SumAlong(f, lanes) if lanes.are_along_the_line else _SumAcross(f, lanes, instruction.totals)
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


class _SumAlong:
    """Each lane is one of the line's interleaved totals."""

    def __init__(self, f: Function, lanes: Lanes) -> None:
        self._f, self._lanes = f, lanes
        self._totals = Variable(f.constant(0, "double").splat(lanes.width))

    def add(self, x: Register, progress: Progress) -> None:
        f, totals = self._f, self._totals.value + _where_active(x, progress, 0).resize("double")
        if progress.active is not None and self._lanes.may_resume:
            # The next element's total is rotated to the first lane. That changes no pair that `result` adds.
            ring = f.reserve(16 * x.lanes)
            f.store(ring, totals)
            f.store(ring + 8 * x.lanes, totals)
            totals = f.load(ring + 8 * progress.active, "double", x.lanes)
        self._totals.value = totals

    def result(self) -> Register:
        totals = self._totals.value
        while half := totals.lanes // 2:
            totals = totals.shuffle(range(half)) + totals.shuffle(range(half, 2 * half))
        return _with_one_nan(totals)


class _SumAcross:
    """The same order, for lines that lie side by side. Their totals are in scratch memory."""

    def __init__(self, f: Function, lanes: Lanes, totals: int) -> None:
        self._f, self._lanes, self._count = f, lanes.width, totals
        self._memory = f.reserve(8 * lanes.width * totals)
        for number in f.range(0, totals):
            f.store(self._place(number), f.constant(0, "double").splat(lanes.width))

    def add(self, x: Register, progress: Progress) -> None:
        place = self._place(progress.done % self._count)
        self._f.store(place, self._f.load(place, "double", self._lanes) + x.resize("double"))

    def result(self) -> Register:
        totals = [self._f.load(self._place(number), "double", self._lanes) for number in range(self._count)]
        while half := len(totals) // 2:
            totals = [low + high for low, high in zip(totals[:half], totals[half:], strict=True)]
        return _with_one_nan(totals[0])

    def _place(self, number: Register | int) -> Register:
        return self._memory + number * (8 * self._lanes)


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
