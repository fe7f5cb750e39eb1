"""Putting the nodes of stored programs into the graph that calls them.

Each operand goes through a node that holds it to the program's declaration. Then come the program's nodes, named as in
`embed/pooled`, and last the calling node, which gathers the results. Constants are shared with the program.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

from tensorops.ops.backends.weights import Weights
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs.declared import as_declared, has_no_dtype, input_op, is_deferred
from tensorops.ops.graphs.graph import (
    Body,
    Call,
    Edge,
    Graph,
    Inner,
    Name,
    Node,
    Output,
    ProgramState,
    body_results,
    updating_nodes,
)
from tensorops.ops.graphs.outputs import unchecked_outputs
from tensorops.ops.graphs.program_ops import Callee, ProgramOp, Reader, at_position, program_op, programs_called
from tensorops.ops.op import Operand
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.schemas.errors import InvalidGraph, LimitExceeded, NotFound
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED, Limits
from tensorops.schemas.messages import about, clip, quote, suggestion
from tensorops.schemas.requests import DeclaredInput, Quantization
from tensorops.schemas.tensors import Input, Scalar

_DEEPEST = 32
_ANYTHING = DeclaredInput()


class _Retyping(NamedTuple):
    """Gives bare values the dtype that a program declares."""

    source: Name
    declared: DeclaredInput
    quantization: Quantization | None
    context: about

    def of(self, bare: Input) -> Input:
        document = bare.value if isinstance(bare, Scalar) else bare.values.tolist()
        with self.context:
            return as_declared(document, self.declared, self.quantization, lambda each: read_input(each, TRUSTED))


@dataclass
class Inlined:
    """A graph that calls no program any more, and the further inputs that it needs."""

    graph: Graph
    own: Mapping[Name, tuple[Input, about]] = field(default_factory=dict)
    """Those of the programs, with where they are from."""
    retyped: Mapping[Name, _Retyping] = field(default_factory=dict)
    unused: Collection[Name] = ()
    """Inputs that are read only as retyped. A bare scalar's value would decide the plan."""
    size: int = 0
    """Its nodes and weights."""

    def call(self, given: Mapping[Name, Input], read: Reader) -> Call:
        inputs = {name: each for name, each in given.items() if name not in self.unused}
        for name, (each, context) in self.own.items():
            with context:
                inputs[name] = read(each.origin) if is_deferred(each) else each
        inputs.update({name: retyping.of(given[retyping.source]) for name, retyping in self.retyped.items()})
        return Call(self.graph, inputs)

    @cached_property
    def output_names(self) -> list[str]:
        return [str(output.name) for output in unchecked_outputs(self.graph)]


def inline(call: Call, programs: Mapping[str, Callee | NotFound], limits: Limits) -> Inlined:
    """Of the call's inputs, only the names matter, and which of them have no dtype."""
    graph, shared = call.graph, _Shared(programs, limits)
    bare = {name for name, given in call.inputs.items() if has_no_dtype(given)}
    flat = _Flattener(shared, graph, call.inputs, bare=bare)
    free_axes = dict(graph.program.free_axes) if graph.program else {}
    for name, axes in flat.free_axes.items():
        free_axes[name] = {*free_axes.get(name, ()), *axes}
    on_planned = graph.program.on_planned if graph.program else None
    state = ProgramState(Weights(), PlanCache(), free_axes, on_planned, updating_nodes(flat.graph))
    graph = flat.graph._replace(key=object(), program=state)
    read = {edge.source for node in graph.nodes for edge in node.edges} | {each.source for each in graph.outputs}
    read |= {node.when[0] for node in graph.nodes if node.when}
    read |= {each.source for each in graph.tensors.values() if graph.selections}
    unused = set() if call.graph.program else {each.source for each in flat.retyped.values()} - read
    return Inlined(graph, flat.own, flat.retyped, unused, shared.size)


@dataclass
class _Shared:
    """By a graph and the bodies of its loops."""

    programs: Mapping[str, Callee | NotFound]
    limits: Limits
    size: int = 0
    unnamed: Iterator[int] = field(default_factory=lambda: count(-(2**20), -1))
    """Names for what the programs bring along. Parsers and diffs number theirs from 0 and from -1."""

    def add(self, size: int) -> None:
        check_cancelled()
        self.size += size
        if self.size > self.limits.max_nodes:
            self.limits.enforce("max_program_nodes", self.size, "inlined, the graph has at least {} nodes and weights")


class _Scope(NamedTuple):
    """Where in the inlined graph one use of a program is."""

    names: Mapping[Name, Name] = {}
    """For the program's own. Those of the outermost graph stay as they are."""
    context: about | None = None
    when: tuple[Name, str | None] | None = None
    draw: tuple[int, ...] = ()
    """The numbers of the calling nodes."""
    programs: tuple[str, ...] = ()
    prefix: str = ""


def _within(outer: about, inner: about) -> about:
    """`loc` stays a path within the request."""
    return about(f"{outer.subject}: {inner.subject}", *outer.loc)


