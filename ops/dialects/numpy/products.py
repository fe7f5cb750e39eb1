"""Products of vectors, matrices and tensors."""

from math import prod
from typing import Annotated

from pydantic import Field

from tensorops.ops.dialects.composites.einsum import einsum
from tensorops.ops.dialects.numpy.manipulation import moveaxis
from tensorops.ops.dialects.numpy.promotion import dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import some_axes
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.inputs import Ints
from tensorops.schemas.tensors import show

PAIR = [Operand("x1"), Operand("x2")]


@dialect.op("matmul", PAIR)
def matmul(x1: Value, x2: Value, *, dtype: DType | None = None) -> Value:
    """The matrix product. Leading axes broadcast, and a vector stands for one row or one column.

    dtype is that of the sums and of the result, such as int32 for int8 operands. 16-bit floats are summed in float32.
    """
    return prim.matmul(x1, x2, dtype)


@dialect.op("tensordot", PAIR)
def tensordot(x1: Value, x2: Value, *, axes: Annotated[int, Field(ge=0, le=32)] | tuple[Ints, Ints] = 2) -> Value:
    """Sums of products over paired axes: so many last ones of x1 and first ones of x2, or those of two lists."""
    given = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = some_axes(given[0], x1.rank), some_axes(given[1], x2.rank)
    inner = [x1.shape[axis] for axis in first]
    if inner != [x2.shape[axis] for axis in second]:
        shapes = f"{show(x1.shape)} and {show(x2.shape)}"
        raise ShapeMismatch(f"the axes {list(first)} and {list(second)} need equal sizes, got shapes {shapes}")
    a = moveaxis(x1, source=list(first), destination=list(range(-len(inner), 0)))
    b = moveaxis(x2, source=list(second), destination=list(range(len(inner))))
    rows, columns = a.shape[: a.rank - len(inner)], b.shape[len(inner) :]
    product = prim.matmul(prim.reshape(a, [prod(rows), prod(inner)]), prim.reshape(b, [prod(inner), prod(columns)]))
    return prim.reshape(product, [*rows, *columns])


@dialect.op("vecdot", PAIR)
def vecdot(x1: Value, x2: Value, *, axis: int = -1) -> Value:
    """Dot products along an axis, which has one size in both. The other axes broadcast."""
    a, b = (prim.widened(moveaxis(x, source=axis, destination=-1)) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeMismatch(f"axis {axis} needs one size in both, got shapes {show(x1.shape)} and {show(x2.shape)}")
    return prim.reduce("add", a * b, -1).to(x1.dtype)


@dialect.op(
    "einsum",
    [Operand("operands", variadic=True)],
    aliases={"equation": "subscripts"},
    example={"attrs": {"subscripts": "ij,jk->ik"}},
)
def einsum_(*operands: Value, subscripts: Annotated[str, Field(max_length=2048)]) -> Value:
    """Einstein summation of up to 32 operands. In an expression, the subscripts may come first, as in NumPy."""
    return einsum(subscripts, operands)
