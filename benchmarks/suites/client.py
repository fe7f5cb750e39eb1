"""`Client.call` from arrays to an array, against tritonclient with Triton, and prebuilt bytes on a raw socket."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks import workloads
from benchmarks.harness.environments import PROJECT
from benchmarks.harness.equality import require_equal
from benchmarks.harness.memory import growth
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.harness.workers import Worker
from benchmarks.servers.fleet import TENSOROPS, TRITON, Fleet
from benchmarks.workloads import MI, Workload, count

RAW = "raw socket"
CLIENTS = {OURS: (PROJECT, TENSOROPS), "tritonclient": ("triton", TRITON)}


def measure(run: Run) -> Iterator[Row]:
    with Fleet(run) as fleet:
        for size in (4 * MI, 16 * MI):
            if run.wants(case := f"Client.call, {count(size)}"):
                yield from _compare(run, fleet, case, workloads.where(size))


def _compare(run: Run, fleet: Fleet, case: str, workload: Workload) -> Iterator[Row]:
    times, memory = Figures(case), Figures(f"{case}, memory beyond the operands", "B")
    memory.missing = times.missing
    memory.add("result", workload.result.nbytes)
    expected, turns = workload.fingerprint(), {}
    with times.attempt(RAW):
        turns[RAW] = fleet.timer(TENSOROPS, workload)
    with ExitStack() as workers:
        for name, (environment, route) in CLIENTS.items():
            with times.attempt(name):
                worker = workers.enter_context(Worker(environment, {"NO_PROXY": "*"}))
                worker.load(name, f"benchmarks.libraries.clients:{name}", workload, fleet.server(route).port)
                grown = growth(worker.pid, partial(worker.turn, name, 0))
                require_equal(worker.once(name)[1], expected)
                memory.add(name, grown)
                turns[name] = partial(worker.turn, name, 3 * run.seconds)
        interleave(times, turns, run.rounds)
    yield times.within(RAW, label=RAW)
    yield times.beats("tritonclient", label="tritonclient")
    yield memory.within("result", label="result")
    yield memory.within("tritonclient", label="tritonclient")
