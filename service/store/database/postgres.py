"""A database that replicas share.

No transaction outlasts its few statements, and the server ends one whose replica has stopped. So names are locked by
claims instead: rows that queue in order, and expire unless they are renewed. A commit deletes its own claim, and fails
if that is gone, so nobody commits on the strength of a lock that has passed to another.
"""

import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.sql import Literal

from tensorops.ops.cancellation import uninterrupted
from tensorops.schemas.errors import StorageFull, TensorOpsError, Unavailable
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
from tensorops.service.store.database.pool import NAME, Connection, Pool, require_a_thread
from tensorops.service.store.waiting import in_background, polling

_LOCKS = 0x746F7073  # any number that other users of the database are unlikely to choose

_STOPPED, _CLAIM, _RENEWAL = 5, 8, 2  # seconds
# These are for the transaction alone, since behind a pooler the session is not ours.
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL application_name = tensorops;
    SET LOCAL lock_timeout = '250ms'; SET LOCAL idle_in_transaction_session_timeout = '{_STOPPED}s'"""
# That timeout misses a replica that has stopped in the middle of a statement.
_END_STOPPED = f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = 'tensorops' AND usename = current_user AND datname = current_database()
    AND wait_event_type = 'Client' AND xact_start IS NOT NULL AND query_start < now() - interval '{_CLAIM}s'"""
_TAKE_CLAIM = f"""SELECT pg_advisory_xact_lock({_LOCKS}, hashtext($2));
    INSERT INTO tensorops_claims (id, namespace, written, read, expires) VALUES ($1, $2, $3, $4, now() + '{_CLAIM}s')"""
_CLAIMS_AHEAD = """DELETE FROM tensorops_claims WHERE id IN (
        SELECT id FROM tensorops_claims WHERE namespace = $2 AND expires < now() FOR UPDATE SKIP LOCKED);
    SELECT other.expires < now() FROM tensorops_claims AS own JOIN tensorops_claims AS other USING (namespace)
    WHERE own.id = $1 AND other.ticket < own.ticket
    AND (own.written && (other.written || other.read) OR own.read && other.written)"""
_RENEW_CLAIMS = f"""UPDATE tensorops_claims SET expires = now() + '{_CLAIM}s'
    WHERE id IN (SELECT id FROM tensorops_claims WHERE id = ANY($1) FOR UPDATE SKIP LOCKED)"""
_DROP_CLAIM = "DELETE FROM tensorops_claims WHERE id = $1 RETURNING id"


