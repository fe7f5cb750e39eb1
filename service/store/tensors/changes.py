"""Changing resident tensors, so that no update is lost or repeated.

A change runs under the locks of the names that it reads and writes. A whole new version goes to a new blob, which is
synced or uploaded. Then one transaction moves the name to it, or adds a patch, and records the reply under the
idempotency key. Only then is the caller answered.
"""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from tensorops.ops import cancellation
from tensorops.ops.cancellation import Abandoned
from tensorops.ops.files import read_or_map
from tensorops.schemas.errors import Conflict, NotFound, StorageFull
from tensorops.schemas.limits import KIB
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import raw_bytes
from tensorops.service.store import replies
from tensorops.service.store.blobs.local import NewBlob
from tensorops.service.store.database.base import DuplicateKey
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.replies import Answer, IdempotencyKey
from tensorops.service.store.storage import OVERDRAFT, Write
from tensorops.service.store.tensors.contents import Stored
from tensorops.service.store.tensors.patches import Patch
from tensorops.service.store.tensors.residents import Tensors
from tensorops.service.store.tensors.transactions import Committed, Transaction, Version

_SMALL_REPLY = KIB


class CancelToken(cancellation.Event):
    """Lets the caller withdraw a change, up to the moment at which it is committed."""

    lock, is_committing = threading.Lock(), False

    def withdraw(self) -> bool:
        """Returns false if it is too late."""
        with self.lock:
            if not self.is_committing:
                self.set()
            return self.is_set()

    @contextmanager
    def applying(self) -> Iterator[None]:
        """Within this, a withdrawal stops the work at its next check."""
        token = cancellation.abandoned.set(self)
        try:
            cancellation.check_cancelled()
            yield
        finally:
            cancellation.abandoned.reset(token)


class Change(NamedTuple):
    names: frozenset[str]
    """The tensors that it writes."""
    apply: Callable[[Transaction], Answer]
    """It may be called more than once, so it has no effect but on the transaction."""
    key: IdempotencyKey | None = None
    reads: frozenset[str] = frozenset()
    """Other tensors that it reads. They are locked from when it is applied until it is committed."""
    is_slow: bool = False
    """Whether applying it may take much longer than writing its results."""
    cancel_token: CancelToken | None = None


class _Withdrawn(Abandoned):
    """A change was withdrawn after it had been applied, so the rest of its group is applied again."""


def commit(tensors: Tensors, changes: Sequence[Change], *, may_patch: bool = True) -> list[Answer | Exception]:
    """Applies changes in order, and commits together those that succeed."""
    written = {name for change in changes for name in change.names}
    read = {name for change in changes for name in change.reads}
    storage, new_blobs = tensors.storage, ExitStack()
    group = _Group(Committed(tensors, may_patch=may_patch), new_blobs)
    try:
        with storage_errors(), storage.database.holding(storage.namespace, written, read), new_blobs:
            outcomes = [group.add(change) for change in changes]
            group.commit()
            return outcomes
    except _Withdrawn:
        pass
    except (StorageFull, NotFound, DuplicateKey) as error:
        group.set_committing(False)
        if len(changes) > 1:  # One change's failure is not the others'.
            return [outcome for change in changes for outcome in commit(tensors, [change])]
        # Requests with one key and different names share no lock, so the database tells them apart.
        if isinstance(error, DuplicateKey):
            return [Conflict("this Idempotency-Key is in use by another request")]
        # The quota may have room for the tensor, though not for its log as well.
        if isinstance(error, NotFound) or not group.has_filled_its_log():
            return [error]
        may_patch = False
    except Exception as error:
        return [error] * len(changes)
    return commit(tensors, changes, may_patch=may_patch)


class _Record(NamedTuple):
    key: IdempotencyKey
    answer: Answer
    body: dict[str, Any]


