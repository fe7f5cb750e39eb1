"""TensorFlow Lite, now LiteRT."""

from tensorops.ops import lowering as prim
from tensorops.ops.dialects import composites
from tensorops.ops.op import Dialect, Operand, condition
from tensorops.ops.rules import (
    Arguments,
    all_same,
    broadcast,
    equal_values,
    rank_at_most,
    rank_of,
    shape_of_values,
    stated,
)
from tensorops.ops.value import Value, select
from tensorops.schemas.dtypes import dtypes
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

dialect = Dialect("tflite", dtype=all_same, evidence="Checked by running ai-edge-litert 2.4.1.")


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


def broadcast_up_to_rank_8(arguments: Arguments) -> None:
    """Shapes broadcast as in NumPy. Rank 8 at most, unless all shapes are equal."""
    if len({argument.shape for argument in stated(arguments)}) > 1:
        rank_at_most(8)(arguments)
        broadcast(arguments)


SELECTABLE = dtypes("bool uint8 int16 int32 int64 float32")
ADDABLE = dtypes("int16 int32 int64 float16 float32")
SELECT_NOTE = "LiteRT itself also takes complex64, and one-element operands of different ranks."

dialect.add(
    "select",
    [condition("condition"), Operand("x", SELECTABLE), Operand("y", SELECTABLE)],
    composites.select_rows,
    "Pick elements or rows from x where the condition is true, and else from y.",
    shape=[equal_values, element_or_row_mask],
    notes=[SELECT_NOTE],
    evidence="Read from an earlier TFLite's source. Checked by running ai-edge-litert 2.4.1 where they agree.",
)

dialect.add(
    "select@2.4",
    [condition("condition"), Operand("x"), Operand("y")],
    composites.select_rows,
    "Pick elements or rows from x where the condition is true, and else from y. "
    "This version takes every dtype, and a scalar condition.",
    shape=[equal_values, element_row_or_scalar_mask],
    notes=[SELECT_NOTE],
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


dialect.add(
    "add",
    [Operand("x", ADDABLE), Operand("y", ADDABLE)],
    composites.add,
    "Add elementwise. Integers wrap.",
    shape=[broadcast_up_to_rank_8],
    notes=[
        "LiteRT's built-in kernels clamp infinities to the largest finite value.",
        "XNNPACK, LiteRT's default, keeps infinities but flushes float32 subnormals to zero.",
        "In LiteRT, int8 and uint8 need quantisation data.",
    ],
)
