"""multipart/form-data: a call with one part for each input, or a model with one for each of its files."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from python_multipart.multipart import Field, FormParser, parse_options_header

from tensorops.schemas.codecs import JSON, npy
from tensorops.schemas.errors import InvalidRequest, MalformedBody
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import about, quote

MEDIA_TYPE = "multipart/form-data"
_NEVER_ON_DISK = {"MAX_MEMORY_FILE_SIZE": None}

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its warnings quote the body; our error says enough.


def decode(content_type: str, body: bytes | memoryview, limits: Limits) -> dict[str, Any]:
    """The same document as a JSON body would give. A part is a .npy file, or else JSON, such as a bare scalar.

    Each input's part is named after it, and `spec` has the rest of the request.
    """
    parts = _parts(
        body, content_type, lambda count: limits.enforce("max_nodes", count, "the body has at least {} parts")
    )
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


def decode_model(content_type: str, body: bytes | memoryview, limits: Limits) -> tuple[bytes, dict[str, bytes]]:
    """The part `model`, and the others by name."""
    parts = _parts(body, content_type, limits.enforce_program_nodes)
    files = dict(parts)
    if "model" not in files or len(files) < len(parts):
        raise InvalidRequest(
            "send one part named model, and one for each external data file, named as the model names it"
        )
    return files.pop("model"), files


def _parts(body: bytes | memoryview, content_type: str, limit: Callable[[int], None]) -> list[tuple[str, bytes]]:
    """Each part's name and content."""
    parts: list[tuple[str, bytes]] = []
    ended = []

    def add(part: Any) -> None:
        content: Any = part.value if isinstance(part, Field) else part.file_object.getvalue()
        parts.append((part.field_name.decode(errors="replace").replace("%22", '"'), content))  # as HTML escapes it
        limit(len(parts))

    with contextlib.suppress(ValueError):  # The parser's errors quote the body.
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        parser = FormParser(MEDIA_TYPE, add, add, lambda: ended.append(True), boundary, config=_NEVER_ON_DISK)
        for start in range(0, len(body), MIB):
            parser.write(bytes(body[start : start + MIB]))
    if not ended or not all(name for name, _ in parts):
        raise MalformedBody(
            "the multipart body is damaged or cut short, a part has no name, or the Content-Type names no boundary"
        )
    return parts
