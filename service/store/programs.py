"""Stored programs."""

import contextlib
import secrets
import sqlite3
import threading
from typing import Any

from cachetools import LRUCache

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.engine import Engine
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.errors import NotFound, StorageFull, Unavailable
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import ProgramEntry
from tensorops.service.store import weights
from tensorops.service.store.database import row_errors, storage_errors
from tensorops.service.store.tensors import Tensors

_CACHE_BYTES = 512 * MIB


class Programs:
    def __init__(self, tensors: Tensors, engine: Engine) -> None:
        """Programs share the database and the quota of `tensors`."""
        self._tensors, self._database, self._engine = tensors, tensors.database, engine
        self._loaded: LRUCache[str, tuple[Program, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])
        self._lock = threading.Lock()

    def put(self, name: str, definition: Any) -> ProgramEntry:
        program = Program(definition, self._engine.limits)
        entry = ProgramEntry(name=name, inputs=program.inputs(), outputs=program.outputs(self._engine))
        rest, pieces = weights.split(definition)
        stored, size, files = msgpack.encode_to_keep(rest), sum(map(len, pieces)), self._tensors.files
        if size > self._tensors.quota:  # A model's tensors may share their bytes, so a small file can come to this.
            self._tensors.enforce_quota(size)
        with files.create(size) if pieces else contextlib.nullcontext() as file:
            if file:
                file.write(pieces)
            if file and self._database.sync:
                files.sync([file])
            checkpoint()
            with self._database.transaction() as connection:
                used = self._tensors.used_bytes()
                replaced = _delete(connection, name)
                row = (name, secrets.token_hex(16), entry.model_dump_json(), stored)
                connection.execute("INSERT INTO programs VALUES (?, ?, ?, ?)", row)
                if file:
                    connection.execute("INSERT INTO weights VALUES (?, ?, ?)", (name, size, file.path.name))
                if self._tensors.used_bytes() > used:
                    self._tensors.enforce_quota()
            if file:
                file.kept = True
        self._remove(replaced or [])
        return entry

    def delete(self, name: str) -> None:
        if (deleted := self._database.delete(lambda connection: _delete(connection, name))) is None:
            raise _missing(name)
        self._remove(deleted)
        with contextlib.suppress(StorageFull, Unavailable):  # Tidying tries again.
            self._database.reclaim()

    def revision(self, name: str) -> str | None:
        """It is new at every PUT. There is none if no program has the name."""
        rows = self._database.query("SELECT revision FROM programs WHERE name = ?", name)
        return rows[0][0] if rows else None

    def entry(self, name: str) -> ProgramEntry:
        with row_errors():
            return ProgramEntry.model_validate_json(self._columns(name, "entry")[0])

    def page(self, after: str, limit: int) -> list[ProgramEntry]:
        rows = self._database.query("SELECT entry FROM programs WHERE name > ? ORDER BY name LIMIT ?", after, limit)
        with row_errors():
            return [ProgramEntry.model_validate_json(row["entry"]) for row in rows]

    def loaded(self, name: str) -> tuple[Program, str] | None:
        """The program and its revision, if this worker has already parsed it."""
        (revision,) = self._columns(name, "revision")
        with self._lock:
            entry = self._loaded.get(revision)
        return (entry[0], revision) if entry else None

    def load(self, name: str) -> tuple[Program, str]:
        with storage_errors(), self._database.locked("commit"):  # A file is removed only after a commit.
            revision, stored = self._columns(name, "revision, definition")
            content = self._weights(name)
        with row_errors():
            definition = msgpack.decode(stored, TRUSTED)
            definition = weights.joined(definition, content) if content else definition
        program = Program(definition, TRUSTED)
        weight = min(len(stored) + 4096 * (len(program.graph.nodes) + 64), _CACHE_BYTES)
        with self._lock:
            self._loaded[revision] = (program, weight)
        return program, revision

    def definition(self, name: str) -> Any:
        """What `put` was given. Its large tensors are views of the file of weights."""
        with storage_errors(), self._database.locked("commit"):  # A file is removed only after a commit.
            (stored,) = self._columns(name, "definition")
            content = self._weights(name)
        with row_errors():
            definition = msgpack.decode(stored, TRUSTED)
            return weights.joined(definition, content) if content else definition

    def forget_removed(self) -> None:
        """Drop what has been replaced or deleted. Until then, the space of its weights is not freed."""
        current = {row["revision"] for row in self._database.query("SELECT revision FROM programs")}
        with self._lock:
            for revision in self._loaded.keys() - current:
                del self._loaded[revision]

    def _remove(self, files: list[str]) -> None:
        for file in files:
            self._tensors.files.remove(file)

    def _weights(self, name: str) -> memoryview | None:
        for size, file in self._database.query("SELECT bytes, file FROM weights WHERE program = ?", name):
            with contextlib.suppress(FileNotFoundError):
                if len(content := self._tensors.files.content(file)) == size:
                    return memoryview(content)
            raise Unavailable(f"the file of the weights of the program {quote(name)} is damaged; PUT or DELETE it")
        return None

    def _columns(self, name: str, columns: str) -> tuple[Any, ...]:
        if not (rows := self._database.query(f"SELECT {columns} FROM programs WHERE name = ?", name)):
            raise _missing(name)
        return tuple(rows[0])


def _delete(connection: sqlite3.Connection, name: str) -> list[str] | None:
    """The files that the program had, if there was one."""
    files = [row["file"] for row in connection.execute("DELETE FROM weights WHERE program = ? RETURNING file", (name,))]
    return files if connection.execute("DELETE FROM programs WHERE name = ?", (name,)).rowcount else None


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no program {quote(name)}; PUT it first")
