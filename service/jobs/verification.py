"""Checking the jobs in a data folder's own queue, of any format. It may run beside the service."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tensorops.schemas.messages import quote
from tensorops.service.jobs import saved_refs
from tensorops.service.jobs.blobs import Blobs, decoded
from tensorops.service.settings import Settings
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.paths import own_storage

_HAS_JOBS = "SELECT name FROM sqlite_schema WHERE name = 'tensorops_jobs'"
_JOB = "SELECT * FROM tensorops_jobs WHERE id = ?"
_ITEM = "SELECT * FROM tensorops_items WHERE job = ? AND position = ?"


def damage_in(settings: Settings) -> Iterator[str]:
    """A sentence for each thing that is damaged."""
    if not (queue := settings.data_dir / "jobs.db").exists():
        return
    blobs = Blobs(settings)
    with closing(sqlite3.connect(queue, timeout=60)) as connection:
        connection.row_factory = sqlite3.Row
        try:
            yield from (f"jobs.db: {row[0]}" for row in connection.execute("PRAGMA integrity_check") if row[0] != "ok")
            if _rows(connection, _HAS_JOBS):
                for job in _rows(connection, "SELECT * FROM tensorops_jobs"):
                    yield from _damage_in_job(connection, blobs, job)
        except sqlite3.DatabaseError as error:
            yield f"jobs.db: {error}"


def count_unfinished(folder: Path) -> int:
    if not (queue := folder / "jobs.db").exists():
        return 0
    with own_storage(), closing(sqlite3.connect(queue, timeout=60)) as connection:
        has_jobs = connection.execute(_HAS_JOBS).fetchall()
        return len(has_jobs and connection.execute("SELECT id FROM tensorops_jobs WHERE finished IS NULL").fetchall())


def _damage_in_job(connection: sqlite3.Connection, blobs: Blobs, job: dict[str, Any]) -> Iterator[str]:
    """What has changed since it was checked is passed over: the job may have ended, and its files gone with it."""
    name = job["id"]
    may_run = job["finished"] is None or (job["state"] == "failed" and job.get("input_bytes") is not None)

    def is_current() -> bool:
        return [now["state"] for now in _rows(connection, _JOB, name)] == [job["state"]]

    for what, check in _shared(blobs, job) if may_run else ():
        if (sign := _sign_of_damage(check)) and is_current():
            yield f"{what} of the job {name}: {sign}"
    for position in range(job["total"]):
        for item in _rows(connection, _ITEM, name, position):
            if item["state"] == "succeeded":
                what, where = "the result of item", (blobs.result(name, position, item["token"]), item["result"])
            elif may_run and (item["state"] != "failed" or job.get("input_bytes") is not None):
                what, where = "item", (blobs.item(name, position), item["payload"])
            else:
                continue
            sign = _sign_of_damage(partial(decoded, *where))
            if sign and is_current() and _rows(connection, _ITEM, name, position) == [item]:
                yield f"{what} {position} of the job {name}: {sign}"


def _shared(blobs: Blobs, job: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    for name, entry in json.loads(job["refs"]).items():
        path = blobs.ref(job["id"], entry["number"])
        yield f"the tensor {quote(name)}", partial(saved_refs.require_intact, path, entry)
    for kind in ("program", "template"):
        with own_storage():
            names = (folder := blobs.root / f"{job['id']}/{kind}s").listing()
        yield from ((f"a {kind}", partial(decoded, folder / name, None)) for name in names if name[0] != ".")


def _sign_of_damage(check: Callable[[], object]) -> str | None:
    with own_storage():
        try:
            check()
        except (Damaged, FileNotFoundError) as sign:
            return str(sign) if isinstance(sign, Damaged) else "its file is missing"
    return None


def _rows(connection: sqlite3.Connection, query: str, *values: object) -> list[dict[str, Any]]:
    return [dict(row) for row in connection.execute(query, values)]
