"""Making tensors."""

import math
from collections.abc import Callable
from typing import Literal

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.numpy.promotion import dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import sizes_of
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import as_given, rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue, LimitExceeded
from tensorops.schemas.inputs import BareNumber, Int64, Ints, Size, listed
from tensorops.schemas.values import infer_dtype, scalar_to_array

X = [Operand("x")]


@dialect.op("full", [], example={"attrs": {"shape": [2, 2], "fill_value": 7}})
def full(*, shape: Ints, fill_value: BareNumber, dtype: DType | None = None) -> Value:
    """A tensor filled with one value. The dtype defaults to bool, int64 or float64, by the value."""
    dtype = dtype or infer_dtype([fill_value])
    value = int(fill_value) if isinstance(fill_value, bool) else fill_value
    return composites.filled(constant(scalar_to_array(value, dtype), dtype), sizes_of(listed(shape)))


@dialect.op("full_like", X, example={"attrs": {"fill_value": 7}})
def full_like(x: Value, *, fill_value: BareNumber, dtype: DType | None = None) -> Value:
    """A tensor of the shape of x, and by default of its dtype, filled with one value."""
    return full(shape=list(x.shape), fill_value=fill_value, dtype=dtype or x.dtype)


def _filled_with(name: str, fill_value: bool, contents: str) -> None:
    def of_shape(*, shape: Ints, dtype: DType = DType.FLOAT64) -> Value:
        return full(shape=shape, fill_value=fill_value, dtype=dtype)

    def like(x: Value, *, dtype: DType | None = None) -> Value:
        return full_like(x, fill_value=fill_value, dtype=dtype)

    dialect.add(name, [], of_shape, f"A tensor of {contents}.", example={"attrs": {"shape": [2, 2]}})
    dialect.add(f"{name}_like", X, like, f"A tensor of the shape of x, and by default of its dtype, of {contents}.")


_filled_with("zeros", False, "zeros")
_filled_with("ones", True, "ones")
_filled_with("empty", False, "zeros, where the standard allows any values")


@dialect.op("asarray", X)
def asarray(x: Value, *, dtype: DType | None = None) -> Value:
    """x, cast if a dtype is given."""
    return x.to(dtype or x.dtype)


@dialect.op("arange", [], example={"attrs": {"start": 0, "stop": 10, "step": 3}})
def arange(
    *,
    start: BareNumber | None = None,
    stop: BareNumber | None = None,
    step: BareNumber = 1,
    dtype: DType | None = None,
) -> Value:
    """Evenly spaced values from start up to, but without, stop. With only one of the two, from 0 up to it."""
    first, end = (0, start) if stop is None else (0 if start is None else start, stop)
    if end is None:
        raise InvalidValue("needs the attr stop")
    dtype = dtype or (DType.FLOAT64 if float in map(type, (first, end, step)) else DType.INT64)
    count = composites.count_of_steps(first, end, step)
    if dtype is DType.BOOL:
        raise InvalidValue("cannot count in bool; use an integer or a float dtype")
    # As NumPy does: the first two values are cast, and their difference is the step.
    leading = [first, first + step if count > 1 else first]
    wide = DType.FLOAT32 if dtype.is_half else dtype
    zeroth, next_one = (
        constant(scalar_to_array(value if dtype.is_float else math.trunc(value), dtype), dtype).to(wide)
        for value in leading
    )
    return (zeroth + prim.iota(count).to(wide) * (next_one - zeroth)).to(dtype)


@dialect.op("linspace", [], example={"attrs": {"start": 0, "stop": 1, "num": 5}})
def linspace(
    *, start: float, stop: float, num: Size = 50, dtype: DType = DType.FLOAT64, endpoint: bool = True
) -> Value:
    """num evenly spaced values from start to stop, computed in float64. For an integer dtype they are rounded down."""
    values = evenly_spaced(constant(start, DType.FLOAT64), constant(stop, DType.FLOAT64), num, endpoint=endpoint)
    return (prim.floor(values) if dtype.is_integer else values).to(dtype)


def evenly_spaced(start: Value, stop: Value, count: int, *, endpoint: bool = True) -> Value:
    """With NumPy's roundings."""
    steps, numbers = max(count - endpoint, 1), prim.iota(count)
    step, real = (stop - start) / steps, numbers.to(start.dtype)
    values = select(step.eq(0), real / steps * (stop - start), real * step) + start
    return select(numbers.eq(steps), stop, values)


@dialect.op("eye", [], aliases={"N": "n_rows", "M": "n_cols"}, example={"attrs": {"n_rows": 2}})
def eye(*, n_rows: Size, n_cols: Size | None = None, k: int = 0, dtype: DType = DType.FLOAT64) -> Value:
    """A matrix with ones on diagonal k, and zeros elsewhere. A positive k is above the main diagonal."""
    diagonal = min(max(k, -(2**62)), 2**62)  # Any further out is as empty.
    return composites.eye((n_rows, n_rows if n_cols is None else n_cols), diagonal, dtype)


def _triangle(*, upper: bool) -> Callable[..., Value]:
    def lower(x: Value, *, k: Int64 = 0) -> Value:
        return composites.triangle(x, constant(k, DType.INT64), upper=upper)

    return lower


MATRICES = [rank_of("x", at_least=2)]
dialect.add("tril", X, _triangle(upper=False), "x with zeros above diagonal k of its last two axes.", shape=MATRICES)
dialect.add("triu", X, _triangle(upper=True), "x with zeros below diagonal k of its last two axes.", shape=MATRICES)


@dialect.op(
    "meshgrid",
    [Operand("arrays", variadic=True)],
    dtype=as_given,
    outputs=None,
    example={"inputs": [[1, 2, 3], [4, 5]]},
)
def meshgrid(*arrays: Value, indexing: Literal["xy", "ij"] = "xy") -> list[Value]:
    """Each operand, flattened, along one axis of a grid. With `xy`, the first two trade axes."""
    if len(arrays) > 32:
        raise LimitExceeded(f"the grid would have {len(arrays):,} axes, over the fixed limit of 32")
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    shape = tuple(arrays[axis].size for axis in axes)
    return [
        prim.broadcast_to(prim.reshape(array, [array.size, *[1] * (len(shape) - axis - 1)]), shape)
        for array, axis in zip(arrays, axes, strict=True)
    ]
