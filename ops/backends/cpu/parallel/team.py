"""Threads that share a compiled kernel's pass over memory. They join it in a microsecond, as none needs the GIL."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import SCRATCH_BYTES, address, pack, scratch
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel import shared_state as at
from tensorops.ops.backends.cpu.parallel import work_stealing
from tensorops.ops.cancellation import checkpoint
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB, MIB

SPECS = Spec(work_stealing.lead), Spec(work_stealing.follow)

# All are bytes of memory traffic.
SMALLEST_SHARE = 256 * KIB
WORTH_WAKING = 4 * MIB
_SMALLEST_PIECE = 64 * KIB
_ROUND = 256 * MIB  # between two looks at whether the caller still waits

_PIECES_IN_A_SHARE = 64

Rounds: TypeAlias = list[tuple[int, int]]
Run: TypeAlias = Callable[[bytes, Rounds], None]

# Followers are no Python threads, which gevent would make greenlets, and whose memory is freed at exit.
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, _POINTER, _POINTER)(("PyThread_start_new_thread", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_calloc = ctypes.PYFUNCTYPE(_POINTER, _SIZE, _SIZE)(("PyMem_RawCalloc", ctypes.pythonapi))


def _never_freed(words: int) -> Array:
    """Zeros, from the start of a line on."""
    if not (start := _calloc(words + at.LINE, 8)):
        raise MemoryError("cannot allocate memory for the kernel threads")
    return np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(start + -start % (8 * at.LINE)))


def _in_rounds(kernel: Compiled, frame: bytes, rounds: Rounds) -> None:
    for start, stop in rounds:
        if start:
            checkpoint()
        kernel.call(frame, start, stop, scratch())


class Team:
    """A caller and `count - 1` followers. One caller leads at a time, and any other works alone meanwhile."""

    def __init__(self, count: int, lead: Compiled, follow: Compiled) -> None:
        self._count, self._lead, self._follow = count, lead, follow
        self._shared = _never_freed(at.SLOTS + count * at.LINE)
        self._disband()
        os.register_at_fork(after_in_child=self._disband)

    def _disband(self) -> None:
        """A forked child has the shared state, perhaps in the middle of a pass, but none of the threads."""
        self._shared[:] = 0
        self._hiring = threading.Lock()
        self._is_staffed = False

    def plan(self, kernel: Compiled, size: int, traffic: int) -> tuple[Run, bytes, Rounds]:
        """For a pass over so many tasks: what runs it, the start of its frame, and its rounds."""

        def part(parts: int) -> int:
            return -(-size // max(parts, 1))

        members = max(min(self._count, size, traffic // SMALLEST_SHARE), 1)
        piece = part(min(traffic // _SMALLEST_PIECE, members * _PIECES_IN_A_SHARE))
        rounds = list(pairwise([*range(0, size, max(part(traffic // _ROUND), members)), size]))
        if members == 1:
            return partial(_in_rounds, kernel), b"", rounds
        return self._run, pack(address(self._shared), kernel.address, piece, members, traffic >= WORTH_WAKING), rounds

    def _run(self, frame: bytes, rounds: Rounds) -> None:
        if not self._is_staffed:
            self._staff()
        _in_rounds(self._lead, frame, rounds)

    def _staff(self) -> None:
        with self._hiring:
            if self._is_staffed:
                return
            self._is_staffed = True
            for member in range(1, self._count):
                self._shared[at.SLOTS + member * at.LINE + at.WAKE_LOCK] = _new_lock()
                frame = _never_freed(at.LINE + SCRATCH_BYTES // 8)
                frame[:3] = address(self._shared), member, address(frame[at.LINE :])
                _start_thread(self._follow.address, address(frame))  # If that fails, the others do its share.


_teams: dict[int, Team] = {}


def team_of(count: int, kernels: KernelCache) -> Team | None:
    """`None` until its kernels are compiled. Followers never end, so a process has one team of each size."""
    if count not in _teams:
        lead, follow = (kernels.get(spec, is_common=True) for spec in SPECS)
        if lead and follow:
            _teams.setdefault(count, Team(count, lead, follow))
    return _teams.get(count)
