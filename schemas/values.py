"""Converts numbers and nested lists to arrays. Floats are rounded once, and any other change of value is refused."""

import math
import re
from decimal import Decimal
from itertools import chain
from typing import Any, TypeAlias

import msgspec
import numpy as np

from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.rounding import integer_to_odd, round_to
from tensorops.schemas.tensors import Number, Shape

Leaves: TypeAlias = list[Any] | Array
"""An array, from a decoder, is bool, int64 or float64. It is read just as the list of its elements would be."""

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_DECIMAL_INTEGER = re.compile(r"-?[0-9]{1,20}")
_BATCH = 65536  # Long lists convert in batches, so that other threads get the GIL in between.
_PACKED_FLOAT, _PACKED_BOOL = np.dtype([("tag", "u1"), ("value", ">f8")]), np.dtype([("tag", "u1")])
_RAGGED = "the lists are ragged; every list at one depth needs the same length"


class _BadValue(Exception):
    """A batch holds a value that does not fit. The argument finishes the sentence "element 3 ..."."""


def flatten(values: Any) -> tuple[Leaves, Shape]:
    """The leaves of nested lists in row-major order, and the shape of the nesting."""
    if isinstance(values, np.ndarray):
        return values.reshape(-1), values.shape
    level, shape = [values], []
    while level and type(level[0]) is list:
        shape.append(len(level[0]))
        level = level[0] if len(level) == 1 else _concatenate_rows(level, shape[-1])
    return level, tuple(shape)


def _concatenate_rows(rows: list[Any], length: int) -> list[Any]:
    elements: list[Any] = []
    step = _BATCH // (length + 1) + 1
    for start in range(0, len(rows), step):
        batch = rows[start : start + step]
        if set(map(type, batch)) != {list} or set(map(len, batch)) != {length}:
            raise InvalidTensor(_RAGGED)
        elements.extend(chain.from_iterable(batch))
    return elements


def infer_dtype(values: Leaves) -> DType:
    """The dtype of bare values: bool, int64 or float64."""
    if isinstance(values, np.ndarray):
        return DType.of(values.dtype)
    kinds: set[type] = set()
    for start in range(0, len(values), _BATCH):
        kinds.update(map(type, values[start : start + _BATCH]))
    return DType.BOOL if kinds == {bool} else DType.INT64 if kinds and kinds <= {int, bool} else DType.FLOAT64


def to_array(values: Leaves, dtype: DType) -> Array:
    """A flat array of the values. The error names the first that does not fit by position, never by value."""
    array = buffers.empty((len(values),), dtype.numpy)
    for start in range(0, len(values), _BATCH):
        batch = values[start : start + _BATCH]
        try:
            array[start : start + _BATCH] = _convert(batch, dtype)
        except _BadValue:
            index, reason = _first_bad_value(batch, dtype)
            raise InvalidTensor(f"element {start + index} {reason}") from None
    return array


def scalar_to_array(value: Number, dtype: DType) -> Array:
    try:
        return _convert([value], dtype).reshape(())
    except _BadValue as error:
        raise InvalidTensor(f"the scalar {error}") from None


def _first_bad_value(batch: Leaves, dtype: DType) -> tuple[int, str]:
    low, high, reason = 0, len(batch), ""
    while low < high:
        middle = (low + high) // 2
        try:
            _convert(batch[low : middle + 1], dtype)
            low = middle + 1
        except _BadValue as error:
            high, reason = middle, str(error)
    return low, reason


def _convert(batch: Leaves, dtype: DType) -> Array:
    if isinstance(batch, np.ndarray):
        if not _is_safe_cast(batch, dtype):
            return _convert(batch.tolist(), dtype)
        return _narrowed(np.asarray(batch, np.float64), dtype) if dtype.is_float else batch.astype(dtype.numpy)
    if (uniform := _convert_homogeneous(batch, dtype)) is not None:
        return _narrowed(uniform, dtype) if dtype.is_float else uniform
    kinds = set(map(type, batch))
    if list in kinds:
        raise InvalidTensor(_RAGGED)
    if type(None) in kinds:
        raise _BadValue('is null; write a missing float as "NaN"')
    if Decimal in kinds:  # how the JSON decoder passes on a number too large for float64
        raise _BadValue(f"is outside the range of {dtype}")
    if not kinds <= {bool, int, float, str}:
        raise _BadValue("is not a number or a bool")
    if dtype is DType.BOOL:
        if not set(batch) <= {0, 1}:
            raise _BadValue("is not a bool; use true, false, 1 or 0")
        return np.array(batch, np.bool_)
    if bool in kinds:
        raise _BadValue(f"is a bool, but the dtype is {dtype}; send a number")
    return _to_floats(batch, kinds, dtype) if dtype.is_float else _to_integers(batch, kinds, dtype)


