"""The process that runs jobs: `tensorops worker`, or the one that `tensorops serve` keeps beside it."""

import logging
import logging.config
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tensorops.ops import cancellation
from tensorops.ops.cancellation import Abandoned
from tensorops.ops.engine import Engine
from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.errors import LimitExceeded, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.limits import TRUSTED
from tensorops.service.extras import require_extras
from tensorops.service.jobs import snapshots
from tensorops.service.jobs.items import Item
from tensorops.service.jobs.manager import Desk
from tensorops.service.jobs.queue.leases import Lease, Leased, Leases, Outcome
from tensorops.service.jobs.runner import Attempt, Runner
from tensorops.service.jobs.storage import own_storage
from tensorops.service.jobs.streaming.running import DaskExecutor, LocalExecutor
from tensorops.service.settings import Settings
from tensorops.service.store.database import Database
from tensorops.service.store.tensors import Tensors
from tensorops.service.telemetry import logs

log = logging.getLogger("tensorops.jobs")

_POLL = 0.05
_REPORT = 0.2
_RETRY = 1.0


class _Heartbeat:
    """Keeps a lease and reports progress. If the lease is lost, the work stops at its next checkpoint."""

    def __init__(self, leases: Leases, lease: Lease, seconds: float, stopping: threading.Event) -> None:
        self._leases, self._lease, self._interval, self._stopping = leases, lease, seconds / 4, stopping
        self._fraction = 0.0
        self._lost, self._ended = threading.Event(), threading.Event()

    def report(self, fraction: float) -> None:
        self._fraction = fraction

    def require_lease(self) -> None:
        if not self._leases.renew(self._lease, self._fraction):
            raise Abandoned

    @contextmanager
    def beating(self) -> Iterator[None]:
        thread = threading.Thread(target=self._beat, name="tensorops-heartbeat", daemon=True)
        token = cancellation.abandoned.set(self._lost)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
            thread.join()
            cancellation.abandoned.reset(token)

    def _beat(self) -> None:
        renewed, reported = time.monotonic(), 0.0
        while not self._ended.wait(min(_REPORT, self._interval)):
            if self._fraction != reported or time.monotonic() - renewed >= self._interval:
                with suppress(Unavailable, StorageFull):  # The lease may yet outlast the outage.
                    renewed, reported = time.monotonic(), self._fraction
                    if not self._leases.renew(self._lease, reported):
                        self._lost.set()
            if self._stopping.is_set():
                self._lost.set()


class Worker:
    def __init__(self, settings: Settings, name: str, stopping: threading.Event) -> None:
        self._settings, self._stopping = settings, stopping
        tensors = Tensors(Database(settings.data_dir, sync=settings.sync), settings.max_resident_bytes)
        try:
            self._desk = Desk(settings, Engine(settings), tensors)
        except BaseException:
            tensors.database.close()
            raise
        self._leases = self._desk.leases(name)
        executor = DaskExecutor(settings.dask_scheduler) if settings.dask_scheduler else LocalExecutor(settings)
        self._runner = Runner(self._desk.checker, executor, tensors)

    def run(self, longest_idle: float) -> None:
        self._leases.recover(own=True)
        busy = recovered = time.monotonic()
        while not self._stopping.is_set() and time.monotonic() - busy < longest_idle:
            try:
                if time.monotonic() - recovered > _RETRY:
                    self._leases.recover()
                    recovered = time.monotonic()
                if lease := self._leases.take():
                    self._serve(lease)
                    busy = time.monotonic()
                else:
                    self._stopping.wait(_POLL)
            except (Unavailable, StorageFull) as error:
                log.warning("jobs wait: %s", error.detail)
                self._stopping.wait(_RETRY)
                busy = time.monotonic()

    def _serve(self, lease: Lease) -> None:
        heartbeat = _Heartbeat(self._leases, lease, self._settings.job_lease, self._stopping)
        try:
            with heartbeat.beating():
                outcomes = [self._outcome(lease, item, heartbeat) for item in lease.items]
                counted = self._persistently(partial(self._leases.finish, lease, outcomes))
        except (Abandoned, Unavailable, StorageFull) as error:
            self._persistently(partial(self._leases.release, lease))
            if isinstance(error, Abandoned):
                return
            raise
        blobs = self._desk.blobs
        with own_storage():
            for item, outcome in zip(lease.items, outcomes, strict=True):
                if item.position not in counted and outcome.result is None:
                    blobs.result(lease.job, item.position, item.token).remove()
            if len(lease.items) == 1 and counted:
                blobs.work(lease.job, lease.items[0].position).remove()

    def _outcome(self, lease: Lease, leased: Leased, heartbeat: _Heartbeat) -> Outcome:
        document: dict[str, Any]
        try:
            document = {"outputs": self._outputs(lease, leased, heartbeat)}
        except (Abandoned, Unavailable):
            raise
        except TensorOpsError as error:
            document = {"error": error.to_problem()}
        except MemoryError:
            document = {
                "error": LimitExceeded("the worker ran out of memory; lower TENSOROPS_JOB_MEMORY_BYTES").to_problem()
            }
        except Exception:
            log.exception("internal error", extra={"job": lease.job, "item": leased.position})
            document = {
                "error": TensorOpsError(
                    "this is a bug in tensorops; the worker's log has it under the job's id"
                ).to_problem()
            }
        encoded, blobs = msgpack.encode(document), self._desk.blobs
        parts: list[Buffer] = [encoded] if isinstance(encoded, bytes) else encoded
        in_row = blobs.keep(blobs.result(lease.job, leased.position, leased.token), parts)
        return Outcome(leased.position, "outputs" in document, in_row, sum(map(len, parts)))

    def _outputs(self, lease: Lease, leased: Leased, heartbeat: _Heartbeat) -> list[dict[str, Any]]:
        cancellation.checkpoint()
        blobs = self._desk.blobs
        self._settings.enforce(
            "job_attempts", leased.attempts, "the item's worker stopped each time, and this would be try {}"
        )

        def check() -> Item:
            payload = blobs.fetch(blobs.item(lease.job, leased.position), leased.payload)
            restore = partial(snapshots.restore, blobs, lease.job, lease.refs)
            return self._desk.checker.check(msgpack.decode(payload, TRUSTED), restore)

        work = blobs.work(lease.job, leased.position)
        return self._runner.run(
            check,
            Attempt(f"{lease.job}-{leased.position}", leased.token, work, heartbeat.report, heartbeat.require_lease),
        )

    def _persistently(self, action: Any) -> Any:
        """Finished work is worth waiting for the database to come back."""
        while True:
            try:
                return action()
            except Unavailable:
                if self._stopping.wait(_RETRY):
                    raise


def work(settings: Settings, name: str | None = None, longest_idle: float = float("inf")) -> None:
    """Run jobs until SIGTERM or SIGINT, and then hand back what is unfinished."""
    logging.config.dictConfig(logs.configuration(settings.log_level))
    require_extras(settings)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())  # A handler must take no lock.
    while not stopping.is_set():
        try:
            worker = Worker(settings, name or secrets.token_hex(8), stopping)
            log.info("running jobs")
            worker.run(longest_idle)
            return
        except Unavailable as error:
            log.warning("jobs wait: %s", error.detail)
            stopping.wait(_RETRY)


def _beside_a_server() -> None:
    """The supervisor holds our standard input open for as long as it lives."""

    def exit_with_the_server() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_the_server, daemon=True).start()
    os.nice(10)  # Direct calls come first.
    work(Settings(), sys.argv[1], longest_idle=300)


if __name__ == "__main__":
    _beside_a_server()
