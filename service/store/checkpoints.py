"""Moving a tensor's patches into its file, in place, so that its log stays short at the cost of the patches alone.

1. Seal: record the checksums that the file will have at the current version. No reader starts on an earlier one.
2. Once none still reads an earlier one, write the patches' pages into the file, and sync it. Later versions show no
   change, since their mappings have copies of those pages.
3. Delete the patches.

After a crash at any point, the file with its patches applied is still the tensor, and matches the checksums.
"""

import contextlib
import os
import sqlite3

from tensorops.schemas.limits import MIB
from tensorops.service.store import checksums
from tensorops.service.store.checksums import BLOCK, Damaged
from tensorops.service.store.contents import CHECKPOINT_LOCK, Stored, Superseded
from tensorops.service.store.database import storage_errors
from tensorops.service.store.files import release
from tensorops.service.store.mappings import HAS_PINS, is_pinned_before
from tensorops.service.store.patches import Patch
from tensorops.service.store.tensors import Tensors, damaged

_WORTH_MOVING = 2 * MIB  # a weight of patches, of about 450 single rows


def checkpoint_all(tensors: Tensors, *, is_thorough: bool = False) -> None:
    """For the tensors of every namespace that have many patches, or any. What has to wait is left to the next call."""
    due = "SELECT file FROM tensors WHERE log > 0 AND (log >= ? OR sealed_version > file_version)"
    failures = []
    for (file,) in tensors.database.query(due, 0 if is_thorough else _WORTH_MOVING) if HAS_PINS else ():
        with (
            storage_errors(),
            contextlib.suppress(BlockingIOError, Superseded, FileNotFoundError),
            tensors.database.locked(CHECKPOINT_LOCK, wait=False),
        ):
            for row in tensors.database.query("SELECT * FROM tensors WHERE file = ? AND log > 0", file):
                try:
                    _write(tensors, seal(tensors, row))
                except Damaged as damage:
                    tensors.files.distrust(file)
                    failures.append(damaged(row["name"], damage))
    if failures:
        raise failures[0]


def seal(tensors: Tensors, row: sqlite3.Row) -> Stored:
    """A checkpoint that was begun is finished first, so then this changes nothing."""
    stored, database = Stored.of(row), tensors.database
    if stored.sealed_version > stored.file_version:
        return stored
    sealed = stored._replace(sealed_version=row["version"], sealed_bytes=row["bytes"])
    stretches = _pages(tensors.contents.log(stored, sealed.sealed_version), sealed.sealed_bytes)
    blocks = {block for start, stop in stretches for block in range(start // BLOCK, -(-stop // BLOCK))}
    existing = checksums.blocks_in(stored.file_bytes)
    sums = checksums.recorded(database.query, stored.file, blocks)
    if not checksums.recorded(database.query, stored.file, [0]):
        raise Superseded  # A file of format 1 gets its checksums soon.
    before = tensors.contents.fresh(stored, stored.file_version, stored.file_bytes)
    checksums.require_equal(checksums.of_blocks(before, filter(existing.__contains__, blocks)), sums)
    sums |= checksums.of_blocks(tensors.contents.fresh(stored, sealed.sealed_version, sealed.sealed_bytes), blocks)
    with database.transaction() as connection:
        update = "UPDATE tensors SET sealed_version = ?, sealed_bytes = ? WHERE file = ?"
        if not connection.execute(update, (sealed.sealed_version, sealed.sealed_bytes, stored.file)).rowcount:
            raise Superseded
        checksums.record(connection, stored.file, sums)
    return sealed


def _write(tensors: Tensors, stored: Stored) -> None:
    version, nbytes = stored.sealed_version, stored.sealed_bytes
    patches = tensors.contents.log(stored, version)
    with (tensors.files.folder / stored.file).open("r+b", buffering=0) as file:
        if is_pinned_before(file, version):
            return
        content = tensors.contents.fresh(stored, version, nbytes)
        for start, stop in _pages(patches, nbytes):
            while start < stop:
                start += os.pwrite(file.fileno(), content[start:stop], start)
        os.fsync(file.fileno())

    def delete_patches(connection: sqlite3.Connection) -> list[str]:
        update = "UPDATE tensors SET file_version = ?, file_bytes = ?, log = log - ? WHERE file = ?"
        connection.execute(update, (version, nbytes, sum(patch.weight for patch in patches), stored.file))
        delete = "DELETE FROM patches WHERE base = ? AND version <= ? RETURNING file"
        return release(connection, connection.execute(delete, (stored.file, version)).fetchall())

    tensors.files.remove(tensors.database.delete(delete_patches))


def _pages(patches: list[Patch], nbytes: int) -> list[tuple[int, int]]:
    """In order, and each once."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pages for patch in patches for pages in patch.pages):
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, min(stop, nbytes)))
    return merged
