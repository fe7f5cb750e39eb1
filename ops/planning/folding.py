"""Computing small values while planning: constants in NumPy, and a model's arithmetic on shapes symbolically."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorops.ops import reference
from tensorops.ops.ir.primitives import LEAVES, VIEWS, Elementwise, Structural
from tensorops.ops.ir.symbolic import hint, largest, same
from tensorops.ops.ir.value import Value, as_sizes, constant, from_sizes
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED

LARGEST_FOLDED = 4096  # elements; planning must stay quick, and a plan small
LARGEST_SHAPE = 64  # elements
KNOWN = frozenset({Structural.CONSTANT, Structural.SIZES})

_NEVER = LEAVES | {Structural.NONZERO, Structural.LOOP, Structural.MATMUL}  # NumPy is slow at products in our order.
_MOVES = VIEWS - {Structural.WINDOWS} | {Structural.CONCAT}
_DIVISIONS: dict[object, Callable[..., Any]] = {
    Elementwise.FLOOR_DIVIDE: operator.floordiv,
    Elementwise.REMAINDER: operator.mod,
    Elementwise.FMOD: operator.mod,
}
_ON_SIZES: dict[object, Callable[..., Any]] = {
    **_DIVISIONS,
    Elementwise.CAST: lambda x: x,
    Elementwise.SELECT: lambda condition, a, b: a if condition else b,
    Elementwise.ADD: operator.add,
    Elementwise.SUBTRACT: operator.sub,
    Elementwise.MULTIPLY: operator.mul,
    Elementwise.NEGATIVE: operator.neg,
    Elementwise.ABSOLUTE: abs,
    Elementwise.MAXIMUM: lambda a, b: a + largest([b - a]),
    Elementwise.MINIMUM: lambda a, b: a - largest([a - b]),
    Elementwise.EQUAL: operator.eq,
    Elementwise.NOT_EQUAL: operator.ne,
    Elementwise.LESS: operator.lt,
    Elementwise.LESS_EQUAL: operator.le,
}


def fold(value: Value) -> Value:
    """A leaf with the same elements, if it is small and its operands are known. Otherwise the value itself."""
    primitives = {operand.primitive for operand in value.operands}
    if value.gpu or not primitives <= KNOWN:
        return value
    if value.primitive in _MOVES and same(value.shape, (0,)):  # torch's exporter joins these to its shapes.
        return constant([], value.dtype)
    if Structural.SIZES in primitives:
        return _fold_sizes(value) or value
    sizes = (each.size for each in (value, *value.operands))
    is_shape = value.dtype is DType.INT64 and value.rank == 1 and hint(value.size) <= LARGEST_SHAPE
    if value.primitive is Structural.BROADCAST and not is_shape:  # Its operand takes less memory and fewer loads.
        return value
    if value.primitive in _NEVER or value.is_symbolic or not all(0 < size <= LARGEST_FOLDED for size in sizes):
        return value
    with np.errstate(all="ignore"):
        array = reference.function(value, TRUSTED)(*(each.params["array"] for each in value.operands))
    return constant(np.asarray(array, order="C"), value.dtype)


def _fold_sizes(value: Value) -> Value | None:
    is_small = not value.is_symbolic and all(0 < each.size <= LARGEST_SHAPE for each in (value, *value.operands))
    if not is_small or value.dtype not in (DType.INT64, DType.INT32, DType.BOOL):
        return None
    arrays = [*map(as_sizes, value.operands)]
    if value.primitive in _MOVES:
        result = reference.function(value, TRUSTED)(*arrays)
    elif value.primitive is Structural.GATHER:
        result = arrays[0].take(arrays[1].astype(np.int64), value.params["axis"])
    elif value.primitive is Structural.REDUCE and value.params["how"] in ("add", "multiply"):
        result = getattr(np, value.params["how"]).reduce(arrays[0], value.axes, keepdims=True)
    elif value.primitive in _ON_SIZES:
        if value.primitive in _DIVISIONS and (min(arrays[0].flat) < 0 or min(arrays[1].flat) <= 0):
            return None
        result = np.frompyfunc(_ON_SIZES[value.primitive], len(arrays), 1)(*arrays)
    else:
        return None
    elements = np.array(result, object)
    if value.dtype is DType.BOOL:
        return constant(elements.astype(bool), value.dtype)
    low, high = value.dtype.bounds
    return (
        from_sizes(elements.reshape(value.shape), value.dtype) if all(low <= n <= high for n in elements.flat) else None
    )
