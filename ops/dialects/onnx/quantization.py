"""Linear quantisation, and the products of quantised tensors."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

from tensorops.ops.dialects.onnx.common import DataType, within_rounding
from tensorops.ops.dialects.onnx.convolution import convolve
from tensorops.ops.ir import blocks
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import Arguments, one_element, rank_of
from tensorops.schemas.dtypes import DType, DTypes, dtypes, in_order
from tensorops.schemas.errors import DTypeMismatch, DTypeUnsupported, ShapeMismatch
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import show

BYTES = dtypes("int8 uint8")
QUANTIZED = BYTES | dtypes("int16 uint16")
SCALES = dtypes("float16 bfloat16 float32")

Chosen: TypeAlias = Annotated[DataType | None, BeforeValidator(lambda given: given or None)]
"""ONNX writes 0 for a dtype that is left to the operands."""
BlockSize: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]


def zero_points_match(values: Arguments) -> list[DType]:
    """A zero point has the dtype of its tensor, or decides the result's. A bare scale is float32."""
    by_name, found = {value.name.lower(): value for value in values}, []
    for value in values:
        tensor = by_name.get(value.name.removesuffix("_zero_point"), value)
        if tensor.dtype is not value.dtype and not value.is_bare:
            raise DTypeMismatch(f"{value.name} needs the dtype of {tensor.name}, {tensor.dtype}, got {value.dtype}")
        found.append(DType.FLOAT32 if value.is_bare and DType.FLOAT32 in value.operand.dtypes else tensor.dtype)
    return found


quantized = within_rounding.with_defaults(dtype=zero_points_match)


def _tensor(dtype: str, data: Any) -> dict[str, Any]:
    return {"dtype": dtype, "data": data}


