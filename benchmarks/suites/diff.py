"""`tensorops diff` of ResNet-50 against its int8 twin, from the command's start to its end."""

import os
import sys
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.harness.processes import Process
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.models import Call
from benchmarks.suites.models import fetched
from benchmarks.workloads import KI, MI

_MODELS = "resnet50.onnx", "resnet50-qdq.onnx"
_CASES = {"one image, the first time": (1, True), "one image": (1, False), "8 images": (8, False)}


def measure(run: Run) -> Iterator[Row]:
    warm = run.tensorops_variables()
    for name, (count, is_first) in _CASES.items():
        if not run.wants(case := f"a diff of ResNet-50, {name}"):
            continue
        models, folder = [fetched(*_MODELS) / each for each in _MODELS], run.folder()
        for seed in range(count):
            np.savez(folder / f"{seed}.npz", **Call(_MODELS[0]).inputs(seed))
        command = [sys.executable, "-m", "tensorops.service", "diff", *models, "--samples", folder / "*.npz"]
        times, memory = Figures(case), Figures(f"{case}, with mapped files", "B")
        for turn in range(0 if is_first else -1, run.rounds):  # An uncounted turn compiles the kernels.
            start = time.perf_counter()
            with Process(command, run.tensorops_variables() if is_first else warm) as process:
                _, status, usage = os.wait4(process.pid, 0)
                if os.waitstatus_to_exitcode(status) != 1:
                    raise process.failure("it found no difference")
            if turn >= 0:
                times.add(OURS, time.perf_counter() - start)
                memory.add(OURS, usage.ru_maxrss * KI)
                times.add("limit", 10)
                memory.add("limit", 2 * KI * MI)
        yield times.within("limit", times=1 if count == 1 else None)
        yield memory.within("limit", times=1)
