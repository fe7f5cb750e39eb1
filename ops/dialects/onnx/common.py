"""What the ONNX declarations share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Dialect, Operand
from tensorops.ops.rules import all_same
from tensorops.schemas.dtypes import FLOATS, Array, DType, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import Shape, show

dialect = Dialect("onnx", dtype=all_same, evidence="Checked against the node tests of onnx 1.24.0.")

on_onnxruntime = dialect.with_defaults(
    evidence="Checked by running onnxruntime 1.32.0, and against the node tests of onnx 1.24.0."
)

within_rounding = dialect.with_defaults(
    evidence="Checked against onnxruntime 1.32.0 with random attrs, and against any node tests of onnx 1.24.0."
)

# For examples.
MATRIX = [[1, 2, 3], [4, 5, 6]]
IMAGE = [[[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]]]]

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**31)]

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


def floats(*names: str, optional: bool = False) -> list[Operand]:
    return [Operand(name, FLOATS, optional=optional) for name in names]


def require_shape(name: str, x: Value, shape: Shape) -> Value:
    if x.shape != shape:
        raise ShapeMismatch(f"{name} needs shape {show(shape)}, got {show(x.shape)}")
    return x


def index_into(name: str, given: Value, size: int) -> Value:
    """As int64. Unlike most of ONNX's indices, these never count from the end."""
    wide, error = given.to(DType.INT64), InvalidValue(f"an index in {name} is negative, or not under {{}}")
    return prim.guard(wide, refuse=(wide < 0) | (wide >= size), error=error, sizes=(size,))


def for_each_batch(name: str, vector: Value, x: Value, axis: int) -> Value:
    """One value for each position on an axis of x, ready to broadcast to it."""
    if vector.shape != (x.shape[axis],):
        raise ShapeMismatch(f"{name} needs one value for each of {x.shape[axis]} batches, got {show(vector.shape)}")
    return prim.reshape(vector, [vector.size, *[1] * (x.rank - axis - 1)])


def along_channels(name: str, vector: Value, x: Value) -> Value:
    """One value for each channel of x, ready to broadcast to it."""
    if vector.shape != x.shape[1:2]:
        raise ShapeMismatch(f"{name} needs one value for each of {x.shape[1]} channels, got shape {show(vector.shape)}")
    return prim.reshape(vector, [vector.size, *[1] * (x.rank - 2)])


def saturated(x: Value, dtype: DType) -> Value:
    """Cast. A float beyond an integer dtype's range gives the nearest end of it."""
    if not (x.dtype.is_float and dtype.is_integer):
        return x.to(dtype)
    low, high = dtype.bounds
    return select(x >= high, high, prim.maximum(x, low).to(dtype))


def p_norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """`total` adds up the powers. 16-bit floats give float32."""
    wide = prim.widened(x)
    if p <= 2:
        return total(abs(wide)) if p == 1 else prim.sqrt(total(wide * wide))
    return composites.power(total(composites.power(abs(wide), constant(p, wide.dtype))), constant(1 / p, wide.dtype))


def distinct_axes(operand: Array | None, rank: int) -> list[int]:
    """The axes that an operand names, however often."""
    return [] if operand is None else sorted({one_axis(axis, rank) for axis in ints(operand)})


def ints(operand: Array, most: int = 64) -> list[int]:
    """A constant operand that holds one number for each of some axes."""
    if operand.ndim > 1 or operand.size > most:
        raise ShapeMismatch(f"expected a vector of at most {most} integers, got shape {show(operand.shape)}")
    return list(operand.reshape(-1).tolist())
