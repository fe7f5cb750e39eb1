"""`Client` and `AsyncClient`, which do the I/O for the flows in `routes`."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, Self

import httpx
import numpy as np

from tensorops.client.forking import drop_inherited_connections
from tensorops.client.routes import Routes
from tensorops.client.sansio import Flow, Request, Response, Result, Sleep
from tensorops.client.transport import DirectBody, DirectTransport, supports
from tensorops.schemas import buffers
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB, MIB

_CHUNK = 256 * KIB  # httpx copies what it sends, and a copy this small stays in the cache
_DIRECT_CHUNK = 2 * MIB  # between two reports of progress


class _BaseClient(Routes):
    _http_class: Any

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 90,
        retries: int = 3,
        transport: Any = None,
        on_progress: Callable[[int, int | None], None] | None = None,
    ) -> None:
        """`api_key` defaults to `TENSOROPS_API_KEY`. `timeout` is in seconds, for each wait on the network.

        A request that meets an overloaded or unreachable service is retried up to `retries` times.
        `transport` is an httpx transport, for a Unix socket or TLS options. `on_progress` is called
        with the bytes done and the total while a large body is sent or received.
        """
        self._retries, self._temporaries = retries, {}
        self._report = on_progress or (lambda done, total: None)
        key = api_key or os.environ.get("TENSOROPS_API_KEY")
        headers = {"accept-encoding": "identity", **({"authorization": f"Bearer {key}"} if key else {})}
        base_url = url if "://" in url else f"http://{url}"
        self._address = (base_url.rstrip("/"), key, id(transport))
        self._is_direct = transport is None and self._http_class is httpx.Client and supports(httpx.URL(base_url))
        self._transport = DirectTransport() if self._is_direct else transport
        self._connect = partial(
            self._http_class, base_url=base_url, headers=headers, timeout=timeout, transport=self._transport
        )
        self._by_process = {os.getpid(): self._connect()}

    @property
    def _http(self) -> Any:
        """This process's httpx client. A forked child makes its own, and leaves its parent's alone."""
        if (process := os.getpid()) not in self._by_process:
            drop_inherited_connections(self._transport)
            self._by_process.setdefault(process, self._connect())
        return self._by_process[process]

    def _stream(self, request: Request, pieces: Any) -> Any:
        length = sum(map(len, request.parts))
        headers = {**request.headers, **({"content-length": str(length)} if length else {})}
        content = pieces if length > _CHUNK else b"".join(request.parts)
        return self._http.stream(request.method, request.path, content=content, headers=headers, params=request.params)

    def _chunks(self, parts: list[Buffer]) -> Iterator[Buffer]:
        sent, total, size = 0, sum(map(len, parts)), _DIRECT_CHUNK if self._is_direct else _CHUNK
        for part in parts:
            for start in range(0, len(part), size):
                piece = memoryview(part)[start : start + size]
                yield piece if self._is_direct else bytes(piece)
                self._report(sent := sent + len(piece), total)


class Client(_BaseClient):
    """A pool of connections to one service. It may be shared between threads, and used after a fork."""

    _http_class = httpx.Client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._run(self._drop_temporaries(even_in_use=True))
        self._http.close()

    def _run(self, flow: Flow[Result]) -> Result:
        outcome: Any = None
        while True:
            try:
                step = flow.send(outcome)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            if isinstance(step, Sleep):
                time.sleep(step.seconds)
            else:
                outcome = self._send(step)

    def _send(self, request: Request) -> Response | httpx.TransportError:
        try:
            with self._stream(request, self._chunks(request.parts)) as response:
                body = _ResponseBuffer(response, self._report)
                if self._is_direct and body.size:
                    body.read_from(response.extensions["body"])
                else:
                    for chunk in response.iter_bytes():
                        body.add(chunk)
                return body.response()
        except httpx.TransportError as error:
            return error


class AsyncClient(_BaseClient):
    """`Client` for asyncio: the same methods, to be awaited."""

    _http_class = httpx.AsyncClient

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._run(self._drop_temporaries(even_in_use=True))
        await self._http.aclose()

    async def _run(self, flow: Flow[Result]) -> Result:
        outcome: Any = None
        while True:
            try:
                step = flow.send(outcome)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            outcome = await (asyncio.sleep(step.seconds) if isinstance(step, Sleep) else self._send(step))

    async def _send(self, request: Request) -> Response | httpx.TransportError:
        async def chunks() -> AsyncIterator[Buffer]:
            for piece in self._chunks(request.parts):
                yield piece

        try:
            async with self._stream(request, chunks()) as response:
                body = _ResponseBuffer(response, self._report)
                async for chunk in response.aiter_bytes():
                    body.add(chunk)
                return body.response()
        except httpx.TransportError as error:
            return error


class _ResponseBuffer:
    """Collects a response body in writable memory. The decoded tensors are views of it."""

    def __init__(self, response: httpx.Response, report: Callable[[int, int | None], None]) -> None:
        self._response, self._report = response, report
        is_sized = "content-length" in response.headers and "content-encoding" not in response.headers
        self.size = int(response.headers["content-length"]) if is_sized else None
        self._memory: Any = bytearray() if self.size is None else None
        self._filled = 0

    def add(self, chunk: bytes) -> None:
        if self._memory is None:
            self._memory = self._allocate(chunk)
        self._memory[self._filled : self._filled + len(chunk)] = chunk
        self._advance(len(chunk))

    def read_from(self, source: DirectBody) -> None:
        self._memory = self._allocate(source.peek())
        while count := source.read_into(self._memory[self._filled : self._filled + _DIRECT_CHUNK]):
            self._advance(count)

    def response(self) -> Response:
        body = memoryview(self._memory if self._filled else b"")[: self._filled]
        return Response(self._response.status_code, self._response.headers, body)

    def _advance(self, count: int) -> None:
        self._filled += count
        if self._filled > _CHUNK:
            self._report(self._filled, self.size)

    def _allocate(self, first: bytes) -> memoryview:
        """Offsets the buffer so that the first large tensor is aligned and needs no copy."""
        assert self.size is not None
        marker = first.find(_LARGE_DATA, 0, 1024)
        padding = -(marker + len(_LARGE_DATA) + 4) % 64 if marker >= 0 else 0
        return buffers.empty((padding + self.size,), np.dtype(np.uint8)).data[padding:]


_LARGE_DATA = b"\xa4data\xc6"  # in msgpack, the key "data" and the start of a bin with a 4-byte length
