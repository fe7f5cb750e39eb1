"""Reading a namespace's resident tensors. `changes` does the writing."""

import contextlib
import copy
import json
import logging
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from tensorops.ops.backends.cuda.residents import mark_as_resident
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import NotFound, StorageFull, Unavailable
from tensorops.schemas.limits import KIB
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.keys import DEFAULT_NAMESPACE
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.contents import CHECKPOINT_LOCK, Contents, Stored, Superseded
from tensorops.service.store.database import Database, row_errors, storage_errors
from tensorops.service.store.files import Files, release
from tensorops.service.store.patches import Patch

log = logging.getLogger("tensorops.store")

PAGE_OF_NAMES = "namespace = ? AND name > ? AND name >= ? AND name < ? || '~'"
"""Takes a namespace, the name before the page, and a prefix twice. No name has a character as late as the tilde."""

_UNCOUNTED = KIB  # so that an update in place still goes through when the quota is reached
_LIVE = "(expires IS NULL OR expires > ?)"
_UNLOCKED_TRIES = 3


Found = TypeVar("Found")


class _Passed(Exception):
    """Has a tensor's name, and what `Superseded` said."""


class Resident(NamedTuple):
    """One version of a resident tensor. It never changes, so a reader keeps the version it began with."""

    name: str
    version: int
    tensor: Tensor
    expires: float | None
    stored: Stored | None = None

    @property
    def etag(self) -> str:
        return f'"{self.version}"'

    def entry(self) -> dict[str, Any]:
        """A `ResidentEntry` as a plain map."""
        described = tensor_document(self.name, self.tensor._replace(array=None))
        expiry = {"expires_at": datetime.fromtimestamp(self.expires, UTC).isoformat()} if self.expires else {}
        return {**described, "version": self.version, "bytes": self.tensor.nbytes, **expiry}


def counted(size: int) -> int:
    """How much of a recorded reply or a program counts toward the quota."""
    return size if size > _UNCOUNTED else 0


def required(name: str, found: Resident | None) -> Resident:
    if found is None:
        raise NotFound(f"there is no resident tensor {quote(name)}; PUT it first")
    return found


def damaged(name: str, sign: Exception) -> Unavailable:
    return Unavailable(f"the resident tensor {quote(name)} is damaged ({sign}); PUT or DELETE it")


