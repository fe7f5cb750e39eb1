"""The activations that have parameters, or that take a table for quantised tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite import gemmlowp, tables
from tensorops.ops.dialects.tflite.common import ACTIVATIONS, as_layers
from tensorops.ops.dialects.tflite.fixed_point import Rounding, Scale, ScaleOrZero, as_float32, nearest_float32
from tensorops.ops.dialects.tflite.quantized import ONE, QUANTIZED
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import broadcast_to_first, rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import InvalidValue

FLOATS = [Operand("x", dtypes("float32"))]
Function: TypeAlias = Callable[[Value], Value]
Slope: TypeAlias = Annotated[float, Field(ge=-1e30, le=1e30), AfterValidator(as_float32)]


@as_layers.op("leaky_relu", [Operand("x", ACTIVATIONS)])
def leaky_relu(
    x: Value,
    *,
    alpha: Slope = 0.0,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
    rounding: Rounding = "twice",
) -> Value:
    """x where it is positive, and else alpha * x."""
    if x.dtype.is_float:
        return select(x > 0, x, x * alpha)
    before, after = fixed.required(x_scale=x_scale, output_scale=output_scale)
    steps = fixed.centred(x, x_zero_point)
    above, below = (fixed.scaled(steps, [before * slope / after], rounding) for slope in (1, abs(alpha)))
    return _by_sign(steps, above, -below if alpha < 0 else below, x.dtype, output_zero_point)


def _by_sign(steps: Value, above: Value, below: Value, dtype: DType, zero_point: int) -> Value:
    return select(steps < 0, *(fixed.stored(each, dtype, zero_point) for each in (below, above)))


@as_layers.op(
    "prelu", [Operand(name, dtypes("float32 int8 uint8")) for name in ("x", "alpha")], shape=[broadcast_to_first]
)
def prelu(
    x: Value,
    alpha: Value,
    *,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    alpha_scale: ScaleOrZero | None = None,
    alpha_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
    rounding: Rounding = "twice",
) -> Value:
    """alpha * x where x is negative, and else x."""
    if x.dtype.is_float:
        return select(x < 0, x * alpha, x)
    before, by_alpha, after = fixed.required(x_scale=x_scale, alpha_scale=alpha_scale, output_scale=output_scale)
    steps = fixed.centred(x, x_zero_point)
    below = fixed.scaled(steps * fixed.centred(alpha, alpha_zero_point), [before * by_alpha / after], rounding)
    return _by_sign(steps, fixed.scaled(steps, [before / after], rounding), below, x.dtype, output_zero_point)


@as_layers.op("hard_swish", [Operand("x", dtypes("float32 int8 uint8"))])
def hard_swish(
    x: Value,
    *,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
) -> Value:
    """x * relu6(x + 3) / 6. Quantised, it is computed in 16 bits."""
    if x.dtype.is_float:
        return x * composites.clamped(x + 3, 0, 6) / 6
    before, after = fixed.required(x_scale=x_scale, output_scale=output_scale)
    fine = tables.every_step(x.dtype, x_zero_point) << 7
    (by_output, down), (by_three, up) = (
        fixed.multiplier_of(as_float32(before / 2**7 / scale)) for scale in (after, 3 / 2**15)
    )
    if down > 0:
        raise InvalidValue("output_scale must be above x_scale / 128")
    thirds = gemmlowp.times(gemmlowp.shifted(fine, max(up - 1, 0), 15), fixed.shortened(by_three), 15)
    gate = (gemmlowp.shifted(thirds, min(up, 1), 15) + 2**15) >> 1
    product = gate * gemmlowp.times(fine, fixed.shortened(by_output), 15)
    steps = gemmlowp.shifted(np.sign(product) * (abs(product) >> 15), down, 15)
    return tables.looked_up(fixed.stored(constant(steps, DType.INT32), x.dtype, output_zero_point), x)


def _tabulated(
    function: Function, x: Value, x_scale: float, x_zero_point: int, output_scale: float, output_zero_point: int
) -> Value:
    if x.dtype is DType.INT16:
        fixed.require_zero_points(x.dtype, x_zero_point, output_zero_point)
        return tables.interpolated(function, x.to(DType.INT32), DType.FLOAT32, x_scale, 0, output_scale).to(x.dtype)
    results = function(constant(tables.every_step(x.dtype, x_zero_point), DType.FLOAT32) * x_scale)
    steps = fixed.rounded(results * (1 / constant(output_scale, DType.FLOAT32)))
    return tables.looked_up(fixed.stored(steps, x.dtype, output_zero_point), x)


def _by_table(name: str, function: Function, of_int16: Callable[[Value, float], Value] | None = None) -> None:
    def lower(
        x: Value, *, x_scale: Scale, output_scale: Scale, x_zero_point: int = 0, output_zero_point: int = 0
    ) -> Value:
        if not (of_int16 and x.dtype is DType.INT16):
            return _tabulated(function, x, x_scale, x_zero_point, output_scale, output_zero_point)
        fixed.require_zero_points(x.dtype, x_zero_point, output_zero_point)
        if fixed.exponents_of(output_scale) != [-15]:
            raise InvalidValue("for int16, output_scale must be 2^-15")
        return of_int16(x, x_scale)

    summary = f"{name.upper()} on a quantised tensor, through a table."
    operands = [Operand("x", QUANTIZED if of_int16 else dtypes("int8"))]
    as_layers.add(f"quantized_{name}", operands, lower, summary, example=ONE)


@as_layers.op("elu", FLOATS)
def elu(x: Value) -> Value:
    """exp(x) - 1 where x is negative, and else x."""
    return select(x < 0, prim.expm1(x), x)


_by_table("logistic", lambda x: 1 / (1 + nearest_float32(prim.exp, -x)), tables.logistic_of_int16)
_by_table("tanh", partial(nearest_float32, prim.tanh), tables.tanh_of_int16)
_by_table("elu", partial(nearest_float32, elu))


@as_layers.op(
    "gelu",
    [Operand("x", ACTIVATIONS)],
    notes=["LiteRT's table for int16 depends on the last bits of its C library, so a rare entry of it differs by 1."],
)
def gelu(
    x: Value,
    *,
    approximate: bool = False,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
) -> Value:
    """x times the normal distribution function at x, or its approximation by tanh."""

    def function(call: Callable[[Function, Value], Value], x: Value) -> Value:
        if approximate:
            return 0.5 * x * (1 + call(prim.tanh, math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * call(lambda z: 1 + prim.erf(z), x * math.sqrt(0.5))

    if x.dtype.is_float:
        return function(lambda inner, z: inner(z), x)
    before, after = fixed.required(x_scale=x_scale, output_scale=output_scale)
    return _tabulated(partial(function, nearest_float32), x, before, x_zero_point, after, output_zero_point)


@as_layers.op(
    "quantized_rsqrt",
    [Operand("x", dtypes("int8 int16"))],
    example=ONE | {"inputs": [{"dtype": "int8", "data": [1, 4]}]},
)
def quantized_rsqrt(
    x: Value, *, x_scale: Scale, output_scale: Scale, x_zero_point: int = 0, output_zero_point: int = 0
) -> Value:
    """RSQRT on a quantised tensor. 0 gives the highest value, and a negative one is `invalid_value`."""
    fixed.require_zero_points(x.dtype, x_zero_point)
    x = prim.guard(x, refuse=x < x_zero_point, error=InvalidValue("x holds a negative value, which has no root"))
    if x.dtype is DType.INT16:
        highest = constant(output_scale, DType.FLOAT32) * (2**15 - 1)
        return _tabulated(
            lambda z: select(z > 0, 1 / prim.sqrt(z), highest), x, x_scale, 0, output_scale, output_zero_point
        )
    steps = tables.every_step(x.dtype, x_zero_point)
    pairs = [gemmlowp.reciprocal_root(step) for step in steps.tolist()]
    roots = fixed.multiplied(constant(np.ones(256), DType.INT32), [(each, up + 20) for each, up in pairs], "twice")
    factor = 2**-20 / (math.sqrt(x_scale) * output_scale)
    table = fixed.requantized(roots.to(DType.INT32), [factor], "twice", x.dtype, output_zero_point)
    return tables.looked_up(select(constant(steps == 0, DType.BOOL), 127, table), x)


@as_layers.op("log_softmax", FLOATS, shape=[rank_of("x", at_least=1)])
def log_softmax(x: Value) -> Value:
    """The logarithm of softmax along the last axis."""
    return composites.log_softmax(x, -1)


@as_layers.op("l2_normalization", FLOATS, shape=[rank_of("x", at_least=1)])
def l2_normalization(x: Value, *, fused_activation_function: Literal["NONE"] = "NONE") -> Value:
    """x over its length along the last axis, which counts as 1e-6 at least."""
    return x / prim.maximum(prim.sqrt(prim.reduce("add", x * x, -1, keepdims=True)), 1e-6)


@as_layers.op("relu_0_to_1", FLOATS)
def relu_0_to_1(x: Value) -> Value:
    """x limited to the range from 0 to 1."""
    return composites.clamped(x, 0, 1)
