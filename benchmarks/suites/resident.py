"""Resident tensors: a call on large ones, synced updates from many callers, and a file larger than any body."""

import http.client
import io
from collections.abc import Iterator
from functools import partial

import msgpack
import numpy as np

from benchmarks.harness.memory import peak_private_bytes
from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.servers import launch, wrk
from benchmarks.servers.connection import LOOPBACK, Connection, request
from benchmarks.workloads import KI, MI
from tensorops import ops
from tensorops.client import Client
from tensorops.ops.local import _engine

_MSGPACK = {"Content-Type": "application/msgpack"}
_CALLERS = 32


def measure(run: Run) -> Iterator[Row]:
    for part in (_call, _updates, _large_file):
        yield from part(run)


def _call(run: Run) -> Iterator[Row]:
    if not run.wants(case := "sum of a select on resident operands, 16 Mi"):
        return
    expr, rng = "sum(where(c, x, y))", np.random.default_rng(0)
    inputs = {
        "c": rng.random(16 * MI) < 0.5,
        "x": rng.random(16 * MI, np.float32),
        "y": rng.random(16 * MI, np.float32),
    }
    body = msgpack.packb({"expr": expr, "inputs": {name: {"ref": name} for name in inputs}})
    with launch.tensorops(run) as server, Client(f"{LOOPBACK}:{server.port}") as client, Connection(server.port) as raw:
        for name, array in inputs.items():
            client.put_tensor(name, array)
        calls = {
            OURS: partial(raw.send, request("POST", "/v1/run", body, _MSGPACK)),
            "in process": partial(ops.evaluate, expr, **inputs),
        }
        if msgpack.unpackb(calls[OURS]().body)["outputs"][0]["data"] != calls["in process"]().tobytes():
            raise Missing("the two sums differ")
        _engine().backend.warm_up()  # as the server has
        turns = {name: partial(turn, call, 3 * run.seconds) for name, call in calls.items()}
        yield interleave(Figures(case), turns, run.rounds).within("in process", times=1.3)


def _updates(run: Run) -> Iterator[Row]:
    if not run.wants(case := f"synced updates of 4 KiB, {_CALLERS} callers"):
        return
    figures, message = Figures(case, "requests/s"), run.folder() / "request"
    message.write_bytes(request("POST", "/v1/ops/add_", msgpack.packb({"inputs": [{"ref": "sum"}, 1]}), _MSGPACK))
    with launch.tensorops(run) as server, Client(f"{LOOPBACK}:{server.port}") as client, figures.attempt(OURS):
        client.put_tensor("sum", np.zeros(KI, np.int32))
        for _ in range(run.rounds):
            figures.add(OURS, wrk.load(server.port, [message], _CALLERS, 1).requests_per_second)
            figures.add("floor", 1000)
        total, version = client.get_tensor_and_version("sum")
        if (total != version - 1).any():
            raise Missing("an update was lost")
    yield figures.beats("floor", by=1)


def _large_file(run: Run) -> Iterator[Row]:
    if run.quick or not run.wants(case := "a 4 GiB .npy in and out, private memory"):
        return
    piece, pieces, header = np.arange(MI, dtype=np.int32).tobytes(), KI, io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i4", "fortran_order": False, "shape": (pieces, MI)})
    headers = {"Content-Type": "application/x-npy", "Content-Length": str(header.tell() + pieces * len(piece))}

    def round_trip(port: int) -> None:
        connection = http.client.HTTPConnection(LOOPBACK, port)
        connection.request("PUT", "/v1/tensors/large", [header.getvalue(), *[piece] * pieces], headers)
        connection.getresponse().read()
        connection.request("GET", "/v1/tensors/large", headers={"Accept": "application/x-npy"})
        reply = connection.getresponse()
        if reply.read(header.tell()) != header.getvalue() or any(
            reply.read(len(piece)) != piece for _ in range(pieces)
        ):
            raise Missing("other bytes came out")
        connection.request("DELETE", "/v1/tensors/large")
        connection.getresponse().read()
        connection.close()

    figures = Figures(case, "B")
    with launch.tensorops(run) as server, figures.attempt(OURS):
        figures.add(OURS, peak_private_bytes(server.pid, partial(round_trip, server.port)))
        figures.add("limit", 300 * MI)
    yield figures.within("limit", times=1)
