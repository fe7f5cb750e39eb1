"""Which op stands for each of a model's nodes, and what a model needs that there is not."""

from collections.abc import Container, Iterable, Iterator
from typing import TypeAlias

import onnx

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.catalogue import OPS
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.ops.dialects.onnx.packed import PACKED_BY_CODE
from tensorops.ops.importers.onnx.packed import READERS, graphs_of, nodes_of, packed_constant, packed_tensors
from tensorops.ops.importers.onnx.parsing import external_entries, nodes_within, tensors_within
from tensorops.ops.importers.refusals import counted
from tensorops.ops.op import Op
from tensorops.schemas.messages import clip, quote

Functions: TypeAlias = dict[tuple[str, str, str], onnx.FunctionProto]

OPSETS = range(7, 30)
"""Those whose every change to our operators is known here. The installed `onnx` is never asked, as it may differ."""

LOOPS = {
    "Loop": {"body"},
    "Scan": {
        "body",
        "num_scan_inputs",
        "directions",
        *(f"scan_{a}_{b}" for a in ("input", "output") for b in ("axes", "directions")),
    },
}
"""With their attributes. They become the op `loop`."""

_DEFAULT_DOMAINS = ("", "ai.onnx")
_OTHER_DOMAINS = {"com.microsoft": "ort", "ai.onnx.ml": "onnxml"}
"""The dialect of each. Their operators have never changed their meaning."""
_LAID_OUT = ("com.microsoft.nchwc.", "com.microsoft.Nhwc", "com.microsoft.QLinearConv")
"""What onnxruntime writes for one processor."""
_OTHER_VERSIONS = {
    "BatchNormalization": (range(14), "@9"),
    "Clip": (range(11), "@6"),
    "DFT": (range(20), "@17"),
    "Dropout": (range(10), "@7"),
    "GridSample": (range(20), "@16"),
    "HammingWindow": (range(29, OPSETS.stop), "@29"),
    "Hardmax": (range(13), "@11"),
    "LogSoftmax": (range(13), "@11"),
    "Pad": (range(11), "@2"),
    "Resize": (range(11), "@10"),
    "RoiAlign": (range(16), "@10"),
    "Softmax": (range(13), "@11"),
}
"""The opsets in which an operator means something else than our plain op, and our version for those."""
_OLDEST_RULES = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"), 7),
    **dict.fromkeys(("AveragePool", "BatchNormalization", "Dropout", "Gemm", "PRelu", "Upsample"), 7),
    **{"RNN": 7, "GRU": 7, "LSTM": 7},
    **dict.fromkeys(("Cast", "Clip", "Selu", "Tile"), 6),
    **{"Concat": 4, "GlobalLpPool": 2, "LpPool": 2, "Pad": 2, "Reshape": 5, "Split": 2},
}
"""The first opset in which an operator has rules that we follow, if that is not the first of all."""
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
    if "@" in str(node.op_type):
        return None
    if node.domain not in _DEFAULT_DOMAINS:
        return OPS.get(f"{_OTHER_DOMAINS.get(node.domain)}.{node.op_type}")
    if node.op_type == "SimplifiedLayerNormalization":  # onnxruntime adds it to the default domain.
        return OPS[f"ort.{node.op_type}"]
    opsets, version = _OTHER_VERSIONS.get(node.op_type, ((), ""))
    is_inference = node.op_type == "BatchNormalization" and not any(node.output[1:])
    return OPS.get(f"onnx.{node.op_type}{version * (opset in opsets and not is_inference)}")


