"""uvicorn's HTTP/1.1 protocol, with what ASGI has no way to say.

It closes a connection that is idle or whose headers never finish, and offers the application a `Connection`, through
which a large body goes from the socket straight into its final buffer.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tensorops.schemas.limits import KIB
from tensorops.service.http.parsing import ParsingProtocol

EXTENSION = "tensorops.connection"

_DROPPED = memoryview(bytearray(256 * KIB))


class Protocol(ParsingProtocol):
    header_timeout = 30.0
    is_shutting_down = False
    is_between_requests = True
    cache_key = b""
    """What a subclass knows the request being parsed by. It is passed on to the application."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.waiting_since: float | None = self.loop.time()
        """When the connection last had nothing to do, unless the application has a request now."""
        self._watchdog = self.loop.call_later(self.header_timeout, self._watch)
        self.lost: asyncio.Future[None] = self.loop.create_future()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        self.lost.set_result(None)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self.is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self.waiting_since = None
        super().on_headers_complete()
        self.scope["extensions"] = {EXTENSION: cast(Any, Connection(self, self.cycle, self.cache_key))}
        self.cache_key = b""

    def on_message_complete(self) -> None:
        self.is_between_requests = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.waiting_since = None if self.pipeline else self.loop.time()
        super().on_response_complete()
        self._unset_keepalive_if_required()  # `_watch` stands in for uvicorn's timer.

    def shutdown(self) -> None:
        self.is_shutting_down = True
        super().shutdown()

    def _watch(self) -> None:
        """One timer for a connection's whole life costs less than one for each request."""
        waited = 0 if self.waiting_since is None else self.loop.time() - self.waiting_since
        if waited < self.header_timeout:
            self._watchdog = self.loop.call_later(self.header_timeout - waited, self._watch)
        elif self.transport.get_write_buffer_size():  # Closing would wait for a peer that does not read.
            self.transport.abort()
        else:
            self.transport.close()


class Connection:
    """One request's hold on its connection."""

    __slots__ = ("_cycle", "_protocol", "cache_key")

    def __init__(self, protocol: Protocol, cycle: RequestResponseCycle, cache_key: bytes) -> None:
        self._protocol, self._cycle, self.cache_key = protocol, cycle, cache_key

    @property
    def is_draining(self) -> bool:
        return bool(self._protocol.server_state.lame_duck or self._protocol.is_shutting_down)

    @property
    def lost(self) -> "asyncio.Future[None]":
        return self._protocol.lost

    @property
    def is_lost(self) -> bool:
        """A write that fails closes the transport at once, whereas `lost` waits for the loop's next turn."""
        return self._protocol.transport.is_closing()

    @property
    def has_whole_body(self) -> bool:
        return not self._cycle.more_body

    @property
    def can_read_directly(self) -> bool:
        return self._cycle.more_body and self._protocol.scheme == "http"

    @property
    def keeps_alive(self) -> bool:
        return self._cycle.keep_alive

    def abort(self) -> None:
        self._protocol.transport.abort()

    async def read_into(self, buffer: memoryview, on_arrival: Callable[[int], None], window: float, least: int) -> None:
        """Fill a buffer as long as the Content-Length with the body, of which the application has had nothing yet.

        `on_arrival` is told the size of each piece, and what it raises is raised here. So are `TimeoutError`, if fewer
        than `least` bytes arrive in `window` seconds, and `ConnectionError`, if the peer leaves. After an error, the
        rest of the body is dropped as it comes, so that a peer that is still sending gets the reply.
        """
        protocol, cycle = self._protocol, self._cycle
        if cycle.disconnected:
            raise ConnectionError
        if cycle.waiting_for_100_continue:
            protocol.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            cycle.waiting_for_100_continue = False
        on_arrival(len(cycle.body))
        arrived, cycle.body = cycle.body, bytearray()
        buffer[: len(arrived)] = arrived
        filler = _Filler(protocol, buffer[len(arrived) :], on_arrival)
        _hand_over(protocol, filler)
        try:
            while not filler.finished.done():
                before = filler.missing
                await asyncio.wait([filler.finished], timeout=window)
                if not filler.finished.done() and before - filler.missing < least:
                    raise TimeoutError
            if filler.error:
                raise filler.error
        finally:
            filler.release()
            filler.error = None  # Its traceback holds the buffer.


class _Filler(asyncio.BufferedProtocol):
    """Stands in for the HTTP protocol until the body is complete. It never reads past the body's end."""

    def __init__(self, protocol: Protocol, buffer: memoryview, on_arrival: Callable[[int], None]) -> None:
        self.protocol, self.missing = protocol, len(buffer)
        self.error: Exception | None = None
        self.finished: asyncio.Future[None] = protocol.loop.create_future()
        self._target: tuple[memoryview, Callable[[int], None]] | None = (buffer, on_arrival)

    def release(self, error: Exception | None = None) -> None:
        """Let go of the buffer, which uvloop would otherwise keep with the filler."""
        self._target = None
        if not self.finished.done():
            self.error = error
            self.finished.set_result(None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._target[0][-self.missing :] if self._target else _DROPPED[: self.missing]

    def buffer_updated(self, nbytes: int) -> None:
        self.missing -= nbytes
        try:
            if self._target:
                self._target[1](nbytes)
        except Exception as error:
            self.release(error)
        if not self.missing:
            protocol = self.protocol
            protocol.cycle.more_body, protocol.is_between_requests = False, True
            protocol.restart_parser()  # The old one still expects this body.
            _hand_over(protocol, protocol)
            self.release()

    def connection_lost(self, exc: Exception | None) -> None:
        self.protocol.connection_lost(exc)
        self.release(ConnectionError())

    def pause_writing(self) -> None:
        self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self.protocol.resume_writing()


def _hand_over(protocol: Protocol, reader: asyncio.BaseProtocol) -> None:
    protocol.flow.pause_reading()  # uvloop chooses how to read when reading starts
    protocol.transport.set_protocol(reader)
    protocol.flow.resume_reading()
