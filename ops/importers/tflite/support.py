"""Which op stands for each operator, and what a file needs that there is none for."""

from collections import Counter
from collections.abc import Iterator
from math import isclose

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.catalogue import OPS
from tensorops.ops.importers.refusals import counted
from tensorops.ops.importers.tflite import schema
from tensorops.ops.importers.tflite.contents import LSTM, Model, Operator, Subgraph, Tensor
from tensorops.ops.op import Op, Role
from tensorops.schemas.dtypes import DType
from tensorops.schemas.messages import clip

STRUCTURAL = ("IF", "WHILE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
"""These shape the program, and are no ops."""
_RENAMED = {"PADV2": "tflite.pad", "SELECT": "tflite.select@2.4", "DENSIFY": "onnx.Identity"}
_RELUS = ("RELU", "RELU6", "RELU_N1_TO_1")
_COPYING = (
    *("RESHAPE", "TRANSPOSE", "BROADCAST_TO", "STRIDED_SLICE", "CONCATENATION", "PAD", "PADV2", "SELECT", "SELECT_V2"),
    *("SQUEEZE", "EXPAND_DIMS", "PACK", "UNPACK", "SPLIT", "SPLIT_V", "SLICE", "TILE", "FILL", "REVERSE_V2", "DENSIFY"),
    *("MIRROR_PAD", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE", "TOPK_V2", "REDUCE_MAX"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "RESIZE_NEAREST_NEIGHBOR"),
    *("REDUCE_MIN", "MAXIMUM", "MINIMUM", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"),
    *("SHAPE", "ARG_MAX", "ARG_MIN"),
)
"""These work on the stored integers, which must therefore mean the same in all their tensors."""
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}  # of the filter
_LSTM_PLACES = (*range(9), *range(12, 16), 18, 19)  # The others are peepholes, a projection and layer normalisation.
_NOT_ATTRS = {
    "new_shape",  # It becomes an operand.
    *("new_height", "new_width"),  # LiteRT takes these from an operand,
    *("depth_multiplier", "values_count"),  # these from the shapes,
    "in_data_type",  # and this from the tensor.
    "pot_scale_int16",  # Only quantised int16 heeds it, and there it is an attr.
    "quantized_bias_type",  # Only a layer on int16 heeds it, and there it must be what the op goes by.
}
_MOST_BIAS_ERROR = 0.02  # of the result's scale, in LiteRT's own check


def op_for(operator: Operator) -> Op | None:
    check_cancelled()
    name = operator.kind.lower()
    special = OPS.get(f"tflite.quantized_{'relu' if operator.kind in _RELUS else name}")
    is_quantized = any(each and each.scales for each in (*operator.inputs, *operator.outputs))
    return special if special and is_quantized else OPS.get(_RENAMED.get(operator.kind, f"tflite.{name}"))


def runs(kind: str) -> bool:
    return kind in STRUCTURAL or _RENAMED.get(kind, f"tflite.{kind.lower()}") in OPS


def operands_of(operator: Operator) -> list[Tensor | None]:
    """In the op's order."""
    if operator.kind == LSTM:
        return [operator.inputs[place] for place in _LSTM_PLACES if place < len(operator.inputs)]
    return operator.inputs


def states_of(operator: Operator) -> list[Tensor | None]:
    """The operands that it changes in place."""
    return operands_of(operator)[{LSTM: 13, "SVDF": 4}.get(operator.kind, len(operator.inputs)) :]


def missing_for(model: Model) -> set[str]:
    missing = {need for graph in model.subgraphs.values() for need in _of_subgraph(graph, model)}
    operators = (each for graph in model.subgraphs.values() for each in graph.operators if each.kind not in STRUCTURAL)
    by_node = ((next((result.name for result in each.outputs), ""), _of_operator(each)) for each in operators)
    return missing | model.unread | counted(by_node)


def _of_subgraph(graph: Subgraph, model: Model) -> Iterator[str]:
    is_main = graph is model.main
    computed = [*graph.inputs, *graph.outputs, *model.signature["outputs"].values()] if is_main else []
    for operator in graph.operators:
        yield from (f"{clip(operator.kind)} with {field}" for field in operator.unread)
        if operator.kind not in STRUCTURAL:
            computed += filter(None, (*operator.inputs, *operator.outputs))
    others = [each for each in graph.tensors.values() if each.type != "RESOURCE"]
    yield from (f"the dtype {each.type}" for each in (*computed, *others) if not each.has_dtype)
    states = {each.name for operator in graph.operators for each in states_of(operator) if each and is_main}
    uses = Counter(each.name for operator in graph.operators for each in (*operator.inputs, *operator.outputs) if each)
    uses.update(each.name for each in graph.outputs)
    if any(each.is_variable and (each.name not in states or uses[each.name] > 1) for each in others):
        yield "variable tensors, other than as the state of one operator of the main subgraph"


def _of_operator(operator: Operator) -> Iterator[str]:
    kind, op = clip(operator.kind), op_for(operator)
    if op is None or not operator.outputs or len(operator.outputs) != len(op.outputs or operator.outputs):
        yield f"the operator {kind}"
        return
    for name, value in operator.options.items():
        if value and name not in op.attr_names and name not in _NOT_ATTRS:
            yield f"{kind} with the option {name}"
    if not all(each and each.is_variable for each in states_of(operator)):
        yield f"{kind} with a state that is no variable"
    given = operands_of(operator)
    if operator.kind == LSTM and not sum(map(bool, operator.inputs)) == sum(map(bool, given)) == len(_LSTM_PLACES):
        yield f"{kind} with peepholes, a projection or layer normalisation, or without an input gate"
    if any(each and each.is_sparse and each.scales for each in given) and kind != "DENSIFY":
        yield f"{kind} on quantised sparse tensors"
    values = []
    for operand, tensor in zip([*op.operands, *[op.operands[-1]] * len(given)], given, strict=False):
        if tensor and tensor.has_dtype:
            values += [tensor] * (operand.role is Role.VALUE)
            if tensor.dtype not in operand.dtypes and operand.role is not Role.CONSTANT:
                yield f"{kind} on {tensor.dtype}"
    if quantized := [each for each in (*values, *operator.outputs) if each.scales and each.has_dtype]:
        yield from (f"{kind} {need}" for need in _of_quantization(operator, op, quantized))


def _of_quantization(operator: Operator, op: Op, quantized: list[Tensor]) -> Iterator[str]:
    kind, result, first = operator.kind, operator.outputs[0], quantized[0]
    if kind in _COPYING:
        if not all(_mean_the_same(each, first) for each in quantized):
            yield "between different scales or zero points"
    elif not any(attr.endswith("_scale") for attr in op.attr_names):
        yield "on quantised tensors"
    if kind not in ("QUANTIZE", "DEQUANTIZE") and any(len(set(each.zero_points)) > 1 for each in quantized):
        yield "with a zero point for each channel"
    if kind == LSTM and any(len(set(each.scales)) > 1 for each in quantized):
        yield "with a scale for each channel"
    if kind == "SOFTMAX" and result in quantized:
        low, high = (0, 2**15 - 1) if first.dtype is DType.INT16 else result.dtype.bounds
        if result.zero_points[0] != low or not isclose(result.scales[0] * (high - low + 1), 1, rel_tol=1e-3):
            yield f"to another scale than 1/{high - low + 1}, or another zero point than {low}"
    if kind == "EMBEDDING_LOOKUP" and not result.scales and (first.zero_points[0] or (first.scales[1:] and first.axis)):
        yield "with a zero point, or with scales that are not for its rows"
    if kind in (LSTM, "SVDF") and any(each and each.scales and each.zero_points[0] for each in _symmetric(operator)):
        yield "with a zero point for its weights, biases or cell"
    if kind in _CHANNEL_AXES:
        named = dict(zip(op.by_name, operator.inputs, strict=False))
        yield from _of_layer(operator, *map(named.get, ("input", "filter", "bias")))


def _symmetric(operator: Operator) -> list[Tensor | None]:
    given = operands_of(operator)
    return [*given[1:13], *given[14:]] if operator.kind == LSTM else given[1:4]


def _of_layer(operator: Operator, x: Tensor | None, weights: Tensor | None, bias: Tensor | None) -> Iterator[str]:
    stated = operator.options.get("quantized_bias_type")
    if x and x.type == "INT16" and stated and schema.TYPES[stated] != (bias.type if bias else "INT64"):
        yield "with a quantized_bias_type that is not that of a bias"
    if weights and len(weights.scales) > 1 and weights.axis != _CHANNEL_AXES[operator.kind]:
        yield f"with scales along axis {weights.axis} of its filter"
    if bias and bias.scales and any(bias.zero_points):
        yield "with a zero point for its bias"
    scales = [each.scales[0] for each in (x, weights, bias, *operator.outputs) if each and len(each.scales) == 1]
    # LiteRT checks this only in its kernels for one scale. The others add the bias as it is stored, and so do we.
    if x and len(scales) == 4 and (x.type == DType.UINT8.name or operator.kind == "FULLY_CONNECTED"):
        before, by_filter, by_bias, after = scales
        if abs(before * by_filter - by_bias) > _MOST_BIAS_ERROR * after:
            yield "with a bias whose scale is not the input's times the filter's"


def _mean_the_same(a: Tensor, b: Tensor) -> bool:
    """Whether going from one's scale to the other's would move no value by a quarter of a step."""
    if a.zero_points != b.zero_points or (len(a.scales) > 1 and a.axis != b.axis):
        return False
    return all(isclose(*pair, rel_tol=2.0 ** -(a.dtype.bits + 2)) for pair in zip(a.scales, b.scales, strict=True))
