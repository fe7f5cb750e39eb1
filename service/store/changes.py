"""Changing resident tensors, so that no update is lost or repeated.

A change runs under the locks of the names that it reads and writes. The new version goes to a new
file, which is synced; then one transaction moves the name to it and records the reply under the
idempotency key; only then is the caller answered.
"""

import json
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from tensorops.ops import cancellation
from tensorops.schemas.codecs import Encoded
from tensorops.schemas.errors import Conflict, StorageFull, Unavailable
from tensorops.schemas.limits import KIB
from tensorops.schemas.tensors import Tensor, raw_bytes
from tensorops.service.store.database import Database, row_errors, storage_errors
from tensorops.service.store.files import NewFile
from tensorops.service.store.tensors import Resident, Tensors, counted, required, retire

KEY_LIFETIME = 25 * 3600

_LOCK_STRIPES = 256
_INLINE_REPLY = 64 * KIB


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


class _Version(NamedTuple):
    resident: Resident
    file: NewFile | None = None
    is_deleted: bool = False


class Transaction:
    """One change's uncommitted writes. Its reads see those, then those of its group, then what is committed."""

    def __init__(self, tensors: Tensors, versions: dict[str, _Version]) -> None:
        self._tensors = tensors
        self.versions = versions.copy()

    def describe(self, name: str) -> Resident | None:
        if name not in self.versions:
            return self._tensors.describe(name)
        return None if self.versions[name].is_deleted else self.versions[name].resident

    def find(self, name: str) -> Resident | None:
        return self.describe(name) if name in self.versions else self._tensors.find(name)

    def get(self, name: str) -> Resident:
        return required(name, self.find(name))

    def put(self, name: str, tensor: Tensor, expires: float | None, file: NewFile | None = None) -> Resident:
        """`file`, if given, already holds the tensor's bytes."""
        resident = Resident(name, self._last_version(name) + 1, tensor._replace(origin=None), expires)
        self.versions[name] = _Version(resident, file)
        return resident

    def delete(self, name: str) -> None:
        self.versions[name] = _Version(required(name, self.describe(name)), is_deleted=True)

    def _last_version(self, name: str) -> int:
        if name in self.versions:
            return self.versions[name].resident.version
        last = "SELECT coalesce((SELECT version FROM tensors WHERE name = ?), retired_version) FROM totals"
        return int(self._tensors.database.query(last, name)[0][0])


class CancelToken:
    """Lets the caller withdraw a change, up to the moment at which its commit starts."""

    def __init__(self) -> None:
        self._withdrawn, self._is_committing = threading.Event(), False
        self._lock = threading.Lock()

    def withdraw(self) -> bool:
        """Returns false if the commit has started."""
        with self._lock:
            if not self._is_committing:
                self._withdrawn.set()
            return not self._is_committing

    @contextmanager
    def applying(self) -> Iterator[None]:
        """Within this, a withdrawal stops the work at its next checkpoint. After it, there can be none."""
        token = cancellation.abandoned.set(self._withdrawn)
        try:
            cancellation.checkpoint()
            yield
            with self._lock:
                cancellation.checkpoint()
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
    return bool(tensors.database.query("SELECT 1 FROM replies WHERE key = ?", key))


def recorded(tensors: Tensors, key: IdempotencyKey) -> Answer | None:
    """The reply that the first request with this key got."""
    rows = tensors.database.query("SELECT * FROM replies WHERE key = ?", key.text)
    if not rows:
        return None
    (row,) = rows
    key.require_same(row["fingerprint"])
    with storage_errors():
        content = row["body"] if row["file"] is None else [tensors.files.content(row["file"])]
    if row["file"] is not None and row["bytes"] not in (0, len(content[0])):
        raise Unavailable("the request with this Idempotency-Key took effect, but the file of its reply is damaged")
    with row_errors():
        return Answer(row["status"], json.loads(row["headers"]), content)


def reserve_key(tensors: Tensors, key: IdempotencyKey) -> None:
    """Take a key for a request whose reply is kept elsewhere, so that no change to a tensor can use it."""
    (outcome,) = commit(tensors, [Change(frozenset(), lambda transaction: Answer(202, {}, b""), key)])
    if isinstance(outcome, Exception) and not recorded(tensors, key):  # The same request may have been quicker.
        raise outcome


