"""Large buffers that are used again, because the page faults of fresh memory cost more than filling it."""

import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import KIB, MIB

_SMALLEST = 512 * KIB
_HUGE_PAGE = 2 * MIB
_KEPT_BYTES = 512 * MIB


class _Loan(weakref.ref[Array]):
    __slots__ = ("memory",)
    memory: mmap.mmap


# No lock guards these, since a buffer can come back on any thread at any moment. Each change is one atomic step.
_idle: list[mmap.mmap] = []  # oldest first
_loans: dict[int, _Loan] = {}


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`. The memory is reused only after the last view of the array is gone.

    That rule is what makes it safe to hand a result to a transport, which keeps its view for as long
    as the peer takes to read.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST:
        return np.empty(shape, dtype)
    memory = _take(nbytes)
    array = np.ndarray(shape, dtype, memory)  # NumPy makes it the base of every view derived from it.
    loan = _Loan(array, _give_back)
    loan.memory = memory
    _loans[id(loan)] = loan
    return array


def offset_in(whole: bytes | memoryview, part: Array) -> int:
    """Where an array starts in a buffer. Unless it is a view of that buffer, this lies outside it."""
    return part.ctypes.data - np.frombuffer(whole, np.uint8).ctypes.data


def _take(nbytes: int) -> mmap.mmap:
    longest = nbytes + (_HUGE_PAGE if nbytes < 8 * _HUGE_PAGE else nbytes // 8)
    for memory in _idle[::-1]:
        if nbytes <= len(memory) <= longest:
            try:
                _idle.remove(memory)
            except ValueError:  # Another thread was quicker.
                continue
            return memory
    _free(nbytes)  # Idle buffers of other sizes make way, so that the pool never adds to a large call's peak.
    unit = _HUGE_PAGE if nbytes > _HUGE_PAGE else _SMALLEST
    try:
        memory = mmap.mmap(-1, -(-nbytes // unit) * unit, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _give_back(loan: _Loan) -> None:
    memory = _loans.pop(id(loan)).memory
    if len(memory) <= _KEPT_BYTES:
        _idle.append(memory)
        if len(_idle) > 1 and (excess := sum(map(len, _idle[:])) - _KEPT_BYTES) > 0:
            _free(excess)


def _free(nbytes: int) -> None:
    with contextlib.suppress(IndexError):
        while nbytes > 0:
            nbytes -= len(_idle.pop(0))
