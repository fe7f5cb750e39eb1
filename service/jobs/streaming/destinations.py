"""Publishing a result at a `uri`: a Zarr array if that ends in .zarr, and else a .npy file.

It is written beside its destination, under a name of this attempt's own, and moved there at the end,
so it appears whole or not at all. S3 cannot move a folder; there a Zarr array's metadata goes last.
"""

import errno
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorops.ops.planning.regions import index_of
from tensorops.schemas.codecs import Buffer, npy
from tensorops.schemas.errors import Conflict, InvalidTensor, NotFound
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import raw_bytes
from tensorops.service.jobs.storage import (
    Roots,
    StoragePath,
    make_folder,
    require_headroom,
    users_storage,
    write_synced,
)
from tensorops.service.jobs.streaming.sources import (
    ZARR_CHUNK_KEY,
    ZARR_METADATA,
    Source,
    open_source,
    pieces_of,
    raw_pieces_of,
    zarr_store,
)
from tensorops.service.store.files import sync

_OWN_CHUNK_KEY = re.compile(r"c(/[0-9]+)*")
# Besides chunks and attributes: what an interrupted write or a file browser leaves, and S3's markers of folders.
_ARRAY_DATA = re.compile(rf"{ZARR_CHUNK_KEY.pattern}|\.zattrs|.*\.partial|(.*/)?(\.DS_Store)?")
_NODE_METADATA = (*ZARR_METADATA, ".zgroup")


