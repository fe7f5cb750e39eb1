"""Adding, reading and removing jobs. What takes a job's id from a caller sees only that caller's namespace."""

import copy
import hashlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

import sqlalchemy as sql

from tensorops.schemas.errors import Conflict, NotFound, Overloaded, StorageFull
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import Job, Progress
from tensorops.service.jobs import failures
from tensorops.service.jobs.queue.connections import Connections
from tensorops.service.jobs.queue.tables import items, jobs, keys
from tensorops.service.keys import DEFAULT_NAMESPACE, Caller
from tensorops.service.shares import has_room
from tensorops.service.store.changes import KEY_LIFETIME, IdempotencyKey

log = logging.getLogger("tensorops.jobs")

UNFINISHED = ("queued", "running")

_BATCH = 256
_BETWEEN_TURNS, _WORKER_START = 1, 5  # seconds for which a job may stand still without comment
_MOST_LOGGED = 100
_FEW = 2  # so many rows that the reserve has room to change them


def _first_error(state: str) -> sql.ScalarSelect[Any]:
    """The recorded error, if any, of a job's first item in this state. Items are tried in order."""
    first = sql.select(items.c.result).where(items.c.state == state, items.c.job == jobs.c.id)
    return first.order_by(items.c.position).limit(1).scalar_subquery()


def _of_running(aggregate: sql.ColumnElement[Any], *conditions: sql.ColumnElement[bool]) -> sql.ScalarSelect[Any]:
    return sql.select(aggregate).where(items.c.state == "running", *conditions).scalar_subquery()


_OWN = items.c.job == jobs.c.id
_JOBS = sql.select(
    *(column for column in jobs.c if column.name not in ("refs", "allowance")),
    _of_running(sql.func.coalesce(sql.func.sum(items.c.fraction), 0), _OWN).label("in_progress"),
    _of_running(sql.func.max(items.c.lease_end), _OWN, items.c.result.is_(None)).label("own_lease_end"),
    _of_running(sql.func.max(items.c.lease_end)).label("any_lease_end"),
    sql.func.coalesce(*map(_first_error, UNFINISHED)).label("transient_error"),
    _first_error("failed").label("error"),
)
_WAITING = sql.func.coalesce(sql.func.sum(jobs.c.total - jobs.c.done - jobs.c.failed), 0)
_KEPT_BYTES = jobs.c.result_bytes + sql.case(
    (jobs.c.state == "failed", sql.func.coalesce(jobs.c.input_bytes, 0)), else_=0
)
_UNFINISHED = jobs.c.finished.is_(None)
_IS_READ = sql.and_(~_UNFINISHED, jobs.c.fetched_bytes > 0, jobs.c.fetched_bytes == jobs.c.result_bytes)
# Every fetch of a result runs these, and building them takes longer than that.
_IS_THE_JOB = jobs.c.id == sql.bindparam("job_id")
_ONE_JOB = _JOBS.where(_IS_THE_JOB, jobs.c.namespace == sql.bindparam("namespace"))
_IS_UNREAD = sql.and_(
    items.c.job == sql.bindparam("job_id"),
    items.c.position.between(sql.bindparam("first"), sql.bindparam("last")),  # lets the index narrow it
    sql.tuple_(items.c.position, items.c.state).in_(sql.bindparam("seen", expanding=True)),
    items.c.result_bytes > 0,
    ~items.c.is_fetched,
)
_ANY_UNREAD = sql.select(sql.exists().where(_IS_UNREAD))
_LOCK_JOB = sql.select(jobs.c.id).where(_IS_THE_JOB).with_for_update()
_MARK_FETCHED = items.update().where(_IS_UNREAD).values(is_fetched=True).returning(items.c.result_bytes)
_ADD_FETCHED = jobs.update().where(_IS_THE_JOB).values(fetched_bytes=jobs.c.fetched_bytes + sql.bindparam("size"))
_PROGRESSED = sql.func.coalesce(jobs.c.progressed, jobs.c.created)
_BACKLOG = sql.select(_WAITING, sql.func.min(jobs.c.created), sql.func.min(_PROGRESSED)).where(
    jobs.c.finished.is_(None)
)


