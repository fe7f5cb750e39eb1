"""Blobs that several hosts share: large ones in the object store, if there is one, and the others in the database.

None ever changes. The folder is a cache of those that were used last, whose copies are checked as they arrive.
An object is in the table `garbage` from before it is uploaded until it is committed, and again once it is no longer
used. So whatever is interrupted, no object is orphaned, and nothing is ever deleted for being in a listing.
"""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.files import WORTH_MAPPING
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import Unavailable
from tensorops.schemas.limits import KIB, MIB
from tensorops.service.settings import Settings
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.blobs.local import Blobs, Missing, NewBlob, Recorded, unless_locked
from tensorops.service.store.database.base import Database, Transaction
from tensorops.service.store.files import s3
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.locks import locked
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.waiting import in_background, result_of

_PART = 16 * MIB
_LEAST_ROOM = 4 * KIB  # that a file takes on a disk
_TRIM_SECONDS = 5
_BETWEEN_DELETIONS = 10  # seconds
_AFTER_AN_UPLOAD = 3
"""Deletions. An object store that hung may yet finish an upload that was given up."""
_ANNOUNCE = f"""INSERT INTO tensorops_garbage VALUES ($1, $2, {_AFTER_AN_UPLOAD}, FALSE)
    ON CONFLICT (name) DO UPDATE SET due = $2"""


class Expired(Unavailable):
    """Something was left for so long that it was taken for abandoned."""


