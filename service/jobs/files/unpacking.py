"""Sources that can only be decoded from their start. An item that streams has them unpacked to its disk first."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.planning.regions import Box
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.tensors import Shape, raw_bytes
from tensorops.service.jobs.files.library_arrays import LibraryArray
from tensorops.service.jobs.files.sources import RawFile, Source
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath


class Packed(ABC):
    @abstractmethod
    def unpacked(self, work: StoragePath) -> Source: ...


@dataclass(frozen=True)
class LargeBlocks(Packed):
    """An array whose blocks are too large for one task, and would be decoded again for each."""

    array: LibraryArray
    block_shape = None

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def fingerprint(self) -> str:
        return self.array.fingerprint

    def read(self, box: Box) -> Array:
        return self.array.read(box)

    def unpacked(self, work: StoragePath) -> Source:
        file = self.array.file
        identity = (file.content, file.decoder.selection, self.fingerprint)
        with closing(file.pieces()) as pieces:
            return unpack(identity, map(raw_bytes, pieces), Layout(self.dtype.numpy, self.shape, 0), work)


def in_smaller_blocks(source: Source, most_bytes: int) -> Source:
    """If its own are larger than that, and can be decoded a little at a time."""
    if not (isinstance(source, LibraryArray) and source.header.has_pieces):
        return source
    return LargeBlocks(source) if math.prod(source.block_shape) * source.dtype.itemsize > most_bytes else source


def unpack(identity: object, pieces: Iterable[Buffer], layout: Layout, work: StoragePath) -> RawFile:
    """Unless an earlier attempt has done so for the same `identity`."""

    def checked() -> Iterator[Buffer]:
        for piece in pieces:
            check_cancelled()
            yield piece

    file = work / f"unpacked-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    with storage_errors():
        if not file.exists():
            file.write(checked(), layout.nbytes)
    return RawFile(file, layout._replace(offset=0))
