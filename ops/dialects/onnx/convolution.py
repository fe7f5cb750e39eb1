"""Convolution and pooling."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Annotated, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution, padding
from tensorops.ops.dialects.composites.convolution import Slide, same_padding
from tensorops.ops.dialects.onnx.common import IMAGE, Count, along_channels, p_norm, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, row_major
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import FLOATS, DType, dtypes
from tensorops.schemas.errors import InvalidValue, RankMismatch, ShapeMismatch
from tensorops.schemas.tensors import show

AutoPad: TypeAlias = Annotated[
    Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"], BeforeValidator(lambda given: given or "NOTSET")
]
Counts: TypeAlias = Annotated[list[Count], Field(max_length=32, fail_fast=True)]
Amounts: TypeAlias = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=64, fail_fast=True)]

X = Operand("X", FLOATS)
HAS_SPACE = [rank_of("X", at_least=3)]
FILTERING = [X, Operand("W", FLOATS), Operand("B", FLOATS, optional=True)]
ONE_FILTER = {"inputs": [IMAGE, [[[[1.0, 0.0], [0.0, -1.0]]]]]}
TWO_BY_TWO = {"inputs": [IMAGE], "attrs": {"kernel_shape": [2, 2]}}


def _for_each_axis(name: str, given: Sequence[int] | None, count: int, default: int) -> Sequence[int]:
    if given and len(given) != count:
        raise ShapeMismatch(f"{name} needs {count} numbers for this rank, got {len(given)}")
    return given or [default] * count


def slides_of(
    x: Value, lengths: Sequence[int], strides: Counts | None, dilations: Counts | None, pads: Amounts | None
) -> list[Slide]:
    count = x.rank - 2
    if len(lengths) != count:
        raise RankMismatch(f"the kernel needs {count} axes for an input of shape {show(x.shape)}, got {len(lengths)}")
    steps, gaps = _for_each_axis("strides", strides, count, 1), _for_each_axis("dilations", dilations, count, 1)
    amounts = _for_each_axis("pads", pads, 2 * count, 0)
    return [Slide(Window(n + 2, lengths[n], steps[n], gaps[n]), amounts[n], amounts[count + n]) for n in range(count)]


def _shared_out(window: Window, total: int, auto_pad: AutoPad) -> Slide:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return Slide(window, before, total - before)


def _require_one_padding(slides: Sequence[Slide], auto_pad: AutoPad) -> None:
    if auto_pad != "NOTSET" and any(slide.before or slide.after for slide in slides):
        raise InvalidValue("give either pads or auto_pad")


def _apply_auto_pad(x: Value, slides: Sequence[Slide], auto_pad: AutoPad) -> list[Slide]:
    _require_one_padding(slides, auto_pad)
    if not auto_pad.startswith("SAME"):
        return list(slides)
    return [_shared_out(window, same_padding(window, x.shape[window.axis]), auto_pad) for window, _, _ in slides]


def _shortfall(x: Value, slide: Slide) -> int:
    """By how many elements the padded axis is shorter than one window."""
    return max(slide.window.span - slide.before - x.shape[slide.window.axis] - slide.after, 0)


def _require_fit(x: Value, slide: Slide, tolerance: int = 0) -> None:
    if _shortfall(x, slide) > tolerance:
        window = slide.window
        raise ShapeMismatch(
            f"the kernel spans {window.span} elements of axis {window.axis}, which has {x.shape[window.axis]} and "
            f"{slide.before + slide.after} of padding"
        )


def places_of(x: Value, slides: Sequence[Slide]) -> list[int]:
    """How many windows there are along each axis."""
    for slide in slides:
        _require_fit(x, slide)
    return [window.places(before + x.shape[window.axis] + after) for window, before, after in slides]


def _rounded_up(slide: Slide, size: int) -> Slide:
    """With padding for one more window, if the others leave a rest and it starts within the input."""
    window, before, after = slide
    overhang = (window.span - before - size - after) % window.step
    return slide._replace(after=after + overhang * (after + overhang < window.span))


def kernel_of(weights: Value, kernel_shape: Counts | None) -> tuple[int, ...]:
    if 0 in (lengths := weights.shape[2:]) or (kernel_shape and tuple(kernel_shape) != lengths):
        raise ShapeMismatch(f"the weights' last axes must be kernel_shape, and not empty, got {show(weights.shape)}")
    return lengths


def convolve(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Counts | None = None,
    group: Count = 1,
    kernel_shape: Counts | None = None,
    pads: Amounts | None = None,
    strides: Counts | None = None,
) -> Value:
    """Integers are summed and given as int32."""
    slides = _apply_auto_pad(x, slides_of(x, kernel_of(weights, kernel_shape), strides, dilations, pads), auto_pad)
    for slide in slides:
        _require_fit(x, slide)
    if x.shape[1] != weights.shape[1] * group or weights.shape[0] % group:
        raise ShapeMismatch(
            f"the weights need shape [a multiple of group, channels / group, ...], got {show(weights.shape)} "
            f"for {x.shape[1]} channels in {group} groups"
        )
    if not x.dtype.is_float:
        return biased(convolution.convolve(x, weights, slides, group, DType.INT32), bias)
    return biased(convolution.convolve(x, weights, slides, group, prim.widened(x).dtype), bias).to(x.dtype)


def biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + along_channels("B", bias, x).to(x.dtype)


within_rounding.add(
    "Conv",
    FILTERING,
    convolve,
    "Slide the filters W, `[filters, channels / group, ...]`, over X, `[batch, channels, ...]`, and add B.",
    shape=HAS_SPACE,
    example=ONE_FILTER,
)


@within_rounding.op("ConvTranspose", FILTERING, shape=HAS_SPACE, example=ONE_FILTER)
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Counts | None = None,
    group: Count = 1,
    kernel_shape: Counts | None = None,
    output_padding: Amounts | None = None,
    output_shape: Counts | None = None,
    pads: Amounts | None = None,
    strides: Counts | None = None,
) -> Value:
    """Each element of X adds its multiple of the filters W, `[channels, filters / group, ...]`, to the result."""
    slides = slides_of(x, kernel_of(weights, kernel_shape), strides, dilations, pads)
    _require_one_padding(slides, auto_pad)
    if x.shape[1] != weights.shape[0] or x.shape[1] % group or 0 in x.shape[2:]:
        raise ShapeMismatch(
            f"X and W need shapes [batch, channels, ...] and [channels, ...], with channels a multiple of {group} and "
            f"no empty axis after it, got {show(x.shape)} and {show(weights.shape)}"
        )
    extras = _for_each_axis("output_padding", output_padding, len(slides), 0)
    output_shape = output_shape[2:] if output_shape and len(output_shape) == x.rank else output_shape
    wanted = _for_each_axis("output_shape", output_shape, len(slides), 0)
    for number, slide in enumerate(slides):
        window, size = slide.window, x.shape[slide.window.axis]
        full = window.reach(size) + extras[number]
        if wanted[number] or auto_pad.startswith("SAME"):
            surplus = full - (wanted[number] or size * window.step)
            slide = _shared_out(window, surplus, auto_pad) if surplus >= 0 else Slide(window, 0, surplus)
        if slide.before + slide.after >= full:
            raise ShapeMismatch(f"pads would leave nothing of the {full} elements of the result's axis {window.axis}")
        slides[number] = slide._replace(after=slide.after - extras[number])
    return biased(convolution.convolve_transposed(x, weights, slides, group, prim.widened(x).dtype), bias).to(x.dtype)


def _pooling(x: Value, slides: Sequence[Slide], auto_pad: AutoPad, ceil_mode: bool) -> tuple[list[Slide], list[Slide]]:
    """The slides with the padding that was asked for, and with what a last, partial window adds.

    ONNX's shape inference and onnxruntime round the number of steps toward zero. So a window that overhangs the axis
    by less than a step has one place even without ceil_mode, and by less than two steps, none.
    """
    asked, extended = _apply_auto_pad(x, slides, auto_pad), []
    for slide in asked:
        _require_fit(x, slide, 2 * slide.window.step - 1)
        if ceil_mode:
            slide = _rounded_up(slide, x.shape[slide.window.axis])
            slide = slide._replace(after=min(slide.after, slide.window.span - 1))
        elif (shortfall := _shortfall(x, slide)) < slide.window.step:
            slide = slide._replace(after=slide.after + shortfall)
        extended.append(slide)
    return asked, extended


@within_rounding.op(
    "MaxPool",
    [Operand("X", FLOATS | dtypes("int8 uint8"))],
    shape=HAS_SPACE,
    optional_outputs=["indices"],
    example=TWO_BY_TWO,
)
def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Counts | None = None,
    kernel_shape: Counts,
    pads: Amounts | None = None,
    storage_order: bool = False,
    strides: Counts | None = None,
) -> tuple[Value, Value]:
    """The largest element of each window, and its first flat position: by columns, if storage_order is set."""
    _, slides = _pooling(x, slides_of(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    largest = convolution.pool("maximum", x, slides, x.dtype.bounds[0])
    seen = convolution.windows(x, slides, x.dtype.bounds[0])
    places = convolution.windows(prim.reshape(prim.iota(x.size), x.shape), slides, x.size)
    is_largest = seen.eq(prim.reshape(largest, [*largest.shape, *[1] * len(slides)])) | seen.ne(seen)
    first = prim.reduce("minimum", select(is_largest, places, x.size), range(x.rank, seen.rank))
    if storage_order and x.size:
        space, flat = x.shape[2:], first
        first = flat - flat % prod(space)
        for size, by_rows, by_columns in zip(space, row_major(space), row_major(space[::-1])[::-1], strict=True):
            first = first + flat // by_rows % size * by_columns
    return largest, first


def _mean_of_windows(x: Value, slides: Sequence[Slide], counts: Value) -> Value:
    return convolution.pool("add", x, slides, 0) / counts


@within_rounding.op("AveragePool", [X], shape=HAS_SPACE, example=TWO_BY_TWO)
def average_pool(
    x: Value,
    mean: Callable[[Value, Sequence[Slide], Value], Value] = _mean_of_windows,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Counts | None = None,
    kernel_shape: Counts,
    pads: Amounts | None = None,
    strides: Counts | None = None,
) -> Value:
    """The mean of each window. Padding counts as zeros if count_include_pad is set, but never what ceil_mode adds."""
    asked, slides = _pooling(x, slides_of(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    wide = prim.widened(x)
    counts = constant(1, wide.dtype)
    for (window, before, after), own in zip(slides, asked, strict=True):
        shape = [size if axis == window.axis else 1 for axis, size in enumerate(x.shape)]
        counted = composites.filled(constant(1, wide.dtype), shape)
        counted = padding.with_value(counted, window.axis, before, min(after, own.after), count_include_pad)
        counts = counts * convolution.pool("add", counted, [Slide(window, 0, max(after - own.after, 0))], 0)
    return mean(wide, slides, counts).to(x.dtype)


@within_rounding.op("LpPool", [X], shape=HAS_SPACE, example=TWO_BY_TWO)
def lp_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Counts | None = None,
    kernel_shape: Counts,
    p: Count = 2,
    pads: Amounts | None = None,
    strides: Counts | None = None,
) -> Value:
    """The p-norm of each window."""
    _, slides = _pooling(x, slides_of(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    return p_norm(x, p, lambda powers: convolution.pool("add", powers, slides, 0)).to(x.dtype)


def _over_space(how: prim.Reduction) -> Callable[[Value], Value]:
    return lambda x: prim.reduce(how, x, range(2, x.rank), keepdims=True)


def _global_lp_pool(x: Value, *, p: Count = 2) -> Value:
    return p_norm(x, p, _over_space("add")).to(x.dtype)


for _name, _lower, _what in (
    ("GlobalMaxPool", _over_space("maximum"), "largest element"),
    ("GlobalAveragePool", lambda x: composites.mean(x, range(2, x.rank), True), "mean"),
    ("GlobalLpPool", _global_lp_pool, "p-norm"),
):
    _summary = f"The {_what} of each channel, with size-1 axes in place of the rest."
    within_rounding.add(_name, [X], _lower, _summary, shape=HAS_SPACE, example={"inputs": [IMAGE]})
