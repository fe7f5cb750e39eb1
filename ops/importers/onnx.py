"""An ONNX model as a program definition, so that it is stored, checked and run like any other."""

from typing import Any

import onnx
from google.protobuf.message import DecodeError

from tensorops.ops.catalogue import OPS
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.schemas.errors import InvalidGraph, InvalidTensor, MalformedBody
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import clip, quote

_OPSETS = range(7, 27)  # Before 7, ONNX had other rules for broadcasting.
_DEFAULT_DOMAINS = ("", "ai.onnx")
_REDEFINED_IN_13 = ("Softmax", "LogSoftmax", "Hardmax")


def definition_of(content: bytes, limits: Limits) -> dict[str, Any]:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise MalformedBody("this is not an ONNX model") from None
    if not model.graph.output:
        raise MalformedBody("this is not an ONNX model, or its graph has no outputs")
    limits.enforce(
        "max_nodes", len(model.graph.node) + len(model.graph.initializer), "the model has {} nodes and initializers"
    )
    importer = _Importer(model)
    definition = importer.definition()
    if importer.missing:
        raise InvalidGraph(f"the model needs what is not supported: {'; '.join(sorted(importer.missing)[:200])}")
    return definition


class _Importer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), default=1)
        self.missing: set[str] = set()

    def definition(self) -> dict[str, Any]:
        graph = self.graph
        if graph.sparse_initializer:
            self.missing.add("sparse initializers")
        initial = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        # An initializer that is also an input is that input's default.
        inputs = {value.name: initial.pop(value.name, None) or self._declared(value) for value in graph.input}
        nodes = [{"name": name, "op": "onnx.Constant", "inputs": [tensor]} for name, tensor in initial.items()]
        nodes += [part for node in graph.node for part in self._nodes(node)]
        return {"inputs": inputs, "nodes": nodes, "outputs": [value.name for value in graph.output]}

    def _nodes(self, node: onnx.NodeProto) -> list[dict[str, Any]]:
        op = f"onnx.{node.op_type}" + "@11" * (self.opset < 13 and node.op_type in _REDEFINED_IN_13)
        if node.domain not in _DEFAULT_DOMAINS or op not in OPS or "@" in node.op_type:
            self.missing.add(f"the operator {clip(f'{node.domain}.{node.op_type}'.lstrip('.'))}")
            return []
        if not self._has_our_rules(node.op_type):
            self.missing.add(f"{node.op_type} of opset {self.opset} (use opset {_OPSETS[0]} to {_OPSETS[-1]})")
        if not node.output:
            return []
        inputs = [name or None for name in node.input]
        attrs = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        if node.op_type == "Split" and not any(inputs[1:]) and "split" not in attrs:
            attrs.setdefault("num_outputs", len(node.output))
        if OPS[op].outputs is not None:
            return [{"name": node.output[0], "op": op, "inputs": inputs, "attrs": attrs}]
        whole = f"{node.output[0]} (all results)"
        return [
            {"name": whole, "op": op, "inputs": inputs, "attrs": attrs},
            *(
                {"name": name, "op": "onnx.Identity", "inputs": [f"{whole}.output_{index}"]}
                for index, name in enumerate(node.output)
                if name
            ),
        ]

    def _has_our_rules(self, op_type: str) -> bool:
        """Another opset will do if it defines this operator as the nearest of ours does."""
        nearest = min(max(self.opset, _OPSETS[0]), _OPSETS[-1])
        if self.opset == nearest:
            return True
        if not (0 < self.opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, self.opset)):
            return False
        return len({onnx.defs.get_schema(op_type, opset).since_version for opset in (self.opset, nearest)}) == 1

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        kinds = onnx.AttributeProto
        if attribute.type == kinds.TENSOR:
            return self._tensor(attribute.t)
        if attribute.type == kinds.STRING:
            return attribute.s.decode(errors="replace")
        if attribute.type not in (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.FLOATS) or attribute.ref_attr_name:
            self.missing.add(
                f"the attribute {quote(attribute.name)}, of type {kinds.AttributeType.Name(attribute.type)}"
            )
            return None
        if attribute.name == "to":
            self._dtype(attribute.i)
        return onnx.helper.get_attribute_value(attribute)

    def _tensor(self, tensor: onnx.TensorProto) -> dict[str, Any] | None:
        if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data:
            self.missing.add(f"external data for {quote(tensor.name)} (save the model as one file)")
            return None
        if (dtype := self._dtype(tensor.data_type)) is None:
            return None
        try:
            return {"dtype": dtype, "shape": list(tensor.dims), "data": onnx.numpy_helper.to_array(tensor).tobytes()}
        except (ValueError, TypeError, OverflowError):
            raise InvalidTensor(f"the data of the model's tensor {quote(tensor.name)} does not fit its shape") from None

    def _declared(self, value: onnx.ValueInfoProto) -> dict[str, Any]:
        if not value.type.HasField("tensor_type"):
            self.missing.add(f"the input {quote(value.name)}, which is not a tensor")
            return {}
        kind = value.type.tensor_type
        sizes = [
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in kind.shape.dim
        ]
        return {"dtype": self._dtype(kind.elem_type), "shape": sizes if kind.HasField("shape") else None}

    def _dtype(self, code: int) -> str | None:
        if code in DTYPE_BY_CODE:
            return DTYPE_BY_CODE[code].value
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        self.missing.add(f"the dtype {names.get(code, code)}")
        return None
