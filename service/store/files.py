"""Immutable files. Their names are random, so nothing that a caller sends ever becomes part of a path."""

import contextlib
import fcntl
import mmap
import os
import secrets
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self, cast

from cachetools import LRUCache

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB
from tensorops.service.store.database import storage_errors

_WORTH_MAPPING = 256 * KIB
_MOST_MAPPINGS = 128  # Each holds a file descriptor.


class NewFile:
    """A file being written. Its lock tells the sweeper that it is no orphan. On closing, it is removed unless kept."""

    def __init__(self, folder: Path, size: int) -> None:
        self.kept = False
        self.size = 0
        with storage_errors():
            while True:
                self.path = folder / secrets.token_hex(16)
                self._file = self.path.open("xb", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_EX)
                if self.path.exists():  # The sweeper may have come between the two calls.
                    break
                self._file.close()
            try:
                if size > _WORTH_MAPPING and hasattr(os, "posix_fallocate"):  # so that a full disk shows at once
                    os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError:
                self.close()
                raise

    def write(self, pieces: Iterable[Buffer]) -> None:
        with storage_errors():
            for piece in pieces:
                rest = memoryview(piece)
                self.size += len(rest)
                while rest:
                    rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        with storage_errors():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if not self.kept:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with storage_errors():
            folder.mkdir(exist_ok=True)
        # A fresh mapping faults on every page that it touches, which would slow each call on a large tensor.
        self._mappings: LRUCache[str, memoryview] = LRUCache(_MOST_MAPPINGS)
        self._lock = threading.Lock()

    def create(self, size: int = 0) -> NewFile:
        return NewFile(self.folder, size)

    def sync(self, files: Iterable[NewFile]) -> None:
        """Make new files, and their names, survive a power cut."""
        for file in files:
            file.sync()
        sync(self.folder)

    def content(self, name: str) -> Buffer:
        """A file's bytes, which stay readable after it is removed."""
        with self._lock:
            mapped = self._mappings.pop(name, None)
            # Touching a mapping beyond the end of its file would kill the process with SIGBUS.
            if mapped is not None and cast(mmap.mmap, mapped.obj).size() == len(mapped):
                self._mappings[name] = mapped
                return mapped
        content = read_or_map(self.folder / name)
        if isinstance(content, memoryview):
            with self._lock:
                self._mappings[name] = content
        return content

    def remove(self, name: str) -> None:
        with self._lock:
            self._mappings.pop(name, None)
        with contextlib.suppress(OSError):  # The sweeper tries again.
            (self.folder / name).unlink()

    def forget_removed(self) -> None:
        """Unmap what another worker has replaced. Until then, its space is not freed."""
        with self._lock:
            for name in [name for name in self._mappings if not (self.folder / name).exists()]:
                del self._mappings[name]

    def sweep(self, in_use: set[str], is_in_use: Callable[[str], bool]) -> None:
        """Remove what a crash left: files that nothing refers to and nobody is writing."""
        for path in self.folder.iterdir():
            if path.name not in in_use:
                with contextlib.suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not is_in_use(path.name):  # Its writer may have committed since `in_use` was read.
                        path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_or_map(path: Path) -> Buffer:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < _WORTH_MAPPING:
            return file.readall()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
