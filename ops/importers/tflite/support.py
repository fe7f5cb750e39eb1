"""Which op stands for each operator, and what a file needs that there is none for."""

from collections.abc import Iterator
from math import isclose

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.catalogue import OPS
from tensorops.ops.importers.tflite.contents import Operator, Subgraph, Tensor
from tensorops.ops.op import Op, Role
from tensorops.schemas.dtypes import DType
from tensorops.schemas.messages import clip

_RENAMED = {"PADV2": "pad", "SELECT": "select@2.4"}
_RELUS = ("RELU", "RELU6", "RELU_N1_TO_1")
_COPYING = (
    *("RESHAPE", "TRANSPOSE", "BROADCAST_TO", "STRIDED_SLICE", "CONCATENATION", "PAD", "PADV2", "SELECT", "SELECT_V2"),
    *("MAXIMUM", "MINIMUM", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
)
"""These work on the stored integers, which must therefore mean the same in all their tensors."""
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}  # of the filter
_NOT_ATTRS = {
    "new_shape",  # It becomes an operand.
    "depth_multiplier",  # LiteRT takes it from the shapes,
    "in_data_type",  # and this from the tensor.
    "pot_scale_int16",  # Only quantised int16 heeds it, and there it is an attr.
    "quantized_bias_type",  # Only a layer on int16 heeds it, which is refused.
}
_MOST_BIAS_ERROR = 0.02  # of the result's scale, in LiteRT's own check


def op_for(operator: Operator) -> Op | None:
    check_cancelled()
    name = _RENAMED.get(operator.kind, operator.kind.lower())
    special = OPS.get(f"tflite.quantized_{'relu' if operator.kind in _RELUS else name}")
    is_quantized = any(each and each.scales for each in (*operator.inputs, *operator.outputs))
    return special if special and is_quantized else OPS.get(f"tflite.{name}")


def missing_for(graph: Subgraph) -> set[str]:
    missing = {need for operator in graph.operators for need in _of_operator(operator)}
    return missing | graph.unread | {f"the dtype {each.type}" for each in graph.tensors.values() if not each.has_dtype}


def _of_operator(operator: Operator) -> Iterator[str]:
    kind, op = clip(operator.kind), op_for(operator)
    if op is None or len(operator.outputs) != 1:
        yield f"the operator {kind}"
        return
    yield from (f"{kind} with {field}" for field in operator.unread)
    for name, value in operator.options.items():
        if value and name not in op.attr_names and name not in _NOT_ATTRS:
            yield f"{kind} with the option {name}"
    values = []
    for operand, tensor in zip(
        [*op.operands, *[op.operands[-1]] * len(operator.inputs)], operator.inputs, strict=False
    ):
        if tensor and tensor.has_dtype and operand.role is not Role.CONSTANT:
            values.append(tensor)
            if tensor.dtype not in operand.dtypes:
                yield f"{kind} on {tensor.dtype}"
    if quantized := [each for each in (*values, *operator.outputs) if each.scales and each.has_dtype]:
        yield from (f"{kind} {need}" for need in _of_quantization(operator, op, quantized))


def _of_quantization(operator: Operator, op: Op, quantized: list[Tensor]) -> Iterator[str]:
    (result,) = operator.outputs
    if operator.kind in _COPYING:
        if not all(_mean_the_same(each, quantized[0]) for each in quantized):
            yield "between different scales or zero points"
    elif not any(attr.endswith("_scale") for attr in op.attr_names):
        yield "on quantised tensors"
    if operator.kind not in ("QUANTIZE", "DEQUANTIZE") and any(len(set(each.zero_points)) > 1 for each in quantized):
        yield "with a zero point for each channel"
    if operator.kind == "SOFTMAX" and result in quantized:
        has_usual_scale = all(isclose(scale, 1 / 256, rel_tol=1e-3) for scale in result.scales)
        if not has_usual_scale or result.zero_points[0] != result.dtype.bounds[0]:
            yield "to another scale than 1/256, or another zero point than the lowest value"
    if operator.kind in _CHANNEL_AXES:
        yield from _of_layer(operator, *[*operator.inputs, None, None, None][:3])


def _of_layer(operator: Operator, x: Tensor | None, weights: Tensor | None, bias: Tensor | None) -> Iterator[str]:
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
