"""The msgpack codec. Large tensors are zero-copy in both directions."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgpack
import msgspec
import numpy as np

from tensorops.schemas.buffers import offset_in
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, LimitExceeded, MalformedBody
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.tensors import raw_bytes

_CHEAP_TO_COPY = 16 * KIB
_NOT_WORTH_SPLITTING = 256
_HOLD_TENSORS = frozenset({"inputs", "outputs", "nodes", "items", "results"})
_AT_A_TIME = 64 * KIB
_CROWDED = 16 * MIB
_NEGATIVE = {number: number for number in range(-32, 0)}
_WIDEST_SPLIT = 2**20
_VALUES_GLANCED_AT = 512

# The first bytes of each kind of value, from the msgpack specification.
_BIN = frozenset({0xC4, 0xC5, 0xC6})
_EXT = frozenset({0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9)})
_MAP = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})
_ARRAY = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})
_ARRAY32, _MAP32, _BIN32 = 0xDD, 0xDF, 0xC6
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}  # of bins and strings
_PAYLOAD_BYTES = {
    **{0xA0 + length: length for length in range(32)},  # short strings
    **dict(zip(range(0xCA, 0xD4), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8), strict=True)),  # floats and integers
    **{0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4},  # the counts of arrays and maps
}

_split_map = msgspec.msgpack.Decoder(dict[Any, msgspec.Raw]).decode
_split_array = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_view_bin = msgspec.msgpack.Decoder(memoryview).decode


def decode(body: bytes | memoryview, limits: Limits, *, all_bins_as_views: bool = False, writable: bool = False) -> Any:
    """Decode a body. A large bin comes back as a view of it; for a small one, that is slower than a copy.

    The views are read-only, unless `writable` is set and the body is.
    """
    try:
        if all_bins_as_views:
            return _Reader(limits, 0).read(memoryview(body))
        if len(body) <= min(_CHEAP_TO_COPY, limits.max_text_bytes, limits.max_lists):
            return msgpack.unpackb(body)
        return _Reader(limits, _NOT_WORTH_SPLITTING, memoryview(body) if writable else None).read(memoryview(body))
    except (msgpack.StackError, RecursionError):
        raise MalformedBody("the msgpack nests too deeply") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        reason = "a string is not UTF-8" if isinstance(error, UnicodeError) else str(error) or "an unknown type byte"
        hint = "; for JSON, send Content-Type: application/json" if body[:1] == b"{" else ""
        raise MalformedBody(f"invalid msgpack: {reason}{hint}") from None


def text_bytes(body: bytes | memoryview) -> int:
    """The body's length, less the bins among its first few hundred values."""
    position = in_bins = 0
    for _ in range(_VALUES_GLANCED_AT):
        if position >= len(body) or body[position] in _EXT:
            break
        lead = body[position]
        width = _LENGTH_BYTES.get(lead, 0)
        length = int.from_bytes(body[position + 1 : position + 1 + width]) if width else _PAYLOAD_BYTES.get(lead, 0)
        in_bins += length if lead in _BIN else 0
        position += 1 + width + length
    return max(len(body) - in_bins, 0)


class _Reader:
    """Decodes a body with its bins as views, and checks the rest against the limits before decoding it."""

    def __init__(self, limits: Limits, unsplit: int, writable: memoryview | None = None) -> None:
        self.limits, self.unsplit, self.writable = limits, unsplit, writable
        self.text_bytes = 0
        self.lists = 0

    def read(self, value: memoryview, key: object = None, depth: int = 0) -> Any:
        if value[0] in _BIN:
            return _view_bin(value) if self.writable is None else _within(self.writable, _view_bin(value))
        if len(value) > self.unsplit and depth < 12 and _length(value) <= _WIDEST_SPLIT:
            if value[0] in _MAP:
                return {name: self.read(memoryview(raw), name, depth + 1) for name, raw in _split_map(value).items()}
            if value[0] in _ARRAY and key in _HOLD_TENSORS:
                return [self.read(memoryview(raw), None, depth + 1) for raw in _split_array(value)]
        self.text_bytes += len(value)
        self.limits.enforce(
            "max_text_bytes", self.text_bytes, "the body has at least {} bytes of text and lists", "send tensors as bin"
        )
        options = {"list_hook": self.count, "object_hook": self.count, "ext_hook": _refuse_extension}
        if len(value) <= _AT_A_TIME:
            return msgpack.unpackb(value, **options)
        unpacker = msgpack.Unpacker(_Pieces(value), read_size=_AT_A_TIME, max_buffer_size=len(value), **options)
        document = unpacker.unpack()
        if unpacker.tell() < len(value):
            raise ValueError("there are bytes after the end")
        return document

    def count(self, container: Any) -> Any:
        self.lists += 1
        if self.lists > self.limits.max_lists:
            self.limits.enforce("max_lists", self.lists, "the body has at least {} lists and maps", "send data flat")
        if self.text_bytes > _CROWDED and type(container) is list and len(container) > _NOT_WORTH_SPLITTING:
            _share_small_integers(container)
        return container


