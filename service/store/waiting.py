"""Waiting for a lock, a database or an object store, no longer than the caller does."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tensorops.ops.cancellation import check_cancelled

Result = TypeVar("Result")

awaited: ContextVar[list[str]] = ContextVar("awaited")
"""What the work is waiting for now, so that a caller whose deadline passes is told the cause."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.05


@contextmanager
def waiting_for(cause: str) -> Iterator[None]:
    (causes := awaited.get([])).append(cause)
    try:
        yield
    finally:
        causes.remove(cause)


def polling(cause: str, shortest: float = _SHORTEST_PAUSE) -> Iterator[None]:
    """Yields at once, and then after each pause, which is a small part of the time waited so far."""
    start = time.monotonic()
    yield
    with waiting_for(cause):
        while True:
            check_cancelled()
            time.sleep(min(max((time.monotonic() - start) / 50, shortest), _LONGEST_PAUSE))
            yield


@contextmanager
def acquired(lock: Any, cause: str) -> Iterator[None]:
    """Holds a lock or a semaphore of `threading`."""
    if not lock.acquire(blocking=False):
        with waiting_for(cause):
            while not lock.acquire(timeout=_LONGEST_PAUSE):
                check_cancelled()
    try:
        yield
    finally:
        lock.release()


def result_of(future: Future[Result], cause: str) -> Result:
    with waiting_for(cause):
        while not wait([future], _LONGEST_PAUSE).done:
            check_cancelled()
    return future.result()


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """For work that cannot be interrupted, or that others will need. Unlike an executor's, it delays no exit."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tensorops-background", daemon=True).start()
    return future
