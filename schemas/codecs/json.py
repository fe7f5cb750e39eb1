"""The JSON codec. msgspec parses what it can parse exactly, and the standard library the rest.

orjson encodes arrays, and simdjson, in `json_arrays`, parses long ones. docs/performance.md has what each saves.
"""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import orjson

from tensorops.schemas.codecs.json_arrays import MIN_BYTES, NEGATIVE_ZERO, extract
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import MalformedBody, TensorOpsError
from tensorops.schemas.limits import KIB, Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import clean_bools
from tensorops.schemas.values import NON_FINITE

_SCAN_BYTES = 128 * KIB  # bytes scanned at a time
_LISTS_PER_FIELD = 32  # of the widest map, since one with millions of fields takes seconds to build
_PIECE = 32 * KIB  # elements encoded at a time
_MOST_AT_ONCE = 4 * _PIECE  # of all the arrays in a document that is encoded whole
_FEW = 32  # elements, which are quicker to write from a list
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f])|.)", re.IGNORECASE)


def decode_call(body: bytes | memoryview, limits: Limits) -> Any:
    """As `decode`, but the `data` of a tensor among the `inputs` may come as an array in place of lists."""
    extracted = extract(body) if MIN_BYTES < len(body) <= limits.max_text_bytes else None
    if extracted and extracted.lists + extracted.rest.count(b"[") + extracted.rest.count(b"{") <= limits.max_lists:
        with contextlib.suppress(TensorOpsError):  # An error must give its place in the body as it was sent.
            if extracted.restore(document := decode(extracted.rest, limits)):
                return document
    extracted = document = None  # Frees their memory before the second parse.
    return decode(body, limits)


def decode(body: bytes | memoryview, limits: Limits) -> Any:
    limits.enforce("max_text_bytes", len(body), "the JSON body has {} bytes", "send tensors as msgpack bin")
    if len(body) <= min(_SCAN_BYTES, limits.max_lists):
        return _parse(body, bytes(body).count(b":"), NEGATIVE_ZERO.search(body) is not None)
    counts, has_negative_zero = dict.fromkeys(b"[{:", 0), False
    for start in range(0, len(body), _SCAN_BYTES):  # NumPy scans several times as fast as `re` and `bytes.count`.
        piece = np.frombuffer(body, np.uint8)[start : start + _SCAN_BYTES + 2]
        for mark in counts:
            counts[mark] += int(np.count_nonzero(piece[:_SCAN_BYTES] == mark))
        is_candidate = (piece[:-2] == ord("-")) & (piece[1:-1] == ord("0")) & (piece[2:] != ord("."))
        has_negative_zero |= bool(is_candidate.any() and NEGATIVE_ZERO.search(piece.data))
    lists, maps, fields = counts.values()
    limits.enforce("max_lists", lists + maps, "the body has {} lists and maps", "send data flat")
    if fields * _LISTS_PER_FIELD > limits.max_lists:
        weight = _widest_map(body) * _LISTS_PER_FIELD
        limits.enforce("max_lists", weight, "one map has so many fields that it counts as {} lists")
    return _parse(body, fields, has_negative_zero)


