"""The bounded pool for work that Python drives, a tile at a time. `team` runs the passes that are one kernel."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from tensorops.ops.cancellation import check_cancelled

Task = TypeVar("Task")
Result = TypeVar("Result")


_this_thread = threading.local()


def work_in_background() -> None:
    """From now on, this thread has a low priority, and leaves the other kernel threads to other callers."""
    _this_thread.is_in_background = True
    if sys.platform == "linux":  # Elsewhere a priority is the whole process's.
        os.nice(15)


def usable(count: int) -> int:
    """How many of so many threads, itself included, this one may use."""
    return 1 if getattr(_this_thread, "is_in_background", False) else count


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: ThreadPoolExecutor | None = None
        self._pool_pid = 0

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task], at_once: int | None = None) -> list[Result]:
        """Do every task. The calling thread works too, so a busy pool slows a call but never blocks it."""
        if len(tasks) <= 1:
            return [work(task) for task in tasks]
        results: dict[int, Result] = {}
        remaining = iter(range(len(tasks)))  # hands each number to exactly one thread

        def drain() -> None:
            try:
                for number in remaining:
                    check_cancelled()
                    results[number] = work(tasks[number])
            finally:
                deque(remaining, maxlen=0)  # After a failure, the other threads start nothing more.

        # The context carries NumPy's error state, and the flag that says the call is abandoned.
        wanted = min(usable(self.count), len(tasks), at_once or self.count) - 1
        helpers = [self._executor().submit(copy_context().run, drain) for _ in range(wanted)]
        try:
            drain()
        finally:
            # Every helper must be done with the operands before they can be freed, even if this thread has failed.
            failures = [helper.exception() for helper in helpers if not helper.cancel()]
        for failure in failures:
            if failure is not None:
                raise failure
        return [results[number] for number in range(len(tasks))]

    def _executor(self) -> ThreadPoolExecutor:
        if self._pool is None or self._pool_pid != os.getpid():  # A forked child inherits the pool but no threads.
            self._pool = ThreadPoolExecutor(self.count - 1, "tensorops-kernel")
            self._pool_pid = os.getpid()
        return self._pool