class RemoteBlobs(Blobs):
    is_remote = True

    def __init__(self, database: Database, settings: Settings) -> None:
        super().__init__(database, settings.data_dir / "cache")
        self._objects = StoragePath.of(settings.object_store) / "files" if settings.object_store else None
        self._settings, self._trimmed = settings, 0.0
        self._given_up: list[str] = []
        self._fetching: dict[str, Future[None]] = {}

    def persist(self, blobs: Iterable[NewBlob | None]) -> None:
        for blob in blobs:
            if blob and not blob.is_persisted and self._objects and blob.size >= WORTH_MAPPING:
                blob.is_persisted = True
                with storage_errors():
                    (self._objects / blob.name).write(self._announcing(blob), blob.size)
                self._trim()

    def add(self, transaction: Transaction, blob: NewBlob) -> None:
        if not blob.is_persisted:
            for number, part in enumerate(_parts_of(blob)):
                transaction.query("INSERT INTO tensorops_parts VALUES ($1, $2, $3)", blob.name, number, part)
        elif not transaction.query(
            "DELETE FROM tensorops_garbage WHERE name = $1 AND NOT is_dead RETURNING 1", blob.name
        ):
            raise Expired("an upload waited so long for its commit that it was deleted; nothing was changed")

    def drop(self, transaction: Transaction, name: str) -> None:
        if not transaction.query("DELETE FROM tensorops_parts WHERE blob = $1 RETURNING 1", name):
            transaction.query("INSERT INTO tensorops_garbage VALUES ($1, 0, 1, TRUE)", name)

    def path(self, name: str) -> Path:
        while True:
            with suppress(FileNotFoundError):
                os.utime(path := self.folder / name)  # which keeps it in the cache
                return path
            if (recorded := self.recorded(name)).size < WORTH_MAPPING:
                self._fetch(name, recorded)
                continue
            with self._lock:  # It goes on if its caller leaves, so that one too large for a deadline still arrives.
                self._fetching = {other: future for other, future in self._fetching.items() if not future.done()}
                future = self._fetching.get(name) or in_background(partial(self._fetch_once, name, recorded))
                self._fetching[name] = future
            result_of(future, "a download from the shared store")

    def location(self, name: str) -> StoragePath | None:
        is_in_rows = self._database.query("SELECT 1 FROM tensorops_parts WHERE blob = $1 AND number = 0", name)
        return None if is_in_rows or not self._objects else self._objects / name

    def content(self, name: str) -> Buffer:
        try:
            return super().content(name)
        except Damaged:  # It may be only this copy.
            self.distrust(name)
            return super().content(name)

    def distrust(self, name: str) -> None:
        super().distrust(name)
        self.remove([name])

    def require_reachable(self) -> None:
        super().require_reachable()
        if self._objects and not self._objects.is_local:
            with storage_errors():
                s3.require_listable(self._objects.url)

    def tidy(self) -> None:
        """Trims the cache, and deletes the objects that are due."""
        if time.monotonic() > self._trimmed + _TRIM_SECONDS:
            self._trim()
        database, due = self._database, "SELECT name FROM tensorops_garbage WHERE due <= $1"
        while self._given_up:
            database.execute("UPDATE tensorops_garbage SET due = 0 WHERE name = $1", self._given_up[-1])
            self._given_up.pop()
        take = f"""UPDATE tensorops_garbage SET is_dead = TRUE, due = $1 + {_BETWEEN_DELETIONS}
            WHERE name IN ({due} LIMIT 64 {database.skip_locked}) RETURNING name, deletions"""
        while self._objects and database.query(f"{due} LIMIT 1", time.time()):
            if not (taken := database.execute(take, time.time())):
                return
            for name, deletions in taken:
                with storage_errors():
                    path = self._objects / name
                    Path(path.url).unlink(missing_ok=True) if path.is_local else s3.call("rm_file", path.url)
                done = (
                    "UPDATE tensorops_garbage SET deletions = deletions - 1"
                    if deletions > 1
                    else "DELETE FROM tensorops_garbage"
                )
                database.execute(f"{done} WHERE name = $1", name, is_durable=False)

    def _close(self, blob: NewBlob) -> None:
        if blob.is_persisted and not blob.is_committed:
            self._given_up.insert(0, blob.name)
        blob.close()

    def _announcing(self, blob: NewBlob) -> Iterator[bytes]:
        for part in _parts_of(blob):
            self._database.execute(_ANNOUNCE, blob.name, time.time() + self._settings.orphan_age, is_durable=False)
            yield part

    def _fetch_once(self, name: str, recorded: Recorded) -> None:
        """For all the workers of a server."""
        with locked(lock := self.folder / f"{name}.lock", "another worker"):
            try:
                if not (self.folder / name).exists():
                    self._fetch(name, recorded)
            finally:
                lock.unlink(missing_ok=True)
        self._trim()

    def _fetch(self, name: str, recorded: Recorded) -> None:
        with self.create(recorded.size) as copy:
            copy.write(self._original(name, recorded.size))
            if copy.sums() != recorded.sums.tobytes():
                raise Damaged("its file in the shared store does not match its checksums")
            copy.path.replace(self.folder / name)

    def _original(self, name: str, size: int) -> Iterator[Buffer]:
        location = self.location(name) if size >= WORTH_MAPPING else None
        for number, start in enumerate(range(0, size, _PART)):
            part = "SELECT content FROM tensorops_parts WHERE blob = $1 AND number = $2"
            stop = min(start + _PART, size)
            try:
                yield location.read(start, stop) if location else self._database.query(part, name, number)[0][0]
            except (FileNotFoundError, IndexError):
                raise Missing from None

    def _trim(self) -> None:
        """The newest stays, whatever its size, and so does what is being written."""
        self._trimmed, entries = time.monotonic(), []
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):
                entries.append(((found := path.stat()).st_mtime, max(found.st_size, _LEAST_ROOM), path))
        excess = sum(size for _, size, _ in entries) - self._settings.store_cache_bytes
        for _, size, path in sorted(entries)[:-1]:
            if excess <= 0:
                return
            with unless_locked(path) as is_free:
                if is_free:
                    path.unlink(missing_ok=True)
                    excess -= size


def _parts_of(blob: NewBlob) -> Iterator[bytes]:
    """Its file may be longer by now, since mapping a tensor makes room for the rows that were appended."""
    with storage_errors(), blob.path.open("rb") as file:
        for start in range(0, blob.size, _PART):
            check_cancelled()
            yield file.read(min(_PART, blob.size - start))
