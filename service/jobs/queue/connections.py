"""Connects to the queue's database, SQLite or PostgreSQL, and migrates its schema."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.service.settings import Settings
from tensorops.service.store.database import NO_OVERWRITING, is_disk_full, storage_errors
from tensorops.service.store.private import create_database
from tensorops.service.store.reserve import Reserve

_SCHEMA_LOCK = 0x74656E736F72  # any number that other users of the database are unlikely to choose
_SEVERAL_HOSTS = re.compile(r"(?P<start>[\w+]+://(?:[^?]*@)?)(?P<hosts>[^/?@]*,[^/?@]*)(?P<rest>[/?].*)?")
_HOST = re.compile(r"\[?(.*?)\]?(?::([0-9]+))?")
_SQLITE = {"timeout": 60, "isolation_level": None}
# Behind a pooler in transaction mode, a prepared statement would be looked for on another connection.
_POSTGRESQL = {"connect_timeout": 5, "prepare_threshold": None}
# Unless the URL says otherwise, a host that goes silent is given up in half a minute, and not in hours.
_KEEPALIVE = {"keepalives_idle": "10", "keepalives_interval": "5", "tcp_user_timeout": "30000"}
_DISK_FULL, _READ_ONLY, _NOT_ALLOWED, _NO_SCHEMA = "53100", "25006", "42501", "3F000"  # SQLSTATE codes


class Connections:
    def __init__(self, settings: Settings, reserve: Reserve) -> None:
        self._reserve, self._syncs = reserve, settings.sync
        url = _url(settings)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        options = _SQLITE if self._is_sqlite else _POSTGRESQL
        # Parameters are hidden because they hold tensor data, which must never reach a log.
        self._engine = sql.create_engine(
            url, connect_args=options, pool_pre_ping=not self._is_sqlite, hide_parameters=True
        )
        if settings.job_database:
            with storage_errors():
                create_database(settings.job_database)
            sql.event.listen(self._engine, "connect", lambda raw, _: _configure_sqlite(raw))
        else:
            sql.event.listen(self._engine, "before_cursor_execute", _choose_format, named=True)
            sql.event.listen(self._engine, "handle_error", _disconnect_from_standby)
        try:
            self._with_reserve(self._migrate)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        with _database_errors(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self, *, is_durable: bool = True) -> Iterator[sql.Connection]:
        """A transaction. SQLite has no row locks, so there it takes the one write lock at once.

        One that need not be durable does not wait for the disk, and a power cut may undo it.
        """
        with _database_errors(), self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql(f"PRAGMA synchronous = {'FULL' if self._syncs and is_durable else 'NORMAL'}")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif not is_durable:
                connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
            yield connection

    def delete(self, *statements: sql.Executable) -> None:
        """A transaction that removes things, and so may use the data folder's reserve."""

        def attempt() -> None:
            try:
                with self.writing() as connection:
                    for statement in statements:
                        connection.execute(statement)
            except StorageFull:
                self.shrink()
                raise

        self._with_reserve(attempt)

    def shrink(self) -> None:
        """Give SQLite's log, and the pages that were freed, back to the disk. PostgreSQL looks after itself."""
        if self._is_sqlite:
            with suppress(StorageFull, Unavailable), self.reading() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
                pages, free = (
                    connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
                    for name in ("page_count", "freelist_count")
                )
                if free > 0.9 * pages:  # A file that was made without auto_vacuum gets it here, when that is cheap.
                    connection.exec_driver_sql("VACUUM")
                    connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    def close(self) -> None:
        self._engine.dispose()

    def _with_reserve(self, action: Callable[[], None]) -> None:
        self._reserve.retrying(action) if self._is_sqlite else action()

    def _migrate(self) -> None:
        with self.writing() as connection:
            if not self._is_sqlite:
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise Unavailable(f"the job queue was written by a newer tensorops: {error}") from None


def _url(settings: Settings) -> sql.URL:
    if settings.database_url is None:
        return sql.URL.create("sqlite", database=str(settings.job_database))
    text, several = settings.database_url.get_secret_value(), {}
    if found := _SEVERAL_HOSTS.fullmatch(text):  # libpq's HOST:PORT,HOST:PORT, which SQLAlchemy takes only as a query
        hosts = [match for host in found["hosts"].split(",") if (match := _HOST.fullmatch(host))]
        text = found["start"] + (found["rest"] or "")
        several = {
            "host": ",".join(host[1] for host in hosts),
            "port": ",".join(host[2] or "" for host in hosts),
            "target_session_attrs": "read-write",
        }
    try:
        url = sql.make_url(text)
    except (ValueError, sql.exc.ArgumentError):
        raise Unavailable("TENSOROPS_DATABASE_URL is not like postgresql://USER:PASSWORD@HOST:PORT/DATABASE") from None
    if not url.drivername.startswith("sqlite"):
        url = url.set(query={**_KEEPALIVE, **several, **url.query})
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def _configure_sqlite(raw: Any) -> None:
    if not raw.execute("PRAGMA auto_vacuum").fetchone()[0]:  # Setting it again would be a write.
        raw.execute("PRAGMA auto_vacuum = FULL")
    raw.execute("PRAGMA journal_mode = WAL")
    raw.execute("PRAGMA wal_autocheckpoint = 64")  # pages; so few that the reserve has room to checkpoint them
    raw.execute(NO_OVERWRITING)


def _choose_format(cursor: Any, context: Any, **_: Any) -> None:
    """`execution_options(binary=True)`. As text, bytes take twice the room, and a row cannot have more than 1 GB."""
    if context and context.execution_options.get("binary"):
        from psycopg.pq import Format

        cursor.format = Format.BINARY


def _disconnect_from_standby(context: sql.engine.ExceptionContext) -> None:
    """Drops a connection that has become read-only. After a failover, a new one may reach the new primary."""
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
        context.is_disconnect = True


@contextmanager
def _database_errors() -> Iterator[None]:
    try:
        yield
    except sql.exc.IntegrityError:
        raise
    except (sql.exc.DBAPIError, sql.exc.TimeoutError) as error:
        cause: Any = getattr(error, "orig", error)
        state = getattr(cause, "sqlstate", None)
        if is_disk_full(cause) or state == _DISK_FULL:
            raise StorageFull("the disk under the job queue is full") from error
        if state == _READ_ONLY:
            problem = "is read-only; TENSOROPS_DATABASE_URL must lead to a primary that takes writes"
        elif state in (_NOT_ALLOWED, _NO_SCHEMA):
            problem = f"says: {cause.diag.message_primary}; its user needs CREATE on a schema, and to own the tables"
        elif state or isinstance(cause, sqlite3.Error):
            problem = f"says: {cause.diag.message_primary if state else cause}"
        else:
            problem = f"cannot be reached ({type(cause).__name__})"
        raise Unavailable(f"the job queue's database {problem}") from error
