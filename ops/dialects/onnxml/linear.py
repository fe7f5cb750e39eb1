"""Linear models."""

from tensorops.ops.dialects.onnx.common import INT64, Count, floats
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
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand

_OPERANDS = [X, *floats("coefficients"), *floats("intercepts", optional=True)]


def _scores(x: Value, coefficients: Value, intercepts: Value | None, count: int) -> Value:
    products = dot(rows_of(x), shaped("coefficients", coefficients, count, x.shape[-1]))
    return products + shaped("intercepts", intercepts, count) if intercepts else products


@dialect.op("LinearRegressor", _OPERANDS, example={"inputs": [TWO_ROWS, [0.5, 1.0], [2.0]]})
def linear_regressor(
    x: Value, coefficients: Value, intercepts: Value | None, *, targets: Count = 1, post_transform: Transform = "NONE"
) -> Value:
    """Each row of X times each target's coefficients, plus its intercept, in float32."""
    return transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@dialect.op(
    "LinearClassifier",
    [*_OPERANDS, Operand("classlabels_ints", INT64)],
    outputs=CLASSIFIED,
    example={"inputs": [TWO_ROWS, [1.0, 0.0, 0.0, 1.0], [0.0, 0.5], [3, 7]]},
)
def linear_classifier(
    x: Value, coefficients: Value, intercepts: Value | None, labels: Value, *,
    multi_class: int = 0, post_transform: Transform = "NONE",
) -> tuple[Value, Value]:  # fmt: skip
    """The label with the highest linear score, and the scores. multi_class only tells how the model was trained.

    Two classes may have one score, which picks the second if it is positive.
    """
    if labels.size == 2 and coefficients.size == rows_of(x).shape[1]:
        score = _scores(x, coefficients, intercepts, 1)
        is_second = prim.slice_axis(score, 1, 0) > 0
        return label_of(labels, is_second), for_both_classes(score, post_transform, is_probability=True)
    scores = _scores(x, coefficients, intercepts, labels.size)
    return label_of(labels, prim.arg_reduce("argmax", scores, 1)), transformed(scores, post_transform)
