"""A tensor's bytes, from its file and its patches, checked against their checksums."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs import Buffer
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.database import Database
from tensorops.service.store.files import WORTH_MAPPING, Files
from tensorops.service.store.mappings import Mapping, Mappings
from tensorops.service.store.patches import Patch

CHECKPOINT_LOCK = "checkpoint"
"""A checkpoint holds it. Shared, it keeps every file and its checksums as they are."""
_NOT_PASSED = "SELECT 1 FROM tensors WHERE file = ? AND sealed_version <= ?"
_SEGMENTS_PER_LOCK = 16


class Stored(NamedTuple):
    """Where a version's bytes are. The fields are columns of the table `tensors`."""

    file: str
    file_version: int
    file_bytes: int
    sealed_version: int
    sealed_bytes: int
    log: int

    @classmethod
    def of(cls, row: sqlite3.Row) -> Self:
        return cls(*(row[field] for field in cls._fields))

    @classmethod
    def whole(cls, file: str, version: int, nbytes: int) -> Self:
        return cls(file, version, nbytes, version, nbytes, 0)

    @property
    def takes_patches(self) -> bool:
        """A small file is read rather than mapped, and is cheap to write anew."""
        return self.file_bytes >= WORTH_MAPPING


class Superseded(Exception):
    """A version was replaced, or a checkpoint passed it, between looking it up and opening it."""


class Contents:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files, self._mappings = database, files, Mappings()
        self._logs: dict[str, tuple[int, list[Patch]]] = {}  # by file, a version and the patches that follow it
        self._lock = threading.Lock()

    def read(self, stored: Stored, version: int, nbytes: int, pending: Sequence[Patch] | None) -> Buffer:
        """If the version is not committed yet, `pending` has those of its patches that are not."""
        try:
            if not stored.takes_patches:
                return self._files.content(stored.file, nbytes)
            path = self._files.path(stored.file, stored.file_bytes)
            self.verify(stored.file)
            patches = [*self.log(stored, version - len(pending or ())), *(pending or ())]
            content = self._mappings.lend(path, stored.file_bytes, nbytes, version, patches)
        except FileNotFoundError:
            raise Superseded("its file is missing") from None
        except Damaged as sign:
            if not self._database.is_shared:
                raise
            self._files.distrust(stored.file)  # It may be only this replica's copy.
            raise Superseded(*sign.args) from None
        # A checkpoint seals and then looks for pins, and this pins and then looks for a seal. So one sees the other.
        if (
            pending is None
            and not self._database.is_shared
            and not self._database.query(_NOT_PASSED, stored.file, version)
        ):
            raise Superseded("it is older than its checksums")
        return content.data

    def log(self, stored: Stored, version: int) -> list[Patch]:
        """The patches that take the file to a committed version."""
        start = stored.file_version
        if version == start:
            return []
        with self._lock:
            first, known = self._logs.get(stored.file, (start, []))
            patches = known[start - first : version - first] if first <= start else []
        if (last := start + len(patches)) < version:
            sql = "SELECT * FROM patches WHERE base = ? AND version > ? AND version <= ? ORDER BY version"
            rows = self._database.query(sql, stored.file, last, version)
            if len(rows) < version - last:
                raise Superseded("some of its patches are missing")
            patches += [Patch.decode(self._files.body(row)) for row in rows]
            if not self.remember(stored.file, start, patches):
                with self._lock:
                    self._logs[stored.file] = start, patches.copy()
        return patches

    def remember(self, file: str, version: int, patches: Sequence[Patch]) -> bool:
        """Keep the committed patches that follow a version, unless some before them are not known."""
        with self._lock:
            first, known = self._logs.setdefault(file, (version, []))
            if is_joined := first <= version <= first + len(known):
                known += patches[first + len(known) - version :]  # Those already known stay the same objects.
            return is_joined

    def verify(self, file: str) -> None:
        """Check what this process has not yet checked of a file. If given up, the next try goes on from there."""
        while not self._files.is_verified(file):
            check_cancelled()
            with contextlib.suppress(BlockingIOError), self._database.locked(CHECKPOINT_LOCK, shared=True, wait=False):
                if not (rows := self._database.query("SELECT * FROM tensors WHERE file = ?", file)):
                    return
                stored = Stored.of(rows[0])
                content = self.fresh(stored, stored.sealed_version, stored.sealed_bytes)
                for segment in self._files.unverified(file, stored.sealed_bytes)[:_SEGMENTS_PER_LOCK]:
                    self._files.verify(file, content, segment)
                continue
            time.sleep(0.002)  # Waiting on the lock itself could not be given up.

    def fresh(self, stored: Stored, version: int, nbytes: int) -> memoryview:
        """A version in a mapping of its own, unchecked and unpinned. The caller holds `CHECKPOINT_LOCK`."""
        patches = self.log(stored, version)
        mapping = Mapping(self._files.folder / stored.file, stored.file_bytes, nbytes, is_patched=bool(patches))
        return mapping.show(patches)[:nbytes].data

    def remove(self, files: Sequence[str]) -> None:
        self._files.remove(files)
        for file in files:
            self._mappings.forget(self._files.folder / file)

    def tidy(self) -> None:
        """Forget the patches that are in their files by now, and what any worker has removed."""
        self._mappings.tidy()
        if self._logs:
            starts = dict(map(tuple, self._database.query("SELECT file, file_version FROM tensors WHERE log > 0")))
            with self._lock:
                self._logs = {
                    file: (max(first, starts[file]), known[max(starts[file] - first, 0) :])
                    for file, (first, known) in self._logs.items()
                    if file in starts
                }
