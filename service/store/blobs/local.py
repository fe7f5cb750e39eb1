"""Blobs in a folder. Their names are random, so nothing that a caller sends ever becomes part of a path."""

import fcntl
import mmap
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.files import WORTH_MAPPING, read_or_map, sync
from tensorops.schemas import mapped
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB, MIB
from tensorops.service.store.blobs import checksums
from tensorops.service.store.blobs.checksums import BLOCK, Damaged
from tensorops.service.store.database.base import Database, Row, Transaction
from tensorops.service.store.files.disk import make_folder, open_private
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath

LARGEST_IN_ROW = 64 * KIB

_VERIFIED_AT_ONCE = 256 * MIB // BLOCK
_RESIDENT_AT_ONCE = 16 * MIB // BLOCK


class Missing(Damaged):
    """A blob is gone, or has no checksums. Unless its row has gone too, that is damage."""

    def __str__(self) -> str:
        return "its file, or the checksums of that, are missing"


class NewBlob:
    """A blob being written. Its lock tells the sweep that it is no orphan. On closing, it is removed unless kept."""

    def __init__(self, folder: Path, size: int) -> None:
        self.is_kept = self.is_persisted = self.is_committed = False
        self.origin: str | None = None
        """What it is a copy of."""
        self._written = checksums.Running()
        with storage_errors():
            while True:
                self.name = f"{int(time.time()):010x}{secrets.token_hex(11)}"
                self.path = folder / self.name
                self._file = open_private(self.path, "x+b")
                fcntl.flock(self._file, fcntl.LOCK_EX)
                if self.path.exists():  # The sweep may have come between the two calls.
                    break
                self._file.close()
            try:
                if size > WORTH_MAPPING and hasattr(os, "posix_fallocate"):  # so that a full disk shows at once
                    os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError:
                self.close()
                raise

    @property
    def size(self) -> int:
        return self._written.size

    def write(self, pieces: Iterable[Buffer]) -> None:
        """A block at a time. Linux caches a file in units as large as its writes, and a changed row dirties one."""
        with storage_errors():
            for rest in (part for piece in pieces for part in mapped.in_pieces(piece)):
                while rest:
                    check_cancelled()
                    count = self._file.write(rest[: self._written.room])
                    self._written.add(rest[:count])
                    rest = rest[count:]

    def edit(self, size: int, change: Callable[[memoryview], None]) -> None:
        """Changes what was written, grown to this size, in the page cache. So it needs no memory of that size."""
        with storage_errors():
            self._file.truncate(size)
            content = memoryview(mmap.mmap(self._file.fileno(), size))
        change(content)
        self._written = checksums.Running()
        for start in range(0, size, BLOCK):
            check_cancelled()
            self._written.add(content[start : start + BLOCK])

    def sums(self) -> bytes:
        return self._written.sums()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if not self.is_kept:
            self.path.unlink(missing_ok=True)
        self._file.close()


class Recorded(NamedTuple):
    size: int
    sums: Array


