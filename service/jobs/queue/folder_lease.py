"""A lease on each data folder that is in use, so that a job that needs one that is gone does not wait for ever.

Each process renews an expiring row for its folder, among the idempotency keys.
"""

import contextlib
import math
import time

import sqlalchemy as sql

from tensorops.service.jobs.queue.connections import Connections
from tensorops.service.jobs.queue.tables import jobs, keys
from tensorops.service.settings import Settings

_PREFIX = "\n"  # No header can hold a line break, so no caller's key starts with one.
_SHORTEST_LIFE = 2.0  # An idle server renews its row only twice a second.


class FolderLease:
    def __init__(self, connections: Connections, folder: str, settings: Settings) -> None:
        self._folder, self._connections = folder, connections
        self._life = max(settings.job_lease, _SHORTEST_LIFE)
        self._due = 0.0 if settings.database_url else math.inf  # A folder's own queue has no other folder to tell.

    def renew(self) -> None:
        """It may be called often, and writes only when the row is due."""
        if time.monotonic() < self._due:
            return
        key, expires = _PREFIX + self._folder, time.time() + self._life
        # Another process on this folder may add the row at the same moment.
        with contextlib.suppress(sql.exc.IntegrityError), self._connections.writing() as connection:
            if not connection.execute(keys.update().where(keys.c.key == key).values(expires=expires)).rowcount:
                connection.execute(keys.insert(), {"key": key, "fingerprint": b"", "reply": {}, "expires": expires})
        self._due = time.monotonic() + self._life / 4


def folder_is_leased() -> sql.ColumnElement[bool]:
    """A condition on `jobs`: the job's data folder is in use."""
    return sql.exists().where(keys.c.key == _PREFIX + jobs.c.folder, keys.c.expires > time.time())
