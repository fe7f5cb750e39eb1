"""What SQLite and PostgreSQL both offer."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from tensorops.schemas.errors import MalformedBody, Unavailable, Unprocessable
from tensorops.service.store.waiting import acquired, polling

Result = TypeVar("Result")
Row: TypeAlias = Any
"""Its items go by position or by name, and it has `keys`, as `sqlite3.Row` does."""

HELD_NAME = "another change to the same tensor"


class Busy(Exception):
    """Another transaction has a lock that this one needs."""


class DuplicateKey(Exception):
    """A row with that key was committed first."""


class FailedCheck(Exception):
    """A row would break a CHECK constraint."""


class UnansweredCommit(Unavailable):
    """It may have been made."""

    def __init__(self, detail: str = "the database did not confirm the commit, which may have been made", *loc: Any):
        super().__init__(detail, *loc)


class Transaction(ABC):
    last: tuple[Any, ...] | None = None
    """A statement and its values, which go with the COMMIT. So no process is ever paused while it has their locks."""

    @abstractmethod
    def query(self, sql: str, *values: Any) -> list[Row]: ...

    @abstractmethod
    def for_each(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...


class Database(ABC):
    """Every wait ends when the caller leaves. The first use migrates, so a service starts while it is away."""

    name: str
    is_remote: bool
    list_tables: str
    for_update = skip_locked = ""
    """What a SELECT ends with to lock its rows, and to pass over those that are locked."""

    def __init__(self, migrate: Callable[["Database"], None]) -> None:
        self._migrate, self._opening = migrate, threading.RLock()
        self._is_open = self._is_migrating = False

    def query(self, sql: str, *values: Any) -> list[Row]:
        """Reads what is committed. It waits for no writer."""
        return self._retrying(self._query, sql, values)

    def transact(
        self, change: Callable[[Transaction], Result], *, is_durable: bool = True, frees: bool = False, turn: str = ""
    ) -> Result:
        """Commits what `change` does. If that meets a lock it is undone and called again, so no wait holds anything.

        One that need not be durable does not wait for the disk. One that `frees` space works on a full disk too.
        Those with different names for `turn` take turns.
        """
        result: Result = self._retrying(self._transact, change, is_durable, frees, turn)
        return result

    def execute(self, sql: str, *values: Any, is_durable: bool = True) -> list[Row]:
        """A transaction of one statement."""
        return self.transact(lambda transaction: transaction.query(sql, *values), is_durable=is_durable)

    @abstractmethod
    def holding(self, namespace: str, written: Collection[str], read: Collection[str]) -> AbstractContextManager[None]:
        """Locks names against every other writer, until the end of the block or this thread's next durable commit."""

    @abstractmethod
    def require_intact(self) -> None: ...

    def bytes_to_come(self) -> int:
        """What its committed rows have yet to take of this host's disk."""
        return 0

    @abstractmethod
    def reclaim(self) -> None:
        """Gives the space of deleted rows back to the disk."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _query(self, sql: str, values: Sequence[Any]) -> list[Row]: ...

    @abstractmethod
    def _transact(self, change: Callable[[Transaction], Any], is_durable: bool, frees: bool, turn: str) -> Any: ...

    def _retrying(self, action: Callable[..., Result], *arguments: Any) -> Result:
        if not self._is_open:
            self._open()
        for _ in polling(self.name):
            with suppress(Busy):
                return action(*arguments)
        raise AssertionError

    def _open(self) -> None:
        with acquired(self._opening, self.name):
            if not (self._is_open or self._is_migrating):
                self._is_migrating = True
                try:
                    self._migrate(self)
                    self._is_open = True
                finally:
                    self._is_migrating = False


def marks(count: int, after: int = 0) -> str:
    """That many parameters, which follow some others."""
    return ", ".join(f"${after + number + 1}" for number in range(count))


def rows_of(database: Database, table: str, *key: str) -> Iterator[Row]:
    """All of a table, in the order of its key, a few at a time."""
    columns, where, after = ", ".join(key), "", list[Any]()
    while rows := database.query(f"SELECT * FROM tensorops_{table} {where} ORDER BY {columns} LIMIT 16", *after):
        yield from rows
        where, after = f"WHERE ({columns}) > ({marks(len(key))})", [rows[-1][column] for column in key]


@contextmanager
def row_errors() -> Iterator[None]:
    """Reports a row that cannot be decoded as damage. SQLite has no checksums to find it sooner."""
    try:
        yield
    except (ValueError, TypeError, LookupError, MalformedBody, Unprocessable) as error:
        raise Unavailable("a row of the database is damaged") from error
