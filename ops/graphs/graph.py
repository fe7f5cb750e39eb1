"""What is to be computed, without the data. A lone op is a graph too."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.backends.weights import Weights
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Op, Operand, Role
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import about, quote, validate
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.seeds import given_or_drawn
from tensorops.schemas.tensors import Input, Tensor

Name: TypeAlias = str | int
"""An input or a node. What the caller did not name has a number, which no name of theirs can collide with."""

Origin: TypeAlias = tuple[Name, str | None]
"""An input or a node, and which of its results."""

SEED: Name = -(2**40)
"""The hidden input of a graph that draws random numbers, a uint64 scalar."""
FIRST_DRAW: Name = -(2**40) - 1
"""Another, in a loop's body: what this iteration adds to the numbers of its draws."""


class Edge(NamedTuple):
    """Where one argument of a node comes from."""

    argument: str
    operand: Operand
    source: Name
    result: str | None = None
    """Which of the source's results, if it has several."""


class Node(NamedTuple):
    name: Name
    op: Op
    edges: tuple[Edge, ...]
    attrs: Mapping[str, Any]
    context: about
    """How errors point to this node."""
    on_scalars: Callable[..., Any] | None = None
    """For an operator in an expression, Python's own, so that `1 - alpha` is still a bare scalar."""
    when: tuple[Name, str | None] | None = None
    """The source and result of a bool scalar. If that is false or skipped, so is this node."""
    draw: int | None = None
    """If it may draw random numbers: how many such nodes are written before it."""
    body: "Body | None" = None
    """A loop's, if that calls stored programs. Any other is read from the attrs as the loop is checked."""
    inner: "Inner | None" = None
    """The stored program that it calls, once that is inlined before it."""
    label: str | None = None

    @property
    def title(self) -> str:
        """What a profile calls it."""
        return self.label or (self.name if isinstance(self.name, str) else self.op.name)


class Output(NamedTuple):
    """A result to give back; or, where a source with several has none picked, all of them."""

    source: Name
    result: str | None = None
    name: str | None = None
    spec: OutputSpec | None = None


class Selection(NamedTuple):
    """The `outputs` of a request or of a program's definition."""

    entries: tuple[OutputSpec, ...]
    by_name: bool
    """Whether a `name` selects a tensor. A lone op or expression has none to select, and `name` labels its result."""


class Layer(NamedTuple):
    """A node as its author wrote it. Hidden nodes, such as a model's weights or a function's body, are none."""

    index_in_file: int
    op: str
    tensors: tuple[str, ...]


class ProgramState(NamedTuple):
    """What a program keeps from call to call. It is freed with the program, and so are its kernels."""

    weights: Weights
    plans: PlanCache
    free_axes: Mapping[Name, Collection[int]]
    on_planned: Callable[["Call"], None] | None
    updating: Sequence[Node] = ()
    """Its nodes that add in place, so that a call need not look at the others."""


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    """Each after those it uses."""
    outputs: tuple[Output, ...]
    key: Hashable
    """Equal only for graphs that compute, and report errors, alike."""
    selections: tuple[Selection, ...] = ()
    """Each picks from what the one before it left of `outputs`, and from `tensors`."""
    tensors: Mapping[str, Output] = MappingProxyType({})
    """Whatever has a name by which it can be asked for."""
    layers: tuple[Layer, ...] = ()
    """Their tensors are given after the outputs, if it `gives_all_tensors`."""
    gives_all_tensors: bool = False
    constants: Mapping[Name, Value] = MappingProxyType({})
    """Tensors that are the same at every call, and so are no inputs."""
    program: ProgramState | None = None
    draws: bool = False
    """Whether any node may draw random numbers, so that a call needs a seed."""
    programs: tuple[str, ...] = ()
    """The stored ones that it calls. They are inlined before it is checked, and only then is `draws` known."""

    @property
    def weights(self) -> dict[Name, Value]:
        """The large constants."""
        return {name: each for name, each in self.constants.items() if "weight" in each.params}

    @property
    def specs(self) -> list[OutputSpec]:
        """All that is said about its outputs."""
        own = [output.spec for output in self.outputs if output.spec]
        return own + [spec for selection in self.selections for spec in selection.entries]

    @property
    def reads_values(self) -> bool:
        """Whether checking it means looking at an operand's data."""
        return any(
            node.when or node.op.takes_checker or any(edge.operand.role is Role.CONSTANT for edge in node.edges)
            for node in self.nodes
        )


