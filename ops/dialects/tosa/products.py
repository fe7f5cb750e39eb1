"""MATMUL."""

from tensorops.ops.dialects.tosa import sums
from tensorops.ops.dialects.tosa.common import FLOATS, TENSOR, ZeroPoint, dialect, require_no_zero_points
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import DTypeUnsupported, ShapeMismatch
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import show

RESULTS = {
    DType.INT8: [DType.INT32],
    DType.FLOAT16: [DType.FLOAT16, DType.FLOAT32],
    DType.BFLOAT16: [DType.FLOAT32],
    DType.FLOAT32: [DType.FLOAT32],
}
MATRICES = {"dtype": "float32", "data": [[[1, 2], [3, 4]]]}


@dialect.op(
    "matmul",
    [Operand("A", FLOATS | dtypes("int8")), Operand("B", FLOATS | dtypes("int8"))],
    shape=[*TENSOR, rank_of("A", exactly=3), rank_of("B", exactly=3)],
    notes=[sums.FINAL_OVERFLOW, sums.FLOAT_ORDER, "int16, with its 48-bit result, is not offered."],
    example={"inputs": [MATRICES, MATRICES]},
)
def matmul(a: Value, b: Value, *, A_zp: ZeroPoint = 0, B_zp: ZeroPoint = 0, out_dtype: DType | None = None) -> Value:
    """Multiply two stacks of equally many matrices.

    int8, which alone has zero points, gives int32, and bfloat16 gives float32. So does float16, if out_dtype asks.
    """
    require_no_zero_points(a, A_zp=A_zp, B_zp=B_zp)
    if out_dtype is not None and out_dtype not in RESULTS[a.dtype]:
        raise DTypeUnsupported(f"out_dtype must be {listing(RESULTS[a.dtype], 'or')} for {a.dtype}, got {out_dtype}")
    if a.shape[0] != b.shape[0]:
        raise ShapeMismatch(f"A and B need equally many matrices, got shapes {show(a.shape)} and {show(b.shape)}")
    total = prim.matmul(sums.centred(a, A_zp), sums.centred(b, B_zp), sums.dtype_for(a, a.shape[2]))
    return sums.within_int32(total).to(out_dtype or RESULTS[a.dtype][0])
