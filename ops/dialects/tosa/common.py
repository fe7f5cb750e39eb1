"""What the TOSA declarations share."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Dialect, Role
from tensorops.ops.rules import Arguments, all_same, broadcast, names, rank_at_most, shapes, stated
from tensorops.schemas.dtypes import SIGNED, DType, dtypes
from tensorops.schemas.errors import InvalidValue, RankMismatch, ShapeMismatch, UnpredictableResult
from tensorops.schemas.tensors import show

NanMode: TypeAlias = Literal["PROPAGATE", "IGNORE"]
ZeroPoint: TypeAlias = Annotated[int, Field(ge=-128, le=127)]

MOST_AXES = 6
FLOATS = dtypes("float16 bfloat16 float32")
WIDE_INTEGERS = dtypes("int32 int64")
NUMBERS = FLOATS | WIDE_INTEGERS
STORABLE = FLOATS | SIGNED | dtypes("bool")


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
        if 0 in argument.shape and argument.operand.role is not Role.CONSTANT:
            raise ShapeMismatch(
                f"{argument.name} may have no size-0 axis, got shape {show(argument.shape)}; leave out empty tensors"
            )


def unit_axes_stretch(arguments: Arguments) -> None:
    """Size-1 axes stretch."""
    broadcast(arguments)


TENSOR = [rank_at_most(MOST_AXES), no_empty_axes]
ELEMENTWISE = [rank_at_most(MOST_AXES), equal_ranks, no_empty_axes, unit_axes_stretch]

dialect = Dialect(
    "tosa", dtype=all_same, shape=TENSOR, evidence="Checked by running the reference model of tosa-tools 2026.11.0."
)


def defined(x: Value, *, unless: Value, what: str, remedy: str) -> Value:
    """`x`, where the specification has a REQUIRE that `unless` breaks."""
    return prim.guard(x, refuse=unless, error=UnpredictableResult(f"{what}, which TOSA leaves undefined; {remedy}"))


def stated_axis(axis: int, x: Value) -> int:
    if not 0 <= axis < x.rank:
        raise ShapeMismatch(f"axis must be from 0 to {x.rank - 1} for shape {show(x.shape)}; none counts from the end")
    return axis


def require_no_zero_points(x: Value, **zero_points: int) -> None:
    if x.dtype is not DType.INT8 and (given := [name for name, point in zero_points.items() if point]):
        raise InvalidValue(f"{given[0]} must be 0 unless the input is int8, got {x.dtype}")
