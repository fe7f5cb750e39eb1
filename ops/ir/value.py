"""A tensor that has a dtype and a shape but is not computed yet, and the arithmetic on it."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops.ir.primitives import LEAVES, PREDICATES, Elementwise, Structural
from tensorops.ops.ir.shapes import broadcast_shapes
from tensorops.ops.ir.symbolic import Size, is_symbolic, substituted
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.rounding import round_to
from tensorops.schemas.tensors import Number, Shape

Term: TypeAlias = "Value | Number"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Value:
    """The result of one primitive. `==` is identity; `eq` and `ne` compare elements.

    Operators never promote: both sides have one dtype, which a Python number takes from the other side.
    """

    primitive: Elementwise | Structural
    operands: tuple["Value", ...]
    dtype: DType
    shape: Shape
    params: dict[str, Any] = field(default_factory=dict)
    gpu: str | None = None
    """The GPU that computes it. Without one, the CPU does."""
    node: str | None = None
    """For profiles: the node that it was lowered from."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, with an unknown axis counted as 1."""
        return abs(prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def axes(self) -> tuple[int, ...]:
        """The operand's axes that a reduction, a scan or a sort works along."""
        return (self.params["axis"],) if "axis" in self.params else self.params["axes"]

    @property
    def line_length(self) -> int:
        """How many elements lie along those axes."""
        return prod(self.operands[0].shape[axis] for axis in self.axes)

    @property
    def is_symbolic(self) -> bool:
        """Whether its shape or its params hold a symbolic size."""
        found: list[Size] = []
        substituted(self.params, found.append)
        return bool(found) or self.primitive is Structural.SIZES or is_symbolic(*self.shape)

    def of(self, operands: tuple["Value", ...]) -> "Value":
        """The same primitive on other operands of the same dtypes and shapes."""
        if operands == self.operands:
            return self
        return Value(self.primitive, operands, self.dtype, self.shape, self.params, self.gpu, self.node)

    def to(self, dtype: DType) -> "Value":
        """Cast. A number becomes a true bool when it is not zero."""
        return self if dtype is self.dtype else Value(Elementwise.CAST, (self,), dtype, self.shape)

    def eq(self, other: Term) -> "Value":
        return elementwise(Elementwise.EQUAL, self, other)

    def ne(self, other: Term) -> "Value":
        return elementwise(Elementwise.NOT_EQUAL, self, other)

    def __lt__(self, other: Term) -> "Value":
        return elementwise(Elementwise.LESS, self, other)

    def __le__(self, other: Term) -> "Value":
        return elementwise(Elementwise.LESS_EQUAL, self, other)

    def __gt__(self, other: Term) -> "Value":
        return elementwise(Elementwise.LESS, other, self)

    def __ge__(self, other: Term) -> "Value":
        return elementwise(Elementwise.LESS_EQUAL, other, self)

    def __add__(self, other: Term) -> "Value":
        return elementwise(Elementwise.ADD, self, other)

    def __radd__(self, other: Term) -> "Value":
        return elementwise(Elementwise.ADD, other, self)

    def __sub__(self, other: Term) -> "Value":
        return elementwise(Elementwise.SUBTRACT, self, other)

    def __rsub__(self, other: Term) -> "Value":
        return elementwise(Elementwise.SUBTRACT, other, self)

    def __mul__(self, other: Term) -> "Value":
        return elementwise(Elementwise.MULTIPLY, self, other)

    def __rmul__(self, other: Term) -> "Value":
        return elementwise(Elementwise.MULTIPLY, other, self)

    def __truediv__(self, other: Term) -> "Value":
        return elementwise(Elementwise.DIVIDE, self, other)

    def __rtruediv__(self, other: Term) -> "Value":
        return elementwise(Elementwise.DIVIDE, other, self)

    def __floordiv__(self, other: Term) -> "Value":
        return elementwise(Elementwise.FLOOR_DIVIDE, self, other)

    def __mod__(self, other: Term) -> "Value":
        return elementwise(Elementwise.REMAINDER, self, other)

    def __and__(self, other: Term) -> "Value":
        return elementwise(Elementwise.BITWISE_AND, self, other)

    def __or__(self, other: Term) -> "Value":
        return elementwise(Elementwise.BITWISE_OR, self, other)

    def __xor__(self, other: Term) -> "Value":
        return elementwise(Elementwise.BITWISE_XOR, self, other)

    def __lshift__(self, other: Term) -> "Value":
        return elementwise(Elementwise.LEFT_SHIFT, self, other)

    def __rshift__(self, other: Term) -> "Value":
        return elementwise(Elementwise.RIGHT_SHIFT, self, other)

    def __neg__(self) -> "Value":
        return elementwise(Elementwise.NEGATIVE, self)

    def __abs__(self) -> "Value":
        return elementwise(Elementwise.ABSOLUTE, self)

    def __invert__(self) -> "Value":
        return elementwise(Elementwise.INVERT, self)


def constant(data: Array | Number | list[int], dtype: DType) -> Value:
    if is_symbolic(*data if isinstance(data, list) else [data]):
        return from_sizes(np.array(data, object)).to(dtype)
    array = round_to(np.asarray(data, np.float64), dtype) if dtype.is_float and isinstance(data, int | float) else data
    array = np.asarray(array, dtype.numpy)
    return Value(Structural.CONSTANT, (), dtype, array.shape, {"array": array})


def from_sizes(elements: Array, dtype: DType = DType.INT64) -> Value:
    """From an array of objects, which are ints or symbolic sizes."""
    if is_symbolic(*elements.flat):
        return Value(Structural.SIZES, (), dtype, elements.shape, {"sizes": tuple(elements.flat)})
    return constant(elements, dtype)


def as_sizes(leaf: Value) -> Array:
    """Undoes `from_sizes`."""
    if leaf.primitive is Structural.SIZES:
        return np.array(leaf.params["sizes"], object).reshape(leaf.shape)
    return leaf.params["array"].astype(object)  # type: ignore[no-any-return]


_ON_BOOLS = {
    Elementwise.ADD: Elementwise.BITWISE_OR,
    Elementwise.MAXIMUM: Elementwise.BITWISE_OR,
    Elementwise.MULTIPLY: Elementwise.BITWISE_AND,
    Elementwise.MINIMUM: Elementwise.BITWISE_AND,
    Elementwise.ABSOLUTE: Elementwise.CAST,
}


def elementwise(primitive: Elementwise, *terms: Term) -> Value:
    operands = _of_one_dtype(terms)
    dtype = operands[0].dtype
    if dtype is DType.BOOL:
        primitive = _ON_BOOLS.get(primitive, primitive)
    shape = broadcast_shapes(*[operand.shape for operand in operands])
    return Value(primitive, operands, DType.BOOL if primitive in PREDICATES else dtype, shape)


def select(condition: Value, if_true: Term, if_false: Term) -> Value:
    """Copy the bits of one side or the other. A condition that is not bool is true where it is not zero."""
    operands = (condition.to(DType.BOOL), *_of_one_dtype((if_true, if_false)))
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return Value(Elementwise.SELECT, operands, operands[1].dtype, shape)


def _of_one_dtype(terms: tuple[Term, ...]) -> tuple[Value, ...]:
    (dtype,) = {term.dtype for term in terms if isinstance(term, Value)}
    return tuple([term if isinstance(term, Value) else constant(term, dtype) for term in terms])


def place(results: Iterable[Value], gpu: str | None, given: Container[Value], node: str | None = None) -> None:
    """Mark what has just been built upon the given values."""
    mark(in_dependency_order(results, given) if gpu or node else (), gpu, node)


def mark(values: Iterable[Value], gpu: str | None, node: str | None) -> None:
    """Say which GPU computes them, and for which node."""
    for value in values:
        if value.primitive not in LEAVES:
            object.__setattr__(value, "gpu", gpu or value.gpu)
            object.__setattr__(value, "node", value.node or node)


def instantiate(
    results: Sequence[Value], evaluate: Callable[[Size], int], given: Iterable[Value] = ()
) -> dict[Value, Value]:
    """The counterpart without symbolic sizes of all that the results need. What is given becomes a nameless input."""
    fixed = {each: Value(Structural.INPUT, (), each.dtype, substituted(each.shape, evaluate)) for each in given}
    for value in in_dependency_order(results, fixed):
        operands = tuple([fixed[operand] for operand in value.operands])
        shape, params = substituted((value.shape, value.params), evaluate)
        if value.primitive is Structural.SIZES:
            fixed[value] = constant(np.reshape(params["sizes"], shape), value.dtype)
        elif value.is_symbolic:
            fixed[value] = Value(value.primitive, operands, value.dtype, shape, params, value.gpu, value.node)
        else:
            fixed[value] = value.of(operands)
    return fixed


def in_dependency_order(results: Iterable[Value], given: Container[Value] = ()) -> list[Value]:
    """Everything the results need, operands first, stopping short of what is `given`."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Any, Iterator[Value]]] = [(None, iter(results))]
    while stack:
        for value in stack[-1][1]:
            if value not in seen and value not in given:
                seen.add(value)
                stack.append((value, iter(value.operands)))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]
