"""Parses long JSON lists directly into arrays, with no Python object for each element.

simdjson reads a list in pieces that stay in the cache. Only regular lists of plain numbers, or of bools, are
taken. Anything else, every mistake included, is left to the ordinary decoder, so the two never disagree.
"""

import re
import secrets
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB
from tensorops.schemas.tensors import Shape

try:
    from simdjson import Parser
except ImportError:  # It has no wheels for the newest Pythons.
    Parser = None  # type: ignore[assignment, misc]

MIN_BYTES = 4 * KIB
NEGATIVE_ZERO = re.compile(rb"-0[\s,\]}]")  # Go writes -0.0 so, and the quick parsers would drop the sign.

_PIECE = 128 * KIB
_LOOK_AHEAD = 64 * KIB
_MAX_LISTS_TRIED = 1000
_MAX_DEPTH = 32
_DATA = re.compile(rb'"data"\s{0,64}:\s{0,64}\[')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[,]"))


class Extracted(NamedTuple):
    rest: bytes
    """The body, with a token in place of each list."""
    arrays: dict[str, Array]
    """The parsed lists, by token."""

    @property
    def lists(self) -> int:
        """How many lists the arrays were written as."""
        return sum(sum(accumulate((1, *array.shape[:-1]), mul)) for array in self.arrays.values())

    def restore(self, document: Any) -> bool:
        """Replaces the tokens in the decoded `rest` with their arrays. False unless each is the data of an input."""
        found = 0
        holders = [document, *_members(document, "nodes")]
        for given in (given for holder in holders for given in _members(holder, "inputs")):
            for tensor in given if type(given) is list else [given]:  # A variadic operand is a list of tensors.
                if type(tensor) is dict and type(token := tensor.get("data")) is str and token in self.arrays:
                    tensor["data"], found = self.arrays[token], found + 1
        return found == len(self.arrays)


def extract(body: bytes | memoryview) -> Extracted | None:
    """Extracts the long lists that follow the key "data". Each array is bool, int64 or float64."""
    kept: list[bytes | memoryview] = []
    arrays, copied, position = {}, 0, 0
    for _ in range(0 if Parser is None else _MAX_LISTS_TRIED):
        if not (key := _DATA.search(body, position, position + _LOOK_AHEAD)):
            break
        position = key.end()
        if _end_in(bytes(body[position : position + MIN_BYTES])) is not None:
            continue
        try:
            array, length = _read(_pieces(body, position - 1))
        except (ValueError, TypeError, RuntimeError):  # as simdjson raises them too
            break
        arrays[token := secrets.token_hex(16)] = array
        kept += [body[copied : position - 1], b'"%s"' % token.encode()]
        copied = position = position + length
    return Extracted(b"".join([*kept, body[copied:]]), arrays) if arrays else None


def _members(document: Any, field: str) -> Any:
    members = document.get(field) if type(document) is dict else None
    return members.values() if type(members) is dict else members if type(members) is list else ()


def _end_in(text: bytes | bytearray) -> int | None:
    """After a list in a map comes a key or the map's end, and a list of numbers holds neither."""
    return min((at for at in (text.find(b'"'), text.find(b"}")) if at >= 0), default=None)


def _pieces(body: bytes | memoryview, start: int) -> Iterator[bytearray]:
    """The list whose bracket is at `start`, cut at commas. A bracket takes the place of each cut, on both sides."""
    end = None
    while end is None:
        piece = bytearray(memoryview(body)[start : start + _PIECE])
        end = _end_in(piece)
        # A cut keeps clear of the piece's end, where a comma might be the one that follows the list.
        cut = piece.rindex(b",", 1, _PIECE - _PIECE // 16) if end is None else piece.rindex(b"]", 0, end)
        piece[:1], piece[cut:] = b"[", b"]"
        yield piece
        start += cut


def _read(pieces: Iterator[bytearray]) -> tuple[Array, int]:
    """The array, and the length of its text after the first bracket."""
    parser, parts, skeletons, depth, length = Parser(), [], [], 0, 0
    for piece in pieces:
        length += len(piece) - 1
        is_flat = piece.find(b"[", 1) < 0 and piece.find(b"]", 0, -1) < 0
        skeleton = b"" if is_flat else piece.translate(None, _NOT_STRUCTURE)[1:-1]
        before, depth = depth, depth + skeleton.count(b"[") - skeleton.count(b"]")
        _require(0 <= depth < _MAX_DEPTH)
        parts.append(_values(parser, bytearray(b"[" * before) + piece + b"]" * depth if before or depth else piece))
        skeletons.append(skeleton or b"," * (parts[-1].size - 1))
    _require(len({part.dtype.kind == "b" for part in parts}) == 1)
    shape = _shape(b"[%s]" % b",".join(skeletons))
    _require(sum(map(len, parts)) == prod(shape))  # The skeleton of an empty list is that of a list of one.
    dtype = np.result_type(*{part.dtype for part in parts})
    values = np.concatenate(parts, out=buffers.empty((prod(shape),), dtype))
    if values.dtype.kind == "f" and max(values.max(), -values.min()) >= 2**53:
        # Such a number may have been written as an integer, which float64 has then rounded.
        _require(not ((np.abs(values) >= 2**53) & (np.abs(values) <= 2**64)).any())
    return values.reshape(shape), length


def _values(parser: Any, text: bytearray) -> Array:
    parsed = parser.parse(text)
    if b"t" in text or b"f" in text:
        letters = np.frombuffer(text, np.uint8)
        _require(b"n" not in text and not (letters - ord("0") < 10).any())  # no null and no number
        return np.asarray(letters[np.flatnonzero(letters[1:] == ord("e"))] == ord("u"))  # "ue", and not "se"
    of_type, dtype = ("d", "float64") if b"." in text or b"e" in text or b"E" in text else ("i", "int64")
    values = np.frombuffer(parsed.as_buffer(of_type=of_type), dtype)
    _require(values.size and (values.all() or not NEGATIVE_ZERO.search(text)))
    return values


def _shape(skeleton: bytes) -> Shape:
    """The shape of a list from its brackets and commas alone: (2, 3) for `[[,,],[,,]]`."""
    rank = len(skeleton[: _MAX_DEPTH + 1]) - len(skeleton[: _MAX_DEPTH + 1].lstrip(b"["))
    shape: list[int] = []
    item = b""
    for closed in range(1, rank + 1):
        first = skeleton[rank - closed : skeleton.index(b"]" * closed) + closed]  # the first list of this depth
        shape.insert(0, (len(first) - 1) // (len(item) + 1))
        item = b"[" + (item + b",") * (shape[0] - 1) + item + b"]"
    _require(item == skeleton)
    return tuple(shape)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("this list is one for the ordinary decoder")
