"""Reading and loading stored programs. Wherever a name is taken, `name@3` is one of its versions."""

import contextlib
import copy
import shutil
import threading
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from cachetools import LRUCache

from tensorops.ops.cancellation import Mutex
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.pipelines import reached_from
from tensorops.ops.graphs.program_ops import ProgramReader
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.errors import NotFound, TensorOpsError, Unavailable
from tensorops.schemas.inputs import read_input, split_version
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.replies import ProgramEntry, ProgramPorts
from tensorops.schemas.tensors import Input
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import Row, row_errors
from tensorops.service.store.migrations import documents
from tensorops.service.store.programs import prepared, weights
from tensorops.service.store.programs.prepared import LoadedProgram
from tensorops.service.store.storage import Storage
from tensorops.service.store.tensors.residents import PAGE_OF_NAMES, Tensors

NAMED = "owner = $1 AND name = $2"
ENTRIES = """SELECT name, version, revision, digest, created, replaced, entry, weights,
        coalesce(version = current_version, FALSE) AS is_current
    FROM tensorops_programs AS own JOIN tensorops_program_names USING (owner, name) WHERE version > 0"""

_CACHE_BYTES = 512 * MIB
_MOST_WARMED = 8
_IDLE = 60  # seconds after which a model's version that is not current is unloaded
_CURRENT = f"{NAMED} AND version = (SELECT current_version FROM tensorops_program_names WHERE {NAMED})"
_NEWEST = "SELECT max(version) FROM tensorops_programs WHERE owner = own.owner AND name = own.name"
_ALL = """SELECT revision, owner, name, version, expires,
        version < 0 OR version = current_version OR revision IN (SELECT revision FROM tensorops_warm_ups) AS is_needed
    FROM tensorops_programs LEFT JOIN tensorops_program_names USING (owner, name)"""


class Version(NamedTuple):
    program: Program
    revision: str
    number: int


def locate(owner: str, reference: str) -> tuple[str, tuple[Any, ...]]:
    """A condition for its row, and the parameters. A job keeps each pin under the name by which it asked."""
    if owner.startswith("/"):
        return NAMED, (owner, reference)
    name, version = split_version(reference)
    return (f"{NAMED} AND version = $3", (owner, name, version)) if version else (_CURRENT, (owner, name))


def entry_of(row: Row) -> ProgramEntry:
    """Of a row of `ENTRIES`."""
    with row_errors():
        created, replaced = (
            row[column] and datetime.fromtimestamp(row[column], UTC) for column in ("created", "replaced")
        )
        own = {"version": row["version"], "digest": row["digest"], "current": row["is_current"]}
        ports = ProgramPorts.model_validate_json(row["entry"])
        return ProgramEntry(**dict(ports), **own, created_at=created, replaced_at=replaced)


