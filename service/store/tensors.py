"""Reading resident tensors, and removing expired ones and orphaned files. `changes` does the writing."""

import json
import sqlite3
import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.backends.cuda.residents import mark_as_resident
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import NotFound, StorageFull, Unavailable
from tensorops.schemas.limits import KIB
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.store.database import Database, row_errors, storage_errors
from tensorops.service.store.files import Files

_UNCOUNTED = KIB  # so that an update in place still goes through when the quota is reached
_PROGRAM_BYTES = "SELECT total(length(definition)) FROM programs WHERE length(definition) > ?"
_LIVE = "(expires IS NULL OR expires > ?)"
_NAMED = f"SELECT * FROM tensors WHERE name = ? AND {_LIVE}"
_FILES = """SELECT file FROM (
    SELECT file FROM tensors UNION ALL SELECT file FROM weights
    UNION ALL SELECT file FROM replies WHERE file IS NOT NULL
)"""
_UNLOCKED_TRIES = 3


class Resident(NamedTuple):
    """One version of a resident tensor. It never changes, so a reader keeps the version it began with."""

    name: str
    version: int
    tensor: Tensor
    expires: float | None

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


class Tensors:
    def __init__(self, database: Database, quota: int) -> None:
        self.database, self.quota = database, quota
        self.files = Files(database.folder / "files")

    def find(self, name: str) -> Resident | None:
        return self.find_all([name])[name]

    def find_all(self, names: Collection[str]) -> dict[str, Resident | None]:
        """These tensors, as they all were at one moment."""
        for _ in range(_UNLOCKED_TRIES):
            if (found := self._opened(names, may_vanish=True)) is not None:
                return found
        with storage_errors(), self.database.locked("commit"):  # A file is removed only after a commit.
            return self._opened(names, may_vanish=False) or {}

    def get(self, name: str) -> Resident:
        return required(name, self.find(name))

    def describe(self, name: str) -> Resident | None:
        """As `find`, without the data."""
        return self.describe_all([name]).get(name)

    def describe_all(self, names: Collection[str]) -> dict[str, Resident]:
        return {row["name"]: _described(row) for row in self._rows(names)}

    def page(self, after: str, limit: int) -> list[Resident]:
        sql = f"SELECT * FROM tensors WHERE name > ? AND {_LIVE} ORDER BY name LIMIT ?"
        return [_described(row) for row in self.database.query(sql, after, time.time(), limit)]

    def totals(self) -> sqlite3.Row:
        with row_errors():
            return self.database.query("SELECT * FROM totals")[0]

    def used_bytes(self) -> int:
        """What counts toward the quota: tensors, recorded replies and programs."""
        return int(self.totals()["bytes"] + self.database.query(_PROGRAM_BYTES, _UNCOUNTED)[0][0])

    def require_reachable(self) -> None:
        with storage_errors():
            self.files.folder.stat()
        self.database.require_intact()
        self.totals()

    def require_room(self, name: str, nbytes: int) -> None:
        """Refuse an upload before it starts. The commit checks again."""
        replaced = self.describe(name)
        growth = nbytes - (replaced.tensor.nbytes if replaced else 0)
        if growth > 0 and self.used_bytes() + growth > self.quota:
            self.expire()
            self.enforce_quota(growth)

    def enforce_quota(self, more: int = 0) -> None:
        if (total := self.used_bytes() + more) > self.quota:
            raise StorageFull(
                f"resident tensors and programs would take {total:,} bytes, over the quota of {self.quota:,} "
                "(TENSOROPS_MAX_RESIDENT_BYTES); nothing was changed"
            )

    def expire(self) -> None:
        """Drop tensors and recorded replies whose time is up."""
        now = time.time()
        due = "SELECT 1 FROM tensors WHERE expires <= ?1 UNION ALL SELECT 1 FROM replies WHERE expires <= ?1 LIMIT 1"
        if not self.database.query(due, now):
            return

        def delete_rows(connection: sqlite3.Connection) -> list[str]:
            tensors = connection.execute("DELETE FROM tensors WHERE expires <= ? RETURNING *", (now,)).fetchall()
            retire(connection, max((row["version"] for row in tensors), default=0))
            replies = connection.execute("DELETE FROM replies WHERE expires <= ? RETURNING file", (now,)).fetchall()
            return [row["file"] for row in (*tensors, *replies) if row["file"]]

        for file in self.database.delete(delete_rows):
            self.files.remove(file)

    def sweep(self) -> None:
        self.database.require_intact()  # A file is no orphan just because its row is lost.
        with storage_errors():
            in_use = {row["file"] for row in self.database.query(_FILES)}
            self.files.sweep(in_use, lambda file: bool(self.database.query(f"{_FILES} WHERE file = ?", file)))

    def _rows(self, names: Collection[str]) -> list[sqlite3.Row]:
        now = time.time()
        return self.database.query_each(_NAMED, [(name, now) for name in names])

    def _opened(self, names: Collection[str], *, may_vanish: bool) -> dict[str, Resident | None] | None:
        """`None` if a version was replaced, and its file removed, between looking it up and opening it."""
        found: dict[str, Resident | None] = dict.fromkeys(names)
        for row in self._rows(names):
            resident = _described(row)
            name, tensor = resident.name, resident.tensor
            with storage_errors():
                try:
                    content = self.files.content(row["file"])
                except FileNotFoundError:
                    if may_vanish:
                        return None
                    content = None
            if content is None or len(content) != tensor.nbytes:
                raise Unavailable(f"the file of the resident tensor {quote(name)} is damaged; PUT or DELETE it")
            array = np.frombuffer(content, tensor.dtype.numpy).reshape(tensor.shape)
            if row["device"] and tensor.placement.gpu:
                mark_as_resident(array, self.files.folder / row["file"])
            found[name] = resident._replace(tensor=tensor._replace(array=array))
        return found


def retire(connection: sqlite3.Connection, version: int) -> None:
    """Record a deleted tensor's version. A new tensor starts above it, so no ETag is ever used again."""
    connection.execute("UPDATE totals SET retired_version = max(retired_version, ?)", (version,))


def _described(row: sqlite3.Row) -> Resident:
    with row_errors():
        shape, placement = tuple(json.loads(row["shape"])), Placement(row["device"], row["tile_set"])
        return Resident(row["name"], row["version"], Tensor(DType(row["dtype"]), shape, placement), row["expires"])
