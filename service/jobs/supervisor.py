"""Supervises the job worker of `tensorops serve`.

Items run in a process of their own, so they cannot hold the server's GIL or take it down with them.
That process exists only while there is work, and a service that never gets a job never loads the queue's code.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from tensorops.ops.engine import Engine
from tensorops.schemas.errors import TensorOpsError
from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.store.private import open_private
from tensorops.service.store.tensors import Tensors
from tensorops.service.telemetry.metrics import Sample

if TYPE_CHECKING:
    from tensorops.service.jobs.manager import JobManager

log = logging.getLogger("tensorops.jobs")

Returned = TypeVar("Returned")

_TICK = 0.5
_TICKS_PER_TIDY = 10
_TICKS_PER_SWEEP = 600
_STATES = ("queued", "running", "succeeded", "failed", "cancelled")


class Supervisor:
    def __init__(self, settings: Settings, engine: Engine, tensors: Tensors) -> None:
        self._settings, self._engine, self._tensors = settings, engine, tensors
        self._manager: JobManager | None = None
        self._opening = threading.Lock()
        self._wake = threading.Event()
        self._is_stopping = False
        self._worker: subprocess.Popen[bytes] | None = None
        self._pool = ThreadPoolExecutor(8, "tensorops-queue")
        self._thread = threading.Thread(target=self._supervise, name="tensorops-jobs", daemon=True)

    def manager(self) -> "JobManager":
        """Opens the queue if need be. It blocks."""
        with self._opening:
            if self._manager is None:
                from tensorops.service.jobs.manager import JobManager

                self._manager = JobManager(self._settings, self._engine, self._tensors)
            return self._manager

    async def in_thread(self, caller: Caller, action: Callable[["JobManager"], Returned]) -> Returned:
        """Uses a separate thread pool, so that a slow job database holds up no probe and no direct call."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pool, lambda: action(self.manager().within(caller)))

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Checks for work now, instead of at the next tick."""
        self._wake.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._wake.set()
        self._thread.join()
        self._pool.shutdown(cancel_futures=True)
        if self._manager:
            self._manager.connections.close()

    def require_reachable(self) -> None:
        if self._is_in_use:
            self.manager().require_reachable()

    def samples(self) -> Iterator[Sample]:
        waiting, oldest, stalled = self.manager().store.backlog() if self._is_in_use else (0, 0, 0)
        outcomes = {row[0]: row[1:] for row in self.manager().store.outcomes()} if self._is_in_use else {}
        yield Sample("job_items_waiting", "Items that are queued or running", waiting)
        yield Sample("job_oldest_seconds", "The age of the oldest unfinished job", oldest)
        yield Sample("job_stalled_seconds", "The longest that an unfinished job has made no progress", stalled)
        for state in _STATES:
            yield Sample("jobs", "Jobs that are kept, by state", outcomes.get(state, [0])[0], (("state", state),))
        for column, outcome in enumerate(("succeeded", "failed"), 1):
            total = sum(counts[column] for counts in outcomes.values())
            yield Sample("job_items", "Finished items of the jobs that are kept", total, (("outcome", outcome),))

    @property
    def _is_in_use(self) -> bool:
        return bool(self._manager or self._settings.database_url or (self._settings.data_dir / "jobs.db").exists())

    def _supervise(self) -> None:
        """The background loop. Of the processes that share a data folder, only the holder of the lock is active."""
        with open_private(self._settings.data_dir / "locks" / "jobs", "ab") as lock:
            ticks = count()
            while not self._is_stopping:
                try:
                    if self._is_in_use and _try_to_lock(lock.fileno()):
                        self._tick(next(ticks))
                except TensorOpsError as error:
                    log.warning("jobs wait: %s", error.detail)
                except Exception:
                    log.exception("internal error")
                self._wake.wait(_TICK)
                self._wake.clear()
            self._end_worker()

    def _tick(self, tick: int) -> None:
        manager = self.manager()
        manager.folder_lease.renew()
        if self._worker and self._worker.poll() is not None:
            if self._worker.returncode:
                log.warning("the job worker stopped with status %d", self._worker.returncode)
            self._end_worker()
        name = self._tensors.database.identity  # constant, so a new worker takes over the last one's items at once
        if self._settings.run_jobs and not self._worker and manager.leases(name).any_unfinished():
            self._start_worker(name)
        if tick % _TICKS_PER_TIDY == 0:
            manager.tidy()
        if tick % _TICKS_PER_SWEEP == 0:
            for job, namespace, seconds in manager.store.stalled(_TICK * _TICKS_PER_SWEEP):
                log.warning("job stalled", extra={"job": job, "namespace": namespace, "seconds": round(seconds)})
            manager.sweep()

    def _start_worker(self, name: str) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", name]
        settings = self._settings.model_copy(update={"workers": 1})  # It has all the cores.
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | settings.for_child())

    def _end_worker(self) -> None:
        if worker := self._worker:
            self._worker = None
            with worker:  # Closing its input ends it, if it has not handed back its items by then.
                worker.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(3)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