def _spread(name: str, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, ready to broadcast: one for all of x, or for each slice or block along an axis."""
    if parameter.size == 1 and parameter.rank <= 1 and not block_size:
        return prim.reshape(parameter, [])
    axis = one_axis(axis, x.rank)
    size = x.shape[axis]
    wanted = replaced(x.shape, axis, -(-size // block_size)) if block_size else (size,)
    if parameter.shape != wanted:
        one = "" if block_size else "one value, or "
        raise ShapeMismatch(f"{name} needs {one}shape {show(wanted)}, got {show(parameter.shape)}")
    if block_size:
        return prim.gather(parameter, prim.iota(size) // block_size, axis)
    return prim.reshape(parameter, [size, *[1] * (x.rank - axis - 1)])


def rounded(real: Value, zero_point: Value) -> Value:
    """Rounded with ties to even, moved by the zero point, and saturated to its dtype. NaN gives the lowest."""
    low, high = (bound - zero_point.to(real.dtype) for bound in zero_point.dtype.bounds)
    real = select(real > low, real, low)
    real = select(real < high, real, high)
    if real.dtype is DType.FLOAT32:  # Moving it by 1.5 * 2^23 leaves the nearest integer in the lowest bits.
        return (prim.bitcast(real - -1.5 * 2**23, DType.INT32) + zero_point.to(DType.INT32)).to(zero_point.dtype)
    return (prim.rint(real) + zero_point.to(real.dtype)).to(zero_point.dtype)


def _one_of(name: str, dtype: DType, allowed: DTypes) -> DType:
    if dtype not in allowed:
        raise DTypeUnsupported(f"{name} must be {listing(in_order(allowed), 'or')}, got {dtype}")
    return dtype


@quantized.op(
    "QuantizeLinear",
    [
        Operand("x", SCALES | dtypes("int32")),
        Operand("y_scale", SCALES | dtypes("int32")),
        Operand("y_zero_point", QUANTIZED, optional=True),
    ],
    notes=["saturate concerns only 8-bit floats, which are not supported, so it has no effect."],
    example={"inputs": [_tensor("float32", [0, 1, 2.5, 300]), _tensor("float32", 0.5), _tensor("uint8", 10)]},
)
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None,
    *,
    axis: int = 1,
    block_size: BlockSize = 0,
    output_dtype: Chosen = None,
    precision: Chosen = None,
    saturate: bool = True,
) -> Value:
    """round(x / y_scale) + y_zero_point, with ties to even, saturated. The result is uint8 by default."""
    zero = constant(0, _one_of("output_dtype", output_dtype or DType.UINT8, QUANTIZED))
    if zero_point and output_dtype not in (None, zero_point.dtype):
        raise DTypeMismatch(f"output_dtype is {output_dtype}, but y_zero_point is {zero_point.dtype}")
    zero = _spread("y_zero_point", zero_point, x, axis, block_size) if zero_point else zero
    real = _one_of("precision", precision, SCALES | {DType.FLOAT64}) if precision else DType.FLOAT32
    return rounded(prim.widened(x.to(real) / _spread("y_scale", scale, x, axis, block_size).to(real)), zero)


@within_rounding.op(
    "DynamicQuantizeLinear", [Operand("x", dtypes("float32"))], outputs=["y", "y_scale", "y_zero_point"]
)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    """x as uint8, with the scale and zero point that fit its range and 0. If all of x is 0, the scale is 1."""
    low, high = prim.minimum(prim.reduce("minimum", x), 0), prim.maximum(prim.reduce("maximum", x), 0)
    scale = select(high.eq(low), 1, (high - low) / 255)
    zero_point = rounded(-low / scale, constant(0, DType.UINT8))
    return rounded(x / scale, zero_point), scale, zero_point


@quantized.op(
    "DequantizeLinear",
    [
        Operand("x", QUANTIZED | dtypes("int32 bfloat16")),
        Operand("x_scale", SCALES),
        Operand("x_zero_point", QUANTIZED | dtypes("int32 bfloat16"), optional=True),
    ],
    notes=["bfloat16 stands for a model's floats of 8 and 4 bits, as `onnx.Cast@packed` gives them."],
    example={"inputs": [_tensor("uint8", [10, 12, 255]), _tensor("float32", 0.5), _tensor("uint8", 10)]},
)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None,
    *,
    axis: int = 1,
    block_size: BlockSize = 0,
    output_dtype: Chosen = None,
) -> Value:
    """(x - x_zero_point) * x_scale, by default in the dtype of x_scale."""
    zeros = zero_point and _spread("x_zero_point", zero_point, x, axis, block_size)
    scales = prim.widened(_spread("x_scale", scale, x, axis, block_size))
    if block_size and x.rank == 2 and x.dtype in BYTES and not x.shape[axis] % block_size:
        # The same numbers, in the form that a product can unpack for itself.
        real = blocks.dequantized(x, zero_point or constant(0, x.dtype), scale, one_axis(axis, 2), block_size)
    else:
        real = _centred(x, zeros, DType.FLOAT32 if x.dtype.is_float else DType.INT32).to(DType.FLOAT32) * scales
    return real.to(_one_of("output_dtype", output_dtype or scale.dtype, SCALES))


def _centred(x: Value, zero_point: Value | None, dtype: DType = DType.INT16) -> Value:
    return x.to(dtype) if zero_point is None else x.to(dtype) - prim.broadcast_to(zero_point.to(dtype), x.shape)


def _by_rows(parameter: Value) -> Value:
    """A vector that goes with the left operand of a product has one value for each row."""
    return prim.reshape(parameter, [] if parameter.size == 1 else [*parameter.shape, *[1] * (parameter.rank == 1)])


ROW, COLUMN = _tensor("uint8", [[1, 2, 3]]), _tensor("uint8", [[4], [5], [6]])
HALF, ONE = _tensor("float32", 0.5), _tensor("uint8", 1)
PIXELS, FILTER = _tensor("uint8", [[[[1, 2], [3, 4]]]]), _tensor("uint8", [[[[5, 6]]]])


def _optional(*names: str) -> list[Operand]:
    return [Operand(name, BYTES, optional=True) for name in names]


def _with_scale(name: str, scales: DTypes = SCALES) -> list[Operand]:
    return [Operand(name, BYTES), Operand(f"{name}_scale", scales), Operand(f"{name}_zero_point", BYTES)]


@quantized.op(
    "MatMulInteger",
    [Operand("A", BYTES), Operand("B", BYTES), *_optional("a_zero_point", "b_zero_point")],
    example={"inputs": [ROW, COLUMN, ONE]},
)
def mat_mul_integer(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """(A - a_zero_point) (B - b_zero_point), as int32. A zero point may differ by row of A, and by column of B."""
    return prim.matmul(_centred(a, a_zero and _by_rows(a_zero)), _centred(b, b_zero), DType.INT32)


@quantized.op(
    "QLinearMatMul",
    [*_with_scale("a"), *_with_scale("b"), *_with_scale("y")[1:]],
    shape=[one_element("y_scale", "y_zero_point")],
    example={"inputs": [ROW, HALF, ONE, COLUMN, HALF, ONE, HALF, ONE]},
)
def q_linear_mat_mul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    """The product of two quantised tensors, summed exactly and then quantised."""
    product = mat_mul_integer(a, b, a_zero, b_zero)
    return requantized(product, prim.widened(_by_rows(a_scale)) * prim.widened(b_scale), y_scale, y_zero)


def requantized(sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = prim.reshape(scale, [] if scale.size == 1 else scale.shape) / prim.widened(prim.reshape(y_scale, []))
    return rounded(sums.to(DType.FLOAT32) * prim.broadcast_to(factor, sums.shape), prim.reshape(y_zero, []))


def _with_attrs_of_conv(lower: Callable[..., Value]) -> Callable[..., Value]:
    lower.__signature__ = inspect.signature(convolve)  # type: ignore[attr-defined]
    return lower


def _convolved(
    x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, bias: Value | None, **attrs: Any
) -> Value:
    inputs = _centred(x, x_zero and prim.reshape(x_zero, []))
    return convolve(inputs, _centred(w, w_zero and _spread("w_zero_point", w_zero, w, 0)), bias, **attrs)


@quantized.op(
    "ConvInteger",
    [Operand("x", BYTES), Operand("w", BYTES), *_optional("x_zero_point", "w_zero_point")],
    shape=[rank_of("x", at_least=3), one_element("x_zero_point")],
    example={"inputs": [PIXELS, FILTER, ONE]},
)
@_with_attrs_of_conv
def conv_integer(x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, **attrs: Any) -> Value:
    """Conv of x - x_zero_point with w - w_zero_point, as int32. The filters may have a zero point each."""
    return _convolved(x, w, x_zero, w_zero, None, **attrs)


@quantized.op(
    "QLinearConv",
    [*_with_scale("x"), *_with_scale("w"), *_with_scale("y")[1:], Operand("B", dtypes("int32"), optional=True)],
    shape=[rank_of("x", at_least=3), one_element("x_scale", "x_zero_point", "y_scale", "y_zero_point")],
    example={"inputs": [PIXELS, HALF, ONE, FILTER, HALF, ONE, HALF, ONE]},
)
@_with_attrs_of_conv
def q_linear_conv(*operands: Any, **attrs: Any) -> Value:
    """Conv of two quantised tensors, summed exactly with B and then quantised. The filters may have a scale each."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = operands
    sums = _convolved(x, w, x_zero, w_zero, bias, **attrs)
    scale = prim.widened(prim.reshape(x_scale, [])) * prim.widened(_spread("w_scale", w_scale, sums, 1))
    return requantized(sums, scale, y_scale, y_zero)
