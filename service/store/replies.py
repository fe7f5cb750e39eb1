"""Idempotency keys. A request's reply is recorded under its key in the transaction that makes its change."""

import hashlib
import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorops.schemas.codecs import Encoded
from tensorops.schemas.errors import Conflict, Unavailable
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import Row, row_errors
from tensorops.service.store.storage import Storage

_LIFETIME = 25 * 3600


class IdempotencyKey(NamedTuple):
    """An idempotency key, and a digest of the request that came with it."""

    text: str
    fingerprint: bytes

    def require_same(self, fingerprint: bytes) -> None:
        if fingerprint != self.fingerprint:
            raise Conflict("this Idempotency-Key was used for a different request; use a new key for each")


class Answer(NamedTuple):
    """The reply to a change, in the form in which it is recorded."""

    status: int
    headers: dict[str, str]
    content: Encoded


def find(storage: Storage, key: str, columns: str = "1") -> list[Row]:
    sql = f"SELECT {columns} FROM tensorops_replies WHERE namespace = $1 AND key = $2"
    return storage.database.query(sql, storage.namespace, _digest(key))


def recorded(storage: Storage, key: IdempotencyKey) -> Answer | None:
    """The reply that the first request with this key got."""
    for row in find(storage, key.text, "*"):
        key.require_same(row["fingerprint"])
        try:
            body = storage.blobs.body(row)
        except Damaged:
            raise Unavailable("the request with this Idempotency-Key took effect, but its reply is damaged") from None
        with row_errors():
            return Answer(row["status"], json.loads(row["headers"]), row["body"] if row["blob"] is None else [body])
    return None


def row_of(storage: Storage, key: IdempotencyKey, answer: Answer, body: Mapping[str, Any]) -> dict[str, Any]:
    """`body` has the answer's content, as `Blobs.new_body` gives it."""
    named = {"namespace": storage.namespace, "key": _digest(key.text), "fingerprint": key.fingerprint}
    head = {"status": answer.status, "headers": json.dumps(answer.headers), "expires": time.time() + _LIFETIME}
    return {**named, **head, **body}


def expire(storage: Storage) -> None:
    """In every namespace, a few at a time."""
    due, now = "FROM tensorops_replies WHERE expires <= $1", time.time()
    while found := storage.database.query(f"SELECT namespace {due} LIMIT 1", now):
        some = f"namespace = $2 AND key IN (SELECT key {due} AND namespace = $2 LIMIT 1000)"
        storage.within(found[0][0]).write(lambda write: write.delete("replies", some, now, found[0][0]), frees=True)  # noqa: B023


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
