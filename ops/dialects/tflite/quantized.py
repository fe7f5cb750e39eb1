"""The elementwise built-ins on quantised tensors, where an element stands for scale * (element - zero_point)."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import Activation, as_layers, broadcast_up_to_rank_8, dialect, pair
from tensorops.ops.dialects.tflite.fixed_point import Rounding, Scale, ScaleOrZero, Scales, ZeroPoints
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Dialect, Operand
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue, ShapeMismatch

QUANTIZED = dtypes("int8 uint8 int16")
SOME = {"dtype": "int8", "data": [-128, 0, 100]}
TWO = {
    "inputs": [SOME, {"dtype": "int8", "data": [5, 6, 127]}],
    "attrs": {"x_scale": 0.5, "y_scale": 0.25, "output_scale": 0.5, "output_zero_point": -3},
}


def _shifts(*scales: float) -> list[int] | None:
    """How far each operand is shifted right, if LiteRT takes their scales, and then the result's, for powers of two."""
    if not (powers := fixed.exponents_of(*scales)):
        return None
    *exponents, target = powers
    shifts = [target - exponent for exponent in exponents]
    if min(shifts) or max(shifts) > 15:
        raise InvalidValue(
            "with pot_scale_int16 and powers of two, output_scale must be the larger of x_scale and y_scale, "
            "and at most 2^15 times the smaller; without it, any scales will do"
        )
    return shifts


def _sum(declaring: Dialect, name: str, combine: Callable[[Value, Value], Value]) -> None:
    def lower(
        x: Value,
        y: Value,
        *,
        x_scale: Scale,
        y_scale: Scale,
        output_scale: Scale,
        x_zero_point: int = 0,
        y_zero_point: int = 0,
        output_zero_point: int = 0,
        fused_activation_function: Activation = "NONE",
        rounding: Rounding = "twice",
        pot_scale_int16: bool = False,
    ) -> Value:
        fixed.require_zero_points(x.dtype, x_zero_point, y_zero_point, output_zero_point)
        if pot_scale_int16 and x.dtype is DType.INT16 and (shifts := _shifts(x_scale, y_scale, output_scale)):
            total = combine(*map(fixed.shifted_right, (x.to(DType.INT32), y.to(DType.INT32)), shifts))
            return fixed.stored(total, x.dtype, 0, output_scale, fused_activation_function)
        headroom, common_scale = 15 if x.dtype is DType.INT16 else 20, 2 * max(x_scale, y_scale)
        if (to_output := common_scale / (2**headroom * output_scale)) >= 1:
            raise InvalidValue(f"output_scale must be above 2^-{headroom - 1} of the larger of x_scale and y_scale")
        parts = (
            fixed.scaled_with_headroom(fixed.centred(operand, zero_point), headroom, scale / common_scale, rounding)
            for operand, scale, zero_point in ((x, x_scale, x_zero_point), (y, y_scale, y_zero_point))
        )
        return fixed.requantized(
            combine(*parts), [to_output], rounding, x.dtype, output_zero_point, output_scale, fused_activation_function
        )

    declaring.add(
        f"quantized_{name}",
        pair("int8 uint8 int16"),
        lower,
        f"{name.upper()} where an element stands for scale * (element - zero_point), bit for bit as LiteRT's reference "
        "kernels. Scales are rounded to float32. int16 has zero points of 0. The result saturates.",
        shape=[broadcast_up_to_rank_8],
        notes=[
            "With pot_scale_int16, int16 whose scales are all powers of two takes another kernel, which rounds the "
            "finer operand to the result's scale first."
        ],
        example=TWO,
    )


_sum(dialect, "add", composites.add)
_sum(as_layers, "sub", lambda x, y: x - y)


@as_layers.op("quantized_mul", pair("int8 uint8 int16"), shape=[broadcast_up_to_rank_8], example=TWO)
def quantized_mul(
    x: Value,
    y: Value,
    *,
    x_scale: ScaleOrZero,
    y_scale: ScaleOrZero,
    output_scale: Scale,
    x_zero_point: int = 0,
    y_zero_point: int = 0,
    output_zero_point: int = 0,
    fused_activation_function: Activation = "NONE",
    rounding: Rounding = "twice",
) -> Value:
    """MUL on quantised tensors. The result saturates."""
    factor = x_scale * y_scale / output_scale
    product = fixed.centred(x, x_zero_point) * fixed.centred(y, y_zero_point)
    return fixed.requantized(
        product, [factor], rounding, x.dtype, output_zero_point, output_scale, fused_activation_function
    )


@as_layers.op("quantized_squared_difference", pair("int8"), shape=[broadcast_up_to_rank_8], example=TWO)
def quantized_squared_difference(
    x: Value,
    y: Value,
    *,
    x_scale: Scale,
    y_scale: Scale,
    output_scale: Scale,
    x_zero_point: int = 0,
    y_zero_point: int = 0,
    output_zero_point: int = 0,
    rounding: Rounding = "twice",
) -> Value:
    """SQUARED_DIFFERENCE on quantised tensors. The result saturates."""
    headroom, common_scale = 7, 2 * max(x_scale, y_scale)
    a, b = (
        fixed.scaled(fixed.centred(operand, zero_point) << headroom, [scale / common_scale], rounding).to(DType.INT32)
        for operand, scale, zero_point in ((x, x_scale, x_zero_point), (y, y_scale, y_zero_point))
    )
    factor = common_scale * common_scale / (4**headroom * output_scale)
    return fixed.requantized((a - b) * (a - b), [factor], rounding, x.dtype, output_zero_point)


