"""What the declarations share. Where the standard is silent, as on two classes, they follow onnxruntime."""

from math import pi, sqrt
from typing import Literal, TypeAlias

from tensorops.ops.dialects import composites
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, elementwise, select
from tensorops.ops.op import Dialect, Operand
from tensorops.ops.rules import as_given
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import RankMismatch, ShapeMismatch
from tensorops.schemas.tensors import show

dialect = Dialect(
    "onnxml", dtype=as_given, evidence="Checked against onnxruntime 1.32.0, on models with random weights."
)

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]

NUMBERS = dtypes("float32 float64 int32 int64")
X = Operand("X", NUMBERS)
CLASSIFIED = ("Y", "Z")
"""Each row's label, and its scores."""
TWO_ROWS = [[1.0, 2.0], [3.0, -4.0]]  # for examples

_WINITZKI = 0.147
_NEXT_TO_ZERO = 1e-7


def rows_of(x: Value) -> Value:
    """A vector is one row."""
    if x.rank not in (1, 2):
        raise RankMismatch(f"X needs shape [rows, features] or [features], got {show(x.shape)}")
    return x if x.rank == 2 else composites.with_unit_axes(x, 0)


def shaped(name: str, given: Value, *shape: int, dtype: DType = DType.FLOAT32) -> Value:
    """A flat list of numbers, in the shape that it stands for."""
    try:
        return prim.reshape(given, shape).to(dtype)
    except ShapeMismatch:
        raise ShapeMismatch(f"{name} needs the elements of shape {show(shape)}, got {given.size}") from None


def dot(rows: Value, vectors: Value) -> Value:
    """Of each row with each vector."""
    return prim.matmul(rows.to(vectors.dtype), prim.transpose(vectors, (1, 0)))


def label_of(labels: Value, position: Value) -> Value:
    return prim.gather(prim.reshape(labels, (labels.size,)), position.to(DType.INT64), 0)


def for_both_classes(score: Value, how: Transform, *, is_probability: bool) -> Value:
    """Two columns from that of the second class. LOGISTIC takes any score for a margin, and no softmax applies."""
    both = prim.concat([1 - score if is_probability and how != "LOGISTIC" else -score, score], 1)
    return transformed(both, how) if how in ("LOGISTIC", "PROBIT") else both


def transformed(scores: Value, how: Transform) -> Value:
    match how:
        case "NONE":
            return scores
        case "SOFTMAX":
            return composites.softmax(scores, 1)
        case "LOGISTIC":
            return composites.sigmoid(scores)
        case "SOFTMAX_ZERO":  # A score of 0 stays 0.
            weights = prim.exp(scores - prim.reduce("maximum", scores, 1, keepdims=True))
            weights = select(abs(scores) <= _NEXT_TO_ZERO, 0, weights)
            return weights / prim.reduce("add", weights, 1, keepdims=True)
        case "PROBIT":  # By Winitzki's approximation of erf's inverse, as in onnxruntime and ONNX's reference.
            centred = 2 * scores.to(DType.FLOAT64) - 1
            log = prim.log1p(-centred * centred)
            middle = 2 / (pi * _WINITZKI) + log / 2
            size = sqrt(2) * prim.sqrt(prim.sqrt(middle * middle - log / _WINITZKI) - middle)
            return elementwise(Elementwise.COPYSIGN, size, centred).to(scores.dtype)
