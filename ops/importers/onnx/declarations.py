"""Holding a model's nodes to the dtypes and shapes that its outputs and its `value_info` declare.

Tools that edit a model leave sizes in `value_info` stale, and onnxruntime runs such a model. So sizes count only for
the outputs, and only where no free size enters them. Some also write rank 0 for an unknown shape, or [1] for a scalar.
"""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.checking.checker import Result, check
from tensorops.ops.checking.dry_runs import GUESSES
from tensorops.ops.checking.oracles import GuessingOracle, NeedsData, NotWithoutRunning
from tensorops.ops.devices import Devices
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.ops.graphs.calls import graph_of
from tensorops.ops.graphs.graph import Call
from tensorops.ops.importers.onnx.flattening import shape_of
from tensorops.ops.importers.onnx.packed import packed_constant
from tensorops.ops.importers.onnx.support import dtype_name
from tensorops.ops.ir.value import Value
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import LimitExceeded, OutputMismatch, TensorOpsError, Unprocessable
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import GraphSpec
from tensorops.schemas.tensors import UNKNOWN, Shape, Tensor, show

_TENSOR = ("tensor_type", None)


class _GuessingValues(GuessingOracle):
    """Also makes up the values that decide a shape, so that the dtypes after them can still be told."""

    has_made_up_values = False

    def values_of(self, value: Value) -> Array:
        with contextlib.suppress(NeedsData, NotWithoutRunning):
            return super().values_of(value)
        self.has_made_up_values = True
        return np.broadcast_to(np.array(self.guess == 1, value.dtype.numpy), value.shape)


def require_as_declared(definition: Mapping[str, Any], graph: onnx.GraphProto, limits: Limits) -> None:
    outputs = {value.name for value in graph.output}
    names = outputs.union(name for node in graph.node if not packed_constant(node) for name in node.output if name)
    tensors = (value for value in (*graph.value_info, *graph.output) if value.type.WhichOneof("value") in _TENSOR)
    declared = {value.name: value for value in tensors if value.name in names}
    earlier: dict[str, Shape] = {}
    for results, are_shapes_known in _check_with_guesses(definition, list(declared), limits):
        misfits = {}
        for result in results:
            name, dtype, shape = result.name, result.value.dtype, result.value.shape
            code, stated = declared[name].type.tensor_type.elem_type, shape_of(declared[name])
            if code and DTYPE_BY_CODE.get(code) is not dtype:
                raise _mismatch(result, DTYPE_BY_CODE.get(code) or dtype_name(code), dtype)
            if not (are_shapes_known and stated) or _fits(shape, stated, name in outputs):
                continue
            misfits[name] = shape
            if name in earlier and len(earlier[name]) == len(shape):
                fixed = tuple(
                    size if size == other else UNKNOWN for size, other in zip(shape, earlier[name], strict=True)
                )
                if not _fits(fixed, stated, name in outputs):
                    raise _mismatch(result, show(stated), show(fixed))
        if earlier or not misfits:
            return
        earlier = misfits  # A second guess tells whether the first was to blame.


def _check_with_guesses(
    definition: Mapping[str, Any], names: list[str], limits: Limits
) -> Iterator[tuple[list[Result], bool]]:
    """The named tensors under each guess that suits the model, and whether their shapes rest on nothing else."""
    limits = limits.model_copy(update={"max_nodes": max(limits.max_nodes, 2 * limits.max_program_nodes)})
    read, ports = partial(read_input, limits=limits), definition["inputs"]
    graph, given = graph_of(GraphSpec(nodes=definition["nodes"], outputs=names), list(ports), read, limits)
    given = {**given, **{name: read(port) for name, port in ports.items() if "data" in port}}
    arrays = {name: each.values for name, each in given.items() if isinstance(each, Tensor)}
    free = {name: port for name, port in ports.items() if name not in given}
    devices = Devices(EngineSettings.model_construct(), backend := ReferenceBackend())
    are_ranks_known = all(port["shape"] is not None for port in free.values())
    for guess in GUESSES:
        inputs, oracle = dict(given), _GuessingValues(arrays, backend, limits, guess)
        for name, port in free.items():
            sizes = [None] if port["shape"] is None else port["shape"]
            inputs[name] = Tensor(DType(port["dtype"]), tuple(guess if size is None else size for size in sizes))
        try:
            results = check(Call(graph, inputs), devices, limits, oracle)
        except (Unprocessable, LimitExceeded, NotWithoutRunning):
            continue  # If the guess is not to blame, the program's own check says so.
        yield results, are_ranks_known and not oracle.has_made_up_values


def _fits(shape: Shape, stated: Shape, with_sizes: bool) -> bool:
    if len(shape) != len(stated):
        return (shape, stated) == ((), (1,))
    return not with_sizes or all(a == b or UNKNOWN in (a, b) for a, b in zip(shape, stated, strict=True))


def _mismatch(result: Result, stated: object, found: object) -> TensorOpsError:
    detail = f"the model declares {quote(result.name)} as {stated}, but it is {found}; correct or clear the declaration"
    return result.context.applied_to(OutputMismatch(detail))
