"""Weights of a few bits, with a scale for each block of them: how to unpack them, and how to recognise that."""

from math import prod
from typing import NamedTuple

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import VIEWS, Elementwise, Structural
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, constant
from tensorops.schemas.dtypes import DType

_SIZES = (16, 32, 64, 128, 256)  # Each divides a product's run of terms.
_FEWEST_COLUMNS = 8


def unpacked(data: Value, bits: int, dtype: DType = DType.UINT8) -> Value:
    """The numbers in the bytes of the last axis, from the lowest bits up. As int8 they have a sign."""
    if bits == 8:
        return data.to(dtype)
    raised = prim.reshape(data, (*data.shape, 1)) << constant([*range(8 - bits, -1, -bits)], DType.UINT8)
    return prim.reshape(raised.to(dtype) >> 8 - bits, (*data.shape[:-1], data.shape[-1] * 8 // bits))


def is_unpacking(value: Value) -> bool:
    """Whether it is bytes of which 4 bits at most are left."""
    if value.primitive is not Elementwise.RIGHT_SHIFT or value.dtype.bits != 8:
        return False
    count = value.operands[1]
    return count.primitive is Structural.CONSTANT and not count.rank and 4 <= int(count.params["array"]) < 8


def dequantized(codes: Value, zeros: Value, scales: Value, axis: int, size: int) -> Value:
    """(codes - zeros) * scales in float32, for bytes in whole blocks along an axis. `zeros` may be a scalar."""
    count = scales.shape[axis]
    wide, zeros, scales = (
        (prim.reshape(x, replaced(x.shape, axis, count, length)) if x.rank else x).to(DType.FLOAT32)
        for x, length in ((codes, size), (zeros, 1), (scales, 1))
    )
    return prim.reshape((wide - zeros) * scales, codes.shape)


class Coding(NamedTuple):
    bits: int
    is_signed: bool
    size: int
    """Of a block."""

    @property
    def nbytes(self) -> int:
        """Of a block with its scale and its zero point."""
        return 8 + self.size * self.bits // 8


class Blocks(NamedTuple):
    """A matrix as `[blocks, size, columns]`."""

    coding: Coding
    codes: Value
    zeros: Value
    scales: Value

    @property
    def nbytes(self) -> int:
        return self.scales.size * self.coding.nbytes


def blocks_of(matrix: Value) -> Blocks | None:
    """If it is what `dequantized` makes, or the transpose of that, with the blocks down its columns."""
    *stack, depth, columns = matrix.shape
    x = under_reshapes(matrix)
    if is_turned := x.primitive is Structural.TRANSPOSE and x.shape == (depth, columns):
        x = under_reshapes(x.operands[0])
    if x.primitive is not Elementwise.MULTIPLY or (x.dtype, x.rank, prod(stack)) != (DType.FLOAT32, 3, 1):
        return None
    (steps, scales), axes = x.operands, (1, 2, 0) if is_turned else (0, 1, 2)
    if steps.primitive is not Elementwise.SUBTRACT or steps.operands[0].primitive is not Elementwise.CAST:
        return None
    (codes,), zeros, each_block = steps.operands[0].operands, steps.operands[1], replaced(x.shape, axes[1], 1)
    is_blocked = codes.shape == x.shape and scales.shape == each_block and zeros.shape in ((), each_block)
    is_matrix = x.shape[axes[1]] in _SIZES and x.shape[axes[2]] == columns >= _FEWEST_COLUMNS
    if not (is_blocked and is_matrix and codes.dtype in (DType.INT8, DType.UINT8)):
        return None
    source = codes
    while source.primitive in VIEWS or (
        source.primitive is Elementwise.CAST and source.operands[0].dtype is DType.UINT8
    ):
        (source,) = source.operands
    bits, dtype = (4, source.dtype) if is_unpacking(source) else (8, codes.dtype)
    parts = (prim.transpose(each, axes) for each in (codes, prim.broadcast_to(zeros, each_block), scales))
    return Blocks(Coding(bits, dtype.is_signed, x.shape[axes[1]]), *parts)


def under_reshapes(value: Value) -> Value:
    while value.primitive is Structural.RESHAPE:
        value = value.operands[0]
    return value
