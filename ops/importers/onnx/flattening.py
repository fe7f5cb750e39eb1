"""A supported model as one list of nodes. Its own functions are inlined, and the branches of If become conditional."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from math import prod
from typing import Any, NamedTuple

import onnx

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.ops.dialects.onnx.packed import PACKED_BY_CODE
from tensorops.ops.importers.onnx.packed import packed_constant
from tensorops.ops.importers.onnx.parsing import attributes_of, external_entries
from tensorops.ops.importers.onnx.support import LOOPS, function_for, functions_of, op_for, opset_of
from tensorops.ops.op import Op
from tensorops.schemas import mapped
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import InvalidGraph, InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import clip, quote
from tensorops.schemas.requests import LONGEST_NAME
from tensorops.schemas.tensors import UNKNOWN, Shape

_DEEPEST = 64
_KINDS = onnx.AttributeProto
_PASSED_ON = {"Identity": ("sequence", "optional"), "Optional": ("sequence",), "OptionalGetElement": ("sequence",)}
"""The kinds that each of these gives as it is."""


class Scope(NamedTuple):
    """The main graph, a branch, a loop's body, or one call of a function."""

    opset: int
    names: ChainMap[str, str | None]
    """Ours for the file's, where they differ. An operand that a call leaves out has none."""
    attributes: Mapping[str, onnx.AttributeProto]
    """Those of the function's call."""
    when: str | None = None
    depth: int = 0


