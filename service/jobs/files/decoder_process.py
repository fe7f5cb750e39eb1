"""The child process of `isolation`. It imports nothing of the engine, and so starts quickly."""

import pickle
import resource
import signal
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorops.schemas import buffers
from tensorops.schemas.limits import MIB
from tensorops.service.jobs.files.seekable import Ranges

LONGEST_IDLE = 60
"""The seconds after which a child that has no task ends."""

_SIZE = struct.Struct("Q")


class Closed(Exception):
    """The process at the other end has gone."""


class Channel:
    """Pickles over a socket. An array's bytes go beside the pickle, so that they are not copied into it."""

    def __init__(self, connection: socket.socket, waiting: Callable[[], None]) -> None:
        self.connection, self._waiting = connection, waiting

    def send(self, message: object) -> None:
        arrays: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=arrays.append)
        head = pickle.dumps((body, [array.raw().nbytes for array in arrays]))
        for part in (memoryview(_SIZE.pack(len(head)) + head), *(array.raw() for array in arrays)):
            self._transfer(self.connection.send, part)

    def receive(self) -> Any:
        body, sizes = pickle.loads(self._read(*_SIZE.unpack(self._read(_SIZE.size))))
        return pickle.loads(body, buffers=[self._read(size) for size in sizes])

    def _read(self, size: int) -> memoryview:
        self._transfer(self.connection.recv_into, view := buffers.empty((size,), np.dtype(np.uint8)).data)
        return view

    def _transfer(self, move: Callable[[memoryview], int], view: memoryview) -> None:
        while view:
            try:
                if not (count := move(view)):
                    raise Closed
                view = view[count:]
            except TimeoutError:
                self._waiting()
            except ConnectionError:
                raise Closed from None


def serve() -> None:
    """A child's life. Its standard input is the socket."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    bytes(16 * MIB)  # As in the server: glibc then keeps a freed chunk's memory, so the next takes no page faults.
    channel = Channel(socket.socket(fileno=0), sys.exit)

    def fetch(start: int, stop: int) -> memoryview:
        channel.send(range(start, stop))
        return memoryview(channel.receive())

    while True:
        channel.connection.settimeout(LONGEST_IDLE)
        decoder, task, file, seconds = channel.receive()
        channel.connection.settimeout(None)
        try:
            decoder.form.opener()  # Importing is not on the file's time.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            channel.send((decoder.run(task, Ranges(file, fetch) if isinstance(file, int) else file), None))
        except Exception as error:
            channel.send((None, error))
        signal.setitimer(signal.ITIMER_PROF, 0)
