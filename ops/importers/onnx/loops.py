"""ONNX's Loop and Scan, as nodes of the op `loop`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx

from tensorops.ops.importers.loops import loop_node, reads
from tensorops.ops.importers.onnx.flattening import Flattener, Scope, shape_of
from tensorops.ops.ir.loops import FOREVER
from tensorops.schemas.errors import InvalidGraph

_Attributes = Mapping[str, onnx.AttributeProto]


class LoopFlattener(Flattener):
    def add_loop(self, node: onnx.NodeProto, inputs: list[str | None], attributes: _Attributes, scope: Scope) -> None:
        if "body" not in attributes:
            raise InvalidGraph(f"a {node.op_type} of the model has no body")
        if node.op_type == "Scan" and scope.opset < 9:
            inputs, attributes, scope = inputs[1:], _over_batches(node, attributes), scope._replace(opset=9)
        (self._loop if node.op_type == "Loop" else self._scan)(node, inputs, attributes, scope)

    def _loop(self, node: onnx.NodeProto, inputs: list[str | None], attributes: _Attributes, scope: Scope) -> None:
        graph, (count, goes_on), initial = attributes["body"].g, [*inputs, None, None][:2], inputs[2:]
        if len(graph.input) != len(initial) + 2 or len(graph.output) <= len(initial) or not (count or goes_on):
            raise InvalidGraph("a Loop of the model has no way to end, or its body has other inputs or outputs than it")
        if goes_on:
            count = self._hidden(scope, "where", [goes_on, count or FOREVER, 0])
        shapes = [[1] if shape_of(value) == (1,) else [] for value in graph.input[:2]]
        zero = self._hidden(scope, "zeros", [], shape=shapes[0], dtype="int64")
        with self._body(graph, [zero, zero, *initial], scope) as (inner, nodes, (turn, is_going, *carried)):
            self.emit(inner, "ones", [], [is_going], attrs={"shape": shapes[1], "dtype": "bool"})
            condition, *results = self.add_body(graph, inner)
            has_turn = reads(nodes, turn) or turn in results
            counter = [(zero, turn, self._hidden(inner, "add", [turn, 1]))] if has_turn else []
        triples = [*zip(initial, carried, results, strict=False)]
        self._finish(node, scope, count, nodes, triples, counter, {}, results[len(initial) :], goes_on and condition)

    def _scan(self, node: onnx.NodeProto, inputs: list[str | None], attributes: _Attributes, scope: Scope) -> None:
        graph, count = attributes["body"].g, attributes["num_scan_inputs"].i if "num_scan_inputs" in attributes else 0
        kept = len(inputs) - count

        def each(name: str, length: int) -> Sequence[int]:
            given = attributes[name].ints if name in attributes else [0] * length
            if len(given) != length:
                raise InvalidGraph(f"a Scan of the model has {len(given)} {name} for {length} tensors")
            return given

        if "directions" in attributes:
            raise InvalidGraph("a Scan of the model has `directions`, which only opset 8 knows")
        if not 0 <= kept < len(inputs) == len(graph.input) or len(graph.output) < kept:
            raise InvalidGraph("a Scan of the model scans nothing, or its body has other inputs or outputs than it")
        scanned, stacked = [], len(graph.output) - kept
        ways = zip(inputs[kept:], each("scan_input_axes", count), each("scan_input_directions", count), strict=True)
        for name, axis, is_reversed in ways:
            name = self._hidden(scope, "moveaxis", [name], source=axis, destination=0)
            scanned.append(self._hidden(scope, "flip", [name], axis=0) if is_reversed else name)
        with self._body(graph, [*inputs[:kept], *scanned], scope) as (inner, nodes, names):
            results = self.add_body(graph, inner)
        triples = [*zip(inputs[:kept], names, results, strict=False)]
        turns = [*zip(each("scan_output_axes", stacked), each("scan_output_directions", stacked), strict=True)]
        self._finish(
            node,
            scope,
            None,
            nodes,
            triples,
            [],
            dict(zip(names[kept:], scanned, strict=True)),
            results[kept:],
            None,
            turns,
        )

    @contextmanager
    def _body(
        self, graph: onnx.GraphProto, given: Sequence[str | None], scope: Scope
    ) -> Iterator[tuple[Scope, list[dict[str, Any]], list[str]]]:
        """Gives the body's scope, the list that its nodes go to meanwhile, and our names for its inputs."""
        if None in given:
            raise InvalidGraph("a loop of the model leaves out a tensor that its body takes")
        inner = scope._replace(names=scope.names.new_child(), when=None, depth=scope.depth + 1)
        names = [self.define(inner, value.name) for value in graph.input]
        self.kinds.update(
            {name: self.kinds[outer] for name, outer in zip(names, given, strict=True) if outer in self.kinds}
        )
        outside, self.nodes = self.nodes, []
        yield inner, self.nodes, names
        self.nodes = outside

    def _finish(
        self,
        node: onnx.NodeProto,
        scope: Scope,
        count: str | None,
        body: list[dict[str, Any]],
        carried: Sequence[tuple[Any, str, Any]],
        counter: Sequence[tuple[str, str, str]],
        scanned: Mapping[str, str],
        stack: Sequence[Any],
        condition: str | None,
        turns: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`turns` has the axis and the direction of each stacked result."""
        if any(name in self.kinds for name in stack) or None in stack:
            raise InvalidGraph(f"a {node.op_type} of the model stacks something that is not a tensor")
        finals = [self.fresh("carried") for _ in carried]
        for final, (outer, _, last) in zip(finals, carried, strict=True):
            self.kinds.update(self.common_kind(final, [outer, last]))
        pairs = [triple for names in carried for triple in zip(*map(self.parts, names), strict=True)]
        stacked = [self.fresh("stacked") for _ in stack]
        loop = loop_node(count, body, [*pairs, *counter], scanned, stack, condition)
        outputs = [*(part for final in finals for part in self.parts(final)), *[None] * len(counter), *stacked]
        self.emit(scope, loop["op"], loop["inputs"], outputs, attrs=loop["attrs"], hidden=True, has_several=True)
        for position, (axis, is_reversed) in enumerate(turns):
            name = self._hidden(scope, "flip", [stacked[position]], axis=0) if is_reversed else stacked[position]
            stacked[position] = self._hidden(scope, "moveaxis", [name], source=0, destination=axis)
        self.name_results(node, scope, "onnx.Identity", [], [*finals, *stacked])

    def _hidden(self, scope: Scope, op: str, inputs: Sequence[Any], **attrs: Any) -> str:
        self.emit(scope, op, inputs, [name := self.fresh(op)], attrs=attrs, hidden=True)
        return name


def _over_batches(node: onnx.NodeProto, attributes: _Attributes) -> _Attributes:
    """Scan of opset 8 has a batch axis first. Gives the attributes of a later Scan over that, with this one inside."""
    if any(node.input[:1]):
        raise InvalidGraph("a Scan of opset 8 has sequence_lens; export the model with opset 9 or later")
    sides = [
        [f"(batch {side} {n})" for n in range(len(names))] for side, names in enumerate((node.input[1:], node.output))
    ]
    inner = onnx.helper.make_node("Scan", sides[0], sides[1])
    for name, attribute in attributes.items():
        (copy := inner.attribute.add()).CopyFrom(attribute)
        copy.name = "scan_input_directions" if name == "directions" else name
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side] for side in sides)
    made = {"body": onnx.helper.make_graph([inner], "batch", inputs, outputs), "num_scan_inputs": len(inputs)}
    return {name: onnx.helper.make_attribute(name, value) for name, value in made.items()}
