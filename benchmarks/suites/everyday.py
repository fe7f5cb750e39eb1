"""Everyday graphs in process, against the better of torch and XLA. Every contender returns a new result."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.everyday import GRAPHS
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.libraries.contest import Contest

PEERS = ("torch", "XLA")
CAP = 2
# tensorops reuses large buffers. Unless malloc keeps them too, a peer pays for fresh pages at every call.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 2**31, "MALLOC_ARENA_MAX": 1}


def measure(run: Run) -> Iterator[Row]:
    ratios = []
    with Contest(run, KEEP_FREED_MEMORY) as contest:
        for case, graph in GRAPHS.items():
            if run.wants(case):
                row = contest.race_graph(case, graph, PEERS).beats(*PEERS, by=0.7 if "sum" in case else 0.85)
                ratios.append(row.ratios)
                yield row
    if len(ratios) == len(GRAPHS) and all(ratios):
        overall = Figures(f"geometric mean, each ratio capped at {CAP}", "of the best peer's time")
        for one_round in zip(*ratios, strict=True):
            overall.add(OURS, 1 / geometric_mean(min(ratio, CAP) for ratio in one_round))
            overall.add("best peer", 1)
        yield overall.beats("best peer", by=1.4)
