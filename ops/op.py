"""How an op is declared. Its checks, errors, catalogue entry and reference page all derive from the declaration."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from pydantic import BaseModel, create_model

from tensorops.ops.ir.draws import Draw
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import ANY, BOOL, INTEGERS, Array, DType, DTypes
from tensorops.schemas.errors import ArityMismatch, OutputMismatch
from tensorops.schemas.inputs import Model, is_list_of_tensors
from tensorops.schemas.messages import listing, quote, suggestion
from tensorops.schemas.tensors import Number, Placement, Shape

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class Role(Enum):
    VALUE = auto()
    """Subject to the op's dtype rule, and cast as it says."""
    CONTROL = auto()
    """Keeps its own dtype, like a condition or an index."""
    CONSTANT = auto()
    """Decides the result's shape, so it is read while checking. The lowering gets an array."""


class Operand(NamedTuple):
    name: str
    dtypes: DTypes = ANY
    role: Role = Role.VALUE
    optional: bool = False
    variadic: bool = False
    takes_symbolic_sizes: bool = False
    """If so, its lowering may get an array of objects, which are ints or symbolic sizes, in place of integers."""


def condition(name: str, dtypes: DTypes = BOOL) -> Operand:
    return Operand(name, dtypes, Role.CONTROL)


def indices(name: str, dtypes: DTypes = INTEGERS, *, optional: bool = False) -> Operand:
    return Operand(name, dtypes, Role.CONTROL, optional)


def known(name: str, dtypes: DTypes = INTEGERS, *, optional: bool = False) -> Operand:
    return Operand(name, dtypes, Role.CONSTANT, optional)


def sizes(name: str, dtypes: DTypes = INTEGERS, *, optional: bool = False) -> Operand:
    """A known operand that models compute from their inputs' shapes."""
    return Operand(name, dtypes, Role.CONSTANT, optional, takes_symbolic_sizes=True)


