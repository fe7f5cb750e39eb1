"""Where forms of one op that give the same dtype and shape can still give different values.

A meaning finishes the sentence "The op ...", or is `None` where the op does what is usual in its family.
It sees only dtypes, shapes and attrs. Two forms mean the same if their sentences are the same.
"""

from collections.abc import Callable
from math import prod
from typing import TypeAlias

from tensorops.ops.comparing.departures import Seen
from tensorops.schemas.tensors import Tensor

Meaning: TypeAlias = Callable[[Seen], str | None]


def always(text: str) -> Meaning:
    return lambda seen: text


def for_floats(text: str) -> Meaning:
    return lambda seen: text if seen.operands[0].dtype.is_float else None


def for_integers(text: str) -> Meaning:
    return lambda seen: text if seen.operands[0].dtype.is_integer else None


def by_kind(floats: str, integers: str) -> Meaning:
    return lambda seen: floats if seen.operands[0].dtype.is_float else integers


def float_to_integer(text: str) -> Meaning:
    def meaning(seen: Seen) -> str | None:
        is_integer = isinstance(seen.outcome, Tensor) and seen.outcome.dtype.is_integer
        return text if seen.operands[0].dtype.is_float and is_integer else None

    return meaning


def picks_rows(seen: Seen) -> str | None:
    mask = seen.operands[0].shape
    shape = seen.outcome.shape if isinstance(seen.outcome, Tensor) else mask
    as_rows, as_broadcast = (prod(mask), *[1] * (len(shape) - 1)), (*[1] * (len(shape) - len(mask)), *mask)
    if mask == shape or as_rows == as_broadcast or 0 in shape:
        return None
    return "picks whole rows, one for each element of the condition"


def reduces_trailing_axes(seen: Seen) -> str | None:
    shape = seen.operands[0].shape
    return "spans all the axes from axis on" if prod(shape[seen.attrs["axis"] :][1:]) > 1 else None


undefined_overflow = for_integers("leaves integer overflow undefined")
