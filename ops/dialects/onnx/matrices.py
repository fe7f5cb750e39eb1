"""Determinants, and products with a matrix that each row picks."""

from math import prod

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx.common import INDEX, dialect, floats, index_into, require_shape, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir import loops
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType


@within_rounding.op("Det", floats("X"), shape=[rank_of("X", at_least=2)])
def det(x: Value) -> Value:
    """The determinant of each square matrix in the last two axes, by elimination with pivoting in float64."""
    *batch, size, _ = x.shape
    matrices = prim.reshape(require_shape("X", x, (*batch, size, size)), (prod(batch), size, size))
    product = composites.filled(constant(1, DType.FLOAT64), (prod(batch), 1, 1))
    if x.size:
        _, product = loops.scan(
            _eliminate, [matrices.to(DType.FLOAT64), product], [prim.reshape(prim.iota(size), (size, 1))]
        )
    return prim.reshape(product, batch).to(x.dtype)


def _eliminate(matrices: Value, product: Value, turn: Value) -> list[Value]:
    """Clears one column below its pivot. The rows above are not read again."""
    (count, size, _), rows = matrices.shape, composites.positions(matrices.shape, 1)
    best = prim.arg_reduce("argmax", select(rows < turn, -1, abs(prim.gather(matrices, turn, 2))), 1, keepdims=True)
    pivot_row = composites.take_along(matrices, best, 1, (count, 1, size))
    pivot, swapped = prim.gather(pivot_row, turn, 2), select(rows.eq(best), prim.gather(matrices, turn, 1), matrices)
    factors = select(pivot.eq(0), 0, prim.gather(swapped, turn, 2) / pivot)
    return [swapped - factors * pivot_row, product * select(best.eq(turn), pivot, -pivot)]


@dialect.op(
    "GroupedMatMul",
    [*floats("input", "weights"), indices("group_indices", INDEX), *floats("bias", optional=True)],
    shape=[rank_of("input", exactly=2), rank_of("weights", exactly=3), rank_of("group_indices", exactly=2)],
    example={"inputs": [[[1.0, 2.0]], [[[1.0], [1.0]], [[3.0], [4.0]]], [[1]]]},
)
def grouped_mat_mul(x: Value, weights: Value, picks: Value, bias: Value | None, *, transB: int = 0) -> Value:
    """Each row of the input times each of the matrices that its group_indices pick, plus that group's bias."""
    weights, wide = prim.transpose(weights, (0, 2, 1)) if transB else weights, prim.widened(x).dtype
    (groups, _, width), rows = weights.shape, x.shape[0]
    picks = index_into("group_indices", require_shape("group_indices", picks, (rows, picks.shape[1])), groups)
    if picks.size < groups:  # Otherwise it is quicker to multiply by every matrix than to copy one for each pick.
        products = prim.matmul(composites.with_unit_axes(x, (1, 2)), prim.gather(weights, picks, 0), wide)
        products = prim.reshape(products, (*picks.shape, width))
    else:
        every = prim.reshape(prim.matmul(x, weights, wide), (groups * rows, width))
        products = prim.gather(every, picks * rows + composites.positions(picks.shape, 0), 0)
    if bias:
        products = products + prim.gather(require_shape("bias", bias, (groups, width)), picks, 0).to(wide)
    return products.to(x.dtype)
