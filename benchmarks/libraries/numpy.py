"""NumPy, which has one thread."""

from functools import partial

import numpy as np

from benchmarks.everyday import Graph
from benchmarks.harness.prepared import Prepared
from benchmarks.harness.rows import Unsupported
from benchmarks.workloads import COORDINATES, SUM, Workload


def new(workload: Workload) -> Prepared:
    call = partial(workload.function(np), **workload.arrays())
    if workload.expr == COORDINATES:
        # `nonzero` is quicker than `argwhere`, which goes on to copy the axes into one array.
        return Prepared(call, partial(np.stack, axis=1))
    return Prepared(call)


def everyday(graph: Graph) -> Prepared:
    return Prepared(partial(graph.function(graph.numpy, np=np), **graph.arrays()))


def out(workload: Workload) -> Prepared:
    if workload.expr != SUM:
        raise Unsupported("`where` and `nonzero` take no output buffer")
    x, y = workload.arrays().values()
    return Prepared(partial(np.add, x, y, out=np.empty_like(x)))
