"""A .tflite flatbuffer as a program's definition, with one node for each operator of a signature's subgraph."""

from typing import Any

from tensorops.ops.importers.declarations import Declaration, require_as_declared
from tensorops.ops.importers.flatbuffer import File
from tensorops.ops.importers.outputs import distinct_outputs
from tensorops.ops.importers.refusals import reading_flatbuffer, require_nothing_missing
from tensorops.ops.importers.tflite.contents import Model, Subgraph, Tensor
from tensorops.ops.importers.tflite.flattening import Flattener
from tensorops.ops.importers.tflite.nodes import constant_node, operator_node, values_of
from tensorops.ops.importers.tflite.support import STRUCTURAL, missing_for
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import TFLITE, media_type_of
from tensorops.schemas.tensors import UNKNOWN


def definition_of(content: Buffer, limits: Limits, signature: str | None = None) -> dict[str, Any]:
    """Inputs and outputs have their tensors' names and the subgraph's order. The signature's names are aliases.

    Variables follow the inputs, and their new values the outputs.
    """
    with reading_flatbuffer("TFLite"):
        if media_type_of(content) != TFLITE:
            raise ValueError("no identifier")
        model = Model(File(content), signature, limits)
    require_nothing_missing(missing_for(model))
    graph, flat = model.main, Flattener(model, limits)
    constants = [each for inlined in flat.inlined for each in _constants(inlined)]
    limits.enforce_program_nodes(len(flat.nodes) + len(constants) + len(graph.outputs) // 2)
    for inlined in flat.inlined:
        _require_as_declared(inlined, limits, is_main=inlined is graph)
    tensors = {each.name: each for each in graph.tensors.values()} | flat.new_values
    sources, copies = distinct_outputs((each.name for each in graph.outputs), model.names)
    sources |= {each.name: each.name for each in model.signature["outputs"].values()}  # It may have further ones.
    sources |= {name: name for name in flat.new_values}
    outputs = [tensors[source]._replace(name=name) for name, source in sources.items()]
    ports = (*graph.inputs, *flat.variables.values(), *outputs)
    definition = {
        "inputs": {each.name: _declared_input(each) for each in graph.inputs}
        | {name: values_of(first) for name, first in flat.variables.items()},
        "nodes": [*map(constant_node, constants), *flat.nodes, *copies],
        "outputs": list(sources),
        "described": {name: _declared_input(first) for name, first in flat.variables.items()},
        "quantization": {each.name: each.quantization for each in ports if each.scales},
    }
    aliases = {side: {alias: each.name for alias, each in named.items()} for side, named in model.signature.items()}
    return definition | ({"aliases": aliases} if any(aliases.values()) else {})


def _declared_input(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype.value, "shape": [None if size == UNKNOWN else size for size in tensor.sizes]}


def _constants(graph: Subgraph) -> list[Tensor]:
    varying = {each.name for each in graph.inputs} | {each.name for op in graph.operators for each in op.outputs}
    stored = (each for each in graph.tensors.values() if each.data is not None and each.has_dtype)
    return [each for each in stored if each.name not in varying and not each.is_variable]


def _require_as_declared(graph: Subgraph, limits: Limits, *, is_main: bool) -> None:
    """What comes from another subgraph or from a variable counts as an input."""
    tensors, constants = [each for each in graph.tensors.values() if each.has_dtype], _constants(graph)
    given = [*graph.inputs, *(each for op in graph.operators if op.kind in STRUCTURAL for each in op.outputs)]
    inputs = {each.name: None for each in (*given, *(each for each in tensors if each.is_variable)) if each.has_dtype}
    nodes = [
        *map(constant_node, constants),
        *(operator_node(op) for op in graph.operators if op.kind not in STRUCTURAL),
    ]
    declared = {each.name: Declaration(each.dtype, each.sizes if each.has_rank else None) for each in tensors}
    declared |= {each.name: Declaration(each.dtype, each.shape) for each in constants}
    declared |= {each.name: Declaration(each.dtype, each.sizes) for each in graph.inputs if is_main}
    if names := [*inputs, *(node["name"] for node in nodes)]:
        require_as_declared({"inputs": inputs, "nodes": nodes, "outputs": names[:1]}, declared, limits)
