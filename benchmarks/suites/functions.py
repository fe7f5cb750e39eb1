"""Our own functions on 4 Mi elements in process, against NumPy's, which has one thread."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.everyday import Graph, Sample
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.libraries.contest import Contest
from benchmarks.suites.everyday import KEEP_FREED_MEMORY

PEER = "NumPy"
_SPANS = {
    "exp expm1 sin cos tan atan sinh cosh tanh asinh": [(-10, 10)],
    "asin acos atanh": [(-0.999, 0.999)],
    "log log1p log2 log10 acosh": [(1, 100)],
    "atan2 hypot logaddexp": [(-10, 10), (-10, 10)],
    "pow": [(0.1, 10), (-3, 3)],
}


def measure(run: Run) -> Iterator[Row]:
    with Contest(run, KEEP_FREED_MEMORY) as contest:
        for dtype in ("float32", "float64"):
            races, graphs = [], dict(_graphs(dtype))
            for case, graph in graphs.items():
                if run.wants(case):
                    races.append(contest.race_graph(case, graph, [PEER]))
                    yield races[-1].beats(PEER, by=0.5)
            if len(races) == len(graphs) and not any(race.missing for race in races):
                means = {
                    who: [*map(geometric_mean, zip(*(race.rounds[who] for race in races), strict=True))]
                    for who in (OURS, PEER)
                }
                yield Figures(f"{dtype}, geometric mean", rounds=means).beats(PEER, by=1)


def _graphs(dtype: str) -> Iterator[tuple[str, Graph]]:
    for names, spans in _SPANS.items():
        operands = {name: Sample((2**22,), dtype, span=span) for name, span in zip("xy", spans, strict=False)}
        for name in names.split():
            expr = f"{name}({', '.join(operands)})"
            yield f"{name}, {dtype}", Graph(operands, expr, "", "", f"np.{expr}")