class _Pieces:
    """Feeds the unpacker through a Python function, at each call of which another thread can take the GIL."""

    def __init__(self, value: memoryview) -> None:
        self._rest = value

    def read(self, size: int) -> bytes:
        piece, self._rest = self._rest[:size], self._rest[size:]
        return bytes(piece)


def _within(whole: memoryview, part: memoryview) -> memoryview:
    """The same bytes as a slice of the whole. msgspec's own views are always read-only."""
    start = offset_in(whole, np.frombuffer(part, np.uint8))
    return whole[start : start + len(part)]


def _refuse_extension(code: int, data: bytes) -> None:
    raise InvalidRequest(f"msgpack extension {code} is not read; send plain maps, lists, numbers and bin")


def _share_small_integers(values: list[Any]) -> None:
    """Interns small negative integers, which take 1 byte in msgpack but 32 each as Python objects."""
    for start in range(0, len(values), _AT_A_TIME):
        batch = values[start : start + _AT_A_TIME]
        if set(map(type, batch)) == {int}:
            values[start : start + _AT_A_TIME] = map(_NEGATIVE.get, batch, batch)


def _length(value: memoryview) -> int:
    """The length of a map or array in the 32-bit form. The shorter forms count as 0."""
    return int.from_bytes(value[1:5]) if value[0] in (_ARRAY32, _MAP32) else 0


class _Large(Exception):
    """The document holds an array that should not be copied."""


def _small_bin(array: Array) -> bytes:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"cannot send a {type(array).__name__}")
    if array.nbytes > _CHEAP_TO_COPY:
        raise _Large
    return array.tobytes()


_encode_whole = msgspec.msgpack.Encoder(enc_hook=_small_bin).encode


def encode(document: Any) -> bytes | list[bytes | memoryview]:
    """Arrays become bin. With a large one, the result is a list of parts that refer to the array's own memory."""
    with suppress(_Large):
        return _encode_whole(document)
    parts: list[bytes | memoryview] = []
    pending = bytearray()
    for piece in _pieces(document, msgpack.Packer()):
        if isinstance(piece, memoryview):
            parts += [bytes(pending), piece]
            pending.clear()
        else:
            pending += piece
    return [*parts, bytes(pending)] if pending else parts


def encode_to_keep(document: Any) -> bytes:
    """Encodes a caller's document as one bytes object, for storage."""
    try:
        encoded = encode(document)
    except (OverflowError, TypeError, UnicodeError):
        raise InvalidRequest("an integer beyond 64 bits, or text that is not Unicode, cannot be stored") from None
    return encoded if isinstance(encoded, bytes) else b"".join(encoded)


def _pieces(document: Any, packer: msgpack.Packer) -> Iterator[bytes | memoryview]:
    """Of a large array, or of a map or a list with one in it."""
    if isinstance(document, np.ndarray):
        if document.nbytes >= 2**32:
            raise LimitExceeded("msgpack cannot hold a tensor of 4 GiB or more; use application/x-npy")
        yield struct.pack(">BI", _BIN32, document.nbytes)
        yield raw_bytes(document)
        return
    is_map = isinstance(document, dict)
    yield (packer.pack_map_header if is_map else packer.pack_array_header)(len(document))
    for part in chain.from_iterable(document.items()) if is_map else document:
        try:
            yield _encode_whole(part)
        except _Large:
            yield from _pieces(part, packer)
