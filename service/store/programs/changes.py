"""Storing, activating and deleting a program's versions.

A new version is first a draft: a row with a negative number, which only a warm-up loads. Its commit numbers it,
so a model that is refused, or whose caller leaves, uses none, and takes no other version's place.
"""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

from tensorops.ops.cancellation import Abandoned, check_cancelled, within
from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.errors import Conflict, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.inputs import HIGHEST_VERSION, split_version
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import ProgramEntry, ProgramPorts
from tensorops.service.settings import Settings
from tensorops.service.store import replies
from tensorops.service.store.database.base import DuplicateKey, Row
from tensorops.service.store.migrations import documents
from tensorops.service.store.programs import weights
from tensorops.service.store.programs.peers import Peers
from tensorops.service.store.programs.stored import ENTRIES, NAMED, Programs, entry_of, locate
from tensorops.service.store.replies import Answer, IdempotencyKey
from tensorops.service.store.storage import FREEABLE, OVERDRAFT, Storage, Write

log = logging.getLogger("tensorops.programs")

_BRIEFLY = 1  # seconds for discarding a draft, which would otherwise expire
NUMBERS = f"SELECT current_version, highest_version FROM tensorops_program_names WHERE {NAMED}"


class Draft(NamedTuple):
    """A definition in the form in which it is stored."""

    ports: str
    body: bytes
    weights: list[Buffer]
    digest: str

    @classmethod
    def of(cls, ports: ProgramPorts, definition: Any, digest: str) -> "Draft":
        """`digest` is the SHA-256 of what was uploaded."""
        rest, pieces = weights.split(documents.stamp(definition))
        return cls(ports.model_dump_json(), msgpack.encode_to_keep(rest), pieces, f"sha256:{digest}")

    @classmethod
    def as_it_is(cls, definition: Any) -> "Draft":
        """From an earlier format. Its upload is gone, so the digest is of what is stored."""
        rest, pieces = weights.split(definition)
        digest = hashlib.sha256(body := msgpack.encode_to_keep(rest))
        for piece in pieces:
            digest.update(piece)
        return cls("", body, pieces, f"sha256:{digest.hexdigest()}")

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(map(len, self.weights))

    def insert(self, storage: Storage, columns: Mapping[str, Any], **options: Any) -> None:
        """`options` are those of `Storage.write`."""
        with ExitStack() as blobs:
            row = {**columns, "entry": self.ports, "digest": self.digest, "created": time.time()}
            row |= storage.blobs.new_body([self.body], blobs)
            row["weights"] = storage.blobs.new_body(self.weights, blobs, largest=0)["blob"]
            storage.blobs.persist([row["blob"], row["weights"]])
            storage.write(lambda write: write.insert("programs", row), **options)


class Current(NamedTuple):
    version: int


