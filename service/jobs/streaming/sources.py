"""Tensors that are read a box at a time."""

import bisect
import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.tiling import Tiling
from tensorops.ops.planning.regions import Box, index_of, shape_of, whole
from tensorops.schemas.codecs import npy
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor, LimitExceeded, MalformedBody, TensorOpsError
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.messages import about, clip, quote
from tensorops.schemas.tensors import Shape, Tensor, clean_bools, raw_bytes
from tensorops.service.jobs.failures import InputChanged, is_transient
from tensorops.service.jobs.storage import Roots, StoragePath, is_storage_error, own_storage, users_storage
from tensorops.service.store.files import read_or_map

_PIECE_BYTES = 16 * MIB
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
    block_shape = None
    fingerprint = ""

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
        with own_storage() if self.uri is None else users_storage(self.uri):
            if self.path.is_local:
                payload = memoryview(read_or_map(Path(self.path.url)))[layout.offset : layout.offset + layout.nbytes]
                layout.require_length(len(payload))
                part = layout.view(payload)[index_of(box) or ...]
            elif layout.fortran_order:
                part = self._fetch(box[::-1], layout.shape[::-1]).T
            else:
                part = self._fetch(box or (range(1),), layout.shape or (1,)).reshape(shape_of(box))
        return _native(part)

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
            runs = self.path.fs.cat_ranges([self.path.url] * len(batch), starts, [start + length for start in starts])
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
    path: StoragePath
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
        with users_storage(self.uri), _decoding(f"a chunk of the Zarr array {quote(self.uri)} is damaged"):
            return _native(np.asarray(self.array[index_of(box)]))


@dataclass(frozen=True)
class Chunks:
    """A stage's result: a grid of boxes, each in the files that one or more tasks wrote."""

    dtype: DType
    edges: Sequence[Sequence[int]]
    """For each axis, where the boxes start, and where the last one ends."""
    files: Sequence[Sequence[StoragePath]]
    """For each box in row-major order, the files of its partial results."""
    bytes_before: int = 0
    """For each element of a box, what the values that come before this one in a file take."""
    how: str = "add"
    block_shape = None
    fingerprint = ""

    @cached_property
    def shape(self) -> Shape:
        return tuple(edges[-1] for edges in self.edges)

    def read(self, box: Box) -> Array:
        out = np.empty(shape_of(box), self.dtype.numpy)
        touched = [
            range(bisect.bisect_right(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
            for edges, span in zip(self.edges, box, strict=True)
        ]
        for cell in itertools.product(*touched) if out.size else ():
            held = tuple(range(edges[n], edges[n + 1]) for edges, n in zip(self.edges, cell, strict=True))
            common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, box, strict=True))
            if 0 not in shape_of(common):
                number = np.ravel_multi_index(cell, [len(edges) - 1 for edges in self.edges]) if cell else 0
                out[index_of(common, box)] = self._combined(self.files[int(number)], held, common)
        return out

    def _combined(self, files: Sequence[StoragePath], held: Box, wanted: Box) -> Array:
        layout = Layout(self.dtype.numpy, shape_of(held), self.bytes_before * math.prod(shape_of(held)))
        within = tuple(range(part.start, part.stop) for part in index_of(wanted, held))
        with np.errstate(all="ignore"):
            return reduce(partial(combined, self.how), (RawFile(file, layout).read(within) for file in files))


def combined(how: str, total: Array, part: Array) -> Array:
    """Combines two partial results of a reduction. Floats are added up in float64."""
    return np.asarray(
        getattr(np, how)(total, part, dtype=np.float64 if how == "add" and part.dtype.kind == "f" else None)
    )


