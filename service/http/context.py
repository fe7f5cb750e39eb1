"""One request on its way through the service: what it asked for, what it holds, and where its work runs."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf
from time import perf_counter
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from tensorops.ops.backends.cpu.parallel import batching
from tensorops.ops.cancellation import Abandoned, Event, WouldBlock, within
from tensorops.schemas.errors import DeadlineExceeded, Unavailable
from tensorops.service.admission import LOOP_ALLOWANCE, Admission, QueueName
from tensorops.service.http.protocol import EXTENSION, Connection
from tensorops.service.settings import Settings
from tensorops.service.store.waiting import awaited
from tensorops.service.telemetry.metrics import Metrics
from tensorops.service.telemetry.record import RequestRecord

Result = TypeVar("Result")

_LIST_FIELDS = frozenset({b"accept", b"accept-encoding", b"content-encoding", b"if-match", b"if-none-match"})


class RequestContext(RequestRecord):
    _reserved = 0
    _allowed: float | None = None
    _deadline: float | None = None
    _work: "asyncio.Future[Any] | None" = None

    def __init__(
        self, settings: Settings, metrics: Metrics, admission: Admission, scope: Scope, receive: Receive, method: str
    ) -> None:
        """`method` is as it was sent. In `scope`, HEAD is GET."""
        super().__init__(method, scope["path"], _combined(list(scope["headers"])), scope.get("client"))
        self.settings, self.metrics, self.admission = settings, metrics, admission
        self.scope, self.receive = scope, receive
        self.connection: Connection | None = scope.get("extensions", {}).get(EXTENSION)
        self.cache_key = self.connection.cache_key if self.connection else b""
        scope["tensorops"] = self

    @property
    def is_ending(self) -> bool:
        """Whether the caller has left, or the server is shutting down."""
        return bool(self.connection and (self.connection.lost.done() or self.connection.is_draining))

    def reserve(self, nbytes: int) -> None:
        """Take from the memory budget until the reply is sent."""
        self.admission.reserve(self.caller, nbytes, self._reserved)
        self._reserved += nbytes

    def require_room(self, nbytes: int) -> None:
        """Refuse now what `reserve` would, but take nothing yet."""
        self.admission.require_room(self.caller, nbytes, self._reserved)

    def close(self) -> None:
        if self._work is not None and not self._work.done():  # Abandoned work holds its memory until it stops.
            self._work.add_done_callback(lambda _: self.close())
        elif self._reserved:
            self.admission.release(self.caller, self._reserved)
        for cyclic in ("tensorops", "extensions"):  # Without these, the request's memory is freed at once.
            self.scope.pop(cyclic, None)

    async def try_on_loop(self, work: Callable[[], Result]) -> Result:
        """Do work that should be brief, here and now. If it is not, it starts again on a thread.

        So it must change nothing before its last check.
        """
        try:
            return within(LOOP_ALLOWANCE, work)
        except Abandoned as reason:  # Leaving the handler frees what the first try held.
            queue: QueueName = "store" if isinstance(reason, WouldBlock) else "calls"
        return await self.offload(work, queue)

    async def offload(self, work: Callable[[], Result], queue: QueueName = "calls") -> Result:
        """Do work on a thread, within the deadline, and only for as long as the caller waits."""
        abandoned, causes = Event(), [] if queue == "calls" else ["storage, behind other requests"]

        def after_queueing() -> Result:
            causes.clear()
            awaited.set(causes)
            self.finished("queue")
            with batching.on_behalf_of(self) if queue == "calls" else nullcontext():
                return work()

        future = self.admission.submit(self.caller, after_queueing, abandoned, queue)
        try:
            await self._wait(future, while_connected=True)
            return self._outcome(future, causes)
        finally:
            abandoned.set()

    @property
    def due(self) -> float:
        return self._deadline or inf

    def waiting(self) -> AbstractContextManager[object]:
        return self.admission.stepping_aside(self.caller, self._reserved)

    def restart_deadline(self, seconds: float | None = None) -> None:
        self._allowed, self._deadline = seconds, None

    async def _wait(self, work: "asyncio.Future[Any]", *, while_connected: bool) -> None:
        self._work = work
        self._deadline = self._deadline or perf_counter() + (self._allowed or self.settings.deadline)
        watched = [work, self.connection.lost] if self.connection and while_connected else [work]
        await asyncio.wait(watched, timeout=self._deadline - perf_counter(), return_when=asyncio.FIRST_COMPLETED)

    def _outcome(self, work: "asyncio.Future[Result]", causes: Sequence[str]) -> Result:
        """`causes` are what the work is waiting for."""
        if work.done():
            return work.result()
        if self.connection and self.connection.lost.done():
            raise ClientDisconnect
        limit = self._allowed or self.settings.deadline
        for cause in causes[-1:]:
            raise Unavailable(f"after {limit:g} s, the request was still waiting for {cause}")
        raise DeadlineExceeded(f"the call took longer than {limit:g} s (TENSOROPS_DEADLINE); submit it as a job")


def _combined(lines: Sequence[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Several lines of a field that is a list mean one list (RFC 9110, section 5.3). Of any other, the last counts."""
    headers = dict(lines)
    if len(headers) < len(lines):
        for field in _LIST_FIELDS & headers.keys():
            headers[field] = b", ".join(value for name, value in lines if name == field)
    return headers
