"""Every route of the service, as a conversation."""

import random
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx

from tensorops.client import documents
from tensorops.client.conversation import Conversation, Received, Send, Sleep, route
from tensorops.schemas.codecs import MSGPACK, Buffer
from tensorops.schemas.errors import TensorOpsError, Unavailable

_WORTH_RETRYING = (429, 502, 503)
_LONGEST_PAUSE = 30


class Routes:
    def __init__(self, retries: int) -> None:
        self._retries = retries

    @route
    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Conversation[Any]:
        """Run one op on operands given by position, with attrs as keywords.

        An operand is an array, nested lists, a number, or a tensor written as in a request. The result is
        a writable array, or a tuple of them for an op with several.
        """
        body = {"inputs": [documents.operand(given) for given in inputs], "attrs": documents.attrs(attrs)}
        return documents.results((yield from self._ask("POST", _path("ops", op), body)))

    @route
    def evaluate(self, expr: str, /, **inputs: Any) -> Conversation[Any]:
        """Compute an expression over the named inputs. The result is an array, or a tuple if there are several."""
        body = {"expr": expr, "inputs": documents.operands(inputs)}
        return documents.results((yield from self._ask("POST", "/v1/run", body)))

    @route
    def ops(self) -> Conversation[list[dict[str, Any]]]:
        """The catalogue: every op's operands, rules and attrs, and an example."""
        return list((yield from self._ask("GET", "/v1/ops"))["ops"])

    @route
    def op(self, name: str) -> Conversation[dict[str, Any]]:
        """One entry of the catalogue."""
        return dict((yield from self._ask("GET", _path("ops", name))))

    @route
    def devices(self) -> Conversation[list[dict[str, Any]]]:
        return list((yield from self._ask("GET", "/v1/devices"))["devices"])

    @route
    def is_ready(self) -> Conversation[bool]:
        outcome = yield Send("GET", "/readyz", [], {}, {})
        return isinstance(outcome, Received) and outcome.status == 200

    def _ask(self, method: str, path: str, body: Any = None, **params: Any) -> Conversation[Any]:
        return documents.decode((yield from self._exchange(method, path, documents.encode(body), {}, params)))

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


def _path(collection: str, name: str, *rest: str) -> str:
    # Dots are escaped too, or a name such as ".." would be taken for a step in the path.
    segment = quote(name, safe="@") if name.strip(".") else name.replace(".", "%2E")
    return "/".join(("/v1", collection, segment, *rest))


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
