"""Operators from 8-bit tensors to 8-bit tensors. Each rounds where onnxruntime's kernel for x86 does."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution
from tensorops.ops.dialects.onnx.activations import leaky_relu
from tensorops.ops.dialects.onnx.common import Count
from tensorops.ops.dialects.onnx.convolution import average_pool
from tensorops.ops.dialects.onnx.quantization import (
    BYTES,
    QUANTIZED,
    SCALES,
    dequantize_linear,
    quantize_linear,
    rounded,
)
from tensorops.ops.dialects.ort.common import (
    FLOAT32,
    HALF,
    INT32,
    ONE,
    STEPS,
    dialect,
    eight_bit,
    float32s,
    quantized,
    tensor,
    with_attrs_of,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, condition
from tensorops.ops.rules import Arguments, all_same, as_given, broadcast, one_element, rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch, DTypeMismatch, ShapeMismatch

_fma = prim.function(Elementwise.FMA)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_PIXELS = tensor([[[[1, 2, 3], [4, 5, 60]]]], "uint8")


@quantized.op(
    "QuantizeLinear",
    [Operand("x", SCALES), Operand("y_scale", SCALES), Operand("y_zero_point", QUANTIZED, optional=True)],
    example={"inputs": [tensor([0, 1, 2.5, 300]), HALF, ONE]},
)
def quantize(x: Value, scale: Value, zero: Value | None, *, axis: int = 1) -> Value:
    """ONNX's QuantizeLinear, for models of an opset in which that had no 16-bit integers."""
    return quantize_linear(x, scale, zero, axis=axis)


@quantized.op(
    "DequantizeLinear",
    [
        Operand("x", QUANTIZED | INT32),
        Operand("x_scale", SCALES),
        Operand("x_zero_point", QUANTIZED | INT32, optional=True),
    ],
    example={"inputs": [STEPS, HALF, ONE]},
)
def dequantize(x: Value, scale: Value, zero: Value | None, *, axis: int = 1) -> Value:
    """ONNX's DequantizeLinear, for models of an opset in which that had no 16-bit integers."""
    return dequantize_linear(x, scale, zero, axis=axis)


def bytes_alike(values: Arguments) -> list[DType]:
    """The tensors and their zero points have one dtype."""
    dtype, *_ = all_same([value for value in values if value.operand.dtypes == BYTES])
    return [dtype if value.operand.dtypes == BYTES else DType.FLOAT32 for value in values]


def _scaling(name: str) -> list[Operand]:
    return [*float32s(f"{name}_scale"), *eight_bit(f"{name}_zero_point", optional=True)]


def _declare(name: str, sources: str, result: str, *rules: Any, x: Any = STEPS, **attrs: Any) -> Callable[[Any], Any]:
    """Each source and the result are named by a letter. `x` and the attrs are the example's."""
    operands = [*(each for source in sources for each in (*eight_bit(source), *_scaling(source))), *_scaling(result)]
    return dialect.op(
        f"QLinear{name}",
        operands,
        dtype=bytes_alike,
        shape=[one_element(*(operand.name for operand in operands if "_" in operand.name)), *rules],
        example={"inputs": [*[x, HALF, ONE] * len(sources), tensor(0.125), ONE], "attrs": attrs},
    )


def _scalars(operands: Sequence[Any]) -> list[Value]:
    """Triples of a tensor, a scale and a zero point, and then the result's two. A zero point is 0 by default."""
    sources = range(0, len(operands) - 2, 3)
    return [
        x if place in sources else prim.reshape(x, []) if x else constant(0, operands[0].dtype)
        for place, x in enumerate(operands)
    ]


def _real(x: Value) -> Value:
    return x.to(DType.FLOAT32)


@_declare("Add", "AB", "C", broadcast)
def add(*operands: Any) -> Value:
    """The sum of two quantised tensors, which broadcast."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _scalars(operands)
    terms = [(a, a_scale / scale, _real(a_zero)), (b, b_scale / scale, _real(b_zero))]
    if a.size == 1 or (a.shape[-1] == 1 and b.shape[-1:] not in ((), (1,))):  # What stays the same is added first.
        terms.reverse()
    (a, a_ratio, a_zero), (b, b_ratio, b_zero) = terms
    offset = _real(zero) - _fma(a_ratio, a_zero, b_ratio * b_zero)
    return rounded(_fma(_real(a), a_ratio, _fma(_real(b), b_ratio, offset)), constant(0, zero.dtype))


@_declare("Mul", "AB", "C", broadcast)
def mul(*operands: Any) -> Value:
    """The product of two quantised tensors, which broadcast."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _scalars(operands)
    product = (_real(a) - _real(a_zero)) * (_real(b) - _real(b_zero))
    return rounded(product * (a_scale * b_scale / scale) + _real(zero), constant(0, zero.dtype))


def _through(function: Callable[[Value], Value], *operands: Any) -> Value:
    x, x_scale, x_zero, scale, zero = _scalars(operands)
    return quantize_linear(function(dequantize_linear(x, x_scale, x_zero)), scale, zero)


@_declare("Sigmoid", "X", "Y")
def sigmoid(*operands: Any) -> Value:
    """Dequantise, take Sigmoid, and quantise."""
    return _through(composites.sigmoid, *operands)


@_declare("LeakyRelu", "X", "Y")
def leaky(*operands: Any, alpha: float = 0.01) -> Value:
    """Dequantise, take LeakyRelu, and quantise."""
    return _through(lambda x: leaky_relu(x, alpha=alpha), *operands)


