"""A file's graphs as one list of nodes. The branches of COND_IF become conditional, and WHILE_LOOP becomes `loop`."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.importers.declarations import Declaration, require_as_declared
from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.loops import loop_node
from tensorops.ops.importers.tosa import contents, schema
from tensorops.ops.importers.tosa.contents import Declared, Operator
from tensorops.ops.importers.tosa.nodes import Translator
from tensorops.ops.ir.loops import FOREVER
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidGraph
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing, quote

_DEEPEST = 64


class Graph(NamedTuple):
    declared: dict[str, Declared]
    inputs: list[Declared]
    steps: list[dict[str, Any] | Operator]
    """Nodes, and the operators that run other graphs."""
    outputs: list[Declared]


class _Scope(NamedTuple):
    nodes: list[dict[str, Any]]
    when: str | None = None
    depth: int = 0


class Flattener:
    def __init__(self, file: File, limits: Limits) -> None:
        self._file, self._limits, self._numbers = file, limits, count(1)
        self._graphs, self._blocks, regions = dict[str, Graph](), dict[str, Table](), dict[str, Table]()
        for region, block in contents.blocks_of(file):
            regions.setdefault(region, block)
            self._blocks.setdefault(block.text(schema.Block.NAME), block)
        if not regions:
            raise InvalidGraph("the model has no graph")
        if len(regions) > 1 and "main" not in regions:
            raise InvalidGraph(
                f"the model has the graphs {listing(map(quote, regions))}; name the one that is to run main"
            )
        self._blocks |= regions  # An operator names a region, or else a block.
        self.main, self.nodes = (
            self._graph("main" if "main" in regions else next(iter(regions))),
            list[dict[str, Any]](),
        )
        self._inline(self.main, [each.name for each in self.main.inputs], _Scope(self.nodes))

    def _graph(self, name: str) -> Graph:
        if name in self._graphs:
            return self._graphs[name]
        if not (block := self._blocks.get(name)):
            raise InvalidGraph(f"the model runs the graph {quote(name)}, but does not have it")
        self._limits.enforce_program_nodes(block.count(schema.Block.OPERATORS))
        declared: dict[str, Declared] = {}
        for each in contents.declarations_of(self._file, block):
            if declared.setdefault(each.name, each) is not each:
                raise InvalidGraph(f"the model declares {quote(each.name)} twice")
            self._limits.enforce_program_nodes(len(declared) // 2)  # Inputs are declared too.
        graph = self._graphs[name] = Graph(declared, *Translator(self._file, block, declared).parts())
        self._limits.enforce_program_nodes(len(graph.outputs) // 2)
        given = [each.name for each in graph.inputs]  # What another graph gives counts as an input.
        given += [name for step in graph.steps if isinstance(step, Operator) for name in step.outputs]
        nodes = [step for step in graph.steps if isinstance(step, dict)]
        definition = {"inputs": given, "nodes": nodes, "outputs": [*{each.name: None for each in graph.outputs}]}
        stated = {name: Declaration(each.dtype, each.shape) for name, each in declared.items()}
        require_as_declared(definition, stated, self._limits)
        return graph

    def _inline(self, graph: Graph, given: Sequence[str], scope: _Scope) -> list[str]:
        """Gives our names for its outputs. Only the main graph's are the file's."""
        if scope.depth > _DEEPEST:
            raise InvalidGraph(f"the model's graphs nest over {_DEEPEST} deep, or one runs itself")
        names = {name: self._fresh(name) if scope.depth else name for name in graph.declared}
        names |= {each.name: name for each, name in zip(graph.inputs, given, strict=True)}
        for index, step in enumerate(graph.steps):
            check_cancelled()
            inputs = [names[each] if type(each) is str else each for each in _inputs_of(step)]
            if isinstance(step, dict):
                stands_for = {} if scope.depth else {"stands_for": (index, step["op"])}
                self._append(scope, step | {"name": names[step["name"]], "inputs": inputs} | stands_for)
                continue
            run = self._cond_if if step.kind == "COND_IF" else self._while_loop
            forms = [[_form(graph.declared[name]) for name in side] for side in (step.inputs, step.outputs)]
            for name, node in zip(step.outputs, run(step, inputs, forms, scope), strict=True):
                self._append(scope, node | {"name": names[name], "stands_for": (index, f"tosa.{step.kind.lower()}")})
        return [names[each.name] for each in graph.outputs]

    def _cond_if(self, step: Operator, inputs: list[str], forms: list[Any], scope: _Scope) -> list[dict[str, Any]]:
        """Gives a node for each result, without its name."""
        _require_condition(step, forms[0][:1])
        outcomes = []
        for side, test in (("then_graph", "onnx.Identity"), ("else_graph", "onnx.Not")):
            inner = _Scope(scope.nodes, self._hidden(scope, test, inputs[:1]), scope.depth + 1)
            outcomes.append(self._inline(self._callee(step, side, forms[0][1:], forms[1]), inputs[1:], inner))
        return [{"op": "onnx.If", "inputs": [inputs[0], *sources]} for sources in zip(*outcomes, strict=True)]

    def _while_loop(self, step: Operator, inputs: list[str], forms: list[Any], scope: _Scope) -> list[dict[str, Any]]:
        test, body = self._callee(step, "cond_graph", forms[0]), self._callee(step, "body_graph", forms[0], forms[0])
        _require_condition(step, [*map(_form, test.outputs)])
        if forms[0] != forms[1] or not inputs:
            raise InvalidGraph("a WHILE_LOOP of the model has no inputs, or results that are not like them")
        first = self._inline(test, inputs, scope._replace(depth=scope.depth + 1))
        most, inner = self._hidden(scope, "where", [*first, FOREVER, 0]), _Scope([], None, scope.depth + 1)
        starts, finals = ([self._fresh("carried") for _ in inputs] for _ in range(2))
        lasts = self._inline(body, starts, inner)
        (goes_on,) = self._inline(test, lasts, inner)
        loop = loop_node(most, inner.nodes, zip(inputs, starts, lasts, strict=True), condition=goes_on)
        self._append(scope, {"name": finals[0], "outputs": finals, "hidden": True, **loop})
        return [{"op": "onnx.Identity", "inputs": [final]} for final in finals]

    def _callee(self, step: Operator, attribute: str, *forms: list[Any]) -> Graph:
        """`forms` are those that its inputs must have, and then perhaps its outputs."""
        graph = self._graph(name := step.attributes.get(attribute, ""))
        if [[*map(_form, side)] for side in (graph.inputs, graph.outputs)][: len(forms)] != [*forms]:
            raise InvalidGraph(f"the graph {quote(name)} takes or gives other tensors than its {step.kind} has")
        return graph

    def _hidden(self, scope: _Scope, op: str, inputs: list[Any]) -> str:
        self._append(scope, {"name": (name := self._fresh(op)), "op": op, "inputs": inputs, "hidden": True})
        return name

    def _append(self, scope: _Scope, node: dict[str, Any]) -> None:
        inside = {"hidden": True, "stands_for": None} if scope.depth else {}
        scope.nodes.append(node | inside | ({"when": scope.when} if scope.when else {}))

    def _fresh(self, name: str) -> str:
        self._limits.enforce_program_nodes((number := next(self._numbers)) // 2)
        return f"{name[:256]} (inner {number})"


def _inputs_of(step: dict[str, Any] | Operator) -> list[Any]:
    return step["inputs"] if isinstance(step, dict) else step.inputs


def _form(tensor: Declared) -> tuple[DType, tuple[int, ...]]:
    return tensor.dtype, tensor.shape


def _require_condition(step: Operator, forms: list[Any]) -> None:
    if [(dtype, {*shape} - {1}) for dtype, shape in forms] != [(DType.BOOL, set())]:
        raise InvalidGraph(f"the condition of a {step.kind} of the model is not a single bool")
