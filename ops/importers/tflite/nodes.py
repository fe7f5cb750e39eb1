"""One operator or constant as a node, under the names of the file."""

from typing import Any

from tensorops.ops.importers.tflite.contents import LSTM, Operator, Tensor
from tensorops.ops.importers.tflite.support import op_for, operands_of
from tensorops.schemas.dtypes import DType


def values_of(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype.value, "shape": list(tensor.shape), "data": tensor.data}


def constant_node(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "op": "onnx.Constant", "inputs": [values_of(tensor)], "hidden": True}


def operator_node(operator: Operator) -> dict[str, Any]:
    op, operands, result = op_for(operator), operands_of(operator), operator.outputs[0]
    assert op is not None
    facts = operator.options | {"out_data_type": result.dtype.value, "activation": operator.kind}
    roles = [*zip(op.by_name, operands, strict=False), ("output", result)]
    if operator.kind == LSTM:
        roles += [("hidden", each) for each in operator.intermediates[4:5]]
        facts["weight_scales"] = [each.scales[0] for each in operands[1:9] if each and each.scales] or None
    for role, tensor in roles:
        if tensor and tensor.scales:
            points = tensor.zero_points if len(set(tensor.zero_points)) > 1 else tensor.zero_points[0]
            facts |= {f"{role}_scale": tensor.quantization["scale"], f"{role}_zero_point": points}
            facts.setdefault("quantized_dimension", tensor.axis)
    inputs: list[Any] = [tensor and tensor.name for tensor in operands]
    if operator.kind == "RESHAPE":
        inputs[1:2] = [_new_shape(operator)]
    attrs = {attr: facts[attr] for attr in op.attr_names if attr in facts}
    node = {"name": result.name, "op": op.name, "inputs": inputs, "attrs": attrs}
    return node if op.results == ["output"] else node | {"outputs": [each.name for each in operator.outputs]}


def _new_shape(operator: Operator) -> str | dict[str, Any]:
    """An operand wins if it is a vector of int32. Older models have an option, in which [0] is a scalar's shape."""
    operand, option = operator.inputs[1] if operator.inputs[1:] else None, operator.options["new_shape"]
    if operand and len(operand.shape) == 1 and (operand.dtype is DType.INT32 or not option):
        return operand.name
    return {"dtype": "int32", "data": [] if option == [0] else option or list(operator.outputs[0].shape)}
