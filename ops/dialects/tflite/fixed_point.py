"""The integer arithmetic of LiteRT's reference kernels.

It ends every quantised layer, so it stays in int32 where it can: AVX2 has few instructions for int64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeAlias, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite.common import RANGES, Activation
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.functions.floats import LN_2
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise
from tensorops.ops.reference import evaluate
from tensorops.schemas.dtypes import Array, DType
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


def centred(x: Value, zero_point: int, dtype: DType = DType.INT32) -> Value:
    require_zero_points(x.dtype, zero_point)
    return x.to(dtype) - zero_point if zero_point else x.to(dtype)


def nearest_float32(function: Callable[[Value], Value], x: Value) -> Value:
    """A function's value, as the C library gives it to LiteRT."""
    return function(x.to(DType.FLOAT64)).to(DType.FLOAT32)


def exponents_of(*scales: float) -> list[int] | None:
    """If LiteRT takes them all for powers of two."""
    natural = evaluate(nearest_float32(prim.log, constant(np.array(scales), DType.FLOAT64)))
    logarithms = natural * (1 / np.float32(float(LN_2)))
    return (
        [*map(round, logarithms.tolist())] if (abs(logarithms - logarithms.round()) < np.float32(1e-3)).all() else None
    )


def multiplier_of(factor: float) -> tuple[int, int]:
    """A 31-bit fraction, and the power of two that goes with it."""
    fraction, exponent = math.frexp(factor)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    if exponent > 30 or not math.isfinite(factor):
        raise InvalidValue("the scales are so far apart that their ratio is beyond 2^30")
    return (multiplier, exponent) if exponent >= -31 else (0, 0)


def shortened(multiplier: Array | int) -> Array:
    """As a 15-bit fraction."""
    return np.asarray(np.minimum((multiplier + 2**15) >> 16, 2**15 - 1))


def high_product(x: Value, y: Value | int) -> Value:
    """x * y / 2^31, with a half rounded up."""
    # A constant is broadcast before its cast, which would else be folded, and hide that 32 bits hold it.
    wide = prim.broadcast_to(y, x.shape).to(DType.INT64) if isinstance(y, Value) else y
    return ((x.to(DType.INT64) * wide + 2**30) >> 31).to(x.dtype)


def shifted_right(x: Value, places: int) -> Value:
    """x / 2^places, with a half rounded away from zero. x is an int32 below 2^30."""
    return (x + (x >> 31) + (1 << places - 1)) >> places if places else x


def multiplied(
    x: Value, pairs: Sequence[tuple[int, int]], rounding: Rounding, offset: int = 0, *, is_rectified: bool = False
) -> Value:
    """Times one `multiplier_of`, or one for each position of the last axis, plus an offset. It is int64 if need be.

    `is_rectified` says that whatever is below the offset will be raised to it, so that its rounding does not matter.
    """

    def each(numbers: Array) -> Value:
        return constant(numbers[0] if (numbers == numbers[0]).all() else numbers, x.dtype)

    multipliers, exponents = np.array(pairs, np.int64).T
    if rounding == "once":
        x = x.to(DType.INT64)
        return ((x * each(multipliers) + each(1 << 30 - exponents)) >> each(31 - exponents)) + offset
    if (exponents > 0).any():
        x = (x << each(np.maximum(exponents, 0))).to(DType.INT32).to(x.dtype)
    x, right = high_product(x, each(multipliers)), np.maximum(-exponents, 0)
    if right.any() and not is_rectified:
        x = x + ((x >> x.dtype.bits - 1) & each(-np.sign(right)))
    # |x| is at most its multiplier. Where that leaves no room to add the half, all but one place are shifted first.
    for last in (right, np.sign(right)):
        addend = (1 << last >> 1) + (offset << last)
        if ((multipliers >> right - last) + abs(addend) < 2**31 - 1).all():
            break
    else:
        x = x.to(DType.INT64)
    x = x >> each(right - last) if (right > last).any() else x
    return (x + each(addend)) >> each(last)


