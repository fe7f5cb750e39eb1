"""A binary reply is the same every time but for its tensor's bytes, so the rest need be encoded only once."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.engine import NamedTensor, Prepared
from tensorops.schemas.codecs import joined
from tensorops.schemas.tensors import UNKNOWN
from tensorops.service.http.parsing import as_lines

if TYPE_CHECKING:
    from tensorops.service.http.reply import Reply

Encode: TypeAlias = Callable[[list[NamedTensor]], "Reply"]


class Stencil(NamedTuple):
    header_lines: bytes
    before: bytes
    after: bytes


def stencil_of(prepared: Prepared, encode: Encode) -> Stencil | None:
    """Found by encoding two results. `None` unless there is one output, and the replies differ in just its bytes."""
    value = prepared.results[0].value
    if len(prepared.results) > 1 or UNKNOWN in value.shape or not value.size:
        return None
    fills = [bytes([byte]) * value.nbytes for byte in (0, 1)]
    replies = [encode(prepared.named([np.ndarray(value.shape, value.dtype.numpy, fill)])) for fill in fills]
    first, second = (joined(reply.content) for reply in replies)
    start = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    before, after = first[:start], first[start + value.nbytes :]
    fits = [first, second] == [before + fill + after for fill in fills]
    return Stencil(as_lines(replies[0].raw_headers), before, after) if fits else None
