"""Tensors that are read a box at a time."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tensorops.ops.cancellation import Abandoned, check_cancelled
from tensorops.ops.files import read_or_map
from tensorops.ops.ir.tiling import Tiling
from tensorops.ops.planning.regions import Box, index_of, shape_of, whole
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor, LimitExceeded, TensorOpsError
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Shape, Tensor, clean_bools, raw_bytes
from tensorops.service.jobs.files.roots import users_storage
from tensorops.service.store.files import s3
from tensorops.service.store.files.errors import is_storage_error, storage_errors
from tensorops.service.store.files.paths import StoragePath

_PIECE_BYTES = 16 * MIB
_MOST_CHUNKS_AT_ONCE = 256
_SHORTEST_REQUEST = 64 * KIB  # Below this, a remote read spends its time on the round trip.
_LONGEST_DETOUR = 16 * MIB
_REQUESTS_AT_ONCE = 32 * MIB

ZARR_METADATA = ("zarr.json", ".zarray")
ZARR_CHUNK_KEY = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


class Source(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def block_shape(self) -> Shape | None:
        """The shape of the blocks that it can only be read in, if any."""

    @property
    def fingerprint(self) -> str:
        """Changes if the contents may have, so that chunks made from other contents are not used."""

    def read(self, box: Box) -> Array: ...


@dataclass(frozen=True)
class InMemory:
    """A tensor that is in memory already."""

    array: Array
    fingerprint: str = ""
    block_shape = None

    @property
    def dtype(self) -> DType:
        return DType.of(self.array.dtype)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def read(self, box: Box) -> Array:
        return self.array[index_of(box) or ...]


@dataclass(frozen=True)
class RawFile:
    """An uncompressed array in a file. A local file is mapped, so reading it takes no memory of ours."""

    path: StoragePath
    layout: Layout
    fingerprint: str = ""
    uri: str | None = None
    """The caller's name for it, or `None` for a file of the service's own."""
    block_shape = None

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def read(self, box: Box) -> Array:
        layout = self.layout
        with storage_errors() if self.uri is None else users_storage(self.uri):
            if self.path.is_local:
                payload = memoryview(read_or_map(Path(self.path.url)))[layout.offset : layout.offset + layout.nbytes]
                layout.require_length(len(payload))
                part = layout.view(payload)[index_of(box) or ...]
            elif layout.fortran_order:
                part = self._fetch(box[::-1], layout.shape[::-1]).T
            else:
                part = self._fetch(box or (range(1),), layout.shape or (1,)).reshape(shape_of(box))
        return native(part)

    def _fetch(self, box: Box, shape: Shape) -> Array:
        """One request for each position on the leading axes, covering the box on one axis and all of the later ones."""
        stored, out = self.layout.stored, np.empty(shape_of(box), self.layout.stored)
        steps = [math.prod(shape[axis + 1 :]) * stored.itemsize for axis in range(len(shape))]
        axis = max((axis for axis, span in enumerate(box) if len(span) < shape[axis]), default=0)
        while (
            axis
            and len(box[axis]) * steps[axis] < _SHORTEST_REQUEST
            and len(box[axis - 1]) * steps[axis - 1] <= _LONGEST_DETOUR
        ):
            axis -= 1
        length = len(box[axis]) * steps[axis]
        positions = itertools.product(*box[:axis]) if out.size else iter(())
        while batch := list(itertools.islice(positions, min(max(_REQUESTS_AT_ONCE // max(length, 1), 1), 64))):
            starts = [
                self.layout.offset + sum(map(int.__mul__, (*position, box[axis].start), steps)) for position in batch
            ]
            runs = s3.call("cat_ranges", [self.path.url] * len(batch), starts, [start + length for start in starts])
            for position, run in zip(batch, runs, strict=True):
                if isinstance(run, Exception):
                    raise run
                if len(run) != length:
                    raise InvalidTensor("the file was cut short while it was being read")
                covering = np.frombuffer(run, stored).reshape(len(box[axis]), *shape[axis + 1 :])
                target = tuple(at - span.start for at, span in zip(position, box, strict=False))
                out[target] = covering[(slice(None), *index_of(box[axis + 1 :]))]
        return out


@dataclass(frozen=True)
class Zarr:
    array: Any
    uri: str
    fingerprint: str

    @property
    def dtype(self) -> DType:
        return DType.of(self.array.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def block_shape(self) -> Shape:
        return tuple(self.array.chunks)

    def read(self, box: Box) -> Array:
        if 0 in shape_of(box):
            return np.empty(shape_of(box), self.dtype.numpy)
        with users_storage(self.uri), decoding(f"a chunk of the Zarr array {quote(self.uri)} is damaged"):
            return native(np.asarray(self.array[index_of(box)]))


def is_one_block(source: Source) -> bool:
    """Whether reading any of it decodes all of it, as with a photograph."""
    return source.block_shape == source.shape


def pieces_of(source: Source) -> Iterator[Box]:
    """Boxes that cover the source in row-major order."""
    if not source.shape:
        yield ()
    elif 0 not in source.shape:
        tiling = Tiling.of(source.shape, _PIECE_BYTES // source.dtype.itemsize)
        for tile in map(tiling.tile, range(tiling.total)):
            check_cancelled()
            yield (*(range(part.start, part.stop) for part in tile), *whole(source.shape[len(tile) :]))


def runs_of_chunks(shape: Shape, chunks: Shape, itemsize: int) -> Iterator[Box]:
    """Boxes of whole chunks that cover the shape."""
    if 0 in shape:
        return iter(())
    counts = tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
    most = min(max(_PIECE_BYTES // (math.prod(chunks) * itemsize), 1), _MOST_CHUNKS_AT_ONCE)
    run = Tiling.of(counts, most).tile_shape if shape else ()
    steps = [count * chunk for count, chunk in zip((1,) * (len(shape) - len(run)) + run, chunks, strict=True)]
    spans = (
        [range(at, min(at + step, size)) for at in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return itertools.product(*spans)


def read_whole(source: Source) -> Array:
    """Reads it all. A caller's file is copied, since it can be written to and a result could be a view of it."""
    array = source.read(whole(source.shape))
    return array.copy("K") if isinstance(source, RawFile) and source.uri is not None and source.path.is_local else array


