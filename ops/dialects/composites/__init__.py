"""Lowerings that more than one dialect is built from. The larger ones have modules of their own."""

from collections.abc import Sequence
from functools import partial
from math import ceil, prod

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.along import flat_positions as flat_positions
from tensorops.ops.ir.along import positions as positions
from tensorops.ops.ir.along import take_along as take_along
from tensorops.ops.ir.builders import Axes
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.shapes import one_axis, replaced, some_axes
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidValue, LimitExceeded, RankMismatch, ShapeMismatch
from tensorops.schemas.tensors import Number, Shape, show

_MOST_RESULTS = 1024
_MOST_AXES = 32


def identity(x: Value) -> Value:
    return x


def add(a: Value, b: Value) -> Value:
    return a + b


def select_rows(condition: Value, x: Value, y: Value) -> Value:
    """Pick by element if the condition has the values' shape, and else whole rows, one for each of its elements."""
    rank = max(x.rank, y.rank)
    if rank and condition.shape not in (x.shape, y.shape):
        condition = prim.reshape(condition, [condition.size, *[1] * (rank - 1)])
    return select(condition, x, y)


def overflowed(a: Value, b: Value, total: Value) -> Value:
    """Where `total`, the wrapped sum of two integers, is not their true sum."""
    return ((a ^ total) & (b ^ total)) < 0 if a.dtype.is_signed else total < a


def truncated_quotient(a: Value, b: Value) -> Value:
    """Integer division that rounds toward zero."""
    return (a - elementwise(Elementwise.FMOD, a, b)) // b


def reciprocal_root(x: Value) -> Value:
    return (1 / prim.sqrt(prim.widened(x))).to(x.dtype)


def clamped(x: Value, low: Number | None, high: Number | None) -> Value:
    """Replace what lies beyond a bound. Everything else keeps its bits, NaN and -0.0 included."""
    x = x if low is None else select(x < low, low, x)
    return x if high is None else select(x > high, high, x)


def vector(name: str, operand: Array) -> list[int]:
    """A constant operand that holds one number for each axis."""
    if operand.ndim != 1 or operand.size > _MOST_AXES:
        raise ShapeMismatch(
            f"{name} must be a vector of at most {_MOST_AXES} integers, got shape {show(operand.shape)}"
        )
    return list(operand.tolist())


def permuted(x: Value, axes: int | Sequence[int] | None) -> Value:
    """A transpose in which no axis is counted from the end. `None` reverses the axes."""
    order = range(x.rank)[::-1] if axes is None else [axes] if isinstance(axes, int) else axes
    if any(axis < 0 for axis in order):
        raise ShapeMismatch("a permutation cannot hold a negative axis; count from the front")
    return prim.transpose(x, order)


def filled(value: Value, shape: Sequence[int]) -> Value:
    return prim.broadcast_to(prim.reshape(value, ()), tuple(shape))


