"""Adding, reading and removing a namespace's jobs."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.errors import Conflict, NotFound, StorageFull
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import Job
from tensorops.service.jobs.items.submission import Checked
from tensorops.service.jobs.queue.descriptions import JOBS, described
from tensorops.service.store import replies
from tensorops.service.store.blobs.remote import Expired
from tensorops.service.store.database.base import Row, marks
from tensorops.service.store.replies import Answer, IdempotencyKey
from tensorops.service.store.storage import OVERDRAFT, Storage, Write

log = logging.getLogger("tensorops.jobs")

BATCH = 256
"""Items in a transaction. So none holds up the others for long, and the database's log needs little room."""

TABLES = "job = $1 AND position < 0"
"""The items that gather the others' results. They are `waiting` until all of those have ended."""

_FEW = 2  # so many rows that the reserve has room to change them
_IN_BATCH = "job = $1 AND position BETWEEN $2 AND $3"


def new_id(tag: str) -> str:
    """A job id. It starts with the time, so ids sort by age, and ends with the queue's `owner_tag`."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(3)}{tag}"


def created_at(job: str) -> float | None:
    return int(job[:14], 16) / 1e6 if re.fullmatch("[0-9a-f]{26}", job) else None


def log_state(job: str, namespace: str, state: str) -> None:
    log.info("job", extra={"job": job, "namespace": namespace, "state": state})


def lock_job(write: Write, storage: Storage, job: str) -> Row | None:
    return next(
        iter(write.query(f"SELECT * FROM tensorops_jobs WHERE id = $1 {storage.database.for_update}", job)), None
    )


class Jobs(NamedTuple):
    storage: Storage
    runs_jobs: bool

    def add(self, job: str, items: Sequence[Checked], columns: Mapping[str, Any], key: IdempotencyKey | None) -> Job:
        """The job's row goes in with the last of its items. Until then nothing sees the others. Tables come first."""
        storage, templates = self.storage, dict[bytes, dict[str, Any]]()
        tables = sum(item.is_table for item in items)

        def row_of(position: int, item: Checked) -> dict[str, Any]:
            if item.stem is None:
                body = storage.blobs.new_body([item.payload], blobs)
            elif not (body := templates.get(item.payload, {})):
                body = templates[item.payload] = storage.blobs.new_body([item.payload], blobs, largest=0)
            own = {"job": job, "position": position, "namespace": storage.namespace, "is_small": item.is_small}
            state = "waiting" if item.is_table else "queued"
            return {**own, "state": state, "file": item.file, "stem": item.stem, **body}

        def insert(write: Write) -> Job | None:
            write.insert("items", *rows)
            if start + BATCH < len(items):
                return None
            if start and write.query("SELECT count(*) FROM tensorops_items WHERE job = $1", job)[0][0] < len(items):
                raise Expired("the submission took so long that its first items were deleted")
            own = {"id": job, "namespace": storage.namespace, "total": len(items) - tables, "created": time.time()}
            write.insert("jobs", {**own, **columns})
            added = described(write.query(f"{JOBS} WHERE id = $1", job)[0], runs_jobs=self.runs_jobs)
            if key:
                body = storage.blobs.new_body([added.model_dump_json().encode()], blobs)
                write.insert("replies", replies.row_of(storage, key, Answer(202, {}, b""), body))
            check_cancelled()
            return added

        for start in range(0, len(items), BATCH):
            check_cancelled()
            with ExitStack() as blobs:
                rows = [row_of(*each) for each in enumerate(items[start : start + BATCH], start - tables)]
                storage.blobs.persist(row["blob"] for row in rows)
                added = storage.write(insert, overdraft=OVERDRAFT, is_durable=start + BATCH >= len(items))
        assert added
        log_state(job, storage.namespace, "queued")
        return added

    def recorded(self, key: IdempotencyKey) -> Job | None:
        answer = replies.recorded(self.storage, key)
        return Job.model_validate_json(answer.content) if answer and isinstance(answer.content, bytes) else None

    def get(self, job: str) -> Job:
        for row in self._query(f"{JOBS} WHERE namespace = $1 AND id = $2", self.storage.namespace, job):
            return described(row, runs_jobs=self.runs_jobs)
        raise NotFound(f"there is no job {quote(job)}; it may have been deleted, or have expired")

    def page(self, after: str, limit: int) -> list[Job]:
        sql = f"{JOBS} WHERE namespace = $1 AND id < $2 ORDER BY id DESC LIMIT $3"
        rows = self._query(sql, self.storage.namespace, after if created_at(after) else "g", limit)
        return [described(row, runs_jobs=self.runs_jobs) for row in rows]

    def results(self, job: str, start: int, limit: int, most_bytes: int, state: str | None) -> tuple[list[Row], bool]:
        """Items from `start` on: at least one, and no more than fit in `most_bytes`. Then whether there are more."""
        some = """FROM tensorops_items WHERE job = $1 AND position >= $2 AND (state = $3 OR $3 = '')
            ORDER BY position LIMIT $4"""
        sizes = [size for (size,) in self._query(f"SELECT result_bytes {some}", job, start, state or "", limit + 1)]
        count = max(sum(total <= most_bytes for total in accumulate(sizes[:limit])), 1)
        columns = "position, state, file, error, blob, checksum, CASE state WHEN 'succeeded' THEN body END AS body"
        return self._query(f"SELECT {columns} {some}", job, start, state or "", count), len(sizes) > count

    def count_failed(self, job: str, start: int, stop: int) -> int:
        sql = f"SELECT count(*) FROM tensorops_items WHERE state = 'failed' AND {_IN_BATCH}"
        return int(self._query(sql, job, start, stop - 1)[0][0])

    def record_fetched(self, job: str, positions: Sequence[int], state: str) -> None:
        """Takes the state that the items were read in, since a failed one may have run again."""
        unread = f"""job = $1 AND state = $2 AND position IN ({marks(len(positions), 2)})
            AND result_bytes > 0 AND NOT is_fetched"""

        def mark(write: Write) -> None:
            lock_job(write, self.storage, job)
            sizes = write.query(
                f"UPDATE tensorops_items SET is_fetched = TRUE WHERE {unread} RETURNING result_bytes",
                job,
                state,
                *positions,
            )
            write.query(
                "UPDATE tensorops_jobs SET fetched_bytes = fetched_bytes + $2 WHERE id = $1",
                job,
                sum(row[0] for row in sizes),
            )

        if positions and self._query(f"SELECT 1 FROM tensorops_items WHERE {unread} LIMIT 1", job, state, *positions):
            self.storage.write(mark, is_durable=False)

    def retry(self, job: str) -> None:
        """Queues the failed items again, each with all its tries. Its tables are then written anew."""

        def requeue(write: Write) -> bool:
            if not (row := lock_job(write, self.storage, job)) or row["state"] == "succeeded":
                return False
            if row["input_bytes"] is None and (row["failed"] or row["finished"]):
                raise Conflict("the job was cancelled, or its items are no longer kept; submit it again")
            if not (row["failed"] or row["state"] == "failed"):
                return False
            failed = "FROM tensorops_items WHERE job = $1 AND state = 'failed'"
            write.query(
                f"""UPDATE tensorops_jobs SET failed = 0, finished = NULL, progressed = $2, served = $2, state = $3,
                result_bytes = result_bytes - (SELECT sum(result_bytes) {failed}),
                fetched_bytes = fetched_bytes - (SELECT coalesce(sum(result_bytes), 0) {failed} AND is_fetched)
                WHERE id = $1""",
                *(job, time.time(), "queued" if row["finished"] else row["state"]),
            )
            write.query(
                """UPDATE tensorops_items SET state = 'queued', attempts = 0, fraction = 0, error = NULL,
                result_bytes = 0, lease_end = NULL, is_fetched = FALSE WHERE job = $1 AND state = 'failed'""",
                job,
            )
            reset = "UPDATE tensorops_items SET state = $2, attempts = 0, error = NULL, lease_end = NULL"
            write.query(f"{reset} WHERE {TABLES}", job, "waiting" if row["failed"] else "queued")
            return bool(row["finished"])

        if self.storage.write(requeue):
            log_state(job, self.storage.namespace, "queued")

    def cancel(self, job: str) -> None:
        """Finished items keep their results. Workers find their leases gone, and stop."""
        stop = """UPDATE tensorops_jobs SET state = 'cancelled', finished = $2, input_bytes = NULL
            WHERE id = $1 AND finished IS NULL RETURNING 1"""

        def drop_inputs(write: Write, *batch: Any) -> None:
            where = f"{_IN_BATCH} AND state != 'succeeded' AND counted > 0"
            write.refund(
                write.query(
                    f"SELECT counted, blob FROM tensorops_items WHERE {where} {self.storage.database.for_update}",
                    *batch,
                )
            )
            write.query(
                f"""UPDATE tensorops_items SET counted = 0, blob = NULL, checksum = NULL, body = NULL,
                state = CASE state WHEN 'failed' THEN state ELSE 'cancelled' END,
                error = CASE state WHEN 'failed' THEN error END WHERE {where}""",
                *batch,
            )

        if self.storage.write(lambda write: write.query(stop, job, time.time()), frees=True):
            log_state(job, self.storage.namespace, "cancelled")
        if self._query("SELECT 1 FROM tensorops_jobs WHERE id = $1 AND state = 'cancelled'", job):
            self._in_batches(job, drop_inputs)

    def remove(self, job: str) -> None:
        self.storage.write(lambda write: write.delete("jobs", "id = $1", job), frees=True)
        self._in_batches(job, lambda write, *batch: write.delete("items", _IN_BATCH, *batch))

    def _in_batches(self, job: str, change: Callable[..., object]) -> None:
        ((start, last),) = self._query("SELECT min(position), max(position) FROM tensorops_items WHERE job = $1", job)
        size = BATCH
        while start is not None and start <= last:
            try:
                batch = (job, start, start + size - 1)
                self.storage.write(lambda write: change(write, *batch), frees=size <= _FEW, is_durable=False)  # noqa: B023
                start, size = start + size, min(2 * size, BATCH)
            except StorageFull:
                if size <= _FEW:
                    raise
                size = _FEW
            self.storage.database.reclaim()

    def _query(self, sql: str, *values: Any) -> list[Row]:
        return self.storage.database.query(sql, *values)
