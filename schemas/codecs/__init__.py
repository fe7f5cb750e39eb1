"""Body formats. A codec turns bytes into plain lists and maps, and a document that holds arrays into bytes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensorops.schemas.codecs import json, msgpack
from tensorops.schemas.limits import Limits

Buffer: TypeAlias = bytes | memoryview

Encoded: TypeAlias = bytes | list[Buffer] | Iterator[Buffer]
"""An encoded body: bytes if it is small, and else a list of buffers or a lazy iterator of them."""


class Codec(NamedTuple):
    media_type: str
    decode: Callable[[Buffer, Limits], Any]
    decode_call: Callable[[Buffer, Limits], Any]
    """A faster `decode` for a call that is run and not stored: its inputs' data may come back as arrays."""
    encode: Callable[[Any], Encoded]
    text_bytes: Callable[[Buffer], int]
    """A quick upper bound on the part of a body that is slow to decode."""


JSON = Codec("application/json", json.decode, json.decode_call, json.encode, len)
MSGPACK = Codec("application/msgpack", msgpack.decode, msgpack.decode, msgpack.encode, msgpack.text_bytes)

BY_MEDIA_TYPE = {
    "application/json": JSON,
    "application/msgpack": MSGPACK,
    "application/x-msgpack": MSGPACK,
    "application/vnd.msgpack": MSGPACK,
}


def coalesced(parts: Iterable[Buffer], size: int) -> Iterator[Buffer]:
    """Parts that are shorter than `size` are joined until they reach it, since each takes a system call to send."""
    pending: list[Buffer] = []
    for part in parts:
        if pending and (len(part) >= size or sum(map(len, pending)) >= size):
            yield b"".join(pending)
            pending = []
        if len(part) >= size:
            yield part
        else:
            pending.append(part)
    if pending:
        yield b"".join(pending)


def joined(encoded: Encoded) -> bytes:
    return encoded if isinstance(encoded, bytes) else b"".join(encoded)
