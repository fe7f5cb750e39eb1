"""Copying a data folder as of one moment, while it is in use.

Writers are held up only while the files of that moment get hard links, which outlast their removal. Checkpoints wait
for the whole copy, so no file changes under it.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tensorops.schemas.errors import InvalidRequest
from tensorops.service.store.contents import CHECKPOINT_LOCK
from tensorops.service.store.database import Database, storage_errors
from tensorops.service.store.files import sync
from tensorops.service.store.paths import make_folder
from tensorops.service.store.private import PRIVATE_FILE, PRIVATE_FOLDER, restrict_folder
from tensorops.service.store.upkeep import BACKUP, BACKUP_LINKS, files_in

_UNFINISHED = b"This backup was not finished.\n" * 32  # SQLite would take a shorter file for an empty database.


def back_up(database: Database, target: Path, report: Callable[[float, float], None]) -> None:
    """`report` is given the bytes that are done, and the total."""
    source, links = database.folder, database.folder / BACKUP_LINKS
    with storage_errors(), ExitStack() as held:
        if target.resolve().is_relative_to(source.resolve()):
            raise InvalidRequest("the backup cannot lie within the data folder")
        if target.exists() and (not target.is_dir() or {each.name for each in target.iterdir()} - {"lost+found"}):
            raise InvalidRequest("the backup needs a new or empty folder, so that it replaces nothing")
        target.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        restrict_folder(target, lambda _: False)
        _create(target / "store.db").write_bytes(_UNFINISHED)  # Until the end, no service starts on it.
        held.enter_context(database.locked(BACKUP))
        held.enter_context(database.locked(CHECKPOINT_LOCK, shared=True))
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir(PRIVATE_FOLDER)
        held.callback(shutil.rmtree, links, ignore_errors=True)
        snapshots = _freeze(database, held)

        files = [path for path in links.rglob("*") if path.is_file()]
        done, total = 0, sum(path.stat().st_size for path in files)
        for name, connection in snapshots.items():  # first, since a snapshot keeps the source's log from being reused
            with closing(sqlite3.connect(_create(target / f"{name}.partial"))) as copy:
                connection.backup(copy)
            connection.rollback()
        for path in files:
            done += shutil.copyfile(path, _create(target / path.relative_to(links))).stat().st_size
            path.unlink()
            report(done, total)
        for path in target.rglob("*"):
            if "lost+found" not in path.parts:
                sync(path)
        for name in snapshots:
            (target / f"{name}.partial").replace(target / name)
            sync(target)
        sync(target.resolve().parent)


def _create(path: Path) -> Path:
    """An empty, private file."""
    make_folder(path.parent, is_private=True)
    path.touch(PRIVATE_FILE)
    return path


def _freeze(database: Database, held: ExitStack) -> dict[str, sqlite3.Connection]:
    """Link all files, and give a connection that sees each database as of the same moment; store.db is last."""
    source, snapshots = database.folder, {}

    def connect(name: str, stack: ExitStack) -> sqlite3.Connection:
        return stack.enter_context(closing(sqlite3.connect(source / name, timeout=60, isolation_level=None)))

    with ExitStack() as frozen:
        frozen.enter_context(database.locked("queue"))  # Under this, the queue is made.
        if (source / "jobs.db").exists():
            # A job's files are written before the row that needs them, and removed after it, so this settles them.
            connect("jobs.db", frozen).execute("BEGIN IMMEDIATE")
            snapshots["jobs.db"] = connect("jobs.db", held)
        frozen.enter_context(database.frozen())
        snapshots["store.db"] = connect("store.db", held)
        for connection in snapshots.values():
            connection.executescript("BEGIN; SELECT count(*) FROM sqlite_schema")
        for path in [*(source / "files" / row["file"] for row in files_in(database)), *_files_under(source / "jobs")]:
            (link := source / BACKUP_LINKS / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # If it was needed, verifying the copy says so.
                link.hardlink_to(path)
    return snapshots


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if not name.endswith(".partial"))
