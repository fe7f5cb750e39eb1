"""The store that the settings ask for."""

import re
from contextlib import suppress
from pathlib import Path

from tensorops.service.settings import Settings
from tensorops.service.store.database import Database
from tensorops.service.store.locations import NOTE, Locations, owner_tag
from tensorops.service.store.private import restrict, restrict_folder
from tensorops.service.store.tensors import Tensors, log

_IN_A_DATA_FOLDER = re.compile(
    rf"(store|jobs)\.db(-\w+)?|files|jobs|cache|prepared|locks|backup|\.backup-links|reserve|{NOTE}"
)
_IN_AN_OBJECT_STORE = re.compile(r"files|[0-9a-f]{26}")


def claim_folders(settings: Settings) -> None:
    """For whoever serves an open store: make what is there private, and note what lies outside the data folder."""
    with suppress(OSError):
        restrict_folder(settings.data_dir, _IN_A_DATA_FOLDER.fullmatch)
    for end in ("", "-wal", "-shm") if settings.job_database else ():
        restrict(Path(f"{settings.job_database}{end}"))
    locations = Locations.of(settings)
    locations.write(settings.data_dir)
    if locations.object_store and locations.object_store.startswith("/"):
        with suppress(OSError):  # It may not be there yet.
            restrict_folder(Path(locations.object_store), _IN_AN_OBJECT_STORE.fullmatch)


def open_store(settings: Settings) -> Tensors:
    """A shared one is not asked anything yet, so the service starts while it is away."""
    if not (settings.shared_store and settings.database_url and settings.object_store):
        return Tensors(Database(settings.data_dir, sync=settings.sync), settings.max_resident_bytes)

    from tensorops.service.store.shared.database import SharedDatabase  # It needs an extra.
    from tensorops.service.store.shared.files import SharedFiles

    database = SharedDatabase(settings.data_dir, settings.database_url.get_secret_value(), sync=settings.sync)
    if any(Database.query(database, "SELECT 1 FROM tensors UNION ALL SELECT 1 FROM programs LIMIT 1")):
        log.info("the data folder's own tensors and programs are not served; `tensorops share` copies them in")
    files = SharedFiles(
        database, settings.object_store, settings.store_cache_bytes, owner_tag(settings, database.identity)
    )
    return Tensors(database, settings.max_resident_bytes, files)
