"""multipart/form-data: a call with one part for each input, a model with one for each of its files, or a diff."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from python_multipart.multipart import Field, FormParser, parse_options_header

from tensorops.ops.diffing.files import Filed, filed_in
from tensorops.schemas.codecs import JSON, npy, tensor_files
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
    text_bytes = sum(len(content) for _, content, _ in parts if not tensor_files.NPY.is_file(content))
    limits.enforce("max_text_bytes", text_bytes, "the parts that are not .npy files have {} bytes")
    by_name: dict[str, list[Any]] = {}
    for name, content, _ in parts:
        with about(f"part {quote(name)}"):
            read = npy.decode if tensor_files.find_format(content) else JSON.decode
            by_name.setdefault(name, []).append(read(memoryview(content), limits))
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
    files = {part.name: part.content for part in parts}
    if "model" not in files or len(files) < len(parts):
        raise InvalidRequest(
            "send one part named model, and one for each external data file, named as the model names it"
        )
    return files.pop("model"), files


def decode_diff(content_type: str, body: bytes | memoryview, limits: Limits) -> tuple[Any, dict[str, list[Filed]]]:
    """The part `spec`, and the tensors in the files of the parts `input` and `observed`."""
    spec: Any = {}
    filed: dict[str, list[Filed]] = {"input": [], "observed": []}
    for name, content, filename in _parts(body, content_type, limits.enforce_program_nodes):
        with about(f"the file {quote(filename)}" if filename else f"part {quote(name)}"):
            if name in filed:
                filed[name] += filed_in(filename, content, limits)
                nbytes = sum(each.tensor.nbytes for side in filed.values() for each in side)
                limits.enforce("max_body_bytes", nbytes, "the files unpack to {} bytes")
            elif name == "spec" and not spec:
                limits.enforce("max_text_bytes", len(content), "it has {} bytes")
                spec = JSON.decode(memoryview(content), limits)
            else:
                raise InvalidRequest("send files as parts named input or observed, and the rest as one part named spec")
    return spec, filed


class _Part(NamedTuple):
    name: str
    content: bytes
    filename: str


def _parts(body: bytes | memoryview, content_type: str, limit: Callable[[int], None]) -> list[_Part]:
    parts: list[_Part] = []
    ended = []

    def add(part: Any) -> None:
        content: Any = part.value if isinstance(part, Field) else part.file_object.getvalue()
        names = (part.field_name, getattr(part, "file_name", None) or b"")
        name, filename = (each.decode(errors="replace").replace("%22", '"') for each in names)  # as HTML escapes it
        parts.append(_Part(name, content, filename))
        limit(len(parts))

    with contextlib.suppress(ValueError):  # The parser's errors quote the body.
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        parser = FormParser(MEDIA_TYPE, add, add, lambda: ended.append(True), boundary, config=_NEVER_ON_DISK)
        for start in range(0, len(body), MIB):
            parser.write(bytes(body[start : start + MIB]))
    if not ended or not all(part.name for part in parts):
        raise MalformedBody(
            "the multipart body is damaged or cut short, a part has no name, or the Content-Type names no boundary"
        )
    return parts
