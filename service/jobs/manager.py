"""The job operations behind the routes. Every method blocks, so it runs on a thread."""

import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from tensorops.ops.cancellation import Abandoned, within
from tensorops.ops.engine import Engine
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest, NotFound, NotReady, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import Job
from tensorops.schemas.requests import JobRequest
from tensorops.service.extras import require_extras
from tensorops.service.jobs import failures, migration
from tensorops.service.jobs.items.checking import ItemChecker
from tensorops.service.jobs.items.submission import Submission
from tensorops.service.jobs.queue.jobs import Jobs, created_at, log, new_id
from tensorops.service.jobs.queue.leases import Leases
from tensorops.service.jobs.queue.space import Space
from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.store import replies
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import DuplicateKey, Row, UnansweredCommit
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.folder.copying import copy_row
from tensorops.service.store.folder.locations import owner_tag
from tensorops.service.store.folder.opening import DataFolder
from tensorops.service.store.pins import Pins
from tensorops.service.store.programs.stored import Programs
from tensorops.service.store.replies import Answer, IdempotencyKey
from tensorops.service.store.storage import OVERDRAFT, ROW_BYTES
from tensorops.service.store.tensors.residents import Tensors
from tensorops.service.store.tensors.snapshots import with_snapshot

_PAGE_BYTES = 16 * MIB
_BRIEFLY = 1  # seconds for cleaning up, which the next tidying or sweep would finish
_INTERRUPTED = """SELECT DISTINCT job, item.namespace, own.state
    FROM tensorops_items AS item LEFT JOIN tensorops_jobs AS own ON id = job
    WHERE id IS NULL OR own.state = 'cancelled' AND item.state IN ('queued', 'running')"""


