"""Reading and writing by indices. None counts from the end, and one out of range is `invalid_value`."""

from math import prod
from operator import gt

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite.common import MATRIX, as_layers
from tensorops.ops.dialects.tflite.fixed_point import Scales
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced, sizes_of
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, indices, known
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

INDEX = dtypes("int16 int32 int64")


def _within(index: Value, size: int) -> Value:
    wide, error = index.to(DType.INT64), InvalidValue("an index is negative, or past the end of an axis of size {}")
    return prim.guard(wide, refuse=(wide < 0) | (wide >= size), error=error, sizes=(size,))


@as_layers.op("gather", [Operand("params"), indices("indices", INDEX)], example={"inputs": [MATRIX, [1, 0]]})
def gather(x: Value, index: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    """The slices at these indices along an axis, within each batch. One out of range is `invalid_value`."""
    axis, batch_dims = one_axis(axis, x.rank), batch_dims + index.rank * (batch_dims < 0)
    if not 0 <= batch_dims <= min(axis, index.rank) or index.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ShapeMismatch(
            f"batch_dims must count axes before axis {axis} that shapes {show(x.shape)} and {show(index.shape)} share"
        )
    checked = _within(index, x.shape[axis])
    if not batch_dims:
        return prim.gather(x, checked, axis)
    outer, own = x.shape[:axis], index.shape[batch_dims:]
    checked = prim.reshape(checked, [*x.shape[:batch_dims], *[1] * (axis - batch_dims), *own])
    rows = prim.reshape(prim.iota(prod(outer)), [*outer, *[1] * len(own)])
    merged = prim.reshape(x, [prod(x.shape[: axis + 1]), *x.shape[axis + 1 :]])
    return prim.gather(merged, rows * x.shape[axis] + checked, 0)


@as_layers.op(
    "gather_nd",
    [Operand("params"), indices("indices", INDEX)],
    shape=[rank_of("params", at_least=1), rank_of("indices", at_least=1)],
    example={"inputs": [MATRIX, [[0, 2], [1, 0]]]},
)
def gather_nd(x: Value, index: Value) -> Value:
    """The slices at the coordinates on the last axis. One out of range is `invalid_value`."""
    if (named := int(index.shape[-1])) > x.rank:
        raise ShapeMismatch(f"coordinates of {named} numbers are too long for shape {show(x.shape)}")
    flat = composites.filled(constant(0, DType.INT64), index.shape[:-1])
    for axis, size in enumerate(x.shape[:named]):
        flat = flat * size + _within(prim.slice_axis(index, -1, axis), size)
    return prim.gather(prim.reshape(x, [prod(x.shape[:named]), *x.shape[named:]]), flat, 0)


@as_layers.op(
    "embedding_lookup",
    [indices("lookup", INDEX), Operand("value")],
    shape=[rank_of("lookup", exactly=1), rank_of("value", at_least=2)],
    example={"inputs": [[1, 0], MATRIX]},
)
def embedding_lookup(
    index: Value, table: Value, *, value_scale: Scales | None = None, out_data_type: DType | None = None
) -> Value:
    """The rows at these indices. int8 may give float32, by one scale or by one for each row."""
    checked = _within(index, table.shape[0])
    rows = prim.gather(table, checked, 0)
    if out_data_type in (None, table.dtype):
        return rows
    if (table.dtype, out_data_type) != (DType.INT8, DType.FLOAT32):
        raise DTypeUnsupported(f"out_data_type must be that of value, or float32 for int8; got {out_data_type}")
    (scales,) = fixed.required(value_scale=value_scale)
    if len(scales) not in (1, table.shape[0]):
        raise ShapeMismatch(f"value_scale needs 1 number or {table.shape[0]}, got {len(scales)}")
    by_row = constant(np.reshape(scales, [-1, *[1] * (table.rank - 1)]), DType.FLOAT32)
    return rows.to(DType.FLOAT32) * (prim.gather(by_row, checked, 0) if len(scales) > 1 else by_row)


@as_layers.op(
    "one_hot",
    [indices("indices", INDEX), known("depth"), Operand("on_value"), Operand("off_value")],
    shape=[one_element("depth", "on_value", "off_value")],
    example={"inputs": [[0, 2, -1], 3, 1, 0]},
)
def one_hot(index: Value, depth: Array, on: Value, off: Value, *, axis: int = -1) -> Value:
    """A new axis of size depth, with on_value at each index that lies on it, and off_value elsewhere."""
    wide = composites.with_unit_axes(index.to(DType.INT64), axis)
    along = axis % wide.rank
    places = composites.positions(replaced(wide.shape, along, *sizes_of([depth.item()])), along)
    return select(places.eq(wide), prim.reshape(on, ()), prim.reshape(off, ()))


@as_layers.op(
    "dynamic_update_slice",
    [Operand("operand"), Operand("update"), indices("start_indices", INDEX)],
    example={"inputs": [MATRIX, [[8, 9]], [1, 0]]},
)
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """operand with update written from these indices on. They are moved as far as it takes for it to fit."""
    if update.rank != x.rank or starts.shape != (x.rank,) or any(map(gt, update.shape, x.shape)):
        raise ShapeMismatch(f"update must fit in shape {show(x.shape)}, with one start index for each axis")
    if not update.size:
        return x
    is_inside = constant(True, DType.BOOL)
    for axis, (length, size) in enumerate(zip(update.shape, x.shape, strict=True)):
        if length != size:
            start = prim.minimum(prim.maximum(prim.slice_axis(starts, 0, axis).to(DType.INT64), 0), size - length)
            offsets = prim.iota(size) - start
            nearest = prim.minimum(prim.maximum(offsets, 0), length - 1)
            update = prim.gather(update, nearest, axis)
            is_inside &= prim.reshape(offsets.eq(nearest), [size, *[1] * (x.rank - axis - 1)])
    return select(is_inside, update, x)
