"""A function's IR, written with Python's operators and loops. It goes straight to text: `llvmlite.ir` would take longer
to build a kernel than LLVM takes to compile it."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeAlias

from tensorops.ops.backends.cpu.frames import SCRATCH_BYTES
from tensorops.ops.backends.cpu.target import Target

Term: TypeAlias = "Register | float"

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


def bits_of(kind: str) -> int:
    return _FLOAT_BITS.get(kind) or int(kind[1:])


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Register", Term], "Register"]:
    return lambda a, b: a.binary(on_floats if a.is_float else on_integers, b)


def _comparison(on_integers: str, on_floats: str) -> Callable[["Register", Term], "Register"]:
    return lambda a, b: a.compare(on_floats if a.is_float else on_integers, b)


class Register:
    """A scalar or a vector of one kind, such as `i32` or `float`. Operators take integers as signed, and stretch a
    scalar to meet a vector. An address is an `i64`."""

    __slots__ = ("f", "kind", "lanes", "text")

    def __init__(self, f: "Function", text: str, kind: str, lanes: int = 1) -> None:
        self.f, self.text, self.kind, self.lanes = f, text, kind, lanes

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs")

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics have it."""
        return f"v{self.lanes}" * (self.lanes > 1) + (f"f{self.bits}" if self.is_float else self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return bits_of(self.kind)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of counts, which are never negative
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    eq, ne = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __invert__(self) -> "Register":
        return self ^ -1

    def like(self, term: Term) -> "Register":
        return term if isinstance(term, Register) else self.f.constant(term, self.kind)

    def binary(self, operation: str, other: Term) -> "Register":
        a, b = alike(self, self.like(other))
        return self.f.emit(f"{operation} {a}, {b.text}", a.kind, a.lanes)

    def compare(self, relation: str, other: Term) -> "Register":
        a, b = alike(self, self.like(other))
        return self.f.emit(f"{'f' if a.is_float else 'i'}cmp {relation} {a}, {b.text}", "i1", a.lanes)

    def select(self, if_true: Term, if_false: Term) -> "Register":
        model = next((each for each in (if_true, if_false) if isinstance(each, Register)), self.f.constant(0))
        condition, a, b = alike(self, model.like(if_true), model.like(if_false))
        return self.f.emit(f"select {condition}, {a}, {b}", a.kind, a.lanes)

    def intrinsic(self, name: str, *others: Term) -> "Register":
        operands = alike(self, *map(self.like, others))
        return self.f.call(f"llvm.{name}.{operands[0].suffix}", operands, self.kind, operands[0].lanes)

    def min(self, other: Term) -> "Register":
        return self.intrinsic("smin", other)

    def max(self, other: Term) -> "Register":
        return self.intrinsic("smax", other)

    def convert(self, operation: str, kind: str) -> "Register":
        return self.f.emit(f"{operation} {self} to {type_of(kind, self.lanes)}", kind, self.lanes)

    def resize(self, kind: str, *, signed: bool = False) -> "Register":
        """An integer or a float at another width."""
        if kind == self.kind:
            return self
        grows = bits_of(kind) > self.bits
        if self.is_float:
            return self.convert("fpext" if grows else "fptrunc", kind)
        return self.convert(("sext" if signed else "zext") if grows else "trunc", kind)

    def view(self, kind: str) -> "Register":
        """The same bits, in as many lanes as they fill."""
        lanes = self.lanes * self.bits // bits_of(kind)
        return self if kind == self.kind else self.f.emit(f"bitcast {self} to {type_of(kind, lanes)}", kind, lanes)

    def splat(self, lanes: int) -> "Register":
        if self.lanes == lanes:
            return self
        if not self.text.startswith("%"):
            return Register(self.f, f"splat ({self})", self.kind, lanes)
        vector = type_of(self.kind, lanes)
        first = self.f.emit(f"insertelement {vector} poison, {self}, i32 0", self.kind, lanes)
        return self.f.emit(f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", self.kind, lanes)

    def lane(self, number: "Register | int") -> "Register":
        return (
            self if self.lanes == 1 else self.f.emit(f"extractelement {self}, {self.f.frame.like(number)}", self.kind)
        )

    def shuffle(self, picks: Sequence[int], other: "Register | None" = None) -> "Register":
        """Picks count through this vector and then the other."""
        if len(picks) == 1:
            return self.lane(picks[0])
        second = f"{self.type} poison" if other is None else other
        return self.f.emit(f"shufflevector {self}, {second}, {self.f.vector(picks, 'i32')}", self.kind, len(picks))

    def reduce(self, operation: str) -> "Register":
        """Combine the lanes of an integer vector."""
        return (
            self if self.lanes == 1 else self.f.call(f"llvm.vector.reduce.{operation}.{self.suffix}", [self], self.kind)
        )


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def alike(*registers: Register) -> list[Register]:
    lanes = max(register.lanes for register in registers)
    return [register.splat(lanes) for register in registers]


class Variable:
    """A register that can be assigned to."""

    def __init__(self, initial: Register) -> None:
        self._model, self._slot = initial, initial.f.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Register:
        model = self._model
        return model.f.emit(f"load {model.type}, ptr {self._slot}", model.kind, model.lanes)

    @value.setter
    def value(self, new: Term) -> None:
        self._model.f.line(f"store {self._model.like(new).splat(self._model.lanes)}, ptr {self._slot}")


class Function:
    """One kernel. A Python block over its `range`, `forever` or `when` runs once, and writes the control flow."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.frame, self.start, self.stop, self.scratch = (
            Register(self, f"%{name}", "i64") for name in ("frame", "start", "stop", "scratch")
        )
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._names = count()
        self._words_read = self._scratch_taken = 0

    def module(self) -> str:
        bits = 8 * self.target.vector_bytes  # Without these, LLVM avoids 512-bit vectors on some processors.
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        head = f"define void @kernel({self.frame}, {self.start}, {self.stop}, {self.scratch}) {attributes} {{"
        return "\n".join(
            [head, *self._slots, *self._lines, "ret void\n}", *self._declarations.values(), "!0 = !{i32 1}"]
        )

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, kind: str, lanes: int = 1) -> Register:
        name = f"%r{next(self._names)}"
        self._lines.append(f"{name} = {text}")
        return Register(self, name, kind, lanes)

    def allocate(self, type_: str) -> str:
        name = f"%v{next(self._names)}"
        self._slots.append(f"{name} = alloca {type_}")
        return name

    def call(self, name: str, arguments: Sequence[Register], kind: str = "void", lanes: int = 1) -> Register:
        result = type_of(kind, lanes)
        self._declarations[name] = f"declare {result} @{name}({', '.join(each.type for each in arguments)})"
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(text, kind, lanes)
        self.line(text)
        return Register(self, "", kind)

    def call_kernel(self, kernel: Register, *arguments: Register) -> None:
        self.line(f"call void {self.pointer(kernel).text}({', '.join(map(str, arguments))})")

    def constant(self, number: float, kind: str = "i64") -> Register:
        if kind in _FLOAT_BITS:
            return Register(self, f"0x{struct.pack('>d', number).hex()}", kind)
        half = 2 ** (bits_of(kind) - 1)
        return Register(self, str((int(number) + half) % (2 * half) - half), kind)

    def vector(self, numbers: Sequence[int], kind: str) -> Register:
        return Register(self, f"<{', '.join(f'{kind} {number}' for number in numbers)}>", kind, len(numbers))

    def iota(self, lanes: int, kind: str = "i64") -> Register:
        return self.vector(range(lanes), kind) if lanes > 1 else self.constant(0, kind)

    def first_lanes(self, active: Register, lanes: int) -> Register:
        """A mask."""
        return self.iota(lanes, "i32") < active.min(lanes).resize("i32")

    def words(self, number: int) -> list[Register]:
        """The frame's next arguments."""
        self._words_read += number
        return self.words_at(self.frame + 8 * (self._words_read - number), number)

    def words_at(self, address: Register, number: int) -> list[Register]:
        return [self.load(address + 8 * word) for word in range(number)]

    def rest_of_frame(self) -> Register:
        return self.frame + 8 * self._words_read

    def reserve(self, nbytes: int) -> Register:
        """The address of some scratch memory, at the start of a cache line."""
        start, self._scratch_taken = self._scratch_taken, self._scratch_taken + -(-nbytes // 64) * 64
        if self._scratch_taken > SCRATCH_BYTES:
            raise MemoryError("the kernel needs more scratch memory than a thread has")
        return self.scratch + start

    def pointer(self, address: Register) -> Register:
        return address.convert("inttoptr", "ptr")

    def load(self, address: Register, kind: str = "i64", lanes: int = 1, mask: Register | None = None) -> Register:
        """From consecutive addresses, or from a vector of them. Lanes that are masked off are not read, and give 0."""
        if mask is None and address.lanes == 1:
            return self.emit(f"load {type_of(kind, lanes)}, {self.pointer(address)}, align 1", kind, lanes)
        if mask is None:
            return self._from_lanes([self.load(address.lane(lane), kind) for lane in range(lanes)])
        zeros = self.constant(0, kind).splat(lanes)
        name = f"load.{zeros.suffix}.p0" if address.lanes == 1 else f"gather.{zeros.suffix}.v{lanes}p0"
        arguments = [self.pointer(address), self.constant(1, "i32"), mask.splat(lanes), zeros]
        return self.call(f"llvm.masked.{name}", arguments, kind, lanes)

    def load_strided(self, address: Register, stride: Register, kind: str, lanes: int) -> Register:
        """One lane at a time, which is quicker than most processors' gather."""
        return self._from_lanes([self.load(address + stride * lane, kind) for lane in range(lanes)])

    def _from_lanes(self, scalars: Sequence[Register]) -> Register:
        vector = Register(self, "poison", scalars[0].kind, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self.emit(f"insertelement {vector}, {scalar}, i32 {lane}", vector.kind, vector.lanes)
        return vector

    def store(self, address: Register, value: Register, mask: Register | None = None) -> None:
        if mask is None:
            self.line(f"store {value}, {self.pointer(address)}, align 1")
            return
        name = f"store.{value.suffix}.p0" if address.lanes == 1 else f"scatter.{value.suffix}.v{value.lanes}p0"
        self.call(f"llvm.masked.{name}", [value, self.pointer(address), self.constant(1, "i32"), mask])

    def store_non_temporal(self, address: Register, value: Register, alignment: int) -> None:
        """Write past the caches. An ordinary store first reads the line that it is about to overwrite."""
        self.line(f"store {value}, {self.pointer(address)}, align {alignment}, !nontemporal !0")

    def prefetch(self, address: Register, *, level: int = 2) -> None:
        """It is only a hint, so the address may be anything. Far more can be under way to level 2 than to level 1."""
        hints = [self.constant(number, "i32") for number in (0, 4 - level, 1)]
        self.call("llvm.prefetch.p0", [self.pointer(address), *hints])

    def label(self) -> str:
        return f"b{next(self._names)}"

    def range(self, start: Register | int, stop: Register | int, step: Register | int = 1) -> Iterator[Register]:
        counter, top, end = Variable(first := self.frame.like(start)), self.label(), self.label()
        self.line(f"br {first < stop}, label %{top}, label %{end}\n{top}:")
        yield (position := counter.value)
        counter.value = following = position + step
        self.line(f"br {following < stop}, label %{top}, label %{end}\n{end}:")

    def forever(self) -> Iterator[Callable[[Register], None]]:
        """Gives a function that leaves the loop if a condition holds."""
        top, end = self.label(), self.label()

        def leave(condition: Register) -> None:
            on = self.label()
            self.line(f"br {condition}, label %{end}, label %{on}\n{on}:")

        self.line(f"br label %{top}\n{top}:")
        yield leave
        self.line(f"br label %{top}\n{end}:")

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        for holds in self.either(condition):
            if holds:
                yield

    def either(self, condition: Register) -> Iterator[bool]:
        """Both sides of a branch, the true one first."""
        yes, no, end = self.label(), self.label(), self.label()
        self.line(f"br {condition}, label %{yes}, label %{no}\n{yes}:")
        yield True
        self.line(f"br label %{end}\n{no}:")
        yield False
        self.line(f"br label %{end}\n{end}:")

    def cases(self, chosen: Register, numbers: Sequence[int]) -> Iterator[int]:
        """A branch for each number. The last is taken if no other is `chosen`."""
        for is_first in self.either(chosen.eq(numbers[0])) if numbers[1:] else [True]:
            yield from numbers[:1] if is_first else self.cases(chosen, numbers[1:])

    def vectors(
        self, start: Register | int, stop: Register, lanes: int, loop: Callable[..., Iterator[Register]] | None = None
    ) -> Iterator[tuple[Register, Register | None]]:
        """A loop over whole vectors, and then what is left. For that it also gives how many lanes are active."""
        rest = (stop - start) % lanes
        for position in (loop or self.range)(start, stop - rest, lanes):
            yield position, None
        with self.when(rest > 0):
            yield stop - rest, rest
