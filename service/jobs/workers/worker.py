"""The process that runs jobs: `tensorops worker`, or the one that `tensorops serve` keeps beside it."""

import gc
import logging
import logging.config
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.cancellation import Abandoned
from tensorops.ops.engine import Engine
from tensorops.schemas.errors import StorageFull, TensorOpsError, Unavailable
from tensorops.service.extras import require_extras
from tensorops.service.jobs import failures
from tensorops.service.jobs.manager import JobManager
from tensorops.service.jobs.queue.leases import Lease, Outcome
from tensorops.service.jobs.queue.space import SMALL_RESULT
from tensorops.service.jobs.streaming.cluster import DaskExecutor
from tensorops.service.jobs.streaming.running import LocalExecutor
from tensorops.service.jobs.workers.heartbeat import Heartbeat, retrying
from tensorops.service.jobs.workers.runner import Runner
from tensorops.service.jobs.workers.turns import Loads, Turn, failure
from tensorops.service.settings import Settings
from tensorops.service.stopping import end_after_a_signal
from tensorops.service.store.blobs.remote import Expired
from tensorops.service.store.folder.opening import DataFolder
from tensorops.service.store.tensors.residents import Tensors
from tensorops.service.telemetry import logs

log = logging.getLogger("tensorops.jobs")

_POLL = 0.05
_RETRY = 1.0


class Worker:
    def __init__(self, settings: Settings, name: str, stopping: threading.Event) -> None:
        self._settings, self._stopping = settings, stopping
        self._folder = folder = DataFolder(settings)
        folder.claim()
        try:
            self._manager = JobManager(settings, Engine(settings), folder, Tensors(folder.store, settings.data_dir))
        except BaseException:
            folder.close()
            raise
        self._leases, self._loads = self._manager.leases(name), Loads()
        self._cores = Threads(settings.kernel_threads)
        self._executor = DaskExecutor(settings.dask_scheduler) if settings.dask_scheduler else LocalExecutor(settings)

    def run(self, longest_idle: float) -> None:
        self._leases.recover(own=True)
        busy = recovered = time.monotonic()
        while not self._stopping.is_set() and time.monotonic() - busy < longest_idle:
            try:
                if time.monotonic() - recovered > _RETRY:
                    self._manager.renew_folder()
                    self._manager.unmap()
                    self._leases.recover()
                    recovered = time.monotonic()
                if lease := self._leases.take():
                    with nullcontext() if lease.is_small else self._serving_small_items(lease.job):
                        self._serve(lease)
                    busy = time.monotonic()
                else:
                    self._loads = Loads()  # What it has mapped keeps its room on the disk.
                    self._stopping.wait(_POLL)
            except (Unavailable, StorageFull) as error:
                log.warning("jobs wait: %s", error.detail)
                self._stopping.wait(_RETRY)
                busy = time.monotonic()

    @contextmanager
    def _serving_small_items(self, beside: str) -> Iterator[None]:
        """While a large item runs, a second thread runs other jobs' small ones."""
        ended = threading.Event()

        def serve() -> None:
            pause = _POLL
            while not ended.wait(pause) and not self._stopping.is_set():
                try:
                    if lease := self._leases.take(beside):
                        self._serve(lease)
                    pause = 0 if lease else _POLL
                except (Unavailable, StorageFull) as error:
                    log.warning("jobs wait: %s", error.detail)
                    pause = _RETRY

        thread = threading.Thread(target=serve, name="tensorops-small-items", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _serve(self, lease: Lease) -> None:
        manager = self._manager.within(lease.submitter, lease.first_root)
        heartbeat = Heartbeat(self._leases, lease, self._stopping, manager.renew_folder)
        turn = Turn(manager, Runner(manager.checker, self._executor, manager.tensors), self._loads, lease, heartbeat)
        for_files = manager.checker.roots.threads  # Small items are mostly Python's work, or waiting.
        threads = for_files if lease.is_small or for_files.count > self._cores.count else self._cores
        try:
            with heartbeat.beating(), turn.new_blobs:
                outcomes = turn.run(threads)
                counted = self._record(lease, outcomes, heartbeat)
        except (Abandoned, Expired):
            outcomes, counted = [], set()
        if not lease.is_small:
            self._leases.paces[lease.job] = turn.pace(len(outcomes))
        if len(outcomes) < len(lease.items):
            retrying(partial(self._leases.release, lease), self._stopping)
        turn.tidy(outcomes, counted)
        manager.clean_up(lease.job)  # It may have ended, or have been cancelled and had chunks written since.

    def _record(self, lease: Lease, outcomes: Sequence[Outcome], heartbeat: Heartbeat) -> set[int]:
        """Records outcomes, waiting out any outage of the database. Results that it refuses become failures."""
        for tries in range(1, self._settings.job_attempts + 2):
            try:
                return self._leases.finish(lease, outcomes)
            except Expired:
                raise
            except StorageFull as error:
                refusal: TensorOpsError = error
                break
            except Unavailable as error:
                refusal = failures.given_up(error, tries)
                heartbeat.require_lease()
        outcomes = [
            outcome if outcome.result_bytes <= SMALL_RESULT else failure(outcome.position, refusal)
            for outcome in outcomes
        ]
        return self._leases.finish(lease, outcomes)


def work(settings: Settings, name: str | None = None, longest_idle: float = float("inf")) -> None:
    """Run jobs until SIGTERM or SIGINT, and then hand back what is unfinished."""
    logging.config.dictConfig(logs.configuration(settings.log_level))
    require_extras(settings)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())  # A handler must take no lock.
    end_after_a_signal(settings.drain_timeout)
    while not stopping.is_set():
        try:
            worker = Worker(settings, name or secrets.token_hex(8), stopping)
            gc.freeze()  # Collections would otherwise go over all that has been imported.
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
    os.nice(19)  # Direct calls come first.
    work(Settings.from_parent(), sys.argv[1], longest_idle=300)


if __name__ == "__main__":
    _run_as_child()
