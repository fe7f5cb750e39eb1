"""The elementwise unary, binary, ternary and comparison operators, and the activations."""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa.common import (
    ELEMENTWISE,
    FLOATS,
    NUMBERS,
    TENSOR,
    WIDE_INTEGERS,
    NanMode,
    ZeroPoint,
    defined,
    dialect,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.ops.op import Operand, condition
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import BOOL, SIGNED, DType, DTypes, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch, UnpredictableResult
from tensorops.schemas.inputs import BareNumber
from tensorops.schemas.messages import about
from tensorops.schemas.values import scalar_to_array

SELECTABLE = dtypes("bool int8 int16 int32 float16 bfloat16 float32 float64")
SELECTABLE_1_1 = SELECTABLE - {DType.FLOAT64} | {DType.INT64}

dialect.add(
    "select",
    [condition("cond"), Operand("then_val", SELECTABLE), Operand("else_val", SELECTABLE)],
    select,
    "Pick from then_val where cond is true, and else from else_val.",
    shape=ELEMENTWISE,
    evidence="Read from an earlier TOSA's source. Checked by running tosa-tools 2026.11.0 where they agree.",
)

dialect.add(
    "select@1.1",
    [condition("cond"), Operand("then_val", SELECTABLE_1_1), Operand("else_val", SELECTABLE_1_1)],
    select,
    "Pick from then_val where cond is true, and else from else_val. This version adds int64 and drops float64.",
    shape=ELEMENTWISE,
)


def _pair(allowed: DTypes) -> list[Operand]:
    return [Operand("input1", allowed), Operand("input2", allowed)]


def _binary(name: str, allowed: DTypes, lower: Callable[..., Value], summary: str) -> None:
    dialect.add(name, _pair(allowed), lower, summary, shape=ELEMENTWISE)


def _unary(name: str, allowed: DTypes, lower: Callable[..., Value], summary: str, operand: str = "input1") -> None:
    dialect.add(name, [Operand(operand, allowed)], lower, summary)


@dialect.op("add", _pair(NUMBERS), shape=ELEMENTWISE)
def add(a: Value, b: Value) -> Value:
    """Add elementwise. Integer overflow is `unpredictable_result`."""
    if a.dtype.is_float:
        return a + b
    what, remedy = (
        f"the sum of input1 and input2 overflows {a.dtype}",
        "use smaller values, or onnx.Add if it should wrap",
    )
    return defined(a, unless=composites.overflowed(a, b, a + b), what=what, remedy=remedy) + b


@dialect.op("sub", _pair(NUMBERS), shape=ELEMENTWISE)
def sub(a: Value, b: Value) -> Value:
    """Subtract input2 from input1. Integer overflow is `unpredictable_result`."""
    if a.dtype.is_float:
        return a - b
    what, remedy = f"input1 less input2 overflows {a.dtype}", "use smaller values, or onnx.Sub if it should wrap"
    return defined(a, unless=((a ^ b) & (a ^ (a - b))) < 0, what=what, remedy=remedy) - b


@dialect.op("mul", _pair(FLOATS | SIGNED), shape=ELEMENTWISE)
def mul(a: Value, b: Value, *, shift: Annotated[int, Field(ge=0, le=63)] = 0) -> Value:
    """Multiply. int8 and int16 give int32, and wider integers wrap.

    An int32 product may be shifted right, rounding half up; one that then overflows is `unpredictable_result`.
    """
    if not shift:
        return a.to(DType.INT32) * b.to(DType.INT32) if a.dtype in (DType.INT8, DType.INT16) else a * b
    if a.dtype is not DType.INT32:
        raise UnpredictableResult(f"TOSA defines a shift other than 0 only for int32, got {a.dtype}")
    product = (((a.to(DType.INT64) * b.to(DType.INT64)) >> (shift - 1)) + 1) >> 1
    overflows = product.ne(product.to(DType.INT32).to(DType.INT64))
    return defined(product, unless=overflows, what="the product overflows int32", remedy="shift further").to(a.dtype)


@dialect.op("intdiv", _pair(WIDE_INTEGERS), shape=ELEMENTWISE)
def intdiv(a: Value, b: Value) -> Value:
    """Divide, rounding toward zero. A divisor of 0, and the lowest integer over -1, are `unpredictable_result`."""
    b = defined(b, unless=b.eq(0), what="input2 holds a 0", remedy="select another divisor there")
    overflows = a.eq(a.dtype.bounds[0]) & b.eq(-1)
    a = defined(a, unless=overflows, what=f"a quotient overflows {a.dtype}", remedy="use smaller values")
    return composites.truncated_quotient(a, b)


@dialect.op("pow", _pair(FLOATS), shape=ELEMENTWISE)
def power(x: Value, y: Value) -> Value:
    """Raise input1 to the power input2.

    A negative base, 0 to a power that is not positive, NaN and infinities are `unpredictable_result`.
    """
    is_finite = (abs(x) < float("inf")) & (abs(y) < float("inf"))
    outside = ~is_finite | (x < 0) | (x.eq(0) & (y <= 0))
    what = "a base is negative, 0 has a power that is not positive, or an operand is not finite"
    return elementwise(Elementwise.POWER, defined(x, unless=outside, what=what, remedy="clamp the operands"), y)


def _count(count: Value) -> Value:
    bits = count.dtype.bits
    outside = (count < 0) | (count >= bits)
    return defined(count, unless=outside, what="a count is negative or past the width", remedy=f"use 0 to {bits - 1}")


@dialect.op("arithmetic_right_shift", _pair(SIGNED), shape=ELEMENTWISE)
def arithmetic_right_shift(x: Value, count: Value, *, round: bool = False) -> Value:
    """Shift right, copying the sign; with round, half rounds up.

    A count outside the width is `unpredictable_result`.
    """
    count = _count(count)
    return (x >> count) + select(count > 0, (x >> (count - 1)) & 1, 0) if round else x >> count


def _logical_right_shift(x: Value, count: Value) -> Value:
    unsigned = DType(f"u{x.dtype}")
    return (x.to(unsigned) >> _count(count).to(unsigned)).to(x.dtype)


def _extreme(beats: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lower(a: Value, b: Value, *, nan_mode: NanMode = "PROPAGATE") -> Value:
        if not a.dtype.is_float:
            return select(beats(a, b), a, b)
        return select(beats(a, b) | prim.isnan(a if nan_mode == "PROPAGATE" else b), a, b)

    return lower


_maximum = _extreme(lambda a, b: a >= b)
_minimum = _extreme(lambda a, b: a < b)

_OUTSIDE = "A count outside the width is `unpredictable_result`."
_binary("logical_left_shift", SIGNED, lambda x, count: x << _count(count), f"Shift left. {_OUTSIDE}")
_binary("logical_right_shift", SIGNED, _logical_right_shift, f"Shift right, filling with zeros. {_OUTSIDE}")
_binary("maximum", NUMBERS, _maximum, "The larger value. nan_mode says whether a NaN wins.")
_binary("minimum", NUMBERS, _minimum, "The smaller value. nan_mode says whether a NaN wins.")
_binary("bitwise_and", SIGNED, lambda a, b: a & b, "And, bit by bit.")
_binary("bitwise_or", SIGNED, lambda a, b: a | b, "Or, bit by bit.")
_binary("bitwise_xor", SIGNED, lambda a, b: a ^ b, "Exclusive or, bit by bit.")
_binary("logical_and", BOOL, lambda a, b: a & b, "Whether both are true.")
_binary("logical_or", BOOL, lambda a, b: a | b, "Whether either is true.")
_binary("logical_xor", BOOL, lambda a, b: a ^ b, "Whether exactly one is true.")
_binary("equal", NUMBERS, Value.eq, "input1 == input2.")
_binary("greater", NUMBERS, lambda a, b: a > b, "input1 > input2.")
_binary("greater_equal", NUMBERS, lambda a, b: a >= b, "input1 >= input2.")


@dialect.op(
    "table",
    [Operand("input1", dtypes("int8 int16")), Operand("table", dtypes("int8 int16"))],
    shape=[*TENSOR, rank_of("table", exactly=1)],
    example={"inputs": [{"dtype": "int8", "data": [-128, 0]}, {"dtype": "int8", "data": list(range(127, -129, -1))}]},
)
def table(x: Value, entries: Value) -> Value:
    """Look up int8 in 256 entries; or interpolate int16 among 513, giving int32 with 7 fractional bits.

    A step between two int16 entries that itself overflows int16 is `unpredictable_result`.
    """
    needed = 256 if x.dtype is DType.INT8 else 513
    if entries.size != needed:
        raise ShapeMismatch(f"table needs {needed} entries for {x.dtype}, got {entries.size}")
    position = x.to(DType.INT64) - x.dtype.bounds[0]
    if x.dtype is DType.INT8:
        return prim.gather(entries, position, 0)
    base, following = (prim.gather(entries, (position >> 7) + step, 0).to(DType.INT32) for step in (0, 1))
    slope = following - base
    steep = (slope < -(2**15)) | (slope >= 2**15)
    slope = defined(slope, unless=steep, what="a step in the table overflows int16", remedy="use a smoother table")
    return composites.add(base << 7, slope * (position & 127).to(DType.INT32))


def _negatable(x: Value) -> Value:
    if x.dtype.is_float:
        return x
    return defined(
        x, unless=x.eq(x.dtype.bounds[0]), what=f"the result overflows {x.dtype}", remedy="use a wider dtype"
    )


@dialect.op("negate", [Operand("input1", FLOATS | SIGNED)])
def negate(x: Value, *, input1_zp: ZeroPoint = 0, output_zp: ZeroPoint = 0) -> Value:
    """Negate. int8, which alone has zero points, and int16 saturate; wider overflow is `unpredictable_result`."""
    if (input1_zp or output_zp) and x.dtype is not DType.INT8:
        raise InvalidValue(f"the zero points must be 0 unless input1 is int8, got {x.dtype}")
    if x.dtype in NUMBERS:
        return -_negatable(x)
    return composites.clamped(input1_zp + output_zp - x.to(DType.INT32), *x.dtype.bounds).to(x.dtype)


@dialect.op("clz", [Operand("input1", WIDE_INTEGERS)])
def clz(x: Value) -> Value:
    """The number of zero bits above the highest one bit."""
    rest, zeros, step = x, constant(x.dtype.bits, x.dtype), x.dtype.bits // 2
    while step:
        is_high = (rest >> step) > 0
        rest, zeros, step = select(is_high, rest >> step, rest), select(is_high, zeros - step, zeros), step // 2
    return select(x < 0, 0, zeros - rest)


@dialect.op("clamp", [Operand("input", FLOATS | dtypes("int8 int16"))], example={"attrs": {"min_val": 2, "max_val": 3}})
def clamp(x: Value, *, min_val: BareNumber, max_val: BareNumber, nan_mode: NanMode = "PROPAGATE") -> Value:
    """Limit the input to the range from min_val to max_val. Where nan_mode is IGNORE, a NaN becomes min_val."""
    with about("min_val and max_val", "attrs"):
        low, high = (scalar_to_array(end, x.dtype).item() for end in (min_val, max_val))
    if not low <= high:
        raise InvalidValue("min_val may not be above max_val, and neither may be NaN")
    return _minimum(_maximum(x, constant(low, x.dtype), nan_mode=nan_mode), constant(high, x.dtype), nan_mode=nan_mode)


_unary("abs", NUMBERS, lambda x: abs(_negatable(x)), "The magnitude. The lowest integer is `unpredictable_result`.")
_unary("bitwise_not", SIGNED, lambda x: ~x, "Flip every bit.")
_unary("logical_not", BOOL, lambda x: ~x, "Whether an element is false.")
_unary("ceil", FLOATS, prim.function(Elementwise.CEIL), "Round up.")
_unary("floor", FLOATS, prim.function(Elementwise.FLOOR), "Round down.")
_unary("exp", FLOATS, prim.exp, "e to the power of the input.")
_unary("log", FLOATS, prim.log, "The natural logarithm.")
_unary("sin", FLOATS, prim.function(Elementwise.SIN), "The sine.")
_unary("cos", FLOATS, prim.function(Elementwise.COS), "The cosine.")
_unary("reciprocal", FLOATS, lambda x: 1 / x, "1 / input1.")
_unary("rsqrt", FLOATS, composites.reciprocal_root, "1 over the square root.")
_unary("erf", FLOATS, prim.erf, "The error function.", "input")
_unary("sigmoid", FLOATS, composites.sigmoid, "1 / (1 + exp(-input)).", "input")
_unary("tanh", FLOATS, prim.tanh, "The hyperbolic tangent.", "input")
