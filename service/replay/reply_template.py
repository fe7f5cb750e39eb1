"""A binary reply is the same every time but for its tensor's bytes, so the rest need be encoded only once."""

from typing import NamedTuple

import numpy as np

from tensorops.ops.engine import Prepared
from tensorops.schemas.codecs import joined
from tensorops.schemas.tensors import UNKNOWN
from tensorops.service.http.parsing import as_lines
from tensorops.service.http.reply import Encoder


class ReplyTemplate(NamedTuple):
    header_lines: bytes
    before: bytes
    after: bytes


def template_of(prepared: Prepared, encode: Encoder) -> ReplyTemplate | None:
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
    return ReplyTemplate(as_lines(replies[0].raw_headers), before, after) if fits else None
