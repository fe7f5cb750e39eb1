"""A .tflite flatbuffer as a program's definition, with one node for each operator of a signature's subgraph."""

from typing import Any

from tensorops.ops.importers.declarations import Declaration, require_as_declared
from tensorops.ops.importers.flatbuffer import File
from tensorops.ops.importers.outputs import distinct_outputs
from tensorops.ops.importers.refusals import reading_flatbuffer, require_nothing_missing
from tensorops.ops.importers.tflite.contents import Operator, Subgraph, Tensor
from tensorops.ops.importers.tflite.support import missing_for, op_for
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import TFLITE, media_type_of
from tensorops.schemas.tensors import UNKNOWN


def definition_of(model: Buffer, limits: Limits, signature: str | None = None) -> dict[str, Any]:
    """Inputs and outputs have their tensors' names and the subgraph's order. The signature's names are aliases."""
    with reading_flatbuffer("TFLite"):
        if media_type_of(model) != TFLITE:
            raise ValueError("no identifier")
        graph = Subgraph(File(model), signature)
    require_nothing_missing(missing_for(graph))
    results = [operator.outputs[0] for operator in graph.operators]
    variable = {each.name for each in (*graph.inputs, *results)}
    constants = [each for each in graph.tensors.values() if each.data is not None and each.name not in variable]
    limits.enforce_program_nodes(len(results) + len(constants) + len(graph.outputs) // 2)
    tensors = {each.name: each for each in graph.tensors.values()}
    sources, copies = distinct_outputs((each.name for each in graph.outputs), tensors)
    sources |= {each.name: each.name for each in graph.signature["outputs"].values()}  # It may have further ones.
    outputs = [tensors[source]._replace(name=name) for name, source in sources.items()]
    definition = {
        "inputs": {each.name: _declared_input(each) for each in graph.inputs},
        "nodes": [*map(_constant, constants), *map(_node, graph.operators), *copies],
        "outputs": list(sources),
        "quantization": {each.name: each.quantization for each in (*graph.inputs, *outputs) if each.scales},
    }
    declared = {each.name: Declaration(each.dtype, each.sizes if each.has_rank else None) for each in outputs + results}
    declared |= {each.name: Declaration(each.dtype, each.shape) for each in constants}
    declared |= {each.name: Declaration(each.dtype, each.sizes) for each in graph.inputs}
    require_as_declared(definition, declared, limits)
    aliases = {side: {alias: each.name for alias, each in named.items()} for side, named in graph.signature.items()}
    return definition | ({"aliases": aliases} if any(aliases.values()) else {})


def _declared_input(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype.value, "shape": [None if size == UNKNOWN else size for size in tensor.sizes]}


def _constant(tensor: Tensor) -> dict[str, Any]:
    values = {"dtype": tensor.dtype.value, "shape": list(tensor.shape), "data": tensor.data}
    return {"name": tensor.name, "op": "onnx.Constant", "inputs": [values], "hidden": True}


def _node(operator: Operator) -> dict[str, Any]:
    op, (result,) = op_for(operator), operator.outputs
    assert op is not None
    facts = operator.options | {"out_data_type": result.dtype.value, "activation": operator.kind}
    for role, tensor in [*zip(op.by_name, operator.inputs, strict=False), ("output", result)]:
        if tensor and tensor.scales:
            points = tensor.zero_points if len(set(tensor.zero_points)) > 1 else tensor.zero_points[0]
            facts |= {f"{role}_scale": tensor.quantization["scale"], f"{role}_zero_point": points}
            facts.setdefault("quantized_dimension", tensor.axis)
    inputs: list[Any] = [tensor and tensor.name for tensor in operator.inputs]
    if operator.kind == "RESHAPE":
        inputs[1:2] = [_new_shape(operator)]
    attrs = {attr: facts[attr] for attr in op.attr_names if attr in facts}
    return {"name": result.name, "op": op.name, "inputs": inputs, "attrs": attrs}


def _new_shape(operator: Operator) -> str | dict[str, Any]:
    """An operand wins if it is a vector of int32. Older models have an option, in which [0] is a scalar's shape."""
    operand, option = operator.inputs[1] if operator.inputs[1:] else None, operator.options["new_shape"]
    if operand and len(operand.shape) == 1 and (operand.dtype is DType.INT32 or not option):
        return operand.name
    return {"dtype": "int32", "data": [] if option == [0] else option or list(operator.outputs[0].shape)}
