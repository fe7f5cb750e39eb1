"""Threads that share a compiled kernel's pass over memory. They join it in a microsecond, as none needs the GIL."""

import ctypes
import os
import threading
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import THREAD_BYTES, address, pack, scratch
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel import lockstep, work_stealing
from tensorops.ops.backends.cpu.parallel import shared_state as at
from tensorops.ops.backends.cpu.parallel.batching import Batcher, Shareable, Work
from tensorops.ops.backends.cpu.parallel.threads import usable
from tensorops.ops.cancellation import NEVER, Abandoned, abandoned
from tensorops.schemas.dtypes import Array

SPECS = tuple(map(Spec, (work_stealing.run_commands, work_stealing.follow, lockstep.run_together, lockstep.advance)))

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

    def __init__(self, count: int, kernels: Sequence[Compiled]) -> None:
        self._count, (self._lead, self._follow, self._together, self._advance) = count, kernels
        self._shared = _never_freed(at.SLOTS + count * at.LINE)
        self._address = address(self._shared)
        self._disband()
        os.register_at_fork(after_in_child=self._disband)

    def _disband(self) -> None:
        """A forked child has the shared state, perhaps in the middle of a pass, but none of the threads."""
        self._shared[:] = 0
        self._starting = threading.Lock()
        self._has_followers = False
        self._batcher, self._turns = Batcher(self._run_together), cycle(range(self._count))

    def run(
        self,
        commands: int,
        nbytes: int,
        traffic: int,
        slots: Sequence[int],
        driver: tuple[Compiled, Sequence[int]] | None = None,
        timings: int = 0,
    ) -> None:
        """Run the commands at an address, with these addresses in their slots. `traffic` is their whole plan's.

        A `driver` is a kernel that runs them itself, with the words of its frame that follow the first two.
        """
        flag = abandoned.get()
        call = pack(self._address, self._usable(traffic), flag.word, flag.deadline, traffic, timings, *slots)
        if driver:
            changing = np.frombuffer(call, np.int64).copy()
            driver[0].call(
                pack(self._lead.address, address(changing), *driver[1]), commands, commands + nbytes, scratch()
            )
        else:
            self._lead.call(call, commands, commands + nbytes, scratch())
        if flag.is_set():
            raise Abandoned

    def run_in_a_batch(
        self, commands: int, nbytes: int, traffic: int, slots: Sequence[int], shareable: Shareable
    ) -> None:
        """Likewise, along with other threads' calls whose operand has the same address, and so the same namespace."""
        flag, count, (slot, offset, operand_bytes, longest_frame) = abandoned.get(), self._usable(traffic), shareable
        call = pack(self._address, count, flag.word, flag.deadline, traffic, 0, *slots)
        # In the background a batch has one thread, so there are as many batches as processors.
        key = offset + (0 if slot is None else slots[slot]), next(self._turns) if count < self._count else None
        self._batcher.run(Work(call, commands, commands + nbytes, traffic, longest_frame), key, operand_bytes)
        if flag.is_set():
            raise Abandoned

    def _run_together(self, calls: Sequence[Work]) -> None:
        if len(calls) == 1:
            return self._lead.call(*calls[0][:3], scratch())
        frames = [np.frombuffer(each.call, np.int64) for each in calls]
        records = np.empty((len(calls), 4 + max(each.longest_frame for each in calls)), np.int64)
        records[:, :3] = [(address(frame), each.start, each.stop) for frame, each in zip(frames, calls, strict=True)]
        traffic, kernels = sum(each.traffic for each in calls), (self._advance.address, self._lead.address)
        own = (self._address, self._usable(traffic), NEVER.word, 0, traffic, 0)
        return self._together.call(pack(*own, *kernels, address(records), records.strides[0]), 0, len(calls), scratch())

    def _usable(self, traffic: int) -> int:
        count = usable(self._count)
        if not self._has_followers and count > 1 and traffic >= 2 * work_stealing.SMALLEST_SHARE:
            self._start_followers()
        return count

    def _start_followers(self) -> None:
        with self._starting:
            if self._has_followers:
                return
            self._has_followers = True
            for member in range(1, self._count):
                self._shared[at.SLOTS + member * at.LINE + at.WAKE_LOCK] = _new_lock()
                frame = _never_freed(at.LINE + THREAD_BYTES // 8)
                frame[:3] = self._address, member, address(frame[at.LINE :])
                _start_thread(self._follow.address, address(frame))  # If that fails, the others do its share.


_teams: dict[int, Team] = {}


def team_of(count: int, kernels: KernelCache) -> Team | None:
    """`None` until its kernels are compiled. Followers never end, so a process has one team of each size."""
    if count not in _teams:
        found = [kernel for spec in SPECS if (kernel := kernels.get(spec, is_common=True))]
        if len(found) == len(SPECS):
            _teams.setdefault(count, Team(count, found))
    return _teams.get(count)
