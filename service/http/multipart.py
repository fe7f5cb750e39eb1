"""multipart/form-data: a call with one part for each input, a model with one for each of its files, or a diff."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

from python_multipart.decoders import Base64Decoder, QuotedPrintableDecoder
from python_multipart.multipart import MultipartParser, parse_options_header

from tensorops.ops.diffing.files import Filed, filed_in
from tensorops.schemas.codecs import JSON, Buffer
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.codecs.tensor_files import Format, LibraryFormat, format_of
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, MalformedBody
from tensorops.schemas.inputs import FileOptions
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import about, quote, validate

MEDIA_TYPE = "multipart/form-data"

_DAMAGED = "the multipart body is damaged or cut short, a part has no name, or the Content-Type names no boundary"
_REMEDY = 'name one in the part spec, as in {"inputs": {"x": {"array": NAME}}}'
_ENCODING = b"content-transfer-encoding"
_DECODERS: dict[bytes, Any] = {b"base64": Base64Decoder, b"quoted-printable": QuotedPrintableDecoder}

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its warnings quote the body; our error says enough.


ReadFile: TypeAlias = Callable[[Format | LibraryFormat, Buffer, Selection, Limits], Array]


def decode(content_type: str, read_file: ReadFile, body: bytes | memoryview, limits: Limits) -> dict[str, Any]:
    """The same document as a JSON body would give. A part is a file of arrays, or else JSON, such as a bare scalar.

    Each input's part is named after it, and `spec` has the rest of the request, with any options for those files.
    """
    parts = _parts(
        body, content_type, lambda count: limits.enforce("max_nodes", count, "the body has at least {} parts")
    )
    forms = [format_of(part.content) for part in parts]
    text_bytes = sum(len(part.content) for part, form in zip(parts, forms, strict=True) if not form)
    limits.enforce("max_text_bytes", text_bytes, "the parts that are not files of arrays have {} bytes")
    with about("part 'spec'"):
        document, *more = [JSON.decode(part.content, limits) for part in parts if part.name == "spec"] or [{}]
    if more or type(document) is not dict or type(inputs := document.get("inputs", {})) is not dict:
        raise InvalidRequest("there may be one part named spec: a JSON map, in which any inputs go by name")
    by_name, nbytes = dict[str, list[Any]](), 0
    for (name, content, _), form in (
        (part, form) for part, form in zip(parts, forms, strict=True) if part.name != "spec"
    ):
        given = inputs.get(name, {})
        if name in inputs and not (form and type(given) is dict and given.keys() <= FileOptions.model_fields.keys()):
            raise InvalidRequest(f"the input {quote(name)} is both a part and in spec")
        with about(f"part {quote(name)}"):
            if form:
                options = validate(FileOptions, given)
                read = read_file(form, memoryview(content), Selection(options.array, options.mode, _REMEDY), limits)
                limits.enforce("max_body_bytes", nbytes := nbytes + read.nbytes, "the files unpack to {} bytes")
            by_name.setdefault(name, []).append(read if form else JSON.decode(memoryview(content), limits))
    # Parts that share a name make up a variadic operand.
    return {
        **document,
        "inputs": inputs | {name: each[0] if len(each) == 1 else each for name, each in by_name.items()},
    }


def decode_diff(
    content_type: str, body: bytes | memoryview, limits: Limits
) -> tuple[Any, dict[str, list[list[Filed]]]]:
    """The part `spec`, and the tensors in each file of the parts `input`, `sample` and `observed`."""
    spec: Any = {}
    filed: dict[str, list[list[Filed]]] = {"input": [], "sample": [], "observed": []}
    nbytes = 0
    for name, content, filename in _parts(body, content_type, limits.enforce_program_nodes):
        with about(f"the file {quote(filename)}" if filename else f"part {quote(name)}"):
            if name in filed:
                filed[name].append(filed_in(filename, content, limits))
                nbytes += sum(each.tensor.nbytes for each in filed[name][-1])
                limits.enforce("max_body_bytes", nbytes, "the files unpack to {} bytes")
            elif name == "spec" and not spec:
                limits.enforce("max_text_bytes", len(content), "it has {} bytes")
                spec = JSON.decode(memoryview(content), limits)
            else:
                raise InvalidRequest("send files as parts named input, sample or observed, and the rest as one, spec")
    return spec, filed


class _Part(NamedTuple):
    name: str
    content: bytes
    filename: str


def _parts(body: bytes | memoryview, content_type: str, limit: Callable[[int], None]) -> list[_Part]:
    begun: list[tuple[str, io.BytesIO, str]] = []

    def begin(name: str, filename: str) -> io.BytesIO:
        begun.append((name, content := io.BytesIO(), filename))
        limit(len(begun))
        return content

    form = FormReader(content_type, begin)
    form.write(body)
    form.finish()
    return [_Part(name, content.getvalue(), filename) for name, content, filename in begun]


class Writer(Protocol):
    def write(self, data: bytes, /) -> object: ...


class FormReader:
    """Takes a body in pieces. `begin` is given each part's name and file name, and says where its content goes."""

    def __init__(self, content_type: str, begin: Callable[[str, str], Writer]) -> None:
        self._begin, self._has_ended = begin, False
        self._field, self._value = bytearray(), bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._writer: Writer = io.BytesIO()
        callbacks: Any = {
            "on_header_field": lambda data, start, stop: self._field.extend(data[start:stop]),
            "on_header_value": lambda data, start, stop: self._value.extend(data[start:stop]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_part,
            "on_part_data": lambda data, start, stop: self._writer.write(data[start:stop]),
            "on_part_end": self._end_part,
            "on_end": self._end,
        }
        with _parser_errors():
            if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
                raise MalformedBody(_DAMAGED)
            self._parser = MultipartParser(boundary, callbacks)

    def write(self, piece: bytes | memoryview) -> None:
        with _parser_errors():
            for start in range(0, len(piece), MIB):
                if not self._has_ended:
                    self._parser.write(bytes(piece[start : start + MIB]))

    def finish(self) -> None:
        if not self._has_ended:
            raise MalformedBody(_DAMAGED)

    def _end_header(self) -> None:
        self._headers[bytes(self._field.lower())] = bytes(self._value.strip())
        self._field, self._value = bytearray(), bytearray()

    def _begin_part(self) -> None:
        headers, self._headers = self._headers, {}
        options = parse_options_header(headers.get(b"content-disposition"))[1]
        names = (options.get(each, b"") for each in (b"name", b"filename"))
        name, filename = (each.decode(errors="replace").replace("%22", '"') for each in names)  # as HTML escapes it
        if not name:
            raise MalformedBody(_DAMAGED)
        writer, decoder = self._begin(name, filename), _DECODERS.get(headers.get(_ENCODING, b"").lower())
        self._writer = decoder(writer) if decoder else writer

    def _end_part(self) -> None:
        if isinstance(self._writer, Base64Decoder | QuotedPrintableDecoder):
            self._writer.finalize()

    def _end(self) -> None:
        self._has_ended = True


@contextlib.contextmanager
def _parser_errors() -> Iterator[None]:
    try:
        yield
    except ValueError:  # Its text quotes the body.
        raise MalformedBody(_DAMAGED) from None