def with_unit_axes(x: Value, axes: int | Sequence[int]) -> Value:
    """Insert size-1 axes, at positions counted in the result."""
    rank = x.rank + (1 if isinstance(axes, int) else len(axes))
    new, sizes = some_axes(axes, rank), iter(x.shape)
    return prim.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def without_unit_axes(x: Value, axes: Axes) -> Value:
    """Drop these size-1 axes, or all that there are."""
    dropped = [axis for axis in some_axes(axes, x.rank) if axes is not None or x.shape[axis] == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeMismatch(f"only size-1 axes can be dropped, got axes {dropped} of shape {show(x.shape)}")
    return prim.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def tiled(x: Value, counts: Shape) -> Value:
    """Repeat the whole of each axis. There is one count for each."""
    for axis, count in enumerate(counts):
        if count != 1:
            stretched = prim.broadcast_to(with_unit_axes(x, axis), replaced(x.shape, axis, count, x.shape[axis]))
            x = prim.reshape(stretched, replaced(x.shape, axis, count * x.shape[axis]))
    return x


def flipped(x: Value, axis: int) -> Value:
    return prim.slice_axis(x, axis, slice(None, None, -1))


def triangle(x: Value, diagonal: Value, *, upper: bool) -> Value:
    """Zeros below or above a diagonal of the last two axes. It is an int64 scalar, and 0 is the main one."""
    offset = positions(x.shape, x.rank - 1) - positions(x.shape, x.rank - 2)
    return select(offset >= diagonal if upper else offset <= diagonal, x, constant(0, x.dtype))


def eye(shape: Shape, diagonal: int, dtype: DType) -> Value:
    return (positions(shape, 1) - positions(shape, 0)).eq(diagonal).to(dtype)


def in_range(indices: Value, size: int) -> Value:
    """Indices as int64 in `[0, size)`. Negative ones count from the end; any out of range fails the call."""
    wide = indices.to(DType.INT64)
    outside = (wide < (-size if indices.dtype.is_signed else 0)) | (wide >= size)
    error = InvalidValue(
        f"an index is out of range for an axis of size {{}}; {'use {} to {}' if size else 'it is empty'}"
    )
    checked = prim.guard(wide, refuse=outside, error=error, sizes=(size, -size, size - 1) if size else (0,))
    return select(checked < 0, checked + size, checked)


def take(x: Value, indices: Value, axis: int) -> Value:
    axis = one_axis(axis, x.rank)
    return prim.gather(x, in_range(indices, x.shape[axis]), axis)


def put_along(how: prim.Update, x: Value, along: Value, updates: Value, axis: int) -> Value:
    """`x` with updates at the elements that `take_along` would read."""
    flat = flat_positions(x.shape, along, axis, x.shape)
    return prim.reshape(prim.scatter(how, prim.reshape(x, [x.size]), flat, updates, 0), x.shape)


def require_equal_ranks(x: Value, indices: Value) -> None:
    if indices.rank != x.rank:
        raise RankMismatch(f"the indices need the data's rank, got shapes {show(indices.shape)} and {show(x.shape)}")


def count_along(x: Value, axes: Axes) -> int:
    return prod(x.shape[axis] for axis in some_axes(axes, x.rank))


def mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The mean of floats, rounded once."""
    wide = prim.widened(x)
    return (prim.reduce("add", wide, axes, keepdims=keepdims) / count_along(x, axes)).to(x.dtype)


def sigmoid(x: Value) -> Value:
    wide = prim.widened(x)
    small = prim.exp(-abs(wide))  # never overflows, so the far tails keep their digits
    return (select(wide < 0, small, constant(1, wide.dtype)) / (1 + small)).to(x.dtype)


def _below_peak(x: Value, axis: int) -> Value:
    wide = prim.widened(x)
    return wide - prim.reduce("maximum", wide, axis, keepdims=True)


def softmax(x: Value, axis: int) -> Value:
    weights = prim.exp(_below_peak(x, axis))
    return (weights / prim.reduce("add", weights, axis, keepdims=True)).to(x.dtype)


def log_softmax(x: Value, axis: int) -> Value:
    """The peak's 1 is kept from swallowing the other terms, which are all the digits of a probability next to 1."""
    shifted = _below_peak(x, axis)
    total = partial(prim.reduced, "add", axes=(one_axis(axis, x.rank),))  # in float64
    if x.dtype is DType.FLOAT64:
        others = total(select(shifted.eq(0), 0, prim.exp(shifted))) + (total(shifted.eq(0).to(x.dtype)) - 1)
    else:
        others = (total(prim.exp(shifted)) - 1).to(shifted.dtype)
    return (shifted - prim.log1p(others)).to(x.dtype)


def power(base: Value, exponent: Value) -> Value:
    """Operands of one dtype. As in NumPy, an integer may not be raised to a negative power."""
    if exponent.dtype.is_signed:
        error = InvalidValue("integers cannot be raised to negative powers; cast the base to a float first")
        exponent = prim.guard(exponent, refuse=exponent < 0, error=error)
    return elementwise(Elementwise.POWER, base, exponent)


def count_of_steps(start: Number, stop: Number, step: Number) -> int:
    """How many values a range has."""
    if step == 0:
        raise InvalidValue("the step cannot be 0")
    try:
        is_exact = float not in map(type, (start, stop, step))
        return max(-((start - stop) // step) if is_exact else ceil((stop - start) / step), 0)  # type: ignore[return-value]
    except (OverflowError, ValueError):
        raise InvalidValue("a range needs finite ends and a step that gets there") from None


def result_count(count: int) -> int:
    """The number of results that an op splits a tensor into, bounded before any is made."""
    if count > _MOST_RESULTS:
        raise LimitExceeded(f"would give {count:,} results, over the fixed limit of {_MOST_RESULTS:,}")
    return count
