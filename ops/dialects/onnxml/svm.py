"""Support vector machines, laid out as in LIBSVM."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites.repetition import repeat
from tensorops.ops.dialects.onnx.common import INT64, floats
from tensorops.ops.dialects.onnxml.common import (
    CLASSIFIED,
    TWO_ROWS,
    Transform,
    X,
    dialect,
    dot,
    for_both_classes,
    label_of,
    rows_of,
    shaped,
    transformed,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch

Kernel: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
Parameters: TypeAlias = Annotated[Sequence[float], Field(min_length=3, max_length=3)]
"""gamma, coef0 and the degree."""
Amount: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]

# LIBSVM's
_LEAST_PROBABILITY, _TOLERANCE, _MOST_ROUNDS = 1e-7, 0.005, 100


def _kernel(x: Value, vectors: Value, count: int, kernel: Kernel, parameters: Parameters) -> Value:
    """`[rows, count]`."""
    rows, (gamma, coef0, degree) = rows_of(x).to(DType.FLOAT32), parameters
    vectors = shaped("support_vectors", vectors, count, rows.shape[1])
    if kernel == "RBF":  # In float64, the squares keep the digits of a small distance.
        rows, vectors = rows.to(DType.FLOAT64), vectors.to(DType.FLOAT64)
        squares = prim.reduce("add", rows * rows, 1, keepdims=True) + prim.reduce("add", vectors * vectors, 1)
        return prim.exp(-gamma * (squares - 2 * dot(rows, vectors)).to(DType.FLOAT32))
    products = dot(rows, vectors)
    if kernel == "POLY":
        return composites.power(gamma * products + coef0, constant(degree, products.dtype))
    return products if kernel == "LINEAR" else prim.tanh(gamma * products + coef0)


@dialect.op(
    "SVMRegressor",
    [X, *floats("coefficients", "rho"), *floats("support_vectors", optional=True)],
    example={"inputs": [TWO_ROWS, [2.0], [0.5], [1.0, 1.0]], "attrs": {"n_supports": 1}},
)
def svm_regressor(
    x: Value, coefficients: Value, rho: Value, vectors: Value | None, *,
    kernel_params: Parameters = (0.0, 0.0, 0.0), kernel_type: Kernel = "LINEAR", n_supports: Amount = 0,
    one_class: bool = False, post_transform: Transform = "NONE",
) -> Value:  # fmt: skip
    """The coefficients times a row's kernel with each support vector, or without any times the row, plus rho.

    With one_class, it is 1 where that is positive, and else -1.
    """
    if bool(vectors) != bool(n_supports):
        raise ArityMismatch("takes support_vectors and n_supports together")
    terms = _kernel(x, vectors, n_supports, kernel_type, kernel_params) if vectors else rows_of(x)
    score = dot(terms, shaped("coefficients", coefficients, 1, terms.shape[1])) + shaped("rho", rho, 1)
    return transformed(select(score > 0, constant(1, score.dtype), -1) if one_class else score, post_transform)


@dialect.op(
    "SVMClassifier",
    [
        X,
        *floats("coefficients", "rho", "support_vectors"),
        Operand("classlabels_ints", INT64),
        *floats("prob_a", "prob_b", optional=True),
    ],
    outputs=CLASSIFIED,
    example={
        "inputs": [TWO_ROWS, [1.0, -1.0], [0.5], [1.0, 0.0, 0.0, 1.0], [3, 7]],
        "attrs": {"vectors_per_class": [1, 1]},
    },
)
def svm_classifier(
    x: Value, coefficients: Value, rho: Value, vectors: Value, labels: Value, prob_a: Value | None,
    prob_b: Value | None, *,
    kernel_params: Parameters = (0.0, 0.0, 0.0), kernel_type: Kernel = "LINEAR", post_transform: Transform = "NONE",
    vectors_per_class: Annotated[list[Amount], Field(min_length=2, max_length=256, fail_fast=True)],
) -> tuple[Value, Value]:  # fmt: skip
    """The label that wins most contests between two classes, and each contest's score.

    With prob_a and prob_b, the scores are the classes' probabilities.
    """
    if bool(prob_a) != bool(prob_b):
        raise ArityMismatch("takes prob_a and prob_b together")
    classes, ends = len(vectors_per_class), [0, *accumulate(vectors_per_class)]
    kernel = _kernel(x, vectors, ends[-1], kernel_type, kernel_params)
    weights = shaped("coefficients", coefficients, classes - 1, ends[-1], dtype=DType.FLOAT64)
    shares = [dot(*(prim.slice_axis(each, 1, slice(*own)) for each in (kernel, weights))) for own in pairwise(ends)]
    first, second = np.triu_indices(classes, 1)
    ours, theirs = (
        prim.gather(prim.concat(shares, 1), constant(each, DType.INT64), 1)
        for each in (first * (classes - 1) + second - 1, second * (classes - 1) + first)
    )
    scores = (ours + theirs + shaped("rho", rho, first.size, dtype=DType.FLOAT64)).to(DType.FLOAT32)
    wins = prim.reduce("add", _against_each((scores > 0).to(DType.INT32), classes), 2)
    label = label_of(shaped("classlabels_ints", labels, classes, dtype=DType.INT64), prim.arg_reduce("argmax", wins, 1))
    if prob_a and prob_b:
        odds = scores * shaped("prob_a", prob_a, first.size) + shaped("prob_b", prob_b, first.size)
        chances = composites.clamped(composites.sigmoid(-odds), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = _coupled(_against_each(chances, classes))
    elif classes == 2:
        return label, for_both_classes(scores, post_transform, is_probability=post_transform != "NONE")
    return label, transformed(scores, post_transform)


def _against_each(chances: Value, classes: int) -> Value:
    """From the first class's chance in each pair to `[rows, classes, classes]`, with zeros on the diagonal."""
    own, other = (composites.positions((classes, classes), axis) for axis in (0, 1))
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = range(chances.shape[1])
    square = prim.gather(chances, constant(pairs + pairs.T, DType.INT64), 1)
    return select(own < other, square, select(own > other, 1 - square, 0))


def _coupled(chances: Value) -> Value:
    """The second method of Wu, Lin and Weng (2004), stopped as early as LIBSVM stops it."""
    (rows, classes, _), losses = chances.shape, prim.transpose(chances, (0, 2, 1))
    diagonal = prim.reduce("add", losses * losses, 2, keepdims=True)
    matrix = select(composites.eye((classes, classes), 0, DType.BOOL), diagonal, -losses * chances)
    even = composites.filled(constant(1 / classes, chances.dtype), (rows, classes))
    return repeat(_improve, _MOST_ROUNDS, [even], [matrix])[0]


def _improve(before: Value, matrix: Value) -> list[Value]:
    def slopes(estimate: Value) -> Value:
        products = prim.reduce("add", matrix * composites.with_unit_axes(estimate, 1), 2)
        return products - prim.reduce("add", estimate * products, 1, keepdims=True)

    estimate, classes = before, before.shape[1]
    for number in range(classes):
        own = slice(number, number + 1)
        change = -prim.slice_axis(slopes(estimate) / prim.slice_axis(matrix, 1, number), 1, own)
        estimate = select(prim.iota(classes).eq(number), estimate + change, estimate) / (1 + change)
    is_rough = prim.reduce("maximum", abs(slopes(before)), 1, keepdims=True) >= _TOLERANCE / classes
    return [select(is_rough, estimate, before), prim.reduce("maximum", is_rough)]
