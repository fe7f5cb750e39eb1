"""Supervises the job worker of `tensorops serve`.

Items run in a process of their own, so they cannot hold the server's GIL or take it down with them.
That process exists only while there is work.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from itertools import count

from tensorops.ops import cancellation
from tensorops.ops.engine import Engine
from tensorops.schemas.errors import TensorOpsError
from tensorops.service.jobs.manager import JobManager
from tensorops.service.settings import Settings
from tensorops.service.store.files.locks import locked
from tensorops.service.store.folder.opening import DataFolder
from tensorops.service.store.tensors.residents import Tensors
from tensorops.service.store.waiting import acquired
from tensorops.service.telemetry.metrics import Sample

log = logging.getLogger("tensorops.jobs")

_TICK = 0.5
_HANDING_BACK = 1.5  # seconds for which a worker that is stopped may put its items back
_TICKS_PER_TIDY = 10
_TICKS_PER_SWEEP = 600
_STATES = ("queued", "running", "succeeded", "failed", "cancelled")
_PROGRESSED = "coalesce(progressed, created)"
_BACKLOG = f"""SELECT sum(total - done - failed), $1 - min(created), $1 - min({_PROGRESSED})
    FROM tensorops_jobs WHERE finished IS NULL"""
_STALLED = f"""SELECT id, namespace, $1 - {_PROGRESSED} FROM tensorops_jobs
    WHERE finished IS NULL AND $1 - {_PROGRESSED} > {_TICK * _TICKS_PER_SWEEP} ORDER BY id LIMIT 100"""


class Supervisor:
    def __init__(self, settings: Settings, engine: Engine, folder: DataFolder, tensors: Tensors) -> None:
        self._settings, self._engine, self._folder, self._tensors = settings, engine, folder, tensors
        self._manager: JobManager | None = None
        self._opening, self._wake, self._stopping = threading.Lock(), threading.Event(), cancellation.Event()
        self._worker: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._supervise, name="tensorops-jobs", daemon=True)

    def manager(self) -> JobManager:
        """Opens the queue if need be. It blocks."""
        with acquired(self._opening, "the job queue to open"):
            self._manager = self._manager or JobManager(self._settings, self._engine, self._folder, self._tensors)
            return self._manager

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Checks for work now, instead of at the next tick."""
        self._wake.set()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()
        self._thread.join()

    def samples(self) -> Iterator[Sample]:
        query = self._folder.queue.database.query
        waiting, oldest, stalled = (float(each or 0) for each in query(_BACKLOG, time.time())[0])
        kept = {
            row[0]: row
            for row in query("SELECT state, count(*), sum(done), sum(failed) FROM tensorops_jobs GROUP BY state")
        }
        yield Sample("job_items_waiting", "Items that are queued or running", waiting)
        yield Sample("job_oldest_seconds", "The age of the oldest unfinished job", oldest)
        yield Sample("job_stalled_seconds", "The longest that an unfinished job has made no progress", stalled)
        for state in _STATES:
            yield Sample("jobs", "Jobs that are kept, by state", kept.get(state, [0, 0])[1], (("state", state),))
        for column, outcome in enumerate(("succeeded", "failed"), 2):
            total = sum(row[column] for row in kept.values())
            yield Sample("job_items", "Finished items of the jobs that are kept", total, (("outcome", outcome),))

    def _supervise(self) -> None:
        """The background loop. Of the processes that share a data folder, only the holder of the lock is active."""
        cancellation.abandoned.set(self._stopping)
        ticks = count()
        with contextlib.suppress(cancellation.Abandoned), locked(self._settings.data_dir / "locks/jobs", "its turn"):
            try:
                while not self._stopping.is_set():
                    try:
                        self._tick(self.manager(), next(ticks))
                    except TensorOpsError as error:
                        log.warning("jobs wait: %s", error.detail)
                    except Exception as error:
                        if not isinstance(error, cancellation.Abandoned):
                            log.exception("internal error")
                    self._wake.wait(_TICK)
                    self._wake.clear()
            finally:
                self._end_worker()

    def _tick(self, manager: JobManager, tick: int) -> None:
        manager.renew_folder()
        if self._worker and self._worker.poll() is not None:
            if self._worker.returncode:
                log.warning("the job worker stopped with status %d", self._worker.returncode)
            self._end_worker()
        name = self._folder.identity  # constant, so a new worker takes over the last one's items at once
        if self._settings.run_jobs and not self._worker and manager.leases(name).any_unfinished():
            self._start_worker(name)
        if tick % _TICKS_PER_TIDY == 0:
            manager.tidy()
        if tick % _TICKS_PER_SWEEP == 0:
            for job, namespace, seconds in manager.queue.database.query(_STALLED, time.time()):
                log.warning("job stalled", extra={"job": job, "namespace": namespace, "seconds": round(seconds)})
            manager.sweep()

    def _start_worker(self, name: str) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", name]
        settings = self._settings.model_copy(update={"workers": 1})  # It has all the cores.
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | settings.for_child())

    def _end_worker(self) -> None:
        if worker := self._worker:
            self._worker = None
            with worker:
                worker.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(_HANDING_BACK)
                worker.kill()
