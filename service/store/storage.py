"""A database with its blobs, as one namespace sees it. All that is written through it counts toward the quota."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from tensorops.ops.cancellation import Abandoned, within
from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.schemas.limits import KIB, MIB
from tensorops.service.keys import DEFAULT_NAMESPACE
from tensorops.service.store.blobs.local import Blobs, NewBlob
from tensorops.service.store.database.base import (
    Database,
    FailedCheck,
    Result,
    Row,
    Transaction,
    UnansweredCommit,
    marks,
    row_errors,
)
from tensorops.service.store.waiting import in_background, result_of

log = logging.getLogger("tensorops.programs")

OVERDRAFT = MIB
"""How far past a quota patches, small replies and jobs may go, so that a full quota does not stop all work at once."""
ROW_BYTES = 256
"""What a row counts for, besides its text and its body."""
BLOB_COLUMNS = ("blob", "weights")
FREEABLE = """SELECT own.name, version, replaced, own.counted + coalesce(sum(blobs.counted), 0) AS bytes
    FROM tensorops_programs AS own LEFT JOIN tensorops_blobs AS blobs ON blobs.name IN (blob, weights) WHERE owner = $1
    GROUP BY own.name, version, replaced, own.counted HAVING coalesce(max(uses), 1) = 1"""
"""A namespace's versions of programs whose blobs no job shares, and the bytes that each counts for."""

_DELETED = {
    "tensors": "counted, blob, owner, name, version",
    "programs": "counted, blob, weights, version",
    "program_names": "counted",
    "blobs": "counted",
    "jobs": "counted",
}
_DISK_BLOCK = 4 * KIB
_UNLIMITED = 2**62
_LONGEST_ASKING = 0.5  # seconds
_COUNT = """INSERT INTO tensorops_totals AS totals VALUES ($1, $2, $3, $4, $5,
        (SELECT $6 - coalesce(sum(bytes), 0) FROM tensorops_totals WHERE namespace != $1))
    ON CONFLICT (namespace) DO UPDATE SET tensors = totals.tensors + $2, bytes = totals.bytes + $3,
        retired_version = CASE WHEN totals.retired_version > $4 THEN totals.retired_version ELSE $4 END,
        own_limit = $5, common_limit = excluded.common_limit"""
_USAGE = "SELECT sum(tensors), sum(bytes), sum(CASE WHEN namespace = $1 THEN bytes END) FROM tensorops_totals"


class BlobGone(Unavailable):
    """A row was to share a blob that has just been deleted."""


def counted_for_blob(size: int) -> int:
    """Its row, its checksums, and whole blocks of a disk."""
    return ROW_BYTES + size // (8 * KIB) + max(-(-size // _DISK_BLOCK), 1) * _DISK_BLOCK


