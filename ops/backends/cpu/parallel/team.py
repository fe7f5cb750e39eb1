"""Threads that share a compiled kernel's pass over memory. They join it in a microsecond, as none needs the GIL."""

import ctypes
import os
import threading
from collections.abc import Sequence

import numpy as np

from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import SCRATCH_BYTES, address, pack, scratch
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel import shared_state as at
from tensorops.ops.backends.cpu.parallel import work_stealing
from tensorops.ops.backends.cpu.parallel.threads import usable
from tensorops.ops.cancellation import Abandoned, abandoned
from tensorops.schemas.dtypes import Array

SPECS = Spec(work_stealing.run_commands), Spec(work_stealing.follow)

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


class Team:
    """A caller and `count - 1` followers. One caller leads at a time, and any other works alone meanwhile."""

    def __init__(self, count: int, lead: Compiled, follow: Compiled) -> None:
        self._count, self._lead, self._follow = count, lead, follow
        self._shared = _never_freed(at.SLOTS + count * at.LINE)
        self._address = address(self._shared)
        self._disband()
        os.register_at_fork(after_in_child=self._disband)

    def _disband(self) -> None:
        """A forked child has the shared state, perhaps in the middle of a pass, but none of the threads."""
        self._shared[:] = 0
        self._starting = threading.Lock()
        self._has_followers = False

    def run(
        self,
        commands: int,
        nbytes: int,
        traffic: int,
        slots: Sequence[int],
        driver: tuple[Compiled, Sequence[int]] | None = None,
    ) -> None:
        """Run the commands at an address, with these addresses in their slots. `traffic` is their whole plan's.

        A `driver` is a kernel that runs them itself, with the words of its frame that follow the first two.
        """
        count = usable(self._count)
        if not self._has_followers and count > 1 and traffic >= 2 * work_stealing.SMALLEST_SHARE:
            self._start_followers()
        flag = abandoned.get()
        call = pack(self._address, count, flag.word, flag.deadline, traffic, *slots)
        if driver:
            changing = np.frombuffer(call, np.int64).copy()
            driver[0].call(
                pack(self._lead.address, address(changing), *driver[1]), commands, commands + nbytes, scratch()
            )
        else:
            self._lead.call(call, commands, commands + nbytes, scratch())
        if flag.is_set():
            raise Abandoned

    def _start_followers(self) -> None:
        with self._starting:
            if self._has_followers:
                return
            self._has_followers = True
            for member in range(1, self._count):
                self._shared[at.SLOTS + member * at.LINE + at.WAKE_LOCK] = _new_lock()
                frame = _never_freed(at.LINE + SCRATCH_BYTES // 8)
                frame[:3] = self._address, member, address(frame[at.LINE :])
                _start_thread(self._follow.address, address(frame))  # If that fails, the others do its share.


_teams: dict[int, Team] = {}


def team_of(count: int, kernels: KernelCache) -> Team | None:
    """`None` until its kernels are compiled. Followers never end, so a process has one team of each size."""
    if count not in _teams:
        lead, follow = (kernels.get(spec, is_common=True) for spec in SPECS)
        if lead and follow:
            _teams.setdefault(count, Team(count, lead, follow))
    return _teams.get(count)
