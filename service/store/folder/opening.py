"""The store and the job queue that the settings ask for."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensorops.schemas.errors import Unavailable
from tensorops.service.settings import Settings
from tensorops.service.store.blobs.local import Blobs
from tensorops.service.store.blobs.remote import RemoteBlobs
from tensorops.service.store.database.base import Database, row_errors
from tensorops.service.store.database.sqlite import SQLite
from tensorops.service.store.files.disk import make_folder, restrict, restrict_folder
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.locks import locked
from tensorops.service.store.folder.locations import NOTE, Locations
from tensorops.service.store.migrations.runner import format_of, migrate
from tensorops.service.store.storage import Storage

SERVING = "locks/serving"
"""A lock that is shared by all that serve the folder's own store."""

_IN_A_DATA_FOLDER = re.compile(
    rf"(store|jobs)\.db(-\w+)?|files|jobs|cache|prepared|locks|\.backup-links|backup|reserve|{NOTE}"
)
_IN_AN_OBJECT_STORE = re.compile(r"files|[0-9a-f]{26}")


class DataFolder:
    """Only its own store.db is opened at once, so the service starts while anything else is away."""

    def __init__(self, settings: Settings) -> None:
        self._settings, folder, quota = settings, settings.data_dir, settings.max_resident_bytes
        self._own = SQLite(folder / "store.db", folder, partial(_migrate_own, settings), sync=settings.sync)
        try:
            with storage_errors():
                make_folder(folder / "locks")
                with locked(folder / "locks/format", "another start"), row_errors():
                    self.identity = str(self._own.query("SELECT identity FROM folder")[0][0])
            database = _outer_database(settings)
        except BaseException:
            self._own.close()
            raise
        is_shared = settings.database_url or settings.object_store
        blobs = (
            RemoteBlobs(database, settings) if is_shared else Blobs(database, folder / "jobs/files", sync=settings.sync)
        )
        self.store = self.queue = Storage(database, blobs, quota)
        if not settings.shared_store:
            self.store = Storage(self._own, Blobs(self._own, folder / "files", sync=settings.sync), quota)
            self.store.other, self.queue.other = database, self._own
            self.queue.with_programs = self.store

    def claim(self) -> None:
        """For whoever serves it: makes what is there private, and notes what lies outside the folder."""
        settings = self._settings
        with suppress(OSError):
            restrict_folder(settings.data_dir, _IN_A_DATA_FOLDER.fullmatch)
        for end in ("", "-wal", "-shm") if settings.job_database else ():
            restrict(Path(f"{settings.job_database}{end}"))
        (locations := Locations.of(settings)).write(settings.data_dir)
        if locations.object_store and locations.object_store.startswith("/"):
            with suppress(OSError):  # It may not be there yet.
                restrict_folder(Path(locations.object_store), _IN_AN_OBJECT_STORE.fullmatch)

    def close(self) -> None:
        self._own.close()
        self.queue.database.close()


def _outer_database(settings: Settings) -> Database:
    if settings.job_database:
        return SQLite(settings.job_database, settings.data_dir, migrate, sync=settings.sync)
    from tensorops.service.store.database.postgres import PostgreSQL  # It needs an extra.

    assert settings.database_url
    return PostgreSQL(settings.database_url.get_secret_value(), migrate, sync=settings.sync)


def _migrate_own(settings: Settings, database: Database) -> None:
    """A sweep would take what is in a folder without a database for orphans."""
    for name in () if format_of(database) else ("files", "jobs", "cache"):
        if any(entry.name != "lost+found" for entry in (settings.data_dir / name).glob("*")):
            raise Unavailable(
                f"the data folder's {name}/ is not empty, but its store.db is missing or empty; "
                "restore that, or choose another --data-dir"
            )
    migrate(database, Blobs(database, settings.data_dir / "files"))