class _Flattener:
    def __init__(
        self,
        shared: _Shared,
        graph: Graph,
        inputs: Collection[Name],
        *,
        bare: Collection[Name] = (),
        written: Mapping[Name, Input] = {},
        callers: tuple[str, ...] = (),
    ) -> None:
        """`bare` inputs come with each call, and those that are `written` in a loop's body are at hand."""
        self._shared, self._bare = shared, bare
        self.own = {name: (each, about("")) for name, each in written.items()}
        self.retyped: dict[Name, _Retyping] = {}
        self.free_axes: dict[Name, set[int]] = {}
        self._constants, self._nodes = dict(graph.constants), list[Node]()
        self._draws: dict[Name, tuple[int, ...]] = {}
        self._origins: dict[Name, Name] = {}  # of the operands that are passed on as they are
        self._taken = {*inputs, *graph.constants, *graph.tensors, *(node.name for node in graph.nodes)}
        self._uses = Counter[str]()
        shared.add(len(graph.nodes))
        self._add_nodes(graph, _Scope(programs=callers))
        numbers = {name: number for number, name in enumerate(sorted(self._draws, key=self._draws.__getitem__))}
        nodes = tuple(node._replace(draw=numbers[node.name]) if node.name in numbers else node for node in self._nodes)
        self.graph = graph._replace(
            nodes=nodes, constants=self._constants, draws=bool(numbers), programs=(), program=None
        )

    def _add_nodes(self, graph: Graph, scope: _Scope) -> None:
        for written in graph.nodes:
            check_cancelled()
            node, draw = self._moved(written, scope), None if written.draw is None else (*scope.draw, written.draw)
            if isinstance(node.op, ProgramOp):
                label = scope.prefix + clip(written.name if isinstance(written.name, str) else node.op.program)
                node, draw = self._add_program(node, node.op, scope._replace(draw=draw or (), prefix=label)), None
            elif programs_called(node.op, node.attrs, node.body):
                node = self._with_body_inlined(node, scope)
                draw = draw if node.body and node.body.graph.draws else None
            elif scope.context and node.op.name == "numpy.loop":
                self._shared.add(len(body) if type(body := node.attrs["body"].get("nodes")) is list else 0)
            if draw:
                self._draws[node.name] = draw
            self._nodes.append(node)

    def _moved(self, node: Node, scope: _Scope) -> Node:
        if not scope.context:
            return node._replace(draw=None)
        names, context, when = scope.names, _within(scope.context, node.context), scope.when
        if node.when:
            when = (names[node.when[0]], node.when[1])
            if scope.when:  # Its own condition may be a constant, which is never skipped.
                when = (self._add_input(self._fresh(f"{names[node.name]} (when)"), when, scope.when, context), None)
        edges = tuple(Edge(edge.argument, edge.operand, names[edge.source], edge.result) for edge in node.edges)
        label = scope.prefix + node.title
        return node._replace(name=names[node.name], edges=edges, context=context, when=when, draw=None, label=label)

    def _add_program(self, node: Node, op: ProgramOp, outer: _Scope) -> Node:
        """Gives the node that gathers its results."""
        with node.context:
            program = self._find(op.program, outer)
            listed = [edge for n, edge in enumerate(node.edges) if edge.argument == at_position(n)]
            named = {edge.argument: edge for n, edge in enumerate(node.edges) if edge.argument != at_position(n)}
            given = program.by_name(listed, named)
            program.require_inputs(given)
            graph = program.graph
            if any(spec.store or spec.uri is not None for spec in graph.specs):
                raise InvalidGraph("this program stores its outputs, so it can only be run by itself")
            self._shared.add(len(graph.nodes) + len(graph.constants) + len(program.own_inputs) + len(given))
        prefix = self._numbered(outer.prefix, "/")
        names: dict[Name, Name] = {}
        scope = _Scope(names, node.context, node.when, outer.draw, (*outer.programs, op.program), prefix)
        for name, edge in given.items():
            context, declared = _within(node.context, about(f"input {quote(name)}")), program.declared[name]
            names[name] = self._add_input(
                self._fresh(prefix + name), edge[2:], node.when, context, declared, program.quantization.get(name)
            )
        for own in (*graph.constants, *program.own_inputs):
            if own not in given:
                names[own] = self._adopt(program, own, node.context)
        names |= {each.name: self._fresh(prefix + each.title) for each in graph.nodes}
        self._add_nodes(graph, scope)

        selected = [graph.tensors[str(spec.name)] for spec in graph.specs if spec.name in graph.tensors]
        sources = dict.fromkeys(names[output.source] for output in (*graph.outputs, *selected))
        edges = tuple(Edge("result", Operand("result"), source) for source in sources)
        return node._replace(edges=edges, inner=Inner(graph, names, program.aliases.resolve))

    def _find(self, name: str, scope: _Scope) -> Callee:
        if name in scope.programs:
            circle = [*scope.programs[scope.programs.index(name) :], name]
            raise InvalidGraph(f"programs may not call each other in a circle: {' -> '.join(map(clip, circle))}")
        if len(scope.programs) >= _DEEPEST:
            raise LimitExceeded(f"programs nest deeper than the fixed limit of {_DEEPEST}")
        if isinstance(found := self._shared.programs[name], NotFound):
            raise found
        return found

    def _adopt(self, program: Callee, name: Name, context: about) -> Name:
        """One of its constants, scalars or refs."""
        new = next(self._shared.unnamed)
        if name in program.graph.constants:
            self._constants[new] = program.graph.constants[name]
        else:
            self.own[new] = program.own_inputs[name], context
        return new

    def _add_input(
        self,
        name: Name,
        operand: tuple[Name, str | None],
        when: tuple[Name, str | None] | None,
        context: about,
        declared: DeclaredInput = _ANYTHING,
        quantization: Quantization | None = None,
    ) -> Name:
        source, result = operand
        origins = [origin := self._origins.get(source, source)]
        is_bare = origin in self._bare or (origin in self.own and has_no_dtype(self.own[origin][0]))
        if declared.dtype and is_bare and result is None:
            source, retyping = next(self._shared.unnamed), _Retyping(origin, declared, quantization, context)
            if origin in self.own:
                self.own[source] = retyping.of(self.own[origin][0]), context
            else:
                self.retyped[source] = retyping
            origins.append(source)
        self._origins[name] = origins[-1]
        for each in origins:
            free = (axis for axis, size in enumerate(declared.shape or ()) if size is None)
            self.free_axes.setdefault(each, set()).update(free)
        op, stays_bare = input_op(declared, quantization), not (declared.dtype or declared.shape)
        edges = (Edge("it", op.operands[0], source, result),)
        self._nodes.append(Node(name, op, edges, {}, context, (lambda it: it) if stays_bare else None, when))
        return name

    def _fresh(self, name: str) -> str:
        while (new := self._numbered(name)) in self._taken:
            pass
        self._taken.add(new)
        return new

    def _numbered(self, name: str, ending: str = "") -> str:
        """As in `embed`, `embed (2)` and so on."""
        self._uses[name + ending] += 1
        return (name if (use := self._uses[name + ending]) == 1 else f"{name} ({use})") + ending

    def _with_body_inlined(self, loop: Node, scope: _Scope) -> Node:
        """The tensors that its programs read at each call become further operands."""
        loop = loop if loop.body else self._with_stored_body(loop, scope)
        assert loop.body
        inputs, graph, written, *_ = loop.body
        with loop.context, about("body", "attrs", "body"):
            flat = _Flattener(self._shared, graph, inputs, written=written, callers=scope.programs)
        passed = {name: each for name, each in flat.own.items() if is_deferred(each[0])}
        self.own |= {name: (each, _within(loop.context, at)) for name, (each, at) in passed.items()}
        self._constants |= flat.graph.weights  # The graph is then known not to be a small one.
        operand = loop.op.by_name["inputs"]
        edges = [Edge(f"inputs[{len(inputs) + n}]", operand, name) for n, name in enumerate(passed)]
        written = {name: each for name, (each, _) in flat.own.items() if name not in passed}
        body = Body([*inputs, *passed], flat.graph, written, PlanCache(), flat.free_axes)
        return loop._replace(edges=(*loop.edges, *edges), body=body)

    def _with_stored_body(self, loop: Node, scope: _Scope) -> Node:
        """Its body becomes one node, which calls the program. What is carried may start from its default."""
        op, operand, attrs = program_op(loop.attrs["body"]), loop.op.by_name["inputs"], dict(loop.attrs)
        with loop.context:
            program = self._find(op.program, scope)
            given = program.by_name([edge[2:] for edge in loop.edges if edge.operand is operand])
            program.require_inputs(given)
            attrs["carry"] = program.input_aliases.resolve_keys(attrs["carry"])
            attrs["scan"] = [*map(program.input_aliases.resolve, attrs["scan"])]
            for name in (name for name in attrs["carry"] if name not in given):
                if name not in program.declared:
                    hint = suggestion(name, program.declared)
                    raise InvalidGraph(f"the body has no input {quote(name)}{hint}", ("attrs",))
                given[name] = self._adopt(program, name, loop.context), None
        edges = [edge for edge in loop.edges if edge.operand is not operand]
        for position, (name, source) in enumerate(given.items()):
            context = _within(loop.context, about(f"input {quote(name)}"))
            declared, quantization = program.declared[name], program.quantization.get(name)
            shape = [None, *declared.shape] if name in attrs["scan"] and declared.shape is not None else declared.shape
            declared = declared.model_copy(update={"shape": shape})
            held = self._add_input(
                self._fresh(f"{scope.prefix}{op.program}/{name}"), source, loop.when, context, declared, quantization
            )
            edges.append(Edge(f"inputs[{position}]", operand, held))
        call = Node(0, op, tuple(Edge(name, Operand(name), name) for name in given), {}, about(op.name), draw=0)
        outputs = tuple(Output(0, name, name) for name in body_results(attrs))
        graph = Graph((call,), outputs, op.name, programs=(op.program,))
        return loop._replace(edges=tuple(edges), attrs=attrs, body=Body(list(given), graph, {}, PlanCache()))
