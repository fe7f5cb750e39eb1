"""Ops in process, against other libraries and a plain memory pass."""

from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.libraries import MEMORY_PASS, PEERS
from benchmarks.libraries.contest import Contest
from benchmarks.workloads import KI, MI, Workload, count

LARGE = 16 * MI
EVERYONE = (OURS, *PEERS, MEMORY_PASS)


def measure(run: Run) -> Iterator[Row]:
    with Contest(run) as contest:
        for part in (_selects_and_halves, _float32_add, _coordinates, _layouts):
            yield from part(run, contest)


def _selects_and_halves(run: Run, contest: Contest) -> Iterator[Row]:
    for size in (256 * KI, LARGE):
        for name, workload in {
            "where": workloads.where(size),
            "add bfloat16": workloads.add(size, "bfloat16"),
            "add float16": workloads.add(size, "float16"),
            "chain": workloads.chain(size),
        }.items():
            if not run.wants(case := f"{name}, {count(size)}"):
                continue
            figures = contest.race(case, workload, EVERYONE)
            yield from _against_the_best(figures, 3 if size == LARGE else 1)
            if size == LARGE:
                yield figures.within(MEMORY_PASS, label=MEMORY_PASS)
                if name == "where":
                    yield figures.beats("NumPy", by=8, label="NumPy")
                if name == "chain":
                    yield figures.beats("NumPy", by=10, label="NumPy")
                    yield figures.beats("numexpr", "XLA", by=3, label="numexpr and XLA")
                    yield figures.beats("numexpr/new", "XLA/new", label="numexpr and XLA with a new result")


def _float32_add(run: Run, contest: Contest) -> Iterator[Row]:
    for size in (256 * KI, MI, 4 * MI, LARGE):
        if run.wants(case := f"add float32, {count(size)}"):
            figures = contest.race(case, workloads.add(size), EVERYONE)
            yield from _against_the_best(figures, 1)
            if size == LARGE:
                yield figures.beats("NumPy", by=1, label="NumPy")
                yield figures.within(MEMORY_PASS, times=1.2, label=MEMORY_PASS)


def _against_the_best(figures: Figures, by: float) -> Iterator[Row]:
    """The target is held against a peer's best variant. The second row is for callers who manage no buffers."""
    yield figures.beats(*PEERS, by=by, label="best peer")
    yield figures.beats(*(f"{peer}/new" for peer in PEERS), label="best peer with a new result")


def _coordinates(run: Run, contest: Contest) -> Iterator[Row]:
    for shape in ((LARGE,), (4 * KI, 4 * KI)):
        for share in (0.001, 0.5, 1):
            if run.wants(case := f"coordinates, rank {len(shape)}, {share * 100:g}% true, {count(LARGE)}"):
                figures = contest.race(case, workloads.coordinates(shape, share), (OURS, *PEERS))
                yield figures.beats("NumPy", "torch", by=1, label="NumPy and torch")
                if share == 0.5:
                    yield figures.beats("NumPy", by=5, label="NumPy")


def _layouts(run: Run, contest: Contest) -> Iterator[Row]:
    """Each beside the dense op on as many elements, for every byte of its operands and result."""
    wide, narrow, odd = (4 * KI, 4 * KI), (LARGE // 4, 4), (LARGE // 3, 3)
    for name, workload in {
        "where, row mask, rows of 4096": workloads.masked(wide[:1], wide, wide, "tflite.select"),
        "where, row mask, rows of 4": workloads.masked(narrow[:1], narrow, narrow, "tflite.select"),
        "where, scalar y": workloads.masked((LARGE,), (LARGE,), ()),
        "where, mask [3] over [n, 3]": workloads.masked((3,), odd, odd),
        "add, scalar y": workloads.summed((LARGE,), ()),
        "add, [n, 3] + [3]": workloads.summed(odd, (3,)),
        "add, [n, 3] + [n, 1]": workloads.summed(odd, (odd[0], 1)),
    }.items():
        if run.wants(case := f"layout: {name}, {count(LARGE)}"):
            pair = {OURS: workload, "dense": workloads.add(LARGE) if workload.op == "add" else workloads.where(LARGE)}
            moved = {name: _gigabytes(each) for name, each in pair.items()}
            yield contest.compare(case, pair).scaled("s/GB", moved).within("dense", times=1.5)


def _gigabytes(workload: Workload) -> float:
    return (workload.input_bytes + workload.result.nbytes) / 1e9
