"""The reductions and ARGMAX."""

from collections.abc import Callable
from typing import Literal

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa import sums
from tensorops.ops.dialects.tosa.common import FLOATS, NUMBERS, TENSOR, NanMode, defined, dialect, stated_axis
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import BOOL, SIGNED, DType

along_axis = dialect.with_defaults(shape=[*TENSOR, rank_of("input", at_least=1)], example={"attrs": {"axis": 1}})


def extreme(how: Literal["maximum", "minimum"], x: Value, axis: int, nan_mode: NanMode) -> Value:
    """Along an axis, which is kept. An ignored NaN wins only among NaNs.

    Of several zeros, the first is the maximum and the last is the minimum.
    """
    if not x.dtype.is_float:
        return prim.reduce(how, x, axis, keepdims=True)
    wide = prim.widened(x)
    if nan_mode == "PROPAGATE":
        best = prim.reduce(how, wide, axis, keepdims=True)
    else:
        worst = float("-inf" if how == "maximum" else "inf")
        best = prim.reduce(how, select(prim.isnan(wide), worst, wide), axis, keepdims=True)
        best = select(prim.reduce("minimum", prim.isnan(wide), axis, keepdims=True), float("nan"), best)
    # Each zero is numbered by its position, with its sign as the lowest bit.
    dtype = DType.INT32 if x.shape[axis] < 2**30 else DType.INT64
    numbers = composites.positions(x.shape, axis).to(dtype) * 2 + (prim.bitcast(wide, DType.INT32) < 0).to(dtype)
    if how == "maximum":
        winner = prim.reduce("minimum", select(wide.eq(0), numbers, dtype.bounds[1]), axis, keepdims=True)
    else:
        winner = prim.reduce("maximum", select(wide.eq(0), numbers, 0), axis, keepdims=True)
    zero = prim.bitcast((winner & 1).to(DType.INT32) << 31, DType.FLOAT32)
    return select(best.eq(0), zero, best).to(x.dtype)


def _extreme(how: Literal["maximum", "minimum"]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int, nan_mode: NanMode = "PROPAGATE") -> Value:
        return extreme(how, x, stated_axis(axis, x), nan_mode)

    return lower


def _plain(how: prim.Reduction) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int) -> Value:
        return prim.reduce(how, x, stated_axis(axis, x), keepdims=True)

    return lower


_KEPT = "along an axis, which is kept with size 1."
_NAN = "nan_mode says whether a NaN wins."
along_axis.add("reduce_all", [Operand("input", BOOL)], _plain("minimum"), f"Whether all are true {_KEPT}")
along_axis.add("reduce_any", [Operand("input", BOOL)], _plain("maximum"), f"Whether any is true {_KEPT}")
along_axis.add("reduce_max", [Operand("input", FLOATS | SIGNED)], _extreme("maximum"), f"The largest {_KEPT} {_NAN}")
along_axis.add("reduce_min", [Operand("input", FLOATS | SIGNED)], _extreme("minimum"), f"The smallest {_KEPT} {_NAN}")
along_axis.add(
    "reduce_product",
    [Operand("input", FLOATS)],
    _plain("multiply"),
    f"The product {_KEPT}",
    notes=["TOSA bounds the error and leaves the order open, so the last bits may differ from the reference model's."],
)


@along_axis.op("reduce_sum", [Operand("input", NUMBERS)], notes=[sums.FLOAT_ORDER])
def reduce_sum(x: Value, *, axis: int) -> Value:
    """The sum along an axis, which is kept with size 1. Integer overflow at any step is `unpredictable_result`."""
    total = prim.reduce("add", x, stated_axis(axis, x), keepdims=True)
    if x.dtype.is_float:
        return total
    running = prim.scan("add", x, axis)
    overflows = composites.overflowed(running - x, x, running)
    return defined(total, unless=overflows, what=f"a sum overflows {x.dtype}", remedy="use smaller values")


@along_axis.op("argmax", [Operand("input", FLOATS | SIGNED)])
def argmax(x: Value, *, axis: int, nan_mode: NanMode = "PROPAGATE") -> Value:
    """The first position of the largest value along an axis, as int32. nan_mode says whether a NaN counts as that."""
    axis = stated_axis(axis, x)
    if x.dtype.is_float and nan_mode == "IGNORE":
        numbers = select(prim.isnan(x), constant(float("-inf"), x.dtype), x)
        x = x.eq(prim.reduce("maximum", numbers, axis, keepdims=True)).to(DType.INT8)
    return prim.arg_reduce("argmax", x, axis).to(DType.INT32)
