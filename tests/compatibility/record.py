"""`record.py NAME` keeps a data folder and some calls with their answers, as this version makes them, in a new folder.

Run it, with tests/ on PYTHONPATH, for each release that changes a stored format. An existing record is never rewritten.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx.parser

from support.servers import in_process
from support.tensors import edges
from tensorops.client import Client
from tensorops.ops import catalogue
from tensorops.schemas.dtypes import DType

MODEL = '<ir_version: 10, opset_import: ["" : 21]> g (float[n] x) => (float[n] y) <float w = {2}> { y = Mul(x, w) }'
FOR_GOOD = 4e9


def fill(folder):
    """Store one of everything, and give the calls that read it back."""
    with in_process(data_dir=folder) as http, Client(str(http.base_url)) as client:
        for dtype in DType:
            client.put_tensor(dtype.value, edges(dtype))
        client.put_tensor("placed", np.ones((2, 0)), device="ipu:1", tile_set="io")
        client.put_tensor("deleted", [1])
        client.delete_tensor("deleted")
        client.put_program("blend", {"inputs": {"x": {"dtype": "f32", "shape": [None]}, "a": 0.25}, "expr": "a * x"})
        client.put_program("model", onnx.parser.parse_model(MODEL).SerializeToString())
        update = ("POST", "/v1/ops/add_", {"inputs": [{"ref": "int32"}, 1]}, {"idempotency-key": "recorded"})
        http.request(*update[:2], json=update[2], headers=update[3])
        items = [{"op": "take", "inputs": [[1], 3]}, {"expr": "full(66000, 7, dtype=int8)", "encoding": "b64"}]
        finished = client.wait_for_job(client.submit_job([*items, {"op": "abs", "inputs": [[-1.5]]}])["id"])["id"]
    with in_process(data_dir=folder, run_jobs=False) as http, Client(str(http.base_url)) as client:
        queued = client.submit_job([{"op": "negative", "inputs": [{"ref": "float16"}]}])["id"]
        client.put_tensor("float16", [0])
    with closing(sqlite3.connect(folder / "store.db")) as connection, connection:
        connection.execute("UPDATE replies SET expires = ?", (FOR_GOOD,))
    shutil.rmtree(folder / "locks")
    paths = [f"/v1/tensors/{dtype}?encoding=b64" for dtype in DType]
    paths += ["/v1/tensors", "/v1/tensors/deleted", "/v1/programs", f"/v1/jobs/{finished}"]
    paths += [f"/v1/jobs/{finished}/results/{index}" for index in (0, 2)] + [f"/v1/jobs/{queued}/results/0"]
    runs = [("POST", f"/v1/programs/{name}/run", {"inputs": [[1, 2]]}, {}) for name in ("blend", "model")]
    return [("GET", path, None, {}) for path in paths] + runs + [update], queued


def examples():
    """The catalogue's own, where the answer is the same on every processor."""
    for name, op in catalogue.OPS.items():
        if op.dialect not in ("numpy", "onnx", "tosa") or any(
            word in name.lower() for word in ("where", "select", "add")
        ):
            yield "POST", f"/v1/ops/{name}", catalogue.example(op), {}


def main(record):
    record.mkdir()
    calls, queued = fill(record / "data")
    scratch = shutil.copytree(record / "data", record / "scratch")
    with in_process(data_dir=scratch) as http, (record / "calls.jsonl").open("w") as file:
        http.get(f"/v1/jobs/{queued}?wait=60")
        for method, path, body, headers in [*calls, *examples()]:
            reply = http.request(method, path, json=body, headers=headers)
            answer = reply.json() if reply.is_success else {"code": reply.json()["code"]}
            call = {"method": method, "url": path, "json": body, "headers": headers}
            print(json.dumps({"call": call, "status": reply.status_code, "answer": answer}), file=file)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(Path(__file__).with_name(sys.argv[1]))