class JobManager:
    def __init__(self, settings: Settings, engine: Engine, folder: DataFolder, tensors: Tensors) -> None:
        """It opens the queue, and so blocks."""
        self.settings, self.tensors, self.queue, self._caller = settings, tensors, folder.queue, Caller()
        self.checker = ItemChecker(settings, engine)
        self.work = StoragePath.of(settings.object_store or str(settings.data_dir / "jobs"))
        """Under each job's id, it has the finished chunks of the items that stream."""
        self._folder = "shared" if settings.shared_store else folder.identity
        self._tag = owner_tag(settings, folder.identity)
        self._in_store = self._for_workers = Pins(tensors, Programs(tensors, settings.data_dir, engine))
        if settings.database_url and settings.object_store and not settings.shared_store:  # They get a copy.
            copies = Tensors(self.queue, settings.data_dir)
            self._for_workers = Pins(copies, Programs(copies, settings.data_dir, engine))
        self.are_pins_local = bool(settings.database_url and not settings.object_store)
        """Whether the queue has workers that cannot reach the pins."""
        migration.convert(self.queue, self._for_workers, self.work, self._folder if self.are_pins_local else None)
        self.renew_folder: Callable[[], None] = self.leases("").renew_folder if settings.database_url else lambda: None

    def within(self, caller: Caller, first_root: str | None = None) -> Self:
        """The same queue, with the jobs, tensors, programs and roots of the caller's namespace."""
        view, own = copy.copy(self), (caller.namespace, caller.allowance.max_bytes)
        view.tensors, view.queue, view._caller = self.tensors.within(*own), self.queue.within(*own), caller
        view.checker = self.checker.within(caller.allowance.allow_root, first_root)
        return view

    @property
    def jobs(self) -> Jobs:
        return Jobs(self.queue, self.settings.run_jobs)

    @property
    def space(self) -> Space:
        return Space(self.queue, self.settings, self._expire)

    def leases(self, worker: str) -> Leases:
        return Leases(self.queue, worker, self._folder, self.settings.job_lease)

    def pins(self, job: str) -> Pins:
        return self._for_workers.of(job, self.queue.namespace, self.queue.own_quota)

    def with_room(self) -> Self:
        """Refuses a job before it is checked."""
        self.space.require_places(self._caller, 1)
        self.space.require_results_read()
        return self

    def check(self, document: Any) -> Callable[[IdempotencyKey | None], Job]:
        """Checks every item and pins what it reads. Gives the function that queues the job."""
        require_extras(self.settings.model_copy(update={"allow_root": self.checker.roots.allowed}))
        request = validate(JobRequest, document)
        if not request.items:
            raise InvalidRequest("a job needs at least one item", ("items",))
        self.settings.enforce("max_job_items", len(request.items), "the job has {} items", "split it")
        pins = self._in_store.of(job := new_id(self._tag), self.queue.namespace)
        try:
            submission = with_snapshot(pins, partial(Submission, request.items, self.checker, pins)).value
        except Exception:
            _briefly(pins.release)
            raise
        return partial(self._enqueue, job, submission, request.name)

    def results(self, job: str, start: int, limit: int, state: str | None = None) -> tuple[list[dict[str, Any]], bool]:
        """From `start` on, each item's index with its outputs or its error; and whether there are more."""
        if not 0 <= start < (found := self.jobs.get(job)).progress.total:
            return [], False
        rows, has_more = self.jobs.results(job, start, limit, _PAGE_BYTES, state)
        files = ({"file": row["file"]} if row["file"] else {} for row in rows)
        return [
            {"index": row["position"], **file, **self._result(found, row)}
            for row, file in zip(rows, files, strict=True)
        ], has_more

    def result(self, job: str, index: int) -> dict[str, Any]:
        """One item's entry of `results`. Its error is raised, and so counts as fetched."""
        entries, _ = self.results(job, index, 1)
        if not entries:
            total = self.jobs.get(job).progress.total
            raise NotFound(f"the job has no such item; its indices go from 0 to {total - 1}")
        if "error" in entries[0]:
            self.record_fetched(job, entries)
            raise TensorOpsError.from_problem(entries[0]["error"])
        return entries[0]

    def record_fetched(self, job: str, entries: Sequence[Mapping[str, Any]]) -> None:
        """The caller has these entries of `results`. Once it has all of a job's, the job may give way to others."""
        failed = [each["index"] for each in entries if "error" in each and each["error"]["code"] != NotReady.code]
        with contextlib.suppress(StorageFull, Unavailable):  # They are only kept for longer.
            self.jobs.record_fetched(job, failed, "failed")
            self.jobs.record_fetched(job, [each["index"] for each in entries if "error" not in each], "succeeded")

    def retry(self, job: str) -> Job:
        if failed := self.jobs.get(job).progress.failed:
            self.space.require_places(self._caller, failed)
        self.jobs.retry(job)
        return self.jobs.get(job)

    def cancel(self, job: str) -> Job:
        self.jobs.get(job)
        self.jobs.cancel(job)
        self.clean_up(job)
        return self.jobs.get(job)

    def delete(self, job: str) -> None:
        self.jobs.get(job)
        self._remove(job)

    def clean_up(self, job: str) -> None:
        """If a job cannot run again, lets go of what only running needed."""
        if not self._may_run(job):
            self.pins(job).release()
            _briefly((self.work / job).remove)
            _briefly(self.queue.blobs.tidy)

    def tidy(self) -> None:
        """Removes the jobs that have expired, and the pins of those that cannot run again, in every namespace."""
        for job, namespace in self.space.expired():
            self.within(Caller(namespace=namespace))._expire(job)
        for pins in dict.fromkeys([self._in_store, self._for_workers]):
            for job, namespace in pins.jobs():
                may_run = self._may_run(job)
                if may_run is False or (self._is_orphan(job) and (may_run is None or pins is not self._for_workers)):
                    pins.of(job, namespace).release()
        self.unmap()

    def unmap(self) -> None:
        """What has been deleted keeps its room on the disk until then."""
        for pins in (self._in_store, self._for_workers):
            pins.tensors.contents.tidy()

    def sweep(self) -> None:
        """Finishes what was interrupted."""
        for job, namespace, state in self.queue.database.query(_INTERRUPTED):
            jobs = self.within(Caller(namespace=namespace)).jobs
            if state:
                jobs.cancel(job)
            elif (created_at(job) or 0) < time.time() - self.settings.orphan_age:
                jobs.remove(job)
        with storage_errors():
            for job in filter(created_at, self.work.listing()):
                if (may_run := self._may_run(job)) is False or (may_run is None and self._is_orphan(job)):
                    (self.work / job).remove()

    def _enqueue(self, job: str, submission: Submission, name: str | None, key: IdempotencyKey | None) -> Job:
        items, pins = submission.items, self._in_store.of(job, self.queue.namespace)
        # Only the workers of the data folder that has a store can write to it.
        is_tied = any(item.stores for item in items) or (submission.has_pins and self.are_pins_local)
        columns: dict[str, Any] = {
            "name": name,
            "folder": self._folder if is_tied else None,
            "first_root": self.checker.roots.start,
        }
        nbytes = sum(map(len, {id(item.payload): item.payload for item in items}.values()))
        try:
            self.space.require_places(self._caller, len(items))
            self.space.make_room(nbytes + ROW_BYTES * len(items))
            self.space.require_disk(nbytes + ROW_BYTES * len(items), self.queue.database.bytes_to_come())
            if key and self.tensors.storage.other:
                self._reserve(key)
            if submission.has_pins and self._for_workers is not self._in_store:
                for table, row in pins.rows():
                    copy_row(table, row, pins.tensors, self.queue, OVERDRAFT)
                pins.release()
            self.renew_folder()
            columns |= {"input_bytes": nbytes, "allowance": self._caller.allowance.model_dump_json()}
            return self.jobs.add(job, [*submission.tables, *items], columns, key)
        except Exception as error:
            if not isinstance(error, UnansweredCommit):
                for undo in (partial(self.jobs.remove, job), pins.release, self.pins(job).release):
                    _briefly(undo)
            if isinstance(error, DuplicateKey) and key and (earlier := self.jobs.recorded(key)):
                return earlier
            raise

    def _reserve(self, key: IdempotencyKey) -> None:
        """Takes a key in the store too, so that no change to a tensor can use it."""
        store = self.tensors.storage
        try:
            body = store.blobs.new_body([], contextlib.ExitStack())
            store.insert("replies", replies.row_of(store, key, Answer(202, {}, b""), body))
        except DuplicateKey:
            replies.recorded(store, key)

    def _result(self, job: Job, row: Row) -> dict[str, Any]:
        if row["state"] == "failed":
            return {"error": failures.decode(row["error"])}
        if row["state"] != "succeeded":
            reason = (
                "was cancelled, so it has no result"
                if job.state == "cancelled"
                else f"is {row['state']}; wait for the job"
            )
            return {"error": NotReady(f"item {row['position']} {reason}").to_problem()}
        try:
            document = msgpack.decode(self.queue.blobs.body(row), TRUSTED)
        except Damaged as sign:
            self.jobs.get(job.id)  # It may just have been deleted.
            raise failures.damaged(sign) from None
        for output in document["outputs"]:
            if "data" in output:
                output["data"] = np.frombuffer(output["data"], DType(output["dtype"]).numpy).reshape(output["shape"])
        return dict(document)

    def _may_run(self, job: str) -> bool | None:
        """`None` if there is no such job."""
        sql = "SELECT finished IS NULL OR input_bytes IS NOT NULL FROM tensorops_jobs WHERE id = $1"
        return next((bool(may_run) for (may_run,) in self.queue.database.query(sql, job)), None)

    def _is_orphan(self, job: str) -> bool:
        """For one that is not in the queue. It may be on its way in, or belong to another that uses the same place."""
        is_ours = job.endswith(self._tag) or not (self.settings.object_store or self.settings.database_url)
        return is_ours and (created_at(job) or 0) < time.time() - self.settings.orphan_age

    def _remove(self, job: str) -> None:
        self.jobs.remove(job)
        self.clean_up(job)

    def _expire(self, job: str) -> None:
        self._remove(job)
        log.info("expired", extra={"namespace": self.queue.namespace, "job": job})


def _briefly(clean_up: Callable[[], None]) -> None:
    with contextlib.suppress(TensorOpsError, Abandoned), storage_errors():
        within(_BRIEFLY, clean_up)
