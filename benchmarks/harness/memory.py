"""A process's private memory: its resident anonymous pages, without mapped files or shared memory."""

import threading
from collections.abc import Callable
from pathlib import Path

_SAMPLE_SECONDS = 0.002


def private_bytes(pid: int) -> int:
    return _status(pid)["RssAnon"]


def resident_bytes(pid: int) -> int:
    """With mapped files and shared memory too."""
    return _status(pid)["VmRSS"]


def peak_resident_bytes(pid: int) -> int:
    return _status(pid)["VmHWM"]


def peak_private_bytes(pid: int, action: Callable[[], object]) -> int:
    """The most that the process held while `action` ran.

    Sampling can miss a brief peak. The kernel's high-water mark cannot, but it includes mapped files,
    so the most that those were seen to take comes off it. The larger of the two answers counts.
    """
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the high-water mark
    samples = [_status(pid)]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(_status(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    samples.append(_status(pid))
    mapped = max(status["RssFile"] + status["RssShmem"] for status in samples)
    return max(samples[-1]["VmHWM"] - mapped, *(status["RssAnon"] for status in samples))


def growth(pid: int, action: Callable[[], object]) -> int:
    """How far `action` raised private memory. Use a fresh process: one that has kept its buffers shows nothing."""
    before = private_bytes(pid)
    return peak_private_bytes(pid, action) - before


def _status(pid: int) -> dict[str, int]:
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
