"""A file states each result's dtype and shape. TOSA makes it an error if the operator gives another."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.checking.checker import check
from tensorops.ops.checking.dynamic_shapes import Ahead
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.calls import graph_of
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.importers.tosa.contents import Declared
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.errors import OutputMismatch
from tensorops.schemas.inputs import check_shape, read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import GraphSpec
from tensorops.schemas.tensors import Input, Tensor, show


def require_as_declared(definition: Mapping[str, Any], declared: Mapping[str, Declared], limits: Limits) -> None:
    """Checks every node, and plans and computes nothing."""
    limits = limits.model_copy(update={"max_nodes": max(limits.max_nodes, limits.max_program_nodes)})
    inputs: dict[Name, Input] = {}
    for name in definition["inputs"]:
        check_shape(declared[name].shape, limits)
        inputs[name] = Tensor(declared[name].dtype, declared[name].shape)
    every = [node["name"] for node in definition["nodes"]] or definition["outputs"]
    spec = GraphSpec(nodes=definition["nodes"], outputs=every)
    graph, inline = graph_of(spec, list(definition["inputs"]), partial(read_input, limits=limits), limits)
    arrays = {name: each.values for name, each in inline.items() if isinstance(each, Tensor)}
    backend = ReferenceBackend()
    oracle = Ahead(arrays, backend, limits)
    for result in check(
        Call(graph, {**inputs, **inline}), Devices(EngineSettings.model_construct(), backend), limits, oracle
    ):
        stated, value = declared[result.name], result.value
        if (stated.dtype, stated.shape) != (value.dtype, value.shape):
            with result.context:
                raise OutputMismatch(
                    f"the model declares {quote(result.name)} as {stated.dtype} {show(stated.shape)}, "
                    f"but it is {value.dtype} {show(value.shape)}"
                )
