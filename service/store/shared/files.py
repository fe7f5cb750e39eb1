"""A shared store's files. Small ones are in the database and large ones in the object store, and none ever changes.

The data folder's `cache/` has those that were used last. A copy is checked as it arrives, so a crash cannot leave half.
"""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tensorops.ops.cancellation import check_cancelled, uninterrupted
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB
from tensorops.service.store import checksums
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.database import Database, storage_errors
from tensorops.service.store.files import WORTH_MAPPING, Files, NewFile
from tensorops.service.store.paths import StoragePath, own_storage

_ORPHAN_AGE = 86400  # seconds; no change takes so long between making its file and committing
_TRIM_SECONDS = 5
_LEAST_ROOM = 4 * KIB  # that a file takes on a disk


class SharedFiles(Files):
    def __init__(self, database: Database, object_store: str, cache_bytes: int, tag: str) -> None:
        """`tag` tells its objects from those of another store with the same prefix."""
        super().__init__(database, "cache")
        self._remote, self._cache_bytes = StoragePath.of(object_store) / "files", cache_bytes
        self._unwanted: list[str] = []
        self._trimmed, self._tag = 0.0, tag

    def create(self, size: int = 0) -> NewFile:
        return NewFile(self.folder, size, self._tag)

    def sync(self, files: Sequence[NewFile]) -> None:
        for file in files:
            if file.size >= WORTH_MAPPING and not file.is_synced:
                with own_storage(), file.path.open("rb") as content:
                    (self._remote / file.name).write(iter(partial(content.read, checksums.SEGMENT), b""), file.size)
                file.is_synced = True
                self._trim()

    def record(self, connection: sqlite3.Connection, file: NewFile) -> None:
        super().record(connection, file)
        if file.size < WORTH_MAPPING:
            connection.execute("UPDATE checksums SET content = ? WHERE file = ?", (file.path.read_bytes(), file.name))

    def path(self, name: str, size: int) -> Path:
        path = self.folder / name
        while True:
            with contextlib.suppress(FileNotFoundError):
                os.utime(path)  # which keeps it in the cache
                return path
            self._fetch(name, size)

    def content(self, name: str, size: int) -> Buffer:
        try:
            return super().content(name, size)
        except Damaged:  # It may be only this copy.
            self.distrust(name)
            return super().content(name, size)

    def distrust(self, name: str) -> None:
        super().distrust(name)
        (self.folder / name).unlink(missing_ok=True)

    def remove(self, names: Iterable[str]) -> None:
        """The object store is asked later, so that no reply waits for it."""
        for name in names:
            with contextlib.suppress(OSError):
                is_small = (self.folder / name).stat().st_size < WORTH_MAPPING
                (self.folder / name).unlink()
                if is_small:
                    continue
            self._unwanted.append(name)

    def require_reachable(self) -> None:
        super().require_reachable()
        if not self._remote.is_local:
            with own_storage():
                self._remote.require_listable()

    def tidy(self) -> None:
        if time.monotonic() > self._trimmed + _TRIM_SECONDS:
            self._trim()
        unwanted, self._unwanted = self._unwanted, []  # If this fails, the sweep finds them.
        for name in unwanted:
            check_cancelled()
            with own_storage():
                (self._remote / name).remove()

    def sweep(self, in_use: set[str], is_in_use: Callable[[str], bool]) -> None:
        """It leaves the objects alone if the database knows none of them, since it may be the wrong one."""
        super().sweep(in_use, is_in_use)
        with own_storage():
            found = self._remote.listing().keys()
        for name in found - in_use if found & in_use else ():
            if (made := NewFile.time_in(name, self._tag)) and made < time.time() - _ORPHAN_AGE and not is_in_use(name):
                self._unwanted.append(name)

    def _fetch(self, name: str, size: int) -> None:
        """One thread of one worker fetches a file, and goes on even if its caller leaves. The others wait."""
        recorded = checksums.recorded(self._database.query, name, checksums.blocks_in(size))
        if size and not recorded:
            raise FileNotFoundError(name)
        with contextlib.suppress(BlockingIOError), self._database.locked(f"fetch-{name[-2:]}", wait=False):
            if not (self.folder / name).exists():
                with uninterrupted(), self.create(size) as file:
                    file.write(self._original(name, size))
                    if file.sums() != recorded:
                        raise Damaged("its file in the shared store does not match its checksums")
                    with storage_errors():
                        file.path.replace(self.folder / name)
                self._trim()
            return
        check_cancelled()
        time.sleep(0.005)

    def _original(self, name: str, size: int) -> Iterator[Buffer]:
        if size < WORTH_MAPPING:
            rows = self._database.query("SELECT content FROM checksums WHERE file = ?", name)
            if size and not rows:
                raise FileNotFoundError(name)
            yield from (content for (content,) in rows)
            return
        with own_storage(), contextlib.suppress(FileNotFoundError):
            for start in range(0, size, checksums.SEGMENT):
                yield (self._remote / name).read(start, min(start + checksums.SEGMENT, size))
            return
        raise FileNotFoundError(name)

    def _trim(self) -> None:
        """The newest stays, whatever its size, and so does what is being written."""
        self._trimmed, entries = time.monotonic(), []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, max(entry.stat().st_size, _LEAST_ROOM), entry.path))
        excess = sum(size for _, size, _ in entries) - self._cache_bytes
        for _, size, path in sorted(entries)[:-1]:
            if excess <= 0:
                return
            with contextlib.suppress(FileNotFoundError, BlockingIOError), Path(path).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                Path(path).unlink()
                excess -= size
