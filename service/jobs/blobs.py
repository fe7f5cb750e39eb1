"""Where jobs keep what is too large for a row of the database.

JOB/items/INDEX           an item as it was submitted, in msgpack
JOB/refs/NUMBER           a resident tensor's bytes, as of the submission
JOB/results/INDEX.TOKEN   the result of one attempt; the item's row names the one that counts
JOB/work/INDEX/           a streamed item's finished chunks, until it ends
"""

import sys
from pathlib import Path

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB
from tensorops.service.jobs.storage import Place, own_storage
from tensorops.service.settings import Settings
from tensorops.service.store.files import read_or_map


class Blobs:
    def __init__(self, settings: Settings) -> None:
        self.root = Place.of(settings.object_store or str(settings.data_dir / "jobs"))
        self.is_shared = settings.object_store is not None or settings.database_url is None
        """Whether every process that uses the queue sees these blobs."""
        # Replicas that share only a database must keep payloads and results in it.
        self.largest_in_row = 64 * KIB if self.is_shared else sys.maxsize

    def item(self, job: str, index: int) -> Place:
        return self.root / f"{job}/items/{index}"

    def ref(self, job: str, number: int) -> Place:
        return self.root / f"{job}/refs/{number}"

    def result(self, job: str, index: int, token: int) -> Place:
        return self.root / f"{job}/results/{index}.{token}"

    def work(self, job: str, index: int) -> Place:
        return self.root / f"{job}/work/{index}"

    def keep(self, place: Place, parts: list[Buffer]) -> bytes | None:
        """The content, for the row; or `None` once it is at `place` instead."""
        if sum(map(len, parts)) <= self.largest_in_row:
            return b"".join(parts)
        with own_storage():
            place.write(parts)
        return None

    def fetch(self, place: Place, in_row: bytes | None) -> Buffer:
        if in_row is not None:
            return in_row
        with own_storage():
            return read_or_map(Path(place.url)) if place.is_local else place.read()

    def remove(self, job: str, *parts: str) -> None:
        """Remove these parts of a job, or all of it."""
        with own_storage():
            for place in [self.root / f"{job}/{part}" for part in parts] or [self.root / job]:
                place.remove()
