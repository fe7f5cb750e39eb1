"""The elementwise built-ins on quantised tensors, where an element stands for scale * (element - zero_point)."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import Activation, as_layers, broadcast_up_to_rank_8, dialect, pair
from tensorops.ops.dialects.tflite.fixed_point import Rounding, Scale, Scales, as_float32
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Dialect, Operand
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue, ShapeMismatch

QUANTIZED = dtypes("int8 uint8 int16")
BYTES = [Operand("x", dtypes("int8 uint8"))]
SOME = {"dtype": "int8", "data": [-128, 0, 100]}
TWO = {
    "inputs": [SOME, {"dtype": "int8", "data": [5, 6, 127]}],
    "attrs": {"x_scale": 0.5, "y_scale": 0.25, "output_scale": 0.5, "output_zero_point": -3},
}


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
    ) -> Value:
        fixed.require_zero_points(x.dtype, x_zero_point, y_zero_point, output_zero_point)
        headroom, common_scale = 15 if x.dtype is DType.INT16 else 20, 2 * max(x_scale, y_scale)
        if (to_output := common_scale / (2**headroom * output_scale)) >= 1:
            raise InvalidValue(f"output_scale must be above 2^-{headroom - 1} of the larger of x_scale and y_scale")
        parts = (
            fixed.scaled(fixed.centred(operand, zero_point) << headroom, [scale / common_scale], rounding)
            for operand, scale, zero_point in ((x, x_scale, x_zero_point), (y, y_scale, y_zero_point))
        )
        total = fixed.scaled(combine(*parts), [to_output], rounding)
        return fixed.stored(total, x.dtype, output_zero_point, output_scale, fused_activation_function)

    declaring.add(
        f"quantized_{name}",
        pair("int8 uint8 int16"),
        lower,
        f"{name.upper()} where an element stands for scale * (element - zero_point), bit for bit as LiteRT's reference "
        "kernels. Scales are rounded to float32. int16 has zero points of 0. The result saturates.",
        shape=[broadcast_up_to_rank_8],
        notes=["A model's option pot_scale_int16 is taken as false, which selects the kernel that allows any scale."],
        example=TWO,
    )


_sum(dialect, "add", composites.add)
_sum(as_layers, "sub", lambda x, y: x - y)


@as_layers.op("quantized_mul", pair("int8 uint8 int16"), shape=[broadcast_up_to_rank_8], example=TWO)
def quantized_mul(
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
) -> Value:
    """MUL on quantised tensors. The result saturates."""
    factor = as_float32(min(as_float32(min(x_scale * y_scale, 1e38)) / output_scale, 1e38))
    product = fixed.scaled(fixed.centred(x, x_zero_point) * fixed.centred(y, y_zero_point), [factor], rounding)
    return fixed.stored(product, x.dtype, output_zero_point, output_scale, fused_activation_function)


ONE = {"inputs": [SOME], "attrs": {"x_scale": 0.05, "output_scale": 2**-8, "output_zero_point": -128}}


@as_layers.op("quantized_relu", BYTES, example=ONE)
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
    steps = fixed.scaled(fixed.centred(x, x_zero_point), [as_float32(min(x_scale / output_scale, 1e38))], rounding)
    return fixed.stored(steps, x.dtype, output_zero_point, output_scale, activation)


def _by_table(name: str, function: Callable[[Array], Array]) -> None:
    def lower(
        x: Value, *, x_scale: Scale, output_scale: Scale, x_zero_point: int = 0, output_zero_point: int = 0
    ) -> Value:
        fixed.require_zero_points(x.dtype, x_zero_point)
        lowest, highest = x.dtype.bounds
        with np.errstate(over="ignore"):
            results = function(np.arange(lowest - x_zero_point, highest - x_zero_point + 1, dtype="f4") * x_scale)
        steps = fixed.rounded(constant(results, DType.FLOAT32) * (1 / constant(output_scale, DType.FLOAT32)))
        return prim.gather(fixed.stored(steps, x.dtype, output_zero_point), x.to(DType.INT64) - lowest, 0)

    summary = f"{name.upper()} on a quantised tensor, through a table of all 256 results."
    as_layers.add(f"quantized_{name}", BYTES, lower, summary, example=ONE)


_by_table("logistic", lambda x: 1 / (1 + np.exp(-x, dtype="f8").astype("f4")))
_by_table("tanh", lambda x: np.tanh(x, dtype="f8").astype("f4"))


@as_layers.op(
    "quantize",
    [Operand("x", QUANTIZED | {DType.FLOAT32})],
    example={"inputs": [{"dtype": "float32", "data": [-1.0, 0.25, 99.0]}], "attrs": {"output_scale": 0.5}},
)
def quantize(
    x: Value,
    *,
    output_scale: Scale,
    output_zero_point: int = 0,
    out_data_type: DType = DType.INT8,
    x_scale: Scale | None = None,
    x_zero_point: int = 0,
    rounding: Rounding = "twice",
) -> Value:
    """Quantise floats, with a half rounded away from zero, or give a quantised tensor another scale. It saturates."""
    if out_data_type not in QUANTIZED:
        raise DTypeUnsupported(f"out_data_type must be int8, int16 or uint8, got {out_data_type}")
    if x.dtype.is_float:
        return fixed.stored(select(prim.isnan(x), 0, fixed.rounded(x / output_scale)), out_data_type, output_zero_point)
    (scale,) = fixed.required(x_scale=x_scale)
    steps = fixed.scaled(fixed.centred(x, x_zero_point), [scale / output_scale], rounding)
    return fixed.stored(steps, out_data_type, output_zero_point)


@as_layers.op(
    "dequantize",
    [Operand("x", QUANTIZED | {DType.FLOAT16})],
    example={"inputs": [SOME], "attrs": {"x_scale": 0.5, "x_zero_point": -3}},
)
def dequantize(
    x: Value,
    *,
    x_scale: Scales | None = None,
    x_zero_point: int = 0,
    quantized_dimension: Annotated[int, Field(ge=0)] = 0,
) -> Value:
    """The float32 values that x stands for. x_scale is one number, or one for each position on quantized_dimension."""
    if x.dtype.is_float:
        return x.to(DType.FLOAT32)
    fixed.required(x_scale=x_scale[0] if x_scale else None)
    scales = constant(np.array(x_scale), DType.FLOAT32)
    axis = one_axis(quantized_dimension, x.rank) if scales.size > 1 else x.rank
    if scales.size > 1 and scales.size != x.shape[axis]:
        raise ShapeMismatch(f"x_scale needs 1 number or {x.shape[axis]}, got {scales.size}")
    spread = prim.reshape(scales, [scales.size, *[1] * (x.rank - axis - 1)] if scales.size > 1 else [])
    return fixed.centred(x, x_zero_point, DType.FLOAT32) * spread
