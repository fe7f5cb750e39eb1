"""Stopping work that nobody waits for any more. A thread cannot be interrupted, so long loops look in on a flag."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Flag(Protocol):
    def is_set(self) -> bool: ...


abandoned: ContextVar[Flag | None] = ContextVar("abandoned", default=None)


class Abandoned(Exception):
    """The caller has left, or its deadline has passed."""


class WouldBlock(Abandoned):
    """Work on the event loop has come to something that only a thread may wait for."""


def checkpoint() -> None:
    flag = abandoned.get()
    if flag is not None and flag.is_set():
        raise Abandoned


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that others will need, even if its own caller has left."""
    token = abandoned.set(None)
    try:
        yield
    finally:
        abandoned.reset(token)


class _Moment(float):
    """A flag that is set from this reading of `perf_counter` on."""

    __slots__ = ()

    def is_set(self) -> bool:
        return perf_counter() >= self


def within(seconds: float, work: Callable[..., Result], *arguments: object) -> Result:
    """Do work on this thread. It raises `Abandoned` at its first checkpoint after so many seconds."""
    token = abandoned.set(_Moment(perf_counter() + seconds))
    try:
        return work(*arguments)
    finally:
        abandoned.reset(token)