def _is_safe_cast(batch: Array, dtype: DType) -> bool:
    if batch.dtype.kind != "i":
        return dtype.is_float if batch.dtype.kind == "f" else dtype is DType.BOOL
    low, high = (-(2**53), 2**53) if dtype.is_float else dtype.bounds
    return bool(low <= int(batch.min()) and int(batch.max()) <= high)


def _convert_homogeneous(batch: list[Any], dtype: DType) -> Array | None:
    """The fast path for a long list of only floats, or only bools. Returns `None` for any other list.

    Packed as msgpack, each is a tag and a fixed number of bytes, which NumPy can check and read in bulk.
    That is several times as quick as looking at each element's type from Python.
    """
    if len(batch) < 256 or type(batch[0]) is not (float if dtype.is_float else bool) or dtype.is_integer:
        return None
    try:
        packed = msgspec.msgpack.encode(batch)
    except (OverflowError, TypeError, RecursionError):
        return None
    start, record = 3 if len(batch) < 2**16 else 5, _PACKED_FLOAT if dtype.is_float else _PACKED_BOOL
    if len(packed) != start + len(batch) * record.itemsize:
        return None
    records = np.frombuffer(packed, record, offset=start)
    if dtype.is_float:
        return records["value"].astype(np.float64) if (records["tag"] == 0xCB).all() else None
    return np.asarray(records["tag"] == 0xC3) if (records["tag"] | 1 == 0xC3).all() else None


def _to_floats(batch: list[Any], kinds: set[type], dtype: DType) -> Array:
    try:
        if str in kinds:
            batch = [NON_FINITE[value] if type(value) is str else value for value in batch]
        wide = np.array(batch, np.float64)
    except KeyError:
        raise _BadValue('is text; the only text that a float may be is "NaN", "Infinity" or "-Infinity"') from None
    except OverflowError:
        raise _BadValue(f"is outside the range of {dtype}") from None
    if dtype is not DType.FLOAT64 and int in kinds and (np.abs(wide) >= 2**53).any():
        wide = np.array([integer_to_odd(value) if type(value) is int else value for value in batch], np.float64)
    return _narrowed(wide, dtype)


def _narrowed(wide: Array, dtype: DType) -> Array:
    narrow = round_to(wide, dtype)
    if (np.isinf(narrow) & ~np.isinf(wide)).any():
        raise _BadValue(f"is outside the range of {dtype}; use a wider dtype, or an infinity")
    return narrow


def _to_integers(batch: list[Any], kinds: set[type], dtype: DType) -> Array:
    if kinds != {int}:
        batch = [value if type(value) is int else _exact_integer(value, dtype) for value in batch]
    try:
        return np.array(batch, dtype.numpy)
    except OverflowError:
        low, high = dtype.bounds
        raise _BadValue(f"is outside the range of {dtype}, {low} to {high}; use a wider dtype") from None


def _exact_integer(value: float | str, dtype: DType) -> int:
    if isinstance(value, str):
        if dtype.bits == 64 and _DECIMAL_INTEGER.fullmatch(value):
            return int(value)
        raise _BadValue("is text; only int64 and uint64 may be written as text, in decimal digits")
    if not value.is_integer():
        raise _BadValue(f"is not a whole number, but the dtype is {dtype}; round it, or use a float dtype")
    # From 2^53 on, parsing has rounded neighbouring integers together. Only a short literal such as 1e18 is certain.
    if dtype.bits == 64 and abs(value) >= 2**53 and Decimal(f"{value:.15g}") != int(value):
        raise _BadValue("is a float too large to be an exact integer; write it as an integer or a decimal string")
    return int(value)
