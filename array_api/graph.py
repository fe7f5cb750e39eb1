"""The graph behind the arrays. Its nodes are checked as they are made, and what they compute never changes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorops.array_api.inference import infer
from tensorops.array_api.refusals import UNKNOWN_SIZE, catchable
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, PlacementMismatch, TensorOpsError
from tensorops.schemas.python import as_attrs, as_operand
from tensorops.schemas.tensors import Number, Tensor

_BARE = (bool, int, float)
_PLAIN = (*_BARE, str, type(None))
_SIZES = {"shape", "start", "num", "n_rows", "repetitions"}


class Service(Protocol):
    """A `Client`. Those with one address see the same resident tensors."""

    @property
    def _address(self) -> Hashable: ...

    @property
    def compute(self) -> Any: ...


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """One op on its operands. Each of its results is a node."""

    op: str
    operands: Sequence["Node | Number | None"]
    attrs: Mapping[str, Any]


class Resident(NamedTuple):
    name: str


class Parameter(NamedTuple):
    """An input of a function that is being traced."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class Node:
    form: Tensor
    """Its dtype, shape and placement. A node without a source also has its data here."""
    source: Step | Resident | Parameter | None = None
    result: str = "output"
    service: Service | None = None
    """Where the resident tensors that it depends on are."""
    is_traced: bool = False
    """Whether it depends on a `Parameter`."""


class Lazy:
    """What holds a node. An assignment gives it another."""

    __slots__ = ("__weakref__", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node


def apply(op: str, /, *operands: Any, **attrs: Any) -> Node:
    """Check an op that has one result, and add it to the graph."""
    return apply_for_all(op, *operands, **attrs)[0]


def apply_for_all(op: str, /, *operands: Any, **attrs: Any) -> list[Node]:
    """Check an op, and add it to the graph. An operand that is `None` is left out."""
    given = [each if each is None or type(each) in _BARE else node_of(each) for each in operands]
    nodes = [each for each in given if type(each) is Node]
    try:
        attrs = _plain(attrs) if attrs else attrs
        results = infer(op, [each.form if isinstance(each, Node) else each for each in given], attrs)
    except TensorOpsError as error:
        refusal = InvalidTensor(f"{op} got None for an array; {UNKNOWN_SIZE}") if "is null" in error.detail else error
        raise catchable(refusal, op) from None
    step, service, is_traced = Step(op, given, attrs), service_of(nodes), any(node.is_traced for node in nodes)
    return [Node(form, step, name, service, is_traced) for name, form in results.items()]


def service_of(nodes: Sequence[Node], service: Service | None = None) -> Service | None:
    """The one service that the nodes belong to, if any."""
    for node in nodes:
        if service is None:
            service = node.service
        elif node.service is not None and node.service._address != service._address:
            raise PlacementMismatch(
                "these arrays belong to different services or keys; fetch one with np.asarray, and use that"
            )
    return service


def node_of(given: Any, dtype: Any = None, *, copy: bool = True) -> Node:
    """An array's node, or one for data. That is copied, so that a later change to it does not reach the graph.

    `dtype` applies to Python's numbers alone.
    """
    if isinstance(given, Lazy):
        return given._node
    if isinstance(given, Node):
        return given
    if isinstance(given, list | tuple) and _holds_lazy(given):
        return apply("stack", *(part if type(part) in _BARE else node_of(part, dtype) for part in given))
    if given is None:
        raise catchable(InvalidTensor(f"None is not an array; {UNKNOWN_SIZE}"))
    try:
        return Node(Tensor.of(_values_of(given, dtype, copy)))
    except TensorOpsError as error:
        raise catchable(error) from None


def _values_of(given: Any, dtype: Any, copy: bool) -> Values:
    if hasattr(given, "__array__") or hasattr(given, "__dlpack__"):
        return np.asarray(as_operand(given), copy=copy or None)
    return np.asarray(given, dtype, copy=copy)


def _holds_lazy(nested: Sequence[Any]) -> bool:
    level = [nested]
    for _ in range(64):  # NumPy refuses deeper lists.
        kinds = {kind for parts in level for kind in set(map(type, parts))}
        if any(issubclass(kind, Lazy) for kind in kinds):
            return True
        if not kinds & {list, tuple}:
            break
        level = [*{id(part): part for parts in level for part in parts if type(part) in (list, tuple)}.values()]
    return False


def _plain(attrs: dict[str, Any]) -> dict[str, Any]:
    """Attrs as a request holds them."""
    if not all(type(value) in _PLAIN for value in attrs.values()):
        attrs = {name: each.tolist() if type(each) is np.ndarray else each for name, each in as_attrs(attrs).items()}
    for name in attrs.keys() & _SIZES:
        if attrs[name] is None or (type(attrs[name]) is list and None in attrs[name]):
            raise InvalidRequest(f"{name} cannot hold None; {UNKNOWN_SIZE}")
    return attrs
