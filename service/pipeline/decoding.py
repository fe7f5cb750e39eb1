"""Reading a body and decoding it, on the event loop or on a thread, as its size calls for."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, MSGPACK, Buffer, msgpack
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.service.http import formats, multipart
from tensorops.service.http.body import read_body
from tensorops.service.http.context import RequestContext
from tensorops.service.jobs.files.library_arrays import read_content

Parsed = TypeVar("Parsed")

_QUICK_TEXT = 8 * KIB
_QUICK_BINARY = 16 * MIB
_BYTES_PER_TEXT_BYTE = 24  # what Python's lists and floats take, at worst


class Decoder(NamedTuple):
    decode: Callable[[Buffer, Limits], Any]
    text_bytes: Callable[[Buffer], int] = len
    """An upper bound on the part of a body that is slow to decode."""
    decode_in_place: Callable[[Buffer, Limits], Any] | None = None
    """Leaves every tensor as a view of the body. Only a format that can do so is cached for replay."""


class Body(NamedTuple):
    data: Buffer
    decoder: Decoder


_CALL_DECODERS = {
    JSON: Decoder(JSON.decode_call),
    MSGPACK: Decoder(MSGPACK.decode, MSGPACK.text_bytes, partial(msgpack.decode, all_bins_as_views=True)),
}


async def receive(context: RequestContext, *other_types: str, is_call: bool = False, remedy: str = "") -> Body:
    """Read a body that is JSON, msgpack or one of the other types. A call's long lists may decode to arrays."""
    codec = BY_MEDIA_TYPE.get(formats.body_type(context, *other_types))
    data = await read_body(context, "max_text_bytes" if codec is JSON else "max_body_bytes", remedy)
    if codec:
        return Body(data, _CALL_DECODERS[codec] if is_call else Decoder(codec.decode, codec.text_bytes))
    context.reserve(len(data))
    read_file = partial(read_content, reserve=context.reserve)
    return Body(data, Decoder(partial(multipart.decode, context.header(b"content-type"), read_file)))


async def decode(context: RequestContext, body: Body, parse: Callable[[Any], Parsed] = lambda it: it) -> Parsed:
    """Decode a body, and give the document to `parse`, which may be called more than once."""
    data, decoder = body

    def work() -> Parsed:
        return parse(decoder.decode(data, context.settings))

    text_bytes = len(data) if len(data) <= _QUICK_TEXT else decoder.text_bytes(data)
    if text_bytes <= _QUICK_TEXT and len(data) <= _QUICK_BINARY:
        parsed = await context.try_on_loop(work)
    else:
        context.reserve(_BYTES_PER_TEXT_BYTE * min(text_bytes, context.settings.max_text_bytes))
        parsed = await context.offload(_collector_paused()(work))
    context.finished("decode")
    return parsed


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of new lists would set off collections that hold the GIL for longer than decoding them does."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
