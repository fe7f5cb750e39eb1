"""Leases on items, with fencing tokens.

A worker holds items under a lease that it keeps renewing. If the lease runs out, anyone may take the items again, with
a higher token; whatever the earlier holder then reports is ignored. A data folder has a lease too, so that a job that
needs one that is gone does not wait for ever.
"""

import json
import secrets
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from cachetools import LRUCache

from tensorops.service.jobs.queue.jobs import BATCH, TABLES, lock_job, log_state
from tensorops.service.keys import Allowance, Caller
from tensorops.service.store.database.base import Row, Transaction
from tensorops.service.store.storage import Storage, Write

_SHORTEST_LIFE = 2.0  # of a folder's lease, which an idle server renews only twice a second

# These take the time and the worker's data folder. Any worker may take a job whose folder is gone, and fail its items.
_RUNNABLE = """finished IS NULL AND (folder IS NULL OR folder = $2
    OR NOT EXISTS (SELECT 1 FROM tensorops_folders WHERE identity = folder AND expires > $1))"""
_IS_DUE = "state = 'queued' AND coalesce(lease_end, 0) <= $1"
_OF_NEXT_ITEM = f"(SELECT {{}} FROM tensorops_items WHERE {_IS_DUE} AND job = own.id ORDER BY position LIMIT 1)".format
_IS_SMALL = _OF_NEXT_ITEM("is_small")
# An item that has given way goes on before others of its namespace begin, since its chunks take room.
_IN_TURN = f"""ORDER BY (SELECT max(served) FROM tensorops_jobs WHERE namespace = own.namespace),
    {_OF_NEXT_ITEM("fraction = 0")}, served, id LIMIT 1"""

# These take the time and the job.
_CANDIDATES = f"""SELECT position, is_small, attempts FROM tensorops_items
    WHERE {_IS_DUE} AND job = $2 ORDER BY position LIMIT {BATCH}"""
_SERVE = "UPDATE tensorops_jobs SET state = 'running', served = $1, started = coalesce(started, $1) WHERE id = $2"
_LEASE = f"""UPDATE tensorops_items
    SET state = 'running', token = token + 1, attempts = attempts + 1, worker = $5, lease_end = $6
    WHERE {_IS_DUE} AND job = $2 AND position BETWEEN $3 AND $4
    RETURNING position, is_small, token, attempts, fraction, file, stem, blob, checksum, body"""

# These take `Lease.held`. In `worker`, each lease has a mark of its own after the worker's name.
_HELD = "job = $1 AND position BETWEEN $2 AND $3 AND state = 'running' AND worker = $4"
_JOB_PROGRESSED = f"""UPDATE tensorops_jobs SET progressed = $6
    WHERE id = $1 AND EXISTS (SELECT 1 FROM tensorops_items WHERE {_HELD} AND fraction < $5)"""
_ITEM_PROGRESSED = f"""UPDATE tensorops_items SET attempts = 1, fraction = $5, error = NULL
    WHERE {_HELD} AND fraction < $5"""
_EXTEND = f"""UPDATE tensorops_items SET lease_end = $5
    WHERE {_HELD} AND EXISTS (SELECT 1 FROM tensorops_jobs WHERE id = $1 AND finished IS NULL) RETURNING 1"""


class Lease(NamedTuple):
    job: str
    items: Sequence[Row]
    """Each has its `position`, `token`, `attempts`, `fraction`, `file`, `stem` and content."""
    mark: str
    is_foreign: bool
    """Whether the job needs another data folder, which no process is using."""
    is_small: bool
    submitter: Caller
    first_root: str | None

    @property
    def held(self) -> tuple[str, int, int, str]:
        return self.job, self.items[0]["position"], self.items[-1]["position"], self.mark


class Outcome(NamedTuple):
    position: int
    result_bytes: int
    result: dict[str, Any] | None = None
    """If it succeeded, as `Blobs.new_body` gives it."""
    error: bytes | None = None
    retry_at: float | None = None
    """If given, the item is queued again for that time."""

    @property
    def state(self) -> str:
        return "succeeded" if self.result else "queued" if self.retry_at else "failed"


