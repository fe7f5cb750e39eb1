"""Having every worker and replica warm a version up before it becomes current.

Each keeps a row of its own from expiring. A rollout adds a task for each of the others, and waits until they have
deleted theirs or have fallen silent. Only speed rests on this: every call asks the database which version is current.
"""

import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from tensorops.ops.cancellation import Abandoned, within
from tensorops.schemas.errors import StorageFull, TensorOpsError
from tensorops.service.store.database.base import Database, Transaction
from tensorops.service.store.waiting import in_background, polling

log = logging.getLogger("tensorops.programs")

_LIFETIME, _RENEWAL, _BRIEFLY = 8, 2, 1  # seconds
_RENEW = "INSERT INTO tensorops_workers VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET expires = $3"
_ASK = """INSERT INTO tensorops_warm_ups SELECT id, $2, $4 FROM tensorops_workers
    WHERE id != $1 AND expires > $3 AND folder = coalesce($5, folder) ON CONFLICT DO NOTHING"""
_AWAITED = """SELECT id FROM tensorops_warm_ups JOIN tensorops_workers AS workers ON id = worker
    WHERE revision = $1 AND workers.expires > $2"""


class Peers:
    def __init__(self, database: Database, folder: str) -> None:
        """`folder` is the identity of the data folder, which the workers of one node share."""
        self._database, self._folder, self._id = database, folder, secrets.token_hex(12)
        self._renewed, self._running = 0.0, dict[str, Future[None]]()

    def ask_to_warm_up(self, revision: str, seconds: float, *, only_this_node: bool = False) -> None:
        """Waits for so many seconds at most."""
        end, folder = time.time() + seconds, self._folder if only_this_node else None
        with suppress(StorageFull):  # Then nobody is waited for.
            self._database.execute(_ASK, self._id, revision, time.time(), end, folder, is_durable=False)
        for _ in polling("other workers to warm the version up", 0.02):
            if not (late := self._database.query(_AWAITED, revision, time.time())):
                return
            if time.time() > end:
                log.warning(
                    "%d workers did not warm a version up within %g s, so it serves without", len(late), seconds
                )
                return

    def attend(self, warm_up: Callable[[str], None]) -> None:
        """Call it several times a second. Each task gets a thread, so that none waits for another namespace's."""
        if (now := time.time()) > self._renewed + _RENEWAL:
            self._database.transact(partial(self._renew, now), is_durable=False)
            self._renewed = now
        self._running = {revision: task for revision, task in self._running.items() if not task.done()}
        for (revision,) in self._database.query("SELECT revision FROM tensorops_warm_ups WHERE worker = $1", self._id):
            if revision not in self._running:
                self._running[revision] = in_background(partial(self._do, warm_up, revision))

    def leave(self) -> None:
        with suppress(TensorOpsError, Abandoned):
            within(_BRIEFLY, self._database.execute, "DELETE FROM tensorops_workers WHERE id = $1", self._id)

    def _renew(self, now: float, transaction: Transaction) -> None:
        transaction.query(_RENEW, self._id, self._folder, now + _LIFETIME)
        for table in ("workers", "warm_ups"):
            transaction.query(f"DELETE FROM tensorops_{table} WHERE expires < $1", now - _LIFETIME)

    def _do(self, warm_up: Callable[[str], None], revision: str) -> None:
        try:
            warm_up(revision)
        finally:
            done = "DELETE FROM tensorops_warm_ups WHERE worker = $1 AND revision = $2"
            self._database.execute(done, self._id, revision, is_durable=False)
