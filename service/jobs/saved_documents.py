"""What the items of a job share, as a worker loads it: resident tensors, programs, and large items with `each`."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cachetools import LRUCache

from tensorops.ops.programs import Program
from tensorops.schemas.limits import TRUSTED
from tensorops.service.jobs import saved_refs
from tensorops.service.jobs.blobs import Blobs, damaged
from tensorops.service.jobs.streaming.sources import Source
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.paths import StoragePath, own_storage
from tensorops.service.store.tensors import Resident
from tensorops.service.store.upgrades import upgrade_definition

Parsed = TypeVar("Parsed")

_MOST_KEPT = 8
_MOST_CHECKED = 4096


class SavedDocuments:
    """It keeps the latest few, so that a program is parsed and planned once for all its items."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs, self._lock = blobs, threading.Lock()
        self._kept: LRUCache[StoragePath, Any] = LRUCache(_MOST_KEPT)
        self._checked: LRUCache[StoragePath, bool] = LRUCache(_MOST_CHECKED)

    def resident(self, job: str, saved: Mapping[str, Any], name: str) -> tuple[Resident, Source]:
        restored = saved_refs.restore(self._blobs, job, saved, name)
        if (path := self._blobs.ref(job, saved[name]["number"])) not in self._checked:
            with own_storage():
                try:
                    saved_refs.require_intact(path, saved[name])
                except Damaged as sign:
                    raise damaged(sign) from None
            with self._lock:
                self._checked[path] = True
        return restored

    def program(self, job: str, name: str) -> Program:
        return self._load(self._blobs.program(job, name), lambda stored: Program(upgrade_definition(stored), TRUSTED))

    def template(self, job: str, index: int) -> dict[str, Any]:
        return self._load(self._blobs.template(job, index), dict)

    def _load(self, path: StoragePath, parse: Callable[[Any], Parsed]) -> Parsed:
        with self._lock:
            found: Parsed | None = self._kept.get(path)
        if found is None:
            found = parse(self._blobs.load(path, None))
            with self._lock:
                self._kept[path] = found
        return found
