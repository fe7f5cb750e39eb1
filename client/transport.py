"""Plain HTTP over the client's own sockets: it sends from the caller's arrays and receives into the result's.

httpx copies a body several times on its way, which doubles the time of a large call. Its requests and responses also
take longer to build than a small model does to run.
"""

import contextlib
import socket
import time
import urllib.request
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain

import httptools
import httpx

from tensorops.client.receiving import CHUNK, Progress, ResponseBuffer
from tensorops.client.sansio import Request, Response
from tensorops.schemas.codecs import Buffer, coalesced
from tensorops.schemas.limits import KIB

_MAX_IDLE_CONNECTIONS = 20
_KEEPALIVE_EXPIRY = 5  # seconds, as in httpx. A NAT may forget a connection without telling either end.


def supports(url: httpx.URL) -> bool:
    """Whether `DirectClient` can reach the URL. TLS, proxies and passwords are left to httpx."""
    is_proxied = urllib.request.getproxies().keys() & {"http", "all"} and not urllib.request.proxy_bypass(url.host)
    return url.scheme == "http" and bool(url.host) and not (is_proxied or url.userinfo)


@lru_cache(256)
def url_of(base: str, path: str) -> httpx.URL:
    return httpx.URL(base + path)


class DirectClient:
    """It raises httpx's errors, and keeps cookies as httpx does, since load balancers use them."""

    def __init__(self, base_url: str, headers: Mapping[str, str], timeout: float | None, report: Progress) -> None:
        url = httpx.URL(base_url)
        self._base_url, self._address, self._timeout = base_url, (url.raw_host.decode(), url.port or 80), timeout
        self._headers, self._report = {"host": url.netloc.decode(), "user-agent": "tensorops", **headers}, report
        self._cookies = httpx.Cookies()
        self._idle: list[tuple[socket.socket, float]] = []  # each with the time at which it expires

    def send(self, request: Request, body: Iterable[Buffer]) -> Response:
        head = self._head(request)
        connection = self._take_idle() or self._connect()
        try:
            _write(connection, coalesced(chain([head], body), CHUNK))
            if (patience := request.read_timeout(self._timeout)) != self._timeout:
                connection.settimeout(patience)
            reply, response = _read(connection, self._report)
        except BaseException:
            connection.close()
            raise
        if reply.keeps_alive and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append((connection, time.monotonic() + _KEEPALIVE_EXPIRY))
        else:
            connection.close()
        if "set-cookie" in response.headers:
            self._cookies.extract_cookies(httpx.Response(200, headers=reply.fields, request=self._for_cookies(request)))
        if "content-encoding" in response.headers:
            decoded = httpx.Response(200, headers=reply.fields, content=bytes(response.body)).content
            return response._replace(body=memoryview(decoded))
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _head(self, request: Request) -> bytes:
        headers = {**self._headers, **request.headers}
        if request.method != "GET":
            headers["content-length"] = str(request.length)
        if self._cookies and (cookie := self._for_cookies(request).headers.get("cookie")):
            headers["cookie"] = cookie
        if "\r" in (values := "".join(headers.values())) or "\n" in values:
            raise httpx.LocalProtocolError("a header holds a line break")  # Its value may be a key.
        query = f"?{httpx.QueryParams(request.params)}" if request.params else ""
        target, lines = url_of(self._base_url, request.path).raw_path.decode(), map(": ".join, headers.items())
        return "\r\n".join([f"{request.method} {target}{query} HTTP/1.1", *lines, "\r\n"]).encode()

    def _for_cookies(self, request: Request) -> httpx.Request:
        return httpx.Request(request.method, url_of(self._base_url, request.path), cookies=self._cookies)

    def _connect(self) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, self._timeout)
        except OSError as error:
            kind = httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.ConnectError
            raise kind(str(error)) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _take_idle(self) -> socket.socket | None:
        with contextlib.suppress(IndexError):
            while True:
                connection, expiry = self._idle.pop()
                if time.monotonic() < expiry and _is_open(connection):
                    connection.settimeout(self._timeout)
                    return connection
                connection.close()
        return None


class _Reply:
    """What the parser has found so far."""

    status, keeps_alive, is_complete = 0, False, False

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.fields: list[tuple[bytes, bytes]] = []
        self.chunks: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value))

    def on_headers_complete(self) -> None:
        if self.status:
            raise httptools.HttpParserError  # A second reply, to no request.
        if self.parser.get_status_code() < 200:
            self.fields.clear()
        else:
            self.status, self.keeps_alive = self.parser.get_status_code(), self.parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)


def _write(connection: socket.socket, pieces: Iterable[Buffer]) -> None:
    for piece in pieces:  # This runs the caller's `on_progress`, whose errors are not the network's.
        rest = memoryview(piece)
        try:
            while rest:  # `sendall` would hold all of it to the timeout, and not each wait.
                rest = rest[connection.send(rest) :]
        except TimeoutError as error:
            raise httpx.WriteTimeout(str(error)) from error
        except OSError:  # A server may refuse and hang up before it has read everything. Its reply then says why.
            return


def _read(connection: socket.socket, report: Progress) -> tuple[_Reply, Response]:
    reply, received = _Reply(), memoryview(bytearray(64 * KIB))

    def parse_more(*, may_end: bool = False) -> None:
        count = _receive(connection, received, may_end=may_end)
        try:
            reply.parser.feed_data(received[:count])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(f"the reply is not HTTP: {error}") from error
        reply.is_complete |= not count

    while not reply.status:
        parse_more()
    headers = {name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in reply.fields}
    body = ResponseBuffer(reply.status, headers, report)
    while True:
        while reply.chunks:
            body.add(reply.chunks.pop(0))
        if reply.is_complete or body.read_rest(lambda place: _receive(connection, place)):
            return reply, body.response()
        parse_more(may_end=not headers.keys() & {"content-length", "transfer-encoding"})


def _receive(connection: socket.socket, place: memoryview, *, may_end: bool = False) -> int:
    try:
        count = connection.recv_into(place)
    except OSError as error:
        raise (httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError)(str(error)) from error
    if not (count or may_end):
        raise httpx.RemoteProtocolError("the connection was closed before the reply's end")
    return count


def _is_open(idle: socket.socket) -> bool:
    """An idle connection has something to read only if the server has closed it."""
    idle.setblocking(False)
    try:
        idle.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
