"""The job operations behind the routes. Every method blocks, so it runs on a thread."""

import contextlib
import copy
import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.engine import Engine
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest, NotFound, NotReady, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import Job
from tensorops.schemas.requests import JobRequest
from tensorops.service.extras import require_extras
from tensorops.service.jobs import failures
from tensorops.service.jobs.blobs import Blobs
from tensorops.service.jobs.items import ItemChecker
from tensorops.service.jobs.queue.connections import Connections
from tensorops.service.jobs.queue.folder_lease import FolderLease
from tensorops.service.jobs.queue.job_store import UNFINISHED, JobStore, NewItem, NewJob, created_at, new_id
from tensorops.service.jobs.queue.leases import Leases
from tensorops.service.jobs.space import require_room_for_rows
from tensorops.service.jobs.submission import Submission
from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.store.changes import IdempotencyKey, reserve_key
from tensorops.service.store.locations import owner_tag
from tensorops.service.store.paths import own_storage
from tensorops.service.store.programs import Programs
from tensorops.service.store.snapshots import with_snapshot
from tensorops.service.store.tensors import Tensors

log = logging.getLogger("tensorops.jobs")

_PAGE_BYTES = 16 * MIB
_NEEDED_TO_RUN = ("items", "refs", "programs", "templates", "work")
_MAY_RUN = (*UNFINISHED, "failed")
_ROW_BYTES = 256  # about what an item takes in the database, besides its payload
_ORPHAN_AGE = 3600  # seconds; no submission takes so long between writing its blobs and its row


