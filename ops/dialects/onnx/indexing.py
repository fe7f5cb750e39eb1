"""Reading and writing elements by their indices."""

from math import prod
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx.common import (
    INDEX,
    INT64,
    MATRIX,
    dialect,
    for_each_batch,
    on_onnxruntime,
    within_rounding,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, Role, condition, indices, known
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import NUMERIC, Array, DType
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

DATA = Operand("data")


@dialect.op("Gather", [DATA, indices("indices", INDEX)], example={"inputs": [MATRIX, [1, 0]]})
def gather(data: Value, index: Value, *, axis: int = 0) -> Value:
    """The slices at these indices along an axis. One out of range is `invalid_value`."""
    return composites.take(data, index, axis)


@dialect.op("GatherElements", [DATA, indices("indices", INDEX)], example={"inputs": [MATRIX, [[1, 0, 1]]]})
def gather_elements(data: Value, index: Value, *, axis: int = 0) -> Value:
    """The elements at these indices along an axis, in the indices' shape. One out of range is `invalid_value`."""
    return composites.take_along(data, _checked_elements(data, index, axis), axis % data.rank, index.shape)


def _checked_elements(data: Value, index: Value, axis: int) -> Value:
    composites.require_equal_ranks(data, index)
    axis = one_axis(axis, data.rank)
    if any(own > size for own, size in zip(replaced(index.shape, axis), replaced(data.shape, axis), strict=True)):
        raise ShapeMismatch(
            f"indices may exceed data only on axis {axis}, got {show(index.shape)} and {show(data.shape)}"
        )
    return composites.in_range(index, data.shape[axis])


@dialect.op(
    "GatherND",
    [DATA, indices("indices", INDEX)],
    shape=[rank_of("data", at_least=1), rank_of("indices", at_least=1)],
    example={"inputs": [MATRIX, [[0, 2], [1, 0]]]},
)
def gather_nd(data: Value, index: Value, *, batch_dims: Annotated[int, Field(ge=0, lt=32)] = 0) -> Value:
    """The slices at the coordinates on the last axis, within each batch. One out of range is `invalid_value`."""
    return prim.gather(*_slices_at(data, index, batch_dims), 0)


def _slices_at(data: Value, index: Value, batch_dims: int) -> tuple[Value, Value]:
    """data with the axes that the coordinates name merged into one, and the coordinates as positions on it."""
    named = batch_dims + index.shape[-1]
    if batch_dims >= index.rank or named > data.rank or index.shape[:batch_dims] != data.shape[:batch_dims]:
        raise ShapeMismatch(
            f"indices and data need {batch_dims} equal leading axes, and then coordinates for some of data's "
            f"other axes, got {show(index.shape)} and {show(data.shape)}"
        )
    flat = constant(0, DType.INT64)
    for axis, size in enumerate(data.shape[:named]):
        if axis < batch_dims:
            flat = flat * size + composites.positions(index.shape[:-1], axis)
        else:
            flat = flat * size + composites.in_range(prim.slice_axis(index, -1, axis - batch_dims), size)
    return prim.reshape(data, [prod(data.shape[:named]), *data.shape[named:]]), prim.broadcast_to(
        flat, index.shape[:-1]
    )


@on_onnxruntime.op("NonZero", [Operand("X")])
def non_zero(x: Value) -> Value:
    """The coordinates of the elements that are not zero, as int64 `[rank, count]` in row-major order."""
    return prim.nonzero(x, axis_first=True)


@dialect.op(
    "Compress",
    [Operand("input"), condition("condition")],
    shape=[rank_of("input", at_least=1), rank_of("condition", exactly=1)],
    example={"inputs": [MATRIX, [False, True]], "attrs": {"axis": 0}},
)
def compress(x: Value, mask: Value, *, axis: int | None = None) -> Value:
    """The slices along an axis where the condition is true, or with no axis the elements of the flattened input."""
    x = prim.reshape(x, [x.size]) if axis is None else x
    size = x.shape[one_axis(axis or 0, x.rank)]
    error = InvalidValue("condition is true past the end of an axis of size {}")
    mask = prim.guard(mask, refuse=prim.slice_axis(mask, 0, slice(size, None)), error=error, sizes=(size,))
    return prim.gather(x, prim.slice_axis(prim.nonzero(mask, axis_first=True), 0, 0), axis or 0)


Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_UPDATES: dict[Reduction, prim.Update] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}
IN_ORDER = [
    "Updates to one place are applied in order. An index out of range is `invalid_value`.",
    "A mean takes in data's own element, and rounds integers down.",
]
ELEMENTS = {
    "operands": [DATA, indices("indices", INDEX), Operand("updates")],
    "notes": IN_ORDER,
    "example": {"inputs": [MATRIX, [[1, 0, 1]], [[7, 8, 9]]]},
}


