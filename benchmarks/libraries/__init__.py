"""Each library's ways to compute a workload. A module here is imported only inside that library's worker.

`/new` returns a new result from each call. `/out` writes to a buffer that it reuses, which spares
it the page faults, as the buffer pool does for tensorops.
"""

from typing import NamedTuple

from benchmarks.harness.environments import PROJECT
from benchmarks.harness.rows import OURS

MEMORY_PASS = "memory pass"
GPU_OURS, GPU_COPY = "tensorops GPU", "GPU copy"


class Library(NamedTuple):
    environment: str
    module: str
    variants: dict[str, str]
    """For each suffix of the library's name, the function that prepares it."""


_BOTH = {"/new": "new", "/out": "out"}

LIBRARIES = {
    OURS: Library(PROJECT, "tensorops", {"": "hot"}),
    "NumPy": Library(PROJECT, "numpy", _BOTH),
    "numexpr": Library("numexpr", "numexpr", _BOTH),
    "torch": Library("torch", "torch", {**_BOTH, "/compiled": "compiled"}),
    "onnxruntime": Library("onnxruntime", "onnxruntime", _BOTH),
    "XLA": Library("xla", "xla", _BOTH),
    MEMORY_PASS: Library("numba", "memory_pass", {"/all threads": "threaded", "/one thread": "alone"}),
    GPU_OURS: Library("cuda", "tensorops_gpu", {"": "kernel"}),
    GPU_COPY: Library("cuda", "cupy", {"": "copy"}),
    "CuPy": Library("cuda", "cupy", {"": "new"}),
    "torch GPU": Library("torch", "torch_gpu", {"": "new"}),
    "torch.compile GPU": Library("torch", "torch_gpu", {"": "compiled"}),
}
PEERS = ("NumPy", "numexpr", "torch", "onnxruntime", "XLA")
