"""Looking after the files of a data folder, for every namespace."""

import contextlib
import shutil
import sqlite3

from tensorops.ops.cancellation import check_cancelled
from tensorops.service.store import checksums
from tensorops.service.store.database import Database, storage_errors
from tensorops.service.store.files import read_or_map
from tensorops.service.store.tensors import Tensors

BACKUP, BACKUP_LINKS = "backup", ".backup-links"
"""The lock that a backup holds, and the folder of its links, which is removed whatever it holds."""


def files_in(database: Database) -> list[sqlite3.Row]:
    """The view `files`, also of a folder that has not been migrated."""
    first = """SELECT file, bytes AS file_bytes, 'tensor', '', name FROM tensors
        UNION ALL SELECT file, bytes, 'reply', '', key FROM replies WHERE file IS NOT NULL"""
    return database.query(first if database.format == 1 else "SELECT * FROM files")


def sweep(tensors: Tensors) -> None:
    """Remove what a crash left."""
    database = tensors.database
    database.require_intact()  # A file is no orphan just because its row is lost.
    with storage_errors():
        in_use = {row["file"] for row in files_in(database)}
        tensors.files.sweep(in_use, lambda file: bool(database.query("SELECT 1 FROM files WHERE file = ?", file)))
        with contextlib.suppress(BlockingIOError), database.locked(BACKUP, wait=False):
            shutil.rmtree(database.folder / BACKUP_LINKS, ignore_errors=True)


def add_missing_checksums(tensors: Tensors) -> None:
    """Format 1 had none. Its files are read here, after the start, so that a large folder delays nothing."""
    database = tensors.database
    lacking = "SELECT file, file_bytes FROM files WHERE file NOT IN (SELECT file FROM checksums)"
    with storage_errors(), contextlib.suppress(BlockingIOError), database.locked("checksums", wait=False):
        for file, size in database.query(f"{lacking} AND (file_bytes > 0 OR kind = 'reply')"):
            with contextlib.suppress(FileNotFoundError):
                content, sums = read_or_map(tensors.files.folder / file)[: size or None], checksums.Sums()
                for segment in checksums.segments_in(len(content)):
                    check_cancelled()
                    sums |= checksums.of_blocks(content, checksums.blocks_in(len(content), segment))
                with database.transaction() as connection:
                    if len(content) >= size and database.query(f"{lacking} AND file = ?", file):
                        checksums.record(connection, file, sums)
