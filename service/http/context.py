"""One request on its way through the service: what it asked for, what it holds, and where its work runs."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from tensorops.ops.cancellation import Abandoned, within
from tensorops.schemas.errors import DeadlineExceeded
from tensorops.service.http.protocol import EXTENSION, Connection
from tensorops.service.http.request_ids import request_id
from tensorops.service.state import Service
from tensorops.service.store.changes import Answer, Change, Ticket

Result = TypeVar("Result")

LOOP_ALLOWANCE = 0.02
"""Seconds for which one stage of a request may hold the event loop."""

_LIST_FIELDS = frozenset({b"accept", b"accept-encoding", b"content-encoding", b"if-match", b"if-none-match"})


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, method: str) -> None:
        self.service, self.scope, self.receive = service, scope, receive
        self.method = method
        """As it was sent. In `scope`, HEAD is GET."""
        self.headers = _combined(list(scope["headers"]))
        self.connection: Connection | None = scope.get("extensions", {}).get(EXTENSION)
        self.request_id = request_id(self.headers.get(b"x-request-id"))
        self.code: str | None = None
        """Why it was refused."""
        self.op = ""
        """The label that metrics count it under."""
        self.started = self._stage_started = perf_counter()
        self.stages: list[tuple[str, float]] = []
        self._reserved = 0
        self._deadline: float | None = None
        self._work: asyncio.Future[Any] | None = None
        scope["tensorops"] = self

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope["tensorops"]
        return exchange

    @property
    def is_ending(self) -> bool:
        """Whether the caller has left, or the server is shutting down."""
        return bool(self.connection and (self.connection.lost.done() or self.connection.is_draining))

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def finished(self, stage: str) -> None:
        now = perf_counter()
        self.stages.append((stage, now - self._stage_started))
        self._stage_started = now

    def reserve(self, nbytes: int) -> None:
        """Take from the memory budget until the reply is sent."""
        self.service.admission.reserve(nbytes, self._reserved)
        self._reserved += nbytes

    def require_room(self, nbytes: int) -> None:
        """Refuse now what `reserve` would, but take nothing yet."""
        self.service.admission.require_room(nbytes, self._reserved)

    def close(self) -> None:
        if self._work is not None and not self._work.done():  # Abandoned work holds its memory until it stops.
            self._work.add_done_callback(lambda _: self.close())
        elif self._reserved:
            self.service.admission.release(self._reserved)
        for cyclic in ("tensorops", "extensions"):  # Without these, the request's memory is freed at once.
            self.scope.pop(cyclic, None)

    async def try_on_loop(self, work: Callable[[], Result]) -> Result:
        """Do work that should be brief, here and now. If it is not, it starts again on a thread.

        So it must change nothing before its last checkpoint.
        """
        try:
            return within(LOOP_ALLOWANCE, work)
        except Abandoned:
            pass  # Leaving the handler frees what the first try held.
        return await self.offload(work)

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Do work on a thread, within the deadline, and only for as long as the caller waits."""
        abandoned = threading.Event()

        def after_queueing() -> Result:
            self.finished("queue")
            return work()

        future = self.service.admission.submit(after_queueing, abandoned)
        try:
            await self._wait(future, while_connected=True)
        finally:
            abandoned.set()
        return self._outcome(future)

    async def commit(self, change: Change) -> Answer:
        """Apply a change within the deadline; a slow one, only while the caller waits. A commit that begins, ends."""
        ticket = Ticket()
        future = self.service.committer.submit(change._replace(ticket=ticket))
        if change.is_slow:
            self.service.admission.hold_place(future)
        try:
            await self._wait(future, while_connected=change.is_slow)
        finally:
            if not future.done() and not ticket.withdraw():
                await asyncio.wait([future])  # The request's files must stay until then.
        return self._outcome(future)

    async def _wait(self, work: "asyncio.Future[Any]", *, while_connected: bool) -> None:
        self._work = work
        self._deadline = self._deadline or perf_counter() + self.service.settings.deadline
        watched = [work, self.connection.lost] if self.connection and while_connected else [work]
        await asyncio.wait(watched, timeout=self._deadline - perf_counter(), return_when=asyncio.FIRST_COMPLETED)

    def _outcome(self, work: "asyncio.Future[Result]") -> Result:
        if work.done():
            return work.result()
        if self.connection and self.connection.lost.done():
            raise ClientDisconnect
        limit = self.service.settings.deadline
        raise DeadlineExceeded(f"the call took longer than {limit:g} s (TENSOROPS_DEADLINE); submit it as a job")


def _combined(lines: Sequence[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Several lines of a field that is a list mean one list (RFC 9110, section 5.3). Of any other, the last counts."""
    headers = dict(lines)
    if len(headers) < len(lines):
        for field in _LIST_FIELDS & headers.keys():
            headers[field] = b", ".join(value for name, value in lines if name == field)
    return headers