class Write:
    """A transaction that counts the bytes of the rows that it adds and deletes, and the uses of their blobs."""

    def __init__(self, transaction: Transaction, blobs: Blobs) -> None:
        self._transaction, self._blobs = transaction, blobs
        self.query, self.for_each = transaction.query, transaction.for_each
        self.bytes = self.tensors = self.retired_version = 0
        self.added: dict[str, NewBlob] = {}
        self.dropped: list[str] = []
        self._uses = Counter[str]()

    def insert(self, table: str, *rows: dict[str, Any]) -> None:
        """The rows have the same columns. A blob may be given by its name, or be new."""
        if charged := [*map(self.charge, rows)]:
            sql = f"INSERT INTO tensorops_{table} ({', '.join(charged[0])}) VALUES ({marks(len(charged[0]))})"
            self.for_each(sql, [[*row.values()] for row in charged])
            self._count_tensors(table, charged, +1)

    def delete(
        self,
        table: str,
        where: str,
        *values: Any,
    ) -> list[Row]:
        columns = _DELETED.get(table, "counted, blob")
        self.refund(rows := self.query(f"DELETE FROM tensorops_{table} WHERE {where} RETURNING {columns}", *values))
        self._count_tensors(table, rows, -1)
        return rows

    def charge(self, row: dict[str, Any]) -> dict[str, Any]:
        """Counts a row that is about to be written, and gives its columns."""
        row = row | {"counted": ROW_BYTES + sum([len(each) for each in row.values() if isinstance(each, bytes | str)])}
        for column in BLOB_COLUMNS:
            if isinstance(blob := row.get(column), NewBlob):
                self.added[blob.name], row[column], blob.is_kept = blob, blob.name, True
            if blob:
                self._uses[row[column]] += 1
        self.bytes += row["counted"]
        return row

    def refund(self, rows: Iterable[Row]) -> None:
        """Undoes `charge`."""
        for row in map(dict, rows):
            self.bytes -= row["counted"]
            self._uses.subtract(filter(None, map(row.get, BLOB_COLUMNS)))

    def retire(self, version: int) -> None:
        """Records a deleted tensor's version. A new tensor starts above it, so no ETag is ever used again."""
        self.retired_version = max(self.retired_version, version)

    def settle_blobs(self) -> None:
        while self._uses:
            name, change = self._uses.popitem()
            if blob := self.added.get(name):
                self._blobs.add(self._transaction, blob)
                self.bytes += (counted := counted_for_blob(blob.size))
                row = (name, change, counted, blob.size, blob.origin, blob.sums())
                self.query(f"INSERT INTO tensorops_blobs VALUES ({marks(len(row))})", *row)
            elif change < 0 and self._drop_if_unused(name, -change):
                continue
            elif change:
                uses = self.query(
                    "UPDATE tensorops_blobs SET uses = uses + $2 WHERE name = $1 RETURNING uses", name, change
                )
                if change > 0 and not uses:
                    raise BlobGone("what was to be kept has just been deleted; try again")
                if uses and not uses[0][0]:  # Another transaction has let go of it meanwhile.
                    self._drop_if_unused(name, 0)

    def _count_tensors(self, table: str, rows: Iterable[Row], sign: int) -> None:
        if table == "tensors":
            self.tensors += sign * sum(not row["owner"].startswith("/") for row in rows)

    def _drop_if_unused(self, name: str, uses: int) -> bool:
        if found := self.delete("blobs", "name = $1 AND uses = $2", name, uses):
            self._blobs.drop(self._transaction, name)
            self.delete("patches", "base = $1", name)
            self.dropped.append(name)
        return bool(found)


