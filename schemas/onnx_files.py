"""A shallow walk of an ONNX file's protobuf encoding, which steps over the weights and needs no `onnx` package.

That package can only parse a whole file, and copies every tensor as it does. The field numbers are onnx.proto's.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from tensorops.schemas import mapped
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import MalformedBody
from tensorops.schemas.limits import TRUSTED, Limits

OWN_FILE = "\0"
"""The location of external data that lies in the model's own file. No file has this name."""
DAMAGED = "this is not an ONNX model, or it is damaged or cut short"

_LEADING_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_DOMAIN = 7  # of a node
_LISTS = (7, 8, 9)  # of an attribute
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 2, 4, 9, 10, 13, 14  # of a tensor
_KEY, _VALUE = 1, 2  # of an entry of external data
_EXTERNAL = 1
_AS_IF_RAW = {1: _FLOAT_DATA, 11: _DOUBLE_DATA}
"""By data type, the lists whose packed encoding is the tensor's bytes."""

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_PATH = 4096
_DEEPEST = 100  # as protobuf's own parsers allow
_FIELDS_PER_PAUSE = 128


class _Field(NamedTuple):
    number: int
    start: int
    stop: int
    value: int = 0
    """Of an integer."""
    payload: range = range(0)
    """Where a message, a string or a packed list lies."""


def external_files(content: Buffer) -> list[str]:
    """The files that the model keeps data in."""
    return list(dict.fromkeys(_Walk(content, TRUSTED, lambda nbytes: None).locations("model", range(len(content)), 0)))


def without_weights(content: Buffer, limits: Limits, on_copy: Callable[[int], None]) -> bytes:
    """The same model, with its large tensors as external data in `OWN_FILE`.

    `on_copy` is told of each stretch that is about to be copied, and at short intervals of 0 bytes. It may raise.
    """
    return _Walk(content, limits, on_copy).trimmed("model", range(len(content)), 0)


class _Walk:
    def __init__(self, content: Buffer, limits: Limits, on_copy: Callable[[int], None]) -> None:
        self._content, self._limits, self._on_copy, self._visited = memoryview(content), limits, on_copy, count(1)

    def locations(self, kind: str, message: range, depth: int) -> Iterator[str]:
        if kind != "tensor":
            for inner, field in self._children(kind, message, depth):
                yield from self.locations(inner, field.payload, depth + 1)
            return
        location, is_external = b"", False
        for field in self._fields(message):
            if field.number == _DATA_LOCATION:
                is_external = field.value == _EXTERNAL
            elif field.number == _EXTERNAL_DATA and self._text(field.payload, _KEY) == b"location":
                location = self._text(field.payload, _VALUE)
        if is_external:
            yield location.decode(errors="replace")

    def trimmed(self, kind: str, message: range, depth: int) -> bytes:
        if kind == "tensor":
            return self._trimmed_tensor(message)
        if kind == "node" and self._text(message, _DOMAIN) == b"ai.onnx.ml":  # The importer computes with its tensors.
            return self._copy(message.start, message.stop)
        pieces, copied = [], message.start
        for inner, field in self._children(kind, message, depth):
            if len(field.payload) > mapped.SMALL:
                pieces.append(self._copy(copied, field.start))
                pieces.append(_delimited(field.number, self.trimmed(inner, field.payload, depth + 1)))
                copied = field.stop
        return b"".join([*pieces, self._copy(copied, message.stop)])

    def _trimmed_tensor(self, message: range) -> bytes:
        found: dict[int, _Field] = {}
        for field in self._fields(message):
            is_external = field.number == _DATA_LOCATION and field.value == _EXTERNAL
            if is_external or field.number in (_EXTERNAL_DATA, *found):  # What that means is for protobuf to say.
                return self._copy(message.start, message.stop)
            if field.number in (_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA):
                found[field.number] = field
        data_type = found[_DATA_TYPE].value if _DATA_TYPE in found else 0
        data = found.get(_RAW_DATA) or found.get(_AS_IF_RAW.get(data_type, _RAW_DATA))
        if not data or len(data.payload) <= mapped.SMALL:
            return self._copy(message.start, message.stop)
        pieces = [self._copy(message.start, data.start), self._copy(data.stop, message.stop)]
        for key, value in {"location": OWN_FILE, "offset": data.payload.start, "length": len(data.payload)}.items():
            entry = _delimited(_KEY, key.encode()) + _delimited(_VALUE, str(value).encode())
            pieces.append(_delimited(_EXTERNAL_DATA, entry))
        return b"".join([*pieces, _varint(_DATA_LOCATION << 3 | _VARINT), _varint(_EXTERNAL)])

    def _children(self, kind: str, message: range, depth: int) -> Iterator[tuple[str, _Field]]:
        """The messages within this one that are tensors or may hold some, each with its kind."""
        if depth > _DEEPEST:
            raise MalformedBody(DAMAGED)
        for field in self._fields(message):
            if kind == "attribute" and field.number in _LISTS:  # A forest's have millions of fields.
                return
            if inner := _LEADING_TO_TENSORS[kind].get(field.number):
                yield inner, field

    def _fields(self, message: range) -> Iterator[_Field]:
        position = message.start
        while (start := position) < message.stop:
            if (visited := next(self._visited)) % _FIELDS_PER_PAUSE == 0:
                self._limits.enforce("max_lists", visited, "the model has at least {} fields")
                mapped.release(self._content)
                self._on_copy(0)
            tag, position = self._integer(position)
            value, payload = 0, range(0)
            if (wire_type := tag & 7) == _VARINT:
                value, position = self._integer(position)
            elif wire_type == _DELIMITED:
                length, position = self._integer(position)
                payload = range(position, position := position + length)
            elif wire_type in _FIXED_SIZES:
                position += _FIXED_SIZES[wire_type]
            else:
                raise MalformedBody(DAMAGED)
            if position > message.stop or not tag >> 3:
                raise MalformedBody(DAMAGED)
            yield _Field(tag >> 3, start, position, value, payload)

    def _integer(self, start: int) -> tuple[int, int]:
        """A varint, and where it ends."""
        value = 0
        for place, byte in enumerate(self._content[start : start + 10]):
            value |= (byte & 127) << 7 * place
            if byte < 128:
                return value, start + place + 1
        raise MalformedBody(DAMAGED)

    def _text(self, message: range, number: int) -> bytes:
        """A string field, cut to more than a path may have."""
        found = range(0)
        for field in self._fields(message):
            found = field.payload[:_LONGEST_PATH] if field.number == number else found
        return bytes(self._content[found.start : found.stop])

    def _copy(self, start: int, stop: int) -> bytes:
        self._on_copy(stop - start)
        return bytes(self._content[start:stop])


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _delimited(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(payload)) + payload
