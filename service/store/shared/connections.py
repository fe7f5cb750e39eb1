"""A few connections to PostgreSQL, none of which waits for ever. While it is away, only one thread at a time tries."""

import select
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tensorops.schemas.errors import Unavailable

_PATIENCE = 10  # seconds of silence
_DEFAULTS = {
    "connect_timeout": "5",
    "target_session_attrs": "read-write",
    **{"keepalives_idle": "10", "keepalives_interval": "5", "tcp_user_timeout": "30000"},
}


@cache
def _row_type(names: tuple[str, ...]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Its items go by position or by name, as those of `sqlite3.Row` do."""
    places = {name: place for place, name in enumerate(names)}

    class Row(tuple[Any, ...]):
        __slots__ = ()

        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(places[key] if isinstance(key, str) else key)

    return Row


def _rows(cursor: psycopg.Cursor[Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    result = cursor.pgresult
    return _row_type(tuple((result.fname(n) or b"").decode() for n in range(result.nfields)) if result else ())


class Connection(psycopg.Connection[Any]):
    may_wait: Callable[[], bool] | None = None
    """While this is set and true, silence is no failure."""

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A server that has hung still answers TCP's keepalives. psycopg wakes this ten times a second."""
        heard, ready = time.monotonic(), None
        while True:
            try:
                wanted = exchange.send(ready)
            except StopIteration as end:
                return end.value
            if (ready := (yield wanted)) or (self.may_wait and self.may_wait()):
                heard = time.monotonic()
            elif time.monotonic() - heard > _PATIENCE:
                self.pgconn.finish()
                raise psycopg.errors.ConnectionTimeout


class Connections:
    def __init__(self, url: str, prepare: Callable[[Connection], None]) -> None:
        """`prepare` is given connections until it has once succeeded."""
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url.replace("+psycopg://", "://", 1))
        except psycopg.Error:
            raise Unavailable(
                "TENSOROPS_DATABASE_URL is not like postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
            ) from None
        self._prepare: Callable[[Connection], None] | None = prepare
        self._idle: list[Connection] = []
        # Those that wait for a lock keep their connections, and must not take the readers' too.
        self._places = {True: threading.Semaphore(6), False: threading.Semaphore(4)}
        self._trying = threading.Lock()
        self.is_away = False

    @contextmanager
    def borrowed(self, *, writes: bool) -> Iterator[Connection]:
        while not self._places[writes].acquire(timeout=0.1):
            if self.is_away:
                raise psycopg.OperationalError
        try:
            connection = self._take()
            try:
                yield connection
            except psycopg.Error as error:
                if connection.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    self.is_away |= isinstance(error, psycopg.errors.ConnectionTimeout)
                    connection.close()
                    self.close()  # After a restart or a failover, the others are no use either.
                raise
            finally:
                if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                    self._idle.append(connection)
                else:
                    connection.close()
        finally:
            self._places[writes].release()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _take(self) -> Connection:
        with suppress(IndexError):
            while True:  # An idle connection has something to read only if the server has ended it.
                poll = select.poll()
                poll.register(connection := self._idle.pop(), select.POLLIN)
                if not poll.poll(0):
                    return connection
                connection.close()
        while not self._trying.acquire(timeout=0.1):
            if self.is_away:
                raise psycopg.OperationalError
        try:
            connection, self.is_away = self._connect(), False
        except psycopg.OperationalError:
            self.is_away = True
            raise
        finally:
            self._trying.release()
        return connection

    def _connect(self) -> Connection:
        # Behind a pooler in transaction mode, a prepared statement would be looked for on another connection.
        connection = Connection.connect(autocommit=True, prepare_threshold=None, row_factory=_rows, **self._options)
        try:
            if self._prepare:
                self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._prepare = None
        return connection
