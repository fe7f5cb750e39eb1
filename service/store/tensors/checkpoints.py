"""Moving a tensor's patches into its file, in place, so that its log stays short at the cost of the patches alone.

1. Seal: record the checksums that the file will have at the current version. No reader starts on an earlier one.
2. Once none still reads an earlier one, write the patches' pages into the file, and sync it. Later versions show no
   change, since their mappings have copies of those pages.
3. Delete the patches.

After a crash at any point, the file with its patches applied is still the tensor, and matches the checksums.
A file of which a job has pinned an earlier version is left as it is. The change that finds its log too long writes
a new one, within the quota.
"""

import os
from contextlib import suppress

import numpy as np

from tensorops.schemas.limits import MIB
from tensorops.service.store.blobs import checksums
from tensorops.service.store.blobs.checksums import BLOCK, Damaged
from tensorops.service.store.blobs.local import Missing
from tensorops.service.store.database.base import Row
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.locks import locked
from tensorops.service.store.storage import Write, counted_for_blob
from tensorops.service.store.tensors.contents import Stored
from tensorops.service.store.tensors.mappings import HAS_CHECKPOINTS, is_read_before
from tensorops.service.store.tensors.patches import Patch
from tensorops.service.store.tensors.residents import Tensors

_WORTH_MOVING = 2 * MIB  # a weight of patches, of about 450 single rows
_DUE = """SELECT * FROM tensorops_tensors AS latest WHERE log > 0 AND (sealed_version > file_version OR log >= $1
    AND NOT EXISTS (SELECT 1 FROM tensorops_tensors WHERE blob = latest.blob AND version < latest.version))"""


def checkpoint_all(tensors: Tensors, *, is_thorough: bool = False) -> None:
    """For the tensors of every namespace that have many patches, or any. What has to wait is left to the next call."""
    query, least, failures = tensors.storage.database.query, 0 if is_thorough else _WORTH_MOVING, []
    for due in query(_DUE, least) if HAS_CHECKPOINTS else ():
        with (
            storage_errors(),
            suppress(BlockingIOError, Missing, FileNotFoundError),
            locked(tensors.contents.checkpoint_lock),
        ):
            for row in query(f"{_DUE} AND blob = $2 LIMIT 1", least, due["blob"]):
                own = tensors.within(row["owner"].rpartition("/")[2])
                try:
                    _write(own, _seal(own, row))
                except Missing:
                    raise
                except Damaged as damage:
                    own.storage.blobs.distrust(row["blob"])
                    failures.append(damage.in_the("resident tensor", row["name"]))
    if failures:
        raise failures[0]


def _seal(tensors: Tensors, row: Row) -> Stored:
    """A checkpoint that was begun is finished first, so then this changes nothing."""
    stored, contents, version, nbytes = Stored.of(row), tensors.contents, row["version"], row["bytes"]
    if stored.sealed_version > stored.file_version:
        return stored
    stretches = _pages(contents.log(stored, version), nbytes)
    blocks = sorted({block for start, stop in stretches for block in range(start // BLOCK, -(-stop // BLOCK))})
    size, sums = tensors.storage.blobs.recorded(stored.blob)
    before = contents.fresh(stored, stored.file_version, stored.file_bytes)
    checksums.require_intact(before, sums, filter(checksums.blocks_in(size).__contains__, blocks))
    sums = np.resize(sums, len(checksums.blocks_in(nbytes)))
    sums[blocks] = checksums.of_blocks(contents.fresh(stored, version, nbytes), blocks)

    def seal(write: Write) -> None:
        oldest = write.query("SELECT min(version) FROM tensorops_tensors WHERE blob = $1", stored.blob)[0][0]
        if oldest is None or oldest < version:
            raise Missing
        update = "UPDATE tensorops_tensors SET sealed_version = $2, sealed_bytes = $3 WHERE blob = $1"
        write.query(update, stored.blob, version, nbytes)
        write.bytes += (growth := counted_for_blob(nbytes) - counted_for_blob(size))
        update = "UPDATE tensorops_blobs SET bytes = $2, sums = $3, counted = counted + $4 WHERE name = $1"
        write.query(update, stored.blob, nbytes, sums.tobytes(), growth)

    tensors.storage.write(seal)
    return stored._replace(sealed_version=version, sealed_bytes=nbytes)


def _write(tensors: Tensors, stored: Stored) -> None:
    version, nbytes = stored.sealed_version, stored.sealed_bytes
    patches = tensors.contents.log(stored, version)
    with tensors.storage.blobs.path(stored.blob).open("r+b", buffering=0) as file:
        if is_read_before(file, version):
            return
        content = tensors.contents.fresh(stored, version, nbytes)
        for start, stop in _pages(patches, nbytes):
            while start < stop:
                start += os.pwrite(file.fileno(), content[start:stop], start)
        os.fsync(file.fileno())

    def delete_patches(write: Write) -> None:
        update = "UPDATE tensorops_tensors SET file_version = $2, file_bytes = $3, log = log - $4 WHERE blob = $1"
        write.query(update, stored.blob, version, nbytes, sum(patch.weight for patch in patches))
        write.delete("patches", "base = $1 AND version <= $2", stored.blob, version)

    tensors.storage.write(delete_patches, frees=True)


def _pages(patches: list[Patch], nbytes: int) -> list[tuple[int, int]]:
    """In order, and each once."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pages for patch in patches for pages in patch.pages):
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, min(stop, nbytes)))
    return merged
