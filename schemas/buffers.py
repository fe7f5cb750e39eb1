"""A pool of large buffers. Page faults on fresh memory cost more than filling it."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB, MIB

_MIN_POOLED_BYTES = 512 * KIB
HUGE_PAGE = 2 * MIB
_MAX_IDLE_BYTES = 512 * MIB


class _Lease(weakref.ref[Array]):
    __slots__ = ("memory",)
    memory: mmap.mmap


# No lock guards these, since a buffer can come back on any thread at any moment. Each change is one atomic step.
_idle: list[mmap.mmap] = []  # oldest first
_leases: dict[int, _Lease] = {}
_evicted: deque[int] = deque(maxlen=32)  # the lengths of the latest


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`. The memory is reused only after the last view of the array is gone.

    That rule is what makes it safe to hand a result to a transport, which keeps its view for as long
    as the peer takes to read.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    memory = _acquire(nbytes)
    array = np.ndarray(shape, dtype, memory)  # NumPy makes it the base of every view derived from it.
    lease = _Lease(array, _release)
    lease.memory = memory
    _leases[id(lease)] = lease
    return array


def offset_in(whole: bytes | memoryview, part: Array) -> int:
    """An array's byte offset within a buffer. It is out of range unless the array is a view of that buffer."""
    return part.ctypes.data - np.frombuffer(whole, np.uint8).ctypes.data


def _acquire(nbytes: int) -> mmap.mmap:
    longest = nbytes + (HUGE_PAGE if nbytes < 8 * HUGE_PAGE else nbytes // 8)
    for memory in _idle[::-1]:
        if nbytes <= len(memory) <= longest:
            try:
                _idle.remove(memory)
            except ValueError:  # Another thread was quicker.
                continue
            return memory
    # Buffers of other sizes make way, so that the pool does not add to a large call's peak. But a size that is missed
    # soon after it was evicted takes turns with them, as in a graph that is run again and again.
    if not any(nbytes <= length <= longest for length in list(_evicted)):
        _free(nbytes)
    unit = HUGE_PAGE if nbytes > HUGE_PAGE else _MIN_POOLED_BYTES
    try:
        memory = mmap.mmap(-1, -(-nbytes // unit) * unit, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    return with_huge_pages(memory)


def with_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    """Where the system has them."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _release(lease: _Lease) -> None:
    memory = _leases.pop(id(lease)).memory
    if len(memory) <= _MAX_IDLE_BYTES:
        _idle.append(memory)
        if len(_idle) > 1 and (excess := sum(map(len, _idle[:])) - _MAX_IDLE_BYTES) > 0:
            _free(excess)


def _free(nbytes: int) -> None:
    with contextlib.suppress(IndexError):
        while nbytes > 0:
            _evicted.append(length := len(_idle.pop(0)))
            nbytes -= length
