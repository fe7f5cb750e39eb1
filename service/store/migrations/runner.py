"""Takes a database of any release to the current format. A released step never changes: append another."""

from contextlib import closing
from pathlib import Path

from tensorops.ops.cancellation import uninterrupted
from tensorops.schemas.errors import Unavailable
from tensorops.service.store.blobs.local import Blobs
from tensorops.service.store.database.base import Database, Transaction
from tensorops.service.store.database.sqlite import SQLite
from tensorops.service.store.migrations import format_3

_STEPS = {3: format_3.upgrade}
FORMAT = max(_STEPS)

_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(1953460339, -2)"  # as every release takes it
_MARK = "tensorops_store_format"  # in PostgreSQL, a row for each format up to the database's


def format_of(database: Database, reader: Database | Transaction | None = None) -> int:
    """0 for one that has never had tensors."""
    query, found = (reader or database).query, 0
    if not database.is_remote:
        found = query("PRAGMA user_version")[0][0]
    elif (_MARK,) in query(database.list_tables):
        found = query(f"SELECT count(*) FROM {_MARK}")[0][0]
    if found > FORMAT:
        raise Unavailable(f"{database.name} has format {found}, from a newer tensorops; this one reads up to {FORMAT}")
    return int(found)


def is_current(folder: Path) -> bool:
    """Whether all of a data folder has been migrated."""
    for path in (folder / name for name in ("store.db", "jobs.db") if (folder / name).exists()):
        with closing(SQLite(path, folder, lambda _: None, sync=False)) as database:
            if format_of(database) < FORMAT or format_3.unconverted(database):
                return False
    return True


def migrate(database: Database, files: Blobs | None = None) -> None:
    """`files` are those of a data folder's own store."""

    def upgrade(transaction: Transaction) -> None:
        if database.is_remote:
            transaction.query(_ONE_AT_A_TIME)
            transaction.query(f"CREATE TABLE IF NOT EXISTS {_MARK} (version integer PRIMARY KEY)")
        found = format_of(database, transaction)
        for number in range(found + 1, FORMAT + 1):
            if number in _STEPS:
                _STEPS[number](transaction, database, found, files)
            mark = f"INSERT INTO {_MARK} VALUES ({number})" if database.is_remote else f"PRAGMA user_version = {number}"
            transaction.query(mark)

    if format_of(database) < FORMAT:
        with uninterrupted():
            database.transact(upgrade, frees=True)
