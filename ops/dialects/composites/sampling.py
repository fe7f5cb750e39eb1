"""Samples of the usual distributions. Parameters broadcast to the shape, and one out of range fails the call."""

from math import pi

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.draws import Draw
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, elementwise, select
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import Shape

EVIDENCE = "Checked against Random123's known answers, its formula in NumPy, and its distribution."

_LOW_WORD = 2**32 - 1


def uniform(draw: Draw, shape: Shape, low: Value, high: Value) -> Value:
    """From `low` up to, but without, `high`. What would round to that is `low`."""
    start, span = prim.widened(low), prim.widened(high) - prim.widened(low)
    span = _checked(span, (span >= 0) & ~prim.isinf(span), "high - low must be finite, and not negative")
    sample = (start + span * _fraction(draw.bits(shape), span.dtype)).to(low.dtype)
    return select(sample < high, sample, low)


def normal(draw: Draw, shape: Shape, mean: Value, scale: Value) -> Value:
    """Box and Muller's transform. In float32 it reaches 6.6 standard deviations, and in float64 8.6."""
    scale = _checked(prim.widened(scale), scale >= 0, "scale cannot be negative or NaN")
    bits, dtype = draw.bits(shape), scale.dtype
    digits, others = (53, draw.bits(shape, second=True)) if dtype is DType.FLOAT64 else (31, bits << 32)
    radius = prim.sqrt(-2 * prim.log((_leading(bits, digits, dtype) + 0.5) * (1 / (1 << digits))))
    standard = radius * elementwise(Elementwise.COS, 2 * pi * _fraction(others, dtype))
    return (prim.widened(mean) + scale * standard).to(mean.dtype)


def integers(draw: Draw, shape: Shape, low: Value, high: Value, dtype: DType) -> Value:
    """From the int64 `low` up to, but without, `high`: their span times a fraction of 128 bits, rounded down."""
    least, most = dtype.bounds
    fits = (low < high) & (low >= least) & (high - 1 <= min(most, 2**63 - 1))
    span = _checked(high - low, fits, f"low must be less than high, and all from low to high - 1 must fit {dtype}")
    span, first = span.to(DType.UINT64), draw.bits(shape)
    rest = first * span
    carry = rest + _high_product(draw.bits(shape, second=True), span) < rest
    return (low + (_high_product(first, span) + carry.to(DType.UINT64)).to(DType.INT64)).to(dtype)


def bernoulli(draw: Draw, shape: Shape, p: Value) -> Value:
    """True with probability `p`. It compares in float64, so that a tiny one holds too."""
    p = _checked(p, (p >= 0) & (p <= 1), "a probability must lie between 0 and 1")
    return _fraction(draw.bits(shape), DType.FLOAT64) < p.to(DType.FLOAT64)


def categorical(draw: Draw, shape: Shape, logits: Value) -> Value:
    """The first position on the last axis at which the running total of the weights passes a uniform share of all."""
    if not logits.shape[-1]:
        raise ShapeMismatch("there are no classes to choose from")
    wide = prim.widened(logits)
    weights = prim.exp(wide - prim.reduce("maximum", wide, -1, keepdims=True))
    totals = prim.scan("add", weights.to(DType.FLOAT64), -1)
    total = prim.slice_axis(totals, -1, -1)
    total = _checked(total, ~prim.isnan(total), "logits cannot be NaN or inf, and in each row one must be above -inf")
    share = total * _fraction(draw.bits(shape), DType.FLOAT64)
    return prim.arg_reduce("argmax", totals > prim.reshape(share, (*shape, 1)), -1)


def _checked(x: Value, is_valid: Value, requirement: str) -> Value:
    return prim.guard(x, refuse=~is_valid, error=InvalidValue(requirement))


def _leading(bits: Value, count: int, dtype: DType) -> Value:
    """The number that the first bits make, as a float. Processors convert signed integers fastest."""
    return (bits >> (64 - count)).to(DType.INT32 if count < 32 else DType.INT64).to(dtype)


def _fraction(bits: Value, dtype: DType) -> Value:
    """In [0, 1), with as many bits as float32 or float64 holds."""
    digits = 53 if dtype is DType.FLOAT64 else 24
    return _leading(bits, digits, dtype) * (1 / (1 << digits))


def _high_product(a: Value, b: Value) -> Value:
    """The upper half of the product of two uint64."""
    (a1, a0), (b1, b0) = ((x >> 32, x & _LOW_WORD) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & _LOW_WORD) >> 32)
