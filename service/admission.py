"""Admission control: what may run on the event loop, a bounded queue for the rest, and a memory budget."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from tensorops.ops import cancellation
from tensorops.ops.engine import Prepared
from tensorops.schemas.errors import Overloaded
from tensorops.schemas.limits import KIB
from tensorops.service.settings import Settings
from tensorops.service.telemetry.metrics import Metrics

Result = TypeVar("Result")

SMALL_BYTES = 64 * KIB
"""A body or a result up to this size takes nothing from the memory budget."""
LOOP_ALLOWANCE = 0.02
"""Seconds for which one stage of a request may hold the event loop."""
_QUICK_WORK = 2**19
_WORK_PER_STEP = 2**11  # in Python, however small the step


def is_quick(prepared: Prepared | None) -> bool:
    """Whether a plan may run on the event loop, by its estimate and by its latest run."""
    if prepared is None or prepared.timing.seconds > LOOP_ALLOWANCE:
        return False
    return prepared.plan.work + _WORK_PER_STEP * len(prepared.plan.steps) <= _QUICK_WORK


class Admission:
    """Memory may be reserved from any thread. The queue is used only from the event loop."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._budget, self._metrics = settings.memory_budget, metrics
        threads = max(settings.kernel_threads, 2)  # so that one long call never holds up all the others
        self._pool = ThreadPoolExecutor(threads, "tensorops-call")
        self._places = threads + settings.max_queue
        self._reserved = self._admitted = 0
        self._lock = threading.RLock()
        metrics.budget_bytes.set(self._budget)

    def reserve(self, nbytes: int, held: int) -> None:
        """Add to the `held` bytes of one request. A request that is alone always gets what it needs."""
        with self._lock:
            self.require_room(nbytes, held)
            self.release(-nbytes)

    def require_room(self, nbytes: int, held: int) -> None:
        if self._reserved + nbytes > self._budget and self._reserved > held:
            raise Overloaded(
                f"calls in progress hold the memory budget of {self._budget:,} bytes "
                "(TENSOROPS_MEMORY_BUDGET_BYTES); try again shortly"
            )

    def release(self, nbytes: int) -> None:
        with self._lock:
            self._reserved -= nbytes
            self._metrics.reserved_bytes.set(self._reserved)

    def submit(self, work: Callable[[], Result], abandoned: threading.Event) -> "asyncio.Future[Result]":
        """Queue work for a thread. Once `abandoned` is set, it is skipped, or stops at its next checkpoint."""
        if self._admitted >= self._places:
            raise Overloaded("the queue of large calls is full (TENSOROPS_MAX_QUEUE); try again shortly")

        def run() -> Result:
            cancellation.abandoned.set(abandoned)
            cancellation.checkpoint()
            return work()

        future = asyncio.get_running_loop().run_in_executor(self._pool, copy_context().run, run)
        self.hold_place(future)
        return future

    def hold_place(self, future: "asyncio.Future[Any]") -> None:
        """Count work toward the queue's bound until it is done."""
        self._count(+1)
        future.add_done_callback(self._finished)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _finished(self, future: "asyncio.Future[Any]") -> None:
        if not future.cancelled():
            future.exception()  # Abandoned work has nobody else to look at its outcome.
        self._count(-1)

    def _count(self, change: int) -> None:
        self._admitted += change
        self._metrics.queued.set(self._admitted)
