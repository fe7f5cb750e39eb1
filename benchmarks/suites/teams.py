"""A call on a tensor of a shared store, and one team's calls while another sends twice what can be served."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgpack
import numpy as np

from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.servers import background, launch
from benchmarks.servers.connection import LOOPBACK, Connection, request
from benchmarks.workloads import MI
from tensorops.client import Client

_MSGPACK = {"Content-Type": "application/msgpack"}
_LARGE = {"expr": "sum(exp(x))", "inputs": {"x": {"ref": "x"}}}
_SMALL = {"expr": "take(x, [1, 2])", "inputs": {"x": {"ref": "x"}}}


def measure(run: Run) -> Iterator[Row]:
    yield from _shared(run)
    for name, call in (("large", _LARGE), ("small", _SMALL)):
        yield from _flooded(run, name, call)


def _shared(run: Run) -> Iterator[Row]:
    if not run.wants(case := "a call on a cached shared tensor"):
        return
    figures, message = Figures(case), request("POST", "/v1/run", msgpack.packb(_SMALL), _MSGPACK)
    with figures.attempt(OURS), postgres() as url:
        settings = {"shared_store": True, "database_url": url, "object_store": run.folder()}
        with launch.tensorops(run, **settings) as shared, launch.tensorops(run) as local:
            for server in (shared, local):
                _put(server.port)
            with Connection(shared.port) as one, Connection(local.port) as other:
                calls = {OURS: partial(one.send, message), "local": partial(other.send, message)}
                interleave(
                    figures, {name: partial(turn, call, 5 * run.seconds) for name, call in calls.items()}, run.rounds
                )
        figures.rounds["1 ms more than local"] = [seconds + 0.001 for seconds in figures.rounds["local"]]
    yield figures.within("1 ms more than local", times=1)
    yield figures.within("local", label="beside a local one")


def _flooded(run: Run, name: str, call: object) -> Iterator[Row]:
    if not run.wants(case := f"the p99 of a {name} call, while another team sends twice what can be served"):
        return
    file, figures = run.folder() / "keys.json", Figures(case)
    add = [sys.executable, "-m", "tensorops.service", "keys", "add", "--keys-file", str(file), "--namespace"]
    keys = [subprocess.check_output([*add, team, team], text=True).strip() for team in ("noisy", "quiet")]
    flood, message = (
        request("POST", "/v1/run", msgpack.packb(each), _MSGPACK | {"Authorization": f"Bearer {key}"})
        for each, key in zip((_LARGE, call), keys, strict=True)
    )
    with launch.tensorops(run, keys_file=file) as server, Connection(server.port) as raw:
        for key in keys:
            _put(server.port, key)
        capacity = 1 / min(turn(partial(raw.send, flood), 1) for _ in range(3))

        def p99() -> float:
            """Any refusal voids it."""
            times = []
            for _ in range(100 if run.quick else 200):
                time.sleep(0.01)
                start = time.perf_counter()
                raw.send(message)
                times.append(time.perf_counter() - start)
            return float(np.quantile(times, 0.99))

        def flooded() -> float:
            with background.load(run, server.port, [flood], 2 * capacity, 128):
                time.sleep(1)  # until its queue is full
                return p99()

        p99()
        yield interleave(figures, {OURS: flooded, "quiet": p99}, run.rounds).within("quiet", times=3)


def _put(port: int, key: str | None = None) -> None:
    with Client(f"{LOOPBACK}:{port}", api_key=key) as client:
        client.put_tensor("x", np.random.default_rng(0).random(16 * MI, np.float32))


@contextmanager
def postgres() -> Iterator[str]:
    path = os.pathsep.join([os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
    if not (control := shutil.which("pg_ctl", path=path)):
        raise Missing("PostgreSQL is not installed")
    owner = None if os.geteuid() else "postgres"  # It refuses to run as root.
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, owner)

        def do(*words: str) -> None:
            subprocess.run([control, "-D", folder, *words], user=owner, cwd="/", stdout=subprocess.DEVNULL, check=True)

        do("init", "-o", "-U bench -A trust -N")
        do("start", "-l", f"{folder}/log", "-o", f"-p {port} -k '' -h {LOOPBACK}")
        try:
            yield f"postgresql://bench@{LOOPBACK}:{port}/postgres"
        finally:
            do("stop", "-m", "immediate")
