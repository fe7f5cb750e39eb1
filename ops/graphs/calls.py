"""From a validated request to a graph and its inputs."""

from collections.abc import Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs import expression
from tensorops.ops.graphs.graph import (
    Body,
    Call,
    Edge,
    Graph,
    Layer,
    Name,
    Node,
    Output,
    Selection,
    body_results,
    draws_itself,
    split_arguments,
)
from tensorops.ops.graphs.pipelines import with_programs
from tensorops.ops.graphs.program_ops import ProgramOp, find_op, finder_of, programs_called
from tensorops.ops.graphs.program_ops import Reader as Reader
from tensorops.ops.op import Op
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.schemas.errors import InvalidGraph, InvalidRequest, LimitExceeded, TensorOpsError
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, listing, quote, suggestion, validate
from tensorops.schemas.requests import (
    LONGEST_NAME,
    GraphSpec,
    LoopBody,
    NodeSpec,
    OpRequest,
    OutputSpec,
    ProgramRequest,
    RunRequest,
)
from tensorops.schemas.tensors import Input, Scalar

_MOST_CACHED_PARTS, _LONGEST_CACHED_TEXT = 4096, 128
_node_graphs = PlanCache()

_THE_ONE_NODE = 0
_ITS_RESULTS = (Output(_THE_ONE_NODE),)


def op_call(op: Op, request: OpRequest, read: Reader, limits: Limits) -> Call:
    context = about(op.name)
    with context:
        if isinstance(op, ProgramOp):
            split_arguments(op, (), request.attrs)  # It refuses any.
            direct = ProgramRequest(inputs=request.inputs, outputs=request.outputs, seed=request.seed)
            return finder_of(read)(op.program).call(direct, read, limits)
        limits.enforce("max_nodes", len(request.inputs), "got {} operands")
        bound, attrs = split_arguments(op, request.inputs, request.attrs)
        limits.enforce("max_nodes", len(bound), "got {} operands")
        inputs: dict[Name, Input] = {}
        for position, (name, _, given) in enumerate(bound):
            with about(name, "inputs", name if isinstance(request.inputs, dict) else position):
                inputs[name] = read(given)
        specs = output_specs(request.outputs, limits)
        edges = tuple([Edge(name, operand, name) for name, operand, _ in bound])
        draws, body, programs = _contents(op, edges, attrs, limits) if op.takes_checker else (False, None, ())
    node = Node(_THE_ONE_NODE, op, edges, attrs, context, draw=0 if draws else None, body=body)
    key = (op.name, repr(attrs) if attrs else None, repr(specs) if specs else None)
    graph = Graph((node,), _ITS_RESULTS, key, draws=draws, programs=programs)
    if specs:
        optional = {name: Output(_THE_ONE_NODE, name, name) for name in op.optional_outputs}
        outputs = (*_ITS_RESULTS, *list(optional.values())[: max(len(specs) - len(op.outputs or ()), 0)])
        graph = graph._replace(outputs=outputs, selections=(Selection(specs, by_name=False),), tensors=optional)
    return with_programs(Call(graph, inputs), read, limits).seeded(request.seed)


def run_call(request: RunRequest, read: Reader, limits: Limits) -> Call:
    inputs = read_inputs(request.inputs, read, limits)
    graph, inline = graph_of(request, list(request.inputs), read, limits)
    return with_programs(Call(graph, {**inputs, **inline}), read, limits).seeded(request.seed)


def read_inputs(given: Mapping[str, Any], read: Reader, limits: Limits) -> dict[Name, Input]:
    limits.enforce("max_nodes", len(given), "got {} inputs")
    inputs: dict[Name, Input] = {}
    for name, document in given.items():
        with about(f"input {quote(name)}", "inputs", name):
            inputs[name] = read(document)
    return inputs


