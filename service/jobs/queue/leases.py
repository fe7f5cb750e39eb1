"""Leases on items, with fencing tokens.

A worker holds items under a lease that it keeps renewing. If the lease runs out, anyone may take the
items again, with a higher token; whatever the earlier holder then reports is ignored.
"""

import time
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import sqlalchemy as sql

from tensorops.service.jobs.queue.connections import Connections
from tensorops.service.jobs.queue.folder_lease import folder_is_leased
from tensorops.service.jobs.queue.job_store import log_state
from tensorops.service.jobs.queue.tables import items, jobs
from tensorops.service.keys import Allowance, Caller

_BATCH = 256
_PEERS = jobs.alias()
_NAMESPACE_SERVED = sql.select(sql.func.max(_PEERS.c.served)).where(_PEERS.c.namespace == jobs.c.namespace)


class Leased(NamedTuple):
    position: int
    token: int
    attempts: int
    fraction: float
    """The furthest that any earlier try got."""
    payload: bytes | None
    file: str | None


class Lease(NamedTuple):
    job: str
    refs: Mapping[str, Any]
    items: Sequence[Leased]
    is_foreign: bool
    """Whether the job needs another data folder, which no process is using."""
    is_small: bool
    submitter: Caller
    first_root: str | None


class Outcome(NamedTuple):
    position: int
    succeeded: bool
    result: bytes | None
    result_bytes: int
    retry_at: float | None = None
    """If given, the item is queued again for that time, and `result` is the reason."""

    @property
    def state(self) -> str:
        return "queued" if self.retry_at else "succeeded" if self.succeeded else "failed"


