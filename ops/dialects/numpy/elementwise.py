"""Elementwise functions."""

from collections.abc import Callable

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.numpy.promotion import (
    dialect,
    promoted_exactly,
    promoted_for,
    promoted_in_place,
    promoted_to_float,
    promoted_with_loose_bounds,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.ops.op import Operand, condition
from tensorops.ops.rules import as_given, broadcast, broadcast_to_first
from tensorops.schemas.dtypes import ANY, BOOL, INTEGERS, NUMERIC, DType, DTypes
from tensorops.schemas.inputs import Device
from tensorops.schemas.tensors import Placement

X = [Operand("x")]
X1_X2 = [Operand("x1"), Operand("x2")]
BITS = INTEGERS | BOOL

dialect.add(
    "where",
    [condition("condition", ANY), Operand("x"), Operand("y")],
    select,
    "Pick from x where the condition is not zero, and else from y.",
    shape=[broadcast],
    aliases={"x1": "x", "x2": "y"},
)


@dialect.op("add_", X1_X2, dtype=promoted_in_place, shape=[broadcast_to_first], updates=True)
def add_(x1: Value, x2: Value) -> Value:
    """Add x2 into x1. Integers wrap. A resident x1 is updated; otherwise the sum is returned."""
    return (x1.to(x2.dtype) + x2).to(x1.dtype)


def _like_ufunc(name: str, summary: str, dtypes: DTypes = ANY, lower: Callable[..., Value] | None = None) -> None:
    """Declare an op with the promotion of NumPy's ufunc of that name and, by default, the matching primitive."""
    ufunc = getattr(np, name)
    dialect.add(
        name,
        [operand._replace(dtypes=dtypes) for operand in (X if ufunc.nin == 1 else X1_X2)],
        lower or prim.function(Elementwise(name if name in list(Elementwise) else ufunc.__name__)),
        summary,
        dtype=promoted_for(ufunc),
        shape=[broadcast] if ufunc.nin > 1 else [],
    )


def _power(x1: Value, x2: Value) -> Value:
    is_square = x2.primitive is Structural.CONSTANT and not x2.rank and x2.params["array"] == 2
    return x1 * x1 if is_square else composites.power(x1, x2)


def _reciprocal(x: Value) -> Value:
    return 1 / x if x.dtype.is_float else (1 / x.to(DType.FLOAT64)).to(x.dtype)


_like_ufunc("add", "Add. Integers wrap, and bools are or-ed.")
_like_ufunc("subtract", "Subtract x2 from x1. Integers wrap.")
_like_ufunc("multiply", "Multiply. Integers wrap, and bools are and-ed.")
_like_ufunc("divide", "Divide x1 by x2, giving a float.")
_like_ufunc("floor_divide", "Divide and round down. An integer over 0 is 0, and the lowest integer over -1 is itself.")
_like_ufunc("remainder", "The remainder of floor_divide, with the sign of x2. An integer modulo 0 is 0.")
_like_ufunc("pow", "Raise x1 to the power x2. A negative integer exponent is `invalid_value`.", lower=_power)
_like_ufunc("maximum", "The larger value, or NaN if either is.")
_like_ufunc("minimum", "The smaller value, or NaN if either is.")
_like_ufunc("negative", "Negate. Integers wrap.", NUMERIC)
_like_ufunc("positive", "The values unchanged.", NUMERIC, composites.identity)
dialect.add("real", X, composites.identity, "The values unchanged, since no dtype is complex.")
_like_ufunc("conj", "The values unchanged, since no dtype is complex.", ANY, composites.identity)
_like_ufunc("abs", "The magnitude. The lowest signed integer stays as it is.")
_like_ufunc("sign", "-1, 0 or 1, and NaN for NaN.", NUMERIC)
_like_ufunc("signbit", "Whether the sign bit is set, as it is in -0.0.")
_like_ufunc("copysign", "The magnitude of x1 with the sign of x2.")
_like_ufunc("nextafter", "The next float after x1, toward x2.")
_like_ufunc("square", "Square. Integers wrap.", lower=lambda x: x * x)
_like_ufunc("reciprocal", "1 / x. For integers the quotient is truncated.", lower=_reciprocal)
_like_ufunc("sqrt", "The square root.")
_like_ufunc("hypot", "The square root of the sum of the squares, without overflow on the way.")
_like_ufunc("exp", "e to the power x.")
_like_ufunc("expm1", "exp(x) - 1, accurate near 0.")
_like_ufunc("log", "The natural logarithm.")
_like_ufunc("log1p", "log(1 + x), accurate near 0.")
_like_ufunc("log2", "The logarithm to base 2.")
_like_ufunc("log10", "The logarithm to base 10.")
_like_ufunc("logaddexp", "log(exp(x1) + exp(x2)), without overflow on the way.")
_like_ufunc("atan2", "The angle, in radians, of the point whose y is x1 and whose x is x2.")
for _name, _word in (("sin", "sine"), ("cos", "cosine"), ("tan", "tangent")):
    _like_ufunc(_name, f"The {_word} of an angle in radians.")
    _like_ufunc(f"a{_name}", f"The inverse {_word}, in radians.")
    _like_ufunc(f"{_name}h", f"The hyperbolic {_word}.")
    _like_ufunc(f"a{_name}h", f"The inverse hyperbolic {_word}.")
_like_ufunc("bitwise_and", "And, bit by bit.", BITS)
_like_ufunc("bitwise_or", "Or, bit by bit.", BITS)
_like_ufunc("bitwise_xor", "Exclusive or, bit by bit.", BITS)
_like_ufunc("bitwise_invert", "Flip every bit.", BITS)
_like_ufunc("bitwise_left_shift", "Shift left. A count that is negative or past the width gives 0.", BITS)
_like_ufunc("bitwise_right_shift", "Shift right. A count that is negative or past the width gives 0 or -1.", BITS)


def _rounding(primitive: Elementwise) -> Callable[[Value], Value]:
    return lambda x: elementwise(primitive, x) if x.dtype.is_float else x


dialect.add("floor", X, _rounding(Elementwise.FLOOR), "Round down.")
dialect.add("ceil", X, _rounding(Elementwise.CEIL), "Round up.")
dialect.add("trunc", X, _rounding(Elementwise.TRUNC), "Round toward zero.")


@dialect.op("round", X)
def round_(x: Value) -> Value:
    """Round to the nearest integer, and ties to even. As in NumPy, a bool becomes a float16."""
    return x.to(DType.FLOAT16) if x.dtype is DType.BOOL else _rounding(Elementwise.RINT)(x)


def _never(x: Value) -> Value:
    return composites.filled(constant(False, DType.BOOL), x.shape)


@dialect.op("isnan", X)
def isnan(x: Value) -> Value:
    """Whether an element is NaN."""
    return prim.isnan(x) if x.dtype.is_float else _never(x)


@dialect.op("isinf", X)
def isinf(x: Value) -> Value:
    """Whether an element is an infinity."""
    return prim.isinf(x) if x.dtype.is_float else _never(x)


@dialect.op("isfinite", X)
def isfinite(x: Value) -> Value:
    """Whether an element is neither NaN nor an infinity."""
    return ~(isnan(x) | isinf(x))


def _comparison(name: str, summary: str, compare: Callable[[Value, Value], Value]) -> None:
    def lower(x1: Value, x2: Value) -> Value:
        if x1.dtype is x2.dtype:
            return compare(x1, x2)
        # int64 against uint64. Where the signed one is negative, it is the lower whatever the other is.
        signed = x1 if x1.dtype.is_signed else x2
        if_negative = compare(*(constant(x is not signed, DType.UINT8) for x in (x1, x2)))
        return select(signed < 0, if_negative, compare(x1.to(DType.UINT64), x2.to(DType.UINT64)))

    dialect.add(name, X1_X2, lower, summary, dtype=promoted_exactly, shape=[broadcast])


_comparison("equal", "x1 == x2. NaN equals nothing.", Value.eq)
_comparison("not_equal", "x1 != x2. NaN differs from everything.", Value.ne)
_comparison("less", "x1 < x2.", lambda a, b: a < b)
_comparison("less_equal", "x1 <= x2.", lambda a, b: a <= b)
_comparison("greater", "x1 > x2.", lambda a, b: a > b)
_comparison("greater_equal", "x1 >= x2.", lambda a, b: a >= b)


def _logical(name: str, summary: str, primitive: Elementwise, operands: list[Operand]) -> None:
    def lower(*values: Value) -> Value:
        return elementwise(primitive, *(value.to(DType.BOOL) for value in values))

    dialect.add(name, operands, lower, summary, dtype=as_given, shape=[broadcast] if operands is X1_X2 else [])


_logical("logical_and", "Whether both are not zero.", Elementwise.BITWISE_AND, X1_X2)
_logical("logical_or", "Whether either is not zero.", Elementwise.BITWISE_OR, X1_X2)
_logical("logical_xor", "Whether exactly one is not zero.", Elementwise.BITWISE_XOR, X1_X2)
_logical("logical_not", "Whether an element is zero.", Elementwise.INVERT, X)


@dialect.op(
    "clip",
    [Operand("x"), Operand("min", optional=True), Operand("max", optional=True)],
    shape=[broadcast],
    dtype=promoted_with_loose_bounds,
)
def clip(x: Value, low: Value | None, high: Value | None) -> Value:
    """Limit x to the range from min to max; either may be left out. NaN in any operand gives NaN."""
    if low is not None:
        x = prim.maximum(x, _nearest_in(x.dtype, low))
    return x if high is None else prim.minimum(x, _nearest_in(x.dtype, high))


def _nearest_in(dtype: DType, bound: Value) -> Value:
    """A bound of another dtype than x is a bare integer beyond its range, which then binds nothing."""
    return bound if bound.dtype is dtype else constant(dtype.bounds[bool(bound.params["array"] > 0)], dtype)


@dialect.op("saturating_add", [Operand("x1", NUMERIC), Operand("x2", NUMERIC)], shape=[broadcast])
def saturating_add(x1: Value, x2: Value) -> Value:
    """Add. An integer sum that would overflow stays at the dtype's lowest or highest value. Floats add as usual."""
    total = x1 + x2
    if total.dtype.is_float:
        return total
    low, high = (constant(bound, total.dtype) for bound in total.dtype.bounds)
    return select(composites.overflowed(x1, x2, total), select(x1 < 0, low, high), total)


dialect.add("sigmoid", X, composites.sigmoid, "1 / (1 + exp(-x)).", dtype=promoted_to_float)
dialect.add("erf", X, prim.erf, "The error function.", dtype=promoted_to_float)


@dialect.op("astype", X, example={"inputs": [[1.5, -2.5]], "attrs": {"dtype": "int32"}})
def astype(x: Value, *, dtype: DType) -> Value:
    """Cast. Floats round to nearest even, or toward zero into an integer; integers wrap."""
    return x.to(dtype)


def _to(placement: Placement, *, device: str) -> Placement:
    return Placement(device, placement.tile_set if device.startswith("ipu:") else None)


@dialect.op("to_device", X, place=_to, example={"inputs": [[1, 2]], "attrs": {"device": "ipu:0"}})
def to_device(x: Value, *, device: Device) -> Value:
    """Move a tensor to a device. Between IPUs it keeps its tile set."""
    return x
