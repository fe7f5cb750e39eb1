"""A model's tensors of types that are no dtype here. They stay bytes, and only some operands may read them."""

from collections.abc import Iterator

import onnx

from tensorops.ops.dialects.onnx.packed import PACKED_BY_CODE
from tensorops.ops.importers.onnx.parsing import nodes_within

READERS = {
    "onnx.Cast": (0,),
    "onnx.CastLike": (0,),
    "onnx.DequantizeLinear": (0, 1, 2),
    "ort.DequantizeLinear": (0, 2),
    "ort.GatherBlockQuantized": (0, 3),
}
"""The operands that mean the same in the wider dtype that such a tensor is unpacked to."""


def packed_constant(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """Its tensor, if it is a Constant of such a type."""
    is_constant = node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1
    return node.attribute[0].t if is_constant and node.attribute[0].t.data_type in PACKED_BY_CODE else None


def packed_tensors(model: onnx.ModelProto) -> dict[str, int]:
    """The type of each, by its name."""
    tensors = [(tensor.name, tensor) for graph in graphs_of(model) for tensor in graph.initializer]
    tensors += [(node.output[0], tensor) for node in nodes_of(model) if (tensor := packed_constant(node))]
    return {name: tensor.data_type for name, tensor in tensors if tensor.data_type in PACKED_BY_CODE}


def graphs_of(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(each.g for node in nodes_of(model) for each in node.attribute if each.HasField("g"))]


def nodes_of(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return nodes_within(node for body in (model.graph, *model.functions) for node in body.node)
