"""The Tensor Operator Set Architecture, at level 8K."""

from tensorops.ops import lowering as prim
from tensorops.ops.dialects.composites import overflowed
from tensorops.ops.op import Dialect, Operand, condition
from tensorops.ops.rules import Arguments, all_same, broadcast, names, rank_at_most, shapes, stated
from tensorops.ops.value import Value, select
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import RankMismatch, ShapeMismatch, UnpredictableResult
from tensorops.schemas.tensors import show

dialect = Dialect("tosa", dtype=all_same, evidence="Checked by running the reference model of tosa-tools 2026.11.0.")


def equal_ranks(arguments: Arguments) -> None:
    """Equal ranks."""
    tensors = stated(arguments)
    if len({tensor.rank for tensor in tensors}) > 1:
        raise RankMismatch(
            f"{names(tensors)} need equal ranks, got shapes {shapes(tensors)}; add size-1 axes to those of lower rank"
        )


def no_empty_axes(arguments: Arguments) -> None:
    """No size-0 axis."""
    for argument in arguments:
        if 0 in argument.shape:
            raise ShapeMismatch(
                f"{argument.name} may have no size-0 axis, got shape {show(argument.shape)}; leave out empty tensors"
            )


def unit_axes_stretch(arguments: Arguments) -> None:
    """Size-1 axes stretch."""
    broadcast(arguments)


ELEMENTWISE = [rank_at_most(6), equal_ranks, no_empty_axes, unit_axes_stretch]
NAN_PAYLOADS = "The TOSA reference model drops the payloads of 16-bit NaNs."

SELECTABLE = dtypes("bool int8 int16 int32 float16 bfloat16 float32 float64")
SELECTABLE_1_1 = SELECTABLE - {DType.FLOAT64} | {DType.INT64}
ADDABLE = dtypes("int32 int64 float16 bfloat16 float32")

dialect.add(
    "select",
    [condition("cond"), Operand("then_val", SELECTABLE), Operand("else_val", SELECTABLE)],
    select,
    "Pick from then_val where cond is true, and else from else_val.",
    shape=ELEMENTWISE,
    notes=[NAN_PAYLOADS],
    evidence="Read from an earlier TOSA's source. Checked by running tosa-tools 2026.11.0 where they agree.",
)

dialect.add(
    "select@1.1",
    [condition("cond"), Operand("then_val", SELECTABLE_1_1), Operand("else_val", SELECTABLE_1_1)],
    select,
    "Pick from then_val where cond is true, and else from else_val. This version adds int64 and drops float64.",
    shape=ELEMENTWISE,
    notes=[NAN_PAYLOADS],
)


@dialect.op("add", [Operand("input1", ADDABLE), Operand("input2", ADDABLE)], shape=ELEMENTWISE, notes=[NAN_PAYLOADS])
def add(a: Value, b: Value) -> Value:
    """Add elementwise. Integer overflow is `unpredictable_result`."""
    if a.dtype.is_float:
        return a + b
    error = UnpredictableResult(
        f"the sum of input1 and input2 overflows {a.dtype}, which TOSA leaves undefined; "
        "use smaller values, or onnx.Add if it should wrap"
    )
    return prim.guard(a, refuse=overflowed(a, b, a + b), error=error) + b
