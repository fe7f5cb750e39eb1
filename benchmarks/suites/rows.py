"""Changing rows of a resident table: one at a time, from many callers, beside a search, and a million times."""

import http.client
import io
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import msgpack
import numpy as np

from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.servers import background, launch, wrk
from benchmarks.servers.connection import LOOPBACK, Connection, request
from benchmarks.workloads import KI, MI

_MSGPACK = {"Content-Type": "application/msgpack"}
_CALLERS = 32


def measure(run: Run) -> Iterator[Row]:
    for case in (_one_row, _many_callers, _search, _disk):
        yield from case(run)


def _one_row(run: Run) -> Iterator[Row]:
    if not run.wants(case := "setting a row of 512 bytes, in 4 GiB and in 1 MiB"):
        return
    sizes = {OURS: (MI if run.quick else 8 * MI), "small": 2 * KI}
    with launch.tensorops(run) as server:
        for name, rows in sizes.items():
            _put(server.port, name, rows, 128)
        with Connection(server.port) as raw:

            def send_next(changes: Iterator[bytes]) -> None:
                raw.send(next(changes))

            calls = {name: partial(send_next, cycle(_changes(name, rows, 128))) for name, rows in sizes.items()}
            turns = {name: partial(turn, call, 3 * run.seconds) for name, call in calls.items()}
            yield interleave(Figures(case), turns, run.rounds).within("small", times=2)


def _many_callers(run: Run) -> Iterator[Row]:
    for kind in ("set", "add"):
        if run.wants(case := f"synced changes of a row in 244 MiB, {_CALLERS} callers: {kind}"):
            figures, messages = Figures(case, "requests/s"), _files(run, _changes("table", 500_000, 128, kind))
            with launch.tensorops(run) as server, figures.attempt(OURS):
                _put(server.port, "table", 500_000, 128)
                for _ in range(run.rounds):
                    figures.add(OURS, wrk.load(server.port, messages, _CALLERS, 3).requests_per_second)
                    figures.add("floor", 1000)
            yield figures.beats("floor", by=1)


def _search(run: Run) -> Iterator[Row]:
    if not run.wants(case := "a top-10 search of 1,000,000 x 384, with 100 changes a second and with none"):
        return
    query = {"dtype": "float32", "shape": [384], "data": np.ones(384, np.float32).tobytes()}
    body = msgpack.packb({"expr": "top_k(table @ query, k=10)", "inputs": {"table": {"ref": "table"}, "query": query}})
    with launch.tensorops(run) as server:
        _put(server.port, "table", 10**6, 384)
        changes = _changes("table", 10**6, 384)
        with Connection(server.port) as raw:
            quiet = partial(turn, partial(raw.send, request("POST", "/v1/run", body, _MSGPACK)), 40 * run.seconds)

            def busy() -> float:
                with background.load(run, server.port, changes, 100, 8):
                    return quiet()

            yield interleave(Figures(case), {OURS: busy, "quiet": quiet}, run.rounds).within("quiet", times=1.3)


def _disk(run: Run) -> Iterator[Row]:
    """The most that the folder holds at any look."""
    if run.quick or not run.wants(case := "disk use over a million changes of a row in 244 MiB"):
        return
    figures, folder, done = Figures(case, "B"), run.folder(), 0.0
    messages, peak = _files(run, _changes("table", 500_000, 128)), 0
    with launch.tensorops(run, "--data-dir", folder) as server, figures.attempt(OURS):
        _put(server.port, "table", 500_000, 128)
        while done < 10**6:
            done += 2 * wrk.load(server.port, messages, _CALLERS, 2).requests_per_second
            with suppress(FileNotFoundError):
                peak = max(peak, sum(path.stat().st_size for path in folder.rglob("*")))
        figures.add(OURS, peak)
        figures.add("data", 500_000 * 512)
    yield figures.within("data", times=2.2)


def _put(port: int, name: str, rows: int, width: int) -> None:
    header, block = io.BytesIO(), np.random.default_rng(0).standard_normal((4 * KI, width), np.float32)
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    pieces = [header.getvalue(), *(block[: rows - start].data.cast("B") for start in range(0, rows, len(block)))]
    connection = http.client.HTTPConnection(LOOPBACK, port)
    headers = {"Content-Type": "application/x-npy", "Content-Length": str(sum(map(len, pieces)))}
    connection.request("PUT", f"/v1/tensors/{name}", pieces, headers)
    if connection.getresponse().status != 200:
        raise Missing("the table was refused")
    connection.close()


def _changes(name: str, rows: int, width: int, kind: str = "set") -> list[bytes]:
    rng = np.random.default_rng(1)
    values = {"dtype": "float32", "shape": [width], "data": rng.standard_normal(width, np.float32).tobytes()}
    bodies = (msgpack.packb({kind: values, "rows": [row]}) for row in rng.integers(rows, size=5000).tolist())
    return [request("PATCH", f"/v1/tensors/{name}", body, _MSGPACK) for body in bodies]


def _files(run: Run, messages: list[bytes]) -> list[Path]:
    folder = run.folder()
    for number, message in enumerate(messages):
        (folder / str(number)).write_bytes(message)
    return list(folder.iterdir())
