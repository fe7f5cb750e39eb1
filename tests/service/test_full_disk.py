"""Deleting works on a disk that something else has filled, and keeps filling. The disk is a small tmpfs."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from support.servers import Process, Server, refusal, wait_for

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--map-root-user", "--mount"]


class Disk:
    """It is mounted in a namespace of its own, so it needs no privilege and goes with its process."""

    def __init__(self, folder, pid):
        self.folder, self.from_outside = folder, Path(f"/proc/{pid}/root{folder}")
        self.enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]

    def fill(self):
        with contextlib.suppress(OSError), (self.from_outside / "filler").open("ab", buffering=0) as file:
            for _ in range(2**13):
                file.write(bytes(4096))


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = [*UNSHARE, "sh", "-c", 'mount -t tmpfs -o size=32m none "$0" && echo mounted && exec sleep "$1"', folder]
    if subprocess.run(["env", *mount, "0"], capture_output=True).returncode:
        pytest.skip("needs unshare, and leave to mount a tmpfs in a user namespace")
    with Process([*mount, 300], tmp_path / "disk.log") as holder:
        wait_for(holder.log.read_text)
        yield Disk(folder, holder.process.pid)


@pytest.mark.parametrize("stop", [None, "kill", "terminate"])
def test_everything_can_be_deleted(tmp_path, disk, stop):
    server = Server(tmp_path, data_dir=disk.folder / "data", run_jobs=False)
    server.command = [*disk.enter, *server.command]
    with server:
        server.http.put("/v1/tensors/small", json=[1])
        server.http.put("/v1/tensors/large", json=list(range(200_000)))
        server.http.put("/v1/programs/p", json={"expr": "x", "inputs": {"x": list(range(200_000))}})
        items = [{"op": "abs", "inputs": [list(range(size))]} for size in [500] * 500 + [20_000] * 30]
        first, second = (server.http.post("/v1/jobs", json={"items": items}).json()["id"] for _ in range(2))
        if stop:
            getattr(server.process, stop)()
            server.process.wait()
            server.kill()
        disk.fill()
        if stop:
            server.start()

        disk.fill()
        refusal(server.http.put("/v1/tensors/small", json=[2]), "storage_full")
        assert server.http.get("/v1/tensors/small").json()["data"] == [1]
        assert server.http.post(f"/v1/jobs/{first}/cancel").json()["state"] == "cancelled"
        for path in ("tensors/small", "programs/p", f"jobs/{first}", f"jobs/{second}", "tensors/large"):
            disk.fill()
            assert server.http.delete(f"/v1/{path}", headers={"idempotency-key": path}).status_code == 204
            refusal(server.http.get(f"/v1/{path}"), "not_found")
        assert server.http.put("/v1/tensors/small", json=[3]).is_success
