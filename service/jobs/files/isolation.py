"""Runs a decoder in a child process, where a damaged file can crash or hang nothing else.

A child opens a local file itself, and asks its parent for the ranges of any other. It is kept for the next task.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs.stored import Stored
from tensorops.schemas.errors import InvalidTensor, TensorOpsError, Unavailable
from tensorops.schemas.limits import MIB, Limits
from tensorops.service.jobs.files.decoder_process import LONGEST_IDLE, Channel, Closed, serve
from tensorops.service.jobs.files.decoders import Answer, Decoder
from tensorops.service.jobs.files.seekable import File, Ranges

_CPU_SECONDS = 5  # for any task, and one more for each MiB that it decodes
_POLL = 0.05
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


def run_isolated(decoder: Decoder, task: Callable[[Stored, Limits], Answer], file: File, nbytes: int) -> Answer:
    """As `decoder.run`, for a task that decodes about `nbytes`."""
    child, seconds = _take_child(), _CPU_SECONDS + nbytes // MIB
    try:
        child.channel.send((decoder, task, file.size if isinstance(file, Ranges) else file, seconds))
        while isinstance(reply := child.channel.receive(), range):
            child.channel.send(np.frombuffer(cast(Ranges, file).fetch(reply.start, reply.stop), np.uint8))
    except Closed:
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


class _Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {serve.__module__} as child; child.serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent.
            )
        ours.settimeout(_POLL)
        self.channel = Channel(ours, check_cancelled)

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
            if time.monotonic() - since < LONGEST_IDLE / 2 and child.process.poll() is None:
                return child
            child.end()
    return _Child()


@atexit.register
def _end_children() -> None:
    while _idle:
        _idle.pop()[1].end()
