"""The convolutions. TOSA's channels come last and the composites' second, so each transposes there and back."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution, padding
from tensorops.ops.dialects.composites.convolution import Slide, channels_last, channels_second
from tensorops.ops.dialects.tosa import sliding, sums
from tensorops.ops.dialects.tosa.common import FLOATS, TENSOR, ZeroPoint, defined, dialect, require_no_zero_points
from tensorops.ops.dialects.tosa.sliding import Pads, Steps
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window
from tensorops.ops.ir.value import Value, select
from tensorops.ops.op import Operand, Role
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import DTypeMismatch, ShapeMismatch
from tensorops.schemas.tensors import show

OutPads: TypeAlias = Annotated[list[Annotated[int, Field(ge=-(2**31), lt=2**31)]], Field(max_length=4, fail_fast=True)]

OPERANDS = [
    Operand("input", FLOATS | dtypes("int8")),
    Operand("weight", FLOATS | dtypes("int8")),
    Operand("bias", FLOATS | dtypes("int32"), Role.CONTROL),
]
NOTES = [
    "int8 takes an int32 bias and gives int32, and alone has zero points. The bias has one value, or one for each "
    "channel of the result. pad has the amounts before and after each axis in turn.",
    sums.FINAL_OVERFLOW,
    sums.FLOAT_ORDER,
    "int4 weights, and int16 with its 48-bit result, are not offered.",
]


def _declaration(*weight_shape: int) -> dict[str, Any]:
    rank = len(weight_shape)
    image = {**sliding.IMAGE, "shape": [1] * (rank - 3) + [3, 3, 1]}
    weight = {"dtype": "float32", "shape": list(weight_shape), "data": [1, 0, 0, -1]}
    return {
        "shape": [*TENSOR, rank_of("input", exactly=rank), rank_of("weight", exactly=rank), rank_of("bias", exactly=1)],
        "notes": NOTES,
        "example": {"inputs": [image, weight, {"dtype": "float32", "data": [0.5]}]},
    }


def _factors(
    x: Value, weight: Value, channel_axis: int, input_zp: int, weight_zp: int, acc_type: DType | None
) -> tuple[Value, Value]:
    """The input with its channels second, and the weight, each less its zero point."""
    sums.require_accumulator(x, acc_type)
    require_no_zero_points(x, input_zp=input_zp, weight_zp=weight_zp)
    if weight.shape[channel_axis] != x.shape[-1]:
        raise ShapeMismatch(
            f"axis {channel_axis} of weight needs the input's {x.shape[-1]} channels, got shape {show(weight.shape)}"
        )
    return channels_second(sums.centred(x, input_zp)), sums.centred(weight, weight_zp)


def _summed(x: Value, filters: Value, slides: Sequence[Slide], groups: int, dtype: DType) -> Value:
    """Level 8K allows vast padding that the windows mostly skip. There, only what they read is laid out."""
    slides = list(slides)
    for n, (window, before, after) in enumerate(slides):
        (axis, length, step, dilation), size = window, x.shape[window.axis]
        places = window.places(before + size + after)
        if before + after > size and places * length < before + size + after:
            read = prim.iota(places * length)
            read = read // length * step + read % length * dilation - before
            x = prim.gather(padding.with_value(x, axis, 0, 1), select((read < 0) | (read > size), size, read), axis)
            slides[n] = Slide(Window(axis, length, length))
    return convolution.convolve(x, filters, slides, groups, dtype)


def _biased(total: Value, bias: Value, x: Value) -> Value:
    """The result, from sums whose channels are second."""
    dtype, channels = x.dtype if x.dtype.is_float else DType.INT32, total.shape[1]
    if bias.dtype is not dtype:
        raise DTypeMismatch(f"bias must be {dtype} for an input of {x.dtype}, got {bias.dtype}; cast it first")
    if bias.size not in (1, channels):
        raise ShapeMismatch(f"bias needs one value, or one for each of {channels} channels, got {bias.size}")
    total = channels_last(sums.within_int32(total))
    if dtype.is_float:
        return total.to(dtype) + bias
    overflows = composites.overflowed(total, bias, total + bias)
    return defined(
        total + bias, unless=overflows, what="a sum and its bias overflow int32", remedy="use a smaller bias"
    )


def _convolve(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    pad: Pads | None = None,
    stride: Steps | None = None,
    dilation: Steps | None = None,
    input_zp: ZeroPoint = 0,
    weight_zp: ZeroPoint = 0,
    acc_type: DType | None = None,
) -> Value:
    values, filters = _factors(x, weight, weight.rank - 1, input_zp, weight_zp, acc_type)
    slides = sliding.slides(x.shape[1:-1], weight.shape[1:-1], pad, stride, dilation, first_axis=2)
    dtype = sums.dtype_for(x, prod(weight.shape[1:]))
    return _biased(_summed(values, channels_second(filters), slides, 1, dtype), bias, x)


dialect.add(
    "conv2d",
    OPERANDS,
    _convolve,
    "Slide weight, `[filters, height, width, channels]`, over input, `[batch, height, width, channels]`, and add bias.",
    **_declaration(1, 2, 2, 1),
)
dialect.add(
    "conv3d",
    OPERANDS,
    _convolve,
    "As conv2d, with an axis of depth before the height of both input and weight.",
    **_declaration(1, 1, 2, 2, 1),
)


@dialect.op("depthwise_conv2d", OPERANDS, **_declaration(2, 2, 1, 1))
def depthwise_conv2d(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    pad: Pads | None = None,
    stride: Steps | None = None,
    dilation: Steps | None = None,
    input_zp: ZeroPoint = 0,
    weight_zp: ZeroPoint = 0,
    acc_type: DType | None = None,
) -> Value:
    """As conv2d, but each channel has filters of its own: weight is `[height, width, channels, filters]`."""
    values, filters = _factors(x, weight, 2, input_zp, weight_zp, acc_type)
    height, width, channels, each = weight.shape
    filters = prim.reshape(prim.transpose(filters, [2, 3, 0, 1]), [channels * each, 1, height, width])
    slides = sliding.slides(x.shape[1:-1], (height, width), pad, stride, dilation, first_axis=2)
    return _biased(_summed(values, filters, slides, channels, sums.dtype_for(x, height * width)), bias, x)


def _spreading(x: Value, kernel: Sequence[int], out_pad: OutPads | None, stride: Steps | None) -> list[Slide]:
    amounts, steps = sliding.counted("out_pad", out_pad, 4, 0), sliding.counted("stride", stride, 2, 1)
    sliding.require_level(*kernel, *amounts, *steps)
    slides = []
    for n, length in enumerate(kernel):
        window, before, after = Window(2 + n, length, steps[n]), *amounts[2 * n : 2 * n + 2]
        if min(before, after) <= -length or before + window.reach(x.shape[1 + n]) + after < 1:
            raise ShapeMismatch(
                f"out_pad must cut less than the kernel's {length} from each end of axis {1 + n}, and leave something; "
                f"got {before} and {after}"
            )
        slides.append(Slide(window, -before, -after))
    return slides


@dialect.op("transpose_conv2d", OPERANDS, **_declaration(1, 2, 2, 1))
def transpose_conv2d(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    out_pad: OutPads | None = None,
    stride: Steps | None = None,
    input_zp: ZeroPoint = 0,
    weight_zp: ZeroPoint = 0,
    acc_type: DType | None = None,
) -> Value:
    """Each element of input adds its multiple of weight, `[filters, height, width, channels]`, to the result.

    out_pad lengthens the result at each end of each axis, or shortens it if negative.
    """
    values, filters = _factors(x, weight, 3, input_zp, weight_zp, acc_type)
    slides, dtype = _spreading(x, weight.shape[1:3], out_pad, stride), sums.dtype_for(x, prod(weight.shape[1:]))
    total = convolution.convolve_transposed(values, prim.transpose(filters, [3, 0, 1, 2]), slides, 1, dtype)
    return _biased(total, bias, x)
