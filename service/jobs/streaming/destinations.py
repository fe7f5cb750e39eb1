"""Publishing a result at a `uri`: a Zarr array if that ends in .zarr, and else a .npy file.

It is written beside its destination, under a name of this attempt's own, and moved there at the end,
so it appears whole or not at all. S3 cannot move a folder; there a Zarr array's metadata goes last.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorops.ops.planning.regions import index_of
from tensorops.schemas.codecs import Buffer, npy
from tensorops.schemas.errors import Conflict
from tensorops.schemas.messages import quote
from tensorops.service.jobs.storage import Place, Roots, make_folder, users_storage, write_synced
from tensorops.service.jobs.streaming.sources import ZARR_METADATA, Source, pieces_of, raw_pieces_of, zarr_store
from tensorops.service.store.files import sync


class Destination(NamedTuple):
    uri: str
    place: Place
    overwrite: bool

    @classmethod
    def of(cls, uri: str, overwrite: bool, roots: Roots) -> "Destination":
        return cls(uri, roots.resolve(uri), overwrite)

    @property
    def is_zarr(self) -> bool:
        return self.uri.rstrip("/").lower().endswith(".zarr")

    def require_free(self) -> None:
        """Nothing may be there; or, to be overwritten, only a file or a Zarr array, as suits the name."""
        fs, url = self.place.fs, self.place.url
        with users_storage(self.uri):
            if self.place.is_local and not next(above for above in Path(url).parents if above.exists()).is_dir():
                raise NotADirectoryError
            if self.is_zarr:
                is_ours = any(fs.isfile((self.place / name).url) for name in ZARR_METADATA)
                # In S3, chunks without metadata are what an attempt that was killed has left.
                is_taken = is_ours or (fs.exists(url) and (self.place.is_local or not self._holds_only_chunks()))
            else:
                is_ours, is_taken = fs.isfile(url), fs.exists(url)
        if is_taken and not is_ours:
            kind = "Zarr array" if self.is_zarr else "file"
            raise Conflict(f"{quote(self.uri)} exists and is not a {kind}, so it is never replaced")
        if is_taken and not self.overwrite:
            raise Conflict(f'{quote(self.uri)} exists; to replace it, add "overwrite": true')

    def publish(self, source: Source, owner: str, attempt: int, claim: Callable[[], None]) -> None:
        """`owner` names the item. `claim` is called before anything is changed there, and raises if it must not be."""
        self.require_free()

        def claimed() -> None:
            self.require_free()
            claim()

        with users_storage(self.uri):
            if self.place.is_local:
                self._publish_locally(source, owner, attempt, claimed)
            elif self.is_zarr:
                self._publish_zarr_remotely(source, claimed)
            else:
                self.place.write(_npy_pieces(source, claimed))

    def _publish_locally(self, source: Source, owner: str, attempt: int, claim: Callable[[], None]) -> None:
        path = Path(self.place.url)
        make_folder(path.parent)
        for earlier in range(attempt):
            shutil.rmtree(path.with_name(f".{owner}.{earlier}.partial"), ignore_errors=True)
        folder = path.with_name(f".{owner}.{attempt}.partial")
        folder.mkdir()
        try:
            new = folder / "new"
            if self.is_zarr:
                _write_zarr(source, zarr_store(Place(str(new))))
                for each in (*new.rglob("*"), new):
                    sync(each)
            else:
                write_synced(new, _npy_pieces(source, lambda: None))
            claim()
            if self.is_zarr and path.exists():
                path.rename(folder / "old")
            if self.is_zarr or self.overwrite:
                new.replace(path)
            else:
                try:
                    os.link(new, path)  # Unlike a rename, this fails if someone else has just got there.
                except FileExistsError:
                    self.require_free()
                    raise
            sync(path.parent)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish_zarr_remotely(self, source: Source, claim: Callable[[], None]) -> None:
        from zarr.storage import MemoryStore

        claim()
        for name in ZARR_METADATA:
            (self.place / name).remove()
        self.place.remove()
        held: dict[str, Any] = {}

        def upload_chunks() -> None:
            for key in [key for key in held if key not in ZARR_METADATA]:
                (self.place / key).write([held.pop(key).to_bytes()])

        _write_zarr(source, MemoryStore(held), upload_chunks)
        claim()
        (self.place / "zarr.json").write([held["zarr.json"].to_bytes()])

    def _holds_only_chunks(self) -> bool:
        return self.place.listing().keys() == {"c"}


def _npy_pieces(source: Source, at_end: Callable[[], None]) -> Iterator[Buffer]:
    yield npy.header(source.dtype, source.shape)
    yield from raw_pieces_of(source)
    at_end()


def _write_zarr(source: Source, store: Any, after_each: Callable[[], None] = lambda: None) -> None:
    import zarr

    chunks = next((tuple(map(len, box)) for box in pieces_of(source)), tuple(max(size, 1) for size in source.shape))
    # A chunk that equals the fill value would be left out, and -0.0 equals 0.
    array = zarr.create_array(
        store, shape=source.shape, dtype=source.dtype.numpy, chunks=chunks, config={"write_empty_chunks": True}
    )
    for box in pieces_of(source):
        array[index_of(box)] = source.read(box)
        after_each()
