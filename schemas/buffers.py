"""Large buffers that are used again, because the page faults of fresh memory cost more than filling it."""

import contextlib
import math
import mmap
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB, MIB

_SMALLEST = 512 * KIB
_HUGE_PAGE = 2 * MIB
_KEPT_BYTES = 512 * MIB

_idle: deque[mmap.mmap] = deque()  # oldest first
_lock = threading.Lock()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`. The memory is reused only after the last view of the array is gone.

    That rule is what makes it safe to hand a result to a transport, which keeps its view for as long
    as the peer takes to read.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST:
        return np.empty(shape, dtype)
    memory = _take(nbytes)
    # NumPy makes this array the base of every view derived from it.
    owner = np.frombuffer(memory, np.uint8, nbytes)
    weakref.finalize(owner, _give_back, memory).atexit = False
    return owner.view(dtype).reshape(shape)


def _take(nbytes: int) -> mmap.mmap:
    with _lock:
        fitting = [memory for memory in list(_idle) if nbytes <= len(memory) <= nbytes + max(nbytes // 8, _HUGE_PAGE)]
        if fitting:
            _idle.remove(fitting[-1])
            return fitting[-1]
        # Idle buffers of other sizes make way, so that the pool never adds to a large call's peak.
        freed = 0
        while _idle and freed < nbytes:
            freed += len(_idle.popleft())
    unit = _HUGE_PAGE if nbytes > _HUGE_PAGE else _SMALLEST
    try:
        memory = mmap.mmap(-1, -(-nbytes // unit) * unit, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _give_back(memory: mmap.mmap) -> None:
    # A finaliser can run inside `_take` on the same thread, so it must not wait. The buffer is then simply freed.
    if len(memory) <= _KEPT_BYTES and _lock.acquire(blocking=False):
        try:
            _idle.append(memory)
            while sum(map(len, _idle)) > _KEPT_BYTES:
                _idle.popleft()
        finally:
            _lock.release()
