"""Copies of resident tensors that stay in a GPU's memory.

A file's name is never used again, and a version never changes. So a copy that is kept under both cannot be stale, and
can be dropped at any time.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Container
from pathlib import Path
from typing import TypeAlias

from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.schemas.dtypes import Array

Key: TypeAlias = tuple[Path, int]

_files: dict[int, Key] = {}  # by the identity of an array, for as long as that lives


def mark_as_resident(array: Array, file: Path, version: int) -> None:
    """Promise that this very array is all of that version of the tensor in the file."""
    _files[id(array)] = file, version
    weakref.finalize(array, _files.pop, id(array)).atexit = False


def file_of(array: Array) -> Key | None:
    return _files.get(id(array))


class Residents:
    def __init__(self) -> None:
        self._copies: OrderedDict[Key, DeviceArray] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(copy.nbytes for copy in self._copies.values())

    def find(self, file: Key) -> DeviceArray | None:
        with self._lock:
            if file in self._copies:
                self._copies.move_to_end(file)
            return self._copies.get(file)

    def keep(self, file: Key, copy: DeviceArray) -> None:
        with self._lock:
            for earlier in [each for each in self._copies if each[0] == file[0] and each[1] < file[1]]:
                del self._copies[earlier]
            self._copies[file] = copy

    def evict_one(self, spared: Container[object]) -> bool:
        """Whether there was one to drop."""
        with self._lock:
            oldest = next((file for file, copy in self._copies.items() if copy not in spared), None)
            return oldest is not None and self._copies.pop(oldest) is not None

    def clear(self) -> None:
        with self._lock:
            self._copies.clear()

    def forget_removed(self) -> None:
        with self._lock:
            files = list(self._copies)
        for file in files:
            if not file[0].exists():
                with self._lock:
                    self._copies.pop(file, None)
