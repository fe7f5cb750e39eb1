"""What a lowering is written in: one function for each primitive that is not an operator of `Value`.

These check what the shapes alone decide. Axes may be negative.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.shapes import (
    Window,
    broadcast_shapes,
    one_axis,
    replaced,
    sliced,
    some_axes,
    try_broadcast,
    windowed,
    with_free_axis_filled,
)
from tensorops.ops.ir.symbolic import same
from tensorops.ops.ir.value import Value, elementwise
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue, RankMismatch, ShapeMismatch, TensorOpsError
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import UNKNOWN, Shape, require_addressable, show

Axes: TypeAlias = int | Sequence[int] | None
Reduction: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]
Scan: TypeAlias = Literal["add", "multiply"]
Update: TypeAlias = Reduction | Literal["replace"]


def function(primitive: Elementwise) -> Callable[..., Value]:
    return partial(elementwise, primitive)


maximum = function(Elementwise.MAXIMUM)
minimum = function(Elementwise.MINIMUM)
sqrt = function(Elementwise.SQRT)
exp = function(Elementwise.EXP)
expm1 = function(Elementwise.EXPM1)
log = function(Elementwise.LOG)
log1p = function(Elementwise.LOG1P)
tanh = function(Elementwise.TANH)
floor = function(Elementwise.FLOOR)
ceil = function(Elementwise.CEIL)
rint = function(Elementwise.RINT)
erf = function(Elementwise.ERF)
isnan = function(Elementwise.ISNAN)
isinf = function(Elementwise.ISINF)


def bitcast(x: Value, dtype: DType) -> Value:
    """The same bits as another dtype of their width. Neither is bool."""
    if x.dtype is dtype or not (x.dtype.is_float or dtype.is_float):
        return x.to(dtype)
    if x.dtype.is_float and dtype.is_float:
        x = bitcast(x, DType(f"int{dtype.bits}"))
    return Value(Elementwise.BITCAST, (x,), dtype, x.shape)


def guard(x: Value, *, refuse: Value, error: TensorOpsError, sizes: Shape = ()) -> Value:
    """`x`, unless some element of `refuse` is true: then the call fails with `error`.

    The `sizes`, which may be symbolic, then take the places of the last `{}` in its text.
    """
    return Value(Structural.GUARD, (x, reduce("maximum", refuse)), x.dtype, x.shape, {"error": error, "sizes": sizes})


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """The same elements in another shape, in which one size may be -1."""
    target = with_free_axis_filled(shape, x.shape)
    return x if same(target, x.shape) else Value(Structural.RESHAPE, (x,), x.dtype, target, {"shape": target})


def transpose(x: Value, axes: Sequence[int]) -> Value:
    order = some_axes(axes, x.rank)
    if len(order) != x.rank:
        raise ShapeMismatch(f"a permutation must name all {x.rank} axes, got {len(order)}")
    if order == tuple(range(x.rank)):
        return x
    return Value(Structural.TRANSPOSE, (x,), x.dtype, tuple(x.shape[axis] for axis in order), {"axes": order})


def broadcast_to(x: Value, shape: Shape) -> Value:
    if try_broadcast(x.shape, shape) != shape:
        raise ShapeMismatch(f"shape {show(x.shape)} does not broadcast to {show(shape)}; only size-1 axes stretch")
    return x if same(shape, x.shape) else Value(Structural.BROADCAST, (x,), x.dtype, shape, {"shape": shape})


def slice_axis(x: Value, axis: int, index: slice | int) -> Value:
    """Python's slicing along one axis. An integer, which must be in range, drops the axis."""
    axis = one_axis(axis, x.rank)
    if isinstance(index, slice) and index.step == 0:
        raise InvalidValue("a slice's step cannot be 0")
    sizes = [sliced(index, x.shape[axis])[2]] if isinstance(index, slice) else []
    key = (*[slice(None)] * axis, index, ...)
    return Value(Structural.SLICE, (x,), x.dtype, replaced(x.shape, axis, *sizes), {"key": key})


