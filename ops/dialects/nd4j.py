"""Eclipse Deeplearning4j's ND4J."""

from math import prod

from tensorops.ops.dialects import composites
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import sizes_of
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Dialect, Operand, condition, known
from tensorops.ops.rules import Arguments, all_same, broadcast, equal_values, leading_dtype, shape_of_values
from tensorops.schemas.dtypes import ANY, NUMERIC, Array, DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

dialect = Dialect("nd4j", dtype=all_same, evidence="Read from libnd4j's source, not run.")


def cast_to_x(values: Arguments) -> list[DType]:
    """`y` is cast to the dtype of `x`."""
    return [leading_dtype(values)] * len(values)


def element_or_row_mask(arguments: Arguments) -> None:
    """The condition has that shape too. Failing that, it picks rows, and needs one element for each, in any shape."""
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
    notes=["With the condition alone, shape [0, rank] stands for ND4J's empty array."],
)
def where(mask: Value, x: Value | None, y: Value | None) -> Value:
    """Pick elements or rows from x where the condition is not zero, and else from y.

    With the condition alone, give the coordinates of its true elements as int64 `[count, rank]`.
    """
    return prim.nonzero(mask) if x is None or y is None else composites.select_rows(mask, x, y)


dialect.add(
    "add",
    [Operand("x", NUMERIC), Operand("y", NUMERIC)],
    composites.add,
    "Add elementwise. Integers wrap.",
    shape=[broadcast],
)

INPUT = Operand("input")
MATRIX = [[1, 2, 3], [4, 5, 6]]


@dialect.op(
    "cast",
    [INPUT],
    evidence="Read from libnd4j's source, not run. Its rounding is taken to be that of C++.",
    example={"attrs": {"dtype": "int32"}},
)
def cast(x: Value, *, dtype: DType) -> Value:
    """Cast. Floats round to nearest even, or toward zero into an integer; integers wrap."""
    return x.to(dtype)


@dialect.op("reshape", [INPUT, known("shape")], example={"inputs": [MATRIX, [3, -1]]})
def reshape(x: Value, shape: Array) -> Value:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    return prim.reshape(x, composites.vector("shape", shape))


@dialect.op("broadcast_to", [INPUT, known("shape")], example={"inputs": [MATRIX, [2, 2, 3]]})
def broadcast_to(x: Value, shape: Array) -> Value:
    """Stretch size-1 and missing axes to a shape."""
    return prim.broadcast_to(x, sizes_of(composites.vector("shape", shape)))


@dialect.op("permute", [INPUT, known("axes", optional=True)], example={"inputs": [MATRIX, [1, 0]]})
def permute(x: Value, axes: Array | None) -> Value:
    """Put the axes in this order, or reverse them."""
    return composites.permuted(x, None if axes is None else composites.vector("axes", axes))
