"""One array of a .npz file, read without the others."""

import struct
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.planning.regions import Box, index_of
from tensorops.schemas.codecs import npy
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files.roots import users_storage
from tensorops.service.jobs.files.sources import RawFile, Source, decoding
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath

_PIECE_BYTES = 16 * MIB
_REQUEST_BYTES = MIB
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field that follow it (APPNOTE 4.3.7)


@dataclass(frozen=True)
class Zipped:
    """Its checksum is of all of it, so it is read from its start, and an item that streams has it `unpacked` first."""

    path: StoragePath
    member: str
    layout: Layout
    fingerprint: str
    uri: str
    start: int | None = None
    """Where in the file its elements lie, if they are not compressed."""
    block_shape = None

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def read(self, box: Box) -> Array:
        content = bytearray()
        for piece in self._pieces():
            content += piece
        return self.layout.array(content)[index_of(box) or ...]

    def unpacked(self, file: StoragePath) -> Source:
        if self.start is not None:
            deque(self._pieces(), maxlen=0)
            return RawFile(self.path, self.layout._replace(offset=self.start), self.fingerprint, self.uri)
        with storage_errors():
            if not file.exists():
                file.write(self._pieces(), self.layout.nbytes)
        return RawFile(file, self.layout._replace(offset=0))

    def _pieces(self) -> Iterator[bytes]:
        with _opened(self.path, self.uri) as archive, archive.open(self.member) as member:
            member.read(self.layout.offset)
            while piece := member.read(_PIECE_BYTES):
                check_cancelled()
                yield piece


def open_npz(
    path: StoragePath, uri: str, fingerprint: str, choose: Callable[[Sequence[str]], str], limits: Limits
) -> Source:
    with _opened(path, uri) as archive:
        if not (names := [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]):
            raise InvalidTensor("this zip file holds no .npy arrays")
        entry = archive.getinfo(f"{choose(names)}.npy")
        with archive.open(entry) as member:
            layout = npy.read_layout(member.read(npy.LONGEST_HEADER), limits)
    layout.require_length(entry.file_size - layout.offset)
    if entry.compress_type != zipfile.ZIP_STORED or entry.file_size <= _PIECE_BYTES:
        return Zipped(path, entry.filename, layout, fingerprint, uri)
    start = entry.header_offset + _LOCAL_HEADER.size
    start += sum(_LOCAL_HEADER.unpack(path.read(entry.header_offset, start)))
    return Zipped(path, entry.filename, layout, fingerprint, uri, start + layout.offset)


@contextmanager
def _opened(path: StoragePath, uri: str) -> Iterator[zipfile.ZipFile]:
    with (
        users_storage(uri),
        decoding(f"the .npz file {quote(uri)} is damaged"),
        path.fs.open(path.url, "rb", block_size=_REQUEST_BYTES) as file,
        zipfile.ZipFile(file) as archive,
    ):
        yield archive
