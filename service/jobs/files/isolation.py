"""Runs a decoder in a child process, where a damaged file can crash or hang nothing else.

A child opens a local file itself, and asks its parent for the ranges of any other. It is kept for the next task.
"""

import atexit
import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs.stored import Stored
from tensorops.schemas.errors import InvalidTensor, TensorOpsError, Unavailable
from tensorops.schemas.limits import MIB, Limits
from tensorops.service.jobs.files.decoders import Answer, Decoder
from tensorops.service.jobs.files.seekable import File, Ranges

_CPU_SECONDS = 5  # for any task, and one more for each MiB that it decodes
_LONGEST_IDLE = 60  # seconds
_POLL = 0.05
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_SIZE = struct.Struct("Q")


def run_isolated(decoder: Decoder, task: Callable[[Stored, Limits], Answer], file: File, nbytes: int) -> Answer:
    """As `decoder.run`, for a task that decodes about `nbytes`."""
    child, seconds = _take_child(), _CPU_SECONDS + nbytes // MIB
    try:
        child.channel.send((decoder, task, file.size if isinstance(file, Ranges) else file, seconds))
        while isinstance(reply := child.channel.receive(), range):
            child.channel.send(np.frombuffer(cast(Ranges, file).fetch(reply.start, reply.stop), np.uint8))
    except _Closed:
        raise _cause_of_death(child.end(wait=True), decoder.form.title, seconds) from None
    except BaseException:
        child.end()
        raise
    _idle.append((time.monotonic(), child))
    answer, error = reply
    if error:
        raise error
    return cast(Answer, answer)


def _cause_of_death(status: int, title: str, seconds: int) -> TensorOpsError:
    if -status == signal.SIGPROF:
        return InvalidTensor(f"the {title} file is damaged: its decoder had not ended after {seconds} s of CPU time")
    if -status in _CRASHES:
        return InvalidTensor(f"the {title} file is damaged: its decoder crashed ({signal.Signals(-status).name})")
    return Unavailable(f"the process that decodes {title} files was stopped, with status {status}")


class _Closed(Exception):
    """The process at the other end has gone."""


class _Channel:
    """Pickles over a socket. An array's bytes go beside the pickle, so that they are not copied into it."""

    def __init__(self, connection: socket.socket, waiting: Callable[[], None]) -> None:
        self.connection, self._waiting = connection, waiting

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        head = pickle.dumps((body, [buffer.raw().nbytes for buffer in buffers]))
        for part in (memoryview(_SIZE.pack(len(head)) + head), *(buffer.raw() for buffer in buffers)):
            self._transfer(self.connection.send, part)

    def receive(self) -> Any:
        body, sizes = pickle.loads(self._read(*_SIZE.unpack(self._read(_SIZE.size))))
        return pickle.loads(body, buffers=[self._read(size) for size in sizes])

    def _read(self, size: int) -> memoryview:
        self._transfer(self.connection.recv_into, view := np.empty(size, np.uint8).data)
        return view

    def _transfer(self, move: Callable[[memoryview], int], view: memoryview) -> None:
        while view:
            try:
                if not (count := move(view)):
                    raise _Closed
                view = view[count:]
            except TimeoutError:
                self._waiting()
            except ConnectionError:
                raise _Closed from None


class _Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent.
            )
        ours.settimeout(_POLL)
        self.channel = _Channel(ours, check_cancelled)

    def end(self, *, wait: bool = False) -> int:
        self.channel.connection.close()
        if not wait:
            self.process.kill()
        return self.process.wait()


_idle = deque[tuple[float, _Child]]()
"""Each with the time since which it is. A child that is left there ends by itself."""


def _take_child() -> _Child:
    with suppress(IndexError):
        while True:
            since, child = _idle.pop()
            if time.monotonic() - since < _LONGEST_IDLE / 2 and child.process.poll() is None:
                return child
            child.end()
    return _Child()


@atexit.register
def _end_children() -> None:
    while _idle:
        _idle.pop()[1].end()


def serve() -> None:
    """A child's life. Its standard input is the socket."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = _Channel(socket.socket(fileno=0), sys.exit)

    def fetch(start: int, stop: int) -> memoryview:
        channel.send(range(start, stop))
        return memoryview(channel.receive())

    while True:
        channel.connection.settimeout(_LONGEST_IDLE)
        decoder, task, file, seconds = channel.receive()
        channel.connection.settimeout(None)
        try:
            decoder.form.opener()  # Importing is not on the file's time.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            channel.send((decoder.run(task, Ranges(file, fetch) if isinstance(file, int) else file), None))
        except Exception as error:
            channel.send((None, error))
        signal.setitimer(signal.ITIMER_PROF, 0)
