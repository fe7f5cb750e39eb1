"""A zero-copy httpx transport for plain HTTP: it sends from the caller's arrays and receives into the result's.

httpx's own copies a body several times on its way, which doubles the time of a large call.
"""

import contextlib
import http.client
import selectors
import socket
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from typing import TypeAlias

import httpx

_MAX_IDLE_CONNECTIONS = 20
_KEEPALIVE_EXPIRY = 5  # seconds, as in httpx. A NAT may forget a connection without telling either end.

_Idle: TypeAlias = list[tuple[http.client.HTTPConnection, float]]
"""Connections, each with the time at which it expires."""


def supports(url: httpx.URL) -> bool:
    """Whether `DirectTransport` can reach the URL. TLS and proxies are left to httpx."""
    is_proxied = urllib.request.getproxies().keys() & {"http", "all"} and not urllib.request.proxy_bypass(url.host)
    return url.scheme == "http" and bool(url.host) and not is_proxied


class DirectTransport(httpx.BaseTransport):
    def __init__(self) -> None:
        self._idle: _Idle = []

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        connection = self._take_idle() or http.client.HTTPConnection(
            request.url.raw_host.decode(), request.url.port or 80
        )
        try:
            if connection.sock is None:
                connection.timeout = timeouts["connect"]
                with _mapping_errors(request, httpx.ConnectTimeout, httpx.ConnectError):
                    connection.connect()
                connection.sock.settimeout(timeouts["read"])  # type: ignore[attr-defined]
            # A server may refuse and hang up before it has read everything. Its reply then says more than our error.
            with contextlib.suppress(httpx.WriteError):
                _write(connection, request)
            with _mapping_errors(request, httpx.ReadTimeout, httpx.ReadError):
                reply = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in reply.getheaders()]
        body = DirectBody(request, reply, connection, self._idle)
        return httpx.Response(reply.status, headers=headers, stream=body, extensions={"body": body})

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _take_idle(self) -> http.client.HTTPConnection | None:
        with contextlib.suppress(IndexError):
            while True:
                connection, expiry = self._idle.pop()
                if time.monotonic() < expiry and not _is_closed(connection.sock):
                    return connection
                connection.close()
        return None


class DirectBody(httpx.SyncByteStream):
    def __init__(
        self,
        request: httpx.Request,
        reply: http.client.HTTPResponse,
        connection: http.client.HTTPConnection,
        idle: _Idle,
    ) -> None:
        self._reply, self._connection, self._idle = reply, connection, idle
        self._reading = partial(_mapping_errors, request, httpx.ReadTimeout, httpx.ReadError)
        self._is_complete = False

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            while piece := self._reply.read(2**16):
                yield piece
            self._finish()

    def peek(self) -> bytes:
        with self._reading():
            return self._reply.peek()

    def read_into(self, buffer: memoryview) -> int:
        """Returns the number of bytes read, which is 0 at the end."""
        with self._reading():
            count = self._reply.readinto(buffer)
            if not count:
                self._finish()
            return count

    def close(self) -> None:
        self._reply.close()
        if self._is_complete and self._connection.sock and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append((self._connection, time.monotonic() + _KEEPALIVE_EXPIRY))
        else:
            self._connection.close()

    def _finish(self) -> None:
        if self._reply.length:  # http.client takes a body that is cut short for one that has ended.
            raise http.client.IncompleteRead(b"", self._reply.length)
        self._is_complete = True


def _write(connection: http.client.HTTPConnection, request: httpx.Request) -> None:
    try:
        connection.putrequest(request.method, request.url.raw_path.decode(), skip_host=True, skip_accept_encoding=True)
        for name, value in request.headers.raw:
            connection.putheader(name, value)
    except ValueError:  # Its own message would repeat the value, which may be a key.
        raise httpx.LocalProtocolError("a header holds a line break") from None
    writing = partial(_mapping_errors, request, httpx.WriteTimeout, httpx.WriteError)
    with writing():
        connection.endheaders()
    assert isinstance(request.stream, httpx.SyncByteStream)
    for piece in request.stream:  # This runs the caller's `on_progress`, whose errors are not the network's.
        rest = memoryview(piece)
        with writing():
            while rest:  # `sendall` would hold all of it to the timeout, and not each wait.
                rest = rest[connection.sock.send(rest) :]


def _is_closed(idle: socket.socket) -> bool:
    """An idle connection has something to read only if the server has closed it."""
    with selectors.DefaultSelector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return bool(selector.select(0))


@contextlib.contextmanager
def _mapping_errors(
    request: httpx.Request, on_timeout: type[httpx.TransportError], otherwise: type[httpx.TransportError]
) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise on_timeout(str(error), request=request) from error
    except http.client.HTTPException as error:
        raise httpx.RemoteProtocolError(str(error), request=request) from error
    except OSError as error:
        raise otherwise(str(error), request=request) from error
