"""Watching a server from outside while it is under load."""

import contextlib
import http.client
import threading
import time
from pathlib import Path


def family(pid):
    """A process and its descendants."""
    found = [pid]
    for parent in found:
        for task in Path(f"/proc/{parent}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, task.read_text().split())
    return found


def status(pid, field):
    """A figure from the kernel, in MiB."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024
    return 0


@contextlib.contextmanager
def probing(port):
    """Gives a list that fills with the seconds that each /healthz takes."""
    waits, stop = [], threading.Event()

    def probe():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            while not stop.wait(0.01):
                started = time.perf_counter()
                connection.request("GET", "/healthz")
                connection.getresponse().read()
                waits.append(time.perf_counter() - started)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield waits
    finally:
        stop.set()
        thread.join()
