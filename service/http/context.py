"""One request on its way through the service: what it asked for, what it holds, and where its work runs."""

import asyncio
import threading
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from tensorops.schemas.errors import DeadlineExceeded
from tensorops.service.http.protocol import EXTENSION, Connection
from tensorops.service.http.request_ids import request_id
from tensorops.service.state import Service

Result = TypeVar("Result")


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service, self.scope, self.receive = service, scope, receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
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
        self._work: asyncio.Future[object] | None = None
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

    def close(self) -> None:
        if self._work is not None and not self._work.done():  # Abandoned work holds its memory until it stops.
            self._work.add_done_callback(lambda _: self.close())
        elif self._reserved:
            self.service.admission.release(self._reserved)
        for cyclic in ("tensorops", "extensions"):  # Without these, the request's memory is freed at once.
            self.scope.pop(cyclic, None)

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Do work on a thread, within the deadline, and only for as long as the caller waits."""
        limit = self.service.settings.deadline
        self._deadline = self._deadline or perf_counter() + limit
        abandoned = threading.Event()

        def after_queueing() -> Result:
            self.finished("queue")
            return work()

        future = self.service.admission.submit(after_queueing, abandoned)
        self._work = future  # type: ignore[assignment]
        watched = [future, self.connection.lost] if self.connection else [future]
        try:
            await asyncio.wait(watched, timeout=self._deadline - perf_counter(), return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            abandoned.set()
        if future.done():
            return future.result()
        if self.connection and self.connection.lost.done():
            raise ClientDisconnect
        raise DeadlineExceeded(f"the call took longer than {limit:g} s (TENSOROPS_DEADLINE); submit it as a job")
