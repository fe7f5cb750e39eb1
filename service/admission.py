"""Admission control: what may run on the event loop, a bounded and fair queue for the rest, and a memory budget."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from tensorops.ops import cancellation
from tensorops.ops.backends.cpu.parallel.threads import work_in_background
from tensorops.ops.engine import Prepared
from tensorops.schemas.errors import Overloaded
from tensorops.schemas.limits import KIB
from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.shares import Shares
from tensorops.service.telemetry.metrics import Metrics

Result = TypeVar("Result")

SMALL_BYTES = 64 * KIB
"""A body or a result up to this size takes nothing from the memory budget."""
LOOP_ALLOWANCE = 0.02
"""Seconds for which one stage of a request may hold the event loop."""
_QUICK_WORK = 2**19
_WORK_PER_STEP = 2**11  # in Python, however small the step
_MOST_ASKING = 4096
_WAITING_THREADS = {"store": 64, "commits": 64, "jobs": 16, "probes": 4, "rollouts": 4}

QueueName: TypeAlias = Literal["calls", "store", "commits", "jobs", "probes", "rollouts"]
"""Calls compute. The others mostly wait, and each has threads of its own, so that an outage holds up nothing else."""


def is_quick(prepared: Prepared | None) -> bool:
    """Whether a plan may run on the event loop, by its estimate and by its latest run."""
    if prepared is None or prepared.timing.seconds > LOOP_ALLOWANCE:
        return False
    return prepared.plan.work + _WORK_PER_STEP * len(prepared.plan.steps) <= _QUICK_WORK


class Admission:
    """Memory may be reserved from any thread. The queues are used only from the event loop."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        threads = max(settings.kernel_threads, 2)  # so that one long call never holds up all the others
        self._calls = _Queue("call", threads, threads + settings.max_queue, metrics.queued.set)
        self._queues = {"calls": self._calls} | {
            name: _Queue(name, threads, _MOST_ASKING, lambda count: None) for name, threads in _WAITING_THREADS.items()
        }
        self._memory, self._metrics = Shares(settings.memory_budget), metrics
        self._uploads, self._quota = Counter[str](), settings.max_resident_bytes
        self._lock = threading.RLock()
        metrics.budget_bytes.set(self._memory.total)

    def reserve(self, caller: Caller, nbytes: int, held: int) -> None:
        """Add to the `held` bytes of one request. A request that is alone always gets what it needs."""
        with self._lock:
            self.require_room(caller, nbytes, held)
            self.release(caller, -nbytes)

    def require_room(self, caller: Caller, nbytes: int, held: int) -> None:
        if self._memory.used > held and not self._memory.has_room(caller, nbytes, held):
            raise Overloaded(
                f"calls in progress hold the memory budget of {self._memory.total:,} bytes "
                "(TENSOROPS_MEMORY_BUDGET_BYTES), or this namespace's share of it; try again shortly"
            )

    def release(self, caller: Caller, nbytes: int) -> None:
        with self._lock:
            self._memory.add(caller, -nbytes)
            self._metrics.reserved_bytes.set(self._memory.used)

    @contextmanager
    def uploading(self, caller: Caller, nbytes: int) -> Iterator[None]:
        """Files that have yet to be committed take at most as much of the disk as the namespace's quota."""
        quota = self._quota if caller.allowance.max_bytes is None else caller.allowance.max_bytes
        if (others := self._uploads[caller.namespace]) and others + nbytes > quota:
            raise Overloaded("the namespace's uploads in progress would come to more than its quota; try again shortly")
        self._uploads[caller.namespace] += nbytes
        try:
            yield
        finally:
            self._uploads[caller.namespace] -= nbytes

    def submit(
        self, caller: Caller, work: Callable[[], Result], abandoned: cancellation.Event, queue: QueueName = "calls"
    ) -> "asyncio.Future[Result]":
        """Queue work for a thread. Once `abandoned` is set, it is skipped, or stops at its next check."""

        def run() -> Result:
            cancellation.abandoned.set(abandoned)
            cancellation.check_cancelled()
            return work()

        return self._queues[queue].submit(caller, partial(copy_context().run, run))

    def stepping_aside(self, caller: Caller, held: int) -> AbstractContextManager[object]:
        """A call that waits for a batch lets the next one start, if the budget has room for more that hold as much."""
        has_room = self._memory.has_room(caller, 2 * self._calls.threads * held)
        return self._calls.stepping_aside(caller.namespace) if has_room else nullcontext()

    def hold_place(self, caller: Caller, future: "asyncio.Future[Any]") -> None:
        """Count work toward the queue's bound until it is done."""
        self._calls.hold_place(caller, future)

    def close(self) -> None:
        for queue in self._queues.values():
            queue.close()


