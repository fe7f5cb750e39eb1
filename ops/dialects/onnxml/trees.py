"""Ensembles of decision trees, in the one form to which the importer brings ONNX's three."""

from typing import Literal, TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.dialects.onnx.common import INT64, floats, require_shape
from tensorops.ops.dialects.onnxml.common import (
    CLASSIFIED,
    NUMBERS,
    TWO_ROWS,
    Transform,
    dialect,
    for_both_classes,
    label_of,
    rows_of,
    shaped,
    transformed,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, select
from tensorops.ops.op import Checker, Operand, indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import FLOATS, Array, DType, dtypes
from tensorops.schemas.errors import InvalidGraph, ShapeMismatch

Aggregate: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]

_DEEPEST = 2**12
_FOREST = [
    Operand("X", NUMBERS | FLOATS),
    *(indices(name, dtypes("int32")) for name in ("roots", "splits")),
    *floats("thresholds", "leaves"),
]
_BASE = floats("base_values", optional=True)
_STUMP = [
    TWO_ROWS,
    {"dtype": "int32", "data": [[0]]},
    {"dtype": "int32", "data": [[0, -1, -2]]},
    [2.0],
    [[0.25], [0.75]],
]
_LAYOUT = (
    "A row of `splits` is a column and two children. Column 2f is feature f, and 2f + 1 its negative. The second "
    "child is taken if the column is at least the split's threshold. A child or a root is a split's position, or "
    "-1 - n for row n of `leaves`. `roots` is `[trees, groups]`, and each group's trees give scores of their own."
)
_forests = dialect.with_defaults(
    takes_checker=True, shape=[rank_of(name, exactly=2) for name in ("roots", "leaves")], notes=[_LAYOUT]
)


def _depth(children: Array) -> int:
    """The most splits on any path. A split is met only after all its parents, and so never if it is on a cycle."""
    waiting = np.bincount(children[children >= 0], minlength=len(children))
    level, depth = np.flatnonzero(waiting == 0), 0
    while level.size and depth < _DEEPEST:
        check_cancelled()
        below, counts = np.unique(children[level][children[level] >= 0], return_counts=True)
        waiting[below] -= counts
        level, depth = below[waiting[below] == 0], depth + 1
    if waiting.any():
        raise InvalidGraph(f"a tree has a cycle, or is more than {_DEEPEST:,} splits deep")
    return depth


def _scores(
    checker: Checker, x: Value, roots: Value, splits: Value, thresholds: Value, leaves: Value, how: Aggregate
) -> Value:
    """`[rows, groups * a leaf's weights]`."""
    (rows, features), (trees, groups) = rows_of(x).shape, roots.shape
    thresholds = shaped("thresholds", thresholds, thresholds.size, dtype=DType.FLOAT64)
    table = checker.values_of(require_shape("splits", splits, (thresholds.size, 3)))
    for nodes in (checker.values_of(roots), table[:, 1:]):
        if nodes.size and not -leaves.shape[0] <= int(nodes.min()) <= int(nodes.max()) < len(table):
            raise InvalidGraph("a tree refers to a split or a leaf that there is not")
    if not trees or table[:, 0].min(initial=0) < 0:
        raise InvalidGraph("there are no trees, or a split has a negative column")
    if (last := int(table[:, 0].max(initial=0)) // 2) >= features:
        raise ShapeMismatch(f"the trees read feature {last}, but X has only {features}")
    column = prim.reshape(x, (rows, features, 1)).to(DType.FLOAT64)
    columns = prim.reshape(prim.concat([column, -column], 2), (rows, 2 * features))
    reached = prim.descend(columns, prim.reshape(roots, (roots.size,)), splits, thresholds, _depth(table[:, 1:]))
    weights = prim.gather(leaves, prim.reshape(reached, (trees, groups, rows)).to(DType.INT64), 0)
    weights = weights.to(DType.FLOAT64 if x.dtype is DType.FLOAT64 else DType.FLOAT32)
    if how in ("MIN", "MAX"):
        total = prim.reduce("minimum" if how == "MIN" else "maximum", weights, 0)
        total = select(prim.isinf(total), 0, total)
    else:  # Tree by tree, as in onnxruntime, whose rounding decides a tied vote.
        total = prim.slice_axis(prim.scan("add", weights, 0), 0, trees - 1)
        total = total / trees if how == "AVERAGE" else total
    return prim.reshape(prim.transpose(total, (1, 0, 2)), (rows, groups * leaves.shape[1]))


def _with_base(scores: Value, base: Value | None) -> Value:
    return scores + shaped("base_values", base, scores.shape[1], dtype=scores.dtype) if base else scores


@_forests.op("TreeEnsemble", _FOREST, example={"inputs": _STUMP})
def tree_ensemble(
    checker: Checker, x: Value, roots: Value, splits: Value, thresholds: Value, leaves: Value, *,
    aggregate_function: Aggregate = "SUM", post_transform: Transform = "NONE",
) -> Value:  # fmt: skip
    """Combine the weights of the leaves that each row of X reaches. An infinite MIN or MAX, as of no vote, is 0."""
    scores = _scores(checker, x, roots, splits, thresholds, leaves, aggregate_function)
    return transformed(scores, post_transform).to(x.dtype if x.dtype.is_float else scores.dtype)


@_forests.op("TreeEnsembleRegressor", [*_FOREST, *_BASE], example={"inputs": [*_STUMP, [1.0]]})
def tree_ensemble_regressor(
    checker: Checker, x: Value, roots: Value, splits: Value, thresholds: Value, leaves: Value, base: Value | None, *,
    aggregate_function: Aggregate = "SUM", post_transform: Transform = "NONE",
) -> Value:  # fmt: skip
    """TreeEnsemble with base values added before the transform, as float32."""
    scores = _scores(checker, x, roots, splits, thresholds, leaves, aggregate_function)
    return transformed(_with_base(scores, base), post_transform).to(DType.FLOAT32)


@_forests.op(
    "TreeEnsembleClassifier",
    [*_FOREST, Operand("classlabels_int64s", INT64), *_BASE],
    outputs=CLASSIFIED,
    example={"inputs": [*_STUMP, [3, 7]], "attrs": {"binary": "probability"}},
)
def tree_ensemble_classifier(
    checker: Checker, x: Value, roots: Value, splits: Value, thresholds: Value, leaves: Value, labels: Value,
    base: Value | None, *, binary: Literal["margin", "probability"] | None = None, post_transform: Transform = "NONE",
) -> tuple[Value, Value]:  # fmt: skip
    """The label with the highest sum of weights and base value, and those scores as float32.

    With `binary`, the last score alone decides between two labels, and the first may be left out.
    """
    scores = _with_base(_scores(checker, x, roots, splits, thresholds, leaves, "SUM"), base)
    count, is_probability = scores.shape[1], binary == "probability"
    if not (labels.size == 2 and count in (1, 2) if binary else labels.size == count):
        raise ShapeMismatch(f"the trees give {count} scores for {labels.size} labels")
    best = (
        prim.slice_axis(scores, 1, count - 1) > 0.5 * is_probability if binary else prim.arg_reduce("argmax", scores, 1)
    )
    if count < labels.size:
        scores = for_both_classes(scores, post_transform, is_probability=is_probability)
    else:
        scores = transformed(scores, post_transform)
    return label_of(labels, best), scores.to(DType.FLOAT32)
