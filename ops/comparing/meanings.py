"""Descriptions of semantic differences: where forms give the same dtype and shape, but may give other values.

A `Meaning` returns the end of the sentence "The op ...", or `None` for the family's default. It sees only dtypes,
shapes and attrs. Two forms have the same semantics on a call if their sentences are equal.
"""

from collections.abc import Callable
from math import prod
from typing import TypeAlias

from tensorops.ops.comparing.departures import TracedCall
from tensorops.schemas.tensors import Tensor

Meaning: TypeAlias = Callable[[TracedCall], str | None]


def always(text: str) -> Meaning:
    return lambda call: text


def for_floats(text: str) -> Meaning:
    return lambda call: text if call.operands[0].dtype.is_float else None


def for_integers(text: str) -> Meaning:
    return lambda call: text if call.operands[0].dtype.is_integer else None


def by_kind(floats: str, integers: str) -> Meaning:
    return lambda call: floats if call.operands[0].dtype.is_float else integers


def float_to_integer(text: str) -> Meaning:
    def meaning(call: TracedCall) -> str | None:
        is_integer = isinstance(call.outcome, Tensor) and call.outcome.dtype.is_integer
        return text if call.operands[0].dtype.is_float and is_integer else None

    return meaning


def picks_rows(call: TracedCall) -> str | None:
    mask = call.operands[0].shape
    shape = call.outcome.shape if isinstance(call.outcome, Tensor) else mask
    as_rows, as_broadcast = (prod(mask), *[1] * (len(shape) - 1)), (*[1] * (len(shape) - len(mask)), *mask)
    if mask == shape or as_rows == as_broadcast or 0 in shape:
        return None
    return "picks whole rows, one for each element of the condition"


def reduces_trailing_axes(call: TracedCall) -> str | None:
    shape = call.operands[0].shape
    return "spans all the axes from axis on" if prod(shape[call.attrs["axis"] :][1:]) > 1 else None


undefined_overflow = for_integers("leaves integer overflow undefined")
