"""Normalisations.

A variance is the mean square of the deviations. The standard's function bodies subtract the squared mean from the mean
square, which loses every digit when the mean is large.
"""

from collections.abc import Sequence
from math import prod

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import convolution
from tensorops.ops.dialects.onnx.common import (
    IMAGE,
    Count,
    DataType,
    along_channels,
    floats,
    p_norm,
    within_rounding,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import as_given, broadcast_to_first, rank_of
from tensorops.schemas.dtypes import FLOATS, DType
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.inputs import Ints
from tensorops.schemas.tensors import show

SCALED = {"inputs": [IMAGE, [2.0], [0.5]]}


def _moments(x: Value, axes: int | Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = composites.mean(x, axes, True)
    return mean, composites.mean((x - mean) * (x - mean), axes, True)


def _standardised(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    mean, variance = _moments(x, axes)
    return (x - mean) * (1 / prim.sqrt(variance + epsilon))


def _by_channel(x: Value, scale: Value, bias: Value) -> Value:
    return x * along_channels("scale", scale, x).to(x.dtype) + along_channels("the bias", bias, x).to(x.dtype)


BATCHED = {
    "dtype": as_given,
    "shape": [rank_of("X", at_least=1)],
    "example": {"inputs": [IMAGE, [2.0], [0.5], [5.0], [4.0]]},
}
STATISTICS = floats("X", "scale", "B", "input_mean", "input_var")


@within_rounding.op("BatchNormalization", STATISTICS, optional_outputs=["running_mean", "running_var"], **BATCHED)
def batch_normalization(
    *operands: Value, epsilon: float = 1e-5, momentum: float = 0.9, spatial: bool = True, training_mode: bool = False
) -> list[Value]:
    """(X - mean) / sqrt(variance + epsilon) * scale + B for each channel. In training, X's own moments are used."""
    return _normalize_batch(operands, epsilon, momentum, spatial, training_mode)[:3]


@within_rounding.op(
    "BatchNormalization@9",
    STATISTICS,
    optional_outputs=["running_mean", "running_var", "saved_mean", "saved_var"],
    notes=["saved_var is 1 / sqrt(variance + epsilon), as in onnxruntime."],
    **BATCHED,
)
def batch_normalization_in_training(
    *operands: Value, epsilon: float = 1e-5, momentum: float = 0.9, spatial: bool = True
) -> list[Value]:
    """BatchNormalization in training, which a node asked for before opset 14 by having more than one output."""
    return _normalize_batch(operands, epsilon, momentum, spatial, True)


def _normalize_batch(
    operands: Sequence[Value], epsilon: float, momentum: float, spatial: bool, is_training: bool
) -> list[Value]:
    x, *parameters = operands
    channels = x.shape[1:2] if spatial else x.shape[1:]
    wide = prim.reshape(prim.widened(x), [x.shape[0], prod(channels), prod(x.shape[1 + len(channels) :])])
    scale, bias, mean, variance = (
        along_channels(operand.name, each if spatial else prim.reshape(each, [each.size]), wide).to(wide.dtype)
        for operand, each in zip(STATISTICS[1:], parameters, strict=True)
    )
    running = [mean, variance]
    if is_training:
        mean, variance = moments = _moments(wide, (0, 2))
        running = [old * momentum + new * (1 - momentum) for old, new in zip(running, moments, strict=True)]
    inverse = 1 / prim.sqrt(variance + epsilon)
    results = [(wide - mean) * inverse * scale + bias, *running, mean, inverse]
    likes = [x, *parameters[2:] * 2]
    return [prim.reshape(each, like.shape).to(like.dtype) for each, like in zip(results, likes, strict=True)]


@within_rounding.op(
    "InstanceNormalization", floats("input", "scale", "B"), shape=[rank_of("input", at_least=3)], example=SCALED
)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """Standardise each channel of each item, then multiply by scale and add B."""
    return _by_channel(_standardised(prim.widened(x), range(2, x.rank), epsilon), scale, bias).to(x.dtype)


@within_rounding.op(
    "GroupNormalization",
    floats("X", "scale", "bias"),
    shape=[rank_of("X", at_least=2)],
    notes=["scale and bias have one value for each channel or, as in opset 18, for each group."],
    example={**SCALED, "attrs": {"num_groups": 1}},
)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: Count,
    stash_type: DataType = DType.FLOAT32,
) -> Value:
    """Standardise each group of channels of each item, then multiply by scale and add bias."""
    if x.shape[1] % num_groups:
        raise ShapeMismatch(f"the channels must divide into {num_groups} groups, got shape {show(x.shape)}")
    groups = prim.reshape(stashed(x, stash_type), [x.shape[0], num_groups, prod(x.shape[1:]) // num_groups])
    result = _standardised(groups, [2], epsilon)
    result = result if scale.shape == (num_groups,) else prim.reshape(result, x.shape)
    return prim.reshape(_by_channel(result, scale, bias), x.shape).to(x.dtype)


def stashed(x: Value, stash_type: DType) -> Value:
    """In at least the precision that was asked for."""
    if not stash_type.is_float:
        raise InvalidValue(f"stash_type must be a float dtype, got {stash_type}")
    return x.to(stash_type) if stash_type is DType.FLOAT64 else prim.widened(x)


@within_rounding.op(
    "LayerNormalization",
    [*floats("X", "Scale"), Operand("B", FLOATS, optional=True)],
    shape=[broadcast_to_first],
    optional_outputs=["mean", "inv_std_dev"],
)
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DataType = DType.FLOAT32,
) -> tuple[Value, Value, Value]:
    """Standardise over the axes from `axis` on, then multiply by Scale and add B."""
    wide = stashed(x, stash_type)
    mean, variance = _moments(wide, range(one_axis(axis, x.rank), x.rank))
    inverse = 1 / prim.sqrt(variance + epsilon)
    result = (wide - mean) * inverse * scale.to(wide.dtype)
    result = result if bias is None else result + bias.to(wide.dtype)
    return result.to(x.dtype), mean.to(stash_type), inverse.to(stash_type)


@within_rounding.op("RMSNormalization", floats("X", "scale"), dtype=as_given, shape=[broadcast_to_first])
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DataType = DType.FLOAT32
) -> Value:
    """X over its root mean square on the axes from `axis` on, times scale, whose dtype the result has."""
    wide, factor = stashed(x, stash_type), prim.widened(scale)
    root = prim.sqrt(composites.mean(wide * wide, range(one_axis(axis, x.rank), x.rank), True) + epsilon)
    return ((wide / root).to(factor.dtype) * factor).to(scale.dtype)


@within_rounding.op("MeanVarianceNormalization", floats("X"), example={"inputs": [IMAGE]})
def mean_variance_normalization(x: Value, *, axes: Ints | None = None, epsilon: float = 1e-9) -> Value:
    """(X - mean) / (standard deviation + epsilon), over these axes, or else over 0, 2 and 3. An empty list is all."""
    mean, variance = _moments(wide := prim.widened(x), (0, 2, 3) if axes is None else axes or range(x.rank))
    return ((wide - mean) / (prim.sqrt(variance) + epsilon)).to(x.dtype)


@within_rounding.op("LpNormalization", floats("input"))
def lp_normalization(x: Value, *, axis: int = -1, p: Count = 2) -> Value:
    """The input over its p-norm along an axis, or 0 where that is 0."""
    norm = p_norm(x, p, lambda powers: prim.reduce("add", powers, axis, keepdims=True))
    return select(norm.eq(0), 0, prim.widened(x) / norm).to(x.dtype)


@within_rounding.op(
    "LRN", floats("X"), shape=[rank_of("X", at_least=2)], example={"inputs": [IMAGE], "attrs": {"size": 3}}
)
def lrn(x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: Count) -> Value:
    """X / (bias + alpha * the mean square of `size` neighbouring channels) ^ beta."""
    wide, neighbours = prim.widened(x), convolution.Slide(Window(1, size), (size - 1) // 2, size // 2)
    squares = convolution.pool("add", wide * wide, [neighbours], 0)
    return (wide / composites.power(bias + alpha / size * squares, constant(beta, wide.dtype))).to(x.dtype)
