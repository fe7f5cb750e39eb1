"""Which of a lease's items may run side by side."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorops.service.jobs.queue.leases import Lease


class RunsAlone(Exception):
    """The item needs a lease of its own, on which it can report progress and give way."""


class Admission:
    """Together they keep to one item's memory."""

    def __init__(self, lease: Lease, memory: int) -> None:
        self._memory, self._used, self._freed = memory, 0, threading.Condition()
        self._lease, self.is_open = lease, True
        """Until a large item turns out not to run in one piece."""

    @contextmanager
    def admit(self, peak_bytes: int | None) -> Iterator[None]:
        if peak_bytes is None and not self._lease.is_small:
            self.is_open = False
            if len(self._lease.items) > 1:
                raise RunsAlone
        nbytes = min(peak_bytes or 0, self._memory)
        with self._freed:
            self._freed.wait_for(lambda: self._used + nbytes <= self._memory)
            self._used += nbytes
        try:
            yield
        finally:
            with self._freed:
                self._used -= nbytes
                self._freed.notify_all()