@within_rounding.op("ScatterElements", **ELEMENTS)  # type: ignore[arg-type]
def scatter_elements(
    data: Value, index: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    """data with updates at the elements that GatherElements would read."""
    along = _checked_elements(data, index, axis)
    _require_shape(updates, index.shape)
    flat = composites.flat_positions(data.shape, along, axis % data.rank, index.shape)
    return prim.reshape(_scatter(reduction, prim.reshape(data, [data.size]), flat, updates), data.shape)


def _scatter(reduction: Reduction, data: Value, index: Value, updates: Value) -> Value:
    """Along axis 0."""
    if reduction != "mean":
        return prim.scatter(_UPDATES[reduction], data, index, updates, 0)
    if data.dtype is DType.BOOL:
        raise DTypeUnsupported("bools have no mean; cast them first")
    wide = DType.FLOAT64 if data.dtype.is_float else DType.INT64 if data.dtype.is_signed else DType.UINT64
    own, new, one = data.to(wide), updates.to(wide), constant(1, wide)
    counts = prim.scatter("add", composites.filled(one, [data.shape[0], *[1] * (data.rank - 1)]), index, one, 0)
    if wide.is_float:
        return (prim.scatter("add", own, index, new, 0) / counts).to(data.dtype)
    shares = prim.gather(counts, index, 0)  # Quotients and remainders are added apart, so that no sum overflows.
    quotients = prim.scatter("add", own // counts, index, new // shares, 0)
    return (quotients + prim.scatter("add", own % counts, index, new % shares, 0) // counts).to(data.dtype)


@within_rounding.op("Scatter", **ELEMENTS)  # type: ignore[arg-type]
def scatter(data: Value, index: Value, updates: Value, *, axis: int = 0) -> Value:
    """ScatterElements under the name that it had before opset 11."""
    return scatter_elements(data, index, updates, axis=axis)


@within_rounding.op(
    "ScatterND",
    [DATA, indices("indices", INDEX), Operand("updates")],
    shape=[rank_of("data", at_least=1), rank_of("indices", at_least=1)],
    notes=IN_ORDER,
    example={"inputs": [MATRIX, [[0, 2], [1, 0]], [7, 8]]},
)
def scatter_nd(data: Value, index: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    """data with updates at the slices that GatherND would read."""
    slices, flat = _slices_at(data, index, 0)
    _require_shape(updates, (*flat.shape, *slices.shape[1:]))
    return prim.reshape(_scatter(reduction, slices, flat, updates), data.shape)


def _require_shape(updates: Value, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        raise ShapeMismatch(f"the updates need shape {show(shape)}, got {show(updates.shape)}")


@within_rounding.op(
    "TensorScatter",
    [Operand("past_cache"), Operand("update"), indices("write_indices", INT64, optional=True)],
    example={"inputs": [MATRIX, [[8], [9]], [0, 2]], "attrs": {"axis": 1}},
)
def tensor_scatter(
    past: Value, update: Value, starts: Value | None, *, axis: int = -2, mode: Literal["linear", "circular"] = "linear"
) -> Value:
    """past_cache with update written along an axis, from each batch's own index on. A circular write wraps round."""
    axis = one_axis(axis, past.rank)
    size, length = past.shape[axis], update.shape[axis] if update.rank == past.rank else 0
    if axis == 0:
        raise ShapeMismatch("axis 0 is the batch; write along another")
    _require_shape(update, replaced(past.shape, axis, min(length, size)))
    starts = for_each_batch("write_indices", starts, past, 0) if starts else constant(0, DType.INT64)
    if update.size == 0:
        return past
    if mode == "linear":
        error = InvalidValue(f"write_indices must be between 0 and {size - length}, for the update to fit")
        starts = prim.guard(starts, refuse=(starts < 0) | (starts > size - length), error=error)
    offsets = (composites.positions(past.shape, axis) - starts) % size
    return select(offsets < length, composites.take_along(update, prim.minimum(offsets, length - 1), axis), past)


@within_rounding.op(
    "ReverseSequence",
    [Operand("input"), indices("sequence_lens", INT64)],
    shape=[rank_of("input", at_least=2)],
    example={"inputs": [MATRIX, [2, 1, 2]]},
)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    """Reverse as much of each batch's sequence as its length says."""
    if batch_axis == time_axis:
        raise InvalidValue("batch_axis and time_axis must differ")
    lengths, size = for_each_batch("sequence_lens", lengths, x, batch_axis), x.shape[time_axis]
    error = InvalidValue(f"sequence_lens must be between 0 and {size}")
    lengths = prim.guard(lengths, refuse=(lengths < 0) | (lengths > size), error=error)
    times = composites.positions(x.shape, time_axis)
    return composites.take_along(x, select(times < lengths, lengths - 1 - times, times), time_axis)


@within_rounding.op(
    "OneHot",
    [Operand("indices", NUMERIC, Role.CONTROL), known("depth", NUMERIC), Operand("values")],
    shape=[one_element("depth")],
    example={"inputs": [[0, 2, -1], 3, [0, 1]]},
)
def one_hot(index: Value, depth: Array, values: Value, *, axis: int = -1) -> Value:
    """A new axis of size depth, with values[1] at each index and values[0] elsewhere. Negative indices wrap once."""
    if values.shape != (2,):
        raise ShapeMismatch(f"values holds an off value and an on value, got shape {show(values.shape)}")
    if not 1 <= depth.item() < 2**62:
        raise InvalidValue("depth must be 1 or more")
    wide, size = composites.with_unit_axes(index.to(DType.INT64), axis), int(depth.item())
    places = composites.positions(replaced(wide.shape, axis % wide.rank, size), axis % wide.rank)
    is_on = places.eq(select(wide < 0, wide + size, wide))
    return select(is_on, prim.slice_axis(values, 0, 1), prim.slice_axis(values, 0, 0))
