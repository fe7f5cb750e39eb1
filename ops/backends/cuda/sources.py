"""The CUDA C++ of a kernel: the headers, and an entry that hands one task to each thread."""

from functools import cache
from importlib import resources
from typing import NamedTuple

from tensorops.ops.ir.orders import LANES, RUN, SUM_BLOCK

ENTRY = "run"
BLOCK = 256  # threads
MOST_AXES = 40  # Axes of size 1 are dropped, so more would mean over 2^40 elements.

OPTIONS = (
    "--std=c++17",
    "--minimal",
    "--device-as-default-execution-space",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)


class KernelSource(NamedTuple):
    """`function` does one task of a walk over so many views and numbers. `definitions` has what the headers lack."""

    function: str
    views: int
    definitions: str = ""
    numbers: int = 6

    @property
    def text(self) -> str:
        return f"""{_headers()}
using Argument = Walk<{self.views}, {self.numbers}>;
{self.definitions}

extern "C" __global__ void __launch_bounds__({BLOCK}) {ENTRY}(const __grid_constant__ Argument walk) {{
    const int64 task = int64(blockIdx.x) * {BLOCK} + threadIdx.x;
    if (task < walk.tasks) {self.function}(walk, task);
}}
"""


@cache
def _headers() -> str:
    folder = resources.files(__package__) / "include"
    texts = [
        (folder / f"{name}.cuh").read_text() for name in ("numbers", "elementwise", "reductions", "walk", "structural")
    ]
    return "\n".join([f"constexpr int {MOST_AXES = }, {LANES = }, {SUM_BLOCK = }, {RUN = };", *texts])
