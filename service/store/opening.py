"""The store that the settings ask for."""

from tensorops.service.settings import Settings
from tensorops.service.store.database import Database
from tensorops.service.store.tensors import Tensors, log


def open_store(settings: Settings) -> Tensors:
    """A shared one is not asked anything yet, so the service starts while it is away."""
    if not (settings.shared_store and settings.database_url and settings.object_store):
        return Tensors(Database(settings.data_dir, sync=settings.sync), settings.max_resident_bytes)

    from tensorops.service.store.shared.database import SharedDatabase  # It needs an extra.
    from tensorops.service.store.shared.files import SharedFiles

    database = SharedDatabase(settings.data_dir, settings.database_url.get_secret_value(), sync=settings.sync)
    if any(Database.query(database, "SELECT 1 FROM tensors UNION ALL SELECT 1 FROM programs LIMIT 1")):
        log.info("the data folder's own tensors and programs are not served; `tensorops share` copies them in")
    files = SharedFiles(database, settings.object_store, settings.store_cache_bytes)
    return Tensors(database, settings.max_resident_bytes, files)