class Change:
    """One request's change to the program, or the version, that `reference` names. Every method blocks."""

    def __init__(
        self,
        programs: Programs,
        reference: str,
        settings: Settings,
        peers: Peers | None = None,
        require: Callable[[str, Current | None], None] = lambda name, current: None,
        key: IdempotencyKey | None = None,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        """`require` raises unless the request's conditions hold. `origin` says in the log who asked."""
        self._programs, self._storage, self._reference = programs, programs.storage, reference
        self._settings, self._peers, self._require, self._key = settings, peers, require, key
        self._origin = origin or {"namespace": self._storage.namespace}
        self._name, self._version = split_version(reference)
        self._named = (self._storage.namespace, self._name)

    def put(self, draft: Draft, *, activates: bool = True) -> ProgramEntry:
        """A version that is put again under its own number, with the same content, stays as it is."""
        if earlier := self._recorded():
            return earlier
        current, highest = self._numbers()
        for kept in self._programs.versions(self._reference) if self._version else ():
            if kept.digest == draft.digest:
                return self.activate() if activates else kept
        self._next_number(highest)
        # The version that it replaces can give way only afterwards, so until then both may be there.
        sql = f"SELECT bytes FROM ({FREEABLE}) AS freeable WHERE name = $2 AND version = $3"
        lent = sum(int(row[0]) for row in self._query(sql, current)) if activates and current else 0
        self._storage.require_room(draft.nbytes, lent)
        revision, expires = secrets.token_hex(16), time.time() + self._settings.deadline_for_rollout(draft.nbytes)
        columns = {"owner": self._named[0], "name": self._name, "version": -1 - secrets.randbits(62)}
        try:
            columns |= {"revision": revision, "expires": expires + _BRIEFLY}
            draft.insert(self._storage, columns, overdraft=lent, is_durable=False)  # Its commit makes it durable.
            if activates:
                self._warm_up(revision, draft.nbytes)
            entry = self._commit(revision, activates=activates, lent=lent)
        finally:
            with suppress(TensorOpsError, Abandoned):
                within(_BRIEFLY, self._discard, revision)
        with suppress(TensorOpsError, Abandoned):  # The next write would see to it.
            if lent:
                self._storage.give_way(-min(self._storage.room()), in_part=True)
        return entry

    def activate(self) -> ProgramEntry:
        if earlier := self._recorded():
            return earlier
        self._numbers()
        revision = self._programs.row(self._reference, "revision")[0]
        self._warm_up(revision, self._programs.nbytes(self._reference))
        return self._commit(revision, activates=True)

    def delete(self) -> None:
        """Of a name, all versions go. Its highest number stays, so that none is used again."""

        def delete(write: Write) -> list[Row]:
            if self._version:
                where, values = locate(self._named[0], self._reference)
                return write.delete("programs", where, *values)
            write.query(f"UPDATE tensorops_program_names SET current_version = NULL WHERE {NAMED}", *self._named)
            return write.delete("programs", f"{NAMED} AND version > 0", *self._named)

        with self._locked():
            if (current := self._numbers()[0]) and current == self._version:
                raise Conflict(
                    f"version {current} of {quote(self._name)} is the current one; "
                    "activate another first, or leave out the version to delete them all"
                )
            if not (deleted := self._storage.write(delete, frees=True)):
                raise self._programs.missing(self._reference)
        for row in deleted:
            self._log("deleted", row["version"])
        with suppress(StorageFull, Unavailable):  # Tidying tries again.
            self._storage.database.reclaim()

    def _warm_up(self, revision: str, nbytes: int) -> None:
        """Here first, so that the other workers of this node find its kernels and its packed weights on disk."""
        if self._programs.warm_up(self._name, revision) and self._peers:
            self._peers.ask_to_warm_up(revision, self._settings.deadline_for(nbytes) / 2)

    def _commit(self, revision: str, *, activates: bool, lent: int = 0) -> ProgramEntry:
        def commit(write: Write) -> tuple[ProgramEntry, list[Row]]:
            if activates and current:
                sql = f"UPDATE tensorops_programs SET replaced = $4 WHERE {NAMED} AND version = $3"
                write.query(sql, *self._named, current, time.time())
            sql = f"""UPDATE tensorops_programs SET version = $4, replaced = NULL, expires = NULL
                WHERE {NAMED} AND revision = $3 RETURNING 1"""
            if not write.query(sql, *self._named, revision, version):
                raise gone
            set_numbers(write, *self._named, version if activates else current, max(version, highest))
            dropped = self._drop_surplus(write, version, version if activates else current)
            entry = entry_of(write.query(f"{ENTRIES} AND {NAMED} AND version = $3", *self._named, version)[0])
            if key:
                body = self._storage.blobs.new_body([text := entry.model_dump_json().encode()], ExitStack(), len(text))
                write.insert("replies", replies.row_of(self._storage, key, Answer(200, {}, b""), body))
            check_cancelled()
            return entry, dropped

        gone = Conflict(f"that version of {quote(self._name)} was removed while it was warmed up; PUT it again")
        with self._locked():
            if earlier := self._recorded():
                return earlier
            current, highest = self._numbers()
            if not (
                found := self._query(
                    f"SELECT version FROM tensorops_programs WHERE {NAMED} AND revision = $3", revision
                )
            ):
                raise gone
            version = self._next_number(highest) if (is_new := found[0][0] < 0) else found[0][0]
            # A rollback never fails for the quota. Repeating one does no harm, so its reply may go unrecorded.
            key = self._key if is_new or min(self._storage.room()) > -OVERDRAFT else None
            try:
                entry, dropped = self._storage.write(
                    commit, overdraft=OVERDRAFT + lent if is_new else None, frees=not is_new
                )
            except DuplicateKey:  # Requests with one key and different names share no lock.
                raise Conflict("this Idempotency-Key is in use by another request") from None
        if is_new:
            self._log("stored", version, digest=entry.digest)
        if activates and version != current:
            self._log("activated", version, digest=entry.digest, replaces=current)
        for row in dropped:
            self._log("dropped", row["version"])
        return entry

    def _drop_surplus(self, write: Write, committed: int, current: int | None) -> list[Row]:
        """Besides the newest, the one that served last is kept, since a rollback goes to that."""
        sql = f"SELECT version, replaced FROM tensorops_programs WHERE {NAMED} AND version > 0 ORDER BY version DESC"
        others = [row for row in write.query(sql, *self._named) if row["version"] != current]
        served = sorted((row for row in others if row["replaced"]), key=lambda row: row["replaced"])
        count = self._settings.kept_versions
        kept = {committed, *(row["version"] for row in served[-1:] if count)}
        surplus = [row["version"] for row in others[count:] if row["version"] not in kept]
        where = f"{NAMED} AND version = $3"
        return [row for version in surplus for row in write.delete("programs", where, *self._named, version)]

    def _discard(self, revision: str) -> None:
        where = f"{NAMED} AND version < 0 AND revision = $3"
        if self._query(f"SELECT 1 FROM tensorops_programs WHERE {where}", revision):
            self._storage.write(lambda write: write.delete("programs", where, *self._named, revision), frees=True)

    def _numbers(self) -> tuple[int | None, int]:
        """The current version and the highest so far, if the request's conditions hold."""
        current, highest = next(iter(self._query(NUMBERS)), (None, 0))
        self._require(self._name, Current(current) if current else None)
        return current, highest

    def _next_number(self, highest: int) -> int:
        if not highest < (version := self._version or highest + 1) <= HIGHEST_VERSION:
            raise Conflict(
                f"{quote(self._name)} has had versions up to {highest}, and a number is never used again; "
                "give a higher one, or another name"
            )
        return version

    def _recorded(self) -> ProgramEntry | None:
        answer = replies.recorded(self._storage, self._key) if self._key else None
        return ProgramEntry.model_validate_json(answer.content) if answer and type(answer.content) is bytes else None

    def _locked(self) -> AbstractContextManager[None]:
        return self._storage.database.holding(self._storage.namespace, [f"program/{self._name}"], ())

    def _query(self, sql: str, *values: Any) -> list[Row]:
        """Its first two parameters are the owner and the name."""
        return self._storage.database.query(sql, *self._named, *values)

    def _log(self, change: str, version: int, **fields: Any) -> None:
        log.info(
            "program", extra={"change": change, "program": self._name, "version": version, **fields, **self._origin}
        )


def set_numbers(write: Write, owner: str, name: str, current: int | None, highest: int) -> None:
    write.delete("program_names", NAMED, owner, name)
    row = {"owner": owner, "name": name, "current_version": current, "highest_version": highest}
    write.insert("program_names", row)
