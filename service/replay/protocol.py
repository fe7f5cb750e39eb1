"""Answering a repeated small request as its bytes arrive, with no parsing, task or ASGI message.

Once the application has answered a request, it may offer a shortcut for later ones on that connection whose
head is the same, byte for byte. The head alone decides the body's length, access, the route and the reply's
format, so all of those hold. Whatever the shortcut declines goes to the parser, untouched.
"""

import asyncio
import math
import re
from collections.abc import Callable
from typing import TypeAlias

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from tensorops.service.http.parsing import ParsingProtocol, as_lines
from tensorops.service.http.request_ids import request_id

Shortcut: TypeAlias = Callable[[bytes], tuple[bytes, bytes] | None]
"""From a request's body to the header lines and body of its 200 reply; or to `None`, having changed nothing."""

_END_OF_HEAD = b"\r\n\r\n"
_DIFFERS_EACH_TIME = re.compile(rb"\r\n(?:x-request-id|traceparent|tracestate):[ -~]*(?=\r\n)", re.IGNORECASE)
_GIVEN_ID = re.compile(rb"\r\nx-request-id:([^\r]*)", re.IGNORECASE)
_NEEDS_THE_PARSER = re.compile(rb"\r\n(?:expect|upgrade|(?:transfer|content)-encoding|x-request-id):", re.IGNORECASE)
_LONGEST_HEAD = 8192
_MOST_SHORTCUTS = 16
_BODY_WAIT = 0.05  # seconds. Many clients write the head and the body separately.


class ExpressProtocol(ParsingProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.waiting_since: float | None = self.loop.time()
        """When the connection last had nothing to do, unless the application has a request now."""
        self.is_between_requests = True
        self.raw_head = b""
        """That of the request being parsed, if it began a read and came in one piece."""
        self._shortcuts: dict[bytes, tuple[int, Shortcut]] = {}
        self._held = b""
        self._timer: asyncio.TimerHandle | None = None
        self._default_headers: list[tuple[bytes, bytes]] | None = None
        self._reply_start = b""

    def offer(self, raw_head: bytes, body_length: int, shortcut: Shortcut) -> None:
        head = _DIFFERS_EACH_TIME.sub(b"", raw_head)
        if head and not _NEEDS_THE_PARSER.search(head):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[head] = (body_length, shortcut)

    def data_received(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        is_idle = self.is_between_requests and self.waiting_since is not None
        end = data.find(_END_OF_HEAD, 0, _LONGEST_HEAD) if is_idle and data[:5] == b"POST " else -1
        if end < 0:
            super().data_received(data)
        elif not self._take(head := data[: end + len(_END_OF_HEAD)], data):
            self._stop_timer()
            self.raw_head = head
            super().data_received(data)

    def _take(self, head: bytes, data: bytes) -> bool:
        """Answer the request, or hold it until its body is whole. False if it is one for the parser."""
        offered, given_id = self._shortcuts.get(head), None
        if not offered and self._shortcuts:
            offered = self._shortcuts.get(_DIFFERS_EACH_TIME.sub(b"", head))
            given_id = [b"", *_GIVEN_ID.findall(head)][-1].strip()
        # A reader that lags and a server that is draining need uvicorn's care, and so does a pipeline.
        if not offered or self.flow.write_paused or self.deadline != math.inf:
            return False
        (length, shortcut), body = offered, data[len(head) :]
        if len(body) < length:
            self._held, self._timer = data, self._timer or self.loop.call_later(_BODY_WAIT, self._release)
        elif len(body) == length and (reply := shortcut(body)):
            self._stop_timer()
            self._send(*reply, request_id(given_id))
        else:
            return False
        self.waiting_since = self.loop.time()
        return True

    def on_message_begin(self) -> None:
        self.is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self.waiting_since = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.is_between_requests = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.waiting_since = None if self.pipeline else self.loop.time()
        super().on_response_complete()
        self._unset_keepalive_if_required()  # A shortcut would not reset uvicorn's timer. `waiting_since` stands in.

    def shutdown(self) -> None:
        self._release()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()  # The application counts the callers that leave.
        super().connection_lost(exc)

    def _send(self, header_lines: bytes, body: bytes, identifier: bytes) -> None:
        if self._default_headers is not self.server_state.default_headers:  # The date changes once a second.
            self._default_headers = self.server_state.default_headers
            self._reply_start = STATUS_LINE[200] + as_lines(self._default_headers)
        self.transport.write(b"%s%sx-request-id: %s\r\n\r\n%s" % (self._reply_start, header_lines, identifier, body))

    def _release(self) -> None:
        """Hand over a request whose body is slow in coming. The application knows how long to wait."""
        self._stop_timer()
        if self._held:
            data, self._held = self._held, b""
            super().data_received(data)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
