"""Reading and writing elements by their indices."""

from math import prod
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.numpy.promotion import dialect, first_decides, promoted_in_place
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, Role, indices
from tensorops.schemas.dtypes import INTEGERS, DType
from tensorops.schemas.errors import ArityMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.messages import clip
from tensorops.schemas.tensors import show

X = [Operand("x")]


def _flat(x: Value) -> Value:
    return prim.reshape(x, [x.size])


@dialect.op("take", [Operand("x"), indices("indices")], example={"inputs": [[10, 20, 30], [2, 0]]})
def take(x: Value, index: Value, *, axis: int | None = None) -> Value:
    """The slices at these indices along an axis, or with no axis the elements of the flattened x.

    Negative indices count from the end. One out of range is `invalid_value`.
    """
    return composites.take(_flat(x), index, 0) if axis is None else composites.take(x, index, axis)


@dialect.op("take_along_axis", [Operand("x"), indices("indices")], example={"inputs": [[[1, 2], [3, 4]], [[1], [0]]]})
def take_along_axis(x: Value, index: Value, *, axis: int = -1) -> Value:
    """The elements at these indices along an axis. The other axes broadcast. One out of range is `invalid_value`."""
    composites.require_equal_ranks(x, index)
    axis = one_axis(axis, x.rank)
    return composites.take_along(x, composites.in_range(index, x.shape[axis]), axis)


@dialect.op(
    "scatter_add",
    [Operand("x"), indices("indices"), Operand("updates")],
    dtype=promoted_in_place,
    example={"inputs": [[0, 0, 0], [2, 0, 2], [1, 10, 100]]},
)
def scatter_add(x: Value, index: Value, updates: Value, *, axis: int = 0) -> Value:
    """x with updates added at the indices along an axis. Duplicates all count, in order.

    Indices of the rank of x name single elements, as in `take_along_axis`; any others name whole slices,
    as in `take`. The updates broadcast to what is named. An index out of range is `invalid_value`.
    """
    axis = one_axis(axis, x.rank)
    along, wide = composites.in_range(index, x.shape[axis]), x.to(updates.dtype)
    if index.rank != x.rank or x.rank == 1:
        return prim.scatter("add", wide, along, updates, axis).to(x.dtype)
    return composites.put_along("add", wide, along, updates, axis).to(x.dtype)


@dialect.op(
    "put_along_axis",
    [Operand("x"), indices("indices"), Operand("values")],
    dtype=first_decides,
    aliases={"arr": "x"},
    example={"inputs": [[[1, 2], [3, 4]], [[1], [0]], 9], "attrs": {"axis": 1}},
)
def put_along_axis(x: Value, index: Value, values: Value, *, axis: int | None = -1) -> Value:
    """x with values at the elements that `take_along_axis` would read, or with a null axis at flat indices.

    Of two values for one element, the later stays. An index out of range is `invalid_value`.
    """
    target = _flat(x) if axis is None else x
    composites.require_equal_ranks(target, index)
    axis = one_axis(axis or 0, target.rank)
    along = composites.in_range(index, target.shape[axis])
    return prim.reshape(composites.put_along("replace", target, along, values, axis), x.shape)


Subscript: TypeAlias = int | tuple[int | None, int | None, int | None] | Literal["..."] | None


@dialect.op("getitem", X, example={"inputs": [[[1, 2], [3, 4]]], "attrs": {"key": ["...", [None, None, -1]]}})
def getitem(x: Value, *, key: Annotated[list[Subscript], Field(max_length=65)]) -> Value:
    """Basic indexing, as `x[...]` in an expression.

    Each entry of key is an integer, a `[start, stop, step]`, `"..."`, or null for a new axis.
    """
    named = sum(part is not None and part != "..." for part in key)
    if named > x.rank or key.count("...") > 1:
        raise ShapeMismatch(f"too many indices for shape {show(x.shape)}; give one for each axis, and one ... at most")
    axis, skipped = 0, x.rank - named
    for part in key:
        if part == "...":
            axis += skipped
        elif isinstance(part, int):
            x = prim.slice_axis(x, axis, _position(part, x.shape[axis]))
        else:
            x = composites.with_unit_axes(x, axis) if part is None else prim.slice_axis(x, axis, slice(*part))
            axis += 1
    return x


@dialect.op(
    "index",
    [Operand("x"), Operand("indices", INTEGERS, Role.CONTROL, variadic=True)],
    example={"inputs": [[[1, 2], [3, 4]], [1, 0, 1]]},
)
def index_(
    x: Value, *arrays: Value, key: Annotated[list[Subscript | Literal["tensor"]], Field(max_length=65)] | None = None
) -> Value:
    """NumPy's indexing by integer tensors, as `x[i]` or `x[:, i, j]` in an expression.

    key is as for `getitem`, with `"tensor"` in the place of each of the indices. By default they go to the first axes.
    The indices broadcast. Negative ones count from the end, and one out of range is `invalid_value`.
    """
    key = key or ["tensor"] * len(arrays)
    if key.count("tensor") != len(arrays):
        raise ArityMismatch(f'key has "tensor" {key.count("tensor")} times, but there are {len(arrays)} indices')
    picks = [place for place, part in enumerate(key) if part == "tensor" or isinstance(part, int)]
    x = getitem(x, key=[(None, None, None) if place in picks else part for place, part in enumerate(key)])  # type: ignore[misc]
    axes = [place + (x.rank - len(key)) * ("..." in key[:place]) for place in picks]
    given, flat = iter(arrays), constant(0, DType.INT64)
    for place, axis in zip(picks, axes, strict=True):
        part = key[place]
        along = constant(_position(part, x.shape[axis]), DType.INT64) if isinstance(part, int) else next(given)
        flat = flat * x.shape[axis] + composites.in_range(along, x.shape[axis])
    # Indices that stand side by side put their axes in their own place, and any others in front.
    first = axes[0] if picks[-1] - picks[0] < len(picks) else 0
    others = [axis for axis in range(x.rank) if axis not in axes]
    x = prim.transpose(x, [*others[:first], *axes, *others[first:]])
    stop = first + len(axes)
    return prim.gather(prim.reshape(x, [*x.shape[:first], prod(x.shape[first:stop]), *x.shape[stop:]]), flat, first)


def _position(index: int, size: int) -> int:
    if not -size <= index < size:
        raise InvalidValue(f"index {clip(index)} is out of range for an axis of size {size}")
    return index
