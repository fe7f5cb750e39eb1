"""Convolutions, matrix products and pools. Images are `[batch, height, width, channels]`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution
from tensorops.ops.dialects.composites.convolution import Slide, channels_last, channels_second, same_padding
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.arithmetic import (
    Arithmetic,
    by_transpose,
    quantized_batches,
    weights_suit_the_input,
    with_arithmetic,
)
from tensorops.ops.dialects.tflite.common import ACTIVATIONS, IMAGE, Activation, Count, activated, as_layers, pair
from tensorops.ops.dialects.tflite.fixed_point import Rounding, Scale
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, sizes
from tensorops.ops.rules import Arguments, all_same, as_given, rank_of
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

Padding: TypeAlias = Literal["SAME", "VALID"]

WEIGHTED = [
    Operand("input", ACTIVATIONS),
    Operand("filter", ACTIVATIONS),
    Operand("bias", dtypes("float32 int32 int64"), optional=True),
]
FILTERED = {"inputs": [IMAGE, {"dtype": "float32", "data": [[[[1], [-1]]]]}]}
POOLED = {"inputs": [IMAGE], "attrs": {"filter_height": 2, "filter_width": 2}}


def _slides(shape: Sequence[int], padding: Padding, *axes: tuple[int, int, int]) -> list[Slide]:
    """Each of the two axes has a length, a step and a dilation. They are counted with the channels first."""
    slides = []
    for axis, each in enumerate(axes, 2):
        window = Window(axis, *each)
        total = same_padding(window, shape[axis - 1]) if padding == "SAME" else 0
        slides.append(Slide(window, total // 2, total - total // 2))
    return slides


def _convolution(name: str, summary: str, *, is_depthwise: bool) -> None:
    @with_arithmetic
    def lower(
        x: Value,
        weights: Value,
        bias: Value | None,
        *,
        padding: Padding = "SAME",
        stride_h: Count = 1,
        stride_w: Count = 1,
        dilation_h_factor: Count = 1,
        dilation_w_factor: Count = 1,
        rounding: Rounding = "twice",
        **attrs: Any,
    ) -> Value:
        (first, height, width, last), channels = weights.shape, x.shape[3]
        groups, filters = (channels, last) if is_depthwise else (channels // max(last, 1), first)
        if not groups or filters % groups or (first != 1 if is_depthwise else channels % last):
            raise ShapeMismatch(f"a filter of shape {show(weights.shape)} does not suit {channels} channels")
        slides = _slides(x.shape, padding, (height, stride_h, dilation_h_factor), (width, stride_w, dilation_w_factor))
        for (window, before, after), size in zip(slides, x.shape[1:3], strict=True):
            # LiteRT rounds the count of places toward zero, so a filter that is a little too long gives nothing.
            if not (window.length and size and window.span < before + size + after + 2 * window.step):
                raise ShapeMismatch(
                    f"the filter spans {window.span} elements of axis {window.axis - 1}, which has {size}"
                )

        def product(x: Value, weights: Value, dtype: DType) -> Value:
            by_filter = prim.transpose(weights, [3, 0, 1, 2] if is_depthwise else [0, 3, 1, 2])
            return channels_last(convolution.convolve(channels_second(x), by_filter, slides, groups, dtype))

        arithmetic = Arithmetic(rounding=rounding, **attrs)
        in_turn = not is_depthwise and (groups > 1 or len(set(arithmetic.filter_scale or ())) > 1)
        return arithmetic.applied(product, x, weights, bias, is_asymmetric=is_depthwise or in_turn, in_turn=in_turn)

    shape = [rank_of("input", exactly=4), rank_of("filter", exactly=4)]
    as_layers.add(name, WEIGHTED, lower, summary, dtype=weights_suit_the_input, shape=shape, example=FILTERED)


_convolution("conv_2d", "Slide the filters, `[filters, height, width, channels]`, over an image.", is_depthwise=False)
_convolution(
    "depthwise_conv_2d",
    "Slide each channel's own filters, `[1, height, width, channels * multiplier]`, over it.",
    is_depthwise=True,
)


@as_layers.op(
    "transpose_conv",
    [sizes("output_shape"), WEIGHTED[1], WEIGHTED[0], WEIGHTED[2]],
    dtype=weights_suit_the_input,
    shape=[rank_of("input", exactly=4), rank_of("filter", exactly=4)],
    example={"inputs": [[1, 2, 6, 1], *FILTERED["inputs"][::-1]], "attrs": {"stride_w": 2}},
)
@with_arithmetic
def transpose_conv(
    output_shape: Array,
    weights: Value,
    x: Value,
    bias: Value | None,
    *,
    padding: Padding = "SAME",
    stride_h: Count = 1,
    stride_w: Count = 1,
    rounding: Rounding = "twice",
    **attrs: Any,
) -> Value:
    """The gradient of conv_2d, whose input had output_shape. The filter is `[filters, height, width, channels]`."""
    shape, (filters, height, width, channels) = composites.vector("output_shape", output_shape), weights.shape
    mismatch = ShapeMismatch(
        "output_shape is not one from which this filter, stride and padding lead to the shape of the input"
    )
    if len(shape) != 4 or [shape[0], shape[3], channels] != [x.shape[0], filters, x.shape[3]] or 0 in weights.shape:
        raise mismatch
    slides = []
    for window, before, after in _slides(shape, padding, (height, stride_h, 1), (width, stride_w, 1)):
        size, count = shape[window.axis - 1], x.shape[window.axis - 1]
        if not count or not 0 <= before + size + after - window.reach(count) < window.step:
            raise mismatch
        slides.append(Slide(window, before, window.reach(count) - before - size))

    def product(x: Value, weights: Value, dtype: DType) -> Value:
        by_channel = prim.transpose(weights, [3, 0, 1, 2])
        return channels_last(convolution.convolve_transposed(channels_second(x), by_channel, slides, 1, dtype))

    return Arithmetic(rounding=rounding, **attrs).applied(product, x, weights, bias, is_asymmetric=True)


@as_layers.op("fully_connected", WEIGHTED, dtype=weights_suit_the_input, shape=[rank_of("filter", exactly=2)])
@with_arithmetic
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    rounding: Rounding = "float64",
    **attrs: Any,
) -> Value:
    """The input, as rows, times the transpose of the filter, `[units, depth]`."""
    units, depth = weights.shape
    if not depth or x.size % depth or (keep_num_dims and x.shape[-1:] != (depth,)):
        raise ShapeMismatch(f"an input of shape {show(x.shape)} does not make rows of {depth}")

    rows, arithmetic = prim.reshape(x, [-1, depth]), Arithmetic(rounding=rounding, **attrs)
    result = arithmetic.applied(by_transpose, rows, weights, bias, is_asymmetric=asymmetric_quantize_inputs)
    return prim.reshape(result, [*x.shape[:-1], units]) if keep_num_dims else result


def y_suits_x(values: Arguments) -> list[DType]:
    """y has the dtype of x, or is int8."""
    x, y = values
    return as_given(values) if y.dtype is DType.INT8 and not x.is_bare else all_same(values)


@as_layers.op(
    "batch_matmul",
    pair("float32 int8 int16"),
    dtype=y_suits_x,
    shape=[rank_of("x", at_least=2), rank_of("y", at_least=2)],
)
def batch_matmul(
    x: Value,
    y: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    y_scale: Scale | None = None,
    y_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
    rounding: Rounding = "twice",
) -> Value:
    """Matrix products, whose leading axes broadcast. adj_x and adj_y transpose an operand's matrices first."""
    x, y = (
        prim.transpose(each, [*range(each.rank - 2), -1, -2]) if turns else each
        for each, turns in ((x, adj_x), (y, adj_y))
    )
    if y.dtype.is_float:
        return prim.matmul(x, y)
    if y_zero_point and x.dtype is not DType.INT8:
        raise InvalidValue(f"y has the zero point 0 under {x.dtype}")
    (by_y,), right = fixed.required(y_scale=y_scale), fixed.centred(y, y_zero_point, DType.INT16)
    if x.dtype.is_float:
        steps, scale = quantized_batches(x, is_asymmetric=asymmetric_quantize_inputs, batch_axes=x.rank - 1)
        return prim.matmul(steps, right, DType.INT32).to(x.dtype) * (scale * by_y)
    before, after = fixed.required(x_scale=x_scale, output_scale=output_scale)
    summed_in = DType.INT64 if x.dtype is DType.INT16 else DType.INT32
    sums = prim.matmul(fixed.centred(x, x_zero_point, DType.INT16), right, summed_in)
    return fixed.requantized(sums, [before * by_y / after], rounding, x.dtype, output_zero_point)