def _widest_map(body: bytes | memoryview) -> int:
    """The most fields in any one map, found without building it."""
    text = np.frombuffer(bytes(body).replace(rb"\\", b"").replace(rb"\"", b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(text == ord('"'))
    marks = text[~is_quoted & ((text == ord("{")) | (text == ord("}")) | (text == ord(":")))]
    depths = np.cumsum((marks == ord("{")).astype(np.int16) - (marks == ord("}")), dtype=np.int16)
    by_depth = marks[np.argsort(depths, stable=True)]  # Now each map's colons follow its own brace.
    by_depth = by_depth[by_depth != ord("}")]
    starts = np.flatnonzero(by_depth == ord("{"))
    return int(np.diff(starts, append=len(by_depth)).max(initial=1)) - 1


def _parse(body: bytes | memoryview, colons: int, has_negative_zero: bool) -> Any:
    if not has_negative_zero:
        try:
            # Of a field that is given twice msgspec keeps the last, which leaves a colon unaccounted for.
            if _count_colons(document := msgspec.json.decode(body)) == colons:
                return document
        except (ValueError, RecursionError):
            pass
    text = bytes(body)
    try:
        return json.loads(text, cls=_StandardDecoder)
    except json.JSONDecodeError as error:
        hint = _hint(error.doc[error.pos : error.pos + 1], text)
        raise MalformedBody(f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}{hint}") from None
    except UnicodeDecodeError as error:
        reason = f"the body is not valid {error.encoding.upper()} at byte {error.start}"
        raise MalformedBody(f"{reason}{_hint('', text)}") from None
    except RecursionError:
        raise MalformedBody("the JSON nests too deeply") from None


def _count_colons(part: Any) -> int:
    """How many its text has, at least. A long list that begins as a tensor's values do is passed over."""
    if type(part) is dict:
        return len(part) + "".join(part).count(":") + sum(map(_count_colons, part.values()))
    if type(part) is not list:
        return part.count(":") if type(part) is str else 0
    first: Any = part
    size = 1
    while type(first) is list and first:
        first, size = first[0], size * len(first)
    return 0 if size > _FEW and type(first) is not dict else sum(map(_count_colons, part))


def _as_map(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise MalformedBody(f"the field {quote(name)} is given twice in one JSON map; keep one")
    return fields


class _StandardDecoder(json.JSONDecoder):
    """Slower than msgspec, but it reads NaN, Infinity and -0, and gives an error's line and column."""

    def __init__(self) -> None:
        super().__init__(
            parse_int=_parse_int,
            parse_float=_parse_float,
            parse_constant=_parse_constant,
            object_pairs_hook=_as_map,  # A call into Python also lets other threads run.
        )

    def decode(self, text: str) -> Any:  # type: ignore[override]
        """Refuses lone surrogates, which the base class lets through and no reply could encode."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise json.JSONDecodeError("half of a surrogate pair", text, error.start) from None
        for escape in _ESCAPE.finditer(text) if "\\u" in text else ():
            if escape["lone"]:
                raise json.JSONDecodeError("half of a surrogate pair", text, escape.start())
        return super().decode(text)


def _hint(found: str, text: bytes) -> str:
    if not text.strip():
        return "; the body is empty"
    if 0x80 <= text[0] <= 0x8F:
        return "; for msgpack, send Content-Type: application/msgpack"
    if found and found in "'\u2018\u2019\u201c\u201d":
        return '; JSON needs straight double quotes (")'
    return "; JSON has no comments" if found in ("/", "#") else ""


def _parse_constant(token: str) -> float:
    """The default does the same, but in C, where millions of them would keep other threads from the GIL."""
    return NON_FINITE[token]


def _parse_int(digits: str) -> int | float | Decimal:
    if len(digits) > 400:
        return Decimal("Infinity")
    return -0.0 if digits == "-0" else int(digits)


def _parse_float(digits: str) -> float | Decimal:
    """A number too large for float64 comes back as a Decimal, so that it is refused rather than read as infinity."""
    value = float(digits)
    return Decimal(value) if math.isinf(value) else value


class _Large(Exception):
    """The document holds arrays that are better encoded in pieces."""


def _encode_array(array: Array) -> bytes:
    """Encodes up to `_PIECE` elements as nested lists."""
    if array.size == 0:
        return b"[]"
    if array.dtype.kind not in "biu":
        with np.errstate(invalid="ignore"):
            array = array.astype(np.float64)
        if not np.isfinite(array).all():
            values = array.astype(object)
            values[np.isnan(array)] = "NaN"
            values[array == np.inf] = "Infinity"
            values[array == -np.inf] = "-Infinity"
            return orjson.dumps(values.tolist())
    if array.size < _FEW:
        return orjson.dumps(array.tolist())
    plain = np.require(clean_bools(array), requirements=["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    return orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)


_encode_whole = msgspec.json.Encoder(enc_hook=lambda array: msgspec.Raw(_encode_array(array))).encode


def encode(document: Any) -> bytes | Iterator[bytes]:
    """Arrays become nested lists. Text takes many times an array's memory, so much of it is encoded lazily."""
    total = 0

    def if_small(array: Array) -> msgspec.Raw:
        nonlocal total
        total += array.size * max(array.ndim - 1, 1)  # An element may have a list of its own on each later axis.
        if array.size > _PIECE or total > _MOST_AT_ONCE:
            raise _Large
        return msgspec.Raw(_encode_array(array))

    try:
        return msgspec.json.encode(document, enc_hook=if_small)
    except _Large:
        return _coalesced(_pieces(document))


def _coalesced(pieces: Iterator[bytes | memoryview]) -> Iterator[bytes]:
    """Joins small pieces, such as keys and brackets, since each write to the socket has a fixed cost."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        size += len(piece)
        if size >= _PIECE:
            yield b"".join(waiting)
            waiting, size = [], 0
    if waiting:
        yield b"".join(waiting)


def _pieces(document: Any) -> Iterator[bytes | memoryview]:
    if isinstance(document, dict) and document:
        for index, (key, value) in enumerate(document.items()):
            yield (b"," if index else b"{") + _encode_whole(key) + b":"
            yield from _pieces(value)
        yield b"}"
    elif isinstance(document, np.ndarray) and document.size > _PIECE >= document[0].size:
        rows = _PIECE // document[0].size
        for start in range(0, len(document), rows):
            yield b"," if start else b"["
            yield memoryview(_encode_array(document[start : start + rows]))[1:-1]
        yield b"]"
    elif (isinstance(document, list) and document) or (isinstance(document, np.ndarray) and document.size > _PIECE):
        for index, item in enumerate(document):
            yield b"," if index else b"["
            yield from _pieces(item)
        yield b"]"
    else:
        yield _encode_whole(document)
