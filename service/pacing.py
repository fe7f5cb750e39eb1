"""Letting calls go first while a model is imported, checked and warmed up.

That is seconds of Python. A call takes the GIL many times, and would wait a whole switch interval each time. A low
priority would be worse, since the thread would then sleep with the GIL. So the interval is short meanwhile, and the
thread rests between nodes, wherever it looks for a cancellation. A full collection of garbage holds the GIL while it
walks every loaded model, so those that fall due meanwhile become one, at a quiet moment if there is one soon.
"""

import gc
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tensorops.ops import cancellation

Result = TypeVar("Result")

# In seconds.
_SWITCH_INTERVAL = 0.0002
_TURN = 0.002
_LONGEST_REST = 0.1
_QUIET = 0.5  # without a call, after which there is nobody to rest for
_LONGEST_POSTPONING = 30

_REST_PER_WORK = 2
_USUAL_INTERVAL, _USUAL_THRESHOLD, _NEVER = sys.getswitchinterval(), gc.get_threshold()[2], 2**30


class Pacer:
    def __init__(self, last_call: Callable[[], float], most_rest: float) -> None:
        """`last_call` tells when a call was last answered. One piece of work rests for `most_rest` seconds in all."""
        self.last_call, self.most_rest, self.count = last_call, most_rest, 0
        self._lock, self._collection_due = threading.Lock(), 0.0

    def run(self, work: Callable[[], Result]) -> Result:
        token = cancellation.abandoned.set(_Resting(self, cancellation.abandoned.get()))
        self._add(+1)
        try:
            return work()
        finally:
            self._add(-1)
            cancellation.abandoned.reset(token)

    def collect_later(self) -> None:
        """No full one is made but the one that `collect_if_due` then makes."""
        if not self._collection_due:
            gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
            self._collection_due = time.perf_counter() + _LONGEST_POSTPONING

    def collect_if_due(self) -> None:
        if (due := self._collection_due) and time.perf_counter() > min(due, self.last_call() + _QUIET):
            self._collection_due = 0.0
            gc.set_threshold(*gc.get_threshold()[:2], _USUAL_THRESHOLD)
            gc.collect()

    def _add(self, change: int) -> None:
        with self._lock:
            self.count += change
            sys.setswitchinterval(_SWITCH_INTERVAL if self.count else _USUAL_INTERVAL)


class _Resting:
    """Stands in for a cancellation flag."""

    def __init__(self, pacer: Pacer, flag: cancellation.Flag) -> None:
        self._pacer, self._flag, self.word, self.deadline = pacer, flag, flag.word, flag.deadline
        self._began = self._turn_began = time.perf_counter()
        self._thread, self._worked, self._rest_left = threading.get_ident(), time.thread_time(), pacer.most_rest

    def is_set(self) -> bool:
        if (now := time.perf_counter()) > self._turn_began + _TURN and threading.get_ident() == self._thread:
            worked, self._worked = self._worked, time.thread_time()
            if self._rest_left > 0 and self._pacer.last_call() > max(self._began, now - _QUIET):
                self._pacer.collect_later()
                share = (_REST_PER_WORK + 1) * self._pacer.count - 1  # All such threads together get one part.
                time.sleep(rest := min((self._worked - worked) * share, _LONGEST_REST))
                self._rest_left -= rest
            self._turn_began = time.perf_counter()
        return self._flag.is_set()
