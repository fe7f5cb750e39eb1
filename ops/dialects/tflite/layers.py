"""Convolutions, FULLY_CONNECTED, the pools and MEAN. Images are `[batch, height, width, channels]`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution
from tensorops.ops.dialects.composites.convolution import Slide, channels_last, channels_second, same_padding
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import Activation, activated, as_layers
from tensorops.ops.dialects.tflite.fixed_point import Rounding, Scale, Scales
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import Arguments, rank_of
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import DTypeMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**31)]
Padding: TypeAlias = Literal["SAME", "VALID"]
Product: TypeAlias = Callable[[Value, Value, DType], Value]
"""Of an input and a filter, summed in a dtype, with the batch first and the channels last."""

ACTIVATIONS = dtypes("float32 int8 uint8")
WEIGHTED = [
    Operand("input", ACTIVATIONS),
    Operand("filter", ACTIVATIONS),
    Operand("bias", dtypes("float32 int32"), optional=True),
]
IMAGE = {"dtype": "float32", "data": [[[[1], [2], [3]], [[4], [5], [6]]]]}
FILTERED = {"inputs": [IMAGE, {"dtype": "float32", "data": [[[[1], [-1]]]]}]}
POOLED = {"inputs": [IMAGE], "attrs": {"filter_height": 2, "filter_width": 2}}


def weights_suit_the_input(values: Arguments) -> list[DType]:
    """The filter has the input's dtype, or is int8 under float32. The bias is float32 for floats, and else int32."""
    x, weights, *bias = values
    wanted = [x.dtype, DType.INT8 if x.dtype.is_float and weights.dtype is DType.INT8 else x.dtype]
    wanted += [DType.FLOAT32 if x.dtype.is_float else DType.INT32] * len(bias)
    for value, dtype in zip(values, wanted, strict=True):
        if value.dtype is not dtype:
            raise DTypeMismatch(f"{value.name} must be {dtype} for an input of {x.dtype}, got {value.dtype}")
    return wanted


@dataclass(frozen=True, kw_only=True)
class _Arithmetic:
    """The attrs that every layer with weights has, and what they do."""

    fused_activation_function: Activation = "NONE"
    input_scale: Scale | None = None
    input_zero_point: int = 0
    filter_scale: Scales | None = None
    filter_zero_point: int = 0
    output_scale: Scale | None = None
    output_zero_point: int = 0
    rounding: Rounding

    def applied(
        self,
        product: Product,
        x: Value,
        weights: Value,
        bias: Value | None,
        *,
        is_asymmetric: bool,
        in_turn: bool = False,
    ) -> Value:
        """The flags are for int8 weights under floats: how x is quantised, and whether the scales apply one by one."""
        if weights.dtype.is_float:
            return activated(_biased(product(x, weights, x.dtype), bias), self.fused_activation_function)
        if self.filter_zero_point and weights.dtype is DType.INT8:
            raise InvalidValue("an int8 filter has the zero point 0")
        if x.dtype.is_float:
            steps, scale = _quantized_batches(x, is_asymmetric=is_asymmetric)
            sums = product(steps, weights.to(steps.dtype), DType.INT32).to(x.dtype)
            by_filter = constant(np.array(self._filter_scales(sums)), x.dtype)
            real = sums * by_filter * scale if in_turn else sums * (scale * by_filter)
            return activated(_biased(real, bias), self.fused_activation_function)
        before, after = fixed.required(input_scale=self.input_scale, output_scale=self.output_scale)
        operands = (
            fixed.centred(x, self.input_zero_point, DType.INT16),
            fixed.centred(weights, self.filter_zero_point, DType.INT16),
        )
        sums = _biased(product(*operands, DType.INT32), bias)
        factors = [before * scale / after for scale in self._filter_scales(sums)]
        return fixed.requantized(
            sums, factors, self.rounding, x.dtype, self.output_zero_point, after, self.fused_activation_function
        )

    def _filter_scales(self, sums: Value) -> list[float]:
        (scales,) = fixed.required(filter_scale=self.filter_scale)
        if len(scales) not in (1, sums.shape[-1]):
            raise ShapeMismatch(f"filter_scale needs 1 number or {sums.shape[-1]}, got {len(scales)}")
        return scales


def _with_arithmetic(lower: Callable[..., Value]) -> Callable[..., Value]:
    """Declare the fields of `_Arithmetic` as further attrs."""
    own = {name: each for name, each in inspect.signature(lower).parameters.items() if each.kind != each.VAR_KEYWORD}
    further = [each for name, each in inspect.signature(_Arithmetic).parameters.items() if name not in own]
    lower.__signature__ = inspect.Signature([*own.values(), *further])  # type: ignore[attr-defined]
    return lower


def _biased(x: Value, bias: Value | None) -> Value:
    if bias is not None and bias.size != x.shape[-1]:
        raise ShapeMismatch(f"bias needs one value for each of {x.shape[-1]} channels, got shape {show(bias.shape)}")
    return x if bias is None else x + prim.reshape(bias, [bias.size])