class Leases:
    def __init__(self, connections: Connections, worker: str, folder: str, seconds: float) -> None:
        self._connections, self._worker, self._folder, self._seconds = connections, worker, folder, seconds

    def any_unfinished(self) -> bool:
        with self._connections.reading() as connection:
            return connection.execute(sql.select(jobs.c.id).where(*self._runnable()).limit(1)).first() is not None

    def recover(self, *, own: bool = False) -> None:
        """Queue again the items whose lease has run out; and with `own`, those that this worker held before it died."""
        lost = (
            items.c.state == "running",
            sql.or_(items.c.lease_end < time.time(), items.c.worker == self._worker if own else sql.false()),
        )
        with self._connections.reading() as connection:
            found = connection.execute(sql.select(items.c.job).where(*lost).limit(1)).first()
        if found:
            with self._connections.writing() as connection:
                connection.execute(items.update().where(*lost).values(state="queued", lease_end=None))

    def take(self, beside: str | None = None) -> Lease | None:
        """The next items of the job whose turn it is: a run of small ones, or a single other.

        Namespaces take turns, and so do the jobs of each.
        `beside` is a job that the worker is busy with. Then it takes only small items, of other jobs.
        """
        is_due = (items.c.state == "queued", sql.func.coalesce(items.c.lease_end, 0) <= time.time())
        first = sql.select(items.c.is_small).where(*is_due, items.c.job == jobs.c.id).order_by(items.c.position)
        is_small = first.limit(1).scalar_subquery()
        next_job = (
            sql.select(*jobs.c["id", "refs", "folder", "state", "namespace", "allowance", "first_root"])
            .where(*self._runnable(), sql.and_(jobs.c.id != beside, is_small) if beside else is_small.is_not(None))
            .order_by(_NAMESPACE_SERVED.scalar_subquery(), jobs.c.served, jobs.c.id)
            .limit(1)
        )
        with self._connections.reading() as connection:
            if connection.execute(next_job).first() is None:
                return None
        with self._connections.writing() as connection:
            if (job := connection.execute(next_job.with_for_update(skip_locked=True)).first()) is None:
                return None
            queued = (*is_due, items.c.job == job.id)
            columns = (items.c.position, items.c.is_small, items.c.attempts)
            candidates = connection.execute(
                sql.select(*columns).where(*queued).order_by(items.c.position).limit(_BATCH)
            ).all()
            # An item whose worker died goes alone from then on, so that only the item at fault uses up its attempts.
            batch = list(takewhile(lambda item: item.is_small and not item.attempts, candidates)) or candidates[:1]
            now = time.time()
            taken = connection.execute(
                items.update()
                .where(*queued, items.c.position.in_([item.position for item in batch]))
                .values(
                    state="running",
                    token=items.c.token + 1,
                    attempts=items.c.attempts + 1,
                    worker=self._worker,
                    lease_end=now + self._seconds,
                )
                .returning(
                    items.c.position, items.c.token, items.c.attempts, items.c.fraction, items.c.payload, items.c.file
                )
                .execution_options(binary=True)
            ).all()
            started = sql.func.coalesce(jobs.c.started, now)
            connection.execute(
                jobs.update().where(jobs.c.id == job.id).values(state="running", served=now, started=started)
            )
        if job.state == "queued":
            log_state(job.id, job.namespace, "running")
        submitter = Caller(namespace=job.namespace, allowance=Allowance(**job.allowance or {}))
        is_foreign = job.folder not in (None, self._folder)
        leased = sorted(Leased(*row) for row in taken)
        return (
            Lease(job.id, job.refs, leased, is_foreign, batch[0].is_small, submitter, job.first_root) if taken else None
        )

    def renew(self, lease: Lease, fraction: float) -> bool:
        """Whether the lease still holds. New progress resets the item's count of attempts."""
        is_further = items.c.fraction < fraction
        changes = {
            "lease_end": time.time() + self._seconds,
            "attempts": sql.case((is_further, 1), else_=items.c.attempts),
            "fraction": sql.case((is_further, fraction), else_=items.c.fraction),
            "result": sql.case((is_further, None), else_=items.c.result),
        }
        with self._connections.writing() as connection:
            if fraction:  # The job's row is locked before its items', as everywhere.
                has_moved = sql.exists().where(*self._held(lease), is_further)
                connection.execute(
                    jobs.update().where(jobs.c.id == lease.job, has_moved).values(progressed=time.time())
                )
            return bool(connection.execute(items.update().where(*self._held(lease)).values(changes)).rowcount)

    def release(self, lease: Lease) -> None:
        """Queue the unfinished items again, without counting the attempt."""
        with self._connections.writing() as connection:
            connection.execute(
                items.update()
                .where(*self._held(lease))
                .values(state="queued", attempts=items.c.attempts - 1, lease_end=None)
            )

    def finish(self, lease: Lease, outcomes: Sequence[Outcome]) -> set[int]:
        """Record the outcomes of the items that are still held, and give their positions."""
        with self._connections.writing() as connection:
            job = connection.execute(sql.select(jobs).where(jobs.c.id == lease.job).with_for_update()).first()
            held = set(connection.scalars(sql.select(items.c.position).where(*self._held(lease)).with_for_update()))
            counted = [outcome for outcome in outcomes if outcome.position in held]
            if job is None or job.finished or not counted:
                return set()
            rows = [
                {
                    "at": outcome.position,
                    "state": outcome.state,
                    "result": outcome.result,
                    "result_bytes": outcome.result_bytes,
                    "lease_end": outcome.retry_at,
                    "is_done": outcome.succeeded,
                }
                for outcome in counted
            ]
            payload = sql.case((sql.bindparam("is_done", type_=sql.Boolean), None), else_=items.c.payload)
            item = items.update().where(items.c.job == lease.job, items.c.position == sql.bindparam("at"))
            connection.execute(item.values(payload=payload, worker=None), rows)
            done = job.done + sum(outcome.state == "succeeded" for outcome in counted)
            failed = job.failed + sum(outcome.state == "failed" for outcome in counted)
            changes: dict[str, Any] = {"done": done, "failed": failed, "served": time.time()}
            changes["result_bytes"] = job.result_bytes + sum(outcome.result_bytes for outcome in counted)
            if done + failed > job.done + job.failed:
                changes["progressed"] = time.time()
            if done + failed == job.total:
                changes |= {"state": "failed" if failed else "succeeded", "finished": time.time()}
            connection.execute(jobs.update().where(jobs.c.id == lease.job).values(changes))
        if "state" in changes:
            log_state(lease.job, job.namespace, changes["state"])
        return {outcome.position for outcome in counted}

    def _runnable(self) -> tuple[sql.ColumnElement[bool], ...]:
        """Any worker may take a job whose data folder is gone, so that its items fail instead of waiting for ever."""
        is_ours = sql.or_(jobs.c.folder.is_(None), jobs.c.folder == self._folder, ~folder_is_leased())
        return (jobs.c.finished.is_(None), is_ours)

    def _held(self, lease: Lease) -> tuple[sql.ColumnElement[bool], ...]:
        tokens = sql.tuple_(items.c.position, items.c.token).in_([item[:2] for item in lease.items])
        span = items.c.position.between(lease.items[0].position, lease.items[-1].position)  # lets the index narrow it
        return (items.c.job == lease.job, span, items.c.state == "running", tokens)
