"""Turns what the jobs of formats 1 and 2 kept into rows, blobs and pins. It may be interrupted, or run twice at once.

JOB/items/INDEX, JOB/results/INDEX.TOKEN   if it was not in its row
JOB/refs/NUMBER, JOB/programs/HASH         copies of what the job reads; the hash is of the program's name
JOB/templates/INDEX                        a large item with `each`, for which an item was `[index, stem]`

In format 2, all but a tensor began with a mark and a checksum. What is missing or damaged is left without a
checksum, and so is never used.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import xxhash

from tensorops.ops.files import read_or_map
from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import MalformedBody
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.store.blobs import checksums
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import DuplicateKey, Row
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.migrations.format_3 import UNCONVERTED, unconverted
from tensorops.service.store.pins import Pins
from tensorops.service.store.programs.changes import Draft
from tensorops.service.store.storage import Storage, Write
from tensorops.service.store.tensors.contents import Stored
from tensorops.service.store.tensors.residents import Resident

_PIECE = 16 * MIB
_UNUSABLE = (FileNotFoundError, Damaged, MalformedBody)
_SOME_ITEMS = f"""SELECT position, state, token, blob, checksum, length(body) AS size,
        CASE WHEN length(body) < {MIB} THEN body END AS body
    FROM tensorops_items WHERE job = $1 AND position > $2 AND state != 'cancelled' ORDER BY position LIMIT 128"""


def convert(queue: Storage, pins: Pins, root: StoragePath, folder: str | None, *, removes: bool = True) -> None:
    """`folder` is the data folder that the files are in, unless all that use the queue can see them."""
    for job, namespace, its_folder, refs in unconverted(queue.database):
        with storage_errors():
            programs = _convert_items(queue.within(namespace), job, root / job)
            if folder and its_folder not in (None, folder):
                continue
            _pin(pins.of(job, namespace), json.loads(refs), programs, root / job)
            queue.database.execute(f"DELETE FROM {UNCONVERTED} WHERE id = $1", job)
            for part in ("items", "results", "refs", "programs", "templates") if removes else ():
                (root / job / part).remove()


def _convert_items(queue: Storage, job: str, files: StoragePath) -> set[str]:
    """Gives the programs that are named by those that may yet run."""
    programs, templates, after = set[str](), dict[int, dict[str, Any]](), -1

    def converted(row: Row, blobs: ExitStack) -> dict[str, Any] | None:
        if (is_done := row["blob"] or row["checksum"] is not None) and row["state"] == "succeeded":
            return None
        content = queue.blobs.body(row) if is_done else _checked(_content(queue, job, row, files))
        document = {} if row["state"] == "succeeded" else msgpack.decode(content, TRUSTED)
        index, stem = document if type(document) is list else (None, None)
        if index is not None:
            document = msgpack.decode(content := _checked(_read(files / f"templates/{index}")), TRUSTED)
        programs.update(filter(None, [document.get("program")]))
        if is_done:
            return None
        if index is None:
            return queue.blobs.new_body([content], blobs) | {"stem": None}
        if index not in templates:
            templates[index] = queue.blobs.new_body([content], blobs, largest=0)
        return templates[index] | {"stem": stem}

    def update(write: Write) -> None:
        sql = """UPDATE tensorops_items SET blob = $3, checksum = $4, body = $5, stem = $6, counted = $7
            WHERE job = $1 AND position = $2"""
        pending = f"""SELECT position, counted FROM tensorops_items WHERE job = $1 AND position BETWEEN $2 AND $3
            AND blob IS NULL AND checksum IS NULL AND state != 'cancelled' {queue.database.for_update}"""
        old = [row for row in write.query(pending, job, min(bodies), max(bodies)) if row[0] in bodies]
        write.refund(old)
        write.for_each(sql, [(job, position, *write.charge(bodies[position]).values()) for position, _ in old])

    while rows := queue.database.query(_SOME_ITEMS, job, after):
        with ExitStack() as blobs:
            bodies, after = {}, rows[-1]["position"]
            for row in rows:
                with suppress(*_UNUSABLE):
                    if body := converted(row, blobs):
                        bodies[row["position"]] = body
            if bodies:
                queue.blobs.persist(body["blob"] for body in bodies.values())
                queue.write(update)
        templates.clear()
    return programs


def _content(queue: Storage, job: str, row: Row, files: StoragePath) -> Buffer:
    position = row["position"]
    if row["size"] is None:
        return _read(
            files / (f"results/{position}.{row['token']}" if row["state"] == "succeeded" else f"items/{position}")
        )
    whole = "SELECT body FROM tensorops_items WHERE job = $1 AND position = $2"
    return row["body"] or queue.database.query(whole, job, position)[0][0]  # type: ignore[no-any-return]


def _pin(pins: Pins, refs: dict[str, Any], programs: set[str], files: StoragePath) -> None:
    storage = pins.tensors.storage
    for name, entry in refs.items():
        tensor = Tensor(DType(entry["dtype"]), tuple(entry["shape"]), Placement(*entry["placement"]))
        with suppress(*_UNUSABLE, DuplicateKey), storage.blobs.create() as blob:
            if (path := files / f"refs/{entry['number']}").info()["size"] != tensor.nbytes:
                raise Damaged
            blob.write(_pieces(path, tensor.nbytes, entry.get("checksum")))
            resident = Resident(
                name, entry["version"], tensor, None, Stored.whole(blob.name, entry["version"], blob.size)
            )
            storage.insert("tensors", resident.row(pins.tensors.owner) | {"blob": blob})
    for name in programs:
        with suppress(*_UNUSABLE, DuplicateKey):
            stored = _checked(_read(files / f"programs/{hashlib.sha256(name.encode()).hexdigest()}"))
            columns = {"owner": pins.tensors.owner, "name": name, "version": 1, "revision": secrets.token_hex(16)}
            Draft.as_it_is(msgpack.decode(stored, TRUSTED)).insert(storage, columns)


def _pieces(path: StoragePath, size: int, checksum: int | None) -> Iterator[bytes]:
    running = xxhash.xxh3_64()
    for start in range(0, size, _PIECE):
        running.update(piece := path.read(start, start + _PIECE))
        yield piece
    if checksum not in (None, running.intdigest() >> 1):
        raise Damaged


def _read(path: StoragePath) -> Buffer:
    return read_or_map(Path(path.url)) if path.is_local else path.read()


def _checked(stored: Buffer) -> Buffer:
    if bytes((view := memoryview(stored))[:1]) != b"\xc1":  # No msgpack starts with this.
        msgpack.decode(view, TRUSTED)
        return view
    if checksums.of(view[9:]) != int.from_bytes(view[1:9]):
        raise Damaged
    return view[9:]