class Blobs:
    is_remote = False

    def __init__(self, database: Database, folder: Path, *, sync: bool = True) -> None:
        self.folder, self._database, self._sync = folder, database, sync
        self._verified: LRUCache[str, int] = LRUCache(100_000)  # how many of each large blob's blocks; -1 for all
        self._recorded: LRUCache[str, Recorded] = LRUCache(16 * MIB, lambda each: each.sums.nbytes + KIB)
        self._lock = threading.Lock()
        with storage_errors():
            make_folder(folder)

    @contextmanager
    def create(self, size: int = 0) -> Iterator[NewBlob]:
        blob = NewBlob(self.folder, size)
        try:
            yield blob
        finally:
            self._close(blob)

    def new_body(self, parts: Iterable[Buffer], blobs: ExitStack, largest: int = LARGEST_IN_ROW) -> dict[str, Any]:
        """The columns of a row that keep these bytes: in itself, or in a new blob, which `blobs` will close."""
        if isinstance(parts, list) and sum(map(len, parts)) <= largest:
            return {"blob": None, "checksum": checksums.of(body := b"".join(parts)), "body": body}
        (blob := blobs.enter_context(self.create())).write(parts)
        return {"blob": blob, "checksum": None, "body": None}

    def persist(self, blobs: Iterable[NewBlob | None]) -> None:
        """Makes new blobs survive a power cut. It comes before the transaction, which then waits for nothing else."""
        if (new := [blob for blob in blobs if blob and not blob.is_persisted]) and self._sync:
            with storage_errors():
                for blob in new:
                    blob.sync()
                    blob.is_persisted = True
                sync(self.folder)

    def body(self, row: Row) -> Buffer:
        """What `new_body` was given."""
        if row["blob"]:
            return self.content(row["blob"])
        if not isinstance(body := row["body"], bytes) or checksums.of(body) != row["checksum"]:
            raise Damaged("its row in the database does not match its checksum")
        return body

    def content(self, name: str) -> Buffer:
        """The bytes of a blob that no checkpoint changes. They stay readable after it is removed."""
        with self._lock:
            recorded = self._recorded.get(name)
        recorded = recorded or self.recorded(name)
        with storage_errors():
            try:
                content = read_or_map(self.path(name))
            except FileNotFoundError:
                raise Missing from None
        if len(content) != recorded.size:
            raise Damaged(f"its file has {len(content):,} bytes, not {recorded.size:,}")
        while not self.verify(name, content, recorded.sums, _RESIDENT_AT_ONCE):
            mapped.release(content)
        with self._lock, suppress(ValueError):  # It may be too large for the cache.
            self._recorded[name] = recorded
        return content

    def recorded(self, name: str) -> Recorded:
        for size, sums in self._database.query("SELECT bytes, sums FROM tensorops_blobs WHERE name = $1", name):
            return Recorded(size, np.frombuffer(sums, "<i8", len(sums) // 8))
        raise Missing

    def is_verified(self, name: str) -> bool:
        with self._lock:
            return self._verified.get(name) == -1

    def verify(self, name: str, content: Buffer, sums: Array, most: int = _VERIFIED_AT_ONCE) -> bool:
        """Checks more of a blob, from where this process left off, and tells whether that was the last of it."""
        with self._lock:
            start = self._verified.get(name, 0)
        rest = checksums.blocks_in(len(content))[start:] if start >= 0 else range(0)
        for block in rest[:most]:
            check_cancelled()
            checksums.require_intact(content, sums, [block])
            if len(content) >= WORTH_MAPPING:  # A small blob is read anew each time, and so checked each time.
                with self._lock:  # What a checkpoint adds later comes from patches, which were checked too.
                    self._verified[name] = -1 if block == rest[-1] else block + 1
        return len(rest) <= most

    def distrust(self, name: str) -> None:
        with self._lock:
            self._verified.pop(name, None)

    def path(self, name: str) -> Path:
        return self.folder / name

    def location(self, name: str) -> StoragePath | None:
        """Where the blob stays for as long as it is used, if that is in a file."""
        return StoragePath.of(str(self.folder / name))

    def add(self, transaction: Transaction, blob: NewBlob) -> None:
        """In the transaction that first uses it."""

    def drop(self, transaction: Transaction, name: str) -> None:
        """In the transaction that last uses it."""

    def remove(self, names: Sequence[str]) -> None:
        """After that has been committed."""
        for name in names:
            with suppress(OSError):  # The sweep tries again.
                (self.folder / name).unlink()

    def tidy(self) -> None:
        """What may be left until after the reply."""

    def require_reachable(self) -> None:
        with storage_errors():
            self.folder.stat()

    def sweep(self) -> None:
        """Removes what a crash left: files that are no blob's, and that nobody is writing."""
        self._database.require_intact()  # A file is no orphan just because its row is lost.
        in_use = {name for (name,) in self._database.query("SELECT name FROM tensorops_blobs")}
        with storage_errors():
            for path in (path for path in self.folder.glob("*") if path.name not in in_use and path.is_file()):
                with unless_locked(path) as is_free:  # Its writer may have committed since `in_use` was read.
                    if is_free and not self._database.query("SELECT 1 FROM tensorops_blobs WHERE name = $1", path.name):
                        path.unlink(missing_ok=True)

    def _close(self, blob: NewBlob) -> None:
        blob.close()


@contextmanager
def unless_locked(path: Path) -> Iterator[bool]:
    with ExitStack() as held:
        try:
            fcntl.flock(held.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (FileNotFoundError, BlockingIOError):
            yield False
        else:
            yield True
