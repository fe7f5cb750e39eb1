"""How much of the machine this process may use, within the quotas of its container or systemd unit."""

import os
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_limits(root, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    # Rounded down: a thread too many spends the quota early, and the whole group is then stalled.
    return max(min([cores, *(quota // period for quota, period in quotas)]), 1)


def usable_memory(root: Path = Path("/")) -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for (limit,) in _cgroup_limits(root, "memory.max", "memory/memory.limit_in_bytes"))])


def _cgroup_limits(root: Path, version_2: str, *version_1: str) -> list[list[int]]:
    """The numbers in each limit that is set: on this process's group, on the groups above it, or in cgroup v1."""
    mount = root / "sys/fs/cgroup"
    own = next((Path(line[4:]) for line in _words(root / "proc/self/cgroup") if line.startswith("0::/")), Path())
    found = [_words(mount / group / version_2) for group in (own, *own.parents)]
    found.append([word for name in version_1 for word in _words(mount / name)])
    return [list(map(int, words)) for words in found if words and all(map(str.isdigit, words))]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