class Leases:
    def __init__(self, storage: Storage, worker: str, folder: str, seconds: float) -> None:
        self._storage, self._database, self.seconds = storage, storage.database, seconds
        self._worker, self._folder, self._folder_due = worker, folder, 0.0
        self.paces = LRUCache[str, int](256)
        """For a job whose large items have been quick, how many of them to take at once."""

    def renew_folder(self) -> None:
        """It may be called often, and writes only when that is due."""
        if time.monotonic() >= self._folder_due:
            life = max(self.seconds, _SHORTEST_LIFE)
            renew = "INSERT INTO tensorops_folders VALUES ($1, $2) ON CONFLICT (identity) DO UPDATE SET expires = $2"
            self._database.execute(renew, self._folder, time.time() + life, is_durable=False)
            self._folder_due = time.monotonic() + life / 4

    def any_unfinished(self) -> bool:
        sql = f"SELECT 1 FROM tensorops_jobs WHERE {_RUNNABLE} LIMIT 1"
        return bool(self._database.query(sql, time.time(), self._folder))

    def is_awaited(self, namespace: str) -> bool:
        """Whether another namespace has a large item to run."""
        sql = f"SELECT 1 FROM tensorops_jobs AS own WHERE {_RUNNABLE} AND namespace != $3 AND NOT {_IS_SMALL} LIMIT 1"
        return bool(self._database.query(sql, time.time(), self._folder, namespace))

    def recover(self, *, own: bool = False) -> None:
        """Queues again the items whose lease has run out; and with `own`, those that this worker held as it died."""
        lost = """SELECT job, position FROM tensorops_items
            WHERE state = 'running' AND (lease_end < $1 OR worker LIKE $2)"""
        if self._database.query(f"{lost} LIMIT 1", *(values := (time.time(), f"{self._worker}%" if own else ""))):
            requeue = "UPDATE tensorops_items SET state = 'queued', lease_end = NULL"
            self._database.execute(f"{requeue} WHERE (job, position) IN ({lost} {self._database.skip_locked})", *values)

    def take(self, beside: str | None = None) -> Lease | None:
        """The next items of the job whose turn it is: a run of small ones, or as many others as its pace.

        Namespaces take turns, and so do the jobs of each.
        `beside` is a job that the worker is busy with. Then it takes only small items, of other jobs.
        """
        wanted = _IS_SMALL if beside else f"{_IS_SMALL} IS NOT NULL"
        next_job = f"SELECT * FROM tensorops_jobs AS own WHERE {_RUNNABLE} AND id != $3 AND {wanted} {_IN_TURN}"
        mark = f"{self._worker} {secrets.token_hex(8)}"

        def take(transaction: Transaction) -> tuple[Row, list[Row]]:
            values = (now := time.time(), self._folder, beside or "")
            job = next(iter(transaction.query(f"{next_job} {self._database.skip_locked}", *values)), None)
            due = job and transaction.query(_CANDIDATES, now, job["id"])
            if not (job and due):
                return None, []
            # An item whose worker died goes alone from then on, so that only the one at fault uses up its attempts.
            is_small = due[0]["is_small"]
            alike = [*takewhile(lambda item: item["is_small"] == is_small and not item["attempts"], due)]
            most = BATCH if is_small else self.paces.get(job["id"], 0) * (due[0]["position"] >= 0)
            batch = alike[:most] or due[:1]
            transaction.query(_SERVE, now, job["id"])
            return job, transaction.query(_LEASE, now, job["id"], batch[0][0], batch[-1][0], mark, now + self.seconds)

        is_any = self._database.query(next_job, time.time(), self._folder, beside or "")
        job, items = self._database.transact(take) if is_any else (None, [])
        if not (job and items):
            return None
        if job["state"] == "queued":
            log_state(job["id"], job["namespace"], "running")
        submitter = Caller(
            namespace=job["namespace"], allowance=Allowance(**json.loads(job["allowance"] or "{}") or {})
        )
        items.sort(key=lambda item: item["position"])
        is_foreign = job["folder"] not in (None, self._folder)
        return Lease(job["id"], items, mark, is_foreign, bool(items[0]["is_small"]), submitter, job["first_root"])

    def renew(self, lease: Lease, fraction: float) -> bool:
        """Whether the lease still holds. New progress resets the item's count of attempts."""

        def renew(transaction: Transaction) -> bool:
            if fraction:
                transaction.query(_JOB_PROGRESSED, *lease.held, float(fraction), time.time())
                transaction.query(_ITEM_PROGRESSED, *lease.held, float(fraction))
            return bool(transaction.query(_EXTEND, *lease.held, time.time() + self.seconds))

        return self._database.transact(renew, is_durable=False)

    def release(self, lease: Lease) -> None:
        """Queues the unfinished items again, without counting the attempt."""
        requeue = (
            f"UPDATE tensorops_items SET state = 'queued', attempts = attempts - 1, lease_end = NULL WHERE {_HELD}"
        )
        self._database.execute(requeue, *lease.held, is_durable=False)

    def finish(self, lease: Lease, outcomes: Sequence[Outcome]) -> set[int]:
        """Records the outcomes of the items that are still held, and gives their positions."""
        storage, ended = self._storage.within(lease.submitter.namespace), list[str]()

        def finish(write: Write) -> set[int]:
            if not (job := lock_job(write, storage, lease.job)) or job["finished"]:
                return set()
            sql = f"SELECT position, counted, blob FROM tensorops_items WHERE {_HELD} {self._database.for_update}"
            held = {row["position"]: row for row in write.query(sql, *lease.held)}
            counted = [outcome for outcome in outcomes if outcome.position in held]
            results = [(each, write.charge(each.result)) for each in counted if each.result]
            write.refund(held[each.position] for each, _ in results)
            write.for_each(
                """UPDATE tensorops_items SET state = 'succeeded', worker = NULL, lease_end = NULL, error = NULL,
                result_bytes = $3, blob = $4, checksum = $5, body = $6, counted = $7
                WHERE job = $1 AND position = $2""",
                [(lease.job, each.position, each.result_bytes, *columns.values()) for each, columns in results],
            )
            write.for_each(
                """UPDATE tensorops_items SET state = $3, worker = NULL, result_bytes = $4, error = $5, lease_end = $6
                WHERE job = $1 AND position = $2""",
                [
                    (lease.job, it.position, it.state, it.result_bytes, it.error, it.retry_at)
                    for it in counted
                    if not it.result
                ],
            )
            states = [each.state for each in counted if each.position >= 0]
            done, failed = job["done"] + states.count("succeeded"), job["failed"] + states.count("failed")
            changes: dict[str, Any] = {"done": done, "failed": failed, "served": (now := time.time())}
            changes["result_bytes"] = job["result_bytes"] + sum(each.result_bytes for each in counted)
            if done + failed > job["done"] + job["failed"]:
                changes["progressed"] = now
            if done + failed == job["total"] and (tables := _queue_tables(write, lease.job)) <= {"succeeded", "failed"}:
                has_failed = failed or "failed" in tables
                changes |= {"state": "failed"} if has_failed else {"state": "succeeded", "input_bytes": None}
                changes["finished"], ended[:] = now, [changes["state"]]
            columns = ", ".join(f"{column} = ${number}" for number, column in enumerate(changes, 2))
            write.query(f"UPDATE tensorops_jobs SET {columns} WHERE id = $1", lease.job, *changes.values())
            return {each.position for each in counted}

        positions = storage.write(finish)
        for state in ended:
            log_state(lease.job, storage.namespace, state)
        return positions


def _queue_tables(write: Write, job: str) -> set[str]:
    """Queues those of a job that are waiting. Gives the states of all."""
    write.query(f"UPDATE tensorops_items SET state = 'queued' WHERE {TABLES} AND state = 'waiting'", job)
    return {state for (state,) in write.query(f"SELECT state FROM tensorops_items WHERE {TABLES}", job)}
