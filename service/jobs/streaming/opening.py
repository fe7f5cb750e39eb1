"""Opens what a caller's `uri` names, by its content and not its ending, and tells whether it changes afterwards."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorops.schemas.codecs import npy, npz, safetensors
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, MalformedBody, NotFound, TensorOpsError
from tensorops.schemas.inputs import Location, check_shape
from tensorops.schemas.limits import KIB, TRUSTED, Limits
from tensorops.schemas.messages import about, clip, listing, quote
from tensorops.service.jobs.failures import InputChanged, is_transient
from tensorops.service.jobs.roots import Roots, users_storage
from tensorops.service.jobs.streaming import cf
from tensorops.service.jobs.streaming.archives import open_npz
from tensorops.service.jobs.streaming.sources import (
    ZARR_CHUNK_KEY,
    ZARR_METADATA,
    InMemory,
    RawFile,
    Source,
    Zarr,
    decoding,
    zarr_store,
)
from tensorops.service.jobs.streaming.zarr_groups import arrays_in, is_group
from tensorops.service.store.paths import StoragePath

_HEAD_BYTES = 80 * KIB  # One read gives a header, or all of a small file.


class Opened(NamedTuple):
    source: Source
    uri: str
    path: StoragePath
    is_zarr: bool = False
    warning: str | None = None

    def require_unchanged(self) -> None:
        with users_storage(self.uri):
            now = _digest(self.path.files()) if self.is_zarr else _fingerprint(self.path.info())
        if now != self.source.fingerprint:
            raise InputChanged(f"{quote(self.uri)} changed while it was being read")


@contextmanager
def unchanged(files: Iterable[Opened]) -> Iterator[None]:
    """Raise `InputChanged` at the end if a caller's file is not as it was opened. That explains any other error too."""
    try:
        yield
    except TensorOpsError as error:
        for file in () if is_transient(error) else files:
            file.require_unchanged()
        raise
    for file in files:
        file.require_unchanged()


def open_source(location: Location, roots: Roots, limits: Limits) -> Opened:
    uri = location.uri
    path = roots.resolve(uri)
    with users_storage(uri), about(quote(uri)):
        info = path.info()
        if info["type"] == "directory":
            return _open_zarr(path, location, roots, limits)
        if info["type"] != "file":
            raise InvalidTensor("this is not an ordinary file")
        try:
            return Opened(_open_file(path, info, location, limits), uri, path)
        except MalformedBody as error:
            raise InvalidTensor(error.detail) from None


def _open_file(path: StoragePath, info: dict[str, Any], location: Location, limits: Limits) -> Source:
    size, fingerprint, choose = info["size"], _fingerprint(info), partial(_chosen, location.array)
    head = path.read(0, min(_HEAD_BYTES, size)) if size else b""
    if head.startswith(npz.MAGIC):
        return open_npz(path, location.uri, fingerprint, choose, limits)
    if head.startswith(npy.MAGIC):
        if location.array is not None:
            raise InvalidRequest("a .npy file holds one array, which has no name; drop array", ("array",))
        layout = _npy_layout(head[: npy.header_length(head)])
        check_shape(layout.shape, limits)
        layout.require_length(size - layout.offset)
    elif safetensors.is_file(head):
        head = path.read(0, min(safetensors.LONGEST_HEADER, size)) if size > len(head) else head
        layout = safetensors.layout_of(head, choose(safetensors.names(head)), size, limits)
    else:
        raise InvalidTensor("this is not a .npy, .npz or safetensors file")
    if (end := layout.offset + layout.nbytes) <= len(head):
        return InMemory(layout.array(memoryview(head)[layout.offset : end]), fingerprint)
    return RawFile(path, layout, fingerprint, location.uri)


@lru_cache(64)
def _npy_layout(header: bytes) -> Layout:
    """The files of a folder mostly have one header, and parsing it takes longer than reading a small file."""
    return npy.read_layout(header, TRUSTED)


def _chosen(wanted: str | None, names: Sequence[str]) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return names[0] if wanted is None else wanted
    if wanted is None:
        raise InvalidTensor(f'it holds {listing(map(quote, names))}; name one array inside it with "array"')
    raise NotFound(f"it has no array {quote(wanted)}; it holds {listing(map(quote, names))}", ("array",))


def _open_zarr(path: StoragePath, location: Location, roots: Roots, limits: Limits) -> Opened:
    uri, name = location.uri, location.array
    if name is not None:
        if not is_group(path, roots):
            raise InvalidTensor("this folder is not a Zarr group, so it takes no array", ("array",))
        group, path = path, roots.resolve((path / name).url)
        if not path.exists():
            _chosen(name, arrays_in(group, roots))
        uri = f"{uri.rstrip('/')}/{name}"
    if is_group(path, roots):
        held = listing(map(quote, arrays_in(path, roots)))
        raise InvalidTensor(f'this folder is a Zarr group of {held}; name one array inside it with "array"')
    if not any((path / each).exists() for each in ZARR_METADATA):
        raise InvalidTensor("this folder is not a Zarr array; for a group, name one array inside it")
    roots.require_no_escaping_links(path, uri)
    source = _open_zarr_array(path, uri, limits)
    if location.decode:
        return Opened(cf.decoded(source, cf.attributes_of(source.array)), uri, path, True)
    warning = None
    if location.decode is None and (unapplied := cf.unapplied(source.array)):
        warning = (
            f"The input {quote(uri)} has the CF attributes {listing(unapplied)}, but is read raw; "
            'add "decode": true to apply them, or "decode": false if the raw values are meant.'
        )
    return Opened(source, uri, path, True, warning)


def _open_zarr_array(path: StoragePath, uri: str, limits: Limits) -> Zarr:
    import zarr

    files = path.files()  # before anything is read, so that any later change shows
    for name, info in files.items():
        # Reading a pipe or a device may never end.
        if info["type"] != "file" and path.is_local and not Path(path.url, name).is_file():
            raise InvalidTensor(f"{quote(name)} in it is not an ordinary file")
        if not info["size"] and ZARR_CHUNK_KEY.fullmatch(name):  # Zarr would read an empty shard as the fill value.
            raise InvalidTensor(f"its chunk {quote(name)} is damaged: the file is empty")
    with decoding("its Zarr metadata cannot be read"):
        array = zarr.open_array(zarr_store(path, read_only=True), mode="r")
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
    return Zarr(array, uri, _digest(files))


def _fingerprint(info: dict[str, Any]) -> str:
    # `created` is a file's ctime, which moves even if a writer keeps the size and sets mtime back.
    return repr([info.get(field) for field in ("size", "mtime", "created", "ETag", "LastModified")])


def _digest(files: dict[str, dict[str, Any]]) -> str:
    return hashlib.sha256(repr(sorted((name, _fingerprint(info)) for name, info in files.items())).encode()).hexdigest()