def _quantized_batches(x: Value, *, is_asymmetric: bool) -> tuple[Value, Value]:
    """Floats as int8 less its zero point, with the scale that fits each batch's own range."""
    axes = range(1, x.rank)
    if not is_asymmetric:
        reach = prim.reduce("maximum", abs(x), axes, keepdims=True)
        steps = composites.clamped(fixed.rounded(x * select(reach > 0, 127 / reach, 0)), -127, 127)
        return steps.to(DType.INT16), reach / 127
    low = prim.minimum(prim.reduce("minimum", x, axes, keepdims=True), 0).to(DType.FLOAT64)
    high = prim.maximum(prim.reduce("maximum", x, axes, keepdims=True), 0).to(DType.FLOAT64)
    scale = select(high > low, (high.to(x.dtype) - low.to(x.dtype)).to(DType.FLOAT64) / 255, 1)
    from_low, from_high = -128 - low / scale, 127 - high / scale
    zero = select(128 + abs(low / scale) < 127 + abs(high / scale), from_low, from_high)
    zero = composites.clamped(fixed.rounded(zero), -128, 127).to(x.dtype)
    steps = composites.clamped(zero + fixed.rounded(x * (1 / scale.to(x.dtype))), -128, 127)
    return (steps - zero).to(DType.INT16), scale.to(x.dtype)


def _slides(x: Value, padding: Padding, *axes: tuple[int, int, int]) -> list[Slide]:
    """Each of the two axes has a length, a step and a dilation. They are counted with the channels first."""
    slides = []
    for axis, each in enumerate(axes, 2):
        window = Window(axis, *each)
        total = same_padding(window, x.shape[axis - 1]) if padding == "SAME" else 0
        slides.append(Slide(window, total // 2, total - total // 2))
    return slides


def _convolution(name: str, summary: str, *, is_depthwise: bool) -> None:
    @_with_arithmetic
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
        slides = _slides(x, padding, (height, stride_h, dilation_h_factor), (width, stride_w, dilation_w_factor))
        for (window, before, after), size in zip(slides, x.shape[1:3], strict=True):
            # LiteRT rounds the count of places toward zero, so a filter that is a little too long gives nothing.
            if not (window.length and size and window.span < before + size + after + 2 * window.step):
                raise ShapeMismatch(
                    f"the filter spans {window.span} elements of axis {window.axis - 1}, which has {size}"
                )

        def product(x: Value, weights: Value, dtype: DType) -> Value:
            by_filter = prim.transpose(weights, [3, 0, 1, 2] if is_depthwise else [0, 3, 1, 2])
            return channels_last(convolution.convolve(channels_second(x), by_filter, slides, groups, dtype))

        arithmetic = _Arithmetic(rounding=rounding, **attrs)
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


@as_layers.op("fully_connected", WEIGHTED, dtype=weights_suit_the_input, shape=[rank_of("filter", exactly=2)])
@_with_arithmetic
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

    def product(x: Value, weights: Value, dtype: DType) -> Value:
        return prim.matmul(x, prim.transpose(weights, [1, 0]), dtype)

    rows, arithmetic = prim.reshape(x, [-1, depth]), _Arithmetic(rounding=rounding, **attrs)
    result = arithmetic.applied(product, rows, weights, bias, is_asymmetric=asymmetric_quantize_inputs)
    return prim.reshape(result, [*x.shape[:-1], units]) if keep_num_dims else result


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
        slides = _slides(x, padding, (filter_height, stride_h, 1), (filter_width, stride_w, 1))
        pooled = channels_last(combine(channels_second(x), slides))
        if x.dtype.is_float or fused_activation_function == "NONE":
            return activated(pooled, fused_activation_function).to(x.dtype)
        fixed.require_zero_points(x.dtype, output_zero_point)
        (scale,) = fixed.required(output_scale=output_scale)
        return fixed.limited(pooled, x.dtype, output_zero_point, scale, fused_activation_function)

    operands = [Operand("input", ACTIVATIONS | {DType.INT16})]
    notes = ["With VALID padding, a window that is larger than the input gives an empty result."]
    as_layers.add(name, operands, lower, summary, shape=[rank_of("input", exactly=4)], notes=notes, example=POOLED)


_pool("max_pool_2d", _largest, "The largest element of each window.")
_pool("average_pool_2d", _average, "The mean of each window, padding left out. Integers round a half away from zero.")


@as_layers.op("mean", [Operand("input", ACTIVATIONS), known("axis")], example={"inputs": [IMAGE, [1, 2]]})
def mean(
    x: Value,
    axis: Array,
    *,
    keep_dims: bool = False,
    input_scale: Scale | None = None,
    input_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
    rounding: Literal["twice", "once"] = "twice",
) -> Value:
    """The mean along some axes, which may repeat."""
    axes = sorted({one_axis(each, x.rank) for each in composites.vector("axis", axis.reshape(-1))})
    if x.dtype.is_float:
        return composites.mean(x, axes, keep_dims)
    before, after = fixed.required(input_scale=input_scale, output_scale=output_scale)
    count, (multiplier, exponent) = max(prod(x.shape[each] for each in axes), 1), fixed.multiplier_of(before / after)
    places = min(count.bit_length() - 1, 32, 31 + exponent)  # The division is folded into the multiplier.
    fixed.require_zero_points(x.dtype, output_zero_point)
    terms = fixed.centred(x, input_zero_point, DType.INT32 if 255 * count < 2**31 else DType.INT64)
    total = prim.reduce("add", terms, axes, keepdims=keep_dims)
    steps = fixed.multiplied(total, [((multiplier << places) // count, exponent - places)], rounding, output_zero_point)
    return fixed.limited(steps, x.dtype, output_zero_point)