class Argument(NamedTuple):
    """An operand as the rules see it: a description, without data."""

    name: str
    operand: Operand
    dtype: DType
    shape: Shape
    placement: Placement
    scalar: Number | None = None
    """A bare scalar's value. Its `dtype` is then only the default for its kind."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_bare(self) -> bool:
        return self.scalar is not None


# A rule raises when it is broken. Its docstring is what the catalogue says.
DTypeRule: TypeAlias = Callable[[Sequence[Argument]], Sequence[DType]]
"""From the value operands, the dtype that each is cast to."""
ShapeRule: TypeAlias = Callable[[Sequence[Argument]], None]


class LoopSpec(NamedTuple):
    """The attrs of `loop`."""

    body: Mapping[str, Any] | str
    carry: Mapping[str, str]
    scan: Sequence[str]
    stack: Sequence[str]
    condition: str | None


class Checker(Protocol):
    """What a lowering may ask of the checker."""

    def values_of(self, value: Value) -> Array:
        """The contents of a value that decides a shape."""

    def loop(self, spec: LoopSpec, count: Value | None, inputs: Sequence[Value]) -> Sequence[Value]:
        """The results of a loop whose body is a graph."""

    def draw(self) -> Draw:
        """The node's random bits, for an op that `draws`."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    lower: Callable[..., Any]
    """Takes the operands, checked and cast, then the attrs by keyword. Gives one `Value` or a sequence of them."""
    summary: str
    operands: Sequence[Operand]
    dtype: DTypeRule
    evidence: str
    shape: Sequence[ShapeRule] = ()
    outputs: Sequence[str] | None = ("output",)
    """`None` where the number of results varies; they are then `output_0` and so on."""
    optional_outputs: Sequence[str] = ()
    """Further results, which are given only when they are asked for."""
    takes_checker: bool = False
    """Whether the lowering takes a `Checker` before the operands."""
    draws: bool | str = False
    """Whether it draws random numbers, or else the operand without which it does not."""
    all_or_none: bool = False
    """Whether the optional operands come only together."""
    place: Callable[..., Placement] | None = None
    """For an op that moves a tensor: from its placement and the attrs, the result's."""
    updates: bool = False
    """Whether the result replaces the first operand, when that is a resident tensor."""
    bools_are_numbers: bool = False
    """Whether a bare true or false may stand for 1 or 0."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names under which an operand or attr may be given."""
    notes: Sequence[str] = ()
    example: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dialect(self) -> str:
        return self.name.partition(".")[0]

    @cached_property
    def unversioned_name(self) -> str:
        return self.name.partition("@")[0]

    @cached_property
    def results(self) -> list[str] | None:
        """The names of all its results, the optional ones too."""
        return None if self.outputs is None else [*self.outputs, *self.optional_outputs]

    def result_name(self, position: int) -> str:
        if self.results is not None and position >= len(self.results):
            raise OutputMismatch(f"gives only {listing(self.results)}, but more results are named", ("outputs",))
        return self.results[position] if self.results else f"output_{position}"

    @cached_property
    def attrs(self) -> type[BaseModel]:
        """The model of the attrs, which are the lowering's keyword-only parameters."""
        fields: dict[str, Any] = {
            name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in inspect.signature(self.lower).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        return create_model("Attrs", __base__=Model, **fields)

    @cached_property
    def attr_names(self) -> list[str]:
        return list(self.attrs.model_fields)

    @cached_property
    def by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    def name_operands(self, given: Sequence[Any]) -> dict[str, Any]:
        """Operands given by position, as if given by name."""
        if self.operands and self.operands[-1].variadic:
            fixed = len(self.operands) - 1
            parts = list(given[fixed:])
            if len(parts) == 1 and is_list_of_tensors(parts[0]):
                parts = parts[0]
            return dict(zip(self.by_name, [*given[:fixed], parts], strict=False))
        if len(given) > len(self.operands):
            raise ArityMismatch(f"takes {self._arity()}, got {len(given)}")
        return dict(zip(self.by_name, given, strict=False))

    def bind(self, named: Mapping[str, Any]) -> list[tuple[str, Operand, Any]]:
        """Each argument's name, operand and value, in the operands' order. An optional operand may be `None`."""
        for name in named:
            if name not in self.by_name:
                raise ArityMismatch(
                    f"has no operand {quote(name)}; it takes {self._arity()}{suggestion(name, self.by_name)}"
                )
        bound: list[tuple[str, Operand, Any]] = []
        missing = []
        for operand in self.operands:
            value = named.get(operand.name)
            if operand.variadic and value is not None:
                parts = value if type(value) is list else [value]
                bound += [(f"{operand.name}[{index}]", operand, part) for index, part in enumerate(parts)]
                missing += [] if parts else [operand]
            elif value is not None or (operand.name in named and not operand.optional):
                bound.append((operand.name, operand, value))
            else:
                missing.append(operand)
        if missing and (
            not all(operand.optional for operand in missing)
            or (self.all_or_none and any(operand.optional for _, operand, _ in bound))
        ):
            needed = [operand.name for operand in missing if self.all_or_none or not operand.optional]
            raise ArityMismatch(f"takes {self._arity()}, got {len(bound)}; add {listing(needed)}")
        return bound

    def _arity(self) -> str:
        most = len(self.operands)
        least = sum(not operand.optional for operand in self.operands)
        if most and self.operands[-1].variadic:
            count = f"{least} or more"
        else:
            count = str(most) if least == most else f"{least} {'or' if self.all_or_none else 'to'} {most}"
        return f"{count} operand{'s' * (count != '1')}" + (f" ({', '.join(self.by_name)})" if most else "")


class Dialect:
    """One system's ops. `defaults` are the fields of `Op` that hold where a declaration does not state its own."""

    def __init__(self, name: str, **defaults: Any) -> None:
        self.name = name
        self.defaults = defaults
        self.ops: list[Op] = []

    def with_defaults(self, **defaults: Any) -> "Dialect":
        """Another way to declare this dialect's ops, for those that share other defaults."""
        twin = Dialect(self.name, **{**self.defaults, **defaults})
        twin.ops = self.ops
        return twin

    def op(self, name: str, operands: Sequence[Operand], **declaration: Any) -> Callable[[Lowering], Lowering]:
        """Declare an op whose lowering, and whose summary as its docstring, is the decorated function."""

        def declare(lower: Lowering) -> Lowering:
            self.add(name, operands, lower, inspect.getdoc(lower) or "", **declaration)
            return lower

        return declare

    def add(
        self, name: str, operands: Sequence[Operand], lower: Callable[..., Any], summary: str, **declaration: Any
    ) -> None:
        """Declare an op whose lowering already exists."""
        self.ops.append(Op(f"{self.name}.{name}", lower, summary, operands, **{**self.defaults, **declaration}))
