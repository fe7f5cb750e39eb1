"""The arithmetic, comparison and logical built-ins, on tensors that are not quantised."""

from collections.abc import Callable

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite.common import Activation, activated, broadcast_up_to_rank_8, dialect, pair
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, elementwise, select
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import ANY, DType, dtypes
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue

FLOATS = "float16 bfloat16 float32"


def _binary(name: str, allowed: str, lower: Callable[..., Value], summary: str) -> None:
    dialect.add(name, pair(allowed), lower, summary, shape=[broadcast_up_to_rank_8])


def _unary(name: str, allowed: str, lower: Callable[..., Value], summary: str) -> None:
    dialect.add(name, [Operand("x", dtypes(allowed))], lower, summary)


def _fused(name: str, allowed: str, compute: Callable[[Value, Value], Value], summary: str) -> None:
    def lower(x: Value, y: Value, *, fused_activation_function: Activation = "NONE") -> Value:
        return activated(compute(x, y), fused_activation_function)

    _binary(name, allowed, lower, summary)


def _divisor(y: Value) -> Value:
    return prim.guard(y, refuse=y.eq(0), error=InvalidValue("y holds a 0, which this op does not divide by"))


def _divide(x: Value, y: Value) -> Value:
    return x / y if x.dtype.is_float else composites.truncated_quotient(x, _divisor(y))


def _floor_divide(x: Value, y: Value) -> Value:
    if not x.dtype.is_float:
        return x // _divisor(y)
    return elementwise(Elementwise.FLOOR, x.to(DType.FLOAT64) / _divisor(y).to(DType.FLOAT64)).to(x.dtype)


def _floor_modulo(x: Value, y: Value) -> Value:
    if not x.dtype.is_float:
        return x % _divisor(y)
    rest = elementwise(Elementwise.FMOD, x, y)
    return select(rest.ne(0) & (rest < 0).ne(y < 0), rest + y, rest)


def _round(x: Value) -> Value:
    rounded = elementwise(Elementwise.RINT, x)
    return select((x < 0) & rounded.eq(0), 0, rounded)


_fused("add", "int16 int32 int64 float16 float32", composites.add, "Add. Integers wrap. See also quantized_add.")
_fused("sub", "int32 int64 float32", lambda x, y: x - y, "Subtract y from x. Integers wrap.")
_fused("mul", "int16 int32 int64 uint32 float16 float32", lambda x, y: x * y, "Multiply. Integers wrap.")
_fused("div", "int32 float32", _divide, "Divide. Integers round toward zero, and their divisor 0 is `invalid_value`.")

_binary(
    "floor_div",
    "int8 int16 int32 float32",
    _floor_divide,
    "Divide in float64 and round down. A divisor of 0 is `invalid_value`, even for floats.",
)
_binary(
    "floor_mod",
    "int8 int16 int32 int64 float32",
    _floor_modulo,
    "The remainder, with the sign of y unless it is zero. An integer divisor of 0 is `invalid_value`.",
)
_binary("pow", "int32 float32", composites.power, "Raise x to the power y. A negative integer y is `invalid_value`.")
_binary("squared_difference", "int32 float32", lambda x, y: (x - y) * (x - y), "(x - y) squared. Integers wrap.")

ORDERED = f"int8 int16 int32 int64 uint8 {FLOATS}"
_binary(
    "maximum", ORDERED, lambda x, y: select(x > y, x, y), "x where it is larger, and else y: so y if either is NaN."
)
_binary(
    "minimum", ORDERED, lambda x, y: select(x < y, x, y), "x where it is smaller, and else y: so y if either is NaN."
)

COMPARABLE = "int16 int32 int64 float16 float32"
_binary("equal", f"bool {COMPARABLE}", Value.eq, "x == y.")
_binary("not_equal", "bool int32 int64 float16 float32", Value.ne, "x != y.")
_binary("less", f"{COMPARABLE} bfloat16", lambda x, y: x < y, "x < y.")
_binary("less_equal", COMPARABLE, lambda x, y: x <= y, "x <= y.")
_binary("greater", f"{COMPARABLE} bfloat16", lambda x, y: x > y, "x > y.")
_binary("greater_equal", COMPARABLE, lambda x, y: x >= y, "x >= y.")
_binary("logical_and", "bool", lambda x, y: x & y, "Whether both are true.")
_binary("logical_or", "bool", lambda x, y: x | y, "Whether either is true.")

_unary("logical_not", "bool", lambda x: ~x, "Whether an element is false.")
_unary("abs", "int16 int32 float32", abs, "The magnitude. The lowest integer stays as it is.")
_unary("neg", f"int8 int16 int32 int64 {FLOATS}", lambda x: -x, "Negate. Integers wrap.")
_unary("sign", "int32 float32 float64", prim.function(Elementwise.SIGN), "-1, 0 or 1, and NaN for NaN.")
_unary("ceil", "float32", prim.function(Elementwise.CEIL), "Round up.")
_unary("floor", FLOATS, prim.function(Elementwise.FLOOR), "Round down.")
_unary(
    "round",
    FLOATS,
    _round,
    "Round to the nearest integer, and ties to even. A negative number rounds to +0.0, not -0.0.",
)
_unary("square", "float32", lambda x: x * x, "Square.")
_unary("sqrt", "float32", prim.sqrt, "The square root.")
_unary("rsqrt", "float32", composites.reciprocal_root, "1 over the square root.")
_unary("exp", "float32", prim.exp, "e to the power x.")
_unary("log", "float32", prim.log, "The natural logarithm.")
_unary("sin", "float16 float32", prim.function(Elementwise.SIN), "The sine.")
_unary("cos", "float16 float32", prim.function(Elementwise.COS), "The cosine.")
_unary("tanh", FLOATS, prim.tanh, "The hyperbolic tangent.")
_unary("logistic", FLOATS, composites.sigmoid, "1 / (1 + exp(-x)).")
_unary("relu", "float32", lambda x: activated(x, "RELU"), "x, or 0 where it is negative.")
_unary("relu6", "float32", lambda x: activated(x, "RELU6"), "x limited to the range from 0 to 6.")
_unary("relu_n1_to_1", "float32", lambda x: activated(x, "RELU_N1_TO_1"), "x limited to the range from -1 to 1.")

CASTABLE = ANY - {DType.UINT64}


@dialect.op("cast", [Operand("x", CASTABLE)], example={"attrs": {"out_data_type": "int32"}})
def cast(x: Value, *, out_data_type: DType) -> Value:
    """Cast to any dtype but uint64. Integers wrap.

    A float becomes an integer by rounding toward zero and saturating; NaN gives the highest value.
    """
    if out_data_type not in CASTABLE:
        raise DTypeUnsupported(f"out_data_type may not be {out_data_type}; use int64")
    if not (x.dtype.is_float and out_data_type.is_integer):
        return x.to(out_data_type)
    wide, (low, high) = x.to(DType.FLOAT64), out_data_type.bounds
    return select(wide < float(high), prim.maximum(wide, low).to(out_data_type), high)
