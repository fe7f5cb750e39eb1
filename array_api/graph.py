"""The graph behind the arrays. Its nodes are checked as they are made, and the value of one never changes."""

import itertools
import threading
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from tensorops.array_api.inference import infer
from tensorops.array_api.layouts import REORDERING, ROW_MAJOR, Strides, result_strides, strides_of
from tensorops.array_api.refusals import catchable
from tensorops.array_api.sizes import FreeSize
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidTensor, PlacementMismatch, TensorOpsError
from tensorops.schemas.python import as_attrs, as_operand
from tensorops.schemas.tensors import Number, Tensor

Result = TypeVar("Result")
Flow: TypeAlias = Generator[Any, Any, Result]
"""A generator that yields a client's requests, as its routes do."""

BARE = (bool, int, float)
_PLAIN = (*BARE, str, type(None))

LOCK = threading.RLock()
"""Held to walk a graph, and to change the source of a node. Never during a call."""

_serials = itertools.count()


class Service(Protocol):
    """A `Client`. Those with one address see the same resident tensors."""

    @property
    def _address(self) -> Hashable: ...

    def _describe(self, name: str) -> Flow[Mapping[str, Any]]: ...

    def _run_graph(self, request: Mapping[str, Any], headers: Mapping[str, str]) -> Flow[dict[str, Any]]: ...

    def _adopt_temporary(self, name: str, user: object) -> None: ...

    def _drop_temporaries(self) -> Flow[None]: ...


class Step:
    """One op on its operands. Each of its results is a node."""

    __slots__ = ("attrs", "nodes", "op", "operands", "runs", "serial")

    def __init__(
        self, op: str, operands: Sequence["Node | Number | None"], nodes: Sequence["Node"], attrs: Mapping[str, Any]
    ) -> None:
        """`nodes` are those among the operands."""
        self.op, self.operands, self.nodes, self.attrs = op, operands, nodes, attrs
        self.serial, self.runs = next(_serials), 0
        for node in nodes:
            node.users += 1

    def __del__(self) -> None:
        for node in self.nodes:
            node.users -= 1


@dataclass(eq=False)
class Resident:
    name: str
    version: int | None
    """`None` until the tensor is first read."""
    readers: Any = None
    """The `Readers` of the name. A temporary tensor has none."""
    thread: int | None = None


class Parameter(NamedTuple):
    """An input of a function that is being traced."""

    name: str


@dataclass(eq=False, slots=True, repr=False, weakref_slot=True)
class Node:
    form: Tensor
    """Its dtype, shape and placement. A node without a source also has its data here."""
    source: Step | Resident | Parameter | None = None
    result: str = "output"
    service: Service | None = None
    """Where the resident tensors that it comes from are."""
    is_traced: bool = False
    """Whether it has a value only in a call of the program that is being traced."""
    strides: Strides = ROW_MAJOR
    depth: int = 0
    """The longest chain of steps that led to it when it was made."""
    users: int = 0
    """How many steps and arrays hold it."""

    def settle(self, value: Values | Resident, shape: Sequence[int]) -> None:
        """Take its value from data or from a resident tensor from now on, and let go of the graph behind it."""
        data, source = (None, value) if isinstance(value, Resident) else (value, None)
        with LOCK:
            self.form, self.source, self.depth = self.form._replace(shape=tuple(shape), array=data), source, 0


class Lazy:
    """What stands for a node. After an assignment, it stands for another."""

    __slots__ = ("__weakref__",)

    @property
    def _node(self) -> Node:
        raise NotImplementedError


def apply(op: str, /, *operands: Any, **attrs: Any) -> Node:
    """Check an op that has one result, and add it to the graph."""
    return apply_for_all(op, *operands, **attrs)[0]


def apply_for_all(op: str, /, *operands: Any, **attrs: Any) -> list[Node]:
    """Check an op, and add it to the graph. An operand that is `None` is left out."""
    given = [each if each is None or type(each) in BARE else node_of(each) for each in operands]
    nodes = [each for each in given if type(each) is Node]
    try:
        attrs = _plain(attrs) if attrs else attrs
        results = infer(op, [each.form if isinstance(each, Node) else each for each in given], attrs)
    except TensorOpsError as error:
        raise catchable(error, op) from None
    depth, is_traced, is_row_major = 0, False, op not in REORDERING
    for node in nodes:
        depth = node.depth if node.depth > depth else depth
        is_traced |= node.is_traced
        is_row_major &= node.strides == ROW_MAJOR
    service, step = service_of(nodes), Step(op, given, nodes, attrs)
    made = [Node(form, step, name, service, is_traced, ROW_MAJOR, depth + 1) for name, form in results.items()]
    for node in () if is_row_major else made:
        node.strides = result_strides(op, attrs, [(each.form.shape, each.strides) for each in nodes], node.form.shape)
    return made


def walk(results: Sequence[Node]) -> list[Node]:
    """The results and all that they come from, each once, operands first."""
    order: dict[Node, None] = {}
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(results))]
    while stack:
        for node in stack[-1][1]:
            if node not in order and type(node.source) is Step:
                stack.append((node, iter(node.source.nodes)))
                break
            order[node] = None
        else:
            if done := stack.pop()[0]:
                order[done] = None
    return list(order)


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


def node_of(given: Any, dtype: Any = None) -> Node:
    """An array's node, or one for data. That is copied, so that a later change to it does not reach the graph.

    `dtype` applies to Python's numbers alone.
    """
    if isinstance(given, Lazy):
        return given._node
    if isinstance(given, Node):
        return given
    if isinstance(given, list | tuple) and _holds_lazy(given):
        return apply("stack", *(node_of(part, dtype) for part in given))
    values = values_of(given, dtype, copy=True)
    return Node(Tensor.of(values), strides=strides_of(values))


def values_of(given: Any, dtype: Any, *, copy: bool) -> Values:
    """Data as a NumPy array of one of our dtypes."""
    if isinstance(given, FreeSize):
        given.refuse()
    try:
        if given is None:
            raise InvalidTensor("None is not an array")
        if hasattr(given, "__array__") or hasattr(given, "__dlpack__"):
            values = np.asarray(as_operand(given), copy=copy or None)
        else:
            values = np.asarray(given, dtype, copy=copy)
        DType.of(values.dtype)
    except TensorOpsError as error:
        raise catchable(error) from None
    return values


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
    if all(type(value) in _PLAIN for value in attrs.values()):
        return attrs
    return {name: each.tolist() if type(each) is np.ndarray else each for name, each in as_attrs(attrs).items()}
