"""Copying rows, with their blobs, into another storage: a data folder into a shared store, or a job's pins."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from tensorops.schemas.errors import Conflict
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.tensors import raw_bytes
from tensorops.service.store.blobs import checksums
from tensorops.service.store.database.base import Row, marks, rows_of
from tensorops.service.store.programs.changes import NUMBERS, set_numbers
from tensorops.service.store.programs.stored import NAMED
from tensorops.service.store.storage import BLOB_COLUMNS, Storage, Write
from tensorops.service.store.tensors.contents import Stored
from tensorops.service.store.tensors.residents import Tensors

_KEYS = {"programs": ("owner", "name", "version"), "tensors": ("owner", "name"), "replies": ("namespace", "key")}
_IDENTIFYING = {"programs": ("revision",), "tensors": ("version", "dtype", "shape"), "replies": ()}


def copy_row(table: str, row: dict[str, Any], source: Tensors, target: Storage, overdraft: int | None = None) -> None:
    """A tensor's copy has its patches applied. A version that has been copied already is shared."""
    with ExitStack() as blobs:
        for column in (column for column in BLOB_COLUMNS if row.get(column)):
            origin = f"{row[column]}/{row.get('version')}"
            blobs.enter_context(source.storage.database.holding(target.namespace, [origin], ()))
            if found := target.database.query("SELECT name FROM tensorops_blobs WHERE origin = $1", origin):
                row[column] = found[0][0]
                continue
            content = _bytes_of(source, row) if table == "tensors" else source.storage.blobs.content(row[column])
            if overdraft is not None:
                target.require_room(len(content), overdraft)
            row[column] = blobs.enter_context(target.blobs.create(len(content)))
            row[column].origin = origin
            row[column].write([content])
        if table == "tensors":
            row |= Stored.whole(row["blob"], row["version"], row["bytes"])._asdict()
        target.insert(table, row, overdraft)


def copy_store(source: Tensors, target: Tensors) -> Iterator[str]:
    """Gives the table of each row as it is copied. If any name is taken by something else, nothing is copied."""

    source.expire()
    pending = [(table, key) for table in _KEYS for key in _not_there(table, source, target)]
    # First, so that no ETag of a deleted tensor is given again.
    for namespace, version in source.storage.database.query("SELECT namespace, retired_version FROM tensorops_totals"):
        target.storage.within(namespace).write(partial(Write.retire, version=version))
    for table, key in pending:
        for row in _find(source, table, key):
            copy_row(table, dict(row), source.within(key[0]), target.storage.within(key[0]))
        yield table
    for row in rows_of(source.storage.database, "program_names", "owner", "name"):
        target.storage.within(row["owner"]).write(partial(_merge_numbers, row))


def _merge_numbers(row: Row, write: Write) -> None:
    """The name may have been used there too, and deleted."""
    current, highest = next(iter(write.query(NUMBERS, row["owner"], row["name"])), (None, 0))
    set_numbers(
        write, row["owner"], row["name"], current or row["current_version"], max(highest, row["highest_version"])
    )


def _not_there(table: str, source: Tensors, target: Tensors) -> list[tuple[Any, ...]]:
    missing, taken = [], []
    for row in rows_of(source.storage.database, table, *_KEYS[table]):
        if (key := tuple(row[column] for column in _KEYS[table]))[0].startswith("/"):  # a pin of a job that stays
            continue
        if table == "programs" and row["version"] < 0:  # a draft that a crash has left
            continue
        if table == "programs" and _revisions(target, key) - _revisions(source, key):
            taken.append(quote("/".join(key[:2])))
        elif not (found := _find(target, table, key)):
            missing.append(key)
        elif any(found[0][column] != row[column] for column in _IDENTIFYING[table]) or (
            table == "tensors"  # Two folders' tensors may be alike in all but their values.
            and len({checksums.of(_bytes_of(store.within(key[0]), row)) for store in (source, target)}) > 1
        ):
            taken.append(quote("/".join(key[:2])))
    if taken:
        raise Conflict(
            f"the shared store has other {table} named {listing(dict.fromkeys(taken))}; delete them there or here first"
        )
    return missing


def _revisions(store: Tensors, key: tuple[Any, ...]) -> set[str]:
    sql = f"SELECT revision FROM tensorops_programs WHERE {NAMED} AND version > 0"
    return {revision for (revision,) in store.storage.database.query(sql, *key[:2])}


def _find(store: Tensors, table: str, key: tuple[Any, ...]) -> list[Any]:
    return store.storage.database.query(
        f"SELECT * FROM tensorops_{table} WHERE ({', '.join(_KEYS[table])}) = ({marks(len(key))})", *key
    )


def _bytes_of(store: Tensors, row: Any) -> memoryview:
    return raw_bytes(store.get(row["name"]).tensor.values)
