"""What the ONNX declarations share."""

from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from tensorops.ops.op import Dialect
from tensorops.ops.rules import all_same
from tensorops.schemas.dtypes import FLOATS, Array, DType, dtypes
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

dialect = Dialect("onnx", dtype=all_same, evidence="Checked against the node tests of onnx 1.21.0.")

on_onnxruntime = dialect.with_defaults(
    evidence="Checked by running onnxruntime 1.32.0, and against the node tests of onnx 1.21.0."
)

INT64 = dtypes("int64")
INDEX = dtypes("int32 int64")
WIDE_NUMBERS = FLOATS | dtypes("int32 int64 uint32 uint64")

# TensorProto.DataType, from onnx.proto
DTYPE_BY_CODE = {
    1: DType.FLOAT32,
    2: DType.UINT8,
    3: DType.INT8,
    4: DType.UINT16,
    5: DType.INT16,
    6: DType.INT32,
    7: DType.INT64,
    9: DType.BOOL,
    10: DType.FLOAT16,
    11: DType.FLOAT64,
    12: DType.UINT32,
    13: DType.UINT64,
    16: DType.BFLOAT16,
}


def _dtype(given: Any) -> Any:
    if isinstance(given, str) and given.upper() == "FLOAT":
        return DType.FLOAT32
    return DTYPE_BY_CODE.get(given, given) if type(given) is int else given


DataType: TypeAlias = Annotated[DType, BeforeValidator(_dtype)]
"""A dtype by its name, or by ONNX's number for it."""


def ints(operand: Array, most: int = 64) -> list[int]:
    """A constant operand that holds one number for each of some axes."""
    if operand.ndim > 1 or operand.size > most:
        raise ShapeMismatch(f"expected a vector of at most {most} integers, got shape {show(operand.shape)}")
    return [int(number) for number in operand.reshape(-1)]
