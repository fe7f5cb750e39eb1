"""Reading and writing elements by their indices."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.numpy.promotion import dialect, first_decides, promoted_in_place
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced, try_broadcast
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, Role, indices
from tensorops.schemas.dtypes import BOOL, INTEGERS, DType
from tensorops.schemas.errors import ArityMismatch, DTypeUnsupported, InvalidValue, ShapeMismatch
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


Key: TypeAlias = Annotated[list[Subscript | Literal["tensor"]], Field(max_length=65)]


@dialect.op(
    "index",
    [Operand("x"), Operand("indices", INTEGERS | BOOL, Role.CONTROL, variadic=True)],
    example={"inputs": [[[1, 2], [3, 4]], [1, 0, 1]]},
)
def index_(x: Value, *arrays: Value, key: Key | None = None) -> Value:
    """NumPy's indexing by integer tensors or by one mask, as `x[i]`, `x[:, i, j]` or `x[x > 0]` in an expression.

    key is as for `getitem`, with `"tensor"` in the place of each of the indices. By default they go to the first axes.
    The indices broadcast. Negative ones count from the end, and one out of range is `invalid_value`.
    """
    key = _key_for(arrays, key)
    if not _has_mask(arrays):
        return _picked(x, key, arrays)[0]
    x, mask = _with_masked_axes_merged(x, key, arrays[0])
    return _picked(x, key, [prim.slice_axis(prim.nonzero(mask, axis_first=True), 0, 0)], are_in_range=True)[0]


@dialect.op(
    "setitem",
    [Operand("x"), Operand("values"), Operand("indices", INTEGERS | BOOL, Role.CONTROL, optional=True, variadic=True)],
    dtype=first_decides,
    example={"inputs": [[[1, 2], [3, 4]], 9], "attrs": {"key": ["...", 0]}},
)
def setitem(x: Value, values: Value, *given: Value | None, key: Key | None = None) -> Value:
    """x with values at the elements that `getitem` or `index` would read, as after NumPy's `x[key] = values`.

    The values broadcast. Of two for one element, the later stays. A resident x is not changed.
    """
    arrays = [array for array in given if array is not None]
    key = _key_for(arrays, key)
    if _has_mask(arrays):
        return _with_masked_replaced(x, key, arrays[0], values)
    if all(part in ("...", (None, None, None)) for part in key):
        return prim.broadcast_to(_of_rank(values, getitem(x, key=key).rank), x.shape)  # type: ignore[arg-type]
    places = _picked(_places(x), key, arrays)[0] if arrays else getitem(_places(x), key=key)  # type: ignore[arg-type]
    return _with_replaced(x, places, _of_rank(values, places.rank))


def _key_for(arrays: Sequence[Value], key: Key | None) -> Key:
    key = key or ["tensor"] * len(arrays)
    if key.count("tensor") != len(arrays):
        raise ArityMismatch(f'key has "tensor" {key.count("tensor")} times, but there are {len(arrays)} indices')
    return key


def _has_mask(arrays: Sequence[Value]) -> bool:
    found = any(array.dtype is DType.BOOL for array in arrays)
    if found and len(arrays) > 1:
        raise DTypeUnsupported("a mask must be the only tensor among the indices; turn it into integers with nonzero")
    return found


def _picked(x: Value, key: Key, arrays: Sequence[Value], *, are_in_range: bool = False) -> tuple[Value, int]:
    """What integer tensors pick, and where their axes begin in it."""
    picks = [place for place, part in enumerate(key) if part == "tensor" or isinstance(part, int)]
    x = getitem(x, key=[(None, None, None) if place in picks else part for place, part in enumerate(key)])  # type: ignore[misc]
    axes = [place + (x.rank - len(key)) * ("..." in key[:place]) for place in picks]
    given, flat = iter(arrays), constant(0, DType.INT64)
    for place, axis in zip(picks, axes, strict=True):
        part, size = key[place], x.shape[axis]
        if isinstance(part, int):
            along = constant(_position(part, size) % size, DType.INT64)
        else:
            along = next(given) if are_in_range else composites.in_range(next(given), size)
        flat = flat * size + along if len(picks) > 1 else along
    # Indices that stand side by side put their axes in their own place, and any others in front.
    first = axes[0] if picks[-1] - picks[0] < len(picks) else 0
    others = [axis for axis in range(x.rank) if axis not in axes]
    x = prim.transpose(x, [*others[:first], *axes, *others[first:]])
    stop = first + len(axes)
    merged = prim.reshape(x, [*x.shape[:first], prod(x.shape[first:stop]), *x.shape[stop:]])
    return prim.gather(merged, flat, first), first


def _with_masked_axes_merged(x: Value, key: Key, mask: Value) -> tuple[Value, Value]:
    """x with one axis in place of those that the mask covers, and the mask as a vector."""
    widths = [mask.rank if part == "tensor" else int(part not in (None, "...")) for part in key]
    place = key.index("tensor")
    start = sum(widths[:place]) + max(x.rank - sum(widths), 0) * ("..." in key[:place])
    covered = x.shape[start : start + mask.rank]
    # The standard lets an empty axis of a mask stand against any size.
    if len(covered) < mask.rank or any(own not in (size, 0) for own, size in zip(mask.shape, covered, strict=True)):
        raise ShapeMismatch(
            f"the mask needs the sizes of x from axis {start} on, got shapes {show(mask.shape)} and {show(x.shape)}"
        )
    merged = prim.reshape(x, [*x.shape[:start], prod(covered), *x.shape[start + mask.rank :]])
    return merged, _flat(mask) if mask.size else composites.filled(constant(False, DType.BOOL), [prod(covered)])


def _with_masked_replaced(x: Value, key: Key, mask: Value, values: Value) -> Value:
    """A select between x and the values, spread out to the mask's length, so that no size depends on data."""
    merged, mask = _with_masked_axes_merged(x, key, mask)
    everywhere = [prim.iota(mask.size)]
    is_alone = key == ["tensor"]
    old, axis = (merged, 0) if is_alone else _picked(merged, key, everywhere, are_in_range=True)
    values = _of_rank(values, old.rank)
    count = values.shape[axis]
    if try_broadcast(replaced(values.shape, axis, 1), old.shape) != old.shape or count > max(mask.size, 1):
        wanted = show(replaced(old.shape, axis, -1))
        raise ShapeMismatch(f"values must broadcast to what the mask picks, {wanted}, got shape {show(values.shape)}")
    if count != 1:
        ones = mask.to(DType.INT64)
        error = InvalidValue(f"there are {count} values, but the mask picks another number of places")
        mask = prim.guard(mask, refuse=prim.reduce("add", ones).ne(count), error=error)
        turns = prim.minimum(prim.maximum(prim.scan("add", ones, 0) - 1, 0), count - 1)
        values = prim.gather(values, turns, axis) if count else old
    new = select(prim.reshape(mask, [mask.size, *[1] * (old.rank - axis - 1)]), values, old)
    if is_alone:
        return prim.reshape(new, x.shape)
    return _with_replaced(x, _picked(_places(merged), key, everywhere, are_in_range=True)[0], new)


def _places(x: Value) -> Value:
    """Each element's position in row-major order."""
    return prim.reshape(prim.iota(x.size), x.shape)


def _with_replaced(x: Value, places: Value, values: Value) -> Value:
    return prim.reshape(prim.scatter("replace", _flat(x), places, values, 0), x.shape)


def _of_rank(values: Value, rank: int) -> Value:
    """Values to be assigned, with leading size-1 axes added or dropped."""
    extra = max(values.rank - rank, 0)
    if prod(values.shape[:extra]) != 1:
        raise ShapeMismatch(f"values may have {rank} axes here, got shape {show(values.shape)}")
    return prim.reshape(values, [*[1] * (rank - values.rank), *values.shape[extra:]])


def _position(index: int, size: int) -> int:
    if not -size <= index < size:
        raise InvalidValue(f"index {clip(index)} is out of range for an axis of size {size}")
    return index
