"""Products and convolutions with their neighbours fused in, in floats and in 8-bit integers."""

from typing import Annotated, Any

from pydantic import Field

from tensorops.ops.dialects.onnx.common import floats
from tensorops.ops.dialects.onnx.convolution import convolve
from tensorops.ops.dialects.onnx.quantization import dynamic_quantize_linear, mat_mul_integer, requantized
from tensorops.ops.dialects.onnx.reductions import gemm
from tensorops.ops.dialects.ort.activations import activated, parameters_of
from tensorops.ops.dialects.ort.common import (
    HALF,
    INT32,
    ONE,
    STEPS,
    TOKENS,
    dialect,
    eight_bit,
    float32s,
    quantized,
    shaped,
    tensor,
    with_attrs_of,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch, InvalidValue, RankMismatch
from tensorops.schemas.messages import about, quote
from tensorops.schemas.tensors import show

_MATRICES = [rank_of("A", exactly=2), rank_of("B", exactly=2)]


def _turned(x: Value, is_transposed: bool, has_rows_first: bool = False) -> Value:
    if has_rows_first:
        if x.rank < 3:
            raise RankMismatch(f"transBatchA and transBatchB need rank 3 or more, got shape {show(x.shape)}")
        x = prim.transpose(x, [*range(1, x.rank - 1), 0, -1])
    return prim.transpose(x, [*range(x.rank - 2), -1, -2]) if is_transposed and x.rank > 1 else x


@dialect.op("FusedMatMul", floats("A", "B"), example={"attrs": {"alpha": 0.5, "transB": 1}})
def fused_mat_mul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    """alpha * A B. transBatchA moves A's first axis to just before its last, and transA then swaps those two."""
    product = prim.matmul(_turned(a, transA, transBatchA), _turned(b, transB, transBatchB), prim.widened(a).dtype)
    return (product if alpha == 1 else product * alpha).to(a.dtype)


@dialect.op(
    "FusedGemm",
    [*floats("A", "B"), *floats("C", optional=True)],
    shape=_MATRICES,
    example={"attrs": {"activation": "Relu", "alpha": 0.5}},
)
@with_attrs_of(gemm)
def fused_gemm(
    *operands: Any,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Value:
    """Gemm, and then the activation of that name."""
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    product = gemm(*(each and prim.widened(each) for each in operands), **attrs)
    parameters = {name: number for name, number in given.items() if number is not None}
    return activated(product, activation, parameters).to(operands[0].dtype)


@dialect.op(
    "FusedConv",
    [*floats("X", "W"), *floats("B", "Z", optional=True)],
    shape=[rank_of("X", at_least=3)],
    example={"inputs": [TOKENS, tensor([[[1], [-1]]])], "attrs": {"activation": "Relu"}},
)
@with_attrs_of(convolve)
def fused_conv(
    *operands: Any,
    activation: str = "",
    activation_params: Annotated[list[float], Field(max_length=2)] | None = None,
    **attrs: Any,
) -> Value:
    """Conv plus Z, and then the activation of that name."""
    x, weights, bias, residual = (each and prim.widened(each) for each in operands)
    names, numbers = parameters_of(activation), activation_params or []
    if len(names) != len(numbers):
        raise InvalidValue(f"activation_params needs {len(names)} numbers for {quote(activation)}, got {len(numbers)}")
    result = convolve(x, weights, bias, **attrs)
    result = result + shaped("Z", residual, result.shape) if residual else result
    return activated(result, activation, dict(zip(names, numbers, strict=True))).to(operands[0].dtype)


@quantized.op(
    "MatMulIntegerToFloat",
    [
        *eight_bit("A", "B"),
        *float32s("a_scale", "b_scale"),
        *eight_bit("a_zero_point", "b_zero_point", optional=True),
        *float32s("bias", optional=True),
    ],
    shape=[one_element("a_zero_point")],
    example={"inputs": [STEPS, STEPS, HALF, HALF, ONE]},
)
def mat_mul_integer_to_float(
    a: Value, b: Value, a_scale: Value, b_scale: Value, a_zero: Value | None, b_zero: Value | None, bias: Value | None
) -> Value:
    """MatMulInteger, times a_scale * b_scale, plus bias."""
    sums = mat_mul_integer(a, b, a_zero, b_zero)
    with about("a_scale * b_scale"):
        real = sums.to(DType.FLOAT32) * prim.broadcast_to(a_scale * b_scale, sums.shape)
    return real + shaped("bias", bias, real.shape[-1:]) if bias else real


@quantized.op(
    "DynamicQuantizeMatMul",
    [
        *float32s("A"),
        *eight_bit("B"),
        *float32s("b_scale"),
        *eight_bit("b_zero_point", optional=True),
        *float32s("bias", optional=True),
    ],
    example={"inputs": [TOKENS, STEPS, HALF, ONE]},
)
def dynamic_quantize_mat_mul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None = None
) -> Value:
    """DynamicQuantizeLinear of A, and then MatMulIntegerToFloat."""
    steps, scale, zero = dynamic_quantize_linear(a)
    return mat_mul_integer_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@quantized.op(
    "QGemm",
    [
        *eight_bit("A"),
        *float32s("a_scale"),
        *eight_bit("a_zero_point", "B"),
        *float32s("b_scale"),
        *eight_bit("b_zero_point"),
        Operand("C", INT32, optional=True),
        *float32s("y_scale", optional=True),
        *eight_bit("y_zero_point", optional=True),
    ],
    shape=[*_MATRICES, one_element("a_scale", "a_zero_point", "y_scale", "y_zero_point")],
    example={"inputs": [STEPS, HALF, ONE, STEPS, HALF, ONE]},
)
def q_gemm(*operands: Any, alpha: float = 1.0, transA: bool = False, transB: bool = False) -> Value:
    """The exact product of two quantised matrices plus C, times alpha and their scales. y_scale quantises it."""
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = operands
    if (y_scale is None) != (y_zero is None):
        raise ArityMismatch("y_scale and y_zero_point come together")
    b = _turned(b, transB)
    for name, parameter in (("b_scale", b_scale), ("b_zero_point", b_zero)):
        shaped(name, parameter, (), (1,), b.shape[1:])
    sums = mat_mul_integer(_turned(a, transA), b, a_zero, b_zero)
    with about("C"):
        sums = sums + prim.broadcast_to(c, sums.shape) if c else sums
    scale = alpha * prim.reshape(a_scale, []) * b_scale
    return requantized(sums, scale, y_scale, y_zero) if y_scale else sums.to(DType.FLOAT32) * scale
