"""One request and its reply, with retries."""

import random
import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx

from tensorops.client import documents
from tensorops.client.conversation import Conversation, Received, Send, Sleep
from tensorops.schemas.codecs import MSGPACK, Buffer
from tensorops.schemas.errors import TensorOpsError, Unavailable

_WORTH_RETRYING = (429, 502, 503)
_LONGEST_PAUSE = 30


class Exchanges:
    def __init__(self, retries: int) -> None:
        self._retries = retries

    def _ask(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None, **params: Any
    ) -> Conversation[Any]:
        return documents.decode(
            (yield from self._exchange(method, path, documents.encode(body), headers or {}, params))
        )

    def _pages(self, path: str, field: str) -> Conversation[list[dict[str, Any]]]:
        page = yield from self._ask("GET", path)
        entries = list(page[field])
        while page["next"] is not None:
            page = yield from self._ask("GET", path, after=page["next"])
            entries += page[field]
        return entries

    def _exchange(
        self, method: str, path: str, parts: list[Buffer], headers: Mapping[str, str], params: Mapping[str, Any]
    ) -> Conversation[Received]:
        """Send until the service answers. A refusal is raised as the error that the service had."""
        headers = {"accept": MSGPACK.media_type, **({"content-type": MSGPACK.media_type} if parts else {}), **headers}
        send = Send(method, path, parts, headers, {name: value for name, value in params.items() if value is not None})
        attempt = 0
        while _is_passing(outcome := (yield send)) and attempt < self._retries:
            yield Sleep(_pause(outcome, attempt))
            attempt += 1
        if not isinstance(outcome, Received):
            raise Unavailable(f"no answer from {outcome.request.url}: {outcome or type(outcome).__name__}") from outcome
        if outcome.status >= 300:
            raise _error_in(outcome)
        return outcome


def path(collection: str, name: str, *rest: str) -> str:
    # Dots are escaped too, or a name such as ".." would be taken for a step in the path.
    segment = quote(name, safe="@") if name.strip(".") else name.replace(".", "%2E")
    return "/".join(("/v1", collection, segment, *rest))


def once(key: str | None = None, if_version: int | None = None) -> dict[str, str]:
    """The headers of a request that changes something. With its key, trying again cannot make it happen twice."""
    return {
        "idempotency-key": key or secrets.token_hex(16),
        **({} if if_version is None else {"if-match": f'"{if_version}"'}),
    }


def _is_passing(outcome: Received | httpx.TransportError) -> bool:
    """Whether trying again may help. After a read timeout the service is probably still at work on the call."""
    if isinstance(outcome, Received):
        return outcome.status in _WORTH_RETRYING
    return isinstance(outcome, httpx.NetworkError | httpx.RemoteProtocolError | httpx.ConnectTimeout)


def _pause(outcome: Received | httpx.TransportError, attempt: int) -> float:
    asked = outcome.headers.get("retry-after", "") if isinstance(outcome, Received) else ""
    least = int(asked) if asked.isdecimal() else 0
    return float(min(least + random.uniform(0.5, 1) * 0.1 * 2 ** min(attempt, 5), _LONGEST_PAUSE))


def _error_in(reply: Received) -> TensorOpsError:
    if reply.headers.get("content-type") == "application/problem+json":
        return TensorOpsError.from_problem(documents.decode(reply))
    kind = Unavailable if reply.status in (*_WORTH_RETRYING, 504) else TensorOpsError
    return kind(f"got HTTP status {reply.status} from something other than a tensorops service")
