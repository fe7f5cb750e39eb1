"""The store's queries, transactions and locks, on PostgreSQL.

A writer's locks belong to the very transaction that commits its change. So if the connection is lost, so is the change,
and nobody ever commits on the strength of a lock that has passed to another.
"""

import asyncio
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import psycopg

from tensorops.ops.cancellation import WouldBlock
from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.service.store.database import Database, DuplicateKey, Result, stripes_of
from tensorops.service.store.shared.connections import Connection, Connections
from tensorops.service.store.shared.schema import MIGRATIONS, TABLES

_TABLE = re.compile(rf"\b(?:(FROM|INTO|UPDATE) ({'|'.join(TABLES)})\b|({'|'.join(TABLES)})(?=\.))")
_LOCKS = 0x746F7073  # any number that other users of the database are unlikely to choose
_COMMIT, _FORMAT = -1, -2  # beside the stripes of names
# If a replica's host vanishes, the server then frees its locks in half a minute, and not in hours.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL tcp_keepalives_idle = 10; "
_BEGIN += "SET LOCAL tcp_keepalives_interval = 5; SET LOCAL tcp_keepalives_count = 4"


@lru_cache(256)
def _translated(sql: str) -> bytes:
    prefixed = _TABLE.sub(lambda it: f"{it[1]} tensorops_{it[2]}" if it[1] else f"tensorops_{it[3]}", sql)
    return prefixed.replace("?", "%s").encode()


class _Statements:
    """A connection that takes what a connection to SQLite does."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.is_open = connection, True

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> psycopg.Cursor[Any]:
        # PostgreSQL's text cannot hold NUL. No stored name has it or the next character, so the answer is the same.
        given = [each.replace("\0", "\1") if isinstance(each, str) else each for each in parameters]
        return self.connection.execute(_translated(sql), given, binary=True)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if rows := list(rows):
            self.connection.cursor().executemany(_translated(sql), rows)


class SharedDatabase(Database):
    """The data folder still has a store.db, for its identity. Nothing else in it is seen."""

    is_shared = True

    def __init__(self, folder: Path, url: str, *, sync: bool) -> None:
        super().__init__(folder, sync=sync)
        self._pool, self._held = Connections(url, _migrate), threading.local()

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        with _errors():
            if (held := getattr(self._held, "statements", None)) and held.is_open:
                return list(held.execute(sql, parameters).fetchall())
            _require_a_thread()
            with self._pool.borrowed(writes=False) as connection:
                return _Statements(connection).execute(sql, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        """Within `holding`, it commits that transaction, and so comes last."""
        with self._locking({_COMMIT: False}) as statements:
            yield statements
            statements.is_open = False
            statements.connection.execute("COMMIT")

    @contextmanager
    def holding(self, written: Collection[str], read: Collection[str]) -> Iterator[None]:
        with self._locking(stripes_of(written, read)):
            yield

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with self._locking({_COMMIT: False}):
            yield

    def delete(self, change: Callable[[Any], Result]) -> Result:
        with self.transaction() as connection:
            return change(connection)

    def require_intact(self) -> None:
        self.query("SELECT 1")

    def reclaim(self) -> None:
        """PostgreSQL looks after itself."""

    def close(self) -> None:
        super().close()
        if hasattr(self, "_pool"):
            self._pool.close()

    @contextmanager
    def _locking(self, locks: dict[int, bool]) -> Iterator[_Statements]:
        """By number, whether each is shared. They are taken in this thread's transaction, which begins if need be."""
        _require_a_thread()
        taking = [f"SELECT pg_advisory_xact_lock{'_shared' * shared}({_LOCKS}, {n})" for n, shared in locks.items()]
        with _errors():
            if held := getattr(self._held, "statements", None):
                assert held.is_open, "the locks went with an earlier commit"
                self._wait_for(held.connection, taking)
                yield held
                return
            with self._pool.borrowed(writes=True) as connection:
                self._held.statements = statements = _Statements(connection)
                try:
                    self._wait_for(
                        connection, [_BEGIN, *["SET LOCAL synchronous_commit = off"] * (not self.sync), *taking]
                    )
                    yield statements
                finally:
                    self._held.statements = None
                    if statements.is_open and not connection.closed:
                        connection.execute("ROLLBACK")

    def _wait_for(self, connection: Connection, statements: Sequence[str]) -> None:
        connection.may_wait = lambda: not self._pool.is_away
        try:
            connection.execute("; ".join(statements).encode())
        finally:
            connection.may_wait = None


def _require_a_thread() -> None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise WouldBlock


def _migrate(connection: Connection) -> None:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s, %s)", (_LOCKS, _FORMAT))
        connection.execute("CREATE TABLE IF NOT EXISTS tensorops_store_format (version integer PRIMARY KEY)")
        ((found,),) = connection.execute("SELECT count(*) FROM tensorops_store_format")
        if found > len(MIGRATIONS):
            raise Unavailable(f"the shared store has format {found}, from a newer tensorops")
        for version, script in enumerate(MIGRATIONS[found:], found + 1):
            connection.execute(f"{script}; INSERT INTO tensorops_store_format VALUES ({version})".encode())


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except psycopg.errors.UniqueViolation as error:
        raise DuplicateKey from error
    except psycopg.errors.DiskFull as error:
        raise StorageFull("the disk under the shared store's database is full; nothing was changed") from error
    except psycopg.Error as error:
        problem = f"says: {error.diag.message_primary}" if error.sqlstate else "cannot be reached"
        raise Unavailable(f"the shared store's database {problem}") from error
