"""SOFTMAX. On quantised tensors it is gemmlowp's fixed-point exponential and reciprocal."""

import math
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import as_layers
from tensorops.ops.dialects.tflite.fixed_point import Scale, as_float32, high_product
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import InvalidValue

_ONE = 2**31
_FRACTION_BITS = 26  # of an exponential's argument
_SUM_BITS = 12  # before the point, in the sum of the exponentials


@as_layers.op(
    "softmax",
    [Operand("x", dtypes("float32 int8 uint8"))],
    shape=[rank_of("x", at_least=1)],
    notes=["A quantised result has the scale 1/256, and the dtype's lowest value as its zero point."],
)
def softmax(x: Value, *, beta: Annotated[float, Field(gt=0, le=1e30)] = 1.0, x_scale: Scale | None = None) -> Value:
    """exp(beta * x) over its sum along the last axis."""
    peak = prim.reduce("maximum", x, -1, keepdims=True)
    if x.dtype.is_float:
        weights = prim.exp((x - peak) * beta)
        return weights / prim.reduce("add", weights, -1, keepdims=True)
    (scale,) = fixed.required(x_scale=x_scale)
    table = constant(_exponentials(as_float32(beta) * scale), DType.INT32)
    weights = prim.gather(table, peak.to(DType.INT64) - x.to(DType.INT64), 0)
    total = prim.reduce("add", _rounded_shift(weights, _SUM_BITS).to(DType.INT64), -1, keepdims=True)
    too_many = InvalidValue("a row's exponentials add up to 512 or more, where LiteRT's kernel has no defined result")
    total = prim.guard(total, refuse=total >= 2**28, error=too_many)
    over_one = sum(((total >> (31 - _SUM_BITS + bit)) > 0).to(total.dtype) for bit in range(1, 9))
    assert isinstance(over_one, Value)
    shares = high_product(weights, _reciprocal((total << (_SUM_BITS - over_one)) - _ONE).to(DType.INT32))
    return fixed.stored(_rounded_shift(shares, over_one.to(DType.INT32) + 31 - 8), x.dtype, x.dtype.bounds[0])


def _rounded_shift(x: Value, places: Value | int) -> Value:
    """x / 2^places, with a half rounded up. Adding the half first could overflow."""
    return ((x >> places - 1) + 1) >> 1


@lru_cache(256)
def _exponentials(step: float) -> Array:
    """exp(-step * n) for n from 0 to 255, with 31 bits of fraction."""
    if (factor := min(step * 2**_FRACTION_BITS, _ONE - 1)) <= 1:
        raise InvalidValue("beta * x_scale must be above 2^-26")
    fraction, places = math.frexp(factor)
    multiplier = math.floor(fraction * _ONE + 0.5)
    multiplier, places = (_ONE // 2, places + 1) if multiplier == _ONE else (multiplier, places)
    farthest = (31 << _FRACTION_BITS) >> places
    return np.array([_exp(_times(-n << places, multiplier)) if n <= farthest else 0 for n in range(256)])


def _times(a: int, b: int) -> int:
    return (a * b + _ONE // 2) >> 31


def _halved(x: int, places: int) -> int:
    return (x + (1 << places - 1) - (x < 0)) >> places


def _exp(x: int) -> int:
    """A Taylor series about -1/8 takes the last quarter of x, and each higher bit is a factor."""
    if x == 0:
        return _ONE - 1
    quarter = 1 << _FRACTION_BITS - 2
    rest = x % quarter - quarter
    offset = (rest << 31 - _FRACTION_BITS) + _ONE // 8
    square = _times(offset, offset)
    higher = _times(_halved(_times(square, square), 2) + _times(square, offset), round(_ONE / 3))
    centre = round(math.exp(-1 / 8) * _ONE)
    result = centre + _times(centre, offset + _halved(higher + square, 1))
    for power in range(-2, 5):
        if (rest - x) >> _FRACTION_BITS + power & 1:
            result = _times(result, round(math.exp(-(2.0**power)) * _ONE))
    return result


def _reciprocal(x: Value) -> Value:
    """1 / (1 + x) for x from 0 to 1, by three of Newton's steps with 29 bits of fraction."""
    half, one = (x + _ONE) >> 1, _ONE // 4
    estimate = high_product(half, round(-32 / 17 * one)) + round(48 / 17 * one)
    for _ in range(3):
        estimate = estimate + (high_product(estimate, one - high_product(half, estimate)) << 2)
    return select(estimate < _ONE // 2, estimate << 1, _ONE - 1)
