"""Stopping work that nobody waits for any more. A thread cannot be interrupted, so long loops look in on a flag."""

import threading
from contextvars import ContextVar

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(Exception):
    """The caller has left, or its deadline has passed."""


def checkpoint() -> None:
    flag = abandoned.get()
    if flag is not None and flag.is_set():
        raise Abandoned
