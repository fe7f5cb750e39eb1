"""Turns the key of `x[key]` into what the ops `getitem`, `index` and `setitem` take."""

import operator
from typing import Any

import numpy as np

from tensorops.array_api.graph import Lazy, Node, apply, apply_for_all, node_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import Shape

_WHOLE = [None, None, None]


def split(x: Lazy, key: Any) -> tuple[list[Any], list[Node]]:
    """The attr `key`, and the tensors that it has places for."""
    parts = [_part(each) for each in (key if isinstance(key, tuple) else (key,))]
    tensors = [part for part in parts if isinstance(part, Node)]
    if len(tensors) > 1 and not any(part.form[:2] == (DType.BOOL, ()) for part in tensors):
        parts = [each for place in range(len(parts)) for each in _as_integers(x, parts, place)]
        tensors = [part for part in parts if isinstance(part, Node)]
    return ["tensor" if isinstance(part, Node) else part for part in parts], tensors


def _part(given: Any) -> Any:
    if given is None or type(given) is int:
        return given
    if given is Ellipsis:
        return "..."
    if isinstance(given, slice):
        return [None if each is None else operator.index(each) for each in (given.start, given.stop, given.step)]
    if isinstance(given, Lazy | np.ndarray | np.bool_ | bool | list | tuple | range):
        is_empty = isinstance(given, list | tuple | range) and not given
        return node_of(given, np.int64 if is_empty else None)
    try:
        return operator.index(given)
    except TypeError:
        raise IndexError(
            f"an index is an integer, a slice, ..., None, or an integer or bool array, not a {type(given).__name__}"
        ) from None


def _as_integers(x: Lazy, parts: list[Any], place: int) -> list[Any]:
    """Beside other tensors, a mask stands for its coordinates. It is first checked as the only one."""
    if not _mask_shape(mask := parts[place]):
        return [mask]
    alone = [
        each
        for other, part in enumerate(parts)
        for each in (
            ["tensor"] if other == place else [_WHOLE] * (len(_mask_shape(part)) or 1) if type(part) is Node else [part]
        )
    ]
    apply("index", x, mask, key=alone)
    return apply_for_all("nonzero", mask)


def _mask_shape(part: Any) -> Shape:
    return part.form.shape if isinstance(part, Node) and part.form.dtype is DType.BOOL else ()
