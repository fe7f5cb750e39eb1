"""The selects, and the coordinates of true elements."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite.common import broadcast_up_to_rank_8, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, select
from tensorops.ops.op import Operand, condition
from tensorops.ops.rules import Arguments, equal_values, rank_of, shape_of_values
from tensorops.schemas.dtypes import dtypes
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show


def element_or_row_mask(arguments: Arguments) -> None:
    """The condition has that shape; or it has rank 1 and the first size of `x`, and picks whole rows."""
    mask, shape = arguments[0].shape, shape_of_values(arguments)
    if mask not in (shape, shape[:1]):
        rows = f", or {show(shape[:1])} to pick rows" if len(shape) > 1 else ""
        raise ShapeMismatch(
            f"condition needs the shape of x, {show(shape)}{rows}, got {show(mask)}; "
            "to broadcast it, use tflite.select_v2"
        )


def element_row_or_scalar_mask(arguments: Arguments) -> None:
    """The condition has that shape or is a scalar; or it has rank 1 and the first size of `x`, and picks rows."""
    if arguments[0].rank:
        element_or_row_mask(arguments)


SELECTABLE = dtypes("bool uint8 int16 int32 int64 float32")

dialect.add(
    "select",
    [condition("condition"), Operand("x", SELECTABLE), Operand("y", SELECTABLE)],
    composites.select_rows,
    "Pick elements or rows from x where the condition is true, and else from y.",
    shape=[equal_values, element_or_row_mask],
    evidence="Read from an earlier TFLite's source. Checked by running ai-edge-litert 2.4.1 where they agree.",
)

dialect.add(
    "select@2.4",
    [condition("condition"), Operand("x"), Operand("y")],
    composites.select_rows,
    "Pick elements or rows from x where the condition is true, and else from y. "
    "This version takes every dtype, and a scalar condition.",
    shape=[equal_values, element_row_or_scalar_mask],
)

dialect.add(
    "select_v2",
    [condition("condition"), Operand("x"), Operand("y")],
    select,
    "Pick from x where the condition is true, and else from y.",
    shape=[broadcast_up_to_rank_8],
)


@dialect.op(
    "where",
    [condition("condition", dtypes("bool int8 uint8 int32 uint32 int64 float32"))],
    shape=[rank_of("condition", at_least=1)],
)
def where(mask: Value) -> Value:
    """The coordinates of the elements that are not zero, as int64 `[count, rank]`."""
    return prim.nonzero(mask)
