"""Rewriting a matrix product into the form that the contraction kernels are quickest at. No bit changes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, constant
from tensorops.schemas.dtypes import DType


def column_axis(product: Value) -> int:
    """The axis that lies along a kernel's vectors: the last one that has more than one element."""
    return max((axis for axis, size in enumerate(product.shape) if size != 1), default=product.rank - 1)


def im2col_views(values: Iterable[Value]) -> set[Value]:
    """The views between some windows and a product of them, which a kernel never lays out."""
    found: set[Value] = set()
    for factor in (each for value in values if value.primitive is Structural.MATMUL for each in value.operands):
        chain = [factor]
        while chain[-1].primitive in (Structural.RESHAPE, Structural.TRANSPOSE, Structural.SLICE):
            chain += chain[-1].operands
        if any(window.span > window.step for window in chain[-1].params.get("windows", ())):
            found.update(chain)
    return found


def terms_of(product: Value) -> tuple[int, int]:
    """Where the terms that it sums start and stop on the inner axis."""
    return product.params.get("terms") or (0, product.operands[0].shape[-1])


def rewrite(product: Value) -> Value:
    """The right operand varies along the columns, and quantised operands are multiplied as uint8 by int8."""
    (a, b), axis = product.operands, column_axis(product)
    if not (a.size and b.size):
        return product
    if product.shape[axis] != 1 and (b.shape[axis] == 1 or axis == product.rank - 2):
        swap = [*range(product.rank - 2), -1, -2]
        factors, shape = (prim.transpose(b, swap), prim.transpose(a, swap)), tuple(product.shape[each] for each in swap)
        return prim.reshape(replace(product, operands=factors, shape=shape), product.shape)
    if "terms" in product.params:
        return product
    if (
        a.dtype is DType.INT16
        and (left := _match_quantised(a, DType.UINT8))
        and (right := _match_quantised(b, DType.INT8))
    ):
        total = prim.matmul(left.values, right.values, product.dtype)
        if left.zero_point:
            total -= left.zero_point * prim.reduce("add", right.centred, -2, keepdims=True)
        if right.zero_point:
            total -= right.zero_point * prim.reduce("add", left.values.to(product.dtype), -1, keepdims=True)
        return total
    return product


class _Quantised(NamedTuple):
    values: Value
    zero_point: Value | None
    """An int32 scalar, unless it is known to be 0."""

    @property
    def centred(self) -> Value:
        wide = self.values.to(DType.INT32)
        return wide - self.zero_point if self.zero_point else wide


def _match_quantised(x: Value, dtype: DType) -> _Quantised | None:
    """If x is bytes less one zero point, perhaps padded with zeros and viewed: the same, as bytes of this dtype."""
    if x.primitive in VIEWS:
        inner = _match_quantised(x.operands[0], dtype)
        return inner and inner._replace(values=Value(x.primitive, (inner.values,), dtype, x.shape, x.params))
    if x.primitive is Structural.CONCAT:
        middle, *others = [part for part in x.operands if _number(_under_views(part)) != 0] or [x, x]
        if others or not (inner := _match_quantised(middle, dtype)):
            return None
        fill = inner.zero_point.to(dtype) if inner.zero_point else constant(0, dtype)
        parts = [inner.values if part is middle else prim.broadcast_to(fill, part.shape) for part in x.operands]
        return inner._replace(values=prim.concat(parts, x.params["axis"]))

    wide, zero = x.operands if x.primitive is Elementwise.SUBTRACT else (x, constant(0, x.dtype))
    if wide.primitive is not Elementwise.CAST or wide.size != x.size or not wide.operands[0].dtype.is_integer:
        return None
    values, zero = prim.reshape(wide.operands[0], x.shape), _under_views(zero)
    if values.dtype.bits != 8:
        return None
    if zero.primitive is Elementwise.CAST and zero.operands[0].dtype is values.dtype:
        zero = _under_views(zero.operands[0])
    shift = int(dtype.bounds[0] - values.dtype.bounds[0])
    moved = values.to(dtype) ^ (128 if shift > 0 else -128) if shift else values
    if (number := _number(zero)) is not None and values.dtype.bounds[0] <= number <= values.dtype.bounds[1]:
        return _Quantised(moved, constant(number + shift, DType.INT32) if number + shift else None)
    is_one_byte = zero.dtype is values.dtype and not zero.rank
    return _Quantised(moved, zero.to(DType.INT32) + shift) if is_one_byte else None


def _under_views(x: Value) -> Value:
    """What it is a view of, as a scalar if that has one element."""
    while x.primitive in VIEWS:
        x = x.operands[0]
    return x if x.primitive is Structural.CONSTANT or x.size != 1 else prim.reshape(x, ())


def _number(x: Value) -> int | None:
    """The number that a constant is filled with, if there is just one."""
    if x.primitive is Structural.CONSTANT and x.size and (array := x.params["array"]).min() == array.max():
        return int(array.min())
    return None
