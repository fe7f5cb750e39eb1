"""Which op stands for each of a model's nodes, and what a model needs that there is not."""

from collections.abc import Container, Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

import onnx

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.catalogue import OPS
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE, OPSET
from tensorops.ops.op import Op
from tensorops.schemas.messages import clip, quote
from tensorops.schemas.onnx_files import external_files, nodes_within, tensors_within

Functions: TypeAlias = dict[tuple[str, str, str], onnx.FunctionProto]

_OLDEST_OPSET = 7  # Before it, ONNX had other rules for broadcasting.
_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDER_VERSIONS = {"Softmax": (13, "@11"), "LogSoftmax": (13, "@11"), "Hardmax": (13, "@11"), "Resize": (11, "@10")}
"""The opset that redefined an operator, and our version for those before it."""
_DTYPE_ATTRS = ("to", "dtype", "output_dtype", "output_datatype")
_BRANCHES = ("then_branch", "else_branch")
_KINDS = onnx.AttributeProto


def opset_of(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return max((entry.version for entry in imports if entry.domain in _DEFAULT_DOMAINS), default=1)


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def function_for(node: onnx.NodeProto, functions: Functions) -> onnx.FunctionProto | None:
    return functions.get((node.domain, node.op_type, node.overload)) if functions else None


def op_for(node: onnx.NodeProto, opset: int) -> Op | None:
    if node.domain not in _DEFAULT_DOMAINS or "@" in str(node.op_type):
        return None
    redefined, version = _OLDER_VERSIONS.get(node.op_type, (0, ""))
    return OPS.get(f"onnx.{node.op_type}{version * (opset < redefined)}")


def missing_for(model: onnx.ModelProto, files: Container[str]) -> set[str]:
    missing = {
        f"the external data file {quote(name)}, as a part of that name"
        for name in external_files(model)
        if name not in files
    }
    missing.update(problem for tensor in tensors_within(model) for problem in _for_dtype(tensor.data_type))
    if model.graph.sparse_initializer:
        missing.add("sparse initializers")
    for value in model.graph.input:
        if value.type.HasField("tensor_type"):
            missing.update(_for_dtype(value.type.tensor_type.elem_type))
        else:
            missing.add(f"the input {quote(value.name)}, which is not a tensor")
    functions = functions_of(model)
    unvisited, bodies = set(functions), [(model.graph.node, opset_of(model.opset_import))]
    for nodes, opset in bodies:
        for node in nodes_within(nodes):
            checkpoint()
            if (function := function_for(node, functions)) is None:
                missing.update(_for_node(node, opset))
            elif (key := (function.domain, function.name, function.overload)) in unvisited:
                unvisited.remove(key)
                bodies.append((function.node, opset_of(function.opset_import)))
    return missing


def _for_node(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    if (op := op_for(node, opset)) is None:
        yield f"the operator {clip(f'{node.domain}.{node.op_type}'.lstrip('.'))}"
        return
    if not _has_our_rules(node.op_type, opset):
        yield f"{node.op_type} of opset {opset} (use opset {_OLDEST_OPSET} to {OPSET})"
        return
    for attribute in node.attribute:
        name = op.aliases.get(attribute.name, attribute.name)
        if not (name in op.attr_names or name in op.by_name or (node.op_type == "If" and name in _BRANCHES)):
            yield f"the attribute {quote(name)} of {node.op_type}"
        elif name in _DTYPE_ATTRS and attribute.type == _KINDS.INT and attribute.i:
            yield from _for_dtype(attribute.i)
        elif attribute.g.sparse_initializer:
            yield "sparse initializers"


@lru_cache(1024)
def _has_our_rules(op_type: str, opset: int) -> bool:
    """Another opset will do if it defines this operator as the nearest of ours does."""
    nearest = min(max(opset, _OLDEST_OPSET), OPSET)
    if opset == nearest:
        return True
    if not (0 < opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset)):
        return False
    return len({onnx.defs.get_schema(op_type, each).since_version for each in (opset, nearest)}) == 1


def _for_dtype(code: int) -> Iterator[str]:
    if code not in DTYPE_BY_CODE:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        yield f"the dtype {names.get(code, code)}"