class Destination(NamedTuple):
    uri: str
    path: StoragePath
    overwrite: bool
    resumed: bool = False
    """Whether an earlier attempt of the same item began to write here."""

    @classmethod
    def of(cls, uri: str, overwrite: bool, roots: Roots) -> "Destination":
        return cls(uri, roots.resolve(uri), overwrite)

    @property
    def is_zarr(self) -> bool:
        return self.uri.rstrip("/").lower().endswith(".zarr")

    def require_free(self) -> None:
        """Nothing may be there; or, to be overwritten, only an array of the kind that suits the name."""
        url = self.path.url
        with users_storage(self.uri):
            if self.path.is_local and not next(above for above in Path(url).parents if above.exists()).is_dir():
                raise NotADirectoryError
            if not self.path.fs.exists(url):
                return
            is_unfinished = self.is_zarr and self._is_unfinished_zarr()
            is_array = is_unfinished or (self._is_zarr_array() if self.is_zarr else self._is_npy_file())
        if not is_array:
            kind = "single Zarr array" if self.is_zarr else ".npy file"
            raise Conflict(f"{quote(self.uri)} exists and is not a {kind}, so it is never replaced")
        if not (self.overwrite or (is_unfinished and self.resumed)):
            raise Conflict(f'{quote(self.uri)} exists; to replace it, add "overwrite": true')

    def holds(self, source: Source, roots: Roots) -> bool:
        """Whether exactly this result is there already."""
        try:
            found = open_source(self.uri, roots, TRUSTED)
            return (found.dtype, found.shape) == (source.dtype, source.shape) and all(
                bytes(raw_bytes(found.read(box))) == bytes(raw_bytes(source.read(box))) for box in pieces_of(source)
            )
        except (NotFound, InvalidTensor):
            return False

    def publish(self, source: Source, owner: str, attempt: int, claim: Callable[[], None]) -> None:
        """`owner` names the item. `claim` is called before anything is changed there, and raises if it must not be."""
        self.require_free()

        def claimed() -> None:
            self.require_free()
            claim()

        with users_storage(self.uri):
            try:
                if self.path.is_local:
                    self._publish_locally(source, owner, attempt, claimed)
                elif self.is_zarr:
                    self._publish_zarr_remotely(source, claim)
                else:
                    size = math.prod(source.shape) * source.dtype.itemsize
                    self.path.upload(_npy_pieces(source, claimed), size, replace=self.overwrite)
            except OSError as error:
                # Without `overwrite` the last step fails if someone else has just got there. S3 servers say EINVAL too.
                if isinstance(error, FileExistsError) or error.errno in (errno.ENOTEMPTY, errno.EINVAL):
                    self._replace(resumed=False).require_free()
                raise

    def _publish_locally(self, source: Source, owner: str, attempt: int, claim: Callable[[], None]) -> None:
        path = Path(self.path.url)
        make_folder(path.parent)
        for earlier in range(attempt):
            shutil.rmtree(path.with_name(f".{owner}.{earlier}.partial"), ignore_errors=True)
        folder = path.with_name(f".{owner}.{attempt}.partial")
        folder.mkdir()
        try:
            new = folder / "new"
            if self.is_zarr:
                _write_zarr(source, zarr_store(StoragePath(str(new))), lambda nbytes: require_headroom(folder, nbytes))
                for each in (*new.rglob("*"), new):
                    sync(each)
            else:
                write_synced(new, _npy_pieces(source, lambda: None))
            claim()
            if self.is_zarr and self.overwrite and path.exists():
                path.rename(folder / "old")
            if self.is_zarr or self.overwrite:
                new.replace(path)  # A folder never replaces one that has anything in it.
            else:
                os.link(new, path)
            sync(path.parent)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish_zarr_remotely(self, source: Source, claim: Callable[[], None]) -> None:
        from zarr.storage import MemoryStore

        claim()
        if self.overwrite:
            for name in ZARR_METADATA:
                (self.path / name).remove()
            self.path.remove()
        elif self.resumed:
            (self.path / "c").remove()
        held: dict[str, Any] = {}

        def upload(key: str) -> None:
            if not self.overwrite and any(self.path.fs.exists((self.path / name).url) for name in _NODE_METADATA):
                raise FileExistsError
            (self.path / key).upload([held.pop(key).to_bytes()], replace=self.overwrite)

        def upload_chunks(_: int = 0) -> None:
            for key in [key for key in held if key not in ZARR_METADATA]:
                upload(key)

        _write_zarr(source, MemoryStore(held), upload_chunks)
        upload_chunks()
        claim()
        upload("zarr.json")

    def _is_npy_file(self) -> bool:
        """By its name or its first bytes. An empty file counts too, since replacing it loses nothing."""
        info = self.path.fs.info(self.path.url)
        is_named = self.uri.lower().endswith(".npy")
        return info["type"] == "file" and (
            is_named or not info["size"] or self.path.read(0, len(npy.MAGIC)) == npy.MAGIC
        )

    def _is_zarr_array(self) -> bool:
        """Not a group, which in format 3 has a zarr.json as well, and with nothing inside but its own files."""
        others = {name for name in self.path.files() if not _ARRAY_DATA.fullmatch(name)}
        if not others or not others <= set(ZARR_METADATA):
            return False
        if "zarr.json" not in others:
            return True
        file = self.path / "zarr.json"
        try:
            return bool(file.fs.isfile(file.url) and json.loads(file.read())["node_type"] == "array")
        except (ValueError, TypeError, KeyError, RecursionError):
            return False

    def _is_unfinished_zarr(self) -> bool:
        """In S3, chunks without metadata are an array that is being written, or whose writer was killed."""
        return not self.path.is_local and all(map(_OWN_CHUNK_KEY.fullmatch, self.path.files()))


def _npy_pieces(source: Source, at_end: Callable[[], None]) -> Iterator[Buffer]:
    yield npy.header(source.dtype, source.shape)
    yield from raw_pieces_of(source)
    at_end()


def _write_zarr(source: Source, store: Any, before_each: Callable[[int], None]) -> None:
    """`before_each` gets the size of the chunk that comes next."""
    import zarr

    chunks = next((tuple(map(len, box)) for box in pieces_of(source)), tuple(max(size, 1) for size in source.shape))
    # A chunk that equals the fill value would be left out, and -0.0 equals 0.
    array = zarr.create_array(
        store, shape=source.shape, dtype=source.dtype.numpy, chunks=chunks, config={"write_empty_chunks": True}
    )
    for box in pieces_of(source):
        chunk = source.read(box)
        before_each(chunk.nbytes)
        array[index_of(box)] = chunk
