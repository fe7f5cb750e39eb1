"""The hardware and software behind a run's figures."""

import os
import platform
import subprocess
from pathlib import Path

from benchmarks.harness.environments import ROOT
from tensorops.ops.machine import usable_cores, usable_memory

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_SIMD = ("avx2", "avx512f", "avx512_bf16", "avx512_fp16", "asimd", "sve")


def describe() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    flags = (cpu.get("flags") or cpu.get("Features", "")).split()
    overrides = [f"{name}={value}" for name, value in os.environ.items() if _changes_speed(name)]
    return {
        "Processor": f"{cpu.get('model name', platform.machine())}, {usable_cores()} usable cores",
        "SIMD": ", ".join(flag for flag in _SIMD if flag in flags),
        "Caches": ", ".join(size.read_text().strip() for size in sorted(_CACHES.glob("index*/size"))),
        "Memory": f"{usable_memory() / 2**30:.0f} GiB",
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Load before the run": f"{os.getloadavg()[0]:.2f}",
        "Commit": _commit(),
        "Settings": " ".join(overrides) or "the defaults",
    }


def _changes_speed(variable: str) -> bool:
    return variable in ("TENSOROPS_BACKEND", "TENSOROPS_THREADS", "TENSOROPS_MAX_KERNELS")


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
