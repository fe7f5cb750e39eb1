"""Calls of a program with every node's result kept, any of which can be computed again from other operands."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.diffing.kinds import Kind, kind_of
from tensorops.ops.diffing.quantization import Values, find_quantization
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.graph import SEED, Call, Graph, Layer, Name, Node, Origin, Output, origin_of
from tensorops.ops.programs import Program
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import Unprocessable
from tensorops.schemas.tensors import Placement, Tensor


class Operation(NamedTuple):
    """How one tensor is computed from other named tensors."""

    index_in_file: int
    op: str
    output: Output
    nodes: tuple[Node, ...]
    """Its own node, after the hidden ones that feed it."""
    operands: Mapping[Origin, str]
    """The inputs and the earlier steps that those nodes read."""


class Run:
    """It holds the tensors of the latest call. All its calls have one graph, and give the same `inputs`."""

    def __init__(self, engine: Engine, call: Call, inputs: Collection[str], program: Program) -> None:
        self._engine, self._call, self.program, self.threads = engine, call, program, engine.threads
        self._nodes = {node.name: (place, node) for place, node in enumerate(call.graph.nodes)}
        self._wanted = list(self._layers_and_outputs(call.graph))
        numbered = [Output(*output[:2], str(number)) for number, (_, output) in enumerate(self._wanted)]
        numbered += [Output(*output[:2], f"out{number}") for number, output in enumerate(call.graph.outputs)]
        self._whole = call.graph._replace(outputs=tuple(numbered), key=(call.graph.key, "every node"), selections=())
        self.inputs = [name for name in inputs if isinstance(call.inputs[name], Tensor)]
        self.tensors: dict[str, Values] = {}
        self.steps: dict[str, Operation] = {}
        """By the name of its tensor, and each after those that it reads."""
        self.outputs: list[str] = []
        self._placements: dict[str, Placement] = {}

    def bytes_for(self, call: Call) -> int:
        """Checks and plans a call, and returns the most memory that it takes."""
        prepared = self._engine.prepare(Call(self._whole, call.inputs))
        return prepared.plan.most_bytes if prepared else self._engine.limits.max_result_bytes

    def execute(self, call: Call) -> None:
        self._call, self.tensors, self.outputs = call, {}, []
        names: dict[Origin, str] = {(name, None): name for name in self.inputs}
        tensors = {name: given for name in self.inputs if isinstance(given := call.inputs[name], Tensor)}
        made: dict[str, tuple[Layer, Output]] = {}
        for label, tensor, _ in self._engine.run(Call(self._whole, call.inputs)):
            number, _, part = label.partition(".")
            if number.startswith("out"):
                self.outputs.append(names[origin_of(call.graph.outputs[int(number[3:])][:2], part)])
                continue
            layer, output = self._wanted[int(number)]
            name = ".".join(filter(None, (output.name, part))) or "output"
            if names.setdefault(source := origin_of(output[:2], part), name) == name and name not in tensors:
                tensors[name], made[name] = tensor, (layer, Output(*source, name))
        for name in (
            () if self.steps else sorted(made, key=lambda name: self._nodes.get(made[name][1].source, (-1,))[0])
        ):
            layer, output = made[name]
            self.steps[name] = Operation(layer.index_in_file, layer.op, output, *self._behind(output.source, names))
        scales = find_quantization(call, self.program.quantization)
        for origin, name in names.items():
            if name in tensors:
                self.tensors[name] = Values.of(tensors[name].values, scales.get(origin))
                self._placements[name] = tensors[name].placement

    @cached_property
    def constants(self) -> set[str]:
        """The steps that no input reaches."""
        found: set[str] = set()
        for name, step in self.steps.items():
            if found.issuperset(step.operands.values()):
                found.add(name)
        return found

    @cached_property
    def readers(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self.tensors}
        for name in self.steps:
            for operand in self.operands(name):
                found[operand].append(name)
        return found

    def operands(self, name: str) -> list[str]:
        """Those that an input reaches."""
        named = dict.fromkeys(self.steps[name].operands.values() if name in self.steps else ())
        return [each for each in named if each not in self.constants]

    def kind(self, name: str) -> Kind | None:
        """An input has none."""
        return kind_of(self.steps[name].op) if name in self.steps else None

    def segment(self, name: str, is_end: Callable[[str], bool]) -> list[str]:
        """A step, and those that lead to it from the nearest ends, the nearest first."""
        found, seen = [name], {name}
        for each in found:
            earlier = [it for it in self.operands(each) if it in self.steps and it not in seen and not is_end(it)]
            found += earlier
            seen.update(earlier)
        return found

    def weights(self, name: str) -> list[Array]:
        """The constants that a step reads, and that those which are steps themselves are made from."""
        step, constants = self.steps[name], self._call.graph.constants
        steps = [step, *(self.steps[each] for each in step.operands.values() if each in self.constants)]
        read = [each.output.source for each in steps]
        read += [edge.source for each in steps for node in each.nodes for edge in node.edges]
        return [constants[source].params["array"] for source in read if source in constants]

    def sweep(self, passed_on: Callable[[str, Array], Array], known: Mapping[str, Array] = {}) -> dict[str, Array]:
        """Each step's result, if any, when the readers of each tensor get what `passed_on` makes of it.

        The `known` results are not computed again.
        """
        values, results = {name: passed_on(name, self.tensors[name].array) for name in self.inputs}, {}
        for name in self.steps:
            if (result := known[name] if name in known else self.replay(name, values)) is not None:
                results[name] = result
            values[name] = passed_on(name, results.get(name, self.tensors[name].array))
        return results

    def replay(self, name: str, values: Mapping[str, Array], **attrs: Any) -> Array | None:
        """A step's result from these operands, and with these attrs changed. `None` if it cannot take them."""
        check_cancelled()
        step, own = self.steps[name], self.tensors[name].array
        given = {operand: values[operand] for operand in step.operands.values()}
        if not attrs and all(_same_bits(array, self.tensors[operand].array) for operand, array in given.items()):
            return own
        labels = {source: -1 - number for number, source in enumerate(step.operands)}
        *feeding, last = (_reading(node, labels) for node in step.nodes)
        nodes = (*feeding, last._replace(attrs={**last.attrs, **attrs}))
        read = {SEED, *(source for node in nodes for source, _ in _sources_of(node))}
        constants = {source: self._call.graph.constants[source] for source in read & self._call.graph.constants.keys()}
        inputs = {source: self._call.inputs[source] for source in sorted(read & self._call.inputs.keys(), key=str)}
        for source, operand in step.operands.items():
            inputs[labels[source]] = Tensor.of(given[operand], self._placements[operand])
        graph = Graph(nodes, (step.output,), (self._call.graph.key, name, repr(attrs)), constants=constants)
        try:
            (result,) = self._engine.run(Call(graph, inputs))
        except Unprocessable:
            return None
        return result.tensor.values if result.tensor.shape == own.shape else None

    def _layers_and_outputs(self, graph: Graph) -> Iterator[tuple[Layer, Output]]:
        """An output that no layer gives, such as an expression's, counts as a further layer."""
        named = [(layer, graph.tensors[name]) for layer in graph.layers for name in layer.tensors]
        yield from named
        covered, index = {output[:2] for _, output in named}, max((each[0] for each in graph.layers), default=-1)
        for output in graph.outputs:
            if output[:2] not in covered:
                index += 1
                op = self._nodes[output.source][1].op.name if output.source in self._nodes else "constant"
                yield Layer(index, op, ()), output

    def _behind(self, source: Name, names: Mapping[Origin, str]) -> tuple[tuple[Node, ...], dict[Origin, str]]:
        found: dict[int, Node] = {}
        operands: dict[Origin, str] = {}
        pending = [source]
        while pending:
            check_cancelled()
            place, node = self._nodes.get(pending.pop(), (0, None))
            if node and place not in found:
                found[place] = node
                operands |= {each: names[each] for each in _sources_of(node) if each in names}
                pending += [each[0] for each in _sources_of(node) if each not in names]
        return tuple(found[place] for place in sorted(found)), operands


def _sources_of(node: Node) -> list[Origin]:
    return [origin_of(each) for each in (*(edge[2:] for edge in node.edges), *filter(None, [node.when]))]


def _reading(node: Node, labels: Mapping[Origin, Name]) -> Node:
    """The node, with these sources replaced by inputs."""

    def relabelled(source: Origin) -> Origin:
        return (labels[origin_of(source)], None) if origin_of(source) in labels else source

    edges = tuple(type(edge)(*edge[:2], *relabelled(edge[2:])) for edge in node.edges)
    return node._replace(edges=edges, when=node.when and relabelled(node.when))


def _same_bits(a: Array, b: Array) -> bool:
    return a is b or (a.flat[:64].tobytes() == b.flat[:64].tobytes() and a.tobytes() == b.tobytes())
