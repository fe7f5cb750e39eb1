"""Checking everything in the store against its checksums. It may run beside the service."""

import sqlite3
from collections.abc import Callable, Iterator
from functools import partial

from tensorops.schemas.errors import Unavailable
from tensorops.schemas.messages import quote
from tensorops.service.keys import DEFAULT_NAMESPACE
from tensorops.service.store import checksums
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.contents import Stored, Superseded
from tensorops.service.store.database import Database, rows_of
from tensorops.service.store.tensors import Tensors, described
from tensorops.service.store.upkeep import files_in


def damage_in(database: Database) -> Iterator[str]:
    """A sentence for each thing that is damaged."""
    yield from (f"store.db: {row[0]}" for row in database.query("PRAGMA integrity_check") if row[0] != "ok")
    if database.format == 1:  # It has no checksums.
        for file, size, kind, _, name in files_in(database):
            path = database.folder / "files" / file
            if not path.exists() or size not in (0, path.stat().st_size):
                yield f"the {kind} {quote(name)}: its file is missing or has the wrong length"
        return
    tensors = Tensors(database, 0)
    for table, noun, key, check in (
        ("tensors", "tensor", "name", _check_tensor),
        ("programs", "program", "name", _check_program),
        ("replies", "reply for the Idempotency-Key", "key", lambda tensors, row: tensors.files.body(row)),
    ):
        for row in rows_of(database, table, key):
            named = (row["namespace"], row[key])
            again = partial(database.query, f"SELECT * FROM {table} WHERE namespace = ? AND {key} = ?", *named)
            if sign := _sign_of_damage(partial(check, tensors), row, again):
                owner = "" if row["namespace"] == DEFAULT_NAMESPACE else f" of the namespace {quote(row['namespace'])}"
                yield f"the {noun} {quote(row[key])}{owner}: {sign}"


def unchecked_files(database: Database) -> int:
    """How many have no checksums yet. The service adds those soon after it first starts on a folder of format 1."""
    summed = {row[0] for row in database.query("SELECT DISTINCT file FROM checksums")} if database.format > 1 else set()
    return sum(row["file"] not in summed and row["file_bytes"] > 0 for row in files_in(database))


def _sign_of_damage(
    check: Callable[[sqlite3.Row], object], row: sqlite3.Row, again: Callable[[], list[sqlite3.Row]]
) -> str | None:
    """What was replaced while it was checked is checked in its new form."""
    while True:
        try:
            check(row)
        except (Damaged, Superseded, Unavailable, OSError) as sign:
            if (now := again()) == [row]:
                return "its file is missing" if isinstance(sign, FileNotFoundError) else str(sign)
            if now and now[0]["file"] == row["file"] and isinstance(sign, Damaged):
                return str(sign)
            if now:
                row = now[0]
                continue
        return None


def _check_tensor(tensors: Tensors, row: sqlite3.Row) -> None:
    version, stored = described(row).version, Stored.of(row)
    if stored.takes_patches:
        tensors.contents.verify(stored.file)
        tensors.contents.log(stored, version)
        tensors.contents.tidy()
    else:
        tensors.files.content(stored.file, stored.file_bytes)


def _check_program(tensors: Tensors, row: sqlite3.Row) -> None:
    checksums.require_intact(row["definition"], row["checksum"])
    if row["file"]:
        tensors.files.content(row["file"], row["file_bytes"])