class _Group:
    def __init__(self, committed: Committed, new_blobs: ExitStack) -> None:
        self.tensors, self.storage = committed.tensors, committed.tensors.storage
        self.committed, self.new_blobs = committed, new_blobs
        self.versions: dict[str, Version] = {}
        self.records: dict[str, _Record] = {}
        self.tokens: list[CancelToken] = []

    def add(self, change: Change) -> Answer | Exception:
        key = change.key
        try:
            if key and (earlier := self.records.get(key.text)):
                key.require_same(earlier.key.fingerprint)
                self.tokens += filter(None, [change.cancel_token])
                return earlier.answer
            if key and (answer := replies.recorded(self.storage, key)):
                return answer
            transaction = Transaction(self.committed, self.versions, self._create)
            with change.cancel_token.applying() if change.cancel_token else nullcontext():
                answer = change.apply(transaction)
                record = self._record(key, answer) if key else None
        except Exception as error:
            return error
        self.versions = transaction.versions
        self.tokens += filter(None, [change.cancel_token])
        if record:
            self.records[record.key.text] = record
        return record.answer if record else answer

    def commit(self) -> None:
        if not self.versions and not self.records:
            return
        storage, kept = self.storage, [each.resident for each in self.versions.values() if not each.is_deleted]
        sizes = (
            record.body["blob"].size if record.body["blob"] else len(record.body["body"])
            for record in self.records.values()
        )
        growth = sum(size for size in sizes if size > _SMALL_REPLY) + sum(each.tensor.nbytes for each in kept)
        growth -= sum(map(self.committed.nbytes, self.versions))
        if storage.blobs.is_remote:
            storage.require_room(growth)
        versions = [*map(self._with_blob, self.versions.values())]
        bodies = {patch: self._body(patch.encode()) for version in versions for patch in version.patches}
        rows = [replies.row_of(storage, *record) for record in self.records.values()]
        storage.blobs.persist([*(each.blob for each in versions), *(row["blob"] for row in (*bodies.values(), *rows))])

        def write_rows(write: Write) -> None:
            self.set_committing(False)
            for version in versions:
                self._move(write, version, bodies)
            write.insert("replies", *rows)
            write.settle_blobs()
            self.set_committing(True)

        storage.write(write_rows, overdraft=(0 if growth > 0 else OVERDRAFT) if kept else None, frees=not kept)
        for resident, _, patches, _ in versions:
            if patches and resident.stored:
                self.tensors.contents.remember(resident.stored.blob, resident.version - len(patches), patches)

    def set_committing(self, is_committing: bool) -> None:
        with CancelToken.lock:
            if is_committing and any(token.is_set() for token in self.tokens):
                raise _Withdrawn
            for token in self.tokens:
                token.is_committing = is_committing

    def has_filled_its_log(self) -> bool:
        """Whether the quota would have room if the tensors that it patches were written anew instead."""
        patched = [each.resident for each in self.versions.values() if each.patches and each.resident.stored]
        growth = sum(each.tensor.nbytes - self.committed.nbytes(each.name) for each in patched)
        logs = sum(each.stored.log for each in patched if each.stored)
        return bool(patched) and growth < min(self.storage.room()) + logs + OVERDRAFT * (not growth)

    def _move(self, write: Write, pending: Version, bodies: Mapping[Patch, dict[str, Any]]) -> None:
        """Takes a name to its new version, or to nothing."""
        (name, version, tensor, _, stored), owner = pending.resident, self.tensors.owner
        if pending.blob or pending.is_deleted:
            write.delete("tensors", "owner = $1 AND name = $2", owner, name)
        if pending.is_deleted:
            write.retire(version)
            return
        assert stored
        if pending.blob:
            write.insert("tensors", pending.resident.row(owner) | {"blob": pending.blob})
        else:  # A checkpoint may have changed the other columns since they were read.
            update = """UPDATE tensorops_tensors SET version = $3, shape = $4, bytes = $5, log = log + $6
                WHERE owner = $1 AND name = $2 RETURNING 1"""
            weight = sum(patch.weight for patch in pending.patches)
            if not write.query(update, owner, name, version, json.dumps(tensor.shape), tensor.nbytes, weight):
                raise NotFound(f"the resident tensor {quote(name)} has just expired")
        numbered = enumerate(pending.patches, version - len(pending.patches) + 1)
        write.insert("patches", *({"base": stored.blob, "version": n, **bodies[patch]} for n, patch in numbered))

    def _create(self, size: int) -> NewBlob:
        return self.new_blobs.enter_context(self.storage.blobs.create(size))

    def _body(self, parts: Any) -> dict[str, Any]:
        return self.storage.blobs.new_body([parts] if isinstance(parts, bytes) else parts, self.new_blobs)

    def _with_blob(self, pending: Version) -> Version:
        resident = pending.resident
        if pending.is_deleted or resident.stored:
            return pending
        (blob := self._create(resident.tensor.nbytes)).write([raw_bytes(resident.tensor.values)])
        return Version(resident._replace(stored=Stored.whole(blob.name, resident.version, blob.size)), blob)

    def _record(self, key: IdempotencyKey, answer: Answer) -> _Record:
        body = self._body(answer.content)
        return _Record(
            key, answer._replace(content=[read_or_map(body["blob"].path)] if body["blob"] else body["body"]), body
        )
