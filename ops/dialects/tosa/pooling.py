"""AVG_POOL2D and MAX_POOL2D."""

from collections.abc import Sequence
from math import prod

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution
from tensorops.ops.dialects.composites.convolution import Slide
from tensorops.ops.dialects.tosa import sliding, sums
from tensorops.ops.dialects.tosa.common import FLOATS, TENSOR, NanMode, ZeroPoint, dialect, require_no_zero_points
from tensorops.ops.dialects.tosa.reductions import extreme
from tensorops.ops.dialects.tosa.sliding import Pads, Steps
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import ShapeMismatch

INPUT = Operand("input", FLOATS | dtypes("int8 int16"))

pools = dialect.with_defaults(
    shape=[*TENSOR, rank_of("input", exactly=4)], example={"inputs": [sliding.IMAGE], "attrs": {"kernel": [2, 2]}}
)


def _slides(x: Value, kernel: Steps, stride: Steps | None, pad: Pads | None) -> list[Slide]:
    slides = sliding.slides(x.shape[1:3], kernel, pad, stride, first_axis=1)
    if any(max(before, after) >= window.length for window, before, after in slides):
        raise ShapeMismatch("each amount of pad must be less than the kernel, so that no window is all padding")
    return slides


@pools.op("max_pool2d", [INPUT])
def max_pool2d(
    x: Value, *, kernel: Steps, stride: Steps | None = None, pad: Pads | None = None, nan_mode: NanMode = "PROPAGATE"
) -> Value:
    """The largest element of each window of `[batch, height, width, channels]`. nan_mode says whether a NaN wins."""
    fill = float("nan") if x.dtype.is_float and nan_mode == "IGNORE" else x.dtype.bounds[0]
    for slide in reversed(_slides(x, kernel, stride, pad)):  # Rows first, so that a tie goes as in reading order.
        x = composites.without_unit_axes(extreme("maximum", convolution.windows(x, [slide], fill), 4, nan_mode), 4)
    return x


def _counts(x: Value, total: Value, slides: Sequence[Slide]) -> Value:
    """How many elements of each window are not padding."""
    counts = constant(1, DType.INT64)
    for (axis, length, step, _), before, after in slides:
        if before or after:
            start = composites.positions(total.shape, axis) * step - before
            counts = counts * (prim.minimum(start + length, x.shape[axis]) - prim.maximum(start, 0))
        else:
            counts = counts * length
    return counts


def _divided(total: Value, counts: Value, most: int) -> Value:
    """TOSA divides by scaling with a 31-bit reciprocal, which is slightly too large so that halves round outward."""
    bits = constant(0, DType.INT64)
    for bit in range((most - 1).bit_length()):
        bits = bits + (counts > 2**bit).to(DType.INT64)
    multiplier = (constant(2**30 + 1, DType.INT64) << bits) // counts
    return (total.to(DType.INT64) * multiplier + (constant(2**29, DType.INT64) << bits)) >> (bits + 30)


@pools.op("avg_pool2d", [INPUT], notes=[sums.FINAL_OVERFLOW, sums.FLOAT_ORDER])
def avg_pool2d(
    x: Value,
    *,
    kernel: Steps,
    stride: Steps | None = None,
    pad: Pads | None = None,
    input_zp: ZeroPoint = 0,
    output_zp: ZeroPoint = 0,
    acc_type: DType | None = None,
) -> Value:
    """The mean of each window of `[batch, height, width, channels]`, in which padding does not count.

    Integers round to the nearest and saturate. int8 alone has zero points.
    """
    sums.require_accumulator(x, acc_type)
    require_no_zero_points(x, input_zp=input_zp, output_zp=output_zp)
    slides, most = _slides(x, kernel, stride, pad), prod(kernel)
    terms = sums.centred(x, input_zp).to(sums.dtype_for(x, most, 2**15))
    total = sums.within_int32(convolution.pool("add", terms, slides, 0))
    counts = _counts(x, total, slides)
    if x.dtype.is_float:
        return (total / counts.to(total.dtype)).to(x.dtype)
    return composites.clamped(_divided(total, counts, most) + output_zp, *x.dtype.bounds).to(x.dtype)
