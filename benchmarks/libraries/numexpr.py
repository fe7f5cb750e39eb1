"""numexpr, with the expression compiled ahead."""

from functools import partial

import numexpr
import numpy as np

from benchmarks.harness.prepared import Prepared
from benchmarks.harness.rows import Unsupported
from benchmarks.workloads import COORDINATES, Workload


def new(workload: Workload) -> Prepared:
    if workload.expr == COORDINATES:
        raise Unsupported("no such op")
    if workload.result.dtype != "float32":
        raise Unsupported(f"no {workload.result.dtype}")
    arrays = workload.arrays()
    signature = [(name, numexpr.necompiler.getType(array)) for name, array in arrays.items()]
    compiled = numexpr.NumExpr(workload.expr, signature)
    return Prepared(partial(compiled, *arrays.values(), ex_uses_vml=False))


def out(workload: Workload) -> Prepared:
    return Prepared(partial(new(workload).call, out=np.empty(workload.result.shape, workload.result.dtype)))
