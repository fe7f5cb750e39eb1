"""The plan cache: the least recently used entries go when all together take too much memory."""

import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from cachetools import LRUCache

from tensorops.schemas.limits import MIB

_CACHE_BYTES = 32 * MIB


class PlanCache:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(_CACHE_BYTES, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """`None` if there is no such entry."""
        with self._lock:
            try:
                return self._entries[key][0]
            except KeyError:
                return None

    def put(self, key: Hashable, entry: object, nbytes: int) -> None:
        with self._lock:  # The limit on nodes bounds a plan, so even the largest is kept.
            self._entries[key] = entry, min(nbytes, _CACHE_BYTES // 8)
