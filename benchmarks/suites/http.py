"""float32 `where` over loopback, against a bare socket and other servers. Triton runs its Python back end."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks import workloads
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.servers import formats, wrk
from benchmarks.servers.connection import Connection
from benchmarks.servers.fleet import BARE_SOCKET, FASTAPI, MLSERVER, PROGRAM, TENSOROPS, TRITON, Fleet, Route
from benchmarks.servers.footprint import footprint
from benchmarks.workloads import KI, MI, Workload, count

V2 = "tensorops on v2"
BINARY = {OURS: TENSOROPS, V2: TENSOROPS._replace(format=formats.v2_binary), "FastAPI": FASTAPI, "Triton": TRITON}
LARGEST_JSON = 256 * KI
CONNECTIONS = 32
STORED = "stored program"
VARIED = [workloads.where(size) for size in random.Random(0).sample(range(1, 257), 256)]


def measure(run: Run) -> Iterator[Row]:
    with Fleet(run) as fleet:
        for part in (_one_at_a_time, _varied_shapes, _new_shapes, _json_lists, _under_load):
            yield from part(run, fleet)
    yield from _memory(run)


def _one_at_a_time(run: Run, fleet: Fleet) -> Iterator[Row]:
    for size, floor, lead in ((64, 3, None), (256 * KI, 2, None), (4 * MI, 1.5, 3), (16 * MI, 1.5, 3)):
        if not run.wants(case := f"where, {count(size)}"):
            continue
        routes = {**BINARY, "bare socket": BARE_SOCKET} | ({"MLServer": MLSERVER} if size <= LARGEST_JSON else {})
        figures = fleet.race(case, [workloads.where(size)], routes)
        if size > LARGEST_JSON:
            figures.unsupported["MLServer"] = "no binary tensors, and JSON of this size takes seconds a call"
        yield figures.within("bare socket", times=floor, label="bare socket")
        yield figures.beats("Triton", by=lead, label="Triton")
        yield from (figures.beats(peer, label=peer) for peer in ("FastAPI", "MLServer") if peer in routes)
        yield figures.within(OURS, times=1.1, ours=V2, label="/v2 beside /v1")


def _varied_shapes(run: Run, fleet: Fleet) -> Iterator[Row]:
    if run.wants(case := f"where, {len(VARIED)} sizes in turn"):
        routes = {OURS: TENSOROPS, STORED: PROGRAM, "Triton": TRITON, "bare socket": BARE_SOCKET}
        figures = fleet.race(case, VARIED, routes)
        for ours, kind in ((OURS, "op"), (STORED, STORED)):
            yield figures.within("bare socket", times=2, ours=ours, label=f"{kind}, bare socket")
            yield figures.beats("Triton", ours=ours, label=f"{kind}, Triton")


def _new_shapes(run: Run, fleet: Fleet) -> Iterator[Row]:
    """Every call is checked and planned. Triton's model takes one axis, so it gets as many elements in a line."""
    if not run.wants(case := "where, a new shape each time"):
        return
    shapes = list(product(range(1, 6), repeat=5))
    random.Random(0).shuffle(shapes)
    figures, per_turn = Figures(case), len(shapes) // (2 * run.rounds)

    def never_seen(route: Route) -> float:
        calls = [workloads.masked(*[shapes.pop()] * 3) for _ in range(per_turn)]
        times = []
        with Connection(fleet.checked(route, VARIED[:1])[0]) as connection:
            for message, _ in list(map(route.format, calls)):
                start = perf_counter()
                connection.send(message)
                times.append(perf_counter() - start)
        return median(times)

    turns = {OURS: partial(never_seen, TENSOROPS), STORED: partial(never_seen, PROGRAM)}
    with figures.attempt("Triton"):
        turns["Triton"] = partial(fleet.timer(TRITON, *VARIED))
    interleave(figures, turns, run.rounds)
    yield from (figures.beats("Triton", by=1, ours=ours, label=kind) for ours, kind in ((OURS, "op"), (STORED, STORED)))


def _json_lists(run: Run, fleet: Fleet) -> Iterator[Row]:
    if run.wants(case := f"JSON lists, {count(LARGEST_JSON)}"):
        routes = {OURS: TENSOROPS._replace(format=formats.v1_json), "MLServer": MLSERVER}
        yield fleet.race(case, [workloads.where(LARGEST_JSON)], routes).beats("MLServer", by=3)


def _under_load(run: Run, fleet: Fleet) -> Iterator[Row]:
    if run.wants(case := f"{CONNECTIONS} connections, 64"):
        routes = {OURS: TENSOROPS, "FastAPI": FASTAPI, "Triton": TRITON, "MLServer": MLSERVER}
        rates, tails = _loaded(run, fleet, case, [workloads.where(64)], routes)
        yield rates.beats("Triton", by=1.5)
        yield tails.beats("Triton", by=1)
    if run.wants(case := f"{CONNECTIONS} connections, {len(VARIED)} sizes in turn"):
        rates, _ = _loaded(run, fleet, case, VARIED, {OURS: TENSOROPS, STORED: PROGRAM, "Triton": TRITON})
        yield rates.beats("Triton", by=1, label="op")
        yield rates.beats("Triton", by=1, ours=STORED, label=STORED)


def _loaded(
    run: Run, fleet: Fleet, case: str, calls: list[Workload], routes: dict[str, Route]
) -> tuple[Figures, Figures]:
    """Throughput, and the 99th percentile of latency."""
    rates = Figures(f"{case}, throughput", "requests/s")
    tails = Figures(f"{case}, p99", missing=rates.missing)

    def load(name: str, port: int, files: list[Path]) -> float:
        rate, p99 = wrk.load(port, files, CONNECTIONS, 1 if run.quick else 2)
        tails.add(name, p99)
        return rate

    turns = {}
    for name, route in routes.items():
        with rates.attempt(name):
            (port, messages), folder = fleet.checked(route, calls), run.folder()
            files = [folder / str(number) for number in range(len(messages))]
            for file, message in zip(files, messages, strict=True):
                file.write_bytes(message)
            turns[name] = partial(load, name, port, files)
    interleave(rates, turns, (run.rounds + 1) // 2)
    tails.rounds = {name: tails.rounds[name] for name in rates.rounds}
    return rates, tails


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
