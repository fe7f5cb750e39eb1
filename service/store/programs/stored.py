"""Stored programs."""

import contextlib
import copy
import gc
import secrets
import shutil
import threading
from pathlib import Path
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
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import Row, row_errors
from tensorops.service.store.migrations import documents
from tensorops.service.store.programs import prepared, weights
from tensorops.service.store.programs.prepared import LoadedProgram
from tensorops.service.store.storage import Storage, Write
from tensorops.service.store.tensors.residents import PAGE_OF_NAMES

_CACHE_BYTES = 512 * MIB
_MOST_WARMED = 8
_NAMED = "owner = $1 AND name = $2"
_WEIGHT = f"SELECT bytes FROM tensorops_blobs WHERE name IN (SELECT weights FROM tensorops_programs WHERE {_NAMED})"


class Programs:
    def __init__(self, storage: Storage, folder: Path, engine: Engine) -> None:
        self._storage, self._owner, self._engine = storage, storage.namespace, engine
        self._database, self._prepared = storage.database, folder / prepared.FOLDER
        self._loaded: LRUCache[str, tuple[LoadedProgram, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])
        self._last_seen: list[set[tuple[str, str]]] = []  # every program's owner and name, once they are known
        self._lock = threading.Lock()

    def within(self, storage: Storage, owner: str | None = None) -> Self:
        """As `Tensors.within`. What is loaded is kept by revision, which no two programs share."""
        view = copy.copy(self)
        view._storage, view._owner = storage, owner or storage.namespace
        return view

    def check(self, name: str, definition: Any) -> ProgramEntry:
        program = Program(definition, self._engine.limits)
        outputs = program.outputs(self._engine, lambda called: program if called == name else self.load(called)[0])
        return ProgramEntry(name=name, inputs=program.inputs(), outputs=outputs)

    def put(self, entry: ProgramEntry, definition: Any) -> None:
        self.keep(entry.name, documents.stamp(definition), entry.model_dump_json(), overdraft=0)

    def keep(self, name: str, definition: Any, entry: str, overdraft: int | None) -> None:
        """Stores a definition as it is."""
        (rest, pieces), storage = weights.split(definition), self._storage
        if (size := sum(map(len, pieces))) and overdraft is not None:
            # A model's tensors may share their bytes, so a small file can come to any size.
            storage.require_room(size - sum(row[0] for row in self._database.query(_WEIGHT, self._owner, name)))

        def replace(write: Write) -> None:
            self._delete(write, name)
            write.insert("programs", row)
            check_cancelled()

        with contextlib.ExitStack() as blobs, self._database.holding(storage.namespace, [f"program/{name}"], ()):
            row: dict[str, Any] = {
                "owner": self._owner,
                "name": name,
                "revision": secrets.token_hex(16),
                "entry": entry,
            }
            row |= storage.blobs.new_body([msgpack.encode_to_keep(rest)], blobs)
            row["weights"] = storage.blobs.new_body(pieces, blobs, largest=0)["blob"]
            storage.blobs.persist([row["blob"], row["weights"]])
            storage.write(replace, overdraft=overdraft)

    def delete(self, name: str) -> None:
        if not self._storage.write(lambda write: self._delete(write, name), frees=True):
            raise _missing(name)
        with contextlib.suppress(StorageFull, Unavailable):  # Tidying tries again.
            self._database.reclaim()

    def revision(self, name: str) -> str | None:
        """It is new at every PUT. There is none if no program has the name."""
        rows = self._database.query(f"SELECT revision FROM tensorops_programs WHERE {_NAMED}", self._owner, name)
        return rows[0][0] if rows else None

    def exists(self, name: str) -> bool:
        """While a shared store is away, a name that it did not have a moment before counts as free."""
        try:
            return self.revision(name) is not None
        except Unavailable:
            if all((self._owner, name) in names for names in self._last_seen):
                raise
            return False

    def entry(self, name: str) -> ProgramEntry:
        with row_errors():
            return ProgramEntry.model_validate_json(self._columns(name, "entry")[0])

    def page(self, after: str, limit: int, prefix: str = "") -> list[ProgramEntry]:
        sql = f"SELECT entry FROM tensorops_programs WHERE {PAGE_OF_NAMES} ORDER BY name LIMIT $4"
        rows = self._database.query(sql, self._owner, after, prefix, limit)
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
        self._load(name)[0].warm_up(self._engine, lambda called: self.load(called)[0])

    def warm_up_lately_used(self) -> None:
        """Of any namespace. A program that cannot be loaded gives its error when it is called."""
        for revision in prepared.lately_used(self._prepared)[:_MOST_WARMED]:
            with contextlib.suppress(TensorOpsError):
                sql = "SELECT owner, name FROM tensorops_programs WHERE revision = $1 AND owner NOT LIKE '/%'"
                for namespace, name in self._database.query(sql, revision):
                    self.within(self._storage.within(namespace)).warm_up(name)

    def _load(self, name: str) -> tuple[LoadedProgram, str]:
        (revision,) = self._columns(name, "revision")
        with self._lock:
            if entry := self._loaded.get(revision):
                return entry[0], revision
        revision, definition, size, content = self._stored(name)
        loaded = LoadedProgram(definition, content, self._prepared / revision, self._has_room)
        weight = min(size + 4096 * (len(loaded.program.graph.nodes) + 64), _CACHE_BYTES)
        with self._lock:
            return self._loaded.setdefault(revision, (loaded, weight))[0], revision

    def definition(self, name: str) -> Any:
        """What `put` was given. Its large tensors are views of the file of weights."""
        return self._stored(name)[1]

    def forget_removed(self) -> None:
        """Drop what has been replaced or deleted. Until then, the space of its weights is not freed."""
        folders = prepared.folders(self._prepared)  # first, so that a program that is stored meanwhile keeps its own
        rows = self._database.query("SELECT revision, owner, name FROM tensorops_programs")
        current = {row["revision"] for row in rows}
        with self._lock:
            self._last_seen[:] = [{(row["owner"], row["name"]) for row in rows}]
            for revision in (removed := self._loaded.keys() - current):
                del self._loaded[revision]
        if removed:
            gc.collect()  # A plan's fusion groups refer to each other, and to the weights.
        for folder in (folder for folder in folders if folder.name not in current):
            shutil.rmtree(folder, ignore_errors=True)

    def _has_room(self, nbytes: int) -> bool:
        """For more prepared weights, which may take what the namespace's quota leaves."""
        revisions = self._database.query("SELECT revision FROM tensorops_programs WHERE owner = $1", self._owner)
        files = (file for (revision,) in revisions for file in (self._prepared / revision).glob("*/*"))
        return nbytes + sum(file.stat().st_size for file in files) <= min(self._storage.room())

    def _stored(self, name: str) -> tuple[str, Any, int, memoryview | None]:
        """The revision, the definition, its size without the weights, and their blob."""
        row, blobs = self._columns(name, "*"), self._storage.blobs
        try:
            stored, content = blobs.body(row), row["weights"] and memoryview(blobs.content(row["weights"]))
        except Damaged as sign:
            if self.revision(name) != row["revision"]:
                return self._stored(name)
            raise sign.in_the("program", name) from sign
        with row_errors():
            definition = msgpack.decode(stored, TRUSTED)
            definition = weights.joined(definition, content) if content else definition
        return row["revision"], documents.upgrade_definition(definition), len(stored), content or None

    def _delete(self, write: Write, name: str) -> list[Row]:
        return write.delete("programs", _NAMED, self._owner, name)

    def _columns(self, name: str, columns: str) -> Row:
        for row in self._database.query(f"SELECT {columns} FROM tensorops_programs WHERE {_NAMED}", self._owner, name):
            return row
        raise _missing(name)


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no program {quote(name)}; PUT it first")
