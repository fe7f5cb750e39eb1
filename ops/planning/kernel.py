"""The kernel: one nest of loops, described in the same way for every back end.

For each position on its kept axes, a kernel goes over its reduced axes as often as its reductions need, and stores its
results. The `Body` holds no size, stride or operand's value, so one compiled kernel serves every shape.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple, TypeAlias

from tensorops.ops.ir.functions import step_count
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.symbolic import hint, same
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType


@dataclass(frozen=True, slots=True)
class Literal:
    dtype: DType
    bits: int
    registers: tuple[()] = ()

    @classmethod
    def of(cls, scalar: Value) -> "Literal":
        return cls(scalar.dtype, int(scalar.params["array"].view(f"u{scalar.dtype.itemsize}")))


@dataclass(frozen=True, slots=True)
class Position:
    """An address as a number. It says where the loops stand."""

    address: int
    dtype: DType = DType.INT64
    registers: tuple[()] = ()


@dataclass(frozen=True, slots=True)
class Load:
    """Each of the `indices` moves the address by a stride of its own. Where the `mask` is false, nothing is read."""

    dtype: DType
    address: int
    indices: tuple[int, ...] = ()
    mask: int | None = None

    @property
    def registers(self) -> tuple[int, ...]:
        return self.indices if self.mask is None else (*self.indices, self.mask)


@dataclass(frozen=True, slots=True)
class Apply:
    primitive: Elementwise
    dtype: DType
    registers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reduce:
    """Over all the reduced axes. `how` is that of a reduction or of an arg-reduction."""

    how: str
    dtype: DType
    registers: tuple[int]
    totals: int = 1
    """A float sum has `LANES` of them, unless it is to add its terms in turn."""


@dataclass(frozen=True, slots=True)
class Scan:
    how: str
    dtype: DType
    registers: tuple[int]


Instruction: TypeAlias = Literal | Position | Load | Apply | Reduce | Scan


class Store(NamedTuple):
    address: int
    register: int
    is_inner: bool
    """Whether it stores at each position on the reduced axes, or only once after them."""


class Pass(NamedTuple):
    """One time over the reduced axes."""

    reductions: list[int]
    stores: list[Store]


class Body(NamedTuple):
    instructions: tuple[Instruction, ...]
    """Each fills the register of its own number."""
    stores: tuple[Store, ...]

    def passes(self) -> list[Pass]:
        """As few as there can be: a reduction or a store waits only for the reductions that it uses."""
        ready: list[int] = []
        for instruction in self.instructions:
            waits = max((ready[register] for register in instruction.registers), default=0)
            ready.append(waits + isinstance(instruction, Reduce))
        reductions = [number for number, each in enumerate(self.instructions) if isinstance(each, Reduce)]
        passes = [
            Pass(
                [register for register in reductions if ready[register] == turn + 1],
                [store for store in self.stores if store.is_inner and ready[store.register] == turn],
            )
            for turn in range(max(ready) + 1)
        ]
        return [each for each in passes if any(each)]

    def length(self, registers: Iterable[int] | None = None) -> int:
        """How many instructions it takes to fill some registers, or all, with each function expanded."""
        chosen = self.instructions if registers is None else map(self.instructions.__getitem__, registers)
        return sum(step_count(each.primitive, each.dtype) if isinstance(each, Apply) else 1 for each in chosen)

    def needed_for(self, registers: Iterable[int], given: Container[int]) -> list[int]:
        """The registers that have to be filled for these, in order, stopping short of what is given."""
        needed, waiting = set(), list(registers)
        while waiting:
            if (register := waiting.pop()) not in needed and register not in given:
                needed.add(register)
                waiting += self.instructions[register].registers
        return sorted(needed)


Vector: TypeAlias = tuple[int, ...]
"""A number for each axis of an array."""


class Address(NamedTuple):
    """Which element of an array is meant: `start`, plus a step for each turn of a loop and each unit of an index."""

    array: int | None
    """Counted through the step's operands, its results and its product. A position has none, and one axis."""
    start: Vector
    steps: tuple[Vector, ...]
    index_steps: tuple[Vector, ...] = ()


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each address."""


class Layout(NamedTuple):
    """A kernel's addresses in bytes, over the fewest axes that meet the same elements in the same order."""

    kept: list[Axis]
    reduced: list[Axis]
    offsets: list[int]
    index_strides: list[int]
    """For every index of every address in turn."""


class Kernel(NamedTuple):
    body: Body
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    """The sizes of the axes, outermost first."""
    addresses: tuple[Address, ...]
    has_product: bool = False
    """If so, the first address is a matrix product's, which the body loads. The last two are its factors', and the
    reduced axes are those that it sums over."""

    def layout(self, strides: Sequence[Sequence[int]]) -> Layout:
        """For operands and results with these strides, and then for the product."""
        pairs = [(address, (1,) if address.array is None else strides[address.array]) for address in self.addresses]
        axes = [
            Axis(size, tuple(_dot(address.steps[axis], own) for address, own in pairs))
            for axis, size in enumerate((*self.kept, *self.reduced))
        ]
        leading = 0 if self.has_product else self.body.stores[0].address
        return Layout(
            merged(sorted(axes[: len(self.kept)], key=lambda axis: -abs(hint(axis.strides[leading])))),
            merged(axes[len(self.kept) :]),
            [_dot(address.start, own) for address, own in pairs],
            [_dot(step, own) for address, own in pairs for step in address.index_steps],
        )


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Without size-1 axes, and with neighbours joined where every address steps through them evenly."""
    result: list[Axis] = []
    for size, strides in axes:
        if result and same(result[-1].strides, tuple(size * stride for stride in strides)):
            result[-1] = Axis(result[-1].size * size, strides)
        elif size != 1:
            result.append(Axis(size, strides))
    return result


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(map(mul, first, second))
