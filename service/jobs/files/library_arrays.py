"""An array that a library decodes, as a source: in a local file, in S3, or in memory."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorops.ops.cancellation import check_cancelled, require_no_deadline
from tensorops.ops.labels.axes import Coordinates, Grid
from tensorops.ops.machine import usable_memory
from tensorops.ops.planning.regions import Box, index_of, shape_of, whole
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.codecs.tensor_files import Format, LibraryFormat
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor, LimitExceeded
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, quote_path
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files import cf
from tensorops.service.jobs.files.decoders import (
    Answer,
    Decoder,
    Header,
    StoredCoordinate,
    read_coordinate,
    read_header,
    read_part,
)
from tensorops.service.jobs.files.isolation import run_isolated
from tensorops.service.jobs.files.roots import users_storage
from tensorops.service.jobs.files.seekable import File, Ranges
from tensorops.service.jobs.files.sources import InMemory, Source, native, read_whole
from tensorops.service.store.files.paths import StoragePath

_BYTES_PER_BLOCK = 256  # Finding a block may take as long as decoding so many.


class LibraryFile(NamedTuple):
    decoder: Decoder
    content: StoragePath | Buffer
    size: int
    is_isolated: bool
    """Whether it is decoded in another process, as a fragile format always is."""
    uri: str = ""

    def run(self, task: Callable[[Stored, Limits], Answer], nbytes: int = 0) -> Answer:
        check_cancelled()
        with users_storage(self.uri):
            if self.is_isolated or self.decoder.form.is_fragile:
                return run_isolated(self.decoder, task, self._file, nbytes)
            return self.decoder.run(task, self._file)

    def pieces(self) -> Generator[Array, None, None]:
        """Those of a `Stored` that has them, decoded in this process."""
        with users_storage(self.uri), about(quote_path(self.uri)), self.decoder.open(self._file) as stored:
            assert stored.pieces
            yield from stored.pieces()

    @property
    def _file(self) -> File:
        content = self.content
        return content.url if isinstance(content, StoragePath) and content.is_local else Ranges(self.size, self._fetch)

    def without_labels(self) -> "LibraryFile":
        selection = self.decoder.selection._replace(is_labelled=False)
        return self._replace(decoder=self.decoder._replace(selection=selection))

    def _fetch(self, start: int, stop: int) -> Buffer:
        content = self.content
        return content.read(start, stop) if isinstance(content, StoragePath) else memoryview(content)[start:stop]


@dataclass(frozen=True)
class LibraryArray:
    file: LibraryFile
    header: Header
    fingerprint: str = ""

    @property
    def dtype(self) -> DType:
        return self.header.dtype

    @property
    def shape(self) -> Shape:
        return self.header.shape

    @property
    def block_shape(self) -> Shape:
        return self.header.block_shape

    def read(self, box: Box) -> Array:
        with about(quote_path(self.file.uri)):
            return self.decode(box)

    def decode(self, box: Box) -> Array:
        if 0 in shape_of(box):
            return np.empty(shape_of(box), self.dtype.numpy)
        blocks = math.prod(-(-len(span) // block) for span, block in zip(box, self.block_shape, strict=True))
        nbytes = blocks * (math.prod(self.block_shape) * self.dtype.itemsize + _BYTES_PER_BLOCK)
        part = native(self.file.without_labels().run(partial(read_part, index_of(box)), nbytes))
        if (part.dtype, part.shape) != (self.dtype.numpy, shape_of(box)):
            raise InvalidTensor("its data does not have the dtype and shape that its header gave")
        return part

    def dimensions(self, known: Mapping[str, StoredCoordinate | None]) -> list[tuple[str, Grid] | None]:
        """Coordinates that are not `known` are read when they are needed."""

        def coordinates(path: str, size: int) -> Coordinates | None:
            with about(quote_path(self.file.uri)):
                task = partial(read_coordinate, path)
                found = known[path] if path in known else self.file.run(task, size * _BYTES_PER_BLOCK)
                return found and cf.coordinates_of(*found)

        def named(path: str, size: int) -> tuple[str, Grid]:
            grid = Grid((self.file.content, path, size), size, partial(coordinates, path, size))
            return path.rpartition("/")[2], grid

        axes = zip(self.header.dimensions, self.shape, strict=True)
        return [named(path, size) if path else None for path, size in axes]


def as_one_block_if_over(source: Source, most_bytes: int) -> Source:
    """One that has pieces is better unpacked once, than have a large block decoded from its start by each task."""
    if not (isinstance(source, LibraryArray) and source.header.has_pieces):
        return source
    is_over = math.prod(source.block_shape) * source.dtype.itemsize > most_bytes
    return replace(source, header=source.header._replace(block_shape=source.shape)) if is_over else source


def decoded_pieces(source: Source) -> Generator[Array, None, None]:
    """All of it in row-major order, with each block decoded once."""
    if not (isinstance(source, LibraryArray) and source.header.has_pieces):
        yield read_whole(source)
        return
    with closing(source.file.pieces()) as pieces:
        for piece in pieces:
            check_cancelled()
            yield piece


def decoder_of(form: LibraryFormat, selection: Selection, limits: Limits) -> Decoder:
    """The limits may be all the settings, of which no more than this goes to other processes."""
    return Decoder(form, selection, Limits(**{name: getattr(limits, name) for name in Limits.model_fields}))


def read_content(
    form: Format | LibraryFormat,
    content: Buffer,
    selection: Selection,
    limits: Limits,
    reserve: Callable[[int], None] | None = None,
) -> Array:
    """One array of a file that is in memory, decoded as a job's would be.

    A server gives `reserve`, which is told what memory a library is about to fill. It then runs in another process.
    """
    selection.require_among(form.options, form.title)
    if not (isinstance(form, Format) and form.layout_of):
        require_no_deadline()
    if isinstance(form, Format):
        name = selection.choose_one(form.names(content))
        return form.decode(content, limits, [name])[name]
    file = LibraryFile(decoder_of(form, selection, limits), content, len(content), reserve is not None)
    raw = LibraryArray(file, file.run(read_header))
    source, _ = cf.decoded(raw, raw.header.attributes)
    limits.enforce("max_body_bytes", nbytes := math.prod(raw.shape) * source.dtype.itemsize, "it decodes to {} bytes")
    if reserve:
        reserve(2 * nbytes)
    elif 2 * nbytes > usable_memory():
        raise LimitExceeded(f"it decodes to {nbytes:,} bytes, over half of this machine's memory; a job can stream it")
    return cf.decoded(InMemory(raw.decode(whole(raw.shape))), raw.header.attributes)[0].read(whole(raw.shape))
