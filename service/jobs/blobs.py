"""Blob storage, for what is too large for a row of the job database.

JOB/items/INDEX           an item as it was submitted, in msgpack
JOB/refs/NUMBER           a resident tensor's bytes, as of the submission
JOB/programs/HASH         a stored program's definition, as of the submission, under the hash of its name
JOB/templates/INDEX       a large item with `each`, which the items that are made from it share
JOB/results/INDEX.TOKEN   the result of one attempt; the item's row names the one that counts
JOB/work/INDEX/           a streamed item's finished chunks, until it ends

An item, a program, a template and a result start with a checksum, in a blob or in a row, unless format 1 wrote them.
"""

import hashlib
import sys
from pathlib import Path
from typing import Any

from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.errors import MalformedBody, Unavailable
from tensorops.schemas.limits import KIB, TRUSTED
from tensorops.service.jobs.failures import Unusable
from tensorops.service.settings import Settings
from tensorops.service.store.checksums import Damaged, of_pieces
from tensorops.service.store.files import read_or_map
from tensorops.service.store.paths import StoragePath, own_storage

_MARK = b"\xc1"  # No msgpack starts with this.
_HEAD = 9  # the mark and the checksum


class Blobs:
    def __init__(self, settings: Settings) -> None:
        self.root = StoragePath.of(settings.object_store or str(settings.data_dir / "jobs"))
        self.is_shared = settings.object_store is not None or settings.database_url is None
        """Whether every process that uses the queue sees these blobs."""
        # Replicas that share only a database must keep payloads and results in it.
        self.largest_in_row = 64 * KIB if self.is_shared else sys.maxsize

    def item(self, job: str, index: int) -> StoragePath:
        return self.root / f"{job}/items/{index}"

    def ref(self, job: str, number: int) -> StoragePath:
        return self.root / f"{job}/refs/{number}"

    def program(self, job: str, name: str) -> StoragePath:
        return self.root / f"{job}/programs/{hashlib.sha256(name.encode()).hexdigest()}"

    def template(self, job: str, index: int) -> StoragePath:
        return self.root / f"{job}/templates/{index}"

    def result(self, job: str, index: int, token: int) -> StoragePath:
        return self.root / f"{job}/results/{index}.{token}"

    def work(self, job: str, index: int) -> StoragePath:
        return self.root / f"{job}/work/{index}"

    def keep(self, path: StoragePath, parts: list[Buffer]) -> bytes | None:
        """Returns small content, to be stored in the row. Writes large content to `path`, and returns `None`."""
        if sum(map(len, parts)) <= self.largest_in_row:
            return b"".join([_head(parts), *parts])
        self.write(path, parts)
        return None

    def write(self, path: StoragePath, parts: list[Buffer]) -> None:
        with own_storage():
            path.write([_head(parts), *parts])

    def load(self, path: StoragePath, in_row: bytes | None) -> Any:
        """Decodes the msgpack that `keep` or `write` was given."""
        try:
            with own_storage():
                return decoded(path, in_row)
        except Damaged as sign:
            raise damaged(sign) from None

    def remove(self, job: str, *parts: str) -> None:
        """Remove these parts of a job, or all of it."""
        with own_storage():
            for path in [self.root / f"{job}/{part}" for part in parts] or [self.root / job]:
                path.remove()


def decoded(path: StoragePath, in_row: bytes | None) -> Any:
    stored = memoryview(in_row or (read_or_map(Path(path.url)) if path.is_local else path.read()))
    if stored[:1] == _MARK:
        head, stored = stored[:_HEAD], stored[_HEAD:]
        if head != _head([stored]):
            raise Damaged("it does not match its checksum")
    try:
        return msgpack.decode(stored, TRUSTED)
    except MalformedBody:
        raise Damaged("it cannot be decoded") from None


def damaged(sign: Damaged) -> Unavailable:
    return Unusable(f"the job's stored data is damaged ({sign}); submit the job again")


def _head(parts: list[Buffer]) -> bytes:
    return _MARK + of_pieces(parts).to_bytes(_HEAD - 1)
