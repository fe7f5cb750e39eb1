"""Versions of large tensors in memory: the file, mapped privately, with patches applied. Only their pages are copied.

A fresh mapping faults on every page that is read, so a mapping that nobody reads is moved on to a later version.
While one is read, it has a lock on its version's byte of the file, and no checkpoint passes it.
"""

import fcntl
import mmap
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.tensors.patches import PAGE, Patch

HAS_CHECKPOINTS = sys.platform == "linux"
"""Versions are locked by open file, and copied pages are dropped with `madvise`. Only Linux has both."""

_NO_RESERVE = 0x4000 * HAS_CHECKPOINTS  # MAP_NORESERVE, without which a tensor larger than memory could not be mapped
_MOST_IDLE = 64  # Each holds two file descriptors.
_IDLE_SECONDS = 60
_LOCK = struct.Struct("hhqqi4x")  # struct flock: the kind, whence, the start, the length and a process


def is_read_before(file: BinaryIO, version: int) -> bool:
    """Whether anyone, in any process, is reading an earlier version."""
    found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, version, 0))
    return bool(_LOCK.unpack(found)[0] != fcntl.F_UNLCK)


class Mapping:
    def __init__(self, path: Path, file_bytes: int, nbytes: int, *, is_patched: bool) -> None:
        """The file must have `file_bytes`. The tensor has `nbytes`, which is more after an append."""
        self.path, self.is_patched = path, is_patched
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        if (size := os.fstat(self._file.fileno()).st_size) < file_bytes:
            raise Damaged(f"its file has {size:,} bytes, not {file_bytes:,}")
        if size < nbytes:
            _lengthen(path, nbytes + nbytes // 16)
        # Only what is writable counts toward a limit on private memory.
        protection = mmap.PROT_READ | mmap.PROT_WRITE * is_patched
        self._map = mmap.mmap(self._file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE, protection)
        self.applied: list[Patch] = []
        self._touched: list[Patch] = []  # and one more, if applying it was given up

    def fits(self, nbytes: int, patches: Sequence[Patch]) -> bool:
        """Touching a mapping beyond the end of a file that was cut short would kill the process with SIGBUS."""
        can_change = self.is_patched and (HAS_CHECKPOINTS or self._leads_to(patches))
        return (can_change or not (patches or self._touched)) and nbytes <= len(self._map) <= self._map.size()

    def show(self, patches: Sequence[Patch]) -> Array:
        """The file's bytes with these patches applied."""
        if not self._leads_to(patches):
            for start, stop in (pages for patch in self._touched for pages in patch.pages):
                self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)
            self.applied, self._touched = [], []
        content = np.frombuffer(self._map, np.uint8)
        for patch in patches[len(self.applied) :]:
            self._touched[len(self.applied) :] = [patch]
            patch.apply(content)
            self.applied.append(patch)
        content.flags.writeable = False
        return content

    def lock(self, version: int | None) -> None:
        if HAS_CHECKPOINTS:
            kind, start, length = (fcntl.F_UNLCK, 0, 0) if version is None else (fcntl.F_RDLCK, version, 1)
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _LOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _leads_to(self, patches: Sequence[Patch]) -> bool:
        return self._touched == list(patches[: len(self._touched)])


def _lengthen(path: Path, size: int) -> None:
    """With a hole, which takes no room. The lock keeps two readers from undoing each other's."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        os.truncate(path, max(size + -size % PAGE, path.stat().st_size))
    finally:
        os.close(folder)


class _Loan:
    """A mapping, and who has it. It ends when the last view of its array is gone, on whatever thread."""

    def __init__(self, mapping: Mapping) -> None:
        self.mapping, self.is_out, self.ended = mapping, True, 0.0
        self.version: int | None = None
        self.array: weakref.ref[Array] | None = None

    def end(self) -> None:
        """It takes no lock, since the collector may call it under any."""
        self.mapping.lock(None)
        self.version, self.ended, self.is_out = None, time.monotonic(), False


class Mappings:
    def __init__(self) -> None:
        self._loans: dict[Path, list[_Loan]] = {}
        self._lock = threading.Lock()

    def lend(self, path: Path, file_bytes: int, nbytes: int, version: int, patches: Sequence[Patch]) -> Array:
        """A version's bytes. It is locked from now on, so the caller must see that no checkpoint had passed it."""
        with self._lock:
            loans = self._loans[path] = self._loans.pop(path, [])  # the most recently used last
            loans[:] = [loan for loan in loans if loan.is_out or loan.mapping.fits(nbytes, patches)]
            for loan in loans:
                content = loan.array() if loan.version == version and loan.array else None
                if content is not None and loan.mapping.applied == list(patches) and loan.mapping.fits(nbytes, patches):
                    return content[:nbytes]
            idle = [loan for loan in loans if not loan.is_out and loan.mapping.fits(nbytes, patches)]
            if chosen := max(idle, key=lambda loan: loan.ended, default=None):
                chosen.is_out = True
        loan = chosen or self._add(Mapping(path, file_bytes, nbytes, is_patched=bool(patches)))
        try:
            loan.mapping.lock(version)
            content = loan.mapping.show(patches)
        except BaseException:
            loan.end()
            raise
        weakref.finalize(content, loan.end).atexit = False
        loan.array, loan.version = weakref.ref(content), version
        return content[:nbytes]

    def tidy(self) -> None:
        """Unmap what was replaced, whose space is not freed until then, and give up copied pages that lie unused."""
        with self._lock:
            for path, loans in list(self._loans.items()):
                oldest = time.monotonic() - _IDLE_SECONDS
                loans[:] = [loan for loan in loans if loan.is_out or loan.ended > oldest or _is_free(loan, loans)]
                if not loans or not path.exists():
                    del self._loans[path]

    def forget(self, path: Path) -> None:
        with self._lock:
            self._loans.pop(path, None)

    def _add(self, mapping: Mapping) -> _Loan:
        with self._lock:
            self._loans.setdefault(mapping.path, []).append(added := _Loan(mapping))
            idle = [(loans, loan) for loans in self._loans.values() for loan in loans if not loan.is_out]
            for loans, loan in idle[:-_MOST_IDLE]:
                loans.remove(loan)
        return added


def _is_free(loan: _Loan, loans: Sequence[_Loan]) -> bool:
    """Whether keeping it costs no memory."""
    return loan is loans[0] and not loan.mapping.applied