def missing_for(model: onnx.ModelProto, files: Container[str]) -> set[str]:
    named = {entries["location"] for entries in map(external_entries, tensors_within(model)) if entries}
    missing = {f"the external data file {quote(name)}, as a part of that name" for name in named if name not in files}
    codes = {tensor.data_type for tensor in tensors_within(model)}
    missing.update(problem for code in codes - PACKED_BY_CODE.keys() for problem in _for_dtype(code))
    missing.update(_for_packed(model) if codes & PACKED_BY_CODE.keys() else ())
    for value in model.graph.input:
        if value.type.HasField("tensor_type"):
            missing.update(_for_dtype(value.type.tensor_type.elem_type))
        else:
            missing.add(f"the input {quote(value.name)}, which is not a tensor")
    return missing | counted(_for_nodes(model))


def _for_nodes(model: onnx.ModelProto) -> Iterator[tuple[str, Iterator[str]]]:
    functions = functions_of(model)
    unvisited, bodies = set(functions), [(model.graph.node, opset_of(model.opset_import))]
    for nodes, opset in bodies:
        for node in nodes_within(nodes):
            check_cancelled()
            if (function := function_for(node, functions)) is None:
                yield node.name or next(iter(node.output), ""), _for_node(node, opset)
            elif (key := (function.domain, function.name, function.overload)) in unvisited:
                unvisited.remove(key)
                bodies.append((function.node, opset_of(function.opset_import)))


def _for_node(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    op, of_a_loop = op_for(node, opset), LOOPS.get(node.op_type, ()) if node.domain in _DEFAULT_DOMAINS else ()
    if not (op or of_a_loop):
        name, remedy = (
            f"{node.domain}.{node.op_type}".lstrip("."),
            ", which optimising at ORT_ENABLE_EXTENDED would not write",
        )
        yield f"the operator {clip(name)}{remedy * name.startswith(_LAID_OUT)}"
        return
    if node.domain in _DEFAULT_DOMAINS and not _OLDEST_RULES.get(node.op_type, 1) <= opset < OPSETS.stop:
        yield f"{node.op_type} of opset {opset} (use opset {OPSETS[0]} to {OPSETS[-1]})"
        return
    if len({attribute.name for attribute in node.attribute}) < len(node.attribute):
        yield f"an attribute that a {node.op_type} has twice"
    if op and op.dialect == "ort" and not op.operands[-1].variadic and any(node.input[len(op.operands) :]):
        yield f"the inputs of {node.op_type} after {op.operands[-1].name}"
    for attribute in node.attribute:
        name = op.aliases.get(attribute.name, attribute.name) if op else attribute.name
        if name not in ((*op.attr_names, *op.by_name, *_BRANCHES * (node.op_type == "If")) if op else of_a_loop):
            yield f"the attribute {quote(name)} of {node.op_type}"
        elif name in _DTYPE_ATTRS and attribute.type == _KINDS.INT and attribute.i:
            yield from _for_dtype(attribute.i)
        elif attribute.g.sparse_initializer:
            yield "sparse initializers in a branch or a loop"


def _for_packed(model: onnx.ModelProto) -> Iterator[str]:
    codes, functions = packed_tensors(model), functions_of(model)
    outputs = [value.name for graph in graphs_of(model) for value in graph.output]
    for name in codes.keys() & {*outputs, *(name for function in model.functions for name in function.output)}:
        yield f"the dtype {dtype_name(codes[name])} as an output"
    for node in nodes_of(model):
        op = None if function_for(node, functions) else op_for(node, OPSETS[-1])
        places = READERS.get(op.name, ()) if op else ()
        found = [codes[name] for place, name in enumerate(node.input) if name in codes and place not in places]
        found += [] if op and packed_constant(node) else [each.t.data_type for each in node.attribute]
        for code in PACKED_BY_CODE.keys() & set(found):
            yield f"the dtype {dtype_name(code)} in {clip(node.op_type)} (it can only be dequantised or cast)"


def _for_dtype(code: int) -> Iterator[str]:
    if code not in DTYPE_BY_CODE:
        yield f"the dtype {dtype_name(code)}"


def dtype_name(code: int) -> str:
    return next((name for name, number in onnx.TensorProto.DataType.items() if number == code), str(code))