ONE = {"inputs": [SOME], "attrs": {"x_scale": 0.05, "output_scale": 2**-8, "output_zero_point": -128}}


@as_layers.op("quantized_relu", [Operand("x", QUANTIZED)], example=ONE)
def quantized_relu(
    x: Value,
    *,
    x_scale: Scale,
    output_scale: Scale,
    x_zero_point: int = 0,
    output_zero_point: int = 0,
    activation: Literal["RELU", "RELU6", "RELU_N1_TO_1"] = "RELU",
    rounding: Rounding = "twice",
) -> Value:
    """RELU, RELU6 or RELU_N1_TO_1 on a quantised tensor."""
    if (x.dtype, activation) == (DType.INT16, "RELU_N1_TO_1"):
        raise DTypeUnsupported("RELU_N1_TO_1 takes no int16")
    steps, factor = fixed.centred(x, x_zero_point), x_scale / output_scale
    return fixed.requantized(steps, [factor], rounding, x.dtype, output_zero_point, output_scale, activation)


Axis: TypeAlias = Annotated[int, Field(ge=0)]
PER_CHANNEL = "The scale and the zero point are each one number, or one for each position on quantized_dimension."


def _along(x: Value, axis: int, name: str, numbers: Sequence[float]) -> Value:
    """As float32 that broadcasts to x."""
    if len(numbers) == 1:
        return constant(numbers[0], DType.FLOAT32)
    if len(numbers) != (size := x.shape[one_axis(axis, x.rank)]):
        raise ShapeMismatch(f"{name} needs 1 number or {size}, got {len(numbers)}")
    return constant(np.reshape(numbers, [size, *[1] * (x.rank - axis - 1)]), DType.FLOAT32)


@as_layers.op(
    "quantize",
    [Operand("x", QUANTIZED | {DType.FLOAT32, DType.INT32})],
    notes=[f"{PER_CHANNEL} An x that is quantised already takes only one."],
    example={"inputs": [{"dtype": "float32", "data": [-1.0, 0.25, 99.0]}], "attrs": {"output_scale": 0.5}},
)
def quantize(
    x: Value,
    *,
    output_scale: Scales,
    output_zero_point: ZeroPoints | None = None,
    out_data_type: DType = DType.INT8,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    rounding: Rounding = "twice",
    quantized_dimension: Axis = 0,
) -> Value:
    """Quantise floats, with a half rounded away from zero, or give a quantised tensor another scale. It saturates."""
    if out_data_type not in QUANTIZED and (x.dtype, out_data_type) != (DType.INT16, DType.INT32):
        raise DTypeUnsupported(f"out_data_type must be int8, int16 or uint8, or int32 for int16, got {out_data_type}")
    if not all(output_scale):
        raise InvalidValue("output_scale may not be 0, since x is divided by it")
    fixed.require_zero_points(out_data_type, *(points := output_zero_point or [0]))
    if x.dtype.is_float:
        steps = fixed.rounded(x / _along(x, quantized_dimension, "output_scale", output_scale))
        steps = select(prim.isnan(x), 0, steps) + _along(x, quantized_dimension, "output_zero_point", points)
        return fixed.stored(steps, out_data_type, 0)
    if len(output_scale) > 1 or len(points) > 1:
        raise InvalidValue("only floats are quantised for each channel; dequantize x first")
    (scale,) = fixed.required(x_scale=x_scale)
    factor = scale / output_scale[0]
    is_from_softmax = x.dtype is not out_data_type and (x.dtype, x_zero_point) == (DType.INT16, -(2**15))
    steps = x.to(DType.INT32) - x_zero_point if is_from_softmax else fixed.centred(x, x_zero_point)
    return fixed.requantized(steps, [factor], rounding, out_data_type, points[0])


@as_layers.op(
    "dequantize",
    [Operand("x", QUANTIZED | {DType.FLOAT16})],
    notes=[PER_CHANNEL],
    example={"inputs": [SOME], "attrs": {"x_scale": 0.5, "x_zero_point": -3}},
)
def dequantize(
    x: Value, *, x_scale: Scales | None = None, x_zero_point: ZeroPoints | None = None, quantized_dimension: Axis = 0
) -> Value:
    """The float32 values that x stands for."""
    if x.dtype.is_float:
        return x.to(DType.FLOAT32)
    (scales,) = fixed.required(x_scale=x_scale)
    fixed.require_zero_points(x.dtype, *(points := x_zero_point or [0]))
    steps = x.to(DType.FLOAT32) - _along(x, quantized_dimension, "x_zero_point", points)
    return steps * _along(x, quantized_dimension, "x_scale", scales)
