"""One job's turn on a worker: runs the items of a lease, and turns what happens to each into its outcome."""

import logging
import time
from collections.abc import Container, Sequence
from typing import Any

from tensorops.ops.cancellation import Abandoned, check_cancelled
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.errors import LimitExceeded, StorageFull, TensorOpsError, Unavailable
from tensorops.service.jobs import each, failures
from tensorops.service.jobs.heartbeat import Heartbeat
from tensorops.service.jobs.manager import JobManager
from tensorops.service.jobs.queue.leases import Lease, Leased, Outcome
from tensorops.service.jobs.runner import Attempt, ItemResult, Runner, is_needed_for_a_retry
from tensorops.service.jobs.saved_documents import SavedDocuments
from tensorops.service.jobs.space import ResultQuota
from tensorops.service.jobs.streaming import publishing
from tensorops.service.jobs.streaming.sources import Source
from tensorops.service.store.paths import own_storage
from tensorops.service.store.tensors import Resident

log = logging.getLogger("tensorops.jobs")

_LONGEST = 1.0  # seconds, after which no further item of a batch is begun


class Turn:
    def __init__(
        self, manager: JobManager, runner: Runner, documents: SavedDocuments, lease: Lease, heartbeat: Heartbeat
    ) -> None:
        self._runner, self._documents, self._lease, self._heartbeat = runner, documents, lease, heartbeat
        self._settings, self._blobs = manager.settings, manager.blobs
        self._quota = ResultQuota(manager.settings, manager.store, manager.blobs)
        self._leased = {item.position: item for item in lease.items}
        self._staged: dict[int, Sequence[publishing.Staged]] = {}
        self._without_work: set[int] = set()

    def run(self) -> list[Outcome]:
        """The outcomes of as many items as there was time for. Their local files are synced together, at the end."""
        first, deadline = self._lease.items[0], time.monotonic() + _LONGEST

        def in_time(item: Leased) -> Outcome | None:
            return self._outcome(item) if item is first or time.monotonic() < deadline else None

        try:
            outcomes = list(filter(None, self._runner.checker.roots.threads.map(in_time, self._lease.items)))
        except BaseException:
            for staged in self._staged.values():
                publishing.discard(staged)
            raise
        errors = publishing.commit(self._staged, self._heartbeat.require_lease)
        failed = {position: self._failed(position, error) for position, error in errors.items()}
        return [failed.get(outcome.position, outcome) for outcome in outcomes]

    def tidy(self, outcomes: Sequence[Outcome], counted: Container[int]) -> None:
        """Removes the results that did not count, and the work of the items that have ended."""
        job = self._lease.job
        with own_storage():
            for outcome in outcomes:
                position = outcome.position
                if position not in counted:
                    if outcome.result is None:
                        self._blobs.result(job, position, self._leased[position].token).remove()
                elif not outcome.retry_at and position not in self._without_work:
                    work = self._blobs.work(job, position)
                    if outcome.succeeded or not is_needed_for_a_retry(work):
                        work.remove()

    def resident(self, name: str) -> tuple[Resident, Source]:
        self._require_blobs()
        return self._documents.resident(self._lease.job, self._lease.refs, name)

    def program(self, name: str) -> Program:
        self._require_blobs()
        return self._documents.program(self._lease.job, name)

    def _outcome(self, leased: Leased) -> Outcome:
        position, quota = leased.position, self._quota
        try:
            if quota.is_used_up():
                return Outcome(position, False, failures.NO_ROOM, 0)
            ran = self._run(leased)
            self._staged[position] = ran.staged
            encoded = msgpack.encode({"outputs": ran.outputs})
            parts: list[Buffer] = [encoded] if isinstance(encoded, bytes) else encoded
            in_row = self._blobs.keep(self._blobs.result(self._lease.job, position, leased.token), parts)
            quota.add(size := sum(map(len, parts)), in_row=in_row is not None)
            if not ran.has_work:
                self._without_work.add(position)
            # A result that only says where the outputs went need never be fetched, so it takes none of the quota.
            has_data = any(output.keys() & {"data", "b64"} for output in ran.outputs)
            return Outcome(position, True, in_row, size if has_data else 0)
        except Abandoned:
            raise
        except TensorOpsError as raised:
            error = raised
        except MemoryError:
            error = LimitExceeded("the worker ran out of memory; lower TENSOROPS_JOB_MEMORY_BYTES")
        except Exception:
            log.exception("internal error", extra={"job": self._lease.job, "item": position})
            error = TensorOpsError("this is a bug in tensorops; the worker's log has it under the job's id")
        publishing.discard(self._staged.pop(position, ()))
        return self._failed(position, error)

    def _failed(self, position: int, error: TensorOpsError) -> Outcome:
        leased, settings, about = self._leased[position], self._settings, {"job": self._lease.job, "item": position}
        if failures.is_transient(error):
            attempts = leased.attempts
            if self._heartbeat.fraction > leased.fraction:
                self._heartbeat.require_lease()  # This records the progress, which starts the count again.
                attempts = 1
            if attempts < settings.job_attempts:
                pause = failures.pause_after(attempts, settings.job_lease)
                log.warning("an item is tried again in %g s: %s", pause, error.detail, extra=about)
                return failure(position, error)._replace(result_bytes=0, retry_at=time.time() + pause)
            error = failures.given_up(error, attempts)
        if isinstance(error, Unavailable | StorageFull):  # These are for the operator to mend.
            log.warning("an item failed: %s", error.detail, extra=about)
        outcome = failure(position, error)
        self._quota.add(outcome.result_bytes, in_row=True)
        return outcome

    def _run(self, leased: Leased) -> ItemResult:
        check_cancelled()
        job, heartbeat = self._lease.job, self._heartbeat
        self._settings.enforce(
            "job_attempts", leased.attempts, "the item's worker stopped each time, and this would be try {}"
        )
        attempt = Attempt(
            f"{job}-{leased.position}",
            leased.token,
            self._blobs.work(job, leased.position),
            heartbeat.report,
            heartbeat.require_lease,
            self._require_folder,
            self._quota.require,
        )
        return self._runner.run(self._document(leased), self, attempt)

    def _document(self, leased: Leased) -> Any:
        document = self._blobs.load(self._blobs.item(self._lease.job, leased.position), leased.payload)
        if type(document) is not list:
            return document
        self._require_blobs()
        index, stem = document
        return each.Template(self._documents.template(self._lease.job, index)).item(str(leased.file), stem)

    def _require_blobs(self) -> None:
        if not self._blobs.is_shared:
            self._require_folder()

    def _require_folder(self) -> None:
        if self._lease.is_foreign:
            raise Unavailable(
                "the item needs the tensors or programs of the data folder that accepted the job, "
                "and no server or worker is running on that folder"
            )


def failure(position: int, error: TensorOpsError) -> Outcome:
    result = failures.encode(error)
    return Outcome(position, False, result, len(result))
