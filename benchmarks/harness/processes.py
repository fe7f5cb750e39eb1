"""Child processes that end with the block that started them."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks.harness.environments import ROOT
from benchmarks.harness.rows import Missing

_PATIENCE = 5
_NOT_INHERITED = (
    "OPENBLAS_CORETYPE",  # with the next, pins OpenBLAS to the slower kernels of an older processor
    "OPENBLAS_L2_SIZE",
    "PYTHONDONTWRITEBYTECODE",  # would have every start compile the source again
    "TENSOROPS_API_KEY",
    "TENSOROPS_API_KEYS",
)


class Process:
    """A command in a process group of its own, so that signals reach its children too."""

    def __init__(self, command: Sequence[object], variables: Mapping[str, object], **pipes: Any) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            env=inherited | {name: str(value) for name, value in variables.items()},
            cwd=ROOT,
            process_group=0,
            **{"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log, **pipes},
        )
        self.pid = self.popen.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # The leader alone is asked first: Triton removes its shared memory only if it stops its child itself.
        self.popen.terminate()
        self.signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_PATIENCE)
        self.signal(signal.SIGKILL)
        self.popen.wait()
        self._log.close()

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def wait_until_idle(self) -> None:
        """Until it and its children take under a tenth of a core."""
        before = -2
        while (now := self._ticks()) - before > 1:
            before = now
            time.sleep(0.2)

    def _ticks(self) -> int:
        total = 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                total += sum(map(int, fields[11:15])) if self.pid in (int(fields[1]), int(fields[2])) else 0
        return total

    def failure(self, what: str) -> Missing:
        """An error that carries the process's last words."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return Missing(f"{what}: {' '.join(lines[-2:]) or 'it printed nothing'}")