class Flattener(ABC):
    def __init__(self, model: onnx.ModelProto, files: Mapping[str, Buffer], limits: Limits) -> None:
        self._model, self._files, self._limits = model, files, limits
        self._functions = functions_of(model)
        self.nodes: list[dict[str, Any]] = []
        self.kinds: dict[str, str] = {}
        """What each name stands for that is a "sequence" or an "optional", and so is two tensors."""
        self._nbytes, self._given = 0, sum(map(len, files.values()))
        self._visited, self._numbers = count(1), count(1)

    def definition(self) -> dict[str, Any]:
        graph = self._model.graph
        self._limits.enforce_program_nodes(len(graph.node) + len(graph.initializer))
        # An initializer that is also an input is that input's default.
        inputs: dict[str, Any] = {value.name: _declared(value) for value in graph.input}
        inputs.update({tensor.name: self._tensor(tensor) for tensor in graph.initializer if tensor.name in inputs})
        constants = (tensor for tensor in graph.initializer if tensor.name not in inputs)
        self._add_all(constants, graph.node, Scope(opset_of(self._model.opset_import), ChainMap(), {}))
        outputs = list(dict.fromkeys(value.name for value in graph.output))
        for name in self.kinds.keys() & set(outputs):
            raise InvalidGraph(f"the output {quote(name)} is not a tensor; end the model with ConcatFromSequence")
        unchecked = (*(value for value in graph.input if "data" in inputs[value.name]), *graph.output)
        described = {
            each.name: _declared(each) for each in unchecked if each.type.tensor_type.elem_type in DTYPE_BY_CODE
        }
        return {"inputs": inputs, "nodes": self.nodes, "outputs": outputs, "described": described}

    @abstractmethod
    def add_loop(
        self,
        node: onnx.NodeProto,
        inputs: list[str | None],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: Scope,
    ) -> None: ...

    def add_body(self, graph: onnx.GraphProto, scope: Scope) -> list[str | None]:
        """Gives our names for its outputs."""
        self._add_all(graph.initializer, graph.node, scope)
        return [scope.names.get(value.name, value.name) for value in graph.output]

    def parts(self, name: str | None) -> list[Any]:
        return [name, f"{name} (shapes)"] if name in self.kinds else [name]

    def common_kind(self, name: str, sources: Iterable[str | None]) -> dict[str, str]:
        """The entry of `kinds`, if any, for what is one of these."""
        kind, *others = {self.kinds.get(source or "") for source in sources}
        if others:
            raise InvalidGraph(f"{quote(name)} would be now a tensor, now a sequence or an optional")
        return {name: kind} if kind else {}

    def _add_all(self, constants: Iterable[onnx.TensorProto], nodes: Iterable[onnx.NodeProto], scope: Scope) -> None:
        if scope.depth > _DEEPEST:
            raise InvalidGraph(
                f"the model's functions or branches nest over {_DEEPEST} deep, or a function calls itself"
            )
        for tensor in constants:
            self._add_constant(tensor, tensor.name, scope, hidden=True)
        for index, node in enumerate(nodes):
            check_cancelled()
            self._limits.enforce_program_nodes(max(next(self._visited), len(self.nodes)))
            start = len(self.nodes)
            self._add(node, scope)
            label = (node.name or next(filter(None, node.output), ""))[:LONGEST_NAME]
            for emitted in (each for each in self.nodes[start:] if label not in ("", each["name"])):
                emitted.setdefault("label", label)
            if not scope.depth and (node.op_type in ("If", *LOOPS) or function_for(node, self._functions)):
                for result in (each for each in self.nodes[start:] if not each.get("hidden")):
                    result["stands_for"] = (index, clip(f"{node.domain or 'onnx'}.{node.op_type}"))

    def _add_constant(self, tensor: onnx.TensorProto, name: str, scope: Scope, *, hidden: bool) -> None:
        packed = PACKED_BY_CODE.get(tensor.data_type)
        op, attrs = ("Cast@packed", {"source": packed.name, "shape": [*tensor.dims]}) if packed else ("Constant", {})
        self.emit(scope, f"onnx.{op}", [self._tensor(tensor)], [self.define(scope, name)], attrs=attrs, hidden=hidden)

    def _add(self, node: onnx.NodeProto, scope: Scope) -> None:
        inputs = [scope.names.get(name, name) or None for name in node.input]
        attributes = attributes_of(node, scope.attributes)
        if function := function_for(node, self._functions):
            self.name_results(node, scope, "onnx.Identity", [], self._inlined(function, inputs, attributes, scope))
        elif tensor := packed_constant(node):
            self._add_constant(tensor, node.output[0], scope, hidden=False)
        elif node.op_type == "If":
            if len(inputs) != 1 or attributes.keys() != {"then_branch", "else_branch"}:
                raise InvalidGraph("an If of the model lacks its condition or a branch")
            taken = self._branch(attributes["then_branch"].g, "onnx.Identity", inputs, scope)
            self.name_results(
                node,
                scope,
                "onnx.If",
                inputs,
                taken,
                self._branch(attributes["else_branch"].g, "onnx.Not", inputs, scope),
            )
        elif node.op_type in LOOPS and not op_for(node, scope.opset):
            self.add_loop(node, inputs, attributes, scope)
        elif inputs and self.kinds.get(inputs[0] or "") in _PASSED_ON.get(node.op_type, ()):
            self.name_results(node, scope, "onnx.Identity", [], inputs)
        elif any(node.output) and (op := op_for(node, scope.opset)):
            attrs = {name: self._attribute(attribute) for name, attribute in attributes.items()}
            if node.op_type == "Split" and not any(inputs[1:]) and "split" not in attrs:
                attrs.setdefault("num_outputs", len(node.output))
            outputs = [self.define(scope, name) if name else None for name in node.output]
            if "shapes" in (op.results or ()) and outputs[0]:
                self.kinds[outputs[0]] = "optional" if node.op_type == "Optional" else "sequence"
                outputs = self.parts(outputs[0])
            is_hidden, has_several = outputs[0] in self.kinds, len(op.results or "many") > 1
            operands = self._operands(op, inputs)
            self.emit(scope, op.name, operands, outputs, attrs=attrs, hidden=is_hidden, has_several=has_several)

    def _operands(self, op: Op, inputs: list[str | None]) -> list[str | None]:
        kinds, shapes = [self.kinds.get(name or "") for name in inputs], op.by_name.get("shapes")
        first = kinds[0] if kinds else None
        if op.dialect == "ort" and not any(inputs[len(op.operands) :]):  # Its tools write out what they leave empty.
            inputs = inputs[: len(op.operands)]
        if any(kinds[1:]) or (first and not shapes) or (shapes and not shapes.optional and first != "sequence"):
            raise InvalidGraph(f"a {op.name} of the model has a sequence where it needs a tensor, or the reverse")
        return (
            [*self.parts(inputs[0]), *inputs[1:]]
            if shapes and first == ("optional" if shapes.optional else "sequence")
            else inputs
        )

    def _inlined(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[str | None],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: Scope,
    ) -> list[str | None]:
        names = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        given = {default.name: default for default in function.attribute_proto} | dict(attributes)
        inner = Scope(opset_of(function.opset_import), ChainMap(names), given, scope.when, scope.depth + 1)
        self._add_all((), function.node, inner)
        return [inner.names.get(name) for name in function.output]

    def _branch(self, graph: onnx.GraphProto, test: str, condition: list[str | None], scope: Scope) -> list[str | None]:
        when = self.fresh("branch")
        self.emit(scope, test, condition, [when], hidden=True)
        return self.add_body(graph, scope._replace(names=scope.names.new_child(), when=when, depth=scope.depth + 1))

    def name_results(
        self, node: onnx.NodeProto, scope: Scope, op: str, leading: list[str | None], *bodies: list[str | None]
    ) -> None:
        """Give the results of a node's bodies the node's own names."""
        if any(len(body) < len(node.output) for body in bodies):
            raise InvalidGraph(f"a {quote(node.op_type)} of the model has more outputs than its body gives")
        for name, *sources in zip(node.output, *bodies, strict=False):
            if name:
                self.kinds.update(kind := self.common_kind(own := self.define(scope, name), sources))
                for part, *parts in zip(self.parts(own), *map(self.parts, sources), strict=True):
                    self.emit(scope, op, [*leading, *parts], [part], hidden=bool(kind))

    def emit(
        self,
        scope: Scope,
        op: str,
        inputs: Sequence[Any],
        outputs: Sequence[str | None],
        *,
        attrs: Mapping[str, Any] | None = None,
        hidden: bool = False,
        has_several: bool = False,
    ) -> None:
        options = {
            "attrs": attrs,
            "outputs": list(outputs) if has_several or len(outputs) > 1 else None,
            "when": scope.when,
            "hidden": hidden or scope.depth > 0,
        }
        node = {"name": next(filter(None, outputs), ""), "op": op, "inputs": list(inputs)}
        self.nodes.append(node | {field: value for field, value in options.items() if value})

    def define(self, scope: Scope, name: str) -> str:
        """Only the main graph's names are sure to be unique."""
        if scope.depth:
            scope.names[name] = name = self.fresh(name)
        return name

    def fresh(self, name: str) -> str:
        return f"{name} (inner {next(self._numbers)})"

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.type == _KINDS.TENSOR:
            return self._tensor(attribute.t)
        if attribute.type == _KINDS.STRING:
            return attribute.s.decode(errors="replace")
        if attribute.type == _KINDS.STRINGS:
            return [each.decode(errors="replace") for each in attribute.strings]
        if attribute.type == _KINDS.TYPE_PROTO:
            return attribute.tp.tensor_type.elem_type or attribute.tp.sequence_type.elem_type.tensor_type.elem_type
        if attribute.type not in (_KINDS.INT, _KINDS.INTS, _KINDS.FLOAT, _KINDS.FLOATS):
            raise InvalidGraph(f"the model's attribute {quote(attribute.name)} is not a number, a string or a tensor")
        return onnx.helper.get_attribute_value(attribute)

    def _tensor(self, tensor: onnx.TensorProto) -> dict[str, Any]:
        try:
            if entries := external_entries(tensor):
                data = self._external(tensor, entries)
            elif tensor.data_type in PACKED_BY_CODE:
                data = tensor.raw_data or bytes(tensor.int32_data[:])  # Each of these holds one byte.
            else:
                data = tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes()
            self._nbytes += len(data)  # A function's tensors are repeated at each call of it.
            self._limits.enforce(
                "max_body_bytes", self._nbytes - self._given, "repeated tensors would take {} bytes more"
            )
            if tensor.data_type in PACKED_BY_CODE:
                return {"dtype": "uint8", "shape": [_size_in_bytes(tensor)], "data": data}
            return {"dtype": DTYPE_BY_CODE[tensor.data_type].value, "shape": list(tensor.dims), "data": data}
        except (ValueError, TypeError, OverflowError, KeyError):
            raise InvalidTensor(f"the data of the model's tensor {quote(tensor.name)} is damaged") from None

    def _external(self, tensor: onnx.TensorProto, entries: Mapping[str, str]) -> Buffer:
        file, start = self._files[entries["location"]], int(entries.get("offset", 0))
        stop = start + (int(entries.get("length", 0)) or _size_in_bytes(tensor))
        if not 0 <= start <= stop <= len(file):
            raise InvalidTensor(
                f"the tensor {quote(tensor.name)} lies outside the {len(file):,} bytes of the file "
                f"{quote(entries['location'])}, which may be cut short or of another model"
            )
        return mapped.copy_if_small(file[start:stop])


def _size_in_bytes(tensor: onnx.TensorProto) -> int:
    count, packed = prod(tensor.dims), PACKED_BY_CODE.get(tensor.data_type)
    return packed.bytes_for(count) if packed else count * DTYPE_BY_CODE[tensor.data_type].itemsize


def shape_of(value: onnx.ValueInfoProto) -> Shape | None:
    kind = value.type.tensor_type
    sizes = (max(axis.dim_value, UNKNOWN) if axis.HasField("dim_value") else UNKNOWN for axis in kind.shape.dim)
    return tuple(sizes) if kind.HasField("shape") else None


def _declared(value: onnx.ValueInfoProto) -> dict[str, Any]:
    shape = shape_of(value)
    sizes = None if shape is None else [None if size == UNKNOWN else size for size in shape]
    return {"dtype": DTYPE_BY_CODE[value.type.tensor_type.elem_type].value, "shape": sizes}
