"""Reading a request's body. Limits are counted as it arrives, and a large one is written to memory once."""

import asyncio
import math
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from time import monotonic

import numpy as np
from starlette.requests import ClientDisconnect

from tensorops.schemas import buffers
from tensorops.schemas.errors import MalformedBody, Timeout, UnsupportedMediaType
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.messages import quote
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.http.context import RequestContext

_LEAST_RATE = KIB  # bytes a second
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_REMEDIES = {"max_text_bytes": "send tensors as msgpack bin", "max_body_bytes": "use resident tensors or a job"}


async def read_body(context: RequestContext, limit: str = "max_body_bytes", remedy: str = "") -> bytes | memoryview:
    """The whole body, decompressed. `limit` names a setting that bounds it, as `max_body_bytes` always does.

    `remedy` is the advice for a body over the limit, where that for a call would not do.
    """
    settings, connection = context.settings, context.connection
    limit = min(limit, "max_body_bytes", key=lambda name: getattr(settings, name))
    length = plain_length(context, limit, remedy)
    body: bytes | memoryview
    if length is not None and length <= SMALL_BYTES and connection and connection.has_whole_body:
        body = (await context.receive()).get("body", b"")
        context.metrics.received_bytes.total += length
    elif length is not None and length > SMALL_BYTES:
        context.require_room(length)  # Only what has come is reserved, or a mere promise could keep others out.
        body = buffers.empty((length,), np.dtype(np.uint8)).data
        await _fill(context, body, limit)
    else:
        grown, arrived = bytearray(), reserving(context)
        async for chunk in stream_body(context, limit, remedy):
            arrived(len(chunk))
            grown += chunk
        body = memoryview(grown)
    context.finished("read")
    return body


async def stream_body(context: RequestContext, limit: str, remedy: str = "") -> AsyncIterator[bytes]:
    """The body in pieces, decompressed, within the setting that `limit` names."""
    plain_length(context, limit, remedy)
    settings, total, received, remedy = context.settings, 0, 0, remedy or _REMEDIES.get(limit, "")
    inflater = _inflater(context)
    more, waited, due = True, 0.0, _least_bytes(context)
    while more:
        if received >= due:
            waited, due = 0.0, received + _least_bytes(context)
        started = monotonic()  # The time that our own reader takes does not count against the caller.
        try:
            async with asyncio.timeout(settings.read_timeout - waited):
                message = await context.receive()
        except TimeoutError:
            raise _stalled(context) from None
        waited += monotonic() - started
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, more = message.get("body", b""), message.get("more_body", False)
        context.metrics.received_bytes.total += len(chunk)
        received += len(chunk)
        for piece in inflater.feed(chunk, is_last=not more) if inflater else [chunk]:
            total += len(piece)
            settings.enforce(limit, max(total, received), "the body has at least {} bytes", remedy)
            yield piece
            if inflater:
                await asyncio.sleep(0)  # A small chunk can expand for a long time.


def reserving(context: RequestContext) -> Callable[[int], None]:
    """A function to tell of each piece of a body. Once the body is no longer small, it reserves what has come."""
    total = reserved = 0

    def arrived(nbytes: int) -> None:
        nonlocal total, reserved
        if (total := total + nbytes) > SMALL_BYTES:
            context.reserve(total - reserved)
            reserved = total

    return arrived


async def _fill(context: RequestContext, buffer: memoryview, limit: str) -> None:
    arrived = reserving(context)
    if context.connection and context.connection.can_read_directly:
        try:
            window = context.settings.read_timeout
            await context.connection.read_into(buffer, arrived, window, _least_bytes(context))
        except TimeoutError:
            raise _stalled(context) from None
        except ConnectionError:
            raise ClientDisconnect from None
        context.metrics.received_bytes.total += len(buffer)
        return
    filled = 0
    async for chunk in stream_body(context, limit):
        arrived(len(chunk))
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    if filled < len(buffer):  # The rest of a reused buffer holds some other caller's data.
        raise MalformedBody("the body is shorter than its Content-Length")


def plain_length(context: RequestContext, limit: str, remedy: str) -> int | None:
    """The body's length, where the headers tell it. One that is over the limit is refused unread."""
    declared = context.headers.get(b"content-length", b"")
    if not declared.isdigit():
        return None
    context.settings.enforce(limit, int(declared), "the body has {} bytes", remedy or _REMEDIES.get(limit, ""))
    return None if context.headers.get(b"content-encoding", b"identity") != b"identity" else int(declared)


def _least_bytes(context: RequestContext) -> int:
    """What an upload must bring within each `read_timeout`."""
    return math.ceil(_LEAST_RATE * min(context.settings.read_timeout, 3600))


def _stalled(context: RequestContext) -> Timeout:
    least, seconds = _least_bytes(context), context.settings.read_timeout
    return Timeout(f"the upload stalled: fewer than {least:,} bytes came in {seconds:g} s (TENSOROPS_READ_TIMEOUT)")


class _Inflater:
    def __init__(self, window_bits: int) -> None:
        self._window_bits = window_bits
        self._stream = zlib.decompressobj(window_bits)

    def feed(self, chunk: bytes, *, is_last: bool) -> Iterator[bytes]:
        piece = b""
        while chunk or (len(piece) == MIB and not self._stream.eof):
            if self._stream.eof:  # gzip members may follow one another
                self._stream = zlib.decompressobj(self._window_bits)
            try:
                piece = self._stream.decompress(chunk, MIB)
            except zlib.error as error:
                raise MalformedBody(f"the body does not match its Content-Encoding: {error}") from None
            chunk = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            yield piece
        if is_last and not self._stream.eof:
            raise MalformedBody("the compressed body is cut short")


def _inflater(context: RequestContext) -> _Inflater | None:
    encoding = context.headers.get(b"content-encoding", b"").lower()
    if encoding in (b"", b"identity"):
        return None
    if encoding not in _WINDOW_BITS:
        raise UnsupportedMediaType(
            f"Content-Encoding {quote(encoding.decode('latin-1'))} is not read; use gzip or deflate"
        )
    return _Inflater(_WINDOW_BITS[encoding])