class Storage:
    def __init__(self, database: Database, blobs: Blobs, quota: int) -> None:
        """`quota` is for all namespaces together."""
        self.database, self.blobs, self.quota = database, blobs, quota
        self.namespace, self.own_quota = DEFAULT_NAMESPACE, _UNLIMITED
        self.other: Database | None = None
        """Where the rest of what counts is, if tensors and jobs have a database each."""
        self.with_programs = self
        """Where the versions are that give way to a write."""
        self.on_removed: Callable[[list[str]], None] = lambda blobs: None

    def within(self, namespace: str, quota: int | None = None) -> Self:
        view = copy.copy(self)
        view.namespace, view.own_quota = namespace, _UNLIMITED if quota is None else min(quota, _UNLIMITED)
        return view

    def write(self, change: Callable[[Write], Result], *, overdraft: int | None = None, **options: bool) -> Result:
        """As `Database.transact`. Unless `overdraft` is `None`, one that grows must end within that of the quotas.

        If that needs replaced versions of programs to give way, they do, and `change` is called again.
        """
        writes: list[Write] = []
        limits = (_UNLIMITED, _UNLIMITED) if overdraft is None else self._limits(overdraft)

        def attempt(transaction: Transaction) -> Result:
            writes[:] = [write := Write(transaction, self.blobs)]
            result = change(write)
            write.settle_blobs()
            if any(counts := (write.tensors, write.bytes, write.retired_version)):
                transaction.last = (_COUNT, self.namespace, *counts, *(limits if write.bytes > 0 else [_UNLIMITED] * 2))
            return result

        try:
            result = self.database.transact(attempt, turn=self.namespace, **options)
        except Exception as error:
            for blob in writes[0].added.values() if writes else ():
                blob.is_kept = isinstance(error, UnansweredCommit)
            if not isinstance(error, FailedCheck):
                raise
            if not self.give_way(max(writes[0].bytes - min(self.room()) - (overdraft or 0), 1)):
                raise self.refusal(writes[0].bytes) from None
            return self.write(change, overdraft=overdraft, **options)
        for blob in writes[0].added.values():
            blob.is_committed = True
        if dropped := writes[0].dropped:
            self.blobs.remove(dropped)
            self.on_removed(dropped)
        return result

    def insert(self, table: str, row: dict[str, Any], overdraft: int | None = None) -> None:
        self.blobs.persist(each for each in row.values() if isinstance(each, NewBlob))
        self.write(lambda write: write.insert(table, row), overdraft=overdraft)

    def totals(self) -> tuple[int, int]:
        """In all namespaces, the tensors, and the bytes that count."""
        tensors, nbytes, _ = _usage(self.database, self.namespace)
        return tensors, nbytes + self._elsewhere()[0]

    def room(self) -> tuple[int, int]:
        """The bytes that the namespace's own quota has room for, and that of all namespaces."""
        (_, common, own), elsewhere = _usage(self.database, self.namespace), self._elsewhere()
        return self.own_quota - own - elsewhere[1], self.quota - common - elsewhere[0]

    def require_room(self, nbytes: int, overdraft: int = 0) -> None:
        """Refuses before any work is done. The commit checks again."""
        lacking = nbytes - min(self.room()) - overdraft if nbytes > 0 else 0
        if lacking > 0 and lacking > sum(row["bytes"] for row in self._replaced()):
            raise self.refusal(nbytes)

    def give_way(self, nbytes: int, *, in_part: bool = False) -> bool:
        """Frees so much by deleting the namespace's replaced versions of programs, the one replaced longest ago first.

        If they would not be enough it deletes none, unless a part will do, and gives `False`.
        """
        rows = self._replaced() if nbytes > 0 else []
        is_enough = sum(row["bytes"] for row in rows) >= nbytes
        for row in rows if is_enough or in_part else ():
            if nbytes > 0:  # On another thread, since a commit on this one would end its `holding`.
                result_of(in_background(partial(self._drop, row["name"], row["version"])), "a version to give way")
                nbytes -= row["bytes"]
        return is_enough

    def require_reachable(self) -> None:
        self.database.require_intact()
        self.database.execute("DELETE FROM tensorops_totals WHERE FALSE", is_durable=False)
        self.blobs.require_reachable()

    def _replaced(self) -> list[Row]:
        sql = f"SELECT * FROM ({FREEABLE}) AS freeable WHERE replaced IS NOT NULL ORDER BY replaced"
        return self.with_programs.database.query(sql, self.namespace)

    def _drop(self, name: str, version: int) -> None:
        where = "owner = $1 AND name = $2 AND version = $3 AND replaced IS NOT NULL"
        store = self.with_programs.within(self.namespace)
        if store.write(lambda write: write.delete("programs", where, self.namespace, name, version), frees=True):
            fields = {"change": "gave way", "program": name, "version": version, "namespace": self.namespace}
            log.info("program", extra=fields)

    def _limits(self, overdraft: int) -> tuple[int, int]:
        # An update in place should not need a word with another host.
        common, own = (0, 0) if overdraft and self.other and self.other.is_remote else self._elsewhere()
        return self.own_quota + overdraft - own, min(self.quota, _UNLIMITED) + overdraft - common

    def _elsewhere(self) -> tuple[int, int]:
        """For all namespaces, and for this one. The other database holds up nothing here, even if it hangs."""
        with suppress(Abandoned, Unavailable, StorageFull):
            if self.other:
                return within(_LONGEST_ASKING, _usage, self.other, self.namespace)[1:]
        return 0, 0

    def refusal(self, nbytes: int) -> StorageFull:
        own, common = self.room()
        quota = f"{self.own_quota:,} that the namespace has"
        if common < own:
            quota = f"{self.quota:,} for all namespaces (TENSOROPS_MAX_RESIDENT_BYTES)"
        return StorageFull(
            f"tensors, programs, jobs and recorded replies would take {self.own_quota - own + nbytes:,} bytes, which "
            f"the quota of {quota} has no room for; nothing was changed"
        )


def _usage(database: Database, namespace: str) -> tuple[int, int, int]:
    ((tensors, common, own),) = database.query(_USAGE, namespace)
    with row_errors():
        return int(tensors or 0), int(common or 0), int(own or 0)
