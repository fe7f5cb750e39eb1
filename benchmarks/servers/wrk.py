"""Many connections at once, from wrk."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.rows import Missing
from benchmarks.servers.connection import LOOPBACK


class Load(NamedTuple):
    requests_per_second: float
    p99: float


def load(port: int, messages: Sequence[Path], connections: int, seconds: int) -> Load:
    """Send the requests in these files in turn, over and over. One failure voids the figures."""
    if not shutil.which("wrk"):
        raise Missing("wrk is not on PATH; install your system's package of that name")
    script = Path(__file__).with_suffix(".lua")
    options = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", f"--script={script}"]
    command = ["wrk", *options, f"http://{LOOPBACK}:{port}", "--", *map(str, messages)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise Missing(f"wrk failed: {finished.stderr.strip()}")
    summary = json.loads(finished.stdout.splitlines()[-1])
    if summary["errors"] or not summary["requests"]:
        raise Missing(f"{summary['errors']} errors in {summary['requests']} requests")
    return Load(summary["requests"] / summary["microseconds"] * 1e6, summary["p99"] / 1e6)