class _Transaction(Transaction):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def query(self, sql: str, *values: Any) -> list[Row]:
        # PostgreSQL's text cannot hold NUL. No stored name has it or the next character, so the answer is the same.
        given = [each.replace("\0", "\1") if isinstance(each, str) else each for each in values]
        cursor = self._connection.execute(sql.encode(), given, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def for_each(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if len(rows := list(rows)) == 1:
            self.query(sql, *rows[0])
        elif rows:
            self._connection.cursor().executemany(sql.encode(), rows)

    def script(self, sql: str, *values: Any) -> list[Row]:
        """Several statements as one message, which the server runs to its end. Gives the last rows that any gave."""
        text = re.sub(r"\$(\d+)", lambda found: Literal(values[int(found[1]) - 1]).as_string(self._connection), sql)
        cursor, rows = self._connection.execute(text.encode()), list[Row]()
        while True:
            rows = cursor.fetchall() if cursor.rownumber is not None else rows
            if not cursor.nextset():
                return rows


class PostgreSQL(Database):
    name, is_remote = NAME, True
    list_tables = "SELECT relname::text FROM pg_class WHERE relname LIKE 'tensorops%' AND pg_table_is_visible(oid)"
    for_update, skip_locked = "FOR UPDATE", "FOR UPDATE SKIP LOCKED"

    def __init__(self, url: str, migrate: Callable[[Database], None], *, sync: bool) -> None:
        super().__init__(migrate)
        self._pool, self._sync = Pool(url), sync
        self._claims: dict[int, str] = {}  # by thread
        self._renewing = threading.Lock()

    @contextmanager
    def holding(self, namespace: str, written: Collection[str], read: Collection[str]) -> Iterator[None]:
        values = (claim := secrets.token_hex(12), namespace, [*written], [*read])
        try:
            self._claims[threading.get_ident()] = claim
            ahead = self._retrying(self._script, f"{_TAKE_CLAIM}; {_CLAIMS_AHEAD}", *values)
            if self._renewing.acquire(blocking=False):
                in_background(self._renew_claims)
            for _ in polling(HELD_NAME, 0.001) if ahead else ():
                if not (ahead := self._retrying(self._script, _CLAIMS_AHEAD, *values)):
                    break
                if any(has_expired for (has_expired,) in ahead):  # Its holder has stopped in its commit.
                    self.query(_END_STOPPED)
            yield
        finally:
            if self._claims.pop(threading.get_ident(), None):
                in_background(lambda: self._retrying(self._script, _DROP_CLAIM, claim))

    def require_intact(self) -> None:
        """PostgreSQL looks after itself."""

    def reclaim(self) -> None:
        """Likewise."""

    def close(self) -> None:
        self._pool.close()

    def _retrying(self, action: Callable[..., Any], *arguments: Any) -> Any:
        require_a_thread()
        return super()._retrying(action, *arguments)

    def _query(self, sql: str, values: Sequence[Any]) -> list[Row]:
        with self._borrowed() as connection:
            return _Transaction(connection).query(sql, *values)

    def _script(self, sql: str, *values: Any) -> list[Row]:
        with self._borrowed() as connection:
            return _Transaction(connection).script(f"{_BEGIN}; {sql}; COMMIT", *values)

    def _transact(self, change: Callable[[Transaction], Any], is_durable: bool, frees: bool, turn: str) -> Any:
        claim = self._claims.get(threading.get_ident()) if is_durable and not self._is_migrating else None
        syncing = [] if is_durable and self._sync else ["SET LOCAL synchronous_commit = off"]
        with self._borrowed() as connection:
            transaction, connection.is_patient = _Transaction(connection), self._is_migrating
            if not transaction.script("; ".join([_BEGIN, *syncing, *[_DROP_CLAIM] * bool(claim)]), claim) and claim:
                raise Unavailable("this replica was silent for so long that it lost its lock; nothing was changed")
            result = change(transaction)
            last, *values = transaction.last or [""]
            try:
                with uninterrupted():
                    transaction.script(f"{last}; COMMIT", *values)
            except psycopg.Error as error:
                raise UnansweredCommit if connection.closed else error from None
        if claim:
            del self._claims[threading.get_ident()]
        return result

    def _renew_claims(self) -> None:
        while True:
            time.sleep(_RENEWAL)
            if not (claims := [*self._claims.values()]):
                self._renewing.release()
                if not (self._claims and self._renewing.acquire(blocking=False)):
                    return
            with suppress(TensorOpsError, Busy):
                self._script(_RENEW_CLAIMS, claims)

    @contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        try:
            with self._pool.borrowed() as connection:
                try:
                    yield connection
                except Exception as error:
                    if connection.info.transaction_status.name in ("INTRANS", "INERROR"):
                        is_held_up = isinstance(error, psycopg.errors.LockNotAvailable)
                        connection.execute(f"ROLLBACK; {_END_STOPPED * is_held_up}".encode())
                    raise
        except psycopg.Error as error:
            raise _translated(error) from error


def _translated(error: psycopg.Error) -> Exception:
    errors, said = psycopg.errors, error.diag.message_primary
    match error:
        case errors.LockNotAvailable() | errors.DeadlockDetected():
            return Busy()
        case errors.UniqueViolation():
            return DuplicateKey()
        case errors.CheckViolation():
            return FailedCheck()
        case errors.DiskFull():
            return StorageFull("the disk under the database is full; nothing was changed")
        case errors.ReadOnlySqlTransaction():
            return Unavailable(f"{NAME} is read-only; TENSOROPS_DATABASE_URL must lead to a primary that takes writes")
        case errors.InsufficientPrivilege() | errors.InvalidSchemaName():
            return Unavailable(f"{NAME} says: {said}; its user needs CREATE on a schema, and to own the tables")
    return Unavailable(f"{NAME} says: {said}" if error.sqlstate else f"{NAME} cannot be reached")
