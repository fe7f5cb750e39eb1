"""Weights of 2, 4 or 8 bits, with a scale for each block of them."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.onnx.common import INDEX, Count, floats
from tensorops.ops.dialects.onnx.quantization import BYTES, dequantize_linear
from tensorops.ops.dialects.ort.common import INT32, dialect, shaped, tensor
from tensorops.ops.ir import blocks
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, Role, indices
from tensorops.ops.rules import as_given, rank_of
from tensorops.schemas.dtypes import FLOATS, DType, dtypes
from tensorops.schemas.errors import DTypeMismatch, ShapeMismatch
from tensorops.schemas.messages import about
from tensorops.schemas.tensors import show

Bits: TypeAlias = Literal[2, 4, 8]
BlockSize: TypeAlias = Annotated[int, Field(ge=16, lt=2**31, multiple_of=16)]

_UINT8 = dtypes("uint8")
_SIXTEEN_CODES = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]


def _first_codes(data: Value, bits: int, count: int) -> Value:
    return prim.slice_axis(blocks.unpacked(data, bits), -1, slice(count))


@dialect.op(
    "MatMulNBits",
    [
        *floats("A"),
        Operand("B", _UINT8, Role.CONTROL),
        *floats("scales"),
        Operand("zero_points", _UINT8 | FLOATS, Role.CONTROL, optional=True),
        indices("g_idx", INT32, optional=True),
        *floats("bias", optional=True),
    ],
    shape=[rank_of("A", at_least=1)],
    notes=[
        "A zero point is 2 ^ (bits - 1) by default. As uint8 they are packed like B, and as floats they are not.",
        "accuracy_level is the least precision that A may be rounded to. It is never rounded here.",
    ],
    example={
        "inputs": [tensor([[1, 2] * 8]), tensor([[_SIXTEEN_CODES]], "uint8"), tensor([[0.5]])],
        "attrs": {"K": 16, "N": 1, "block_size": 16},
    },
)
def mat_mul_n_bits(
    *operands: Any,
    K: Count,
    N: Count,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Bits = 4,
    block_size: BlockSize,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """A times the transpose of (B - zero_points) * scales, plus bias. B has N rows of K numbers, packed in blocks."""
    a, b, scales, zeros, groups, bias = operands
    count = -(-K // block_size)

    def by_row(name: str, x: Value, size: int) -> Value:
        return prim.reshape(shaped(name, x, (N, size), (N * size,)), (N, size))

    shaped("A", a, (*a.shape[:-1], K))
    codes = blocks.unpacked(prim.reshape(shaped("B", b, (N, count, block_size * bits // 8)), (N, -1)), bits)
    scales = by_row("scales", scales, count)
    if not zeros:
        zeros = constant(2 ** (bits - 1), DType.UINT8)
    elif zeros.dtype.is_float:
        zeros = by_row("zero_points", zeros, count)
    else:
        zeros = _first_codes(by_row("zero_points", zeros, -(-count * bits // 8)), bits, count)
    if groups:  # It names each term's block.
        groups = prim.slice_axis(shaped("g_idx", groups, (K,), codes.shape[1:]), 0, slice(K))
        with about("g_idx"):
            zeros, scales = (composites.take(each, groups, 1) if each.rank else each for each in (zeros, scales))
        codes, block_size = prim.slice_axis(codes, 1, slice(K)), 1
    weights, wide = blocks.dequantized(codes, zeros, scales, 1, block_size), prim.widened(a)
    product = prim.matmul(padding.with_value(wide, a.rank - 1, 0, codes.shape[1] - K), prim.transpose(weights, (1, 0)))
    return (product + prim.widened(shaped("bias", bias, (N,))) if bias else product).to(a.dtype)


@dialect.op(
    "GatherBlockQuantized",
    [
        Operand("data", BYTES),
        indices("indices", INDEX),
        Operand("scales", dtypes("float16 bfloat16 float32")),
        Operand("zero_points", BYTES, optional=True),
    ],
    dtype=as_given,
    shape=[rank_of("data", at_least=1)],
    notes=[
        "uint8 holds numbers of so many bits along its last axis, and its zero point is 2 ^ (bits - 1) by default.",
        "int8 stands for a model's int4 and uint4. It has one number in each element, and a default zero point of 0.",
    ],
    example={"inputs": [tensor([_SIXTEEN_CODES] * 2, "uint8"), [1], tensor([[0.5], [2]])], "attrs": {"block_size": 16}},
)
def gather_block_quantized(
    data: Value,
    picked: Value,
    scales: Value,
    zeros: Value | None,
    *,
    bits: Bits = 4,
    block_size: BlockSize = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gather from (data - zero_points) * scales, which is quantised in blocks along quantize_axis."""
    along, axis = one_axis(gather_axis, data.rank), one_axis(quantize_axis, data.rank)
    if zeros and zeros.dtype is not data.dtype:
        raise DTypeMismatch(f"zero_points needs the dtype of data, {data.dtype}, got {zeros.dtype}")
    if (is_packed := data.dtype is DType.UINT8) and axis != data.rank - 1:
        raise ShapeMismatch(f"quantize_axis must be the last axis of uint8 data, got {axis} for {show(data.shape)}")
    codes = blocks.unpacked(data, bits) if is_packed else data
    count = -(-codes.shape[axis] // block_size)
    shaped("scales", scales, replaced(codes.shape, axis, count))
    if not zeros:
        zeros = composites.filled(constant(is_packed * 2 ** (bits - 1), data.dtype), scales.shape)
    elif is_packed:
        zeros = _first_codes(
            shaped("zero_points", zeros, replaced(codes.shape, axis, -(-count * bits // 8))), bits, count
        )
    shaped("zero_points", zeros, scales.shape)
    picked = composites.in_range(picked, codes.shape[along])
    rows = prim.gather(codes, picked, along)
    scales, zeros = (prim.gather(x, picked // block_size if along == axis else picked, along) for x in (scales, zeros))
    if along == axis:
        return ((rows.to(DType.FLOAT32) - zeros.to(DType.FLOAT32)) * prim.widened(scales)).to(scales.dtype)
    return dequantize_linear(rows, scales, zeros, axis=axis + (picked.rank - 1) * (axis > along), block_size=block_size)
