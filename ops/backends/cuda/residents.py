"""Copies of resident tensors that stay in a GPU's memory.

Each version of a resident tensor is one file that never changes, and whose name is never used again. So a copy that
is kept under that name cannot be stale, and can be dropped at any time.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Container
from pathlib import Path

from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.schemas.dtypes import Array

_files: dict[int, Path] = {}  # by the identity of an array, for as long as that lives


def mark_as_resident(array: Array, file: Path) -> None:
    """Promise that this very array is all of the file, and that the file never changes."""
    _files[id(array)] = file
    weakref.finalize(array, _files.pop, id(array)).atexit = False


def file_of(array: Array) -> Path | None:
    return _files.get(id(array))


class Residents:
    def __init__(self) -> None:
        self._copies: OrderedDict[Path, DeviceArray] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(copy.nbytes for copy in self._copies.values())

    def find(self, file: Path) -> DeviceArray | None:
        with self._lock:
            if file in self._copies:
                self._copies.move_to_end(file)
            return self._copies.get(file)

    def keep(self, file: Path, copy: DeviceArray) -> None:
        with self._lock:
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
            if not file.exists():
                with self._lock:
                    self._copies.pop(file, None)
