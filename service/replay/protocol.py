"""Answers a small request that is in the request cache as its bytes arrive, with no parsing, task or ASGI message.

It never refuses. A request that misses the cache, fails or turns out slow goes to the parser, untouched.
"""

import asyncio
import math
import re
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from tensorops.ops.cancellation import Abandoned, within
from tensorops.service.admission import LOOP_ALLOWANCE, is_quick
from tensorops.service.http.parsing import as_lines
from tensorops.service.http.protocol import Protocol
from tensorops.service.replay.request_cache import CachedCall, RequestCache, match
from tensorops.service.telemetry.record import RequestRecord
from tensorops.service.telemetry.requests import Telemetry

_END_OF_HEAD = b"\r\n\r\n"
_IDENTIFYING = re.compile(rb"\r\n(x-request-id|traceparent|tracestate):([\t -~]*)(?=\r\n)", re.IGNORECASE)
_LONGEST_HEAD = 8192
_BODY_WAIT = 0.05  # seconds. Many clients write the head and the body separately.


class ReplayProtocol(Protocol):
    cache: ClassVar[RequestCache]
    telemetry: ClassVar[Telemetry]

    _held = b""
    _timer: asyncio.TimerHandle | None = None
    _default_headers: list[tuple[bytes, bytes]] | None = None

    def data_received(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        is_idle = self.is_between_requests and self.waiting_since is not None
        if is_idle and data[:5] == b"POST " and (end := data.find(_END_OF_HEAD, 0, _LONGEST_HEAD)) > 0:
            key = head = data[: end + len(_END_OF_HEAD)]
            if not (calls := self.cache.by_head.get(key)):
                calls = self.cache.by_head.get(key := _IDENTIFYING.sub(b"", head))
            # A reader that lags and a server that is draining need uvicorn's care.
            if calls and calls[0].is_plain and not self.flow.write_paused and self.deadline == math.inf:
                if len(data) - len(head) < calls[0].body_length:
                    self._held, self._timer = data, self._timer or self.loop.call_later(_BODY_WAIT, self._release)
                    self.waiting_since = self.loop.time()
                    return
                identifying = [] if key is head else _IDENTIFYING.findall(head)
                if self._replay(calls, {name.lower(): value.strip() for name, value in identifying}, data[len(head) :]):
                    return
            self.cache_key = key
        self._stop_timer()
        super().data_received(data)

    def _replay(self, calls: list[CachedCall], headers: dict[bytes, bytes], body: bytes) -> bool:
        record = RequestRecord("POST", calls[0].path, headers, self.client)
        try:
            if not (found := match(calls, body)):
                return False
            cached, arrays = found
            if not (is_quick(prepared := cached.prepared) and (template := cached.template)):
                return False
            record.finished("decode")
            (result,) = within(LOOP_ALLOWANCE, prepared.executable, arrays)
        except Abandoned:
            prepared.timing.seconds = math.inf
            return False
        except Exception:  # The call changes nothing, so the application can run it again.
            return False
        record.finished("run")
        content = template.before + result.tobytes() + template.after
        if self._default_headers is not self.server_state.default_headers:  # The date changes once a second.
            self._default_headers = self.server_state.default_headers
            self._status_lines = STATUS_LINE[200] + as_lines(self._default_headers)
        lines = self._status_lines, template.header_lines, record.request_id
        self.transport.write(b"%s%sx-request-id: %s\r\n\r\n%s" % (*lines, content))

        self._stop_timer()
        self.waiting_since = self.loop.time()
        prepared.timing.seconds, record.op, record.caller = record.stages[-1][1], cached.op, cached.caller
        record.program = cached.program
        self.telemetry.metrics.received_bytes.total += len(body)
        self.telemetry.report(record, 200, len(content))
        return True

    def shutdown(self) -> None:
        self._release()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()  # The application counts the callers that leave.
        super().connection_lost(exc)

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
