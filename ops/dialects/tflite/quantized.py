"""ADD on quantised tensors, in the fixed-point steps of LiteRT's reference kernels."""

import math
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite.common import RANGES, Activation, broadcast_up_to_rank_8, dialect, pair
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue


def _as_float32(number: float) -> float:
    return float(np.float32(number))


Scale: TypeAlias = Annotated[float, Field(ge=1e-30, le=1e30), AfterValidator(_as_float32)]
"""A model stores float32. Within these bounds, the kernel's float32 products with powers of two are exact."""


@dialect.op(
    "quantized_add",
    pair("int8 uint8 int16"),
    shape=[broadcast_up_to_rank_8],
    notes=["A model's option pot_scale_int16 is taken as false, which selects the kernel that allows any scale."],
    example={
        "inputs": [{"dtype": "int8", "data": [-128, 0, 100]}, {"dtype": "int8", "data": [5, 6, 127]}],
        "attrs": {"x_scale": 0.5, "y_scale": 0.25, "output_scale": 0.5, "output_zero_point": -3},
    },
)
def quantized_add(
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
) -> Value:
    """ADD where an element stands for scale * (element - zero_point), bit for bit as LiteRT's reference kernels.

    Scales are rounded to float32. int16 has zero points of 0. The result saturates.
    """
    lowest, highest = (0, 0) if x.dtype is DType.INT16 else x.dtype.bounds
    if not all(lowest <= point <= highest for point in (x_zero_point, y_zero_point, output_zero_point)):
        allowed = f"between {lowest} and {highest}" if highest else "0"
        raise InvalidValue(f"the zero points of {x.dtype} must be {allowed}")
    headroom = 15 if x.dtype is DType.INT16 else 20
    common_scale = 2 * max(x_scale, y_scale)
    to_output = common_scale / (2**headroom * output_scale)
    if to_output >= 1:
        raise InvalidValue(f"output_scale must be above 2^-{headroom - 1} of the larger of x_scale and y_scale")

    x_part, y_part = (
        _scaled((operand.to(DType.INT64) - zero_point) << headroom, scale / common_scale)
        for operand, scale, zero_point in ((x, x_scale, x_zero_point), (y, y_scale, y_zero_point))
    )
    total = _scaled(x_part + y_part, to_output) + output_zero_point
    low, high = (
        bound if end is None else _quantized(end, output_scale, output_zero_point, x.dtype)
        for end, bound in zip(RANGES[fused_activation_function], x.dtype.bounds, strict=True)
    )
    return composites.clamped(total, low, high).to(x.dtype)


def _scaled(x: Value, factor: float) -> Value:
    """Times a factor below 1, held as a 31-bit fraction and a right shift. Each of the two steps rounds."""
    fraction, exponent = math.frexp(factor)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    if exponent < -31:
        multiplier, exponent = 0, 0
    high = (x * multiplier + 2**30) >> 31
    # The first step rounds a half up, and the second away from zero.
    return (high + 2 ** (-exponent - 1) - (high < 0).to(x.dtype)) >> -exponent if exponent < 0 else high


def _quantized(real: int, scale: float, zero_point: int, dtype: DType) -> int:
    steps = math.floor(_as_float32(abs(real) / scale) + 0.5)
    if steps >= 2**31:
        raise InvalidValue("output_scale is so small that the activation's bounds overflow int32")
    low, high = dtype.bounds
    return int(min(max(zero_point + (steps if real > 0 else -steps), low), high))
