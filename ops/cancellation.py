"""Stopping work that nobody waits for any more. A thread cannot be interrupted, so long loops look in on a flag."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import CLOCK_MONOTONIC, clock_gettime_ns
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Flag(Protocol):
    """Compiled code reads its two numbers."""

    @property
    def word(self) -> int:
        """The address of an int64 that is not 0 once the flag is set."""

    @property
    def deadline(self) -> int:
        """Unless this is 0, the flag is set from this reading of the monotonic clock on, in nanoseconds."""

    def is_set(self) -> bool: ...


class Event(threading.Event):
    """A flag that another thread sets, for good."""

    deadline = 0

    def __init__(self) -> None:
        super().__init__()
        self._memory = ctypes.c_int64()
        self.word = ctypes.addressof(self._memory)

    def set(self) -> None:
        super().set()  # First, so that a caller whose kernels have stopped finds it set.
        self._memory.value = 1


NEVER = Event()

abandoned: ContextVar[Flag] = ContextVar("abandoned", default=NEVER)


class Abandoned(Exception):
    """The caller has left, or its deadline has passed."""


class WouldBlock(Abandoned):
    """Work on the event loop has come to something that only a thread may wait for."""


def check_cancelled() -> None:
    if abandoned.get().is_set():
        raise Abandoned


class Mutex:
    """A lock for long work. A thread waits for it no longer than its caller does, and a forked child finds it free."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.Lock] = {}

    def __enter__(self) -> None:
        while not self._by_process.setdefault(os.getpid(), threading.Lock()).acquire(timeout=0.001):
            check_cancelled()

    def __exit__(self, *exception: object) -> None:
        self._by_process[os.getpid()].release()


def require_no_deadline() -> None:
    """Before long work that cannot be resumed. Within `within`, it would only be begun in vain."""
    if abandoned.get().deadline:
        raise Abandoned


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that others will need, even if its own caller has left."""
    token = abandoned.set(NEVER)
    try:
        yield
    finally:
        abandoned.reset(token)


class _Deadline(int):
    __slots__ = ()
    word, deadline = NEVER.word, property(int)

    def is_set(self) -> bool:
        return clock_gettime_ns(CLOCK_MONOTONIC) >= self


def within(seconds: float, work: Callable[..., Result], *arguments: object) -> Result:
    """Do work on this thread. It raises `Abandoned` at its first check after so many seconds."""
    token = abandoned.set(_Deadline(clock_gettime_ns(CLOCK_MONOTONIC) + int(seconds * 1e9)))
    try:
        return work(*arguments)
    finally:
        abandoned.reset(token)