def scaled(
    x: Value, factors: Sequence[float], rounding: Rounding, offset: int = 0, *, is_rectified: bool = False
) -> Value:
    """As `multiplied`, by real factors. The int64 sums of int16 layers are rounded once, by 16 bits of a multiplier."""
    if rounding != "float64" and x.dtype is DType.INT64:
        multipliers, exponents = np.array([*map(multiplier_of, factors)], np.int64).T
        if exponents.max() >= 15:
            raise InvalidValue("the scales are so far apart that their ratio is beyond 2^14")
        half, places = constant(1 << 14 - exponents, x.dtype), constant(15 - exponents, x.dtype)
        return ((x * constant(shortened(multipliers), x.dtype) + half) >> places).to(DType.INT32) + offset
    if rounding != "float64":
        return multiplied(x, [*map(multiplier_of, factors)], rounding, offset, is_rectified=is_rectified)
    real = x.to(DType.FLOAT64) * constant(np.array(factors[0] if len(factors) == 1 else factors), DType.FLOAT64)
    return rounded(composites.clamped(real, -(2**30), 2**30)).to(DType.INT32) + offset


def scaled_with_headroom(x: Value, headroom: int, factor: float, rounding: Rounding) -> Value:
    """`scaled` of x * 2^headroom, which is at most 2^30 in size, by at most 1/2."""
    if rounding != "twice":
        return scaled(x << headroom, [factor], rounding).to(x.dtype)
    (multiplier, exponent), places = multiplier_of(factor), 31 - headroom
    upper, lower = divmod(multiplier, 1 << places)  # The product with each part fits in int32.
    product = x * upper + ((x * lower + (1 << places - 1)) >> places) if lower else x * upper
    return shifted_right(product, -exponent)


def rounded(x: Value) -> Value:
    """To the nearest whole number, and a half away from zero."""
    almost_half = 0.5 - float(np.finfo(x.dtype.numpy).epsneg) / 2  # Adding 0.5 would round this very number up to 1.
    return elementwise(Elementwise.TRUNC, x + elementwise(Elementwise.COPYSIGN, almost_half, x))


def requantized(
    x: Value,
    factors: Sequence[float],
    rounding: Rounding,
    dtype: DType,
    zero_point: int,
    scale: float = 1,
    activation: Activation = "NONE",
) -> Value:
    """An int32 times one factor, or one for each position of the last axis, and then `stored`."""
    require_zero_points(dtype, zero_point)
    low, _ = _range(dtype, zero_point, scale, activation)
    steps = scaled(x, factors, rounding, zero_point, is_rectified=low >= zero_point)
    return limited(steps, dtype, zero_point, scale, activation)


def stored(steps: Value, dtype: DType, zero_point: int, scale: float = 1, activation: Activation = "NONE") -> Value:
    """Moved by the zero point, and limited to the dtype and to the activation's range."""
    require_zero_points(dtype, zero_point)
    return limited(steps + zero_point if zero_point else steps, dtype, zero_point, scale, activation)


def limited(x: Value, dtype: DType, zero_point: int, scale: float = 1, activation: Activation = "NONE") -> Value:
    """A cast that saturates is one instruction, and after it a vector holds more elements, so it comes first."""
    (lowest, highest), (low, high) = dtype.bounds, _range(dtype, zero_point, scale, activation)
    if x.dtype.is_float:
        return composites.clamped(x, low, high).to(dtype)
    x = prim.minimum(prim.maximum(x, lowest), highest).to(dtype)
    x = prim.maximum(x, low) if low > lowest else x
    return prim.minimum(x, high) if high < highest else x


def _range(dtype: DType, zero_point: int, scale: float, activation: Activation) -> list[int]:
    ends = zip(RANGES[activation], dtype.bounds, strict=True)
    return [int(bound) if end is None else _quantized(end, scale, zero_point, dtype) for end, bound in ends]


def _quantized(real: int, scale: float, zero_point: int, dtype: DType) -> int:
    steps = math.floor(as_float32(abs(real) / scale) + 0.5)
    if steps >= 2**31:
        raise InvalidValue("output_scale is so small that the activation's bounds overflow int32")
    low, high = dtype.bounds
    return int(min(max(zero_point + (steps if real > 0 else -steps), low), high))