class _Waiting(NamedTuple):
    caller: Caller
    work: Callable[[], Any]
    future: "asyncio.Future[Any]"


class _Queue:
    """The next thread goes to the namespace that has the fewest for its share. One that has none may use a spare.

    Where there are several namespaces, one with a backlog of calls computes in the background.
    """

    def __init__(self, name: str, threads: int, places: int, report: Callable[[int], None]) -> None:
        self.threads = threads
        self._pool = self._backlog_pool = ThreadPoolExecutor(2 * threads, f"tensorops-{name}")
        if name == "call":  # Any number of them may be waiting for a batch.
            self._pool = ThreadPoolExecutor(places + threads, "tensorops-call")
            self._backlog_pool = ThreadPoolExecutor(places + threads, "tensorops-backlog", work_in_background)
        self._places, self._report = Shares(places), report
        self._waiting: dict[str, deque[_Waiting]] = {}
        self._running, self._aside = Counter[str](), Counter[str]()
        self._lock = threading.Lock()

    def submit(self, caller: Caller, work: Callable[[], Result]) -> "asyncio.Future[Result]":
        if not self._places.has_room(caller, 1):
            raise Overloaded(
                "the queue of large calls (TENSOROPS_MAX_QUEUE), or this namespace's share of it, is full; "
                "try again shortly"
            )
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self.hold_place(caller, future)
        with self._changing():
            self._waiting.setdefault(caller.namespace, deque()).append(_Waiting(caller, work, future))
        return future

    def hold_place(self, caller: Caller, future: "asyncio.Future[Any]") -> None:
        def count(change: int) -> None:
            self._places.add(caller, change)
            self._report(self._places.used)

        def finished(future: "asyncio.Future[Any]") -> None:
            if not future.cancelled():
                future.exception()  # Abandoned work has nobody else to look at its outcome.
            count(-1)

        count(+1)
        future.add_done_callback(finished)

    @contextmanager
    def stepping_aside(self, name: str) -> Iterator[None]:
        """This one is for the work's own thread, which does not count as running meanwhile."""
        with self._changing():
            self._aside[name] += 1
            self._running[name] -= 1
        try:
            yield
        finally:
            with self._changing():
                self._aside[name] -= 1
                self._running[name] += 1

    def close(self) -> None:
        with self._changing():
            self._waiting.clear()
        self._pool.shutdown()
        self._backlog_pool.shutdown()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._start_some()

    def _start_some(self) -> None:
        while self._waiting:
            name = min(self._waiting, key=lambda name: self._running[name] / self._waiting[name][0].caller.fraction)
            has_backlog = len(self._waiting[name]) > 1 or self._aside[name] >= self.threads
            pool = self._backlog_pool if has_backlog and self._waiting[name][0].caller.fraction < 1 else self._pool
            # In the background each thread may lead a batch, so it takes one more for the next batches to form.
            most = self.threads + (pool is not self._pool) if self._running[name] else 2 * self.threads
            if self._running.total() >= most:
                return
            waiting = self._waiting.pop(name)  # It goes to the back, so that equals take turns.
            _, work, future = waiting.popleft()
            self._waiting.update({name: waiting} if waiting else {})
            self._running[name] += 1
            pool.submit(self._run, name, work, future)

    def _run(self, name: str, work: Callable[[], Any], future: "asyncio.Future[Any]") -> None:
        """`run_in_executor` would take two more turns of the event loop."""
        loop = future.get_loop()
        try:
            loop.call_soon_threadsafe(self._finished, name, future.set_result, work())
        except BaseException as error:
            loop.call_soon_threadsafe(self._finished, name, future.set_exception, error)

    def _finished(self, name: str, settle: Callable[[Any], None], outcome: Any) -> None:
        settle(outcome)
        with self._changing():
            self._running[name] -= 1
