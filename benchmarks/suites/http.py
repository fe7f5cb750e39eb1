"""float32 `where` over loopback, against a bare socket and other servers. Triton runs its Python back end."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.servers import formats, wrk
from benchmarks.servers.fleet import BARE_SOCKET, FASTAPI, MLSERVER, TENSOROPS, TRITON, Fleet
from benchmarks.servers.footprint import footprint
from benchmarks.workloads import KI, MI, count

V2 = "tensorops on v2"
BINARY = {OURS: TENSOROPS, V2: TENSOROPS._replace(format=formats.v2_binary), "FastAPI": FASTAPI, "Triton": TRITON}
LARGEST_JSON = 256 * KI
CONNECTIONS = 32


def measure(run: Run) -> Iterator[Row]:
    with Fleet(run) as fleet:
        for part in (_one_at_a_time, _json_lists, _under_load):
            yield from part(run, fleet)
    yield from _memory(run)


def _one_at_a_time(run: Run, fleet: Fleet) -> Iterator[Row]:
    for size, floor, lead in ((64, 3, None), (256 * KI, 2, None), (4 * MI, 1.5, 3), (16 * MI, 1.5, 3)):
        if not run.wants(case := f"where, {count(size)}"):
            continue
        routes = {**BINARY, "bare socket": BARE_SOCKET} | ({"MLServer": MLSERVER} if size <= LARGEST_JSON else {})
        figures = fleet.race(case, workloads.where(size), routes)
        if size > LARGEST_JSON:
            figures.unsupported["MLServer"] = "no binary tensors, and JSON of this size takes seconds a call"
        yield figures.within("bare socket", times=floor, label="bare socket")
        yield figures.beats("Triton", by=lead, label="Triton")
        yield from (figures.beats(peer, label=peer) for peer in ("FastAPI", "MLServer") if peer in routes)
        yield figures.within(OURS, times=1.1, ours=V2, label="/v2 beside /v1")


def _json_lists(run: Run, fleet: Fleet) -> Iterator[Row]:
    if run.wants(case := f"JSON lists, {count(LARGEST_JSON)}"):
        routes = {OURS: TENSOROPS._replace(format=formats.v1_json), "MLServer": MLSERVER}
        yield fleet.race(case, workloads.where(LARGEST_JSON), routes).beats("MLServer", by=3)


def _under_load(run: Run, fleet: Fleet) -> Iterator[Row]:
    if not run.wants(case := f"{CONNECTIONS} connections, 64"):
        return
    rates = Figures(f"{case}, throughput", "requests/s")
    tails = Figures(f"{case}, p99", missing=rates.missing)
    workload = workloads.where(64)

    def load(name: str, port: int, message: Path) -> float:
        rate, p99 = wrk.load(port, message, CONNECTIONS, 1 if run.quick else 2)
        tails.add(name, p99)
        return rate

    turns = {}
    for name, route in {OURS: TENSOROPS, "FastAPI": FASTAPI, "Triton": TRITON, "MLServer": MLSERVER}.items():
        with rates.attempt(name):
            port, message = fleet.checked(route, workload)
            (file := run.folder() / "request").write_bytes(message)
            turns[name] = partial(load, name, port, file)
    interleave(rates, turns, (run.rounds + 1) // 2)
    tails.rounds = {name: tails.rounds[name] for name in rates.rounds}
    yield rates.beats("Triton", by=1.5)
    yield tails.beats("Triton", by=1)


def _memory(run: Run) -> Iterator[Row]:
    if not run.wants(case := "server memory, 16 Mi"):
        return
    figures, workload = Figures(case, "B"), workloads.where(16 * MI)
    figures.add("request and reply", workload.input_bytes + workload.result.nbytes)
    for name in (OURS, V2, "FastAPI"):  # Triton's is spread over two processes and shared memory.
        with figures.attempt(name):
            figures.add(name, footprint(run, BINARY[name], workload))
    yield figures.within("request and reply", times=1.2)
    yield figures.within("request and reply", times=1.2, ours=V2, label="/v2")
