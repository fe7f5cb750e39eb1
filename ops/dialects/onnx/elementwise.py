"""Arithmetic, comparisons, logic and casts."""

from collections.abc import Callable
from functools import reduce
from typing import Literal

import ml_dtypes

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx.common import INDEX, DataType, dialect, on_onnxruntime, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.ops.op import Operand, condition
from tensorops.ops.rules import Arguments, as_given, broadcast, leading_dtype, one_element
from tensorops.schemas.dtypes import ANY, BOOL, FLOATS, INTEGERS, NUMERIC, SIGNED, DType, DTypes
from tensorops.schemas.errors import DTypeMismatch, InvalidValue

on_onnxruntime.add(
    "Where",
    [condition("condition"), Operand("X"), Operand("Y")],
    select,
    "Pick from X where the condition is true, and else from Y.",
    shape=[broadcast],
)

on_onnxruntime.add(
    "Add",
    [Operand("A", NUMERIC), Operand("B", NUMERIC)],
    composites.add,
    "Add elementwise. Integers wrap.",
    shape=[broadcast],
)


def _unary(name: str, operand: str, dtypes: DTypes, lower: Elementwise | Callable[..., Value], summary: str) -> None:
    on_onnxruntime.add(
        name, [Operand(operand, dtypes)], prim.function(lower) if isinstance(lower, str) else lower, summary
    )


def _binary(name: str, dtypes: DTypes, lower: Callable[..., Value], summary: str) -> None:
    on_onnxruntime.add(name, [Operand("A", dtypes), Operand("B", dtypes)], lower, summary, shape=[broadcast])


def _nonzero_divisor(b: Value) -> Value:
    return prim.guard(b, refuse=b.eq(0), error=InvalidValue("B holds a 0, and integers cannot be divided by 0"))


def _divide(a: Value, b: Value) -> Value:
    return a / b if a.dtype.is_float else composites.truncated_quotient(a, _nonzero_divisor(b))


@on_onnxruntime.op(
    "Mod", [Operand("A", NUMERIC), Operand("B", NUMERIC)], shape=[broadcast], example={"inputs": [[7, -7], 3]}
)
def modulo(a: Value, b: Value, *, fmod: bool = False) -> Value:
    """The remainder, with the sign of B, or of A if fmod is set. An integer divisor of 0 is `invalid_value`."""
    return elementwise(
        Elementwise.FMOD if fmod else Elementwise.REMAINDER, a, b if a.dtype.is_float else _nonzero_divisor(b)
    )


dialect.add("Log1p", [Operand("input", FLOATS)], prim.log1p, "log(1 + input), which keeps the digits of a small input.")
dialect.add("Expm1", [Operand("input", FLOATS)], prim.expm1, "exp(input) - 1, which keeps the digits of a small input.")

_binary("Sub", NUMERIC, lambda a, b: a - b, "Subtract B from A. Integers wrap.")
_binary("Mul", NUMERIC, lambda a, b: a * b, "Multiply. Integers wrap.")
_binary("Div", NUMERIC, _divide, "Divide. Integer quotients round toward zero; a divisor of 0 is `invalid_value`.")
_binary("Equal", ANY, Value.eq, "A == B.")
_binary("Less", NUMERIC, lambda a, b: a < b, "A < B.")
_binary("LessOrEqual", NUMERIC, lambda a, b: a <= b, "A <= B.")
_binary("Greater", NUMERIC, lambda a, b: a > b, "A > B.")
_binary("GreaterOrEqual", NUMERIC, lambda a, b: a >= b, "A >= B.")
_binary("And", BOOL, lambda a, b: a & b, "Whether both are true.")
_binary("Or", BOOL, lambda a, b: a | b, "Whether either is true.")
_binary("Xor", BOOL, lambda a, b: a ^ b, "Whether exactly one is true.")
_binary("BitwiseAnd", INTEGERS, lambda a, b: a & b, "And, bit by bit.")
_binary("BitwiseOr", INTEGERS, lambda a, b: a | b, "Or, bit by bit.")
_binary("BitwiseXor", INTEGERS, lambda a, b: a ^ b, "Exclusive or, bit by bit.")

_unary("Not", "X", BOOL, Elementwise.INVERT, "Whether an element is false.")
_unary("BitwiseNot", "X", INTEGERS, Elementwise.INVERT, "Flip every bit.")
_unary("Abs", "X", NUMERIC, Elementwise.ABSOLUTE, "The magnitude.")
_unary("Neg", "X", FLOATS | SIGNED, Elementwise.NEGATIVE, "Negate.")
_unary("Sign", "input", NUMERIC, Elementwise.SIGN, "-1, 0 or 1.")
_unary("Reciprocal", "X", FLOATS, lambda x: 1 / x, "1 / X.")
_unary("Sqrt", "X", FLOATS, Elementwise.SQRT, "The square root.")
_unary("Floor", "X", FLOATS, Elementwise.FLOOR, "Round down.")
_unary("Ceil", "X", FLOATS, Elementwise.CEIL, "Round up.")
_unary("Round", "X", FLOATS, Elementwise.RINT, "Round to the nearest integer, and ties to even.")
_unary("Exp", "input", FLOATS, Elementwise.EXP, "e to the power of the input.")
_unary("Log", "input", FLOATS, Elementwise.LOG, "The natural logarithm.")
_unary("Erf", "input", FLOATS, Elementwise.ERF, "The error function.")
_unary("IsNaN", "X", FLOATS, Elementwise.ISNAN, "Whether an element is NaN.")
for _name, _word in (("sin", "sine"), ("cos", "cosine"), ("tan", "tangent")):
    for _form, _summary in (("{}", ""), ("a{}", "inverse "), ("{}h", "hyperbolic "), ("a{}h", "inverse hyperbolic ")):
        _primitive = Elementwise(_form.format(_name))
        _unary(_primitive.capitalize(), "input", FLOATS, _primitive, f"The {_summary}{_word}.")


