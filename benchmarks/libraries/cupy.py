"""CuPy's own kernels on cuda:0, and the GPU's copy bandwidth."""

import cupy

from benchmarks.harness.prepared import Prepared
from benchmarks.workloads import Workload


def new(workload: Workload) -> Prepared:
    function, arrays = workload.function(cupy), [cupy.asarray(array) for array in workload.arrays().values()]

    def call() -> cupy.ndarray:
        result = function(*arrays)
        cupy.cuda.runtime.deviceSynchronize()
        return result

    return Prepared(call, cupy.asnumpy)


def copy(workload: Workload) -> Prepared:
    """A copy that reads and writes, in all, as many bytes as the workload must."""
    size = (workload.input_bytes + workload.result.nbytes) // 2
    source, target = cupy.cuda.alloc(size), cupy.cuda.alloc(size)

    def call() -> None:
        target.copy_from_device(source, size)
        cupy.cuda.runtime.deviceSynchronize()

    return Prepared(call)
