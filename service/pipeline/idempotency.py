"""The Idempotency-Key header."""

import asyncio
import hashlib
from functools import partial

from python_multipart.multipart import parse_options_header

from tensorops.ops.graphs.graph import Call
from tensorops.schemas import seeds
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.limits import KIB
from tensorops.service.pipeline.context import Context
from tensorops.service.store import replies
from tensorops.service.store.replies import IdempotencyKey


class Fingerprint:
    """A digest of a request that has a key: its method, target and body. Without a key it does nothing."""

    def __init__(self, context: Context) -> None:
        self._key, scope = _text(context), context.scope
        self._digest = hashlib.sha256(ascii((scope["method"], scope["path"], scope["query_string"])).encode())

    def add(self, piece: Buffer) -> None:
        if self._key:
            self._digest.update(piece)

    def key(self) -> IdempotencyKey | None:
        return IdempotencyKey(self._key, self._digest.digest()) if self._key else None


def _text(context: Context) -> str:
    if len(text := context.header(b"idempotency-key")) > 255:
        raise InvalidRequest("an Idempotency-Key may have 255 characters at most")
    return text


def repeatable(context: Context, call: Call, given_seed: int | None) -> Call:
    """A call that only reads leaves no record. So its key decides the seed, and a repeat draws the same numbers."""
    if call.graph.draws and given_seed is None and (key := _text(context)):
        return call.seeded(seeds.derived(seeds.DRAWN.start, f"{context.caller.namespace}\n{key}"))
    return call


async def is_known(context: Context) -> bool:
    """Whether a reply is recorded under the request's key. A caller that may not write is never given one."""
    find = partial(replies.find, context.tensors.storage, _text(context))
    return context.caller.may_write and bool(await context.try_on_loop(find))


async def idempotency_key(context: Context, body: Buffer) -> IdempotencyKey | None:
    if b"idempotency-key" not in context.headers:
        return None
    fingerprint = Fingerprint(context)
    if boundary := parse_options_header(context.header(b"content-type"))[1].get(b"boundary"):
        body = await asyncio.to_thread(lambda: bytes(body).replace(boundary, b""))  # It is drawn anew for each try.
    if len(body) > 256 * KIB:
        await asyncio.to_thread(fingerprint.add, body)
    else:
        fingerprint.add(body)
    return fingerprint.key()
