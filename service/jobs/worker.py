"""The process that runs jobs: `tensorops worker`, or the one that `tensorops serve` keeps beside it."""

import logging
import logging.config
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from tensorops.ops import cancellation
from tensorops.ops.cancellation import Abandoned
from tensorops.ops.engine import Engine
from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.errors import LimitExceeded, StorageFull, TensorOpsError, Unavailable
from tensorops.service.extras import require_extras
from tensorops.service.jobs import failures, saved_refs
from tensorops.service.jobs.items import Item
from tensorops.service.jobs.manager import JobManager
from tensorops.service.jobs.queue.folder_lease import FolderLease
from tensorops.service.jobs.queue.leases import Lease, Leased, Leases, Outcome
from tensorops.service.jobs.runner import Attempt, Runner
from tensorops.service.jobs.space import SMALL_RESULT, ResultQuota
from tensorops.service.jobs.storage import own_storage
from tensorops.service.jobs.streaming.cluster import DaskExecutor
from tensorops.service.jobs.streaming.running import LocalExecutor
from tensorops.service.jobs.streaming.sources import Source
from tensorops.service.settings import Settings
from tensorops.service.store.opening import open_store
from tensorops.service.store.tensors import Resident
from tensorops.service.telemetry import logs

log = logging.getLogger("tensorops.jobs")

Returned = TypeVar("Returned")

_POLL = 0.05
_HEARTBEAT = 0.25  # also how soon a worker learns that its job is cancelled
_RETRY = 1.0


class _Heartbeat:
    """Renews a lease and reports progress. If the lease is lost, the work stops at its next checkpoint."""

    def __init__(
        self, leases: Leases, lease: Lease, folder_lease: FolderLease, seconds: float, stopping: threading.Event
    ) -> None:
        self._leases, self._lease, self._interval, self._stopping = leases, lease, seconds / 4, stopping
        self._folder_lease, self.fraction = folder_lease, 0.0
        self._lost, self._ended = threading.Event(), threading.Event()

    def report(self, fraction: float) -> None:
        self.fraction = fraction

    def require_lease(self) -> None:
        if not _retrying(partial(self._leases.renew, self._lease, self.fraction), self._stopping):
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
        while not self._ended.wait(min(_HEARTBEAT, self._interval)):
            with suppress(Unavailable, StorageFull):  # The lease may yet outlast the outage.
                if not self._leases.renew(self._lease, self.fraction):
                    self._lost.set()
                self._folder_lease.renew()
            if self._stopping.is_set():
                self._lost.set()