def commit(tensors: Tensors, changes: Sequence[Change]) -> list[Answer | Exception]:
    """Apply changes in order, and commit together those that succeed."""
    try:
        with storage_errors(), _locked(tensors.database, changes), ExitStack() as new_files:
            group = _Group(tensors, new_files)
            outcomes = [group.add(change) for change in changes]
            group.commit()
            return outcomes
    except (StorageFull, sqlite3.IntegrityError) as error:
        if len(changes) > 1:  # One change's failure is not the others'.
            return [outcome for change in changes for outcome in commit(tensors, [change])]
        # Requests with one key and different names share no lock, so the database tells them apart.
        return [
            error if isinstance(error, StorageFull) else Conflict("this Idempotency-Key is in use by another request")
        ]
    except Exception as error:
        return [error] * len(changes)


@contextmanager
def _locked(database: Database, changes: Sequence[Change]) -> Iterator[None]:
    """Lock the changes' names: exclusively those that are written, and shared those that are only read."""
    written = {_stripe(name) for change in changes for name in change.names}
    with ExitStack() as held:
        for stripe in sorted(written.union(_stripe(name) for change in changes for name in change.reads)):
            # flock lets new readers pass a waiting writer for ever. Here they queue behind it.
            with database.locked(f"{stripe}-queue"):
                held.enter_context(database.locked(stripe, shared=stripe not in written))
        yield


def _stripe(name: str) -> str:
    return f"{zlib.crc32(name.encode()) % _LOCK_STRIPES:02x}"


class _Record(NamedTuple):
    key: IdempotencyKey
    answer: Answer
    file: NewFile | None


class _Group:
    def __init__(self, tensors: Tensors, new_files: ExitStack) -> None:
        self.tensors, self.new_files = tensors, new_files
        self.versions: dict[str, _Version] = {}
        self.records: dict[str, _Record] = {}

    def add(self, change: Change) -> Answer | Exception:
        key = change.key
        try:
            if key and (earlier := self.records.get(key.text)):
                key.require_same(earlier.key.fingerprint)
                return earlier.answer
            if key and (answer := recorded(self.tensors, key)):
                return answer
            transaction = Transaction(self.tensors, self.versions)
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
        files = {
            name: version.file or self._write(version.resident)
            for name, version in self.versions.items()
            if not version.is_deleted
        }
        new = [*files.values(), *(record.file for record in self.records.values() if record.file)]
        if self.tensors.database.sync:
            self.tensors.files.sync(new)

        def write_rows(connection: sqlite3.Connection) -> list[str]:
            before = self.tensors.totals()["bytes"]
            replaced = [file for name in self.versions for file in self._move(connection, name, files.get(name))]
            connection.executemany(
                "INSERT INTO replies VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(_row, self.records.values())
            )
            if self.tensors.totals()["bytes"] > before:
                self.tensors.enforce_quota()
            return replaced

        if self.versions and not new:
            replaced = self.tensors.database.delete(write_rows)
        else:
            try:
                with self.tensors.database.transaction() as connection:
                    replaced = write_rows(connection)
                    _keep(new, True)  # If the commit itself fails, it may yet have reached the disk.
            except StorageFull:
                _keep(new, False)
                raise
        for name in replaced:
            self.tensors.files.remove(name)

    def _move(self, connection: sqlite3.Connection, name: str, file: NewFile | None) -> list[str]:
        """Point a name at its new file, or at nothing, and give the file that it had."""
        old = [row["file"] for row in connection.execute("DELETE FROM tensors WHERE name = ? RETURNING file", (name,))]
        _, version, tensor, expires = self.versions[name].resident
        if file is None:
            retire(connection, version)
        else:
            described = (tensor.dtype.value, json.dumps(tensor.shape), *tensor.placement, tensor.nbytes)
            connection.execute(
                "INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (name, version, *described, expires, file.path.name),
            )
        return old

    def _write(self, resident: Resident) -> NewFile:
        file = self.new_files.enter_context(self.tensors.files.create(resident.tensor.nbytes))
        file.write([raw_bytes(resident.tensor.values)])
        return file

    def _record(self, key: IdempotencyKey, answer: Answer) -> _Record:
        parts = [answer.content] if isinstance(answer.content, bytes) else answer.content
        if isinstance(parts, list) and sum(map(len, parts)) <= _INLINE_REPLY:
            return _Record(key, answer._replace(content=b"".join(parts)), None)
        file = self.new_files.enter_context(self.tensors.files.create())
        file.write(parts)
        return _Record(key, answer._replace(content=[self.tensors.files.content(file.path.name)]), file)


def _keep(files: Sequence[NewFile], kept: bool) -> None:
    for file in files:
        file.kept = kept


def _row(record: _Record) -> tuple[object, ...]:
    key, (status, headers, content), file = record
    body = content if isinstance(content, bytes) else None
    size = counted(file.size if file else len(body or b""))
    return (*key, status, json.dumps(headers), body, file and file.path.name, size, time.time() + KEY_LIFETIME)
