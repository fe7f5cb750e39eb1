"""On one node, no request and no stopped process holds up another request for longer than its deadline."""

import contextlib
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.folders import opened
from support.servers import Server, in_process, refusal, teams, wait_for
from support.tensors import npy_bytes
from support.watching import family

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "change", [{"add": 1, "rows": [0] * 200_000}, {"add": {"ref": "row"}, "rows": [-1, 0] * 99_999}]
)
def test_a_small_patch_with_minutes_of_work_stops_at_its_deadline(tmp_path, change):
    with in_process(data_dir=tmp_path, deadline=1, sync=False) as http:
        for name, shape in (("t", (64, 65536)), ("row", 65536)):
            content = npy_bytes(np.ones(shape, np.float32))
            http.put(f"/v1/tensors/{name}", content=content, headers={"content-type": "application/x-npy"})
        refusal(http.patch("/v1/tensors/t", json=change), "deadline_exceeded")
        assert http.patch("/v1/tensors/t", json={"add": 1, "rows": [0]}).json()["version"] == 2
        assert http.get("/v1/tensors/t?slice=0,0").json()["data"] == 2


def test_a_namespace_whose_names_are_all_held_shares_no_lock_and_no_thread_with_another(tmp_path):
    noisy, quiet = teams(tmp_path / "keys.json", noisy={}, quiet={})
    names = [f"t{number}" for number in range(100)]
    with (
        in_process(data_dir=tmp_path / "data", keys_file=tmp_path / "keys.json", deadline=3) as http,
        opened(tmp_path / "data") as tensors,
        ThreadPoolExecutor(90) as pool,
    ):
        with tensors.storage.database.holding("noisy", names, ()):
            held = [pool.submit(http.put, f"/v1/tensors/{name}", json=1, headers=noisy) for name in names[:90]]
            assert all(http.put(f"/v1/tensors/{name}", json=1, headers=quiet).is_success for name in names)
            assert {reply.result().status_code for reply in held} == {503}
        assert http.put("/v1/tensors/t0", json=1, headers=noisy).json()["version"] == 1


@pytest.mark.parametrize(("name", "held", "free"), [("store.db", 0, 1), ("jobs.db", 1, 0)])
def test_a_process_that_stops_with_the_write_lock(tmp_path, name, held, free):
    writes = [
        lambda: http.put("/v1/tensors/t", json=1),
        lambda: http.post("/v1/jobs", json={"items": [{"expr": "1"}]}),
    ]
    with in_process(data_dir=tmp_path, deadline=1, run_jobs=False) as http:
        wait_for(lambda: http.get("/readyz").is_success)
        with contextlib.closing(sqlite3.connect(tmp_path / name, timeout=30)) as stopped:
            stopped.execute("BEGIN IMMEDIATE")
            for reply in (writes[held](), http.get("/readyz")):
                assert name in refusal(reply, "unavailable")
            assert all(reply.is_success for reply in (writes[free](), http.get("/v1/tensors"), http.get("/v1/jobs")))
        assert (writes[held]().is_success, http.get("/readyz").is_success) == (True, True)


@pytest.mark.parametrize("stopped", ["spawn_main", "workers.worker"])
def test_sigterm_ends_a_server_whose_worker_has_stopped(tmp_path, stopped):
    with Server(tmp_path, "--workers", 2, drain_timeout=1) as server:
        job = server.http.post("/v1/jobs", json={"items": [{"expr": "1"}]}).headers["location"]
        assert server.http.get(f"{job}?wait=60").json()["state"] == "succeeded"
        victim = next(pid for pid in family(server.process.pid) if stopped in Path(f"/proc/{pid}/cmdline").read_text())
        os.kill(victim, signal.SIGSTOP)
        server.process.terminate()
        server.process.wait(10)
        wait_for(lambda: not Path(f"/proc/{victim}/fd/0").exists(), 10)