@_declare("Softmax", "X", "Y", x=tensor([[1, 2], [3, 7]], "uint8"), opset=13)
def softmax(*operands: Any, axis: int = -1, opset: Count) -> Value:
    """Softmax as that opset has it, times the whole part of 1 / Y_scale, rounded and moved by Y_zero_point."""
    x, x_scale, _, scale, zero = _scalars(operands)
    along = one_axis(axis, x.rank)
    if not x.size:
        return x
    lines = (x if opset >= 13 else prim.reshape(x, [*x.shape[:along], prod(x.shape[along:])])).to(DType.INT32)
    # The powers are as large as their sum allows, which decides how they round.
    room = prim.log((_LARGEST_FLOAT / constant(lines.shape[along], DType.FLOAT32)).to(DType.FLOAT64)) - 5
    step = x_scale.to(DType.FLOAT64)
    table = _real(prim.exp((room / step - prim.iota(256).to(DType.FLOAT64)) * step))
    powers = prim.gather(table, (prim.reduce("maximum", lines, along, keepdims=True) - lines).to(DType.INT64), 0)
    total = prim.slice_axis(prim.scan("add", powers, along), along, slice(-1, None))
    return prim.reshape(rounded(prim.minimum(powers * prim.floor(1 / scale) / total, 255), zero), x.shape)


@_declare("GlobalAveragePool", "X", "Y", rank_of("X", at_least=3), x=_PIXELS)
def global_average_pool(*operands: Any, channels_last: bool = False) -> Value:
    """The mean of each channel, summed exactly and then quantised."""
    x, x_scale, x_zero, scale, zero = _scalars(operands)
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    sums = prim.reduce("add", x.to(DType.INT64) - x_zero.to(DType.INT64), space, keepdims=True)
    return rounded(_real(sums) * (x_scale / (scale * composites.count_along(x, space))), zero)


@_declare("AveragePool", "X", "Y", rank_of("X", at_least=3), x=_PIXELS, kernel_shape=[2, 2])
@with_attrs_of(average_pool, without="dilations")
def pool(*operands: Any, channels_last: bool = False, **attrs: Any) -> Value:
    """Dequantise, take AveragePool, and quantise. count_include_pad also counts what ceil_mode adds."""
    x, x_scale, x_zero, scale, zero = _scalars(operands)
    if not (x := convolution.channels_second(x) if channels_last else x).shape[1]:
        raise ShapeMismatch("X needs a channel")

    def mean(real: Value, slides: Sequence[convolution.Slide], counts: Value) -> Value:
        # A mean of whole numbers is often a tie, which is broken by adding in turn in float32, as a product does.
        ones = composites.filled(constant(1, real.dtype), [x.shape[1], 1, *attrs["kernel_shape"]])
        sums = convolution.convolve(real, ones, slides, x.shape[1], real.dtype)
        return sums / (prod(attrs["kernel_shape"]) if attrs["count_include_pad"] else counts)

    means = average_pool(dequantize_linear(x, x_scale, x_zero), mean, **attrs)
    is_padded = any(attrs["pads"] or ()) or attrs["auto_pad"].startswith("SAME")
    if tuple(attrs["kernel_shape"]) == x.shape[2:] and not is_padded:
        result = global_average_pool(x, x_scale, x_zero, scale, zero)
    else:
        result = rounded(means / scale + _real(zero), constant(0, zero.dtype))
    return convolution.channels_last(result) if channels_last else result


@dialect.op(
    "QLinearWhere",
    [
        condition("condition"),
        *(each for name in "XY" for each in (*eight_bit(name), *_scaling(name))),
        *_scaling("Z"),
    ],
    dtype=bytes_alike,
    shape=[one_element(*(each.name for name in "XYZ" for each in _scaling(name))), broadcast],
    example={"inputs": [[True, False], STEPS, HALF, ONE, STEPS, tensor(2), ONE, HALF, ONE]},
)
def where(chosen: Value, *operands: Any) -> Value:
    """X where the condition holds and else Y, quantised anew."""
    return select(chosen, *(_through(composites.identity, *x, *operands[6:]) for x in (operands[:3], operands[3:6])))


@dialect.op(
    "QLinearConcat",
    [*float32s("Y_scale"), *eight_bit("Y_zero_point"), Operand("inputs", BYTES | FLOAT32, variadic=True)],
    dtype=as_given,
    shape=[one_element("Y_scale", "Y_zero_point")],
    example={"inputs": [HALF, ONE, STEPS, HALF, ONE, STEPS, tensor(2), ONE], "attrs": {"axis": 0}},
)
def concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    """Join along an axis, quantised anew. Each tensor is followed by its scale and its zero point."""
    if len(inputs) % 3:
        raise ArityMismatch(f"inputs needs a scale and a zero point after each tensor, got {len(inputs)} in all")
    if [each.dtype for each in inputs] != [zero.dtype, DType.FLOAT32, zero.dtype] * (len(inputs) // 3):
        raise DTypeMismatch(f"the tensors and their zero points must be {zero.dtype}, and their scales float32")
    if any(each.size != 1 for each in (*inputs[1::3], *inputs[2::3])):
        raise ShapeMismatch("each scale and zero point must be a single value")
    triples = (inputs[first : first + 3] for first in range(0, len(inputs), 3))
    return prim.concat([_through(composites.identity, *triple, scale, zero) for triple in triples], axis)
