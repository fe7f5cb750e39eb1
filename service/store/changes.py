"""Changing resident tensors, so that no update is lost or repeated.

A change runs under the locks of its names. The new version goes to a new file, which is synced;
then one transaction moves the name to it and records the reply under the idempotency key; only
then is the caller answered. Changes that queue up behind one commit share the next.
"""

import asyncio
import json
import sqlite3
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from tensorops.schemas.codecs import Encoded
from tensorops.schemas.errors import Conflict, Overloaded, StorageFull
from tensorops.schemas.limits import KIB
from tensorops.schemas.tensors import Tensor, raw_bytes
from tensorops.service.store.database import storage_errors
from tensorops.service.store.files import NewFile
from tensorops.service.store.tensors import Resident, Tensors, missing, retire

KEY_LIFETIME = 25 * 3600

_LOCK_STRIPES = 256
_LARGEST_GROUP = 256
_MOST_WAITING = 4096
_UNCOUNTED_REPLY = KIB  # so that an update in place still goes through when the quota is reached
_INLINE_REPLY = 64 * KIB


class Once(NamedTuple):
    """An idempotency key, and a digest of the request that came with it."""

    key: str
    fingerprint: bytes

    def require_same(self, fingerprint: bytes) -> None:
        if fingerprint != self.fingerprint:
            raise Conflict("this Idempotency-Key was used for a different request; use a new key for each")


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    content: Encoded


class _Version(NamedTuple):
    resident: Resident
    file: NewFile | None = None
    is_deleted: bool = False


class Draft:
    """The tensors as one change sees them: what is committed, under what earlier changes of its group did."""

    def __init__(self, tensors: Tensors, versions: dict[str, _Version]) -> None:
        self._tensors = tensors
        self.versions = versions.copy()

    def describe(self, name: str) -> Resident | None:
        if name not in self.versions:
            return self._tensors.describe(name)
        return None if self.versions[name].is_deleted else self.versions[name].resident

    def get(self, name: str) -> Resident:
        if name not in self.versions:
            return self._tensors.get(name)
        if self.versions[name].is_deleted:
            raise missing(name)
        return self.versions[name].resident

    def put(self, name: str, tensor: Tensor, expires: float | None, file: NewFile | None = None) -> Resident:
        """`file`, if given, already holds the tensor's bytes."""
        resident = Resident(name, self._last_version(name) + 1, tensor._replace(origin=None), expires)
        self.versions[name] = _Version(resident, file)
        return resident

    def delete(self, name: str) -> None:
        if (resident := self.describe(name)) is None:
            raise missing(name)
        self.versions[name] = _Version(resident, is_deleted=True)

    def _last_version(self, name: str) -> int:
        if name in self.versions:
            return self.versions[name].resident.version
        last = "SELECT coalesce((SELECT version FROM tensors WHERE name = ?), retired_version) FROM totals"
        return int(self._tensors.database.query(last, name)[0][0])


class Change(NamedTuple):
    names: frozenset[str]
    apply: Callable[[Draft], Answer]
    """It may be called more than once, so it has no effect but on the draft."""
    once: Once | None = None


def recorded(tensors: Tensors, once: Once) -> Answer | None:
    """The reply that the first request with this key got."""
    rows = tensors.database.query("SELECT * FROM replies WHERE key = ?", once.key)
    if not rows:
        return None
    (row,) = rows
    once.require_same(row["fingerprint"])
    with storage_errors():
        content = row["body"] if row["file"] is None else [tensors.files.content(row["file"])]
    return Answer(row["status"], json.loads(row["headers"]), content)


def commit(tensors: Tensors, changes: Sequence[Change]) -> list[Answer | Exception]:
    """Apply changes in order, and commit together those that succeed."""
    locks = {f"{zlib.crc32(name.encode()) % _LOCK_STRIPES:02x}" for change in changes for name in change.names}
    try:
        with storage_errors(), tensors.database.locked(locks), ExitStack() as new_files:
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


class _Record(NamedTuple):
    once: Once
    answer: Answer
    file: NewFile | None


class _Group:
    def __init__(self, tensors: Tensors, new_files: ExitStack) -> None:
        self.tensors, self.new_files = tensors, new_files
        self.versions: dict[str, _Version] = {}
        self.records: dict[str, _Record] = {}

    def add(self, change: Change) -> Answer | Exception:
        once = change.once
        try:
            if once and (earlier := self.records.get(once.key)):
                once.require_same(earlier.once.fingerprint)
                return earlier.answer
            if once and (answer := recorded(self.tensors, once)):
                return answer
            draft = Draft(self.tensors, self.versions)
            answer = change.apply(draft)
            if once:
                self.records[once.key] = self._record(once, answer)
                answer = self.records[once.key].answer
        except Exception as error:
            return error
        self.versions = draft.versions
        return answer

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
        with self.tensors.database.transaction() as connection:
            before = self.tensors.totals()["bytes"]
            replaced = [file for name in self.versions for file in self._move(connection, name, files.get(name))]
            connection.executemany(
                "INSERT INTO replies VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(_row, self.records.values())
            )
            if (after := self.tensors.totals()["bytes"]) > before:
                self.tensors.enforce_quota(after)
            # If the commit itself fails, it may yet have reached the disk. The sweeper will tell.
            for file in new:
                file.kept = True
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

    def _record(self, once: Once, answer: Answer) -> _Record:
        parts = [answer.content] if isinstance(answer.content, bytes) else answer.content
        if isinstance(parts, list) and sum(map(len, parts)) <= _INLINE_REPLY:
            return _Record(once, answer._replace(content=b"".join(parts)), None)
        file = self.new_files.enter_context(self.tensors.files.create())
        file.write(parts)
        return _Record(once, answer._replace(content=[self.tensors.files.content(file.path.name)]), file)


def _row(record: _Record) -> tuple[object, ...]:
    once, (status, headers, content), file = record
    body = content if isinstance(content, bytes) else None
    size = file.size if file else len(body or b"")
    counted = size if size > _UNCOUNTED_REPLY else 0
    return (*once, status, json.dumps(headers), body, file and file.path.name, counted, time.time() + KEY_LIFETIME)


class Committer:
    """Gathers the changes of one worker into groups. Used only from the event loop."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._pool = ThreadPoolExecutor(8, "tensorops-commit")
        self._waiting: dict[frozenset[str], list[tuple[Change, asyncio.Future[Answer]]]] = {}
        self._leaders: set[asyncio.Task[None]] = set()
        self._count = 0

    async def submit(self, change: Change) -> Answer:
        if self._count >= _MOST_WAITING:
            raise Overloaded("too many updates are waiting for the disk; try again shortly")
        if change.names not in self._waiting:
            leader = asyncio.create_task(self._lead(change.names))
            self._leaders.add(leader)
            leader.add_done_callback(self._leaders.discard)
        outcome: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(change.names, []).append((change, outcome))
        self._count += 1
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            await asyncio.wait([outcome])  # The caller's files must stay until the change is settled.
            raise

    async def close(self) -> None:
        await asyncio.gather(*self._leaders)
        self._pool.shutdown()

    async def _lead(self, names: frozenset[str]) -> None:
        while waiting := self._waiting[names]:
            group, self._waiting[names] = waiting[:_LARGEST_GROUP], waiting[_LARGEST_GROUP:]
            changes = [change for change, _ in group]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._pool, commit, self._tensors, changes)
            self._count -= len(group)
            for (_, future), outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
        del self._waiting[names]