class Backlog(NamedTuple):
    items: int = 0
    oldest_seconds: float = 0
    stalled_seconds: float = 0
    """The longest that an unfinished job has made no progress."""


class NewItem(NamedTuple):
    is_small: bool
    payload: bytes | None
    file: str | None


class NewJob(NamedTuple):
    """See the table of jobs."""

    name: str | None
    refs: dict[str, Any]
    folder: str | None
    input_bytes: int
    first_root: str | None


def new_id(tag: str) -> str:
    """A job id. It starts with the time, so ids sort by age, and ends with the queue's `owner_tag`."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(3)}{tag}"


def created_at(job_id: str) -> float | None:
    return int(job_id[:14], 16) / 1e6 if len(job_id) == 26 and set(job_id) <= set("0123456789abcdef") else None


def _limit_of(namespace: str, held: Mapping[str, int], most_bytes: int) -> int:
    """What the others leave, and at least an equal part."""
    return max(most_bytes - sum(held.values()) + held[namespace], most_bytes // len(held))


def log_state(job_id: str, namespace: str, state: str) -> None:
    log.info("job", extra={"job": job_id, "namespace": namespace, "state": state})


class JobStore:
    def __init__(self, connections: Connections, *, runs_jobs: bool) -> None:
        self._connections, self._runs_jobs = connections, runs_jobs
        self._caller = Caller()

    def within(self, caller: Caller) -> Self:
        view = copy.copy(self)
        view._caller = caller
        return view

    def add(self, job_id: str, new: Sequence[NewItem], about: NewJob, key: IdempotencyKey | None) -> Job:
        """Queue a job. If its key has been used meanwhile, give that job instead."""
        now, caller = time.time(), self._caller
        try:
            with self._connections.writing() as connection:
                row = {"id": job_id, "total": len(new), "created": now, **about._asdict()}
                row |= {"namespace": caller.namespace, "allowance": caller.allowance.model_dump()}
                connection.execute(jobs.insert().values(state="queued"), row)
                job = self._described(connection.execute(_JOBS.where(jobs.c.id == job_id)).one())
                if key:
                    record = {"fingerprint": key.fingerprint, "reply": job.model_dump(mode="json")}
                    connection.execute(keys.insert().values(key=self._text(key), expires=now + KEY_LIFETIME), record)
                rows = [{"job": job_id, "position": position, **item._asdict()} for position, item in enumerate(new)]
                connection.execute(items.insert(), rows)
        except sql.exc.IntegrityError:
            if key and (earlier := self.recorded(key)):
                return earlier
            raise
        log_state(job_id, caller.namespace, "queued")
        return job

    def recorded(self, key: IdempotencyKey) -> Job | None:
        with self._connections.reading() as connection:
            row = connection.execute(keys.select().where(keys.c.key == self._text(key))).first()
        if row is None:
            return None
        key.require_same(row.fingerprint)
        return Job.model_validate(row.reply)

    def backlog(self) -> Backlog:
        with self._connections.reading() as connection:
            count, *times = connection.execute(_BACKLOG).one()
        return Backlog(int(count), *(time.time() - at for at in times if at))

    def stalled(self, seconds: float) -> Sequence[Any]:
        """The id and namespace of each job that has made no progress for so long, and for how long."""
        idle = time.time() - _PROGRESSED
        query = sql.select(jobs.c.id, jobs.c.namespace, idle).where(jobs.c.finished.is_(None), idle > seconds)
        with self._connections.reading() as connection:
            return connection.execute(query.order_by(jobs.c.id).limit(_MOST_LOGGED)).all()

    def require_room(self, count: int, most: int) -> None:
        waiting = self._by_namespace(_WAITING)
        own = waiting.get(self._caller.namespace, 0)
        if waiting and not has_room(self._caller, count, most, sum(waiting.values()), own):
            raise Overloaded(
                f"the queue has no room for the job: {own:,} of your items are waiting, "
                f"and {most:,} may in all namespaces (TENSOROPS_MAX_QUEUED_ITEMS); try again later"
            )

    def outcomes(self) -> Sequence[Any]:
        """For each state, the number of jobs and of their succeeded and failed items."""
        sums = (sql.func.count(), sql.func.sum(jobs.c.done), sql.func.sum(jobs.c.failed))
        with self._connections.reading() as connection:
            return connection.execute(sql.select(jobs.c.state, *sums).group_by(jobs.c.state)).all()

    def get(self, job_id: str) -> Job:
        given = {"job_id": job_id, "namespace": self._caller.namespace}
        with self._connections.reading() as connection:
            row = created_at(job_id) and connection.execute(_ONE_JOB, given).first()
        if not row:
            raise NotFound(f"there is no job {quote(job_id)}; it may have been deleted, or have expired")
        return self._described(row)

    def page(self, after: str, limit: int) -> list[Job]:
        query = self._own.where(jobs.c.id < after) if created_at(after) else self._own
        with self._connections.reading() as connection:
            return [self._described(row) for row in connection.execute(query.order_by(jobs.c.id.desc()).limit(limit))]

    def results(
        self, job_id: str, start: int, limit: int, most_bytes: int, state: str | None = None
    ) -> tuple[Sequence[Any], bool]:
        """Items from `start` on: at least one, and no more than fit in `most_bytes`. Then whether there are more."""
        wanted = (items.c.job == job_id, items.c.position >= start, items.c.state == state if state else sql.true())
        with self._connections.reading() as connection:
            sizes = connection.scalars(
                sql.select(items.c.result_bytes).where(*wanted).order_by(items.c.position).limit(limit + 1)
            ).all()
            total = count = 0
            for size in sizes[:limit]:
                if count and (total + size) > most_bytes:
                    break
                total, count = total + size, count + 1
            columns = (items.c.position, items.c.state, items.c.token, items.c.result, items.c.file)
            page = sql.select(*columns).where(*wanted).order_by(items.c.position).limit(count)
            return connection.execute(page.execution_options(binary=True)).all(), len(sizes) > count

    def retry(self, job_id: str) -> None:
        """Queue the failed items again, each with all its tries."""
        failed = (items.c.job == job_id, items.c.state == "failed")
        with self._connections.writing() as connection:
            job = connection.execute(jobs.select().where(jobs.c.id == job_id).with_for_update()).first()
            if job is None:
                return
            if job.state == "cancelled":
                raise Conflict("the job was cancelled, so its items are no longer kept; submit it again")
            if not job.failed:
                return
            if job.input_bytes is None:
                raise Conflict("an earlier version ran the job, and did not keep its failed items; submit it again")
            size = sql.select(sql.func.sum(items.c.result_bytes)).where(*failed)
            freed, fetched = (int(connection.scalar(query) or 0) for query in (size, size.where(items.c.is_fetched)))
            fresh = {"attempts": 0, "fraction": 0, "result": None, "result_bytes": 0, "lease_end": None}
            connection.execute(items.update().where(*failed).values(state="queued", is_fetched=False, **fresh))
            changes = {
                "failed": 0,
                "finished": None,
                "progressed": time.time(),
                "served": time.time(),
                "result_bytes": job.result_bytes - freed,
                "fetched_bytes": job.fetched_bytes - fetched,
            }
            state = "queued" if job.finished else job.state
            connection.execute(jobs.update().where(jobs.c.id == job_id).values(state=state, **changes))
        if state != job.state:
            log_state(job_id, job.namespace, state)

    def cancel(self, job_id: str) -> None:
        """Finished items keep their results. Workers find their leases gone, and stop."""
        if (state := self.get(job_id).state) in ("succeeded", "failed"):
            return
        stop = items.update().where(items.c.state.in_(UNFINISHED)).values(state="cancelled", payload=None, result=None)
        unfinished = jobs.update().where(jobs.c.id == job_id, jobs.c.finished.is_(None))
        self._connections.delete(
            unfinished.values(state="cancelled", finished=time.time()),
            stop.where(items.c.state == "running", items.c.job == job_id),
        )
        if state != "cancelled" == self.state(job_id):
            log_state(job_id, self._caller.namespace, "cancelled")
        self._in_batches(job_id, stop.where)

    def remove(self, job_id: str) -> None:
        self._connections.delete(jobs.delete().where(jobs.c.id == job_id))
        self._in_batches(job_id, items.delete().where)

    def remove_orphans(self) -> None:
        """Finish any `remove` that was interrupted."""
        with self._connections.reading() as connection:
            orphans = connection.scalars(sql.select(items.c.job).except_(sql.select(jobs.c.id))).all()
        for job_id in orphans:
            self.remove(job_id)

    def room_for_results(self, most_bytes: int) -> int:
        """How many more bytes the results of this namespace's unfinished jobs may take. It can be negative."""
        held = {self._caller.namespace: 0} | self._by_namespace(sql.func.sum(jobs.c.result_bytes))
        return _limit_of(self._caller.namespace, held, most_bytes) - held[self._caller.namespace]

    def require_room_for_results(self, most_bytes: int) -> None:
        """Refuses a new job while the namespace has more than its part in jobs with unread results."""
        namespace = self._caller.namespace
        held = {namespace: 0} | self._by_namespace(
            sql.func.sum(_KEPT_BYTES), jobs.c.fetched_bytes < jobs.c.result_bytes
        )
        if held[namespace] > (limit := _limit_of(namespace, held, most_bytes)):
            raise StorageFull(
                f"your jobs with unread results take {held[namespace]:,} bytes, over the "
                f"{limit:,} that the namespace may keep (TENSOROPS_JOB_RETENTION_BYTES); "
                "fetch all of a job's results or delete it, and then submit again"
            )

    def record_fetched(self, job_id: str, seen: Sequence[tuple[int, str]]) -> None:
        """Takes each item's position, and the state that it was read in, since a failed one may have run again."""
        given = {"job_id": job_id, "first": seen[0][0], "last": seen[-1][0], "seen": seen}
        with self._connections.reading() as connection:
            if not connection.scalar(_ANY_UNREAD, given):
                return
        with self._connections.writing(is_durable=False) as connection:
            connection.execute(_LOCK_JOB, given)
            connection.execute(_ADD_FETCHED, {"job_id": job_id, "size": sum(connection.scalars(_MARK_FETCHED, given))})

    def expired(self, retention: float, most_bytes: int) -> list[tuple[str, str]]:
        """The id and namespace of each finished job that is too old, or that has been read and must give way.

        The oldest give way first, and a failed one last, since it could be retried.
        """
        held, due = Counter(self._by_namespace(sql.func.sum(_KEPT_BYTES), _KEPT_BYTES > 0)), []
        is_old = jobs.c.finished < time.time() - retention
        query = sql.select(jobs.c.id, jobs.c.namespace, _KEPT_BYTES, is_old)
        query = query.where(is_old | _IS_READ if held.total() > most_bytes else is_old)
        with self._connections.reading() as connection:
            rows = connection.execute(query.order_by(is_old.desc(), jobs.c.state == "failed", jobs.c.finished)).all()
        for job_id, namespace, size, has_expired in rows:
            if has_expired or (held.total() > most_bytes and held[namespace] > most_bytes // len(held)):
                due.append((job_id, namespace))
                held[namespace] -= size
        return due

    def forget_keys(self) -> None:
        self._connections.delete(keys.delete().where(keys.c.expires < time.time()))

    def state(self, job_id: str) -> str | None:
        with self._connections.reading() as connection:
            state: str | None = connection.scalar(sql.select(jobs.c.state).where(jobs.c.id == job_id))
        return state

    def states(self) -> dict[str, str]:
        with self._connections.reading() as connection:
            return {row.id: row.state for row in connection.execute(sql.select(jobs.c.id, jobs.c.state))}

    @property
    def _own(self) -> sql.Select[Any]:
        return _JOBS.where(jobs.c.namespace == self._caller.namespace)

    def _text(self, key: IdempotencyKey) -> str:
        """An idempotency key as the table has it. No header holds a carriage return, so no two namespaces clash."""
        if (namespace := self._caller.namespace) == DEFAULT_NAMESPACE:
            return key.text
        return f"\r{namespace}/{hashlib.sha256(key.text.encode()).hexdigest()}"

    def _by_namespace(
        self, aggregate: sql.ColumnElement[Any], which: sql.ColumnElement[bool] = _UNFINISHED
    ) -> dict[str, int]:
        query = sql.select(jobs.c.namespace, aggregate).where(which).group_by(jobs.c.namespace)
        with self._connections.reading() as connection:
            return {namespace: int(total) for namespace, total in connection.execute(query)}

    def _in_batches(self, job_id: str, statement: Callable[[sql.ColumnElement[bool]], sql.Executable]) -> None:
        """Change all of a job's items, a few at a time, so that the database's log needs little room."""
        with self._connections.reading() as connection:
            of_job = sql.select(sql.func.min(items.c.position), sql.func.max(items.c.position))
            start, last = connection.execute(of_job.where(items.c.job == job_id)).one()
        size = _BATCH
        while start is not None and start <= last:
            batch = statement(sql.and_(items.c.job == job_id, items.c.position.between(start, start + size - 1)))
            try:
                if size > _FEW:
                    with self._connections.writing() as connection:
                        connection.execute(batch)
                else:
                    self._connections.delete(batch)
                start, size = start + size, min(2 * size, _BATCH)
            except StorageFull:
                if size <= _FEW:
                    raise
                size = _FEW
            self._connections.shrink()

    def _described(self, row: Any) -> Job:
        created, started, finished = (
            None if at is None else datetime.fromtimestamp(at, UTC) for at in (row.created, row.started, row.finished)
        )
        fraction = (row.done + row.failed + row.in_progress) / row.total
        progress = Progress(done=row.done, failed=row.failed, total=row.total, fraction=fraction)
        error = row.error if row.transient_error is None else row.transient_error
        return Job(
            id=row.id,
            name=row.name,
            state=row.state,
            progress=progress,
            created_at=created,
            started_at=started,
            finished_at=finished,
            reason=None if error is None else failures.decode(error)["detail"],
            warnings=row.warnings or [],
            waiting_for=None if row.finished else self._waiting_for(row),
        )

    def _waiting_for(self, row: Any) -> str | None:
        now = time.time()
        idle = now - max(row.created, row.served)
        if (row.own_lease_end or 0) > now:
            return None
        if row.transient_error is not None:
            return f"An item will be tried again, because {failures.decode(row.transient_error)['detail']}."
        if row.own_lease_end:
            return "The worker that has its items has gone silent, and no other has taken them over yet."
        if (row.any_lease_end or 0) > now:
            return "The workers are busy with other jobs." if idle > _BETWEEN_TURNS else None
        if not self._runs_jobs and (row.state == "queued" or idle > _BETWEEN_TURNS):
            return (
                "No worker has taken it, and this server runs no jobs (TENSOROPS_RUN_JOBS); start `tensorops worker`."
            )
        return "No worker has taken it; the server's log may say why." if idle > _WORKER_START else None
