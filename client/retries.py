"""Sending a request: retries with backoff, idempotency keys, pagination and error responses."""

import random
import secrets
from collections.abc import Mapping
from typing import Any, TypeVar, cast
from urllib.parse import quote

import httpx

from tensorops.client import serialization
from tensorops.client.sansio import Flow, Request, Response, Sleep
from tensorops.schemas.codecs import JSON, MSGPACK
from tensorops.schemas.errors import TensorOpsError, Unavailable

Reply = TypeVar("Reply")

_RETRYABLE_STATUSES = (429, 502, 503)
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout)
_MAX_BACKOFF = 30


class Requester:
    """The flows that the routes are built from."""

    _base_url: str
    _retries: int

    def _request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None, **params: Any
    ) -> Flow[Response]:
        """Sends a body, retrying with backoff. An error response is raised as the service's own error class."""
        content = body if isinstance(body, serialization.Content) else serialization.encode(body)
        content_type = {"content-type": content.media_type} if content.parts else {}
        headers = {"accept": MSGPACK.media_type, **content_type, **(headers or {})}
        params = {name: value for name, value in params.items() if value is not None}
        request, attempt, may_be_done = Request(method, path, content.parts, headers, params), 0, False
        while _is_retryable(outcome := (yield request)) and attempt < self._retries:
            yield Sleep(_backoff(outcome, attempt))
            attempt += 1
            may_be_done |= (
                outcome.status == 502 if isinstance(outcome, Response) else not isinstance(outcome, _NOT_SENT)
            )
        if not isinstance(outcome, Response):
            url = httpx.URL(self._base_url + path).copy_with(userinfo=b"")
            raise Unavailable(f"no answer from {url}: {str(outcome) or type(outcome).__name__}") from outcome
        is_deleted = method == "DELETE" and outcome.status == 404 and may_be_done  # by the try whose reply was lost
        if outcome.status >= 300 and not is_deleted:
            raise _to_error(outcome)
        return outcome

    def _fetch(self, *request: Any, **options: Any) -> Flow[dict[str, Any]]:
        """As `_request`, but returns the decoded body."""
        return serialization.decode((yield from self._request(*request, **options)))

    def _fetch_as(self, kind: type[Reply], *request: Any, **options: Any) -> Flow[Reply]:
        """As `_fetch`, for a body of one of the types in `replies`."""
        return cast(Reply, (yield from self._fetch(*request, **options)))

    def _paginate(self, path: str, field: str, **query: Any) -> Flow[list[Any]]:
        page = yield from self._fetch("GET", path, **query)
        entries = list(page[field])
        while page["next"] is not None:
            page = yield from self._fetch("GET", path, after=page["next"], **query)
            entries += page[field]
        return entries


def path(collection: str, name: str, *rest: str) -> str:
    # Dots are escaped too, or a name such as ".." would be taken for a step in the path.
    segment = quote(name, safe="@") if name.strip(".") else name.replace(".", "%2E")
    return "/".join(("/v1", collection, segment, *rest))


def idempotent(key: str | None = None, if_version: int | None = None) -> dict[str, str]:
    """The headers of a write: an idempotency key, so that a retry cannot repeat it, and any `If-Match`."""
    condition = {} if if_version is None else {"if-match": f'"{if_version}"'}
    return {"idempotency-key": key or secrets.token_hex(16), **condition}


def _is_retryable(outcome: Response | httpx.TransportError) -> bool:
    """Whether trying again may help. After a read timeout the service is probably still at work on the call."""
    if isinstance(outcome, Response):
        return outcome.status in _RETRYABLE_STATUSES
    return isinstance(outcome, httpx.NetworkError | httpx.RemoteProtocolError | httpx.ConnectTimeout)


def _backoff(outcome: Response | httpx.TransportError, attempt: int) -> float:
    asked = outcome.headers.get("retry-after", "") if isinstance(outcome, Response) else ""
    least = int(asked) if asked.isdecimal() else 0
    return float(min(least + random.uniform(0.5, 1) * 0.1 * 2 ** min(attempt, 5), _MAX_BACKOFF))


def _to_error(reply: Response) -> TensorOpsError:
    if reply.headers.get("content-type") == "application/problem+json":
        return TensorOpsError.from_problem(serialization.decode(reply))
    if reply.headers.get("content-type") == JSON.media_type and b'"code"' in bytes(reply.body):  # under /v2
        refusal = serialization.decode(reply)
        return TensorOpsError.from_problem({"detail": refusal.get("error"), **refusal})
    kind = Unavailable if reply.status in (*_RETRYABLE_STATUSES, 504) else TensorOpsError
    return kind(f"got HTTP status {reply.status} from something other than a tensorops service")
