"""tensorops in process, through its public functions. Every call is checked, and returns a new result."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.everyday import Graph
from benchmarks.harness.prepared import Prepared, first
from benchmarks.harness.timing import turn
from benchmarks.models import Call
from benchmarks.workloads import Workload
from tensorops import ops
from tensorops.ops.backends.cpu.kernel_cache import HOT_USES, HOT_WORK
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import run_call
from tensorops.ops.local import _engine
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.inputs import read_input
from tensorops.schemas.requests import RunRequest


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


def never_seen(graph: Graph) -> Prepared:
    """Every call is checked and planned anew, and has only the common kernels."""
    engine = Engine(EngineSettings(max_kernels=0))
    engine.backend.warm_up()
    request, read = RunRequest(expr=graph.expr, inputs=graph.arrays()), partial(read_input, limits=engine.limits)

    def call() -> np.ndarray:
        engine.plans._entries.clear()
        return engine.run(run_call(request, read, engine.limits))[0].tensor.values

    return Prepared(call)


def model(call: Call, folder: Path) -> Prepared:
    run = partial(ops.load(folder / call.file).run, list(call.inputs().values()))
    for _ in range(2):
        turn(run, 0.5)
        _engine().backend.warm_up()
    return Prepared(run, lambda outputs: first(outputs.values()))


def everyday(graph: Graph) -> Prepared:
    return Prepared(hot(graph).call, lambda result: result[0] if isinstance(result, tuple) else result)
