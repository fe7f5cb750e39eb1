"""An HTTP client that adds next to nothing: prebuilt bytes go out, and replies land in one reused buffer."""

import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from benchmarks.harness.rows import Missing

LOOPBACK = "127.0.0.1"
_LONGEST_HEAD = 2**14
_LONGEST_SIZE = 18
_TIMEOUT = struct.pack("ll", 60, 0)

# Pages are taken only as they are written, so room for the largest reply costs nothing.
_buffer = memoryview(np.empty(2**30, np.uint8))


class Reply(NamedTuple):
    head: bytes
    """In lower case."""
    body: memoryview
    """Valid until the next reply on any connection."""

    def number(self, header: bytes) -> int:
        return _number(self.head, header)


def request(method: str, path: str, body: bytes = b"", headers: Mapping[str, object] | None = None) -> bytes:
    fields = {"Host": LOOPBACK, "Content-Length": len(body), **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode() + body


class Connection:
    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((LOOPBACK, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # Python's own timeout would add a poll to each call.
            self._socket.setsockopt(socket.SOL_SOCKET, option, _TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.close()

    def send(self, message: bytes) -> Reply:
        """The reply to a whole request. Any status but success is `Missing`."""
        self._socket.sendall(message)
        filled, end = 0, -1
        while end < 0:
            filled += self._receive(_buffer[filled:_LONGEST_HEAD])
            end = bytes(_buffer[:filled]).find(b"\r\n\r\n")
        head, start = bytes(_buffer[: end + 2]).lower(), end + 4
        if b"transfer-encoding: chunked" in head:
            stop = self._join_chunks(start, filled)
        else:
            stop = start + (0 if head[9:12] == b"204" else _number(head, b"content-length"))
            while filled < stop:
                filled += self._receive(_buffer[filled:stop])
        if head[9:10] != b"2":
            raise Missing(f"status {head[9:12].decode()}: {bytes(_buffer[start:stop][:200]).decode(errors='replace')}")
        return Reply(head, _buffer[start:stop])

    def _join_chunks(self, start: int, filled: int) -> int:
        """Read a chunked body, close the gaps that its framing leaves, and say where it ends."""
        stop = position = start
        while True:
            while b"\r\n" not in (line := bytes(_buffer[position : min(position + _LONGEST_SIZE, filled)])):
                filled += self._receive(_buffer[filled:])
            digits = line.index(b"\r\n")
            size, data = int(line[:digits], 16), position + digits + 2
            position = data + size + 2
            while filled < position:
                filled += self._receive(_buffer[filled:])
            if not size:
                return stop
            _buffer[stop : stop + size] = _buffer[data : data + size]
            stop += size

    def _receive(self, into: memoryview) -> int:
        if not (received := self._socket.recv_into(into)):
            raise Missing("the server closed the connection")
        return received


def _number(head: bytes, header: bytes) -> int:
    _, found, rest = head.partition(b"\r\n" + header + b":")
    if not found:
        raise Missing(f"the reply has no {header.decode()} header")
    return int(rest[: rest.index(b"\r")])
