"""A tensor's bytes, from its blob and its patches, checked against their checksums."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from tensorops.ops.files import WORTH_MAPPING
from tensorops.schemas.codecs import Buffer
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.blobs.local import Missing
from tensorops.service.store.database.base import Row
from tensorops.service.store.files.locks import locked
from tensorops.service.store.storage import Storage
from tensorops.service.store.tensors.mappings import Mapping, Mappings
from tensorops.service.store.tensors.patches import Patch

CHECKPOINT_LOCK = "locks/checkpoint"
"""A checkpoint holds it. Shared, it keeps every blob and its checksums as they are."""
_NOT_PASSED = "SELECT 1 FROM tensorops_tensors WHERE blob = $1 AND sealed_version <= $2"


class Stored(NamedTuple):
    """Where a version's bytes are. The fields are columns of the table of tensors."""

    blob: str
    file_version: int
    file_bytes: int
    sealed_version: int
    sealed_bytes: int
    log: int

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(*(row[field] for field in cls._fields))

    @classmethod
    def whole(cls, blob: str, version: int, nbytes: int) -> Self:
        return cls(blob, version, nbytes, version, nbytes, 0)

    @property
    def takes_patches(self) -> bool:
        """A small blob is read rather than mapped, and is cheap to write anew."""
        return self.file_bytes >= WORTH_MAPPING


class Contents:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self._database, self._blobs, self._mappings = storage.database, storage.blobs, Mappings()
        self.checkpoint_lock = folder / CHECKPOINT_LOCK
        self._logs: dict[str, tuple[int, list[Patch]]] = {}  # by blob, a version and the patches that follow it
        self._lock = threading.Lock()

    def read(self, stored: Stored, version: int, nbytes: int, pending: Sequence[Patch] | None) -> Buffer:
        """If the version is not committed yet, `pending` has those of its patches that are not.

        It raises `Missing` if the version was replaced, or a checkpoint passed it, since it was looked up.
        """
        if not stored.takes_patches:
            return self._blobs.content(stored.blob)
        try:
            path = self._blobs.path(stored.blob)
            if not (self.verify(stored.blob) or pending is not None):
                raise Missing
            patches = [*self.log(stored, version - len(pending or ())), *(pending or ())]
            content = self._mappings.lend(path, stored.file_bytes, nbytes, version, patches)
        except FileNotFoundError:
            raise Missing from None
        except Damaged as sign:
            if not isinstance(sign, Missing):
                self._blobs.distrust(stored.blob)
            raise
        # A checkpoint seals and then looks for locks, and this locks and then looks for a seal. One sees the other.
        if (
            pending is None
            and not self._blobs.is_remote
            and not self._database.query(_NOT_PASSED, stored.blob, version)
        ):
            raise Missing
        return content.data

    def log(self, stored: Stored, version: int) -> list[Patch]:
        """The patches that take the blob to a committed version."""
        start = stored.file_version
        if version == start:
            return []
        with self._lock:
            first, known = self._logs.get(stored.blob, (start, []))
            patches = known[start - first : version - first] if first <= start else []
        if (last := start + len(patches)) < version:
            sql = "SELECT * FROM tensorops_patches WHERE base = $1 AND version > $2 AND version <= $3 ORDER BY version"
            rows = self._database.query(sql, stored.blob, last, version)
            if len(rows) < version - last:
                raise Missing
            patches += [Patch.decode(self._blobs.body(row)) for row in rows]
            if not self.remember(stored.blob, start, patches):
                with self._lock:
                    self._logs[stored.blob] = start, patches.copy()
        return patches

    def remember(self, blob: str, version: int, patches: Sequence[Patch]) -> bool:
        """Keep the committed patches that follow a version, unless some before them are not known."""
        with self._lock:
            first, known = self._logs.setdefault(blob, (version, []))
            if is_joined := first <= version <= first + len(known):
                known += patches[first + len(known) - version :]  # Those already known stay the same objects.
            return is_joined

    def verify(self, blob: str) -> bool:
        """Checks what this process has not yet checked of a blob. False if no tensor has it."""
        while not self._blobs.is_verified(blob):
            with locked(self.checkpoint_lock, "a checkpoint", shared=True):
                if not (rows := self._database.query("SELECT * FROM tensorops_tensors WHERE blob = $1 LIMIT 1", blob)):
                    return False
                stored = Stored.of(rows[0])
                content = self.fresh(stored, stored.sealed_version, stored.sealed_bytes)
                self._blobs.verify(blob, content, self._blobs.recorded(blob).sums)
        return True

    def fresh(self, stored: Stored, version: int, nbytes: int) -> memoryview:
        """A version in a mapping of its own, unchecked and unlocked. The caller holds the checkpoint's lock."""
        patches = self.log(stored, version)
        mapping = Mapping(self._blobs.folder / stored.blob, stored.file_bytes, nbytes, is_patched=bool(patches))
        return mapping.show(patches)[:nbytes].data

    def forget(self, blobs: Sequence[str]) -> None:
        for blob in blobs:
            self._mappings.forget(self._blobs.folder / blob)

    def tidy(self) -> None:
        """Forgets the patches that are in their blobs by now, and what any worker has removed."""
        self._mappings.tidy()
        if self._logs:
            patched = self._database.query("SELECT blob, file_version FROM tensorops_tensors WHERE log > 0")
            starts = dict(map(tuple, patched))
            with self._lock:
                self._logs = {
                    blob: (max(first, starts[blob]), known[max(starts[blob] - first, 0) :])
                    for blob, (first, known) in self._logs.items()
                    if blob in starts
                }
