"""Copying a data folder's programs, tensors and idempotency keys into a shared store. It may be run again."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import Conflict
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.tensors import raw_bytes
from tensorops.service.store import checksums
from tensorops.service.store.contents import Stored
from tensorops.service.store.database import rows_of
from tensorops.service.store.tensors import Tensors, retire

_KEYS = {"programs": "name", "tensors": "name", "replies": "key"}
_IDENTIFYING = {"programs": "revision", "tensors": "version, dtype, shape", "replies": "fingerprint"}


def copy_into(target: Tensors, source: Tensors) -> Iterator[str]:
    """Gives the table of each row as it is copied. If any name is taken by something else, nothing is copied."""
    source.expire()
    pending = [(table, *key) for table in _KEYS for key in _not_there(table, target, source)]
    with target.database.transaction() as connection:  # first, so that no ETag of a deleted tensor is given again
        for namespace, version in source.database.query("SELECT namespace, retired_version FROM totals"):
            retire(connection, namespace, version)
    for table, namespace, name in pending:
        row, content = _read(table, source.within(namespace), name)
        with target.files.create(len(content)) if content is not None else nullcontext() as file:
            if file and content is not None:
                file.write([content])
                target.files.sync([file])
                row |= {"file": file.name, "file_bytes": file.size}
            with target.database.transaction() as connection:
                connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", list(row.values()))
                if file:
                    target.files.record(connection, file)
        yield table


def _not_there(table: str, target: Tensors, source: Tensors) -> list[tuple[str, str]]:
    missing, taken = [], []
    for row in rows_of(source.database, table, _KEYS[table]):
        key = (row["namespace"], row[_KEYS[table]])
        sql = f"SELECT {_IDENTIFYING[table]} FROM {table} WHERE namespace = ? AND {_KEYS[table]} = ?"
        if not (found := target.database.query(sql, *key)):
            missing.append(key)
        elif table != "replies" and not (
            tuple(found[0]) == tuple(source.database.query(sql, *key)[0])
            and _has_same_bytes(table, target, source, *key)
        ):
            taken.append(quote("/".join(key)))
    if taken:
        raise Conflict(f"the shared store has other {table} named {listing(taken)}; delete them there or here first")
    return missing


def _has_same_bytes(table: str, target: Tensors, source: Tensors, namespace: str, name: str) -> bool:
    """Two folders' tensors may be alike in all but their values. A program's revision is random."""
    contents = (raw_bytes(store.within(namespace).get(name).tensor.values) for store in (target, source))
    return table != "tensors" or len(set(map(checksums.of, contents))) == 1


def _read(table: str, source: Tensors, name: str) -> tuple[dict[str, Any], Buffer | None]:
    """A row, and the content of its file. A tensor's has its patches applied."""
    sql = f"SELECT * FROM {table} WHERE namespace = ? AND {_KEYS[table]} = ?"
    row = source.database.query(sql, source.namespace, name)[0]
    if table != "tensors":
        return dict(row), row["file"] and source.files.body(row)
    resident = source.get(name)
    whole = Stored.whole("", resident.version, resident.tensor.nbytes)
    return dict(row) | whole._asdict(), raw_bytes(resident.tensor.values)
