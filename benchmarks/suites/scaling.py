"""Time and memory for each element, from 1 Mi to 50 Mi. Each size is held to 1.5 times the size before it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from benchmarks import workloads
from benchmarks.harness.rows import Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.libraries import footprint as in_process
from benchmarks.libraries.contest import Contest
from benchmarks.servers import footprint as served
from benchmarks.servers.fleet import BARE_SOCKET, TENSOROPS, Fleet, Route
from benchmarks.workloads import MI, Workload, count

SIZES = {count(size): size for size in (MI, 4 * MI, 16 * MI, 50 * MI)}
"""At the largest, the operands of `where` are 450 MiB, which is just under the limit on a body."""
LINEAR = 1.5


def measure(run: Run) -> Iterator[Row]:
    """The floors have no target. They show how much of a step comes from outgrowing the processor's caches."""
    wheres = {name: workloads.where(size) for name, size in SIZES.items()}
    chains = {name: workloads.chain(size) for name, size in SIZES.items()}
    for name, series in (("where", wheres), ("chain", chains)):
        if run.wants(case := f"time of {name} in process"):
            with Contest(run) as contest:
                yield from _time_steps(contest.compare(case, series), LINEAR)
    if run.wants(case := "time of the memory pass for where"):
        with Contest(run) as contest:
            yield from _time_steps(contest.compare(case, wheres, "memory pass", "threaded"), None)
    if run.wants(case := "memory of the chain in process"):
        yield from _memory_steps(case, chains, partial(in_process.footprint, run))

    for name, route, target in (("where over HTTP", TENSOROPS, LINEAR), ("the bare socket", BARE_SOCKET, None)):
        if run.wants(case := f"time of {name}"):
            yield from _time_steps(_served_times(run, case, route, wheres), target)
    if run.wants(case := "memory of where over HTTP"):
        yield from _memory_steps(case, wheres, partial(served.footprint, run, TENSOROPS))


def _served_times(run: Run, case: str, route: Route, series: dict[str, Workload]) -> Figures:
    figures, turns = Figures(case), {}
    with Fleet(run) as fleet:
        for name, workload in series.items():
            with figures.attempt(name):
                turns[name] = fleet.timer(route, workload)
        return interleave(figures, turns, run.rounds)


def _time_steps(figures: Figures, target: float | None) -> Iterator[Row]:
    return _steps(figures.scaled("s/Gi", {name: size / 2**30 for name, size in SIZES.items()}), target)


def _memory_steps(case: str, series: dict[str, Workload], footprint: Callable[[Workload], int]) -> Iterator[Row]:
    figures = interleave(Figures(case, "B"), {name: partial(footprint, each) for name, each in series.items()}, 1)
    return _steps(figures.scaled("B/element", SIZES), LINEAR)


def _steps(figures: Figures, target: float | None) -> Iterator[Row]:
    for smaller, larger in pairwise(SIZES):
        yield figures.within(smaller, times=target, ours=larger, label=f"{smaller} to {larger}")
