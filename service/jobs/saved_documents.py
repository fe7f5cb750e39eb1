"""The documents that a job's items share, as a worker loads them: stored programs, and large items with `each`."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import LRUCache

from tensorops.ops.programs import Program
from tensorops.schemas.limits import TRUSTED
from tensorops.service.jobs.blobs import Blobs
from tensorops.service.jobs.storage import StoragePath

Parsed = TypeVar("Parsed")

_MOST_KEPT = 8


class SavedDocuments:
    """It keeps the latest few, so that a program is parsed and planned once for all its items."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs, self._lock = blobs, threading.Lock()
        self._kept: LRUCache[StoragePath, Any] = LRUCache(_MOST_KEPT)

    def program(self, job: str, name: str) -> Program:
        return self._load(self._blobs.program(job, name), lambda definition: Program(definition, TRUSTED))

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
