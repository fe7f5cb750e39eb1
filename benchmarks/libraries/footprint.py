"""The memory that tensorops takes in process."""

from benchmarks.harness.environments import PROJECT
from benchmarks.harness.equality import require_equal
from benchmarks.harness.memory import growth
from benchmarks.harness.run import Run
from benchmarks.harness.workers import Worker
from benchmarks.workloads import KI, Workload


def footprint(run: Run, workload: Workload, *, hot: bool = True) -> int:
    """The peak of a fresh process that makes the operands and computes, over what it held with its kernels loaded."""
    small = {name: operand._replace(shape=(16 * KI,)) for name, operand in workload.operands.items()}
    expected = workload.fingerprint()
    with Worker(PROJECT, run.tensorops_variables(**({} if hot else {"max_kernels": 0}))) as worker:
        worker.load("small", "benchmarks.libraries.tensorops:hot", workload._replace(operands=small))

        def compute() -> None:
            worker.load("large", "benchmarks.libraries.tensorops:cold", workload)
            worker.turn("large", 0)  # two calls, so the second must be content with the first one's memory

        grown = growth(worker.pid, compute)
        require_equal(worker.once("large")[1], expected)
        return grown