class Tensors:
    def __init__(self, database: Database, quota: int, files: Files | None = None) -> None:
        """`quota` is for all namespaces together."""
        self.database, self.quota = database, quota
        self.files = files or Files(database)
        self.contents = Contents(database, self.files)
        self.namespace = DEFAULT_NAMESPACE
        self._own_quota: int | None = None

    def within(self, namespace: str, quota: int | None = None) -> Self:
        """The same store, as another namespace sees it."""
        view = copy.copy(self)
        view.namespace, view._own_quota = namespace, quota
        return view

    def find(self, name: str) -> Resident | None:
        return self.find_all([name])[name]

    def find_all(self, names: Collection[str]) -> dict[str, Resident | None]:
        """These tensors, as they all were at one moment."""
        return self._until_current(
            lambda: dict.fromkeys(names) | {each.name: self._opened(each) for each in self._described(names)}
        )

    def get(self, name: str) -> Resident:
        return required(name, self.find(name))

    def opened(self, uncommitted: Resident, patches: Sequence[Patch]) -> Resident:
        """With its data. `patches` are those that follow its last committed version, or its new file."""

        def attempt() -> Resident:  # A checkpoint may have moved on since it was described.
            assert uncommitted.stored
            rows = self.database.query("SELECT * FROM tensors WHERE file = ?", uncommitted.stored.file)
            stored = Stored.of(rows[0]) if rows else uncommitted.stored
            return uncommitted._replace(tensor=self._opened(uncommitted._replace(stored=stored), patches).tensor)

        return self._until_current(attempt)

    def describe(self, name: str) -> Resident | None:
        """As `find`, without the data."""
        return self.describe_all([name]).get(name)

    def describe_all(self, names: Collection[str]) -> dict[str, Resident]:
        return {each.name: each for each in self._described(names)}

    def page(self, after: str, limit: int, prefix: str = "") -> list[Resident]:
        sql = f"SELECT * FROM tensors WHERE {PAGE_OF_NAMES} AND {_LIVE} ORDER BY name LIMIT ?"
        rows = self.database.query(sql, self.namespace, after, prefix, prefix, time.time(), limit)
        return [*map(described, rows)]

    def totals(self) -> tuple[int, int]:
        """In all namespaces: the tensors, and the bytes of those, of recorded replies and of programs."""
        with row_errors():
            ((count, nbytes),) = self.database.query("SELECT sum(tensors), sum(bytes) FROM totals")
            return int(count), int(nbytes)

    def require_reachable(self) -> None:
        self.files.require_reachable()
        self.database.require_intact()
        self.totals()

    def require_room(self, name: str, nbytes: int) -> None:
        """Refuse an upload before it starts. The commit checks again."""
        replaced = self.describe(name)
        if (growth := nbytes - (replaced.tensor.nbytes if replaced else 0)) > 0:
            self.expire()
            self.enforce_quota(growth)

    def enforce_quota(self, more: int = 0) -> None:
        own = sum(row[0] for row in self.database.query("SELECT bytes FROM totals WHERE namespace = ?", self.namespace))
        if self._own_quota is not None and own + more > self._own_quota:
            quota = f"{self._own_quota:,} that the namespace has"
        elif self.totals()[1] + more > self.quota:
            quota = f"{self.quota:,} for all namespaces (TENSOROPS_MAX_RESIDENT_BYTES)"
        else:
            return
        raise StorageFull(
            f"resident tensors and programs would take {own + more:,} bytes, which the quota of {quota} has no room "
            "for; nothing was changed"
        )

    def expire(self) -> None:
        """Drop the tensors and recorded replies, in every namespace, whose time is up."""
        now = time.time()
        due = "SELECT 1 FROM tensors WHERE expires <= ? UNION ALL SELECT 1 FROM replies WHERE expires <= ? LIMIT 1"
        if not self.database.query(due, now, now):
            return

        tensors: list[sqlite3.Row] = []

        def delete_rows(connection: sqlite3.Connection) -> list[str]:
            tensors[:] = connection.execute("DELETE FROM tensors WHERE expires <= ? RETURNING *", (now,)).fetchall()
            for row in tensors:
                retire(connection, row["namespace"], row["version"])
            replies = connection.execute("DELETE FROM replies WHERE expires <= ? RETURNING file", (now,)).fetchall()
            return release(connection, [*tensors, *replies])

        self.contents.remove(self.database.delete(delete_rows))
        for row in tensors:
            log.info("expired", extra={"namespace": row["namespace"], "tensor": row["name"]})

    def _until_current(self, attempt: Callable[[], Found]) -> Found:
        for _ in range(_UNLOCKED_TRIES):
            with contextlib.suppress(_Passed):
                return attempt()
        with storage_errors(), self.database.locked(CHECKPOINT_LOCK, shared=True), self.database.frozen():
            try:
                return attempt()
            except _Passed as passed:  # Nothing is superseded but by a commit.
                raise damaged(*passed.args) from None

    def _described(self, names: Collection[str]) -> list[Resident]:
        sql = f"SELECT * FROM tensors WHERE namespace = ? AND {_LIVE} AND name IN ({', '.join('?' * len(names))})"
        return [*map(described, self.database.query(sql, self.namespace, time.time(), *names))] if names else []

    def _opened(self, resident: Resident, pending: Sequence[Patch] | None = None) -> Resident:
        name, version, tensor, _, stored = resident
        assert stored
        try:
            with storage_errors():
                content = self.contents.read(stored, version, tensor.nbytes, pending)
        except Damaged as sign:
            raise damaged(name, sign) from None
        except Superseded as sign:
            raise _Passed(name, sign) from None
        array = np.frombuffer(content, tensor.dtype.numpy).reshape(tensor.shape)
        if tensor.placement.device and tensor.placement.gpu and pending is None:
            mark_as_resident(array, self.files.folder / stored.file, version)
        return resident._replace(tensor=tensor._replace(array=array))


def retire(connection: sqlite3.Connection, namespace: str, version: int) -> None:
    """Record a deleted tensor's version. A new tensor starts above it, so no ETag is ever used again."""
    connection.execute(
        "INSERT INTO totals VALUES (?, 0, 0, ?) ON CONFLICT (namespace) DO UPDATE "
        "SET retired_version = excluded.retired_version WHERE excluded.retired_version > totals.retired_version",
        (namespace, version),
    )


def described(row: sqlite3.Row) -> Resident:
    with row_errors():
        shape, placement = tuple(json.loads(row["shape"])), Placement(row["device"], row["tile_set"])
        tensor = Tensor(DType(row["dtype"]), shape, placement)
        if tensor.nbytes != row["bytes"]:
            raise ValueError
        return Resident(row["name"], row["version"], tensor, row["expires"], Stored.of(row))