def _largest(x: Value, slides: Sequence[Slide]) -> Value:
    return convolution.pool("maximum", x, slides, x.dtype.bounds[0])


def _average(x: Value, slides: Sequence[Slide]) -> Value:
    wide = x if x.dtype.is_float else x.to(DType.INT32)
    ones = composites.filled(constant(1, wide.dtype), [1, 1, *x.shape[2:]])
    total, count = (convolution.pool("add", each, slides, 0) for each in (wide, ones))
    if x.dtype.is_float:
        return total / count
    size = (abs(total) + (count >> 1)) // count
    return select(total < 0, -size, size)


def _pool(name: str, combine: Callable[[Value, Sequence[Slide]], Value], summary: str) -> None:
    def lower(
        x: Value,
        *,
        filter_height: Count,
        filter_width: Count,
        padding: Padding = "SAME",
        stride_h: Count = 1,
        stride_w: Count = 1,
        fused_activation_function: Activation = "NONE",
        output_scale: Scale | None = None,
        output_zero_point: int = 0,
    ) -> Value:
        slides = _slides(x.shape, padding, (filter_height, stride_h, 1), (filter_width, stride_w, 1))
        pooled = channels_last(combine(channels_second(x), slides))
        if x.dtype.is_float or fused_activation_function == "NONE":
            return activated(pooled, fused_activation_function).to(x.dtype)
        fixed.require_zero_points(x.dtype, output_zero_point)
        (scale,) = fixed.required(output_scale=output_scale)
        return fixed.limited(pooled, x.dtype, output_zero_point, scale, fused_activation_function)

    operands = [Operand("input", ACTIVATIONS)]
    notes = ["With VALID padding, a window that is larger than the input gives an empty result."]
    as_layers.add(name, operands, lower, summary, shape=[rank_of("input", exactly=4)], notes=notes, example=POOLED)


_pool("max_pool_2d", _largest, "The largest element of each window.")
_pool("average_pool_2d", _average, "The mean of each window, padding left out. Integers round a half away from zero.")
