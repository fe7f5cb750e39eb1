"""Ops that the standard does not have."""

from typing import Any, NamedTuple

from tensorops.array_api import numpy_functions
from tensorops.array_api.array_object import Array, Operand
from tensorops.array_api.graph import apply, apply_for_all
from tensorops.ops import catalogue
from tensorops.schemas.errors import InvalidRequest


class TopK(NamedTuple):
    values: Array
    indices: Array


def call(op: str, /, *inputs: Operand | list[Any] | None, **attrs: Any) -> Array | Any:
    """Any op of the catalogue, in any dialect, on operands given by position. Several results come as a tuple."""
    found = catalogue.find(op)
    if misplaced := [name for name in attrs if found.aliases.get(name, name) in found.by_name]:
        raise InvalidRequest(f"{found.name}: {misplaced[0]} is an operand; give it by position")
    if found.updates:
        raise InvalidRequest(f"{found.name} changes its operand, which a graph never does; use x += y")
    nodes = apply_for_all(op, *inputs, **attrs)
    return Array(nodes[0]) if [node.result for node in nodes] == ["output"] else tuple(map(Array, nodes))


def einsum(subscripts: str, /, *operands: Array) -> Array:
    """Einstein summation."""
    built = numpy_functions.einsum(subscripts, *operands)
    return built if isinstance(built, Array) else Array(built)


def erf(x: Array, /) -> Array:
    """The error function."""
    return Array(apply("erf", x))


def sigmoid(x: Array, /) -> Array:
    """1 / (1 + exp(-x))."""
    return Array(apply("sigmoid", x))


def softmax(x: Array, /, *, axis: int = -1) -> Array:
    """exp(x) over its sum along an axis, without overflow."""
    return Array(apply("softmax", x, axis=axis))


def log_softmax(x: Array, /, *, axis: int = -1) -> Array:
    """The logarithm of softmax, accurate where that underflows."""
    return Array(apply("log_softmax", x, axis=axis))


def top_k(x: Array, k: int, /, *, axis: int = -1) -> TopK:
    """The k largest along an axis, descending, and their positions."""
    return TopK(*map(Array, apply_for_all("top_k", x, k=k, axis=axis)))