class Programs:
    def __init__(self, tensors: Tensors, folder: Path, engine: Engine) -> None:
        self._tensors, storage = tensors, tensors.storage
        self.storage, self._owner, self._engine = storage, storage.namespace, engine
        self._database, self._prepared = storage.database, folder / prepared.FOLDER
        self._loaded: LRUCache[str, tuple[LoadedProgram, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])
        self._loading: WeakValueDictionary[str, Mutex] = WeakValueDictionary()
        self._last_seen: list[set[tuple[str, str]]] = []  # every program's owner and name, once they are known
        self._lock = threading.Lock()

    def within(self, storage: Storage, owner: str | None = None) -> Self:
        """As `Tensors.within`. What is loaded is kept by revision, which no two versions share."""
        view = copy.copy(self)
        view.storage, view._owner = storage, owner or storage.namespace
        return view

    def check(self, name: str, definition: Any) -> ProgramPorts:
        program = Program(definition, self._engine.limits)
        outputs = program.outputs(self._engine, lambda called: program if called == name else self.get(called).program)
        return ProgramPorts(name=name, inputs=program.inputs(), outputs=outputs)

    def revision(self, name: str) -> str | None:
        """Each version has its own. There is none if the name stands for no version."""
        rows = self._select(name, "revision")
        return rows[0][0] if rows else None

    def exists(self, name: str) -> bool:
        """With any version. While a shared store is away, a name that it did not have a moment before is free."""
        named = (self._owner, split_version(name)[0])
        try:
            return bool(self._database.query(f"SELECT 1 FROM tensorops_programs WHERE {NAMED} AND version > 0", *named))
        except Unavailable:
            if all(named in names for names in self._last_seen):
                raise
            return False

    def entry(self, name: str) -> ProgramEntry:
        where, values = locate(self._owner, name)
        for row in self._database.query(f"{ENTRIES} AND {where}", *values):
            return entry_of(row)
        raise self.missing(name)

    def versions(self, name: str) -> list[ProgramEntry]:
        return [*map(entry_of, self.rows(name))]

    def rows(self, name: str | None = None) -> list[Row]:
        """Those of `ENTRIES`, in order: of all programs, of one, or of one version."""
        values = [each for each in (self._owner, *split_version(name or "")) if each]
        where = ["owner = $1", "name = $2", "version = $3"][: len(values)]
        return self._database.query(f"{ENTRIES} AND {' AND '.join(where)} ORDER BY name, version", *values)

    def page(self, after: str, limit: int, prefix: str = "") -> list[ProgramEntry]:
        """Each one's current version, or else its newest."""
        sql = (
            f"{ENTRIES} AND {PAGE_OF_NAMES} AND version = coalesce(current_version, ({_NEWEST})) ORDER BY name LIMIT $4"
        )
        return [*map(entry_of, self._database.query(sql, self._owner, after, prefix, limit))]

    def row(self, name: str, columns: str) -> Row:
        for row in self._select(name, columns):
            return row
        raise self.missing(name)

    def nbytes(self, name: str) -> int:
        sizes = "SELECT coalesce(sum(bytes), 0) FROM tensorops_blobs AS blobs WHERE blobs.name IN (blob, weights)"
        return int(self.row(name, f"({sizes})")[0])

    def missing(self, reference: str) -> NotFound:
        name, version = split_version(reference)
        kept = listing(rows := [row["version"] for row in self.within(self.storage).rows(name)])
        if not rows:
            return NotFound(f"there is no program {quote(name)}; PUT it first")
        if version:
            return NotFound(f"the program {quote(name)} has no version {version}; it keeps {kept}")
        return NotFound(f"the program {quote(name)} has no current version; activate or name one of those kept: {kept}")

    def find(self, name: str) -> Version | None:
        """If this worker has already parsed it."""
        revision, number = self.row(name, "revision, version")
        loaded = self._used(revision)
        return Version(loaded.program, revision, number) if loaded else None

    def get(self, name: str) -> Version:
        while True:  # If it is removed meanwhile, the name may stand for another.
            revision, number = self.row(name, "revision, version")
            if loaded := self._load(revision):
                return Version(loaded.program, revision, number)

    def definition(self, name: str) -> Any:
        """What was stored. Its large tensors are views of the file of weights."""
        while not (stored := self._read(self.row(name, "*"))):
            pass
        return stored[0]

    def peek(self, revision: str) -> LoadedProgram | None:
        """It does not count as a use."""
        with self._lock:
            entry = self._loaded.get(revision)
        return entry[0] if entry else None

    def is_warm(self, revision: str) -> bool:
        return bool((loaded := self.peek(revision)) and loaded.is_warm)

    def warm_up(self, name: str, revision: str) -> bool:
        """Blocks until this worker runs a version at full speed, also on the shapes of the current one's calls, and
        within the loaded programs that are about to call it.

        Tells whether there was anything to do. A small expression on small tensors is as quick without.
        """
        examples = []
        if current := self.revision(name):
            serving = self.peek(current)
            examples = serving.examples() if serving else prepared.examples_in(self._prepared / current)
        if not (loaded := self._load(revision)):
            return False
        read = ProgramReader(self._read_input, lambda each: (loaded if each == name else self.get(each)).program)
        was_needed = loaded.warm_up(self._engine, examples, read)
        callers = [] if revision == current else self._pipelines()
        callers = [
            each for each in callers if each is not loaded and name in reached_from(each.program.graph, read.find)
        ]
        for caller in callers:
            caller.warm_up(self._engine, (), read, again=True)
        return was_needed or bool(callers)

    def _pipelines(self) -> list[LoadedProgram]:
        """The current versions that call other programs, as far as they are loaded."""
        with self._lock:
            found = {revision: each for revision, (each, _) in self._loaded.items() if each.program.graph.programs}
        rows = self.rows() if found else ()
        return [found[row["revision"]] for row in rows if row["is_current"] and row["revision"] in found]

    def _read_input(self, document: Any) -> Input:
        if type(document) is dict and "ref" in document:
            return self._tensors.within(self.storage.namespace).get(document["ref"]).tensor
        return read_input(document, self._engine.limits)

    def warm_up_anywhere(self, revision: str) -> None:
        """In any namespace."""
        sql = "SELECT owner, name FROM tensorops_programs WHERE revision = $1 AND owner >= '0'"
        for namespace, name in self._database.query(sql, revision):
            self.within(self.storage.within(namespace)).warm_up(name, revision)

    def warm_up_lately_used(self) -> None:
        """Current versions, of any namespace. A program that cannot be loaded gives its error when it is called."""
        used = prepared.lately_used(self._prepared)
        with contextlib.suppress(TensorOpsError):
            rows = self._database.query(_ALL) if used else ()
            current = {row["revision"] for row in rows if row["is_needed"] and row["version"] > 0}
            for revision in [each for each in used if each in current][:_MOST_WARMED]:
                with contextlib.suppress(TensorOpsError):
                    self.warm_up_anywhere(revision)

    def tidy(self) -> bool:
        """Unloads what is removed or idle, and deletes the drafts that a crash has left.

        Tells whether a file of weights now waits for the garbage collector: a plan's fusion groups refer to each other.
        """
        folders = prepared.folders(self._prepared)  # These first, so that a program that is stored meanwhile stays.
        with self._lock:
            loaded = [*self._loaded]
        rows = self._database.query(_ALL)
        stored, needed = {row["revision"] for row in rows}, {row["revision"] for row in rows if row["is_needed"]}
        self._last_seen[:] = [{(row["owner"], row["name"]) for row in rows if row["version"] > 0}]
        freed = [self._unload(revision, is_removed=revision not in stored) for revision in {*loaded} - needed]
        for folder in (folder for folder in folders if folder.name not in stored):
            shutil.rmtree(folder, ignore_errors=True)
        for owner in {row["owner"] for row in rows if row["expires"] and row["expires"] < time.time()}:
            due = ("programs", "owner = $1 AND expires < $2", owner, time.time())
            self.storage.within(owner).write(lambda write: write.delete(*due), frees=True)  # noqa: B023
        return any(freed)

    def _unload(self, revision: str, *, is_removed: bool) -> bool:
        """Tells whether it let go of a file of weights."""
        if not (loaded := self.peek(revision)):
            return False
        if not (is_removed or (loaded.has_weights and time.monotonic() > loaded.used + _IDLE)):
            return False
        with self._lock:
            self._loaded.pop(revision, None)
        return loaded.has_weights

    def _used(self, revision: str) -> LoadedProgram | None:
        if loaded := self.peek(revision):
            loaded.used = time.monotonic()
        return loaded

    def _load(self, revision: str) -> LoadedProgram | None:
        """`None` if it has been removed. Of many callers, one parses it for all."""
        with self._lock:
            loading = self._loading.setdefault(revision, Mutex())
        with loading:
            if loaded := self._used(revision):
                return loaded
            rows = self._database.query(
                "SELECT * FROM tensorops_programs WHERE revision = $1 AND owner = $2", revision, self._owner
            )
            if not (rows and (stored := self._read(rows[0]))):
                return None
            definition, size, content = stored
            loaded = LoadedProgram(definition, content, self._prepared / revision, partial(self._has_room, revision))
            weight = min(size + 4096 * (len(loaded.program.graph.nodes) + 64), _CACHE_BYTES)
            with self._lock:
                self._loaded[revision] = loaded, weight
            return loaded

    def _has_room(self, revision: str, nbytes: int) -> bool:
        """For more prepared weights, which may take what the quota leaves. Those of replaced versions give way."""
        rows = self._database.query("SELECT revision, replaced FROM tensorops_programs WHERE owner = $1", self._owner)
        files = {row[0]: [*(self._prepared / row[0]).glob("*/*")] for row in rows}
        sizes = {each: sum(file.stat().st_size for file in own) for each, own in files.items()}
        room = min(self.storage.room()) - sum(sizes.values())
        for replaced in (row[0] for row in rows if row["replaced"] and row[0] != revision):
            for file in files[replaced] if room < nbytes else ():
                room += file.stat().st_size
                file.unlink()
        return nbytes <= room

    def _read(self, row: Row) -> tuple[Any, int, memoryview | None] | None:
        """The definition, its size without the weights, and their blob. `None` if it has just been removed."""
        blobs = self.storage.blobs
        try:
            stored, content = blobs.body(row), row["weights"] and memoryview(blobs.content(row["weights"]))
        except Damaged as sign:
            sql = "SELECT 1 FROM tensorops_programs WHERE revision = $1 AND owner = $2"
            if not self._database.query(sql, row["revision"], self._owner):
                return None
            raise sign.in_the("program", row["name"]) from sign
        with row_errors():
            definition = msgpack.decode(stored, TRUSTED)
            definition = weights.joined(definition, content) if content else definition
        return documents.upgrade_definition(definition), len(stored), content or None

    def _select(self, name: str, columns: str) -> list[Row]:
        where, values = locate(self._owner, name)
        return self._database.query(f"SELECT {columns} FROM tensorops_programs WHERE {where}", *values)
