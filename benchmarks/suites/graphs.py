"""Graphs that were never seen before, and the memory that a chain takes."""

from collections.abc import Iterator
from functools import partial

from benchmarks import workloads
from benchmarks.everyday import GRAPHS, Sample
from benchmarks.harness.equality import fingerprint, require_equal
from benchmarks.harness.memory import peak_private_bytes
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.libraries.contest import Contest
from benchmarks.libraries.footprint import footprint
from benchmarks.servers import formats, launch
from benchmarks.servers.connection import Connection
from benchmarks.workloads import KI, MI, Workload, count

STREAM = 5000


def measure(run: Run) -> Iterator[Row]:
    for size, target in ((256 * KI, None), (16 * MI, 1)):
        if run.wants(case := f"new graph, {count(size)}"):
            yield _first_calls(run, case, size).beats("NumPy", by=target)

    with Contest(run) as contest:
        for name, graph in GRAPHS.items():
            for rows in (4 * KI, 16 * KI) if graph.numpy else ():
                if run.wants(case := f"new graph, {name}, {count(rows * KI)}"):
                    sized = graph._replace(operands={**graph.operands, "x": Sample((rows, KI))})
                    yield contest.race_graph(case, sized, ["NumPy"], "never_seen").beats("NumPy", by=1)

    workload = workloads.chain(16 * MI)
    for state in ("hot", "cold"):
        if run.wants(case := f"memory of the chain, {state}, 16 Mi"):
            figures = Figures(case, "B")
            figures.add("inputs and output", workload.input_bytes + workload.result.nbytes)
            with figures.attempt(OURS):
                figures.add(OURS, footprint(run, workload, hot=state == "hot"))
            yield figures.within("inputs and output", times=1.1)

    length = STREAM // 5 if run.quick else STREAM
    if run.wants(case := f"server memory over {length:,} different graphs"):
        yield _stream(run, case, length).within("first half", times=1.1, ours="second half")


def _first_calls(run: Run, case: str, size: int) -> Figures:
    """Each round has a new chain, called once, so that parsing, checking and planning are timed too."""
    first, *chains = workloads.distinct_chains()[: 1 + 2 * run.rounds]
    figures = Figures(case)
    with Contest(run) as contest:

        def once(library: str, function: str, workload: Workload) -> float:
            seconds, found = contest.load(case, library, function, workload).once(case)
            require_equal(found, workload.fingerprint())
            return seconds

        for expr in (first, *chains):
            workload = workloads.chain(size, expr)
            turns = {
                OURS: partial(once, OURS, "cold", workload),
                "NumPy": partial(once, "NumPy", "new", workload),
            }
            interleave(figures, turns, 1)
            if expr is first:  # That round paid for what a process does only once.
                figures.rounds.clear()
    return figures


def _stream(run: Run, case: str, length: int) -> Figures:
    """Memory is bounded if its peak in the second half of the stream is about that of the first."""
    figures, chains = Figures(case, "B"), workloads.distinct_chains()
    halves = {"first half": chains[: length // 2], "second half": chains[length // 2 : length]}
    with figures.attempt("second half"), launch.tensorops(run) as server, Connection(server.port) as connection:
        for name, half in halves.items():
            figures.add(name, peak_private_bytes(server.pid, partial(_send_all, connection, half)))
    return figures


def _send_all(connection: Connection, chains: list[str]) -> None:
    for expr in chains:
        workload = workloads.chain(4 * KI, expr)
        message, read = formats.v1_msgpack(workload)
        require_equal(fingerprint(read(connection.send(message))), workload.fingerprint())