def graph_of(request: GraphSpec, names: Sequence[str], read: Reader, limits: Limits) -> Call:
    """The request's graph over inputs of these names, with the tensors that are written inside it."""
    specs = output_specs(request.outputs, limits)
    if (request.expr is None) == (request.nodes is None):
        raise InvalidRequest("give either expr, or nodes with outputs")
    if request.expr is not None:
        graph, literals = expression.parse(request.expr, tuple(names), limits)
        if specs:
            graph = graph._replace(key=(graph.key, repr(specs)), selections=(Selection(specs, bool(graph.tensors)),))
        return Call(graph, literals)
    parts = [request.nodes, request.outputs, list(names)]
    key = (repr(parts), limits.max_nodes) if _is_short_and_plain(parts) else None
    call: Call | None = _node_graphs.get(key)
    if call is None:
        call = _NodeReader(request.nodes or [], names, read, limits).call(specs)
        if key and all(type(given) is Scalar for given in call.inputs.values()):  # A ref must be read anew.
            _node_graphs.put(key, call, 32 * len(key[0]))
    return call


def body_of(document: Any, outputs: Sequence[str], limits: Limits) -> Body:
    """A loop's, with these outputs."""
    body = validate(LoopBody, document)
    body.outputs = [*outputs]
    body.expr = body.expr and f"{body.expr}\n0"  # It is all assignments, with no result.
    graph, written = graph_of(body, body.inputs, partial(read_input, limits=limits), limits)
    if body.expr:
        inputs = {name: Output(name, None, name) for name in body.inputs}
        graph = graph._replace(outputs=(), tensors={**inputs, **graph.tensors})
    return Body(body.inputs, graph, written, PlanCache())


def _contents(
    op: Op, edges: Sequence[Edge], attrs: Mapping[str, Any], limits: Limits
) -> tuple[bool, Body | None, tuple[str, ...]]:
    """Whether a node may draw, its body if that calls programs, and the programs that it calls."""
    if (programs := programs_called(op, attrs)) or op.name != "numpy.loop":
        return bool(programs) or draws_itself(op, edges), None, programs
    try:
        with about("body", "attrs", "body"):
            body = body_of(attrs["body"], body_results(attrs), limits)
    except LimitExceeded:
        raise
    except TensorOpsError:  # The checker reports it, unless the node is skipped.
        return False, None, ()
    return body.graph.draws, body if body.graph.programs else None, body.graph.programs


def _is_short_and_plain(parts: list[Any]) -> bool:
    """Whether their repr says all about them, and is cheap."""
    pending = list(parts)
    for part in pending:
        kind = type(part)
        if kind is str:
            if len(part) > _LONGEST_CACHED_TEXT:
                return False
        elif kind is list or kind is dict:
            if len(pending) + len(part) > _MOST_CACHED_PARTS:
                return False
            pending += part
            if kind is dict:
                pending += part.values()
        elif not (part is None or kind is float or kind is bool or (kind is int and part.bit_length() <= 64)):
            return False
    return True


def output_specs(entries: Sequence[Any] | None, limits: Limits) -> tuple[OutputSpec, ...]:
    if not entries:
        return ()
    limits.enforce("max_nodes", len(entries), "got {} outputs")
    specs = []
    for position, entry in enumerate(entries):
        with about(f"outputs[{position}]", "outputs", position):
            specs.append(validate(OutputSpec, {"name": entry} if isinstance(entry, str) else entry))
    return tuple(specs)


