"""One run of the benchmark: what was asked for, and the folders that its suites share."""

import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from benchmarks.harness.environments import PEERS
from benchmarks.harness.processes import Process


@dataclass
class Run:
    scratch: Path
    only: Sequence[str]
    quick: bool
    rounds: int
    start: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def seconds(self) -> float:
        """The length of one contender's turn."""
        return 0.03 if self.quick else 0.08

    def wants(self, case: str) -> bool:
        """Whether this case is to be measured. If so it is announced, as the suite will now be busy with it."""
        wanted = not self.only or any(text.lower() in case.lower() for text in self.only)
        if wanted:
            print(f"{self.elapsed:4.0f} s  {case}", file=sys.stderr)
        return wanted

    def folder(self) -> Path:
        """A new, empty folder that lasts as long as the run."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def kernel_cache(self) -> Path:
        """A new folder with the common kernels, and no fused graph."""
        return shutil.copytree(self._common_kernels, self.folder(), dirs_exist_ok=True)

    def tensorops_variables(self, **settings: object) -> Mapping[str, object]:
        """These settings as variables. The kernel cache is a new one, unless they name it."""
        if "cache_dir" not in settings:
            settings["cache_dir"] = self.kernel_cache()
        return {f"TENSOROPS_{name.upper()}": value for name, value in settings.items()}

    @cached_property
    def _common_kernels(self) -> Path:
        folder = PEERS / "tensorops-kernels"
        with Process([sys.executable, "-m", "tensorops.service", "warm"], {"TENSOROPS_CACHE_DIR": folder}) as process:
            if process.popen.wait():
                raise process.failure("`tensorops warm` failed")
        return folder
