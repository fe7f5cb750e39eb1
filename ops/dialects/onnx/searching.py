"""Finding the largest elements, the distinct ones, and the best boxes."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites.unique import unique
from tensorops.ops.dialects.onnx.common import INT64, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import NUMERIC, Array, DType, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

FLOAT32 = dtypes("float32")


@within_rounding.op(
    "TopK",
    [Operand("X", NUMERIC), known("K", INT64)],
    shape=[one_element("K")],
    outputs=["values", "indices"],
    aliases={"k": "K"},
    example={"inputs": [[3, 9, 1, 9], [3]]},
)
def top_k(x: Value, k: Array, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """The K largest or smallest along an axis, and their positions. They are always sorted. NaN is largest."""
    found = prim.top_k(x if largest else ~_as_ordered_integers(x), k.item(), axis)
    return composites.take_along(x, found, one_axis(axis, x.rank)), found


def _as_ordered_integers(x: Value) -> Value:
    """Integers in the order of the values, with NaN above infinity and the two zeros alike."""
    if not x.dtype.is_float:
        return x
    magnitude = prim.bitcast(abs(x), DType(f"int{x.dtype.bits}"))
    return select(prim.isnan(x), magnitude.dtype.bounds[1], select(x < 0, -magnitude, magnitude))


@within_rounding.op(
    "Unique",
    [Operand("X")],
    optional_outputs=["indices", "inverse_indices", "counts"],
    notes=["No NaN equals another."],
    example={"inputs": [[2, 1, 1, 3]]},
)
def unique_(x: Value, *, axis: int | None = None, sorted: bool = True) -> tuple[Value, ...]:
    """The distinct slices along an axis, or else elements: ascending, or in the order in which they first occur."""
    return unique(x, axis, ascending=sorted)


@within_rounding.op(
    "NonMaxSuppression",
    [
        Operand("boxes", FLOAT32),
        Operand("scores", FLOAT32),
        known("max_output_boxes_per_class", INT64, optional=True),
        Operand("iou_threshold", FLOAT32, optional=True),
        Operand("score_threshold", FLOAT32, optional=True),
    ],
    shape=[
        rank_of("boxes", exactly=3),
        rank_of("scores", exactly=3),
        one_element("max_output_boxes_per_class", "iou_threshold", "score_threshold"),
    ],
    example={
        "inputs": [
            {"dtype": "float32", "data": [[[0, 0, 2, 2], [0, 0, 2, 3], [4, 4, 5, 5]]]},
            {"dtype": "float32", "data": [[[0.9, 0.8, 0.7]]]},
            10,
            0.5,
        ]
    },
)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Array | None,
    iou_threshold: Value | None,
    score_threshold: Value | None,
    *,
    center_point_box: bool = False,
) -> Value:
    """For each batch and class, the best boxes that no better one overlaps too much, as rows of [batch, class, box]."""
    batches, classes, count = scores.shape
    if boxes.shape != (batches, count, 4):
        raise ShapeMismatch(f"boxes needs shape {show((batches, count, 4))} for these scores, got {show(boxes.shape)}")
    limit = 0 if most is None else most.item()
    if limit <= 0 or scores.size == 0:
        return composites.filled(constant(0, DType.INT64), [0, 3])
    overlap = prim.reshape(iou_threshold or constant(0, DType.FLOAT32), [])
    error = InvalidValue("iou_threshold must be between 0 and 1")
    overlap = prim.guard(overlap, refuse=~((overlap >= 0) & (overlap <= 1)), error=error)

    first, second = prim.slice_axis(boxes, 2, slice(2)), prim.slice_axis(boxes, 2, slice(2, 4))
    if center_point_box:
        corners = prim.concat([first - second / 2, first + second / 2], 2)
    else:
        corners = prim.concat([prim.minimum(first, second), prim.maximum(first, second)], 2)
    order = prim.argsort(-scores, 2)
    ranked = composites.take_along(scores, order, 2)
    eligible = ranked > prim.reshape(score_threshold, []) if score_threshold else ranked.eq(ranked)
    ranked_boxes = prim.gather(prim.reshape(corners, [-1, 4]), composites.positions(order.shape, 0) * count + order, 0)
    kept = prim.suppress(
        prim.reshape(ranked_boxes, [-1, count, 4]), prim.reshape(eligible, [-1, count]), overlap, limit
    )

    places = prim.reshape(composites.flat_positions(scores.shape, order, 2, scores.shape), [-1, 1])
    chosen = prim.gather(places, prim.slice_axis(prim.nonzero(prim.reshape(kept, [-1]), axis_first=True), 0, 0), 0)
    return chosen // constant([classes * count, count, 1], DType.INT64) % constant(list(scores.shape), DType.INT64)
