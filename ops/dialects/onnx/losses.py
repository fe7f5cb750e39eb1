"""Losses of classification. 16-bit floats are computed in float32 and rounded once."""

from typing import Literal, TypeAlias

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx.common import INDEX, along_channels, floats, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.inputs import Int64
from tensorops.schemas.tensors import show

Reduction: TypeAlias = Literal["none", "sum", "mean"]

SCORES = {"inputs": [[[-0.1, -2.4], [-1.6, -0.2]], [0, 1]]}


@within_rounding.op(
    "NegativeLogLikelihoodLoss",
    [*floats("input"), indices("target", INDEX), *floats("weight", optional=True)],
    shape=[rank_of("input", at_least=2)],
    example=SCORES,
)
def negative_log_likelihood_loss(
    x: Value, target: Value, weight: Value | None, *, ignore_index: Int64 | None = None, reduction: Reduction = "mean"
) -> Value:
    """Minus the input at each target's class, on axis 1, times that class's weight."""
    if target.shape != (wanted := replaced(x.shape, 1)):
        raise ShapeMismatch(f"the classes need shape {show(wanted)}, one for each item, got {show(target.shape)}")
    wide, target = prim.widened(x), composites.with_unit_axes(target.to(DType.INT64), 1)
    counts = constant(True, DType.BOOL) if ignore_index is None else target.ne(ignore_index)
    classes = composites.in_range(select(counts, target, 0), x.shape[1])
    weights = counts.to(wide.dtype)
    if weight:
        by_class = prim.reshape(along_channels("the weight", weight, x), weight.shape)
        weights = select(counts, prim.gather(prim.widened(by_class), classes, 0), 0)
    losses = select(counts, -composites.take_along(wide, classes, 1) * weights, 0)
    if reduction == "none":
        return prim.reshape(losses, wanted).to(x.dtype)
    divisor = prim.reduce("add", prim.broadcast_to(weights, losses.shape)) if reduction == "mean" else 1
    return (prim.reduce("add", losses) / divisor).to(x.dtype)


@within_rounding.op(
    "SoftmaxCrossEntropyLoss",
    [*floats("scores"), indices("labels", INDEX), *floats("weights", optional=True)],
    shape=[rank_of("scores", at_least=2)],
    optional_outputs=["log_prob"],
    example=SCORES,
)
def softmax_cross_entropy_loss(
    x: Value, labels: Value, weights: Value | None, *, ignore_index: Int64 | None = None, reduction: Reduction = "mean"
) -> tuple[Value, Value]:
    """NegativeLogLikelihoodLoss of the LogSoftmax of scores on axis 1."""
    logarithms = composites.log_softmax(prim.widened(x), 1)
    loss = negative_log_likelihood_loss(logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.to(x.dtype), logarithms.to(x.dtype)