class Body(NamedTuple):
    """A loop's."""

    inputs: Sequence[Name]
    graph: Graph
    written: Mapping[Name, Input]
    """The tensors and scalars in it."""
    plans: PlanCache
    free_axes: Mapping[Name, Collection[int]] = MappingProxyType({})
    """Of its inputs, as the programs that it calls declare them."""


class Inner(NamedTuple):
    """One use of a stored program within another graph."""

    graph: Graph
    """The program's own."""
    names: Mapping[Name, Name]
    """What its inputs and nodes are called there."""
    resolve_alias: Callable[[str], str]


class Call(NamedTuple):
    graph: Graph
    inputs: Mapping[Name, Input]

    @property
    def arrays(self) -> dict[Name, Array]:
        """Of the inputs that have data."""
        return {
            name: each.array for name, each in self.inputs.items() if type(each) is Tensor and each.array is not None
        }

    @property
    def seed(self) -> int | None:
        """There is none if the graph draws nothing."""
        return int(given.values) if isinstance(given := self.inputs.get(SEED), Tensor) else None

    def seeded(self, seed: int | None) -> "Call":
        """With this seed or else a fresh one, if it needs any."""
        return Call(self.graph, {**self.inputs, SEED: Tensor.of(seed_array(seed))}) if self.graph.draws else self

    def with_weights_as_inputs(self) -> "Call":
        weights = {name: Tensor.of(each.params["array"]) for name, each in self.graph.weights.items()}
        others = {name: each for name, each in self.graph.constants.items() if name not in weights}
        return Call(self.graph._replace(constants=others), {**weights, **self.inputs})


def origin_of(source: Origin, part: str = "") -> Origin:
    """In one spelling: a result that is called `output` is the node itself."""
    result = part or source[1]
    return source[0], None if result == "output" else result


def seed_array(seed: int | None) -> Array:
    return np.array(given_or_drawn(seed), np.uint64)


def updating_nodes(graph: Graph) -> Sequence[Node]:
    return graph.program.updating if graph.program else [node for node in graph.nodes if node.op.updates]


def body_results(attrs: Mapping[str, Any]) -> list[str]:
    """What a loop with these attrs needs of its body, each once."""
    return [*dict.fromkeys([*attrs["carry"].values(), *attrs["stack"], *filter(None, [attrs["condition"]])])]


def draws_itself(op: Op, edges: Sequence[Edge]) -> bool:
    return op.draws is True or (bool(op.draws) and any(edge.operand.name == op.draws for edge in edges))


def split_arguments(
    op: Op, inputs: Sequence[Any] | Mapping[str, Any], attrs: Mapping[str, Any] | None
) -> tuple[list[tuple[str, Operand, Any]], dict[str, Any]]:
    """Bind operands and validate attrs. An operand may be given as an attr, as in `clip` with `{"min": 0}`."""
    if isinstance(inputs, Mapping):
        named = {op.aliases.get(name, name): value for name, value in inputs.items()}
        if len(named) < len(inputs):
            raise InvalidRequest("an operand is given twice, under two of its names", ("inputs",))
    else:
        named = op.name_operands(inputs)
    proper: dict[str, Any] = {}
    for given, value in (attrs or {}).items():
        name = op.aliases.get(given, given)
        target = named if name in op.by_name else proper
        if target.get(name) is not None:
            raise InvalidRequest(f"{quote(name)} is given twice", ("attrs", name))
        target[name] = value
    bound = op.bind(named)
    if not proper and not op.attr_names:
        return bound, proper
    with about("", "attrs"):
        return bound, vars(validate(op.attrs, proper, noun="attr"))
