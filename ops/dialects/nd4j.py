"""Eclipse Deeplearning4j's ND4J."""

from math import prod

from tensorops.ops import lowering as prim
from tensorops.ops.dialects.composites import select_rows
from tensorops.ops.op import Dialect, Operand, condition
from tensorops.ops.rules import Arguments, all_same, equal_values, leading_dtype, shape_of_values
from tensorops.ops.value import Value
from tensorops.schemas.dtypes import ANY, NUMERIC, DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

dialect = Dialect("nd4j", dtype=all_same, evidence="Read from libnd4j's source, not run.")


def cast_to_x(values: Arguments) -> list[DType]:
    """`y` is cast to the dtype of `x`."""
    return [leading_dtype(values)] * len(values)


def element_or_row_mask(arguments: Arguments) -> None:
    """The condition has that shape; or else any shape with as many elements as `x` has rows, and picks whole rows."""
    mask, shape = arguments[0].shape, shape_of_values(arguments)
    if mask != shape and not (shape and prod(mask) == shape[0]):
        rows = f", or one element for each of its {shape[0]} rows" if shape else ""
        raise ShapeMismatch(f"condition needs the shape of x, {show(shape)}{rows}, got {show(mask)}; expand it first")


@dialect.op(
    "where",
    [condition("condition", ANY), Operand("x", NUMERIC, optional=True), Operand("y", ANY, optional=True)],
    all_or_none=True,
    dtype=cast_to_x,
    shape=[equal_values, element_or_row_mask],
    notes=[
        "With the condition alone, shape [0, rank] stands for ND4J's empty array.",
        "ND4J itself picks elements through double, or through int64 when y is not a float, which truncates a float x.",
        "ND4J itself skips its shape checks when x is empty.",
        "A later ND4J allows bool values, and tries broadcasting before the row mask.",
    ],
)
def where(mask: Value, x: Value | None, y: Value | None) -> Value:
    """Pick elements or rows from x where the condition is not zero, and else from y.

    With the condition alone, give the coordinates of its true elements as int64 `[count, rank]`.
    """
    return prim.nonzero(mask) if x is None or y is None else select_rows(mask, x, y)
