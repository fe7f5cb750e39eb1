"""`record_shared.py NAME COMMAND store|objects|queue` keeps what a release's `tensorops` command put in PostgreSQL.

That is with a shared store, with a queue and an object store, or with a queue alone. Run it with tests/ on PYTHONPATH.
An existing record is never rewritten.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgpack
import numpy as np

from support import backing
from support.folders import sql
from support.servers import MSGPACK, Server
from support.tensors import npy_bytes, wire

TABLE = np.arange(80, dtype=np.int32)[:, None].repeat(1024, 1)
ADD = {
    "method": "POST",
    "url": "/v1/ops/add_",
    "json": {"inputs": [{"ref": "n"}, 1]},
    "headers": {"idempotency-key": "add"},
}
REFS = {"x": {"ref": "table"}, "n": {"ref": "n"}}
ITEMS = [{"expr": "sum(x) + n", "inputs": REFS}, {"op": "abs", "inputs": [[-1] * 70_000], "encoding": "b64"}]


def fill(start, has_patches):
    """Stores one of everything, and gives the calls that read it back."""
    with start(run_jobs=True) as server:
        http = server.http
        http.put("/v1/tensors/n", json=1)
        http.put("/v1/tensors/empty", json=[])
        http.put("/v1/tensors/table", content=npy_bytes(TABLE), headers={"content-type": "application/x-npy"})
        definition = {"expr": "sum(w) * x", "inputs": {"x": None, "w": wire(TABLE[:2])}}
        http.put("/v1/programs/p", content=msgpack.packb(definition), headers=MSGPACK)
        http.request(**ADD)
        items = [
            {"op": "take", "inputs": [[1], 3]},
            {"expr": "full(70000, 7, dtype=int8)", "encoding": "b64"},
            ITEMS[0],
        ]
        finished = http.post("/v1/jobs", json={"items": items}).raise_for_status().headers["location"]
        http.get(f"{finished}?wait=60")
    with start(run_jobs=False) as server:
        http, items = server.http, ITEMS
        if has_patches:
            http.patch("/v1/tensors/table", json={"add": 1, "rows": [3]}).raise_for_status()
            template = {"expr": "x + sum(y)", "each": {"x": "*.npy"}, "inputs": {"y": [1] * 5000}}
            items = [*items, {"program": "p", "inputs": [2]}, template]
        submit = {"method": "POST", "url": "/v1/jobs", "json": {"items": items}, "headers": {"idempotency-key": "job"}}
        queued = http.request(**submit).raise_for_status().headers["location"]
        http.put("/v1/tensors/n", json=100)
    paths = [f"{queued}?wait=60", f"{queued}/results", finished, f"{finished}/results", "/v1/tensors", "/v1/programs"]
    paths += ["/v1/tensors/n", "/v1/tensors/empty", "/v1/tensors/table?slice=:,0"]
    run = {"method": "POST", "url": "/v1/programs/p/run", "json": {"inputs": [3]}}
    return [*({"method": "GET", "url": path} for path in paths), run, ADD, submit]


def main(record, command, kind):
    (root := record / "root").mkdir(parents=True)
    for name in "ab":
        np.save(root / name, [ord(name)])
    with tempfile.TemporaryDirectory() as name, backing.Postgres(Path(name, "log")) as postgres:
        settings = {"shared_store": True} if kind == "store" else {}

        def start(folder=record, **more):
            places = {"data_dir": folder / "data"} | ({} if kind == "queue" else {"object_store": folder / "objects"})
            server = Server(Path(name), database_url=postgres.url, allow_root=root, **settings | places | more)
            server.command[:4] = [command]
            return server

        calls = fill(start, has_patches=kind != "queue")
        for table in postgres.query(
            "SELECT tablename FROM pg_tables WHERE tablename IN ('tensorops_keys', 'tensorops_replies')"
        ):
            postgres.query(f"UPDATE {table[0]} SET expires = 4e9")
        sql(record / "data/store.db", "UPDATE replies SET expires = 4e9")
        dump = subprocess.check_output([backing.program("pg_dump"), "--inserts", "--no-owner", postgres.url])
        lines = (line for line in dump.splitlines(keepends=True) if not line.startswith((b"\\", b"--")))
        (record / "database.sql.gz").write_bytes(gzip.compress(b"".join(lines)))
        for part in ("locks", "cache"):
            shutil.rmtree(record / "data" / part, ignore_errors=True)
        (record / "data/reserve").unlink(missing_ok=True)
        with start(shutil.copytree(record, Path(name, "copy"))) as server:
            answers = [
                {"call": call, "answer": server.http.request(**call).raise_for_status().json()} for call in calls
            ]
    answers[0]["answer"] = {"state": "succeeded"}
    (record / "answers.json.gz").write_bytes(gzip.compress(json.dumps(answers).encode()))


if __name__ == "__main__":
    main(Path(__file__).with_name(sys.argv[1]), *sys.argv[2:])
