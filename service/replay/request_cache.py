"""Caches the parsed and planned call of a binary request.

Validation never looks at a tensor's bytes. So a request that equals an accepted one in its HTTP head, and in every
byte of its body between the tensors, has the same credentials, route, limits, call and reply format.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import FIFOCache

from tensorops.ops.engine import Prepared
from tensorops.ops.graphs.graph import Name
from tensorops.schemas.buffers import offset_in
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.tensors import Input, Shape, Tensor, clean_bools
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.http.context import RequestContext
from tensorops.service.http.reply import Encoder
from tensorops.service.keys import Caller
from tensorops.service.replay.reply_template import ReplyTemplate, template_of
from tensorops.service.telemetry.record import CalledVersion

_CACHE_BYTES = 64 * MIB
_LARGEST_ENTRY = 256 * KIB
_LARGEST_BODY = 16 * MIB
_LONGEST_TEXT = 4 * KIB
_PER_HEAD = 64  # calls whose bodies have one length
_NEED_THE_PARSER = frozenset({b"expect", b"upgrade", b"transfer-encoding", b"content-encoding"})


@dataclass(frozen=True)
class CachedCall:
    path: str
    op: str
    program: CalledVersion | None
    caller: Caller
    body_length: int
    text: list[tuple[slice, bytes]]
    """What lies between the tensors, and where."""
    views: list[tuple[Name, Shape, np.dtype[Any], int]]
    """The inputs whose bytes are in the body, with their offsets."""
    fixed: dict[Name, Array]
    """The inputs that the text spells out, or that belong to a stored program."""
    prepared: Prepared
    encode: Encoder
    is_current: Callable[[], bool] | None
    is_plain: bool
    """Whether the body is small, and comes as it is on a connection that stays open."""
    nbytes: int

    @cached_property
    def template(self) -> ReplyTemplate | None:
        return template_of(self.prepared, self.encode) if self.prepared.plan.most_bytes <= SMALL_BYTES else None


def is_cacheable(
    context: RequestContext, body: Buffer, text_bytes: Callable[[Buffer], int], prepared: Prepared
) -> bool:
    if not context.cache_key or prepared.deciding or _plan_bytes(prepared) > _LARGEST_ENTRY:
        return False
    return len(body) <= _LARGEST_BODY and text_bytes(body) < min(len(body), _LONGEST_TEXT)


def _plan_bytes(prepared: Prepared) -> int:
    return prepared.plan.own_bytes + prepared.plan.weight_bytes


class RequestCache:
    """Used only from the event loop. The key is the request's head, less the headers that identify it."""

    def __init__(self) -> None:
        self.by_head: FIFOCache[bytes, list[CachedCall]] = FIFOCache(
            _CACHE_BYTES, lambda calls: sum(call.nbytes for call in calls)
        )

    def find(self, head: bytes, body: Buffer) -> tuple[CachedCall, dict[Name, Array]] | None:
        return match(self.by_head.get(head, []), body)

    def add(
        self,
        context: RequestContext,
        body: Buffer,
        inputs: Mapping[Name, Input],
        prepared: Prepared,
        encode: Encoder,
        is_current: Callable[[], bool] | None,
    ) -> None:
        views, fixed, edges = [], {}, [0, len(body)]
        for name, given in inputs.items():
            if not isinstance(given, Tensor):
                continue
            if not given.nbytes:
                fixed[name] = given.values.copy()  # Even an empty view would pin the body.
            elif 0 <= (start := offset_in(body, given.values)) < len(body):
                views.append((name, given.shape, given.dtype.numpy, start))
                edges += [start, start + given.nbytes]
            else:
                fixed[name] = given.values
        edges.sort()
        spans = [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
        head, text_bytes = context.cache_key, sum(span.stop - span.start for span in spans)
        nbytes = len(head) + 2 * text_bytes + _plan_bytes(prepared) + sum(each.nbytes for each in fixed.values())
        if not views or text_bytes > _LONGEST_TEXT or nbytes > _LARGEST_ENTRY:
            return
        text = [(span, bytes(body[span])) for span in spans]
        keeps_alive = bool(context.connection and context.connection.keeps_alive)
        is_plain = keeps_alive and len(body) <= SMALL_BYTES and _NEED_THE_PARSER.isdisjoint(context.headers)
        cached = CachedCall(
            context.path,
            context.op,
            context.program,
            context.caller,
            len(body),
            text,
            views,
            fixed,
            prepared,
            encode,
            is_current,
            is_plain,
            nbytes,
        )
        self.by_head[head] = [cached, *self.by_head.pop(head, [])][:_PER_HEAD]


def match(calls: list[CachedCall], body: Buffer) -> tuple[CachedCall, dict[Name, Array]] | None:
    """The call that this body repeats, with its inputs as views of the body."""
    for cached in calls:
        for where, expected in cached.text:
            if body[where] != expected:
                break
        else:
            if (
                len(body) != cached.body_length
                or cached.caller.is_stale
                or (cached.is_current and not cached.is_current())
            ):
                return None
            arrays = cached.fixed.copy()
            for name, shape, dtype, start in cached.views:
                array = np.ndarray(shape, dtype, body, start)
                arrays[name] = clean_bools(array) if dtype.kind == "b" else array
            return cached, arrays
    return None
