"""A program's files as the body of a request. They are read from disk as they are sent, and again for a retry."""

import mmap
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from tensorops.schemas import program_files
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import quote

_PIECE = 2 * MIB
_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "\\\\"})  # in the name of a form's part


class File:
    """It is open only while it is read, since a model may have thousands."""

    def __init__(self, path: Path) -> None:
        self._path, self._status = path, path.stat()

    def __len__(self) -> int:
        return self._status.st_size

    def __iter__(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            for start in range(0, len(self), _PIECE):
                piece, status = file.read(size := min(_PIECE, len(self) - start)), os.fstat(file.fileno())
                if (len(piece), status.st_size, status.st_mtime_ns) != (size, len(self), self._status.st_mtime_ns):
                    raise InvalidRequest(f"the file {quote(self._path.name)} changed while it was being sent")
                yield piece


Part: TypeAlias = Buffer | File


def read(parts: Iterable[Part]) -> Iterator[Buffer]:
    for part in parts:
        yield from part if isinstance(part, File) else [part]


def body_of(path: Path) -> tuple[list[Part], str]:
    """Its parts and its media type. A model with external data is multipart."""
    model: Part
    if path.is_file() and len(model := File(path)):
        with path.open("rb") as file:
            content: Buffer = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    else:  # Neither a pipe nor an empty file can be mapped.
        model = content = path.read_bytes()
    media_type, external = program_files.describe(path, content)
    return _form(model, external) if external else ([model], media_type)


def _form(model: Part, external: Mapping[str, Path]) -> tuple[list[Part], str]:
    boundary, parts = secrets.token_hex(16), list[Part]()
    for name, content in [("model", model), *((name, File(path)) for name, path in external.items())]:
        disposition = f'Content-Disposition: form-data; name="{name.translate(_ESCAPES)}"; filename="upload"'
        parts += f"--{boundary}\r\n{disposition}\r\n\r\n".encode(), content, b"\r\n"
    return [*parts, f"--{boundary}--\r\n".encode()], f"multipart/form-data; boundary={boundary}"
