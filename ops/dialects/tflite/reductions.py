"""Combining along axes."""

from functools import reduce
from math import prod
from typing import Literal, TypeAlias

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import ACTIVATIONS, IMAGE, MATRIX, as_layers
from tensorops.ops.dialects.tflite.fixed_point import Scale
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import equal_values, one_element, rank_of
from tensorops.schemas.dtypes import Array, DType, DTypes, dtypes

IndexType: TypeAlias = Literal["int32", "int64"]
PLAIN = dtypes("float32 int32 int64")
ALONG_ROWS = {"inputs": [IMAGE, 2]}


def _axes(x: Value, axis: Array) -> list[int]:
    return sorted({one_axis(each, x.rank) for each in composites.vector("axis", axis.reshape(-1))})


def _total(name: str, allowed: DTypes, summary: str) -> None:
    def lower(
        x: Value,
        axis: Array,
        *,
        keep_dims: bool = False,
        input_scale: Scale | None = None,
        input_zero_point: int = 0,
        output_scale: Scale | None = None,
        output_zero_point: int = 0,
        rounding: Literal["twice", "once"] = "twice",
    ) -> Value:
        axes = _axes(x, axis)
        if x.dtype in PLAIN:
            return (
                composites.mean(x, axes, keep_dims)
                if name == "mean"
                else prim.reduce("add", x, axes, keepdims=keep_dims)
            )
        before, after = fixed.required(input_scale=input_scale, output_scale=output_scale)
        count, (multiplier, exponent) = (
            max(prod(x.shape[each] for each in axes), 1),
            fixed.multiplier_of(before / after),
        )
        if name == "mean":  # The division is folded into the multiplier.
            places = min(int(count).bit_length() - 1, 32, 31 + exponent)
            multiplier, exponent = (multiplier << places) // int(count), exponent - places
        fixed.require_zero_points(x.dtype, output_zero_point)
        terms = fixed.centred(x, input_zero_point, DType.INT32 if count * 2**x.dtype.bits < 2**31 else DType.INT64)
        total = prim.reduce("add", terms, axes, keepdims=keep_dims)
        steps = fixed.multiplied(total, [(multiplier, exponent)], rounding, output_zero_point)
        return fixed.limited(steps, x.dtype, output_zero_point)

    as_layers.add(name, [Operand("input", allowed), known("axis")], lower, summary, example={"inputs": [IMAGE, [1, 2]]})


_total("mean", ACTIVATIONS, "The mean along some axes, which may repeat.")
_total("sum", ACTIVATIONS | PLAIN, "The sum along some axes, which may repeat. int32 and int64 wrap.")


def _reduction(name: str, how: prim.Reduction, allowed: DTypes, subject: str) -> None:
    def lower(x: Value, axis: Array, *, keep_dims: bool = False) -> Value:
        return prim.reduce(how, x, _axes(x, axis), keepdims=keep_dims)

    example = {"inputs": [[[True, False], [True, True]] if DType.BOOL in allowed else MATRIX, [1]]}
    summary = f"{subject} along some axes, which may repeat."
    as_layers.add(f"reduce_{name}", [Operand("input", allowed), known("axis")], lower, summary, example=example)


_reduction("max", "maximum", ACTIVATIONS | PLAIN, "The largest element")
_reduction("min", "minimum", ACTIVATIONS | PLAIN, "The smallest element")
_reduction("prod", "multiply", PLAIN, "The product")
_reduction("any", "maximum", dtypes("bool"), "Whether any element is true")
_reduction("all", "minimum", dtypes("bool"), "Whether all elements are true")


def _position(name: str, how: Literal["argmax", "argmin"], extreme: str) -> None:
    def lower(x: Value, axis: Array, *, output_type: IndexType = "int64") -> Value:
        return prim.arg_reduce(how, x, axis.item()).to(DType(output_type))

    operands = [Operand("input", dtypes("float32 int8 uint8 int32")), known("axis")]
    summary = f"The first position of the {extreme} element along an axis."
    as_layers.add(name, operands, lower, summary, shape=[one_element("axis")], example=ALONG_ROWS)


_position("arg_max", "argmax", "largest")
_position("arg_min", "argmin", "smallest")


@as_layers.op(
    "topk_v2",
    [Operand("input", ACTIVATIONS | PLAIN), known("k")],
    shape=[rank_of("input", at_least=1), one_element("k")],
    outputs=["values", "indices"],
    example={"inputs": [MATRIX, 2]},
)
def topk_v2(x: Value, k: Array) -> list[Value]:
    """The k largest along the last axis in descending order, and their int32 positions. Ties go to the first."""
    places = prim.top_k(x, k.item(), -1)
    return [composites.take_along(x, places, x.rank - 1, places.shape), places.to(DType.INT32)]


@as_layers.op("cumsum", [Operand("input", PLAIN), known("axis")], shape=[one_element("axis")], example=ALONG_ROWS)
def cumsum(x: Value, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Running sums along an axis. With exclusive, each leaves out its own element."""
    along = one_axis(axis.item(), x.rank)
    x = composites.flipped(x, along) if reverse else x
    sums = prim.scan("add", x, along)
    sums = prim.slice_axis(padding.with_value(sums, along, 1, 0), along, slice(-1)) if exclusive else sums
    return composites.flipped(sums, along) if reverse else sums


@as_layers.op("add_n", [Operand("inputs", dtypes("float32 int32"), variadic=True)], shape=[equal_values])
def add_n(*parts: Value) -> Value:
    """Add tensors, from the first to the last."""
    return reduce(composites.add, parts)
