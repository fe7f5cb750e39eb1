"""Counts and times for each version of each program.

They are kept by revision, which only the program's own namespace can look up. With several workers, each keeps its
rows in files that it maps, so that any of them can add up all, and a count is never behind its reply for long.
"""

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorops.service.telemetry.metrics import SHARED_FOLDER
from tensorops.service.telemetry.record import RequestRecord


class Figures(NamedTuple):
    """Times are in seconds. Those of the stages are of the calls that succeeded."""

    successes: float = 0
    success_time: float = 0
    failures: float = 0
    failure_time: float = 0
    executions: float = 0
    queue_time: float = 0
    input_time: float = 0
    run_time: float = 0
    output_time: float = 0
    last_call: float = 0


_ROW = np.dtype([("revision", "S32"), ("figures", np.float64, len(Figures._fields))])
_PAGE_BYTES = 512 * _ROW.itemsize
_SUFFIX = ".programs"
_SUCCESSES, _SUCCESS_TIME, _FAILURES, _FAILURE_TIME, _EXECUTIONS, _QUEUE, _INPUT, _RUN, _OUTPUT, _LAST = range(10)
_STAGES = {"read": _INPUT, "queue": _QUEUE, "decode": _INPUT, "plan": _INPUT, "run": _RUN, "encode": _OUTPUT}


class ProgramFigures:
    def __init__(self) -> None:
        self._folder = os.environ.get(SHARED_FOLDER)
        self._rows: dict[str, memoryview[float]] = {}
        self._unused, self._private = self._unused_rows(), list[bytearray]()

    def count(self, revision: str, request: RequestRecord, seconds: float, *, has_succeeded: bool) -> None:
        """Only from the event loop."""
        if not (row := self._rows.get(revision)):
            (unused := next(self._unused))[:32] = revision.encode().ljust(32, b"\0")
            row = self._rows[revision] = unused[32:].cast("d")
        row[_LAST] = time.time()
        if not has_succeeded:
            row[_FAILURES] += 1
            row[_FAILURE_TIME] += seconds
            return
        row[_SUCCESSES] += 1
        row[_SUCCESS_TIME] += seconds
        row[_EXECUTIONS] += 1 / request.batch_size
        for stage, spent in request.stages:
            row[_STAGES[stage]] += spent

    def totals(self, revisions: Collection[str]) -> dict[str, Figures]:
        """Over all the workers of this node, since it started."""
        files = Path(self._folder).glob(f"*{_SUFFIX}") if self._folder else ()
        pages = [*map(bytes, self._private), *(file.read_bytes() for file in files)]
        rows = np.frombuffer(b"".join(page for page in pages if len(page) == _PAGE_BYTES), _ROW)
        found = {revision: rows["figures"][rows["revision"] == revision.encode()] for revision in revisions}
        return {
            revision: Figures(*own.sum(0).tolist())._replace(last_call=float(own[:, _LAST].max(initial=0)))
            for revision, own in found.items()
        }

    def _unused_rows(self) -> Iterator[memoryview]:
        while True:
            page = memoryview(self._new_page())
            yield from (page[start : start + _ROW.itemsize] for start in range(0, _PAGE_BYTES, _ROW.itemsize))

    def _new_page(self) -> mmap.mmap | bytearray:
        with contextlib.suppress(OSError):  # Then only this worker sees them.
            if self._folder:
                with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=self._folder, delete=False) as file:
                    file.write(bytes(_PAGE_BYTES))  # A write to a hole in a mapped file would crash on a full disk.
                    file.flush()
                    return mmap.mmap(file.fileno(), _PAGE_BYTES)
        self._private.append(bytearray(_PAGE_BYTES))
        return self._private[-1]
