"""Disk space that is set aside for deleting, since a database needs room in its log even to remove a row."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tensorops.schemas.errors import StorageFull
from tensorops.schemas.limits import KIB, MIB
from tensorops.service.store.files.disk import open_private

Result = TypeVar("Result")

_SIZE = MIB
_STEP = 64 * KIB  # Whatever filled the disk may take what is left over, so little is given up at a time.


class Reserve:
    """A file in the data folder, which shrinks when a deletion finds the disk full."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserve"

    def refill(self) -> None:
        """As far as the disk has room."""
        with contextlib.suppress(OSError), open_private(self._path, "ab") as file:
            while (size := os.fstat(file.fileno()).st_size) < _SIZE:
                file.write(os.urandom(min(_STEP, _SIZE - size)))  # Zeros could be compressed away.

    def retrying(self, action: Callable[[], Result]) -> Result:
        """Runs an action, and retries it with more of the reserve released each time that the disk is full."""
        with contextlib.suppress(StorageFull):
            return action()
        try:
            for size in range(_SIZE - _STEP, 0, -_STEP):
                if self._shrink_to(size):
                    with contextlib.suppress(StorageFull):
                        return action()
            self._shrink_to(0)
            return action()
        finally:
            self.refill()

    def _shrink_to(self, size: int) -> bool:
        with contextlib.suppress(OSError):
            if self._path.stat().st_size > size:
                os.truncate(self._path, size)
                return True
        return False