def windows(x: Value, sliding: Sequence[Window]) -> Value:
    """NumPy's `sliding_window_view`, with steps and dilations. The windows' axes differ, and are not negative."""
    return Value(Structural.WINDOWS, (x,), x.dtype, windowed(x.shape, sliding), {"windows": tuple(sliding)})


def iota(size: int) -> Value:
    """0, 1, ... as int64."""
    require_addressable((size,))
    return Value(Structural.IOTA, (), DType.INT64, (size,), {"size": size})


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = one_axis(axis, first.rank)
    if any(part.rank != first.rank or replaced(part.shape, axis) != replaced(first.shape, axis) for part in parts):
        shapes = listing(show(part.shape) for part in parts)
        raise ShapeMismatch(f"the shapes must be equal on every axis but {axis}, got {shapes}")
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    return Value(Structural.CONCAT, tuple(parts), first.dtype, shape, {"axis": axis})


def gather(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take`. The int64 indices must be known to lie in `[0, size)`."""
    axis = one_axis(axis, x.rank)
    return Value(Structural.GATHER, (x, indices), x.dtype, replaced(x.shape, axis, *indices.shape), {"axis": axis})


def scatter(how: Update, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """`x` with `updates` applied, in order, at the places that `gather` would read."""
    axis = one_axis(axis, x.rank)
    updates = broadcast_to(updates, replaced(x.shape, axis, *indices.shape))
    return Value(Structural.SCATTER, (x, indices, updates), x.dtype, x.shape, {"how": how, "axis": axis})


def nonzero(x: Value, *, axis_first: bool = False) -> Value:
    """The coordinates of what is not zero, in row-major order: `[count, rank]`, or else `[rank, count]`."""
    shape = (x.rank, UNKNOWN) if axis_first else (UNKNOWN, x.rank)
    return Value(Structural.NONZERO, (x.to(DType.BOOL),), DType.INT64, shape, {"axis_first": axis_first})


def reduce(how: Reduction, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Combine along axes. Nothing combines to the identity: 0, 1, or the dtype's lowest or highest value.

    Floats are added up in float64, in the order that `orders` gives.
    """
    along = tuple(sorted(some_axes(axes, x.rank)))
    result = reduced(how, widened(x), along).to(widened(x).dtype).to(x.dtype)
    shape = result.shape
    return result if keepdims else reshape(result, [size for axis, size in enumerate(shape) if axis not in along])


def reduced(how: Reduction, x: Value, axes: tuple[int, ...]) -> Value:
    """The primitive behind `reduce`. It keeps its ascending axes, and leaves a sum of floats in float64."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dtype = DType.FLOAT64 if how == "add" and x.dtype.is_float else x.dtype
    return Value(Structural.REDUCE, (x,), dtype, shape, {"how": how, "axes": axes})


def arg_reduce(how: Literal["argmax", "argmin"], x: Value, axis: int, *, keepdims: bool = False) -> Value:
    """The first position of the extreme, or of a NaN."""
    axis = one_axis(axis, x.rank)
    if x.shape[axis] == 0:
        raise ShapeMismatch(f"axis {axis} of shape {show(x.shape)} is empty, so there is no position to give")
    shape = replaced(x.shape, axis, 1)
    result = Value(Structural.ARG_REDUCE, (widened(x),), DType.INT64, shape, {"how": how, "axis": axis})
    return result if keepdims else reshape(result, replaced(shape, axis))


def scan(how: Scan, x: Value, axis: int) -> Value:
    """Running sums or products, in order and rounded at every step. Those of 16-bit floats are kept in float32."""
    wide = widened(x)
    return Value(Structural.SCAN, (wide,), wide.dtype, x.shape, {"how": how, "axis": one_axis(axis, x.rank)}).to(
        x.dtype
    )


def sort(x: Value, axis: int) -> Value:
    """Ascending and stable, with NaN last."""
    wide = _comparable(x)
    return Value(Structural.SORT, (wide,), wide.dtype, x.shape, {"axis": one_axis(axis, x.rank)}).to(x.dtype)


def argsort(x: Value, axis: int) -> Value:
    return Value(Structural.ARGSORT, (_comparable(x),), DType.INT64, x.shape, {"axis": one_axis(axis, x.rank)})


def top_k(x: Value, k: int, axis: int) -> Value:
    """The positions of the `k` largest, descending, the lowest position first on ties. NaN is largest."""
    axis = one_axis(axis, x.rank)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeMismatch(f"k must be between 0 and the size of axis {axis}, which is {x.shape[axis]}; got {k}")
    keys = _comparable(x) if x.dtype is DType.BOOL else x
    return Value(Structural.TOP_K, (keys,), DType.INT64, replaced(x.shape, axis, k), {"k": k, "axis": axis})


def searchsorted(ordered: Value, values: Value, side: Literal["left", "right"]) -> Value:
    operands = (_comparable(ordered), _comparable(values))
    return Value(Structural.SEARCHSORTED, operands, DType.INT64, values.shape, {"side": side})


def suppress(boxes: Value, eligible: Value, threshold: Value, most: int) -> Value:
    """Greedy non-maximum suppression: which boxes of each row are kept, up to `most` of them.

    `boxes` is float32 `[rows, count, 4]`, best first, with the lower corner before the upper. An eligible box is kept
    unless its intersection over union with an earlier kept one is above the scalar `threshold`.
    """
    return Value(Structural.SUPPRESS, (boxes, eligible, threshold), DType.BOOL, eligible.shape, {"most": most})


def descend(x: Value, roots: Value, splits: Value, thresholds: Value, depth: int) -> Value:
    """The leaf that each row of the matrix `x` reaches in each decision tree, as int32 `[trees, rows]`.

    A row of the int32 `splits` is a column and two children, of which the second is taken if that column is at least
    the threshold. Both are float64. A child or a root is a split's position, or -1 - n for leaf n. They must be known
    to be in range, and no path to have more than `depth` splits.
    """
    shape = (roots.size, x.shape[0])
    return Value(Structural.DESCEND, (x, roots, splits, thresholds), DType.INT32, shape, {"depth": depth})


def matmul(a: Value, b: Value, dtype: DType | None = None) -> Value:
    """NumPy's `matmul`: leading axes broadcast, and a vector stands for one row or one column.

    The operands count as cast to `dtype`, if there is one. The primitive takes stacks of matrices of one rank, and
    sums them in their `accumulator`, in the order that `orders` gives.
    """
    dtype = dtype or a.dtype
    is_uint8_by_int8 = (a.dtype, b.dtype, dtype) == (DType.UINT8, DType.INT8, DType.INT32)
    if not (is_uint8_by_int8 or (a.dtype is b.dtype and dtype in (a.dtype, accumulator(a.dtype)))):
        a, b = a.to(dtype), b.to(dtype)
    if not a.rank or not b.rank:
        raise RankMismatch("a matrix product needs operands of rank 1 or more; to scale, multiply")
    inner = b.shape[-2] if b.rank > 1 else b.shape[0]
    if a.shape[-1] != inner:
        shapes = f"{show(a.shape)} and {show(b.shape)}"
        raise ShapeMismatch(f"the inner sizes must be equal, got {a.shape[-1]} and {inner} in shapes {shapes}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank = len(batch) + 2
    left, right = (
        reshape(x, (*[1] * (rank - len(shape)), *shape))
        for x, shape in ((a, a.shape), (b, b.shape if b.rank > 1 else (inner, 1)))
    )
    wide = accumulator(a.dtype)
    product = Value(Structural.MATMUL, (left, right), wide, (*batch, left.shape[-2], right.shape[-1]), {"dtype": wide})
    return reshape(product.to(dtype), (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


def accumulator(dtype: DType) -> DType:
    """Bools are counted in floats, which never wrap round to 0."""
    return dtype if dtype.bits >= 32 else DType.INT32 if dtype.is_integer else DType.FLOAT32


def _comparable(x: Value) -> Value:
    """NumPy orders bools by their bytes, and a caller's true may be any but 0."""
    return x.to(DType.UINT8) if x.dtype is DType.BOOL else widened(x)


def widened(x: Value) -> Value:
    """float16 and bfloat16 as float32, in which a many-step computation keeps its accuracy."""
    return x.to(DType.FLOAT32) if x.dtype.is_half else x