class _NodeReader:
    def __init__(self, documents: Sequence[Any], input_names: Sequence[str], read: Reader, limits: Limits) -> None:
        limits.enforce("max_nodes", len(documents), "the graph has {} nodes")
        self.read, self.limits = read, limits
        self.inline: dict[Name, Input] = {}
        self.specs: list[tuple[NodeSpec, Op]] = []
        self.tensors = {name: Output(name, None, name) for name in input_names}
        self.layers: list[Layer] = []
        self.programs: dict[str, None] = {}
        self.edge_count = self.draw_count = 0
        for position, document in enumerate(documents):
            check_cancelled()
            with about(f"nodes[{position}]", "nodes", position):
                spec = validate(NodeSpec, document)
            with about(f"node {quote(spec.name)}", "nodes", position):
                self.specs.append((spec, op := find_op(spec.op)))
                named = [
                    Output(spec.name, op.result_name(n), name) for n, name in enumerate(spec.outputs or ()) if name
                ]
            own = [] if spec.name in (spec.outputs or ()) else [Output(spec.name, None, spec.name)]
            with about(f"nodes[{position}]", "nodes", position):
                self._name([*own, *named])
            if not spec.hidden:
                index, name = spec.stands_for or (self.layers[-1].index_in_file + 1 if self.layers else 0, op.name)
                self.layers.append(Layer(index, name, () if spec.when else tuple(str(n.name) for n in named or own)))

    def _name(self, outputs: Sequence[Output]) -> None:
        for output in outputs:
            if self.tensors.setdefault(str(output.name), output) is not output:
                raise InvalidGraph(f"the name {quote(output.name)} is taken by an input or another node", ("name",))

    def call(self, wanted: Sequence[OutputSpec]) -> Call:
        nodes = _in_running_order([self._node(*pair, position) for position, pair in enumerate(self.specs)])
        if not wanted:
            raise InvalidRequest("a graph of nodes needs outputs: the names of the results to give back", ("outputs",))
        outputs = []
        for position, spec in enumerate(wanted):
            with about(f"outputs[{position}]", "outputs", position):
                if spec.name is None:
                    raise InvalidRequest("needs the name of a node")
                outputs.append(Output(*self._resolve(spec.name), spec.label, spec))
        described = [
            (n.name, n.label, n.op.name, n.context.loc, n.attrs, n.when, [e[::2] + e[3:] for e in n.edges])
            for n in nodes
        ]
        parts = [
            Output(spec.name, part, f"{spec.name}.{part}")
            for spec, op in self.specs
            for part in op.results or ()
            if part != "output"
        ]
        tensors = {str(part.name): part for part in parts} | self.tensors
        graph = Graph(nodes, tuple(outputs), repr((described, outputs)), (), tensors, tuple(self.layers))
        return Call(graph._replace(draws=bool(self.draw_count), programs=tuple(self.programs)), self.inline)

    def _node(self, spec: NodeSpec, op: Op, position: int) -> Node:
        check_cancelled()
        context = about(f"node {quote(spec.name)} ({op.name})", "nodes", position)
        with context:
            self.limits.enforce("max_nodes", len(spec.inputs), "got {} operands")
            bound, attrs = split_arguments(op, spec.inputs, spec.attrs)
            self.edge_count += len(bound)
            self.limits.enforce("max_nodes", self.edge_count // 8, "the graph has as many operands as {} nodes of 8")
            edges = []
            for argument, operand, given in bound:
                with about(argument, "inputs"):
                    if isinstance(given, str) and (given in self.tensors or operand.name not in (spec.attrs or ())):
                        edges.append(Edge(argument, operand, *self._resolve(given)))
                    else:
                        edges.append(Edge(argument, operand, len(self.inline)))
                        self.inline[len(self.inline)] = self.read(given)
            when = self._resolve(spec.when) if spec.when else None
            draws, body, programs = _contents(op, edges, attrs, self.limits)
        draw = self.draw_count if draws else None
        self.draw_count += draws
        self.programs |= dict.fromkeys(programs)
        return Node(spec.name, op, tuple(edges), attrs, context, when=when, draw=draw, body=body, label=spec.label)

    def _resolve(self, reference: str) -> tuple[Name, str | None]:
        if reference in self.tensors:
            return self.tensors[reference][:2]
        source = reference[: LONGEST_NAME + 1]
        while source := source.rpartition(".")[0]:  # A program's results may have dots in their names too.
            if source in self.tensors:
                return self.tensors[source].source, reference[len(source) + 1 :]
        raise InvalidGraph(
            f"the graph has no input or node named {quote(reference)}{suggestion(reference, self.tensors)}"
        )


def _in_running_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The order given where that works, so that the first error reported is the first that a reader meets."""
    place = {node.name: position for position, node in enumerate(nodes)}
    used = {node.name: [*(edge.source for edge in node.edges), *(node.when or ())[:1]] for node in nodes}
    needs = {name: [source for source in sources if source in place] for name, sources in used.items()}
    if all(place[source] < place[name] for name, sources in needs.items() for source in sources):
        return tuple(nodes)
    try:
        return tuple(nodes[place[name]] for name in TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1][:-1]
        raise InvalidGraph(
            f"there is a cycle through {listing(map(quote, cycle))}", ("nodes", place[cycle[0]])
        ) from None
