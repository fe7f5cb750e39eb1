"""ONNX's integers of under 8 bits and floats of under 16. There are no such dtypes here, so they are held as bytes."""

from math import prod
from typing import Annotated, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from pydantic import Field

from tensorops.ops.dialects.onnx.common import dialect
from tensorops.ops.ir import blocks
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show


class Packed(NamedTuple):
    name: str
    """As ml_dtypes has it."""
    bits: int

    def bytes_for(self, count: int) -> int:
        return -(-count * self.bits // 8)


# TensorProto.DataType, from onnx.proto
PACKED_BY_CODE = {
    17: Packed("float8_e4m3fn", 8),
    18: Packed("float8_e4m3fnuz", 8),
    19: Packed("float8_e5m2", 8),
    20: Packed("float8_e5m2fnuz", 8),
    21: Packed("uint4", 4),
    22: Packed("int4", 4),
    23: Packed("float4_e2m1fn", 4),
    24: Packed("float8_e8m0fnu", 8),
    25: Packed("uint2", 2),
    26: Packed("int2", 2),
}
_BY_NAME = {each.name: each for each in PACKED_BY_CODE.values()}

Source: TypeAlias = Literal[*_BY_NAME]  # type: ignore[valid-type]
Sizes: TypeAlias = Annotated[list[Annotated[int, Field(ge=0, lt=2**48)]], Field(max_length=32, fail_fast=True)]


@dialect.op(
    "Cast@packed",
    [Operand("raw_data", dtypes("uint8"))],
    evidence="Checked against the encodings of onnx 1.24.0, for every bit pattern.",
    notes=["It is no operator of ONNX. A model's tensors of these types are kept as their bytes, and read through it."],
    example={"inputs": [{"dtype": "uint8", "data": [0x21, 0x0F]}], "attrs": {"source": "int4", "shape": [3]}},
)
def cast_packed(data: Value, *, source: Source, shape: Sizes) -> Value:
    """The numbers that bytes hold as in a TensorProto, exactly: integers as int8, and floats as bfloat16."""
    packed, count = _BY_NAME[source], prod(shape)
    if data.shape != (packed.bytes_for(count),):
        raise ShapeMismatch(
            f"raw_data needs shape [{packed.bytes_for(count)}] for {count} numbers of {source}, got {show(data.shape)}"
        )
    codes = blocks.unpacked(data, packed.bits, DType.INT8 if packed.name.startswith("int") else DType.UINT8)
    codes = prim.reshape(codes if codes.size == count else prim.slice_axis(codes, 0, slice(count)), shape)
    if "int" in packed.name:
        return codes.to(DType.INT8)
    table = np.arange(2**packed.bits, dtype=np.uint8).view(getattr(ml_dtypes, source)).astype(np.float32)
    return prim.gather(constant(table.astype(ml_dtypes.bfloat16), DType.BFLOAT16), codes.to(DType.INT64), 0)
