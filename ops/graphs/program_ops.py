"""The op `program.NAME`, and how a request's reader finds the program that it stands for."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeAlias

from tensorops.ops import catalogue
from tensorops.ops.graphs.aliases import Aliases
from tensorops.ops.graphs.graph import Body, Call, Graph, Name
from tensorops.ops.op import Op, Operand
from tensorops.ops.rules import as_given
from tensorops.schemas.errors import InvalidGraph, InvalidRequest, UnknownOp
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import DeclaredInput, ProgramRequest, Quantization
from tensorops.schemas.tensors import Input

PREFIX = "program."
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,160}")
"""A program's, perhaps with a version."""

Reader: TypeAlias = Callable[[Any], Input]
"""Turns whatever stands for a tensor in a request into an input."""


class Callee(Protocol):
    """What a graph needs of a `Program`."""

    graph: Graph
    declared: dict[str, DeclaredInput]
    quantization: dict[str, Quantization]
    own_inputs: dict[Name, Input]
    input_aliases: Aliases
    aliases: Aliases

    def by_name(self, given: Sequence[Any] | dict[str, Any], named: Mapping[str, Any] = ...) -> dict[str, Any]: ...

    def require_inputs(self, names: Collection[str]) -> None: ...

    def call(self, request: ProgramRequest, read: Reader, limits: Limits) -> Call: ...


Finder: TypeAlias = Callable[[str], Callee]


@dataclass(frozen=True, slots=True)
class ProgramReader:
    """A reader that also finds stored programs."""

    read: Reader
    find: Finder

    def __call__(self, document: Any) -> Input:
        return self.read(document)


def finder_of(read: Reader) -> Finder:
    return read.find if isinstance(read, ProgramReader) else nothing_stored


def nothing_stored(name: str) -> NoReturn:
    raise InvalidRequest(f"only a service has stored programs, so {quote(name)} cannot run in process; use a Client")


class ProgramOp(Op):
    """A graph is parsed without its programs, so this takes any operands. Inlining holds them to the program's."""

    @property
    def program(self) -> str:
        return self.name.removeprefix(PREFIX)

    def result_name(self, position: int) -> str:
        return at_position(position)

    def name_operands(self, given: Sequence[Any]) -> dict[str, Any]:
        return {at_position(position): each for position, each in enumerate(given)}

    def bind(self, named: Mapping[str, Any]) -> list[tuple[str, Operand, Any]]:
        return [(name, Operand(name), each) for name, each in named.items()]


def at_position(position: int) -> str:
    """Stands for an operand's or a result's name. `output_1` would not do, since a model's first may be called so."""
    return f"#{position}"


def position_of(name: str) -> int | None:
    return int(name[1:]) if re.fullmatch(r"#[0-9]{1,9}", name) else None


def find_op(name: str) -> Op:
    """One of the catalogue, or a stored program."""
    return program_op(name.removeprefix(PREFIX)) if name.startswith(PREFIX) else catalogue.find(name)


def program_op(name: str) -> ProgramOp:
    if not NAME.fullmatch(name):
        raise UnknownOp(f"{quote(name)} is not a program's name")
    return ProgramOp(PREFIX + name, _not_inlined, "", (), as_given, "", outputs=None)


def _not_inlined() -> NoReturn:
    raise InvalidGraph("a stored program cannot be called here")


def programs_called(op: Op, attrs: Mapping[str, Any], body: Body | None = None) -> tuple[str, ...]:
    """By a node itself, or in its `body`."""
    if isinstance(op, ProgramOp):
        return (op.program,)
    if body:
        return body.graph.programs
    return (program_op(attrs["body"]).program,) if op.name == "numpy.loop" and type(attrs["body"]) is str else ()
