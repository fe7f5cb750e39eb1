"""The floor for any server: read a request into a reused buffer, then send as many bytes as its path says."""

import re
import socket
import sys
from functools import cache

import numpy as np

_HEAD = re.compile(rb"\w+ /(\d+) .*?Content-Length: (\d+)\r\n.*?\r\n", re.DOTALL)
_buffer = memoryview(np.empty(2**30, np.uint8))


@cache
def _reply(size: int) -> memoryview:
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size
    reply = memoryview(np.ones(len(head) + size, np.uint8))
    reply[: len(head)] = head
    return reply


def _serve(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The harness writes a request at once, so the first read holds all of its head.
    while filled := connection.recv_into(_buffer):
        head = _HEAD.match(_buffer[:filled])
        size, end = int(head[1]), head.end() + int(head[2])
        while filled < end:
            if not (received := connection.recv_into(_buffer[filled:end])):
                return
            filled += received
        connection.sendall(_reply(size))


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
        while True:
            with listener.accept()[0] as accepted:
                _serve(accepted)
