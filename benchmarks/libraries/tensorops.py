"""tensorops in process, through its public functions. Every call is checked, and returns a new result."""

from functools import partial

from benchmarks.everyday import Graph
from benchmarks.harness.prepared import Prepared
from benchmarks.workloads import Workload
from tensorops import ops
from tensorops.ops.backends.cpu.kernel_cache import HOT_USES, HOT_WORK
from tensorops.ops.local import _engine


def cold(workload: Workload | Graph) -> Prepared:
    """With the common kernels loaded, as in a server that is ready, but the workload not yet seen."""
    _engine().backend.warm_up()
    arrays = workload.arrays()
    if workload.op:
        return Prepared(partial(ops.call, workload.op, *arrays.values()))
    return Prepared(partial(ops.evaluate, workload.expr, **arrays))


def hot(workload: Workload | Graph) -> Prepared:
    """Called until it has earned kernels of its own, and those compiled."""
    prepared = cold(workload)
    size = max(array.size for array in workload.arrays().values())
    for _ in range(HOT_USES + HOT_WORK // size):
        prepared.call()
    _engine().backend.warm_up()
    return prepared


def everyday(graph: Graph) -> Prepared:
    return Prepared(hot(graph).call, lambda result: result[0] if isinstance(result, tuple) else result)
