"""The integer arithmetic of LiteRT's reference kernels. Values are int64 that hold int32."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite.common import RANGES, Activation
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest, InvalidValue

_Given = TypeVar("_Given")


def as_float32(number: float) -> float:
    return float(np.float32(number))


def _listed(given: object) -> object:
    return given if isinstance(given, list) else [given]


Scale: TypeAlias = Annotated[float, Field(ge=1e-30, le=1e30), AfterValidator(as_float32)]
"""A model stores float32. Within these bounds, the kernel's float32 products with powers of two are exact."""
ScaleOrZero: TypeAlias = Annotated[float, Field(ge=0, le=1e30), AfterValidator(as_float32)]
"""One that nothing is divided by. A quantiser may give 0 to a channel of zeros."""
_PER_CHANNEL = Field(min_length=1, max_length=2**20, fail_fast=True)
Scales: TypeAlias = Annotated[list[ScaleOrZero], _PER_CHANNEL, BeforeValidator(_listed)]
"""One, or one for each channel."""
ZeroPoints: TypeAlias = Annotated[list[int], _PER_CHANNEL, BeforeValidator(_listed)]
Rounding: TypeAlias = Literal["twice", "once", "float64"]
"""How a sum is scaled: in gemmlowp's two steps, by one shift that rounds a half up, or in float64."""


def required(**scales: _Given | None) -> list[_Given]:
    if missing := [name for name, scale in scales.items() if scale is None]:
        raise InvalidRequest(f"quantised operands need the attr {missing[0]}")
    return [scale for scale in scales.values() if scale is not None]


def require_zero_points(dtype: DType, *points: int) -> None:
    lowest, highest = (0, 0) if dtype is DType.INT16 else dtype.bounds
    if not all(lowest <= point <= highest for point in points):
        raise InvalidValue(f"the zero points of {dtype} must be {f'between {lowest} and {highest}' if highest else 0}")


def centred(x: Value, zero_point: int, dtype: DType = DType.INT64) -> Value:
    require_zero_points(x.dtype, zero_point)
    return x.to(dtype) - zero_point if zero_point else x.to(dtype)


def multiplier_of(factor: float) -> tuple[int, int]:
    """A 31-bit fraction, and the power of two that goes with it."""
    fraction, exponent = math.frexp(factor)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    if exponent > 30 or not math.isfinite(factor):
        raise InvalidValue("the scales are so far apart that their ratio is beyond 2^30")
    return (multiplier, exponent) if exponent >= -31 else (0, 0)


def high_product(x: Value, y: Value | int) -> Value:
    """x * y / 2^31, with a half rounded up."""
    return (x * y + 2**30) >> 31


def shifted_right(x: Value, places: Value | int) -> Value:
    """x / 2^places, with a half rounded away from zero."""
    places = places if isinstance(places, Value) else constant(places, x.dtype)
    half = (constant(1, x.dtype) << places) >> 1
    return (x + select(x < 0, prim.maximum(half - 1, 0), half)) >> places


def multiplied(x: Value, pairs: Sequence[tuple[int, int]], rounding: Rounding = "twice") -> Value:
    """Times one `multiplier_of`, or one for each position of the last axis."""
    multipliers, exponents = np.array(pairs[0] if len(pairs) == 1 else pairs, np.int64).T
    multiplier, left, right = (
        constant(each, x.dtype) for each in (multipliers, np.maximum(exponents, 0), np.maximum(-exponents, 0))
    )
    if rounding == "once":
        return (x * multiplier + constant(1 << 30 - exponents, x.dtype)) >> constant(31 - exponents, x.dtype)
    if np.any(exponents > 0):
        x = (x << left).to(DType.INT32).to(x.dtype)
    return shifted_right(high_product(x, multiplier), right)


def scaled(x: Value, factors: Sequence[float], rounding: Rounding = "twice") -> Value:
    if rounding != "float64":
        return multiplied(x, [*map(multiplier_of, factors)], rounding)
    real = x.to(DType.FLOAT64) * constant(np.array(factors[0] if len(factors) == 1 else factors), DType.FLOAT64)
    return composites.clamped(rounded(real), -(2**31), 2**31 - 1).to(x.dtype)


def rounded(x: Value) -> Value:
    """To the nearest whole number, and a half away from zero."""
    whole = prim.floor(abs(x))
    size = whole + (abs(x) - whole >= 0.5).to(x.dtype)
    return select(x < 0, -size, size)


def stored(steps: Value, dtype: DType, zero_point: int, scale: float = 1, activation: Activation = "NONE") -> Value:
    """Moved by the zero point, and limited to the dtype and to the activation's range."""
    require_zero_points(dtype, zero_point)
    return limited(steps + zero_point, dtype, zero_point, scale, activation)


def limited(x: Value, dtype: DType, zero_point: int, scale: float, activation: Activation) -> Value:
    ends = zip(RANGES[activation], dtype.bounds, strict=True)
    low, high = (bound if end is None else _quantized(end, scale, zero_point, dtype) for end, bound in ends)
    return composites.clamped(x, low, high).to(dtype)


def _quantized(real: int, scale: float, zero_point: int, dtype: DType) -> int:
    steps = math.floor(as_float32(abs(real) / scale) + 0.5)
    if steps >= 2**31:
        raise InvalidValue("output_scale is so small that the activation's bounds overflow int32")
    low, high = dtype.bounds
    return int(min(max(zero_point + (steps if real > 0 else -steps), low), high))
