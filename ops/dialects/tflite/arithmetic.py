"""How a layer with weights computes: in floats, in integers, or with int8 weights under floats."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import Activation, activated
from tensorops.ops.dialects.tflite.fixed_point import Rounding, Scale, Scales
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.rules import Arguments
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import DTypeMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

Product: TypeAlias = Callable[[Value, Value, DType], Value]
"""Of an input and a filter, summed in a dtype, with the batch first and the channels last."""


def weights_suit_the_input(values: Arguments) -> list[DType]:
    """The filter has the input's dtype, or is int8 under float32 and int16. The bias is float32 for floats, and else
    int32, or int64 under int16."""
    x = next(value for value in values if value.name == "input")
    weights, *bias = (value for value in values if value is not x)
    takes_int8 = x.dtype is DType.INT16 or (x.dtype.is_float and weights.dtype is DType.INT8)
    is_wide = x.dtype is DType.INT16 and any(each.dtype is DType.INT64 for each in bias)
    by_name = {
        "input": x.dtype,
        "filter": DType.INT8 if takes_int8 else x.dtype,
        "bias": x.dtype if x.dtype.is_float else DType.INT64 if is_wide else DType.INT32,
    }
    wanted = [by_name[value.name] for value in values]
    for value, dtype in zip(values, wanted, strict=True):
        if value.dtype is not dtype:
            raise DTypeMismatch(f"{value.name} must be {dtype} for an input of {x.dtype}, got {value.dtype}")
    return wanted


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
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
            return activated(biased(product(x, weights, x.dtype), bias), self.fused_activation_function)
        if self.filter_zero_point and weights.dtype is DType.INT8:
            raise InvalidValue("an int8 filter has the zero point 0")
        if x.dtype.is_float:
            steps, scale = quantized_batches(x, is_asymmetric=is_asymmetric)
            sums = product(steps, weights.to(steps.dtype), DType.INT32).to(x.dtype)
            by_filter = constant(np.array(self._filter_scales(sums)), x.dtype)
            real = sums * by_filter * scale if in_turn else sums * (scale * by_filter)
            return activated(biased(real, bias), self.fused_activation_function)
        before, after = fixed.required(input_scale=self.input_scale, output_scale=self.output_scale)
        operands = (
            fixed.centred(x, self.input_zero_point, DType.INT16),
            fixed.centred(weights, self.filter_zero_point, DType.INT16),
        )
        summed_in = bias.dtype if bias else DType.INT64 if x.dtype is DType.INT16 else DType.INT32
        sums = biased(product(*operands, summed_in), bias)
        factors = [before * scale / after for scale in self._filter_scales(sums)]
        return fixed.requantized(
            sums, factors, self.rounding, x.dtype, self.output_zero_point, after, self.fused_activation_function
        )

    def _filter_scales(self, sums: Value) -> list[float]:
        (scales,) = fixed.required(filter_scale=self.filter_scale)
        if len(scales) not in (1, sums.shape[-1]):
            raise ShapeMismatch(f"filter_scale needs 1 number or {sums.shape[-1]}, got {len(scales)}")
        return scales


def with_arithmetic(lower: Callable[..., Value]) -> Callable[..., Value]:
    """Declare the fields of `Arithmetic` as further attrs."""
    own = {name: each for name, each in inspect.signature(lower).parameters.items() if each.kind != each.VAR_KEYWORD}
    further = [each for name, each in inspect.signature(Arithmetic).parameters.items() if name not in own]
    lower.__signature__ = inspect.Signature([*own.values(), *further])  # type: ignore[attr-defined]
    return lower


def biased(x: Value, bias: Value | None) -> Value:
    if bias is not None and bias.size != x.shape[-1]:
        raise ShapeMismatch(f"bias needs one value for each of {x.shape[-1]} channels, got shape {show(bias.shape)}")
    return x if bias is None else x + prim.reshape(bias, [bias.size])


def quantized_batches(x: Value, *, is_asymmetric: bool, batch_axes: int = 1) -> tuple[Value, Value]:
    """Floats as int8 less its zero point, with the scale that fits each batch's own range."""
    axes = range(batch_axes, x.rank)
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


def by_transpose(x: Value, weights: Value, dtype: DType) -> Value:
    """The `Product` with a filter of `[units, depth]`."""
    return prim.matmul(x, prim.transpose(weights, [1, 0]), dtype)
