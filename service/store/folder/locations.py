"""What a data folder's service keeps outside it. The folder has a note of that, so that a backup can tell."""

import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from tensorops.ops.files import replacing
from tensorops.service.settings import Settings
from tensorops.service.store.files.disk import PRIVATE_FILE
from tensorops.service.store.files.paths import StoragePath

NOTE = "locations.json"


class Locations(BaseModel):
    """It holds no secret, and so no database URL."""

    has_outside_queue: bool = False
    has_shared_store: bool = False
    object_store: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            has_outside_queue=settings.job_database != settings.data_dir / "jobs.db",
            has_shared_store=settings.shared_store,
            object_store=settings.object_store and StoragePath.of(settings.object_store).url,
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        """As the folder was last served. One without a note goes by the traces in it."""
        try:
            return cls.model_validate_json((folder / NOTE).read_bytes())
        except (FileNotFoundError, ValidationError):
            opened_a_queue = (folder / "locks/queue").exists() and not (folder / "locks/backup").exists()
            return cls(
                has_outside_queue=opened_a_queue and not (folder / "jobs.db").exists(),
                has_shared_store=any(folder.glob("cache/" + "[0-9a-f]" * 32)),
            )

    def write(self, folder: Path) -> None:
        if self != self.read(folder) or not (folder / NOTE).exists():
            with (
                suppress(OSError),
                replacing(folder / NOTE, PRIVATE_FILE) as file,
            ):  # A full disk must not stop a start.
                file.write(self.model_dump_json().encode())

    def describe(self) -> list[str]:
        parts = {
            "the shared store, with all tensors and programs": self.has_shared_store,
            "the job queue at TENSOROPS_DATABASE_URL": self.has_outside_queue,
            f"the object store {self.object_store}": self.object_store,
        }
        return [part for part, is_there in parts.items() if is_there]


def owner_tag(settings: Settings, identity: str) -> str:
    """Six hex digits for the database in use, of the data folder with that identity.

    They end the ids of its jobs, so that its sweep leaves another queue's chunks and pins alone.
    """
    if settings.job_database or not settings.database_url:
        address = f"{identity}{settings.data_dir.resolve()}{settings.job_database}"
    else:
        address = re.sub(r"//.*@|password=[^&]*", "", settings.database_url.get_secret_value())
    return f"{zlib.crc32(address.encode(errors='replace')) >> 8:06x}"
