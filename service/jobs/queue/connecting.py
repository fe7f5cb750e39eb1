"""Opening the queue's database, SQLite or PostgreSQL, and bringing its schema up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.service.settings import Settings

_SCHEMA_LOCK = 0x74656E736F72  # any number that other users of the database are unlikely to choose


class Connections:
    def __init__(self, settings: Settings) -> None:
        url = _url(settings)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        options = {"timeout": 60, "isolation_level": None} if self._is_sqlite else {"connect_timeout": 5}
        # Parameters are hidden because they hold tensor data, which must never reach a log.
        self._engine = sql.create_engine(
            url, connect_args=options, pool_pre_ping=not self._is_sqlite, hide_parameters=True
        )
        if self._is_sqlite:
            sql.event.listen(self._engine, "connect", lambda raw, _: _configure_sqlite(raw, settings.sync))
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        with _database_errors(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        """A transaction. SQLite has no row locks, so there it takes the one write lock at once."""
        with _database_errors(), self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self._engine.dispose()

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
    url = sql.make_url(settings.database_url.get_secret_value())
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def _configure_sqlite(raw: Any, sync: bool) -> None:
    raw.execute("PRAGMA journal_mode = WAL")
    raw.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")


@contextmanager
def _database_errors() -> Iterator[None]:
    try:
        yield
    except (sql.exc.OperationalError, sql.exc.InterfaceError, sql.exc.TimeoutError) as error:
        cause = getattr(error, "orig", error)
        if (
            getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            or getattr(cause, "sqlstate", None) == "53100"
        ):
            raise StorageFull("the disk under the job queue is full; nothing was changed") from error
        raise Unavailable(f"the job queue's database cannot be reached ({type(cause).__name__})") from error
