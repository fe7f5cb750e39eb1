"""Kernels on cuda:0, with inputs and result in its memory, against CuPy, torch and a copy of as many bytes."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.rows import Row
from benchmarks.harness.run import Run
from benchmarks.libraries import GPU_COPY, GPU_OURS
from benchmarks.libraries.contest import Contest
from benchmarks.workloads import MI, count

SIZE = 256 * MI


def measure(run: Run) -> Iterator[Row]:
    if not Path("/dev/nvidiactl").exists():
        print("the suite cuda is left out: this machine has no NVIDIA driver", file=sys.stderr)
        return
    cases = {"where": workloads.where(SIZE), "add": workloads.add(SIZE), "chain": workloads.chain(SIZE)}
    for name, workload in cases.items():
        if not run.wants(case := f"{name} on a GPU, {count(SIZE)}"):
            continue
        with Contest(run) as contest:  # one for each case, as every library holds on to the GPU's memory
            figures = contest.race(case, workload, (GPU_OURS, GPU_COPY, "CuPy", "torch GPU", "torch.compile GPU"))
        targets = {"torch GPU": 2, "torch.compile GPU": 1} if name == "chain" else {GPU_COPY: 0.85}
        for peer in (GPU_COPY, "CuPy", "torch GPU", "torch.compile GPU"):
            yield figures.beats(peer, by=targets.get(peer), ours=GPU_OURS, label=peer)
