"""Stored programs."""

import contextlib
import secrets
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
from tensorops.service.store.database import row_errors
from tensorops.service.store.tensors import Tensors, counted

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
        stored = msgpack.encode_to_keep(definition)
        checkpoint()
        with self._database.transaction() as connection:
            replaced = connection.execute("SELECT length(definition) FROM programs WHERE name = ?", (name,)).fetchone()
            if (growth := counted(len(stored)) - counted(replaced[0] if replaced else 0)) > 0:
                self._tensors.enforce_quota(growth)
            row = (name, secrets.token_hex(16), entry.model_dump_json(), stored)
            connection.execute("INSERT OR REPLACE INTO programs VALUES (?, ?, ?, ?)", row)
        return entry

    def delete(self, name: str) -> None:
        delete = "DELETE FROM programs WHERE name = ?"
        if not self._database.delete(lambda connection: connection.execute(delete, (name,)).rowcount):
            raise _missing(name)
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
        revision, stored = self._columns(name, "revision, definition")
        with row_errors():
            definition = msgpack.decode(stored, TRUSTED)
        program = Program(definition, TRUSTED)
        weight = min(len(stored) + 4096 * (len(program.graph.nodes) + 64), _CACHE_BYTES)
        with self._lock:
            self._loaded[revision] = (program, weight)
        return program, revision

    def _columns(self, name: str, columns: str) -> tuple[Any, ...]:
        if not (rows := self._database.query(f"SELECT {columns} FROM programs WHERE name = ?", name)):
            raise _missing(name)
        return tuple(rows[0])


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no program {quote(name)}; PUT it first")