class Worker:
    def __init__(self, settings: Settings, name: str, stopping: threading.Event) -> None:
        self._settings, self._stopping = settings, stopping
        tensors = open_store(settings)
        try:
            self._manager = JobManager(settings, Engine(settings), tensors)
        except BaseException:
            tensors.database.close()
            raise
        self._leases = self._manager.leases(name)
        executor = DaskExecutor(settings.dask_scheduler) if settings.dask_scheduler else LocalExecutor(settings)
        self._runner = Runner(self._manager.checker, executor, tensors)

    def run(self, longest_idle: float) -> None:
        self._leases.recover(own=True)
        busy = recovered = time.monotonic()
        while not self._stopping.is_set() and time.monotonic() - busy < longest_idle:
            try:
                if time.monotonic() - recovered > _RETRY:
                    self._manager.folder_lease.renew()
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
        manager = self._manager
        heartbeat = _Heartbeat(self._leases, lease, manager.folder_lease, self._settings.job_lease, self._stopping)
        quota = ResultQuota(self._settings, manager.store, manager.blobs)
        try:
            with heartbeat.beating():
                outcomes = [self._outcome(lease, item, heartbeat, quota) for item in lease.items]
                counted = self._record(lease, outcomes, heartbeat)
        except Abandoned:
            _retrying(partial(self._leases.release, lease), self._stopping)
            counted = set()
        else:
            with own_storage():
                for item, outcome in zip(lease.items, outcomes, strict=True):
                    if item.position not in counted and outcome.result is None:
                        manager.blobs.result(lease.job, item.position, item.token).remove()
                if len(lease.items) == 1 and counted and not outcomes[0].retry_at:
                    manager.blobs.work(lease.job, lease.items[0].position).remove()
        if not counted:  # The job may have been cancelled or deleted, and chunks written since.
            manager.clean_up(lease.job)

    def _record(self, lease: Lease, outcomes: Sequence[Outcome], heartbeat: _Heartbeat) -> set[int]:
        """Records outcomes, waiting out any outage of the database. Results that it refuses become failures."""
        for tries in range(1, self._settings.job_attempts + 2):
            try:
                return self._leases.finish(lease, outcomes)
            except StorageFull as error:
                refusal: TensorOpsError = error
                break
            except Unavailable as error:
                refusal = failures.given_up(error, tries)
                heartbeat.require_lease()
        outcomes = [
            outcome if len(outcome.result or b"") <= SMALL_RESULT else _failure(outcome.position, refusal)
            for outcome in outcomes
        ]
        return self._leases.finish(lease, outcomes)

    def _outcome(self, lease: Lease, leased: Leased, heartbeat: _Heartbeat, quota: ResultQuota) -> Outcome:
        position, attempts, blobs = leased.position, leased.attempts, self._manager.blobs
        about = {"job": lease.job, "item": position}
        try:
            if quota.is_used_up():
                return Outcome(position, False, failures.NO_ROOM, 0)
            encoded = msgpack.encode({"outputs": self._outputs(lease, leased, heartbeat, quota)})
            parts: list[Buffer] = [encoded] if isinstance(encoded, bytes) else encoded
            in_row, size = blobs.keep(blobs.result(lease.job, position, leased.token), parts), sum(map(len, parts))
            quota.add(size, in_row=in_row is not None)
            return Outcome(position, True, in_row, size)
        except Abandoned:
            raise
        except TensorOpsError as raised:
            error = raised
        except MemoryError:
            error = LimitExceeded("the worker ran out of memory; lower TENSOROPS_JOB_MEMORY_BYTES")
        except Exception:
            log.exception("internal error", extra=about)
            error = TensorOpsError("this is a bug in tensorops; the worker's log has it under the job's id")
        if failures.is_transient(error):
            if heartbeat.fraction > leased.fraction:
                heartbeat.require_lease()  # This records the progress, which starts the count again.
                attempts = 1
            if attempts < self._settings.job_attempts:
                pause = failures.pause_after(attempts, self._settings.job_lease)
                log.warning("an item is tried again in %g s: %s", pause, error.detail, extra=about)
                return _failure(position, error)._replace(result_bytes=0, retry_at=time.time() + pause)
            error = failures.given_up(error, attempts)
        if isinstance(error, Unavailable | StorageFull):  # These are for the operator to mend.
            log.warning("an item failed: %s", error.detail, extra=about)
        outcome = _failure(position, error)
        quota.add(outcome.result_bytes, in_row=True)
        return outcome

    def _outputs(self, lease: Lease, leased: Leased, heartbeat: _Heartbeat, quota: ResultQuota) -> list[dict[str, Any]]:
        cancellation.checkpoint()
        blobs = self._manager.blobs
        self._settings.enforce(
            "job_attempts", leased.attempts, "the item's worker stopped each time, and this would be try {}"
        )

        def require_folder() -> None:
            if lease.is_foreign:
                raise Unavailable(
                    "the item needs the resident tensors of the data folder that accepted the job, "
                    "and no server or worker is running on that folder"
                )

        def restore(name: str) -> tuple[Resident, Source]:
            if not blobs.is_shared:
                require_folder()
            return saved_refs.restore(blobs, lease.job, lease.refs, name)

        def check() -> Item:
            document = blobs.load(blobs.item(lease.job, leased.position), leased.payload)
            return self._manager.checker.check(document, restore)

        attempt = Attempt(
            f"{lease.job}-{leased.position}",
            leased.token,
            blobs.work(lease.job, leased.position),
            heartbeat.report,
            heartbeat.require_lease,
            require_folder,
            quota.require,
        )
        return self._runner.run(check, attempt)


def _failure(position: int, error: TensorOpsError) -> Outcome:
    result = failures.encode(error)
    return Outcome(position, False, result, len(result))


def _retrying(action: Callable[[], Returned], stopping: threading.Event) -> Returned:
    """Retries until the queue's database is back. Its outages do not count toward any item's attempts."""
    while True:
        try:
            return action()
        except Unavailable as error:
            log.warning("jobs wait: %s", error.detail)
            if stopping.wait(_RETRY):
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
        except (Unavailable, StorageFull) as error:
            log.warning("jobs wait: %s", error.detail)
            stopping.wait(_RETRY)


def _run_as_child() -> None:
    """The entry point under a `Supervisor`. The process exits when its standard input, a pipe from that, closes."""

    def exit_with_the_server() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_the_server, daemon=True).start()
    os.nice(10)  # Direct calls come first.
    work(Settings(), sys.argv[1], longest_idle=300)


if __name__ == "__main__":
    _run_as_child()
