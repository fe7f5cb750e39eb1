"""How the operators that add many terms accumulate them."""

from tensorops.ops.dialects.tosa.common import defined
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import DTypeUnsupported
from tensorops.schemas.messages import listing

FLOAT_ORDER = (
    "TOSA bounds the error of a sum of floats, and leaves its order open. Here it is kept in float32 or wider, "
    "whatever acc_type says, so its last bits may differ from the reference model's."
)
FINAL_OVERFLOW = (
    "An integer sum that ends outside int32 is `unpredictable_result`; one that only passes outside is exact."
)

_ACCUMULATORS = {
    DType.INT8: [DType.INT32],
    DType.INT16: [DType.INT32],
    DType.FLOAT16: [DType.FLOAT16, DType.FLOAT32],
    DType.BFLOAT16: [DType.FLOAT32],
    DType.FLOAT32: [DType.FLOAT32],
}
LARGEST_PRODUCT = 255 * 255  # of two int8 values, less their zero points


def require_accumulator(x: Value, acc_type: DType | None) -> None:
    if acc_type is not None and acc_type not in _ACCUMULATORS[x.dtype]:
        raise DTypeUnsupported(
            f"acc_type must be {listing(_ACCUMULATORS[x.dtype], 'or')} for {x.dtype}, got {acc_type}"
        )


def centred(x: Value, zero_point: int) -> Value:
    """The values that are summed. int16 holds any int8 less its zero point."""
    return x.to(DType.INT16) - zero_point if x.dtype is DType.INT8 else prim.widened(x)


def dtype_for(x: Value, count: int, largest: int = LARGEST_PRODUCT) -> DType:
    """One in which `count` terms of this magnitude cannot overflow."""
    return DType.FLOAT32 if x.dtype.is_float else DType.INT32 if count * largest < 2**31 else DType.INT64


def within_int32(total: Value) -> Value:
    if total.dtype is not DType.INT64:
        return total
    outside = (total < -(2**31)) | (total >= 2**31)
    return defined(total, unless=outside, what="a sum overflows int32", remedy="use smaller values").to(DType.INT32)