def raw_pieces_of(source: Source) -> Iterator[memoryview]:
    return (raw_bytes(source.read(box)) for box in pieces_of(source))


@contextmanager
def decoding(problem: str) -> Iterator[None]:
    """Reports any error but a storage error as bad data, since Zarr, zipfile and each codec raise their own types."""
    try:
        yield
    except MemoryError:
        raise LimitExceeded(f"{problem}, or too large for memory") from None
    except Exception as error:
        if isinstance(error, TensorOpsError | Abandoned) or is_storage_error(error):
            raise
        raise InvalidTensor(f"{problem} ({type(error).__name__})") from None


def fingerprint_of(info: dict[str, Any]) -> str:
    # `created` is a file's ctime, which moves even if a writer keeps the size and sets mtime back.
    return repr([info.get(field) for field in ("size", "mtime", "created", "ETag", "LastModified")])


def digest_of(files: dict[str, dict[str, Any]]) -> str:
    fingerprints = sorted((name, fingerprint_of(info)) for name, info in files.items())
    return hashlib.sha256(repr(fingerprints).encode()).hexdigest()


def zarr_store(path: StoragePath, *, read_only: bool = False) -> Any:
    from zarr.storage import FsspecStore, LocalStore

    if path.is_local:
        return LocalStore(path.url, read_only=read_only)
    return FsspecStore.from_url(path.url, read_only=read_only)


def native(array: Array) -> Array:
    return clean_bools(Tensor.of(array).values)
