"""multipart/form-data: one part for each input, named after it, and the rest of the request as JSON in `spec`."""

import logging
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tensorops.schemas.codecs import JSON, npy
from tensorops.schemas.errors import InvalidRequest, MalformedBody
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, quote

MEDIA_TYPE = "multipart/form-data"

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its warnings quote the body; our error says enough.


def decode(body: bytes | memoryview, content_type: str, limits: Limits) -> dict[str, Any]:
    """The same document as a JSON body would give. A part is a .npy file, or else JSON, such as a bare scalar."""
    parts = _split(body, content_type, limits)
    text_bytes = sum(len(content) for _, content in parts if content[:6] != npy.MAGIC)
    limits.enforce("max_text_bytes", text_bytes, "the parts that are not .npy files have {} bytes")
    by_name: dict[str, list[Any]] = {}
    for name, content in parts:
        with about(f"part {quote(name)}"):
            is_file = content[:6] == npy.MAGIC or content[:2] == b"PK"
            by_name.setdefault(name, []).append((npy.decode if is_file else JSON.decode)(memoryview(content), limits))
    document, *more = by_name.pop("spec", [{}])
    if more or type(document) is not dict or type(inputs := document.get("inputs", {})) is not dict:
        raise InvalidRequest("there may be one part named spec: a JSON map, in which any inputs go by name")
    if repeated := inputs.keys() & by_name.keys():
        raise InvalidRequest(f"the input {quote(min(repeated))} is both a part and in spec")
    # Parts that share a name make up a variadic operand.
    return {
        **document,
        "inputs": inputs | {name: each[0] if len(each) == 1 else each for name, each in by_name.items()},
    }


def _split(body: bytes | memoryview, content_type: str, limits: Limits) -> list[tuple[str, bytearray]]:
    parts: list[tuple[bytearray, bytearray]] = []  # each one's header lines, and its content
    ended = []

    def begin() -> None:
        parts.append((bytearray(), bytearray()))
        limits.enforce("max_nodes", len(parts), "the body has at least {} parts")

    def into(slot: int) -> Any:
        return lambda data, start, end: parts[-1][slot].extend(memoryview(data)[start:end])

    callbacks: Any = {
        "on_part_begin": begin,
        "on_header_field": into(0),
        "on_header_value": into(0),
        "on_header_end": lambda: parts[-1][0].extend(b"\n"),
        "on_part_data": into(1),
        "on_end": lambda: ended.append(True),
    }
    try:
        parser = MultipartParser(parse_options_header(content_type)[1][b"boundary"], callbacks)
        for start in range(0, len(body), 2**20):
            parser.write(bytes(body[start : start + 2**20]))
    except (FormParserError, KeyError, ValueError):
        ended.clear()
    if not ended:
        raise MalformedBody("the multipart body is damaged or cut short, or its Content-Type names no boundary")
    return [(_name_in(headers), content) for headers, content in parts]


def _name_in(headers: bytearray) -> str:
    for line in bytes(headers).split(b"\n"):
        if line.lower().startswith(b"content-disposition") and (name := parse_options_header(line)[1].get(b"name")):
            return name.decode(errors="replace")
    raise MalformedBody("a part has no name")
