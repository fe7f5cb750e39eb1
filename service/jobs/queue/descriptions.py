"""A job as its caller sees it."""

import json
import time
from datetime import UTC, datetime

from tensorops.schemas.replies import Job, Progress
from tensorops.service.jobs import failures
from tensorops.service.store.database.base import Row

_BETWEEN_TURNS, _WORKER_START = 1, 5  # seconds for which a job may stand still without comment

_RUNNING = "FROM tensorops_items WHERE state = 'running'"
# Items are tried in order, so the first one's is the oldest.
_ERROR = "(SELECT error FROM tensorops_items WHERE state = '{}' AND job = id ORDER BY position LIMIT 1)".format
JOBS = f"""SELECT *, (SELECT coalesce(sum(fraction), 0) {_RUNNING} AND job = id) AS in_progress,
    (SELECT max(lease_end) {_RUNNING} AND job = id AND error IS NULL) AS own_lease_end,
    (SELECT max(lease_end) {_RUNNING}) AS any_lease_end,
    coalesce({_ERROR("queued")}, {_ERROR("running")}) AS transient_error, {_ERROR("failed")} AS error
    FROM tensorops_jobs"""


def described(row: Row, *, runs_jobs: bool) -> Job:
    """Takes a row of `JOBS`."""
    times = {
        f"{name}_at": row[name] and datetime.fromtimestamp(row[name], UTC)
        for name in ("created", "started", "finished")
    }
    done, failed, total = row["done"], row["failed"], row["total"]
    error = row["error"] if row["transient_error"] is None else row["transient_error"]
    return Job(
        id=row["id"],
        name=row["name"],
        state=row["state"],
        progress=Progress(done=done, failed=failed, total=total, fraction=(done + failed + row["in_progress"]) / total),
        reason=None if error is None else failures.decode(error)["detail"],
        warnings=json.loads(row["warnings"] or "[]") or [],
        waiting_for=None if row["finished"] else _waiting_for(row, runs_jobs),
        **times,
    )


def _waiting_for(row: Row, runs_jobs: bool) -> str | None:
    now = time.time()
    idle = now - max(row["created"], row["served"])
    if (row["own_lease_end"] or 0) > now:
        return None
    if row["transient_error"] is not None:
        return f"An item will be tried again, because {failures.decode(row['transient_error'])['detail']}."
    if row["own_lease_end"]:
        return "The worker that has its items has gone silent, and no other has taken them over yet."
    if (row["any_lease_end"] or 0) > now:
        return "The workers are busy with other jobs." if idle > _BETWEEN_TURNS else None
    if not runs_jobs and (row["state"] == "queued" or idle > _BETWEEN_TURNS):
        return "No worker has taken it, and this server runs no jobs (TENSOROPS_RUN_JOBS); start `tensorops worker`."
    return "No worker has taken it; the server's log may say why." if idle > _WORKER_START else None
