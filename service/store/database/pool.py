"""A few connections to PostgreSQL, none of which waits for ever."""

import asyncio
import select
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tensorops.ops.cancellation import Abandoned, WouldBlock, check_cancelled, within
from tensorops.schemas.errors import Unavailable
from tensorops.service.store.waiting import acquired, in_background, result_of, waiting_for

NAME = "the database"

_SIZE = 10
_PATIENCE = 10  # seconds of silence
_WHILE_AWAY = 1  # seconds for which a caller waits for a connection, if the last try failed
_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "5", "tcp_user_timeout": "30000"}


@cache
def _row_type(names: tuple[str, ...]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    places = {name: place for place, name in enumerate(names)}

    class Row(tuple[Any, ...]):
        __slots__ = ()
        keys = places.keys

        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(places[key] if isinstance(key, str) else key)

    return Row


def _rows(cursor: psycopg.Cursor[Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    result = cursor.pgresult
    return _row_type(tuple((result.fname(n) or b"").decode() for n in range(result.nfields)) if result else ())


class Connection(psycopg.Connection[Any]):
    is_patient = False

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A server that has hung still answers TCP's keepalives. psycopg wakes this ten times a second."""
        heard, ready = time.monotonic(), None
        try:
            while True:
                if ready := (yield exchange.send(ready)):
                    heard = time.monotonic()
                elif not self.is_patient and time.monotonic() - heard > _PATIENCE:
                    raise psycopg.errors.ConnectionTimeout
                else:
                    check_cancelled()
        except StopIteration as end:
            return end.value
        except (psycopg.errors.ConnectionTimeout, Abandoned):
            self.pgconn.finish()
            raise


class Pool:
    def __init__(self, url: str) -> None:
        try:
            given: dict[str, Any] = conninfo_to_dict(url.replace("+psycopg://", "://", 1))
        except psycopg.Error:
            raise Unavailable("TENSOROPS_DATABASE_URL is not like postgresql://USER:PASSWORD@HOST/DATABASE") from None
        of_several = {"target_session_attrs": "read-write"} if "," in given.get("host", "") else {}
        self._options: dict[str, Any] = _DEFAULTS | of_several | given | {"client_encoding": "utf8"}
        self._idle: list[Connection] = []
        self._places, self._lock = threading.Semaphore(_SIZE), threading.Lock()
        self._connecting: Future[None] | None = None
        self._is_away = self._is_closed = False

    @contextmanager
    def borrowed(self) -> Iterator[Connection]:
        with acquired(self._places, NAME), waiting_for(NAME):
            connection = self._take()
            try:
                yield connection
            except psycopg.Error as error:
                if connection.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    self._is_away |= isinstance(error, psycopg.errors.ConnectionTimeout)
                    connection.close()
                    self._drop_idle()  # After a restart or a failover, the others are no use either.
                raise
            finally:
                self._give_back(connection)

    def close(self) -> None:
        self._is_closed = True
        self._drop_idle()

    def _take(self) -> Connection:
        while True:
            with suppress(IndexError):
                while True:  # An idle connection has something to read only if the server has ended it.
                    poll = select.poll()
                    poll.register(connection := self._idle.pop(), select.POLLIN)
                    if not poll.poll(0):
                        return connection
                    connection.close()
            with self._lock:
                if not self._connecting or self._connecting.done():
                    self._connecting = in_background(self._connect)
            if not self._is_away:
                result_of(self._connecting, NAME)
                continue
            try:
                within(_WHILE_AWAY, result_of, self._connecting, NAME)
            except Abandoned:
                raise psycopg.OperationalError from None

    def _connect(self) -> None:
        # Behind a pooler in transaction mode, a prepared statement would be looked for on another connection.
        plain: dict[str, Any] = {"autocommit": True, "prepare_threshold": None, "cursor_factory": psycopg.RawCursor}
        try:
            self._give_back(Connection.connect(row_factory=_rows, **plain, **self._options))
            self._is_away = False
        except psycopg.OperationalError:
            self._is_away = True
            raise

    def _give_back(self, connection: Connection) -> None:
        connection.is_patient = False
        if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE and not self._is_closed:
            self._idle.append(connection)
        else:
            connection.close()

    def _drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def require_a_thread() -> None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise WouldBlock
