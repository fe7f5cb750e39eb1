"""`Client` and `AsyncClient`, which do the I/O for the flows in `routes`."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self

import httpx

from tensorops.client import files
from tensorops.client.forking import drop_inherited_connections
from tensorops.client.receiving import CHUNK, DIRECT_CHUNK, ResponseBuffer
from tensorops.client.routes import Routes
from tensorops.client.sansio import Flow, Request, Response, Result, Sleep
from tensorops.client.transport import DirectClient, supports, url_of
from tensorops.schemas.codecs import Buffer, coalesced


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
        self._base_url = base_url.rstrip("/")
        self._address = (self._base_url, key, id(transport))
        self._is_direct = transport is None and self._http_class is httpx.Client and supports(httpx.URL(base_url))
        self._transport = transport
        self._connect: Callable[[], Any] = (
            partial(DirectClient, self._base_url, headers, timeout, self._report)
            if self._is_direct
            else partial(self._http_class, headers=headers, timeout=timeout, transport=transport)
        )
        self._by_process = {os.getpid(): self._connect()}

    @property
    def _http(self) -> Any:
        """This process's HTTP client. A forked child makes its own, and leaves its parent's alone."""
        if (process := os.getpid()) not in self._by_process:
            drop_inherited_connections(self._transport)
            self._by_process.setdefault(process, self._connect())
        return self._by_process[process]

    def _built(self, request: Request, pieces: Any) -> httpx.Request:
        length, http = request.length, self._http
        headers = {**request.headers, **({"content-length": str(length)} if length else {})}
        content = pieces if length > CHUNK else b"".join(files.read(request.parts))
        url = url_of(self._base_url, request.path)
        timeout = httpx.Timeout(**http.timeout.as_dict() | {"read": request.read_timeout(http.timeout.read)})
        options = {"content": content, "headers": headers, "params": request.params or None, "timeout": timeout}
        return http.build_request(request.method, url, **options)  # type: ignore[no-any-return]

    def _chunks(self, request: Request) -> Iterator[Buffer]:
        sent, total, size = 0, request.length, DIRECT_CHUNK if self._is_direct else CHUNK
        for part in coalesced(files.read(request.parts), CHUNK):
            for start in range(0, len(part), size):
                piece = memoryview(part)[start : start + size]
                yield piece if self._is_direct else bytes(piece)
                if total > CHUNK:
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
            if self._is_direct:
                return self._http.send(request, self._chunks(request))  # type: ignore[no-any-return]
            with closing(self._http.send(self._built(request, self._chunks(request)), stream=True)) as response:
                body = ResponseBuffer(response.status_code, response.headers, self._report)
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
            for piece in self._chunks(request):
                yield piece

        try:
            async with aclosing(await self._http.send(self._built(request, chunks()), stream=True)) as response:
                body = ResponseBuffer(response.status_code, response.headers, self._report)
                async for chunk in response.aiter_bytes():
                    body.add(chunk)
                return body.response()
        except httpx.TransportError as error:
            return error