def pieces_of(source: Source) -> Iterator[Box]:
    """Boxes that cover the source in row-major order."""
    if not source.shape:
        yield ()
    elif 0 not in source.shape:
        tiling = Tiling.of(source.shape, _PIECE_BYTES // source.dtype.itemsize)
        for tile in map(tiling.tile, range(tiling.total)):
            checkpoint()
            yield (*(range(part.start, part.stop) for part in tile), *whole(source.shape[len(tile) :]))


def read_whole(source: Source) -> Array:
    """Reads it all. A caller's file is copied, since it can be written to and a result could be a view of it."""
    array = source.read(whole(source.shape))
    return array.copy("K") if isinstance(source, RawFile) and source.uri is not None and source.path.is_local else array


def raw_pieces_of(source: Source) -> Iterator[memoryview]:
    return (raw_bytes(source.read(box)) for box in pieces_of(source))


@contextmanager
def unchanged(sources: Iterable[Source]) -> Iterator[None]:
    """Raise `InputChanged` at the end if a caller's file is not as it was opened. That explains any other error too."""

    def verify() -> None:
        for source in sources:
            if isinstance(source, RawFile | Zarr) and source.uri is not None:
                path = source.path
                with users_storage(source.uri):
                    now = _digest(path.files()) if isinstance(source, Zarr) else _fingerprint(path.fs.info(path.url))
                if now != source.fingerprint:
                    raise InputChanged(f"{quote(source.uri)} changed while it was being read")

    try:
        yield
    except TensorOpsError as error:
        if not is_transient(error):
            verify()
        raise
    verify()


def open_source(uri: str, roots: Roots, limits: Limits) -> Source:
    path = roots.resolve(uri)
    with users_storage(uri), about(quote(uri)):
        info = path.fs.info(path.url)
        if info["type"] == "directory":
            roots.require_no_escaping_links(path, uri)
            return _open_zarr(path, uri, limits)
        if info["type"] != "file":
            raise InvalidTensor("this is not an ordinary file")
        try:
            layout = npy.read_layout(
                path.read(0, min(npy.LONGEST_HEADER, info["size"])) if info["size"] else b"", limits
            )
        except MalformedBody as error:
            raise InvalidTensor(error.detail) from None
        layout.require_length(info["size"] - layout.offset)
        return RawFile(path, layout, _fingerprint(info), uri)


def _open_zarr(path: StoragePath, uri: str, limits: Limits) -> Zarr:
    import zarr

    if not any(path.fs.exists((path / name).url) for name in ZARR_METADATA):
        raise InvalidTensor("this folder is not a Zarr array; for a group, name one array inside it")
    files = path.files()  # before anything is read, so that any later change shows
    for name, info in files.items():
        # Reading a pipe or a device may never end.
        if info["type"] != "file" and path.is_local and not Path(path.url, name).is_file():
            raise InvalidTensor(f"{quote(name)} in it is not an ordinary file")
        if not info["size"] and ZARR_CHUNK_KEY.fullmatch(name):  # Zarr would read an empty shard as the fill value.
            raise InvalidTensor(f"its chunk {quote(name)} is damaged: the file is empty")
    with _decoding("its Zarr metadata cannot be read"):
        array = zarr.open(zarr_store(path, read_only=True), mode="r")
        if not isinstance(array, zarr.Array):
            raise InvalidTensor("this folder is a Zarr group; name one array inside it")
        dtype, chunks = np.dtype(array.dtype), tuple(array.chunks)
    if dtype.kind not in "biuf":
        raise InvalidTensor(f"its elements are {clip(dtype)}, and not real numbers or bools")
    DType.of(dtype)
    if array.size and min(chunks, default=1) < 1:
        raise InvalidTensor("its Zarr metadata gives its chunks a size of 0")
    check_shape(tuple(array.shape), limits)
    # Format 2 may name any codec of numcodecs, and one of those unpickles.
    codecs = [*(getattr(array.metadata, "filters", None) or ()), getattr(array.metadata, "compressor", None)]
    if any(getattr(codec, "codec_id", "") == "pickle" for codec in codecs):
        raise InvalidTensor("the Zarr array holds pickled data, which is never read")
    limits.enforce("max_result_bytes", math.prod(chunks) * dtype.itemsize, "one chunk of it takes {} bytes")
    return Zarr(array, path, uri, _digest(files))


@contextmanager
def _decoding(problem: str) -> Iterator[None]:
    """Reports any error but a storage error as bad data, since Zarr and each of its codecs raise their own types."""
    try:
        yield
    except MemoryError:
        raise LimitExceeded(f"{problem}, or too large for memory") from None
    except Exception as error:
        if isinstance(error, TensorOpsError) or is_storage_error(error):
            raise
        raise InvalidTensor(f"{problem} ({type(error).__name__})") from None


def zarr_store(path: StoragePath, *, read_only: bool = False) -> Any:
    from zarr.storage import FsspecStore, LocalStore

    if path.is_local:
        return LocalStore(path.url, read_only=read_only)
    return FsspecStore.from_url(path.url, read_only=read_only)


def _fingerprint(info: dict[str, Any]) -> str:
    # `created` is a file's ctime, which moves even if a writer keeps the size and sets mtime back.
    return repr([info.get(field) for field in ("size", "mtime", "created", "ETag", "LastModified")])


def _digest(files: dict[str, dict[str, Any]]) -> str:
    return hashlib.sha256(repr(sorted((name, _fingerprint(info)) for name, info in files.items())).encode()).hexdigest()


def _native(array: Array) -> Array:
    return clean_bools(Tensor.of(array).values)