@on_onnxruntime.op("IsInf", [Operand("X", FLOATS)])
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    """Whether an element is an infinity of a sign that is looked for."""
    return prim.isinf(x) & ((x < 0) & detect_negative | (x > 0) & detect_positive)


def exponent_of_its_own(values: Arguments) -> list[DType]:
    """`Y` may have another dtype than `X`, whose dtype the result has."""
    base, exponent = values
    takes_base = exponent.is_bare and (base.dtype.is_float or exponent.dtype.is_integer)
    return [leading_dtype(values), leading_dtype(values) if takes_base else exponent.dtype]


@on_onnxruntime.op(
    "Pow", [Operand("X", FLOATS | INDEX), Operand("Y", NUMERIC)], dtype=exponent_of_its_own, shape=[broadcast]
)
def power(x: Value, y: Value) -> Value:
    """Raise X to the power Y. Between integers, a negative exponent is `invalid_value`."""
    common = x.dtype if x.dtype is y.dtype else DType.FLOAT64 if x.dtype.is_float or y.dtype.is_float else DType.INT64
    return composites.power(x.to(common), y.to(common)).to(x.dtype)


@on_onnxruntime.op(
    "BitShift",
    [Operand("X", INTEGERS), Operand("Y", INTEGERS)],
    shape=[broadcast],
    example={"attrs": {"direction": "LEFT"}},
)
def bit_shift(x: Value, y: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    """Shift X by Y bits. A negative count, or one past the width, gives 0, or -1 if a negative X goes right."""
    return x << y if direction == "LEFT" else x >> y


def _variadic(name: str, dtypes: DTypes, lower: Callable[..., Value], summary: str) -> None:
    on_onnxruntime.add(name, [Operand("data_0", dtypes, variadic=True)], lower, summary, shape=[broadcast])


def _mean(*data: Value) -> Value:
    return (reduce(composites.add, map(prim.widened, data)) / len(data)).to(data[0].dtype)


_variadic("Max", NUMERIC, lambda *data: reduce(prim.maximum, data), "The largest of the operands.")
_variadic("Min", NUMERIC, lambda *data: reduce(prim.minimum, data), "The smallest of the operands.")
_variadic("Sum", FLOATS, lambda *data: reduce(composites.add, data), "The sum of the operands.")
_variadic("Mean", FLOATS, _mean, "The mean of the operands.")


@on_onnxruntime.op(
    "Clip",
    [Operand("input", NUMERIC), Operand("min", NUMERIC, optional=True), Operand("max", NUMERIC, optional=True)],
    shape=[one_element("min", "max")],
    notes=["A bound that is left out is the dtype's lowest or highest finite value, so an infinity never passes it."],
    example={"inputs": [[-2.0, 0.5, 2.0], -1, 1]},
)
def clip(x: Value, low: Value | None, high: Value | None) -> Value:
    """Limit the input to the range from min to max. If min is above max, every element becomes max."""
    if x.dtype.is_float:
        largest = float(ml_dtypes.finfo(x.dtype.numpy).max)  # type: ignore[no-untyped-call]
        low = constant(-largest, x.dtype) if low is None else low
        high = constant(largest, x.dtype) if high is None else high
    x = x if low is None else prim.maximum(x, prim.reshape(low, ()))
    return x if high is None else prim.minimum(x, prim.reshape(high, ()))


FLOAT32_MAX = 3.4028234663852886e38


@within_rounding.op("Clip@6", [Operand("input", FLOATS)], example={"inputs": [[-2.0, 0.5, 2.0]], "attrs": {"max": 1}})
def clip_by_attrs(x: Value, *, max: float = FLOAT32_MAX, min: float = -FLOAT32_MAX) -> Value:
    """Clip as it was before opset 11. A bound beyond the dtype's range limits nothing."""
    return clip(x, constant(min, x.dtype), constant(max, x.dtype))


RoundMode = Literal["up", "down", "nearest"]
ONLY_FOR_FLOAT8 = "saturate and round_mode concern only 8-bit floats, which are not supported, so they have no effect."


@on_onnxruntime.op("Cast", [Operand("input")], notes=[ONLY_FOR_FLOAT8], example={"attrs": {"to": "int32"}})
def cast(x: Value, *, to: DataType, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    """Cast to the dtype that `to` names, or numbers as ONNX does."""
    return x.to(to)


@dialect.op("BitCast", [Operand("input")], example={"attrs": {"to": "int32"}})
def bit_cast(x: Value, *, to: DataType) -> Value:
    """The same bits as another dtype of their width."""
    if to.bits != x.dtype.bits:
        raise DTypeMismatch(f"{x.dtype} and {to} differ in width, so they cannot share their bits")
    return prim.bitcast(x, to)


@on_onnxruntime.op("CastLike", [Operand("input"), Operand("target_type")], dtype=as_given, notes=[ONLY_FOR_FLOAT8])
def cast_like(x: Value, target_type: Value, *, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    """Cast to the dtype of target_type."""
    return x.to(target_type.dtype)
