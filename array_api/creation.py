"""Making arrays. `device` is one of the machine that computes them."""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tensorops.array_api.array_object import Array, Shape
from tensorops.array_api.dtypes import astype, dtype_of
from tensorops.array_api.graph import apply, apply_for_all, node_of, values_of


def _made(op: str, *operands: Array, dtype: DTypeLike | None, device: str | None, **attrs: Any) -> Array:
    stated = {} if dtype is None else {"dtype": dtype_of(dtype).value}
    made = Array(apply(op, *operands, **attrs, **stated))
    return made if device is None else made.to_device(device)


def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: str | None = None, copy: bool | None = None
) -> Array:
    """An array from another, a NumPy array, a buffer, nested lists or a number.

    Data is copied. With `copy=False` its memory is shared: a write to either shows in the other, as in NumPy.
    """
    wanted = None if dtype is None else dtype_of(dtype).numpy
    if isinstance(obj, Array):
        x = obj._copied() if copy or obj._is_scalar else obj
    elif copy is False:
        x = Array.sharing(values_of(obj, wanted, copy=False))
    else:
        x = Array(node_of(obj, wanted))
    converted = astype(x, x.dtype if wanted is None else wanted, copy=False, device=device)
    if copy is False and converted is not x:
        raise ValueError("another dtype or device needs a copy, but copy is False")
    return converted


def as_array(x: Any) -> Array:
    """An operand as an array. Unlike `asarray`, it leaves a scalar as it is."""
    return x if isinstance(x, Array) else asarray(x)


def from_dlpack(x: object, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array from anything that has `__dlpack__`, copied as by `asarray`."""
    return asarray(x if isinstance(x, Array) else np.from_dlpack(x), device=device, copy=copy)  # type: ignore[arg-type]


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Array:
    """Evenly spaced values from start up to, but without, stop. With only one of the two, from 0 up to it."""
    return _made("arange", start=start, stop=stop, step=step, dtype=dtype, device=device)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    """num evenly spaced values from start to stop."""
    return _made("linspace", start=start, stop=stop, num=num, endpoint=endpoint, dtype=dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """A matrix with ones on diagonal k, and zeros elsewhere."""
    return _made("eye", n_rows=n_rows, n_cols=n_cols, k=k, dtype=dtype, device=device)


def full(
    shape: Shape, fill_value: float | Array, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """An array filled with one value."""
    value = asarray(fill_value, dtype=dtype, device=device)
    return Array(apply("broadcast_to", value, shape=shape))._copied(keeps_order=False)


def full_like(
    x: Array, /, fill_value: float | Array, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """An array of the shape of x, and by default of its dtype, filled with one value."""
    made = zeros_like(x, dtype=dtype, device=device)
    made[...] = asarray(fill_value, dtype=made.dtype)
    return made


def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """Each vector along one axis of a grid. With `xy`, the first two trade axes."""
    return tuple(map(Array, apply_for_all("meshgrid", *arrays, indexing=indexing))) if arrays else ()


def tril(x: Array, /, *, k: int = 0) -> Array:
    """x with zeros above diagonal k of its last two axes."""
    return Array(apply("tril", x, k=k))


def triu(x: Array, /, *, k: int = 0) -> Array:
    """x with zeros below diagonal k of its last two axes."""
    return Array(apply("triu", x, k=k))


def zeros(shape: Shape, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """An array of zeros."""
    return _made("zeros", shape=shape, dtype=dtype, device=device)


def zeros_like(x: Array, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """As `zeros`, with the shape of x, and by default its dtype."""
    return _made("zeros_like", x, dtype=dtype, device=device)


def ones(shape: Shape, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """An array of ones."""
    return _made("ones", shape=shape, dtype=dtype, device=device)


def ones_like(x: Array, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """As `ones`, with the shape of x, and by default its dtype."""
    return _made("ones_like", x, dtype=dtype, device=device)


def empty(shape: Shape, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """An array of zeros, where the standard allows any values."""
    return _made("empty", shape=shape, dtype=dtype, device=device)


def empty_like(x: Array, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """As `empty`, with the shape of x, and by default its dtype."""
    return _made("empty_like", x, dtype=dtype, device=device)
