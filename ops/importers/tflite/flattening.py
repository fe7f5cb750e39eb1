"""A supported model as one list of nodes. The branches of IF become conditional, and WHILE becomes the op `loop`.

A variable is an input whose default is its first value, and each assignment makes a new tensor.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.importers.loops import loop_node
from tensorops.ops.importers.tflite.contents import Model, Operator, Subgraph, Tensor
from tensorops.ops.importers.tflite.nodes import operator_node
from tensorops.ops.importers.tflite.support import STRUCTURAL, states_of
from tensorops.ops.ir.loops import FOREVER
from tensorops.schemas.errors import InvalidGraph
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote

_DEEPEST = 64


class _Scope(NamedTuple):
    """The main subgraph, or one use of another."""

    nodes: list[dict[str, Any]]
    names: dict[str, str]
    """Ours for the file's, where they differ. A resource has the name of its variable."""
    assigned: dict[str, str]
    """The tensor that each variable holds by now, unless that is still its input."""
    when: str | None = None
    depth: int = 0

    def name_of(self, tensor: Tensor) -> str:
        return self.names.get(tensor.name, tensor.name)

    def value_of(self, variable: str) -> str:
        return self.assigned.get(variable, variable)


class Flattener:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model, self._limits, self._visited = model, limits, count(1)
        self._first_values: dict[str, Tensor] = {}
        self.nodes: list[dict[str, Any]] = []
        self.variables: dict[str, Tensor] = {}
        """Those that are used, with their first values."""
        self.new_values: dict[str, Tensor] = {}
        """The further outputs, and the variable of each."""
        self.inlined = {model.main: None}
        self._add_all(model.main, scope := _Scope(self.nodes, {}, {}))
        for variable, last in scope.assigned.items():
            self._emit(scope, "onnx.Identity", [last], self._new_value(self.variables[variable]))

    def _add_all(self, graph: Subgraph, scope: _Scope) -> None:
        for index, operator in enumerate(graph.operators):
            check_cancelled()
            self._limits.enforce_program_nodes(next(self._visited))
            start = len(scope.nodes)
            self._add(operator, scope)
            for node in (each for each in scope.nodes[start:] if not each.get("hidden")):
                node["stands_for"] = (
                    index,
                    node["op"] if "tflite." in node["op"] else f"tflite.{operator.kind.lower()}",
                )

    def _add(self, operator: Operator, scope: _Scope) -> None:
        given, results = [*filter(None, operator.inputs)], operator.outputs
        match operator.kind, given, results:
            case "IF", [condition, *operands], _ if condition.has_dtype:
                self._if(operator, scope.name_of(condition), operands, scope)
            case "WHILE", _, _:
                self._while(operator, given, scope)
            case "CALL_ONCE", [], [] if not scope.depth:
                self._initialize(self._model.subgraphs[operator.options["init_subgraph_index"]])
            case "VAR_HANDLE", [], [handle] if not handle.has_dtype:
                scope.names[handle.name] = operator.options["variable"]
            case "READ_VARIABLE", [handle], [result]:
                self._name(scope, result, "onnx.Identity", [scope.value_of(self._variable(scope, handle, result))])
            case "ASSIGN_VARIABLE", [handle, value], []:
                variable = self._variable(scope, handle, value)
                scope.assigned[variable] = self._emit(scope, "onnx.Identity", [scope.name_of(value)])
            case kind, _, _ if kind in STRUCTURAL:
                raise InvalidGraph(f"a {kind} of the model has the wrong operands or results, or is out of place")
            case _:
                self._add_op(operator, scope)

    def _add_op(self, operator: Operator, scope: _Scope) -> None:
        node = operator_node(operator)
        node["inputs"] = [scope.names.get(each, each) if type(each) is str else each for each in node["inputs"]]
        names = [self._define(scope, each) for each in operator.outputs]
        for state in filter(None, states_of(operator)):
            self.variables[state.name] = state
            names.append(self._new_value(state))
        node |= {"name": names[0]} | ({"outputs": names} if "outputs" in node else {})
        self._append(scope, node, is_hidden=scope.depth > 0)

    def _initialize(self, graph: Subgraph) -> None:
        handles = {}
        for operator in graph.operators:
            match operator.kind, operator.inputs, operator.outputs:
                case "VAR_HANDLE", [], [handle]:
                    handles[handle.name] = operator.options["variable"]
                case "ASSIGN_VARIABLE", [Tensor(name=name), Tensor(data=memoryview(), has_dtype=True) as value], [] if (
                    name in handles
                ):
                    self._first_values[handles[name]] = value._replace(name=handles[name])
                case _:
                    raise InvalidGraph("a CALL_ONCE of the model does more than give constants to variables")

    def _variable(self, scope: _Scope, handle: Tensor, value: Tensor) -> str:
        if not (first := self._first_values.get(name := scope.name_of(handle))):
            raise InvalidGraph(f"the model uses the variable {quote(name)} before a CALL_ONCE gives it a first value")
        _require_alike(f"the variable {quote(name)}", [first], [value])
        self.variables[name] = first
        return name

    def _new_value(self, variable: Tensor) -> str:
        self.new_values[name := self._model.unique_name(f"{variable.name} (new)")] = variable
        return name

    def _if(self, operator: Operator, condition: str, operands: Sequence[Tensor], scope: _Scope) -> None:
        branches, outcomes = [], []
        for side, test in (("then", "onnx.Identity"), ("else", "onnx.Not")):
            graph = self._model.subgraphs[operator.options[f"{side}_subgraph_index"]]
            _require_alike("an IF", [*operands, None, *operator.outputs], [*graph.inputs, None, *graph.outputs])
            branches.append(scope._replace(assigned=dict(scope.assigned), when=self._emit(scope, test, [condition])))
            outcomes.append(self._inline(graph, [*map(scope.name_of, operands)], branches[-1]))
        for result, *sources in zip(operator.outputs, *outcomes, strict=True):
            self._name(scope, result, "onnx.If", sources, condition)
        for variable in branches[0].assigned | branches[1].assigned:
            if len({*(sources := [branch.value_of(variable) for branch in branches])}) > 1:
                scope.assigned[variable] = self._emit(scope, "onnx.If", [condition, *sources])

    def _while(self, operator: Operator, operands: Sequence[Tensor], scope: _Scope) -> None:
        test, body = (self._model.subgraphs[operator.options[f"{part}_subgraph_index"]] for part in ("cond", "body"))
        _require_alike("a WHILE", operands, operator.outputs, test.inputs, body.inputs, body.outputs)
        if [each.type for each in test.outputs] != ["BOOL"]:
            raise InvalidGraph("the condition of a WHILE of the model does not give one bool")
        outer = [*map(scope.name_of, operands)]
        most = self._emit(scope, "where", [*self._inline(test, outer, scope), FOREVER, 0])
        # What the body passes on as it is, such as weights, is not carried.
        inner = [
            self._model.unique_name(before.name) if before is not after and before.has_dtype else name
            for name, before, after in zip(outer, body.inputs, body.outputs, strict=True)
        ]
        inside = scope._replace(nodes=[], assigned=dict(scope.assigned), when=None)
        lasts = self._inline(body, inner, inside)
        (goes_on,) = self._inline(test, lasts, inside)
        carried = [triple for triple in zip(outer, inner, lasts, strict=True) if triple[0] != triple[1]]
        changed = {name: scope.value_of(name) for name, last in inside.assigned.items() if last != scope.value_of(name)}
        carried += [(before, before, inside.assigned[name]) for name, before in changed.items()]
        if not carried:
            raise InvalidGraph("a WHILE of the model changes nothing")
        finals = {start: self._model.unique_name("carried") for _, start, _ in carried}
        node = {"name": next(iter(finals.values())), "outputs": [*finals.values()]}
        self._append(scope, node | loop_node(most, inside.nodes, carried, condition=goes_on), is_hidden=True)
        scope.assigned.update({name: finals[before] for name, before in changed.items()})
        for result, start, last in zip(operator.outputs, inner, lasts, strict=True):
            self._name(
                scope, result, "onnx.Identity", [finals.get(start, start)] if result.has_dtype else [start, last]
            )

    def _inline(self, graph: Subgraph, given: Sequence[str], scope: _Scope) -> list[str]:
        """Gives our names for its outputs."""
        if scope.depth >= _DEEPEST:
            raise InvalidGraph(f"the model's subgraphs nest over {_DEEPEST} deep, or one calls itself")
        used = (each for operator in graph.operators for each in (*operator.inputs, *operator.outputs) if each)
        self._model.unfold(
            sum(len(each.name) + 8 * len(each.scales) for each in (*graph.inputs, *graph.outputs, *used))
        )
        self.inlined[graph] = None
        names = {tensor.name: name for tensor, name in zip(graph.inputs, given, strict=True)}
        self._add_all(graph, inner := scope._replace(names=names, depth=scope.depth + 1))
        return [*map(inner.name_of, graph.outputs)]

    def _name(self, scope: _Scope, result: Tensor, op: str, sources: Sequence[str], *leading: str) -> None:
        """Give a result of the file its own node. A resource needs none, but must be one variable in any case."""
        if result.has_dtype:
            self._emit(scope, op, [*leading, *sources], self._define(scope, result), is_hidden=scope.depth > 0)
        elif len({*sources}) == 1:
            scope.names[result.name] = sources[0]
        else:
            raise InvalidGraph(f"the model's resource {quote(result.name)} is now one variable, now another")

    def _define(self, scope: _Scope, tensor: Tensor) -> str:
        """A subgraph may be inlined more than once."""
        if scope.depth:
            scope.names[tensor.name] = self._model.unique_name(tensor.name)
        return scope.name_of(tensor)

    def _emit(self, scope: _Scope, op: str, inputs: Sequence[Any], name: str = "", *, is_hidden: bool = True) -> str:
        name = name or self._model.unique_name(op)
        self._append(scope, {"name": name, "op": op, "inputs": list(inputs)}, is_hidden=is_hidden)
        return name

    def _append(self, scope: _Scope, node: dict[str, Any], *, is_hidden: bool) -> None:
        scope.nodes.append(
            node | {field: each for field, each in (("when", scope.when), ("hidden", is_hidden)) if each}
        )


def _require_alike(subject: str, *lists: Sequence[Tensor | None]) -> None:
    if len({tuple(each and each.type for each in tensors) for tensors in lists}) > 1:
        raise InvalidGraph(f"the tensors that {subject} of the model passes on differ in number or in dtype")
