"""Sending a reply. A large one goes out of the result's own memory, at the pace of its reader."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorops.ops.engine import NamedTensor
from tensorops.schemas.codecs import JSON, Buffer, Encoded, coalesced
from tensorops.schemas.errors import TensorOpsError, Timeout, Unauthorized
from tensorops.schemas.limits import KIB, MIB
from tensorops.service.http.context import RequestContext

_SLICE = 4 * MIB
_JOINED = 128 * KIB
_HIGH_WATER = 64 * KIB  # A send returns once the transport holds no more than this.


class Reply(Response):
    def __init__(
        self, content: Encoded, media_type: str | None, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        if isinstance(content, list) and sum(map(len, content)) <= _HIGH_WATER:
            content = b"".join(content)
        self.content, self.status_code, self.background = content, status, None
        self.media_type, self.extra_headers = media_type, headers or {}
        self.raw_headers = [(b"content-type", media_type.encode())] if media_type else []
        if isinstance(content, bytes | list) and status not in (204, 304):
            length = len(content) if isinstance(content, bytes) else sum(map(len, content))
            self.raw_headers.append((b"content-length", b"%d" % length))
        if headers:
            self.raw_headers += [(name.encode(), value.encode()) for name, value in headers.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        if isinstance(self.content, bytes) and len(self.content) <= _HIGH_WATER:
            await send(start)
            await send({"type": "http.response.body", "body": self.content})
            return
        context: RequestContext = scope["tensorops"]
        if context.method == "HEAD":
            await send(start)
            await send({"type": "http.response.body"})
            return
        connection, patience = context.connection, context.settings.write_timeout
        try:
            async with asyncio.timeout(patience) as stall:
                await send(start)
                async for piece in self._pieces():
                    if connection and connection.is_lost:
                        return
                    stall.reschedule(asyncio.get_running_loop().time() + patience)
                    # ASGI asks for bytes. Our own protocol is known to take a view.
                    await send(
                        {"type": "http.response.body", "body": piece if connection else bytes(piece), "more_body": True}
                    )
                await send({"type": "http.response.body"})
        except TimeoutError:
            if connection:
                connection.abort()
                await asyncio.wait([connection.lost])

    async def _pieces(self) -> AsyncIterator[Buffer]:
        if not isinstance(self.content, bytes | list):
            while (piece := await asyncio.to_thread(next, self.content, None)) is not None:
                yield piece
            return
        for joined in coalesced([self.content] if isinstance(self.content, bytes) else self.content, _JOINED):
            part = memoryview(joined)
            # The tail is a copy, so that what the transport still holds at the end does not pin the whole result.
            end = len(part) - _HIGH_WATER if len(part) > 2 * _JOINED else 0
            for start in range(0, end, _SLICE):
                yield part[start : min(start + _SLICE, end)]
            yield bytes(part[end:])


class Encoder(Protocol):
    def __call__(self, results: Sequence[NamedTensor], seed: int | None = None) -> Reply:
        """The reply to a call. An output that was stored has no data, and the stored tensor as `origin`."""


def problem(error: TensorOpsError, path: str) -> Reply:
    headers = {"retry-after": "1"} if error.status == 503 else {}
    if isinstance(error, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    if isinstance(error, Timeout):
        headers["connection"] = "close"
    if path.partition("/")[2].partition("/")[0] == "v2":  # The Open Inference Protocol has an error form of its own.
        status = 400 if error.status in (409, 413, 415, 422) else error.status
        return Reply(JSON.encode({"error": error.detail, "code": error.code}), JSON.media_type, status, headers)
    return Reply(JSON.encode(error.to_problem()), "application/problem+json", error.status, headers)
