"""Stored programs."""

import contextlib
import copy
import gc
import secrets
import shutil
import sqlite3
import threading
from typing import Any, Self

from cachetools import LRUCache

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.engine import Engine
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.errors import NotFound, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import ProgramEntry
from tensorops.service.store import checksums, prepared, upgrades, weights
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.database import row_errors, storage_errors
from tensorops.service.store.files import release
from tensorops.service.store.prepared import LoadedProgram
from tensorops.service.store.tensors import PAGE_OF_NAMES, Tensors, counted

_CACHE_BYTES = 512 * MIB
_MOST_WARMED = 8
_NAMED = "namespace = ? AND name = ?"


class Programs:
    def __init__(self, tensors: Tensors, engine: Engine) -> None:
        """Programs share the database and the quota of `tensors`."""
        self._tensors, self._database, self._engine = tensors, tensors.database, engine
        self._loaded: LRUCache[str, tuple[LoadedProgram, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])
        self._last_seen: list[set[tuple[str, str]]] = []  # every program's namespace and name, once they are known
        self._lock = threading.Lock()
        self._prepared = self._database.folder / prepared.FOLDER

    def within(self, tensors: Tensors) -> Self:
        """The programs of that namespace. What is loaded is kept by revision, which no two programs share."""
        view = copy.copy(self)
        view._tensors = tensors
        return view

    def put(self, name: str, definition: Any) -> ProgramEntry:
        program = Program(definition, self._engine.limits)
        entry = ProgramEntry(name=name, inputs=program.inputs(), outputs=program.outputs(self._engine))
        rest, pieces = weights.split(upgrades.stamp(definition))
        stored, size, files = msgpack.encode_to_keep(rest), sum(map(len, pieces)), self._tensors.files
        if size > self._tensors.quota:  # A model's tensors may share their bytes, so a small file can come to this.
            self._tensors.enforce_quota(size)
        with files.create(size) if pieces else contextlib.nullcontext() as file:
            if file:
                file.write(pieces)
                files.sync([file])
            check_cancelled()
            with self._database.transaction() as connection:
                before = self._tensors.totals()[1]
                replaced = self._delete(connection, name)
                head = (self._tensors.namespace, name, secrets.token_hex(16), counted(len(stored)) + size)
                row = (*head, file and file.name, size, checksums.of(stored), entry.model_dump_json(), stored)
                connection.execute("INSERT INTO programs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
                if file:
                    files.record(connection, file)
                if self._tensors.totals()[1] > before:
                    self._tensors.enforce_quota()
            if file:
                file.kept = True
        files.remove(replaced or [])
        return entry

    def delete(self, name: str) -> None:
        if (deleted := self._database.delete(lambda connection: self._delete(connection, name))) is None:
            raise _missing(name)
        self._tensors.files.remove(deleted)
        with contextlib.suppress(StorageFull, Unavailable):  # Tidying tries again.
            self._database.reclaim()

    def revision(self, name: str) -> str | None:
        """It is new at every PUT. There is none if no program has the name."""
        rows = self._database.query(f"SELECT revision FROM programs WHERE {_NAMED}", self._tensors.namespace, name)
        return rows[0][0] if rows else None

    def exists(self, name: str) -> bool:
        """While a shared store is away, a name that it did not have a moment before counts as free."""
        try:
            return self.revision(name) is not None
        except Unavailable:
            if all((self._tensors.namespace, name) in names for names in self._last_seen):
                raise
            return False

    def entry(self, name: str) -> ProgramEntry:
        with row_errors():
            return ProgramEntry.model_validate_json(self._columns(name, "entry")[0])

    def page(self, after: str, limit: int, prefix: str = "") -> list[ProgramEntry]:
        sql = f"SELECT entry FROM programs WHERE {PAGE_OF_NAMES} ORDER BY name LIMIT ?"
        rows = self._database.query(sql, self._tensors.namespace, after, prefix, prefix, limit)
        with row_errors():
            return [ProgramEntry.model_validate_json(row["entry"]) for row in rows]

    def loaded(self, name: str) -> tuple[Program, str] | None:
        """The program and its revision, if this worker has already parsed it."""
        (revision,) = self._columns(name, "revision")
        with self._lock:
            entry = self._loaded.get(revision)
        return (entry[0].program, revision) if entry else None

    def load(self, name: str) -> tuple[Program, str]:
        loaded, revision = self._load(name)
        return loaded.program, revision

    def warm_up(self, name: str) -> None:
        """Block until this worker runs the program at full speed."""
        self._load(name)[0].warm_up(self._engine)

    def warm_up_lately_used(self) -> None:
        """Of any namespace. A program that cannot be loaded gives its error when it is called."""
        for revision in prepared.lately_used(self._prepared)[:_MOST_WARMED]:
            with contextlib.suppress(TensorOpsError):
                for row in self._database.query("SELECT namespace, name FROM programs WHERE revision = ?", revision):
                    self.within(self._tensors.within(row["namespace"])).warm_up(row["name"])

    def _load(self, name: str) -> tuple[LoadedProgram, str]:
        (revision,) = self._columns(name, "revision")
        with self._lock:
            if entry := self._loaded.get(revision):
                return entry[0], revision
        revision, definition, size, content = self._stored(name)
        loaded = LoadedProgram(definition, content, self._prepared / revision)
        weight = min(size + 4096 * (len(loaded.program.graph.nodes) + 64), _CACHE_BYTES)
        with self._lock:
            return self._loaded.setdefault(revision, (loaded, weight))[0], revision

    def definition(self, name: str) -> Any:
        """What `put` was given. Its large tensors are views of the file of weights."""
        return self._stored(name)[1]

    def forget_removed(self) -> None:
        """Drop what has been replaced or deleted. Until then, the space of its weights is not freed."""
        folders = prepared.folders(self._prepared)  # first, so that a program that is stored meanwhile keeps its own
        rows = self._database.query("SELECT revision, namespace, name FROM programs")
        current = {row["revision"] for row in rows}
        with self._lock:
            self._last_seen[:] = [{(row["namespace"], row["name"]) for row in rows}]
            for revision in (removed := self._loaded.keys() - current):
                del self._loaded[revision]
        if removed:
            gc.collect()  # A plan's fusion groups refer to each other, and to the weights.
        for folder in (folder for folder in folders if folder.name not in current):
            shutil.rmtree(folder, ignore_errors=True)

    def _stored(self, name: str) -> tuple[str, Any, int, memoryview | None]:
        """The revision, the definition, its size without the weights, and their file."""
        revision, checksum, stored, file, size = self._columns(name, "revision, checksum, definition, file, file_bytes")
        try:
            checksums.require_intact(stored, checksum)
            with storage_errors():
                try:
                    content = file and memoryview(self._tensors.files.content(file, size))
                except FileNotFoundError:
                    if self.revision(name) != revision:
                        return self._stored(name)
                    raise Damaged("the file of its weights is missing") from None
        except Damaged as sign:
            raise Unavailable(f"the program {quote(name)} is damaged ({sign}); PUT or DELETE it") from None
        with row_errors():
            definition = msgpack.decode(stored, TRUSTED)
            definition = weights.joined(definition, content) if content else definition
        return revision, upgrades.upgrade_definition(definition), len(stored), content or None

    def _delete(self, connection: sqlite3.Connection, name: str) -> list[str] | None:
        """The files that the program had, if there was one."""
        key = (self._tensors.namespace, name)
        rows = connection.execute(f"DELETE FROM programs WHERE {_NAMED} RETURNING file", key).fetchall()
        return release(connection, rows) if rows else None

    def _columns(self, name: str, columns: str) -> tuple[Any, ...]:
        sql = f"SELECT {columns} FROM programs WHERE {_NAMED}"
        if not (rows := self._database.query(sql, self._tensors.namespace, name)):
            raise _missing(name)
        return tuple(rows[0])


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no program {quote(name)}; PUT it first")
