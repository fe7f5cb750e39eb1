"""Reductions, running sums and products of matrices."""

from collections.abc import Callable
from functools import reduce
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import flipped, padding
from tensorops.ops.dialects.composites.einsum import einsum
from tensorops.ops.dialects.onnx.common import (
    INDEX,
    INT64,
    WIDE_NUMBERS,
    dialect,
    distinct_axes,
    saturated,
    within_rounding,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.builders import Axes
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import NUMERIC, Array, DType, DTypes, dtypes

Formula: TypeAlias = Callable[[Value, Axes], Value]
"""Reduces along axes, keeping them."""


def _reduction(name: str, formula: Formula, summary: str, allowed: DTypes = WIDE_NUMBERS) -> None:
    def lower(data: Value, axes: Array | None, *, keepdims: bool = True, noop_with_empty_axes: bool = False) -> Value:
        along = distinct_axes(axes, data.rank) or ([] if noop_with_empty_axes else list(range(data.rank)))
        result = saturated(formula(prim.widened(data), along), data.dtype)
        return result if keepdims else composites.without_unit_axes(result, along)

    operands = [Operand("data", allowed), known("axes", INT64, optional=True)]
    dialect.add(name, operands, lower, summary, example={"inputs": [[[1.0, 2.0], [3.0, 4.0]], [1]]})


def _by(how: prim.Reduction) -> Formula:
    return lambda x, axes: prim.reduce(how, x, axes, keepdims=True)


_sum = _by("add")


def _real(x: Value) -> Value:
    return x if x.dtype.is_float else x.to(DType.FLOAT64)


def _mean(x: Value, axes: Axes) -> Value:
    if x.dtype.is_float:
        return composites.mean(x, axes, True)
    # Quotients and remainders are added apart, so that no sum overflows.
    wide, count = x.to(DType.INT64 if x.dtype.is_signed else DType.UINT64), max(composites.count_along(x, axes), 1)
    rest = _sum(wide % count, axes)
    floor = _sum(wide // count, axes) + rest // count
    return floor + ((floor < 0) & (rest % count).ne(0)).to(wide.dtype)


def _norm(x: Value, axes: Axes) -> Value:
    real = _real(x)
    return prim.sqrt(_sum(real * real, axes))


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    real = _real(x)
    peak = _by("maximum")(real, axes)
    shift = select(prim.isinf(peak), 0, peak)
    return prim.log(_sum(prim.exp(real - shift), axes)) + shift


ORDERED = WIDE_NUMBERS | dtypes("bool int8 uint8")

_reduction("ReduceSum", _sum, "The sum. Integers wrap.")
_reduction("ReduceProd", _by("multiply"), "The product. Integers wrap.")
_reduction("ReduceMax", _by("maximum"), "The largest element, or the dtype's lowest value if there is none.", ORDERED)
_reduction("ReduceMin", _by("minimum"), "The smallest element, or the dtype's highest value if there is none.", ORDERED)
_reduction("ReduceMean", _mean, "The mean. For integers it is truncated.")
_reduction("ReduceL1", lambda x, axes: _sum(abs(x), axes), "The sum of the magnitudes.")
_reduction("ReduceL2", _norm, "The square root of the sum of the squares.")
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes), "The sum of the squares.")
_reduction("ReduceLogSum", lambda x, axes: prim.log(_sum(_real(x), axes)), "The logarithm of the sum.")
_reduction("ReduceLogSumExp", _log_sum_exp, "The logarithm of the sum of the exponentials, without overflow.")


def _position_of(how: Literal["argmax", "argmin"]) -> Callable[..., Value]:
    def lower(data: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
        found = prim.arg_reduce(how, flipped(data, axis) if select_last_index else data, axis, keepdims=keepdims)
        return data.shape[axis] - 1 - found if select_last_index else found

    return lower


dialect.add("ArgMax", [Operand("data", NUMERIC)], _position_of("argmax"), "The position of the largest element.")
dialect.add("ArgMin", [Operand("data", NUMERIC)], _position_of("argmin"), "The position of the smallest element.")


def _running(name: str, how: prim.Scan, summary: str) -> None:
    def lower(x: Value, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Value:
        along = one_axis(axis.item(), x.rank)
        x = flipped(x, along) if reverse else x
        if exclusive and x.size:
            x = padding.with_value(prim.slice_axis(x, along, slice(-1)), along, 1, 0, how == "multiply")
        running = prim.scan(how, x, along)
        return flipped(running, along) if reverse else running

    operands = [Operand("x", WIDE_NUMBERS), known("axis", INDEX)]
    dialect.add(name, operands, lower, summary, shape=[one_element("axis")], example={"inputs": [[1, 2, 3], 0]})


_running("CumSum", "add", "Running sums along an axis. An exclusive sum leaves out the element itself.")
_running("CumProd", "multiply", "Running products along an axis. An exclusive product leaves out the element itself.")


@within_rounding.op("Einsum", [Operand("Inputs", NUMERIC, variadic=True)], example={"attrs": {"equation": "ij,jk->ik"}})
def einsum_(*inputs: Value, equation: Annotated[str, Field(max_length=2048)]) -> Value:
    """Einstein summation of up to 32 operands."""
    return einsum(equation, inputs)


dialect.add(
    "MatMul",
    [Operand("A", WIDE_NUMBERS), Operand("B", WIDE_NUMBERS)],
    lambda a, b: prim.matmul(a, b),
    "The matrix product, as in NumPy.",
)


@dialect.op(
    "Gemm",
    [Operand("A", WIDE_NUMBERS), Operand("B", WIDE_NUMBERS), Operand("C", WIDE_NUMBERS, optional=True)],
    shape=[rank_of("A", at_least=1), rank_of("B", exactly=2)],
)
def gemm(
    a: Value,
    b: Value,
    c: Value | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    """alpha * A B + beta * C, with the last two axes of A and of B swapped if asked. C broadcasts to the product."""
    left, right = (
        prim.widened(prim.transpose(x, [*range(x.rank - 2), -1, -2]) if swap and x.rank > 1 else x)
        for x, swap in ((a, transA), (b, transB))
    )
    terms = [(prim.matmul(left, right), alpha)]
    if c is not None and beta:
        terms.append((prim.broadcast_to(prim.widened(c), terms[0][0].shape), beta))
    if a.dtype.is_integer and all(factor.is_integer() and abs(factor) < 2**63 for _, factor in terms):
        scaled = [x * constant(int(factor), DType.INT64).to(x.dtype) for x, factor in terms]
    else:
        scaled = [_real(x) if factor == 1 else _real(x) * factor for x, factor in terms]
    return saturated(reduce(composites.add, scaled), a.dtype)
