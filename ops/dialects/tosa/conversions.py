"""CAST and RESCALE."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa.common import STORABLE, defined, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import DType, dtypes, in_order
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue, RankMismatch, ShapeMismatch, UnpredictableResult
from tensorops.schemas.messages import listing

CASTS = {
    DType.BOOL: dtypes("int8 int16 int32 int64 float32"),
    DType.INT8: dtypes("bool int16 int32 float16 bfloat16 float32"),
    DType.INT16: dtypes("bool int8 int32 float16 bfloat16 float32"),
    DType.INT32: dtypes("bool int8 int16 int64 float16 bfloat16 float32"),
    DType.INT64: dtypes("bool int32"),
    DType.FLOAT16: dtypes("int8 int16 int32 float32"),
    DType.BFLOAT16: dtypes("int8 int16 int32 float32"),
    DType.FLOAT32: dtypes("bool int8 int16 int32 float16 bfloat16"),
}
RESCALABLE = dtypes("int8 int16 int32")


def _listed(given: object) -> object:
    return [given] if type(given) is int else given


PerChannel: TypeAlias = Annotated[
    list[Annotated[int, Field(ge=-(2**31), lt=2**31)]],
    Field(max_length=2**16, fail_fast=True),
    BeforeValidator(_listed),
]


@dialect.op(
    "cast",
    [Operand("input", STORABLE)],
    notes=[f"{source} casts to {listing(in_order(targets))}." for source, targets in CASTS.items()],
    example={"attrs": {"out_dtype": "int8"}},
)
def cast(x: Value, *, out_dtype: DType) -> Value:
    """Cast. Integers wrap. A float rounds to the nearest even integer and saturates; NaN is `unpredictable_result`."""
    if out_dtype not in CASTS[x.dtype]:
        targets = listing(in_order(CASTS[x.dtype]), "or")
        raise DTypeUnsupported(f"{x.dtype} casts only to {targets}, got {out_dtype}; go by way of one of those")
    if not (x.dtype.is_float and out_dtype.is_integer):
        return x.to(out_dtype)
    x = defined(x, unless=prim.isnan(x), what="a NaN is cast to an integer", remedy="select another value there")
    return composites.clamped(elementwise(Elementwise.RINT, x.to(DType.FLOAT64)), *out_dtype.bounds).to(out_dtype)


@dialect.op(
    "rescale",
    [Operand("input", RESCALABLE)],
    notes=[
        "TOSA's integers have no sign of their own: with input_unsigned or output_unsigned, an int8 or int16 "
        "tensor holds the bits of unsigned values, and that side's zero point is unsigned too.",
        "The 48-bit input and INEXACT_ROUND are not offered.",
    ],
    example={
        "inputs": [{"dtype": "int32", "data": [-300, 5, 300]}],
        "attrs": {"out_dtype": "int8", "multiplier": 2**30, "shift": 31},
    },
)
def rescale(
    x: Value,
    *,
    out_dtype: DType,
    multiplier: PerChannel,
    shift: PerChannel,
    input_zp: int = 0,
    output_zp: int = 0,
    scale32: bool = True,
    rounding_mode: Literal["SINGLE_ROUND", "DOUBLE_ROUND"] = "SINGLE_ROUND",
    per_channel: bool = False,
    input_unsigned: bool = False,
    output_unsigned: bool = False,
) -> Value:
    """(input - input_zp) * multiplier / 2^shift + output_zp, rounded half up and saturated.

    With per_channel, there is a multiplier and a shift for each position of the last axis. A value that does not
    fit its shift, or with scale32 off a scaled value that does not fit int32, is `unpredictable_result`.
    """
    if out_dtype not in RESCALABLE:
        raise DTypeUnsupported(f"out_dtype must be {listing(in_order(RESCALABLE), 'or')}, got {out_dtype}")
    if input_unsigned + output_unsigned > (DType.INT32 not in (x.dtype, out_dtype)):
        raise InvalidValue("at most one side may be unsigned, and neither when the input or the result is int32")
    if rounding_mode == "DOUBLE_ROUND" and not scale32:
        raise InvalidValue("DOUBLE_ROUND needs scale32")
    source = _read_as(x.dtype, input_unsigned, "input_zp", input_zp)
    target = _read_as(out_dtype, output_unsigned, "output_zp", output_zp)
    factor, places = _scales(x, multiplier, shift, per_channel, DType.INT32 if scale32 else DType.INT16)

    value, half = x.to(source).to(DType.INT64) - input_zp, constant(1, DType.INT64) << (places - 1)
    if scale32:
        outside = (value < -half) | (value >= half)
        value = defined(value, unless=outside, what="a value does not fit in shift bits", remedy="shift further")
    if rounding_mode == "DOUBLE_ROUND":
        half = half + (places > 31).to(DType.INT64) * ((value >= 0).to(DType.INT64) * 2**31 - 2**30)
    scaled = ((value * factor + half) >> places) + output_zp
    outside = (prim.minimum(scaled, scaled - output_zp) < -(2**31)) | (
        prim.maximum(scaled, scaled - output_zp) >= 2**31
    )
    scaled = defined(scaled, unless=outside, what="a scaled value overflows int32", remedy="shift further")
    return composites.clamped(scaled, *target.bounds).to(out_dtype)


def _read_as(dtype: DType, is_unsigned: bool, name: str, zero_point: int) -> DType:
    """The dtype that one side's bits stand for, once its zero point is known to suit it."""
    meant = DType(f"u{dtype}") if is_unsigned else dtype
    low, high = meant.bounds
    if meant.bits == 8 and not low <= zero_point <= high:
        raise InvalidValue(f"{name} must be between {low} and {high} for {meant}")
    allowed = (0, 32768) if meant is DType.UINT16 else (0,)
    if meant.bits > 8 and zero_point not in allowed:
        raise InvalidValue(f"{name} must be {listing(allowed, 'or')} for {meant}")
    return meant


def _scales(x: Value, multiplier: list[int], shift: list[int], per_channel: bool, width: DType) -> tuple[Value, Value]:
    if per_channel and not x.rank:
        raise RankMismatch("per_channel needs an input of rank 1 or more")
    shape = x.shape[-1:] if per_channel else ()
    count = x.shape[-1] if per_channel else 1
    if not len(multiplier) == len(shift) == count:
        raise ShapeMismatch(f"multiplier and shift need length {count}, got {len(multiplier)} and {len(shift)}")
    if max(multiplier) > width.bounds[1]:
        raise InvalidValue(f"with scale32 off, multiplier must fit {width}")
    if min(multiplier) < 0 or min(shift) < 2 or max(shift) > 62:
        raise UnpredictableResult("TOSA defines only a multiplier that is not negative, and a shift from 2 to 62")
    return constant(np.reshape(multiplier, shape), DType.INT64), constant(np.reshape(shift, shape), DType.INT64)
