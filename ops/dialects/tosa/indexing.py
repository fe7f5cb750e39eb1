"""GATHER and SCATTER, which pick rows within each batch."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa.common import STORABLE, TENSOR, WIDE_INTEGERS, defined, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import show

INDICES = indices("indices", WIDE_INTEGERS)
ROWS = {"dtype": "int32", "data": [[[1, 2], [3, 4], [5, 6]]]}
PICKED = {"dtype": "int32", "data": [[2, 0]]}


def _rows(values: Value, picked: Value) -> tuple[Value, Value]:
    """The rows of all batches together, and the indices among those."""
    batch, count, channels = values.shape
    if picked.shape[0] != batch:
        raise ShapeMismatch(f"indices needs a row for each of {batch} batches, got shape {show(picked.shape)}")
    wide = picked.to(DType.INT64)
    wide = defined(
        wide, unless=(wide < 0) | (wide >= count), what="an index is out of range", remedy=f"use 0 to {count - 1}"
    )
    return prim.reshape(values, [batch * count, channels]), wide + composites.positions(picked.shape, 0) * count


@dialect.op(
    "gather",
    [Operand("values", STORABLE), INDICES],
    shape=[*TENSOR, rank_of("values", exactly=3), rank_of("indices", exactly=2)],
    example={"inputs": [ROWS, PICKED]},
)
def gather(values: Value, picked: Value) -> Value:
    """Pick rows of `[batch, rows, channels]` by `[batch, count]`. An index out of range is `unpredictable_result`."""
    return prim.gather(*_rows(values, picked), 0)


@dialect.op(
    "scatter",
    [Operand("values_in", STORABLE), INDICES, Operand("input", STORABLE)],
    shape=[*TENSOR, rank_of("values_in", exactly=3), rank_of("indices", exactly=2), rank_of("input", exactly=3)],
    example={"inputs": [ROWS, PICKED, {"dtype": "int32", "data": [[[7, 8], [9, 0]]]}]},
)
def scatter(values: Value, picked: Value, updates: Value) -> Value:
    """values_in, with input in place of the rows that gather would pick.

    An index that is out of range, or that repeats within a batch, is `unpredictable_result`.
    """
    rows, places = _rows(values, picked)
    if updates.shape != (wanted := (*picked.shape, values.shape[2])):
        raise ShapeMismatch(f"input needs shape {show(wanted)}, got {show(updates.shape)}")
    unwritten = composites.filled(constant(0, DType.INT32), rows.shape[:1])
    writes = prim.scatter("add", unwritten, places, constant(1, DType.INT32), 0)
    places = defined(places, unless=writes > 1, what="an index repeats", remedy="write each row once")
    return prim.reshape(prim.scatter("replace", rows, places, updates, 0), values.shape)
