"""NumPy's basic indexing, written as text: `1:3, ::-1`."""

import re
from types import EllipsisType
from typing import Any

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, InvalidValue
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Shape, show


def sliced(array: Array, text: str) -> Array:
    """A view of the array."""
    try:
        return array[_key(text)]
    except (IndexError, ValueError) as reason:
        raise InvalidValue(f"the slice does not fit shape {show(array.shape)}: {reason}") from None


def ranges_of(text: str, shape: Shape) -> tuple[tuple[range, ...], Shape]:
    """The positions that it takes on each axis, and its shape, which has no axis for an index."""
    taken, key = sliced(np.broadcast_to(False, shape), text).shape, _key(text)
    place = key.index(...)
    parts: list[Any] = [*key[:place], *[slice(None)] * (len(shape) - len(key) + 1), *key[place + 1 :]]
    found = [range(size)[part] for part, size in zip(parts, shape, strict=True)]
    return tuple(range(each, each + 1) if isinstance(each, int) else each or range(0) for each in found), taken


def _key(text: str) -> tuple[int | slice | EllipsisType, ...]:
    key = [
        _part(part.strip()) for part in text.strip().removeprefix("[").removesuffix("]").removesuffix(",").split(",")
    ]
    return (*key, *([] if ... in key else [...]))


def _part(text: str) -> int | slice | EllipsisType:
    if text == "...":
        return ...
    bounds = [bound.strip() for bound in text.split(":")]
    if not text or len(bounds) > 3 or not all(re.fullmatch(r"(-?[0-9]{1,18})?", bound) for bound in bounds):
        raise InvalidRequest(f"{quote(text)} is not an index or a slice; write them as in NumPy, such as 1:3,:")
    return slice(*(int(bound) if bound else None for bound in bounds)) if len(bounds) > 1 else int(text)
