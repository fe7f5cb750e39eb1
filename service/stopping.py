"""Ending in time after SIGTERM, whatever a thread or a child process is stuck in."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from types import FrameType

log = logging.getLogger("tensorops")


def end_after_a_signal(seconds: float) -> None:
    """Adds to the handlers that are set now. Children get the signal at once, and are killed with this process."""

    def end() -> None:
        for child in multiprocessing.active_children():
            child.terminate()
        time.sleep(seconds)
        log.error("the process has not ended %g s after its signal, and ends now", seconds)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(1)

    def handle(number: int, frame: FrameType | None) -> None:
        threading.Thread(target=end, name="tensorops-end", daemon=True).start()
        if callable(earlier := handlers[number]):
            earlier(number, frame)

    handlers = {int(number): signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
