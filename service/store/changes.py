"""Changing resident tensors, so that no update is lost or repeated.

A change runs under the locks of the names that it reads and writes. A whole new version goes to a new file, which
is synced. Then one transaction moves the name to it, or adds a patch, and records the reply under the idempotency key.
Only then is the caller answered.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from tensorops.ops import cancellation
from tensorops.schemas.codecs import Buffer, Encoded
from tensorops.schemas.errors import Conflict, NotFound, StorageFull, Unavailable
from tensorops.schemas.limits import KIB
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import raw_bytes
from tensorops.service.store import checksums
from tensorops.service.store.checksums import Damaged
from tensorops.service.store.contents import Stored
from tensorops.service.store.database import DuplicateKey, row_errors, storage_errors
from tensorops.service.store.files import NewFile, read_or_map, release
from tensorops.service.store.patches import Patch
from tensorops.service.store.tensors import Tensors, counted, retire
from tensorops.service.store.transactions import Committed, Version
from tensorops.service.store.transactions import Transaction as Transaction

KEY_LIFETIME = 25 * 3600

_LARGEST_IN_ROW = 64 * KIB


class IdempotencyKey(NamedTuple):
    """An idempotency key, and a digest of the request that came with it."""

    text: str
    fingerprint: bytes

    def require_same(self, fingerprint: bytes) -> None:
        if fingerprint != self.fingerprint:
            raise Conflict("this Idempotency-Key was used for a different request; use a new key for each")


class Answer(NamedTuple):
    """The reply to a change, in the form in which it is recorded under an idempotency key."""

    status: int
    headers: dict[str, str]
    content: Encoded


class CancelToken:
    """Lets the caller withdraw a change, up to the moment at which its commit starts."""

    def __init__(self) -> None:
        self._withdrawn, self._is_committing = cancellation.Event(), False
        self._lock = threading.Lock()

    def withdraw(self) -> bool:
        """Returns false if the commit has started."""
        with self._lock:
            if not self._is_committing:
                self._withdrawn.set()
            return not self._is_committing

    @contextmanager
    def applying(self) -> Iterator[None]:
        """Within this, a withdrawal stops the work at its next check. After it, there can be none."""
        token = cancellation.abandoned.set(self._withdrawn)
        try:
            cancellation.check_cancelled()
            yield
            with self._lock:
                cancellation.check_cancelled()
                self._is_committing = True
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


def is_recorded(tensors: Tensors, key: str) -> bool:
    return bool(tensors.database.query("SELECT 1 FROM replies WHERE namespace = ? AND key = ?", tensors.namespace, key))


def recorded(tensors: Tensors, key: IdempotencyKey) -> Answer | None:
    """The reply that the first request with this key got."""
    rows = tensors.database.query("SELECT * FROM replies WHERE namespace = ? AND key = ?", tensors.namespace, key.text)
    if not rows:
        return None
    (row,) = rows
    key.require_same(row["fingerprint"])
    try:
        with storage_errors():
            body = tensors.files.body(row)
    except Damaged:
        raise Unavailable("the request with this Idempotency-Key took effect, but its reply is damaged") from None
    content = body if row["file"] is None and isinstance(body, bytes) else [body]
    with row_errors():
        return Answer(row["status"], json.loads(row["headers"]), content)


def reserve_key(tensors: Tensors, key: IdempotencyKey) -> None:
    """Take a key for a request whose reply is kept elsewhere, so that no change to a tensor can use it."""
    (outcome,) = commit(tensors, [Change(frozenset(), lambda transaction: Answer(202, {}, b""), key)])
    if isinstance(outcome, Exception) and not recorded(tensors, key):  # The same request may have been quicker.
        raise outcome


def commit(tensors: Tensors, changes: Sequence[Change]) -> list[Answer | Exception]:
    """Apply changes in order, and commit together those that succeed."""
    written = [f"{tensors.namespace}/{name}" for change in changes for name in change.names]
    read = [f"{tensors.namespace}/{name}" for change in changes for name in change.reads]
    try:
        with storage_errors(), tensors.database.holding(written, read), ExitStack() as new_files:
            group = _Group(tensors, new_files)
            outcomes = [group.add(change) for change in changes]
            group.commit()
            return outcomes
    except (StorageFull, NotFound, DuplicateKey) as error:
        if len(changes) > 1:  # One change's failure is not the others'.
            return [outcome for change in changes for outcome in commit(tensors, [change])]
        # Requests with one key and different names share no lock, so the database tells them apart.
        is_taken = isinstance(error, DuplicateKey)
        return [Conflict("this Idempotency-Key is in use by another request") if is_taken else error]
    except Exception as error:
        return [error] * len(changes)


class _Body(NamedTuple):
    """A patch or a reply, in its row or in a file."""

    in_row: bytes
    file: NewFile | None

    @property
    def size(self) -> int:
        return self.file.size if self.file else len(self.in_row)

    def columns(self) -> tuple[object, ...]:
        return self.file and self.file.name, self.size if self.file else 0, checksums.of(self.in_row), self.in_row


class _Record(NamedTuple):
    key: IdempotencyKey
    answer: Answer
    body: _Body

    def row(self) -> tuple[object, ...]:
        head = (self.answer.status, json.dumps(self.answer.headers))
        return (*self.key, *head, counted(self.body.size), time.time() + KEY_LIFETIME, *self.body.columns())


class _Group:
    def __init__(self, tensors: Tensors, new_files: ExitStack) -> None:
        self.tensors, self.committed, self.new_files = tensors, Committed(tensors), new_files
        self.versions: dict[str, Version] = {}
        self.records: dict[str, _Record] = {}

    def add(self, change: Change) -> Answer | Exception:
        key = change.key
        try:
            if key and (earlier := self.records.get(key.text)):
                key.require_same(earlier.key.fingerprint)
                return earlier.answer
            if key and (answer := recorded(self.tensors, key)):
                return answer
            transaction = Transaction(self.committed, self.versions, self._create)
            with change.cancel_token.applying() if change.cancel_token else nullcontext():
                answer = change.apply(transaction)
                record = self._record(key, answer) if key else None
        except Exception as error:
            return error
        self.versions = transaction.versions
        if record:
            self.records[record.key.text] = record
        return record.answer if record else answer

    def commit(self) -> None:
        if not self.versions and not self.records:
            return
        versions = {name: self._with_file(version) for name, version in self.versions.items()}
        bodies = {patch: self._body(patch.encode()) for version in versions.values() for patch in version.patches}
        held: list[Version | _Body] = [
            *versions.values(),
            *bodies.values(),
            *(record.body for record in self.records.values()),
        ]
        new = [each.file for each in held if each.file]
        self.tensors.files.sync(new)

        freed = sum(map(self.committed.nbytes, versions))
        kept = sum(version.resident.tensor.nbytes for version in versions.values() if not version.is_deleted)
        grows = kept + sum(counted(record.body.size) for record in self.records.values()) > freed

        def write_rows(connection: sqlite3.Connection) -> list[str]:
            replaced = [file for version in versions.values() for file in self._move(connection, version, bodies)]
            rows = [(self.tensors.namespace, *record.row()) for record in self.records.values()]
            connection.executemany("INSERT INTO replies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            for file in new:
                self.tensors.files.record(connection, file)
            if grows:
                self.tensors.enforce_quota()
            return replaced

        if versions and not (new or bodies):
            replaced = self.tensors.database.delete(write_rows)
        else:
            try:
                with self.tensors.database.transaction() as connection:
                    replaced = write_rows(connection)
                    _keep(new, True)  # If the commit itself fails, it may yet have reached the disk.
            except StorageFull:
                _keep(new, False)
                raise
        self.tensors.contents.remove(replaced)
        for resident, _, patches, _ in versions.values():
            if patches and resident.stored:
                self.tensors.contents.remember(resident.stored.file, resident.version - len(patches), patches)

    def _move(self, connection: sqlite3.Connection, pending: Version, bodies: Mapping[Patch, _Body]) -> list[str]:
        """Take a name to its new version, or to nothing, and give the files that it no longer needs."""
        name, version, tensor, expires, stored = pending.resident
        key, shape, replaced = (self.tensors.namespace, name), json.dumps(tensor.shape), []
        if pending.file or pending.is_deleted:
            old = connection.execute("DELETE FROM tensors WHERE namespace = ? AND name = ? RETURNING file", key)
            replaced = release(connection, old.fetchall())
        if pending.is_deleted:
            retire(connection, self.tensors.namespace, version)
            return replaced
        assert stored
        if pending.file:
            row = (*key, version, tensor.dtype.value, shape, *tensor.placement, tensor.nbytes, expires, *stored)
            connection.execute(f"INSERT INTO tensors VALUES ({', '.join('?' * len(row))})", row)
        else:  # A checkpoint may have changed the other columns since they were read.
            update = "UPDATE tensors SET version = ?, shape = ?, bytes = ?, log = log + ? WHERE file = ?"
            weight = sum(patch.weight for patch in pending.patches)
            if not connection.execute(update, (version, shape, tensor.nbytes, weight, stored.file)).rowcount:
                raise NotFound(f"the resident tensor {quote(name)} has just expired")
        numbered = enumerate(pending.patches, version - len(pending.patches) + 1)
        rows = [(stored.file, number, *bodies[patch].columns()) for number, patch in numbered]
        connection.executemany("INSERT INTO patches VALUES (?, ?, ?, ?, ?, ?)", rows)
        return replaced

    def _create(self, size: int) -> NewFile:
        return self.new_files.enter_context(self.tensors.files.create(size))

    def _with_file(self, pending: Version) -> Version:
        resident = pending.resident
        if pending.is_deleted or resident.stored:
            return pending
        (file := self._create(resident.tensor.nbytes)).write([raw_bytes(resident.tensor.values)])
        return Version(resident._replace(stored=Stored.whole(file.name, resident.version, file.size)), file)

    def _body(self, parts: Iterable[Buffer]) -> _Body:
        if isinstance(parts, list) and sum(map(len, parts)) <= _LARGEST_IN_ROW:
            return _Body(b"".join(parts), None)
        (file := self._create(0)).write(parts)
        return _Body(b"", file)

    def _record(self, key: IdempotencyKey, answer: Answer) -> _Record:
        body = self._body([answer.content] if isinstance(answer.content, bytes) else answer.content)
        content: Encoded = [read_or_map(body.file.path)] if body.file else body.in_row
        return _Record(key, answer._replace(content=content), body)


def _keep(files: Sequence[NewFile], kept: bool) -> None:
    for file in files:
        file.kept = kept
