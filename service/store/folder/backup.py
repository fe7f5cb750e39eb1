"""Copying a data folder of any format as of one moment, while it is in use.

Writers are held up only while the files of that moment get hard links, which outlast their removal. Checkpoints wait
for the whole copy, so no file changes under it.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from tensorops.ops.files import sync
from tensorops.schemas.errors import InvalidRequest, Unavailable
from tensorops.service.store.files.disk import PRIVATE_FILE, make_folder, restrict_folder
from tensorops.service.store.files.errors import disk_full, storage_errors
from tensorops.service.store.files.locks import locked
from tensorops.service.store.tensors.contents import CHECKPOINT_LOCK

_LOCK, _LINKS = "locks/backup", ".backup-links"
_UNFINISHED = b"This backup was not finished.\n" * 32  # SQLite would take a shorter file for an empty database.


def back_up(source: Path, target: Path, report: Callable[[float, float], None]) -> None:
    """`report` is given the bytes that are done, and the total."""
    if target.resolve().is_relative_to(source.resolve()):
        raise InvalidRequest("the backup cannot lie within the data folder")
    if target.exists() and (not target.is_dir() or {each.name for each in target.iterdir()} - {"lost+found"}):
        raise InvalidRequest("the backup needs a new or empty folder, so that it replaces nothing")
    with storage_errors():
        _create(target / "store.db").write_bytes(_UNFINISHED)  # Until the end, no service starts on it.
        restrict_folder(target, "store.db".__eq__)
    with _frozen(source, target) as (links, databases):
        files = [path for path in links.rglob("*") if path.is_file()]
        done, total = 0, sum(path.stat().st_size for path in files)
        for path in files:
            done += shutil.copyfile(path, _create(target / path.relative_to(links))).stat().st_size
            path.unlink()
            report(done, total)
        for path in target.rglob("*"):
            if "lost+found" not in path.parts:
                sync(path)
        for copy in databases:
            copy.replace(copy.with_suffix(""))
            sync(target)
        sync(target.resolve().parent)


@contextmanager
def linked_copy(source: Path) -> Iterator[Path]:
    """A data folder with copies of the databases and links to the files, which must not be changed in place."""
    with _frozen(source, source / _LINKS) as (links, databases):
        for copy in databases:
            copy.replace(copy.with_suffix(""))
        yield links


def remove_leftovers(folder: Path) -> None:
    with storage_errors(), suppress(BlockingIOError), locked(folder / _LOCK):
        shutil.rmtree(folder / _LINKS, ignore_errors=True)


@contextmanager
def _frozen(source: Path, target: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Gives a folder of links to all files, and copies in `target` of the databases, with store.db last."""
    names, links = [name for name in ("jobs.db", "store.db") if (source / name).exists()], source / _LINKS

    def connect(path: Path, stack: ExitStack) -> sqlite3.Connection:
        return stack.enter_context(closing(sqlite3.connect(path, timeout=60, isolation_level=None)))

    with storage_errors(), ExitStack() as held:
        make_folder(source / "locks")
        held.enter_context(locked(source / _LOCK, "another backup"))
        held.enter_context(locked(source / CHECKPOINT_LOCK, "a checkpoint", shared=True))
        shutil.rmtree(links, ignore_errors=True)
        make_folder(links)
        held.callback(shutil.rmtree, links, ignore_errors=True)
        try:
            with ExitStack() as snapshots:
                readers = [connect(source / name, snapshots) for name in names]
                with ExitStack() as writers:  # A file is written before the row that needs it, and removed after it.
                    for name, reader in zip(names, readers, strict=True):
                        connect(source / name, writers).execute("BEGIN IMMEDIATE")
                        reader.executescript("BEGIN; SELECT count(*) FROM sqlite_schema")
                    _link_files(source, links)
                for name, reader in zip(names, readers, strict=True):
                    reader.backup(connect(_create(target / f"{name}.partial"), snapshots))
        except sqlite3.DatabaseError as error:
            is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise disk_full() if is_full else Unavailable(f"a database cannot be copied: {error}") from error
        yield links, [target / f"{name}.partial" for name in names]


def _link_files(source: Path, links: Path) -> None:
    for parent, _, names in (each for part in ("files", "jobs") for each in os.walk(source / part)):
        (folder := links / Path(parent).relative_to(source)).mkdir(parents=True, exist_ok=True)
        for name in (name for name in names if not name.endswith(".partial")):
            with suppress(FileNotFoundError):  # If it was needed, verifying the copy says so.
                (folder / name).hardlink_to(Path(parent, name))


def _create(path: Path) -> Path:
    """An empty, private file."""
    make_folder(path.parent)
    path.touch(PRIVATE_FILE)
    return path
