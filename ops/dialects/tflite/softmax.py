"""SOFTMAX. On quantised tensors it is gemmlowp's fixed-point exponential and reciprocal."""

from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite import gemmlowp, tables
from tensorops.ops.dialects.tflite.common import ACTIVATIONS, as_layers
from tensorops.ops.dialects.tflite.fixed_point import Scale, as_float32, high_product
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue

_ONE = 2**31
_FRACTION_BITS = 26  # of an exponential's argument
_SUM_BITS = 12  # before the point, in the sum of the exponentials


@as_layers.op(
    "softmax",
    [Operand("x", ACTIVATIONS)],
    shape=[rank_of("x", at_least=1)],
    notes=["A quantised result spans 0 to 1 with all of its dtype; that of an int16 x, with the positive half."],
)
def softmax(
    x: Value,
    *,
    beta: Annotated[float, Field(gt=0, le=1e30)] = 1.0,
    x_scale: Scale | None = None,
    out_data_type: DType | None = None,
) -> Value:
    """exp(beta * x) over its sum along the last axis. int8 may give int16."""
    if (dtype := out_data_type or x.dtype) is not x.dtype and (x.dtype, dtype) != (DType.INT8, DType.INT16):
        raise DTypeUnsupported(f"out_data_type must be that of x, or int16 for int8; got {dtype} for {x.dtype}")
    peak = prim.reduce("maximum", x, -1, keepdims=True)
    if x.dtype.is_float:
        weights = prim.exp((x - peak) * beta)
        return weights / prim.reduce("add", weights, -1, keepdims=True)
    (scale,) = fixed.required(x_scale=x_scale)
    if x.dtype is DType.INT16:
        return _of_int16(x.to(DType.INT32) - peak.to(DType.INT32), as_float32(beta) * scale)
    table = constant(_exponentials(as_float32(beta) * scale), DType.INT32)
    weights = prim.gather(table, peak.to(DType.INT64) - x.to(DType.INT64), 0)
    total = prim.reduce("add", _rounded_shift(weights, _SUM_BITS).to(DType.INT64), -1, keepdims=True)
    too_many = InvalidValue("a row's exponentials add up to 512 or more, where LiteRT's kernel has no defined result")
    total = prim.guard(total, refuse=total >= 2**28, error=too_many)
    over_one = sum(((total >> (31 - _SUM_BITS + bit)) > 0).to(total.dtype) for bit in range(1, 9))
    assert isinstance(over_one, Value)
    shares = high_product(weights, _reciprocal((total << (_SUM_BITS - over_one)) - _ONE).to(DType.INT32))
    return fixed.limited(_rounded_shift(shares, over_one.to(DType.INT32) + 31 - dtype.bits) + dtype.bounds[0], dtype, 0)


def _of_int16(below_peak: Value, scale: float) -> Value:
    """One table has exp from -10 to 0, and another the reciprocals from 1 to 2."""
    argument = fixed.scaled(below_peak, [scale / (10 / 65535)], "twice", 2**15 - 1).to(DType.INT32)
    weights = tables.interpolated(
        prim.exp, composites.clamped(argument, -(2**15), None), DType.FLOAT64, 10 / 65535, 2**15 - 1, 2 / 65535
    )
    total = prim.reduce("add", weights.to(DType.INT64), -1, keepdims=True)
    too_many = InvalidValue("a row's exponentials add up to 65,536 or more, where LiteRT's kernel overflows")
    total = prim.guard(total, refuse=total >= 2**31, error=too_many)
    length = (prim.bitcast(total.to(DType.FLOAT64), DType.INT64) >> 52) - 1022  # in bits
    from_one = fixed.limited(_rounded_shift(total << (31 - length), 14) - 3 * 2**15, DType.INT16, 0)
    reciprocal = tables.interpolated(
        lambda x: 1 / (1 + x), from_one.to(DType.INT32), DType.FLOAT64, 1 / 65535, -(2**15), 2 / 65535
    )
    return fixed.limited(_rounded_shift(weights * reciprocal, length.to(DType.INT32) - 1), DType.INT16, 0)


def _rounded_shift(x: Value, places: Value | int) -> Value:
    """x / 2^places, with a half rounded up. Adding the half first could overflow."""
    return ((x >> places - 1) + 1) >> 1


@lru_cache(256)
def _exponentials(step: float) -> Array:
    """exp(-step * n) for n from 0 to 255, with 31 bits of fraction."""
    if (factor := min(step * 2**_FRACTION_BITS, _ONE - 1)) <= 1:
        raise InvalidValue("beta * x_scale must be above 2^-26")
    multiplier, places = fixed.multiplier_of(factor / 2)
    steps = np.arange(min((31 << _FRACTION_BITS) >> places + 1, 255) + 1)
    arguments = gemmlowp.times(-steps << places + 1, multiplier, 31)
    return np.pad(gemmlowp.exp(arguments, _FRACTION_BITS, 31), (0, 256 - len(steps)))


def _reciprocal(x: Value) -> Value:
    """1 / (1 + x) for x from 0 to 1, by three of Newton's steps with 29 bits of fraction."""
    half, one = (x + _ONE) >> 1, _ONE // 4
    estimate = high_product(half, round(-32 / 17 * one)) + round(48 / 17 * one)
    for _ in range(3):
        estimate = estimate + (high_product(estimate, one - high_product(half, estimate)) << 2)
    return select(estimate < _ONE // 2, estimate << 1, _ONE - 1)