class JobManager:
    def __init__(self, settings: Settings, engine: Engine, tensors: Tensors) -> None:
        self.settings, self.tensors = settings, tensors
        self.checker = ItemChecker(settings, engine)
        self.programs = Programs(tensors, engine)
        self.blobs = Blobs(settings)
        with tensors.database.locked("queue"):  # Two processes cannot both switch a new SQLite file to WAL.
            self.connections = Connections(settings, tensors.database.reserve)
        self.store = JobStore(self.connections, runs_jobs=settings.run_jobs)
        self._folder = "shared" if tensors.database.is_shared else tensors.database.identity
        self._tag = owner_tag(settings, tensors.database.identity)
        self.folder_lease = FolderLease(self.connections, self._folder, settings)

    def within(self, caller: Caller, first_root: str | None = None) -> Self:
        """The same queue, with the jobs, tensors, programs and roots of the caller's namespace."""
        view = copy.copy(self)
        view.tensors = self.tensors.within(caller.namespace, caller.allowance.max_bytes)
        view.programs, view.store = self.programs.within(view.tensors), self.store.within(caller)
        view.checker = self.checker.within(caller.allowance.allow_root, first_root)
        return view

    def leases(self, worker: str) -> Leases:
        return Leases(self.connections, worker, self._folder, self.settings.job_lease)

    def submit(self, document: Any, key: IdempotencyKey | None) -> Job:
        """Check every item, and answer once the job is on disk."""
        require_extras(self.settings.model_copy(update={"allow_root": self.checker.roots.allowed}))
        request = validate(JobRequest, document)
        if not request.items:
            raise InvalidRequest("a job needs at least one item", ("items",))
        self.settings.enforce("max_job_items", len(request.items), "the job has {} items", "split it")
        self.store.require_room(len(request.items), self.settings.max_queued_items)
        self.store.require_room_for_results(self.settings.job_retention_bytes)
        submission = with_snapshot(self.tensors, partial(Submission, request.items, self.checker, self.programs)).value
        self.store.require_room(len(submission.items), self.settings.max_queued_items)
        return self._enqueue(submission, request.name, key)

    def _enqueue(self, submission: Submission, name: str | None, key: IdempotencyKey | None) -> Job:
        if key:
            reserve_key(self.tensors, key)
        job_id, blobs = new_id(self._tag), self.blobs
        try:
            refs, shared_bytes = submission.save_shared(blobs, job_id)
            new = [
                NewItem(item.is_small, blobs.keep(blobs.item(job_id, index), [item.payload]), item.file)
                for index, item in enumerate(submission.items)
            ]
            require_room_for_rows(self.settings, sum(len(item.payload or b"") + _ROW_BYTES for item in new))
            self.folder_lease.renew()
            check_cancelled()
        except Exception:
            self._discard(job_id)
            raise
        # Resident tensors belong to one data folder or shared store, so only its workers can store them.
        is_tied = any(item.stores for item in submission.items) or ((refs or shared_bytes) and not blobs.is_shared)
        folder = self._folder if is_tied else None
        input_bytes = shared_bytes + sum(len(item.payload) for item in submission.items)
        job = self.store.add(job_id, new, NewJob(name, refs, folder, input_bytes, self.checker.roots.start), key)
        if job.id != job_id:
            self._discard(job_id)
        return job

    def results(
        self, job_id: str, start: int, limit: int, state: str | None = None
    ) -> tuple[list[dict[str, Any]], bool]:
        """From `start` on, each item's index with its outputs or its error; and whether there are more."""
        job = self.store.get(job_id)
        if not 0 <= start < job.progress.total:
            return [], False
        rows, has_more = self.store.results(job_id, start, limit, _PAGE_BYTES, state)
        return [
            {"index": row.position, **({"file": row.file} if row.file else {}), **self._result(job, row)}
            for row in rows
        ], has_more

    def result(self, job_id: str, index: int) -> list[dict[str, Any]]:
        """One item's outputs. Its error is raised, and so counts as fetched."""
        entries, _ = self.results(job_id, index, 1)
        if not entries:
            total = self.store.get(job_id).progress.total
            raise NotFound(f"the job has no such item; its indices go from 0 to {total - 1}")
        if "error" in entries[0]:
            self.record_fetched(job_id, entries)
            raise TensorOpsError.from_problem(entries[0]["error"])
        return list(entries[0]["outputs"])

    def record_fetched(self, job_id: str, entries: Sequence[Mapping[str, Any]]) -> None:
        """The caller has these entries of `results`. Once it has all of a job's, the job may give way to others."""
        seen = [
            (entry["index"], "failed" if "error" in entry else "succeeded")
            for entry in entries
            if entry.get("error", {}).get("code") != NotReady.code
        ]
        if seen:
            with contextlib.suppress(StorageFull, Unavailable):  # They are only kept for longer.
                self.store.record_fetched(job_id, seen)

    def retry(self, job_id: str) -> Job:
        if failed := self.store.get(job_id).progress.failed:
            self.store.require_room(failed, self.settings.max_queued_items)
        self.store.retry(job_id)
        return self.store.get(job_id)

    def cancel(self, job_id: str) -> Job:
        self.store.cancel(job_id)
        self.clean_up(job_id)
        return self.store.get(job_id)

    def delete(self, job_id: str) -> None:
        self.store.get(job_id)
        self._remove(job_id)

    def clean_up(self, job_id: str) -> None:
        """If a job cannot run again, remove the blobs that only running needed; and if it is gone, all of them."""
        state = self.store.state(job_id)
        if state not in _MAY_RUN:
            self._discard(job_id, *(_NEEDED_TO_RUN if state else ()))

    def tidy(self) -> None:
        """Remove jobs and idempotency keys that have expired."""
        for job_id, namespace in self.store.expired(self.settings.job_retention, self.settings.job_retention_bytes):
            self._remove(job_id)
            log.info("expired", extra={"namespace": namespace, "job": job_id})
        self.store.forget_keys()

    def sweep(self) -> None:
        """Remove orphaned items and blobs. Another queue may keep its blobs in the same place, and those stay."""
        self.store.remove_orphans()
        with own_storage():
            found = self.blobs.root.listing()
        states, is_alone = self.store.states(), not (self.settings.object_store or self.settings.database_url)
        for job_id in found:
            if job_id in states and states[job_id] not in _MAY_RUN:
                self.blobs.remove(job_id, *_NEEDED_TO_RUN)
            is_orphan = job_id not in states and (is_alone or job_id.endswith(self._tag))
            if is_orphan and (created_at(job_id) or time.time()) < time.time() - _ORPHAN_AGE:
                self.blobs.remove(job_id)

    def require_reachable(self) -> None:
        self.store.backlog()
        if not self.blobs.root.is_local:
            with own_storage():
                self.blobs.root.require_listable()

    def _result(self, job: Job, row: Any) -> dict[str, Any]:
        if row.state not in ("succeeded", "failed"):
            reason = (
                "was cancelled, so it has no result"
                if job.state == "cancelled"
                else f"is {row.state}; wait for the job"
            )
            return {"error": NotReady(f"item {row.position} {reason}").to_problem()}
        if row.state == "failed" and row.result is not None:
            return {"error": failures.decode(row.result)}
        document = self.blobs.load(self.blobs.result(job.id, row.position, row.token), row.result)
        for output in document.get("outputs", ()):
            if "data" in output:
                output["data"] = np.frombuffer(output["data"], DType(output["dtype"]).numpy).reshape(output["shape"])
        return dict(document)

    def _remove(self, job_id: str) -> None:
        try:
            self.store.remove(job_id)
        except StorageFull:  # Otherwise the blobs go last, so that no job is seen without its results.
            self._discard(job_id)
            self.store.remove(job_id)
        self._discard(job_id)

    def _discard(self, job_id: str, *parts: str) -> None:
        with contextlib.suppress(TensorOpsError):  # The next sweep tries again.
            self.blobs.remove(job_id, *parts)
