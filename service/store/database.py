"""The data folder's SQLite database."""

import errno
import fcntl
import sqlite3
import threading
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tensorops.schemas.errors import MalformedBody, StorageFull, Unavailable, Unprocessable
from tensorops.schemas.limits import MIB
from tensorops.service.store import checksums
from tensorops.service.store.migrations import MIGRATIONS
from tensorops.service.store.private import PRIVATE_FOLDER, create_database, open_private
from tensorops.service.store.reserve import Reserve

Result = TypeVar("Result")

NO_OVERWRITING = "PRAGMA secure_delete = FAST"
"""Some builds overwrite what is deleted, which needs as much room again in the log."""

SERVING = "serving"
"""A lock that is shared by all that serve the folder's own store."""

_OLDEST_SQLITE = (3, 35)  # for RETURNING
_STRIPES = 256
_WORTH_RECLAIMING = MIB
_LARGEST_IDLE_LOG = 16 * MIB
_INCREMENTAL = 2  # as `PRAGMA auto_vacuum` reports it


class DuplicateKey(Exception):
    """A row with that key was committed first."""


class Database:
    is_shared = False

    def __init__(self, folder: Path, *, sync: bool, migrates: bool = True) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            needed, found = (".".join(map(str, each)) for each in (_OLDEST_SQLITE, sqlite3.sqlite_version_info))
            raise Unavailable(f"tensorops needs SQLite {needed} or later, and this Python has {found}")
        self.folder, self.sync, self._migrates = folder, sync, migrates
        self.format = len(MIGRATIONS)
        self._damage: str | None = None
        self._is_checked, self._checking = False, threading.Lock()
        self._local = threading.local()
        self._connections: list[sqlite3.Connection] = []
        self.reserve = Reserve(folder)
        try:
            self.identity = self.reserve.retrying(self._open)
            """A random id of this data folder."""
        except BaseException:
            self.close()
            raise

    def query(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        """Read. In WAL mode this never waits for a writer, so the event loop may try it."""
        try:
            return self._connection().execute(sql, parameters).fetchall()
        except (OSError, sqlite3.Error):
            with self._errors():  # Only now, since entering it takes as long as a small query.
                raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        # SQLite makes a second writer poll, with growing sleeps. Waiting on a lock wakes it at once.
        with self._errors(), self.frozen(), self._connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def holding(self, written: Collection[str], read: Collection[str]) -> Iterator[None]:
        """Lock names against every other writer of the store."""
        with ExitStack() as held:
            for stripe, shared in stripes_of(written, read).items():
                # flock lets new readers pass a waiting writer for ever. Here they queue behind it.
                with self.locked(f"{stripe:02x}-queue"):
                    held.enter_context(self.locked(f"{stripe:02x}", shared=shared))
            yield

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Within this, nobody else commits."""
        with self.locked("commit"):
            yield

    @contextmanager
    def locked(self, name: str, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
        """Hold a lock against the other threads and processes on this folder. It is released if its holder dies.

        Without `wait`, a lock that is taken raises `BlockingIOError`.
        """
        with open_private(self.folder / "locks" / name, "a+b") as file:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            yield

    def require_intact(self) -> None:
        """Raise `Unavailable` if a damaged page has been met. The first call reads every page, so it blocks."""
        with self._checking:
            if not (self._is_checked or self._damage) and self.query("PRAGMA quick_check(1)")[0][0] != "ok":
                self._damaged("it fails SQLite's quick_check")
            self._is_checked = True
        if self._damage:
            raise Unavailable(self._damage)

    def delete(self, change: Callable[[sqlite3.Connection], Result]) -> Result:
        """A transaction that removes things, and so may use the reserve. `change` may be called again."""

        def attempt() -> Result:
            try:
                with self.transaction() as connection:
                    return change(connection)
            except StorageFull:
                self._checkpoint()
                raise

        return self.reserve.retrying(attempt)

    def reclaim(self) -> None:
        """Give the space of deleted rows back to the file system, and refill the reserve."""
        self.reserve.refill()
        self._checkpoint()
        free = self.query("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size")[0][0]
        if free < _WORTH_RECLAIMING:
            return
        with self._errors(), self.frozen():
            # A database that was made without auto_vacuum gets it by being rewritten, once.
            is_incremental = self.query("PRAGMA auto_vacuum")[0][0] == _INCREMENTAL
            vacuum = "PRAGMA incremental_vacuum" if is_incremental else "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
            self._connection().executescript(f"{vacuum}; PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        with storage_errors():
            try:
                yield
            except sqlite3.IntegrityError as error:
                raise DuplicateKey from error
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise self._damaged(str(error)) from error
                raise

    def _damaged(self, sign: str) -> Unavailable:
        self._damage = f"store.db in the data folder is damaged ({sign}); restore it from a backup, and restart"
        return Unavailable(self._damage)

    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            path = self.folder / "store.db"
            connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            connection.row_factory = sqlite3.Row
            try:
                connection.execute(f"PRAGMA synchronous = {'FULL' if self.sync else 'NORMAL'}")
                connection.execute(f"PRAGMA journal_size_limit = {_LARGEST_IDLE_LOG}")
                connection.execute(NO_OVERWRITING)
            except sqlite3.Error:
                connection.close()
                raise
            self._connections.append(connection)
            self._local.connection = connection
        return self._local.connection  # type: ignore[no-any-return]

    def _checkpoint(self) -> None:
        """Copy the log into the database, so that the next write reuses the log's space instead of needing more."""
        self.query("PRAGMA wal_checkpoint(PASSIVE)")

    def _open(self) -> str:
        with self._errors():
            self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            (self.folder / "locks").mkdir(PRIVATE_FOLDER, exist_ok=True)
            with self.locked("format"):
                create_database(self.folder / "store.db")
                self._migrate()
        with row_errors():
            return str(Database.query(self, "SELECT identity FROM folder")[0][0])

    def _require_unused(self) -> None:
        """The sweep would take what is in these for orphans."""
        for name in ("files", "jobs", "cache") if self.is_shared else ("files", "jobs"):
            if any(entry.name != "lost+found" for entry in (self.folder / name).glob("*")):
                raise Unavailable(
                    f"the data folder's {name}/ is not empty, but its store.db is missing or empty; "
                    "restore that, or choose another --data-dir"
                )

    def _migrate(self) -> None:
        connection = self._connection()
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found > len(MIGRATIONS):
            raise Unavailable(
                f"the data folder has format {found}, from a newer tensorops; this one reads up to {len(MIGRATIONS)}"
            )
        if not self._migrates:
            self.format = found
            return
        if not found:
            self._require_unused()
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.create_function("checksum", 1, checksums.of)
        for version, script in enumerate(MIGRATIONS[found:], found + 1):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT;")


def rows_of(database: Database, table: str, key: str) -> Iterator[sqlite3.Row]:
    """All of a table whose key is a namespace and that column, a few at a time. A program's row may be large."""
    after, sql = ("", ""), f"SELECT * FROM {table} WHERE (namespace, {key}) > (?, ?) ORDER BY namespace, {key} LIMIT ?"
    while rows := database.query(sql, *after, 1 if table == "programs" else 64):
        yield from rows
        after = rows[-1]["namespace"], rows[-1][key]


def stripes_of(written: Collection[str], read: Collection[str]) -> dict[int, bool]:
    """The locks of some names, in the order in which all take them, and whether each may be shared."""
    stripes = {
        zlib.crc32(name.encode()) % _STRIPES: shared
        for shared, names in ((True, read), (False, written))
        for name in names
    }
    return dict(sorted(stripes.items()))


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Translates errors of the disk or the database to `StorageFull` or `Unavailable`."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if is_disk_full(error):
            raise StorageFull("the disk is full; nothing was changed") from error
        raise Unavailable(f"storage cannot be used: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def row_errors() -> Iterator[None]:
    """Reports a row that cannot be decoded as damage. SQLite has no checksums to find it sooner."""
    try:
        yield
    except (ValueError, TypeError, LookupError, MalformedBody, Unprocessable) as error:
        raise Unavailable("a row of store.db in the data folder is damaged") from error
