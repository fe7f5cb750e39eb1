"""The files of a data folder. Their names are random, so nothing that a caller sends ever becomes part of a path."""

import contextlib
import fcntl
import mmap
import os
import re
import secrets
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

from cachetools import LRUCache

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB
from tensorops.service.store import checksums
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.database import Database, storage_errors
from tensorops.service.store.private import PRIVATE_FOLDER, open_private

WORTH_MAPPING = 256 * KIB
_MOST_VERIFIED = 100_000
_ALL = sys.maxsize
_AT_ONCE = 64 * KIB
"""Linux caches a file in units as large as its writes, up to 2 MiB, and changing a row would dirty a whole one."""


class NewFile:
    """A file being written. Its lock tells the sweeper that it is no orphan. On closing, it is removed unless kept."""

    def __init__(self, folder: Path, size: int, tag: str = "") -> None:
        self.kept = self.is_synced = False
        self._written = checksums.Running()
        with storage_errors():
            while True:
                self.path = folder / f"{int(time.time()):010x}{tag}{secrets.token_hex(11)[len(tag) :]}"
                self._file = open_private(self.path, "x+b")
                fcntl.flock(self._file, fcntl.LOCK_EX)
                if self.path.exists():  # The sweeper may have come between the two calls.
                    break
                self._file.close()
            try:
                if size > WORTH_MAPPING and hasattr(os, "posix_fallocate"):  # so that a full disk shows at once
                    os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError:
                self.close()
                raise

    @staticmethod
    def time_in(name: str, tag: str) -> int | None:
        """When a file of this name was made, if it was made with this tag."""
        return int(name[:10], 16) if re.fullmatch(r"[0-9a-f]{32}", name) and name.startswith(tag, 10) else None

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def size(self) -> int:
        return self._written.size

    def write(self, pieces: Iterable[Buffer]) -> None:
        with storage_errors():
            for piece in pieces:
                rest = memoryview(piece)
                while rest:
                    check_cancelled()
                    count = self._file.write(rest[:_AT_ONCE])
                    self._written.add(rest[:count])
                    rest = rest[count:]

    def edit(self, size: int, change: Callable[[memoryview], None]) -> None:
        """Change what was written, grown to this size, in the page cache. So it needs no memory of that size."""
        with storage_errors():
            self._file.truncate(size)
            content = memoryview(mmap.mmap(self._file.fileno(), size))
        change(content)
        self._written = checksums.Running()
        for start in range(0, size, checksums.SEGMENT):
            check_cancelled()
            self._written.add(content[start : start + checksums.SEGMENT])

    def sums(self) -> checksums.Sums:
        return self._written.sums()

    def sync(self) -> None:
        if not self.is_synced:
            with storage_errors():
                os.fsync(self._file.fileno())
        self.is_synced = True

    def close(self) -> None:
        if not self.kept:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Files:
    def __init__(self, database: Database, subfolder: str = "files") -> None:
        self.folder, self._database = database.folder / subfolder, database
        with storage_errors():
            self.folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        self._verified: LRUCache[str, int] = LRUCache(_MOST_VERIFIED)  # how many of each file's segments
        self._small: LRUCache[str, int] = LRUCache(_MOST_VERIFIED // 10)  # the checksum of all that passed
        self._lock = threading.Lock()

    def create(self, size: int = 0) -> NewFile:
        return NewFile(self.folder, size)

    def sync(self, files: Sequence[NewFile]) -> None:
        """Make new files, and their names, survive a power cut."""
        if files and self._database.sync:
            for file in files:
                file.sync()
            sync(self.folder)

    def record(self, connection: sqlite3.Connection, file: NewFile) -> None:
        """In the transaction that first refers to it."""
        checksums.record(connection, file.name, file.sums())

    def path(self, name: str, size: int) -> Path:
        return self.folder / name

    def require_reachable(self) -> None:
        with storage_errors():
            self.folder.stat()

    def tidy(self) -> None:
        """A folder's own files need nothing."""

    def content(self, name: str, size: int) -> Buffer:
        """The bytes of a file that never changes. They stay readable after it is removed."""
        content = read_or_map(self.path(name, size))
        if len(content) != size:
            raise Damaged(f"its file has {len(content):,} bytes, not {size:,}")
        # A small file is read anew each time, so it is checked each time.
        whole = checksums.of(content) if size < WORTH_MAPPING else None
        with self._lock:
            is_known = whole is not None and self._small.get(name) == whole
        for segment in () if is_known else self.unverified(name, size):
            self.verify(name, content, segment)
        if whole is not None:
            with self._lock:
                self._small[name] = whole
        return content

    def body(self, row: sqlite3.Row) -> Buffer:
        """What a row holds, in itself or in its file."""
        if row["file"] is None:
            return checksums.require_intact(row["body"], row["checksum"])
        return self.content(row["file"], row["file_bytes"] or (self.folder / row["file"]).stat().st_size)

    def is_verified(self, name: str) -> bool:
        with self._lock:
            return self._verified.get(name) == _ALL

    def unverified(self, name: str, size: int) -> range:
        """The segments that this process has yet to check."""
        with self._lock:
            return checksums.segments_in(size)[self._verified.get(name, 0) :]

    def verify(self, name: str, content: Buffer, segment: int) -> None:
        """Hold a segment to its checksums. Those before it have passed."""
        blocks = checksums.blocks_in(len(content), segment)
        recorded = checksums.recorded(self._database.query, name, blocks[:1])
        checksums.require_equal(checksums.of_blocks(content, blocks), recorded)
        if len(content) >= WORTH_MAPPING:
            is_last = segment == checksums.segments_in(len(content))[-1]
            with self._lock:  # What a checkpoint adds later comes from patches, which were checked too.
                self._verified[name] = _ALL if is_last else segment + 1

    def distrust(self, name: str) -> None:
        with self._lock:
            self._verified.pop(name, None)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # The sweeper tries again.
                (self.folder / name).unlink()

    def sweep(self, in_use: set[str], is_in_use: Callable[[str], bool]) -> None:
        """Remove what a crash left: files that nothing refers to and nobody is writing."""
        for path in self.folder.iterdir():
            if path.name not in in_use:
                with contextlib.suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not is_in_use(path.name):  # Its writer may have committed since `in_use` was read.
                        path.unlink()


def release(connection: sqlite3.Connection, rows: Iterable[sqlite3.Row]) -> list[str]:
    """Delete what belongs to the files of deleted rows. Gives the files to remove after the commit."""
    names = [row["file"] for row in rows if row["file"]]
    for name in names:  # It grows by the files of a tensor's patches.
        patches = connection.execute("DELETE FROM patches WHERE base = ? RETURNING file", (name,))
        names += [row["file"] for row in patches.fetchall() if row["file"]]
        connection.execute("DELETE FROM checksums WHERE file = ?", (name,))
    return names


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_or_map(path: Path) -> Buffer:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < WORTH_MAPPING:
            return file.readall()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
