"""A database in a file."""

import sqlite3
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.schemas.limits import MIB
from tensorops.service.store.database.base import (
    HELD_NAME,
    Busy,
    Database,
    DuplicateKey,
    FailedCheck,
    Row,
    Transaction,
    UnansweredCommit,
)
from tensorops.service.store.database.reserve import Reserve
from tensorops.service.store.files.disk import PRIVATE_FILE
from tensorops.service.store.files.errors import disk_full, storage_errors
from tensorops.service.store.files.locks import locked
from tensorops.service.store.waiting import acquired, polling

_OLDEST = (3, 35)  # for RETURNING
_STRIPES = 256
_WORTH_RECLAIMING = MIB // 4
_INCREMENTAL = 2  # as `PRAGMA auto_vacuum` reports it
# Some builds overwrite what is deleted, which needs as much room again in the log.
_SETUP = f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {16 * MIB}; PRAGMA secure_delete = FAST"


class Connection(sqlite3.Connection, Transaction):
    syncs: bool | None = None

    def query(self, sql: str, *values: Any) -> list[Row]:
        return self.execute(sql, _by_name(values)).fetchall()

    def for_each(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.executemany(sql, map(_by_name, rows))


def _by_name(values: Sequence[Any]) -> dict[str, Any]:
    """To SQLite, `$1` is the parameter named "1"."""
    return dict(zip(_names(len(values)), values, strict=True))


@cache
def _names(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


class SQLite(Database):
    is_remote, list_tables = False, "SELECT name FROM sqlite_schema WHERE type = 'table'"

    def __init__(self, path: Path, folder: Path, migrate: Callable[[Database], None], *, sync: bool) -> None:
        """`folder` is the data folder, which has the locks and the reserve."""
        if sqlite3.sqlite_version_info < _OLDEST:
            needed, found = (".".join(map(str, each)) for each in (_OLDEST, sqlite3.sqlite_version_info))
            raise Unavailable(f"tensorops needs SQLite {needed} or later, and this Python has {found}")
        super().__init__(migrate)
        self.name, self._path, self._sync = f"the database {path.name}", path, sync
        self._locks, self._reserve = folder / "locks", Reserve(folder)
        self._idle, self._is_closed = list[Connection](), False
        self._writer, self._turns = threading.Lock(), defaultdict[str, Any](threading.Lock)
        self._damage: str | None = None
        self._is_checked, self._checking = False, threading.Lock()

    @contextmanager
    def holding(self, namespace: str, written: Collection[str], read: Collection[str]) -> Iterator[None]:
        kinds = ((True, read), (False, written))
        stripes = {zlib.crc32(name.encode()) % _STRIPES: shared for shared, names in kinds for name in names}
        with ExitStack() as held:
            with storage_errors():
                for stripe, shared in sorted(stripes.items()):
                    # Alone, flock lets newcomers pass one that waits for ever. Here they queue behind it.
                    with locked(self._locks / f"{namespace}.{stripe:02x}q", HELD_NAME):
                        held.enter_context(locked(self._locks / f"{namespace}.{stripe:02x}", HELD_NAME, shared=shared))
            yield

    def require_intact(self) -> None:
        """Raises `Unavailable` if a damaged page has been met. The first call reads every page."""
        with acquired(self._checking, f"the first check of {self.name}"):
            if not (self._is_checked or self._damage) and self.query("PRAGMA quick_check(1)")[0][0] != "ok":
                self._damaged("it fails SQLite's quick_check")
            self._is_checked = True
        if self._damage:
            raise Unavailable(self._damage)

    def bytes_to_come(self) -> int:
        """New pages are in the log alone, until a checkpoint copies them into the file."""
        ((nbytes,),) = self.query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        with storage_errors():
            return max(int(nbytes) - self._path.stat().st_size, 0)

    def reclaim(self) -> None:
        self._reserve.refill()
        self._checkpoint()
        free, size, mode = (
            self.query(f"PRAGMA {name}")[0][0] for name in ("freelist_count", "page_size", "auto_vacuum")
        )
        if free * size >= _WORTH_RECLAIMING:  # One that was made without auto_vacuum gets it by being rewritten, once.
            vacuum = "PRAGMA incremental_vacuum" if mode == _INCREMENTAL else "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
            with suppress(Busy, StorageFull), acquired(self._writer, self.name):
                self._using(lambda connection: connection.executescript(f"{vacuum}; PRAGMA wal_checkpoint(TRUNCATE)"))

    def close(self) -> None:
        """A connection that is in use, or that a late thread opens, is closed after its use."""
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _open(self) -> None:
        self._reserve.retrying(super()._open)

    def _query(self, sql: str, values: Sequence[Any]) -> list[Row]:
        return self._using(Connection.query, sql, *values)  # type: ignore[no-any-return]

    def _transact(self, change: Callable[[Transaction], Any], is_durable: bool, frees: bool, turn: str) -> Any:
        def attempt() -> Any:
            try:
                for _ in polling(self.name):  # for another process
                    with suppress(Busy):
                        return self._using(self._commit, change, is_durable and self._sync)
            except StorageFull:
                self._checkpoint()
                raise

        with acquired(self._turns[turn], self.name), acquired(self._writer, self.name):
            return self._reserve.retrying(attempt) if frees else attempt()

    def _commit(self, connection: Connection, change: Callable[[Transaction], Any], syncs: bool) -> Any:
        if connection.syncs != syncs:
            connection.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
        connection.syncs, connection.last = syncs, None
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            result = change(connection)
            if connection.last:
                connection.query(*connection.last)
            try:
                connection.commit()
            except sqlite3.OperationalError as error:
                if not isinstance(self._translated(error), Unavailable):
                    raise
                raise UnansweredCommit from error
        return result

    def _checkpoint(self) -> None:
        """Copies the log into the database, so that the next write reuses the log's space instead of needing more."""
        with suppress(Busy, StorageFull):
            self._query("PRAGMA wal_checkpoint(PASSIVE)", ())

    def _using(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                return action(connection, *arguments)
            finally:
                self._idle.append(connection)
                if self._is_closed:
                    self.close()
        except sqlite3.DatabaseError as error:
            raise self._translated(error) from error

    def _connect(self) -> Connection:
        # SQLite gives its mode to the log. Opening one that exists would drop the locks that this process has on it.
        with storage_errors(), suppress(FileExistsError):
            self._path.touch(PRIVATE_FILE, exist_ok=False)
        with ExitStack() as unless_ready:
            connection = Connection(self._path, timeout=0, isolation_level=None, check_same_thread=False)
            unless_ready.callback(connection.close)
            connection.row_factory = sqlite3.Row
            is_new = not connection.query("PRAGMA page_count")[0][0]
            connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; " * is_new + _SETUP)
            unless_ready.pop_all()
        return connection

    def _translated(self, error: sqlite3.DatabaseError) -> Exception:
        match getattr(error, "sqlite_errorname", "").split("_")[1:]:
            case ["BUSY", *_]:
                return Busy()
            case ["CONSTRAINT", "CHECK"]:
                return FailedCheck()
            case ["CONSTRAINT", "PRIMARYKEY" | "UNIQUE"]:
                return DuplicateKey()
            case ["FULL"] | ["IOERR", "SHMSIZE"]:
                return disk_full()
            case ["CORRUPT" | "NOTADB", *_]:
                return self._damaged(str(error))
        return Unavailable(f"{self.name} cannot be used: {error}")

    def _damaged(self, sign: str) -> Unavailable:
        self._damage = f"{self.name} is damaged ({sign}); restore it from a backup, and restart"
        return Unavailable(self._damage)
