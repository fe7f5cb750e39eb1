"""`record.py NAME` keeps a data folder and some calls with their answers, as this version makes them, in a new folder.

Run it, with tests/ on PYTHONPATH, for each release that changes a stored format or a default.
An existing record is never rewritten.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx.parser
import xarray as xr

from support.servers import in_process, serving_a_record
from support.tensors import edges
from tensorops.client import Client
from tensorops.ops import catalogue
from tensorops.schemas.dtypes import DType
from tensorops.service.keys import Allowance, Key, digest_of, editing

MODEL = '<ir_version: 10, opset_import: ["" : 21]> g (float[n] x) => (float[n] y) <float w = {2}> { y = Mul(x, w) }'
LAYER = """<ir_version: 10, opset_import: ["" : 21]>
g (float[n, 40] x) => (float[n, 40] y) { p = MatMul(x, w) y = Relu(p) }"""
MODELS = Path(__file__).parent.parent / "cases/models"
FOR_GOOD = 4e9
TEAM_KEY = "the-key-of-the-team"
AS_TEAM = {"authorization": f"Bearer {TEAM_KEY}"}


def put_models(client):
    """Models with weights in each format, and programs that rename their outputs. Gives each one's inputs."""
    layer = onnx.parser.parse_model(LAYER)
    layer.graph.initializer.append(
        onnx.numpy_helper.from_array(np.arange(1600, dtype="f4").reshape(40, 40) % 7 - 3, "w")
    )
    client.put_program("weights", layer.SerializeToString())
    client.put_program("renamed", {"expr": "twice = x + x; sum(twice), max(x)", "outputs": [{"as": "total"}]})
    client.put_program("selected", {"expr": "twice = x + x; sum(twice), max(x)", "outputs": [{"as": "total"}, "twice"]})
    inputs = {"weights": [[list(range(40))]], "renamed": [[1, 2]], "selected": [[1, 2]]}
    for file in ("dense_int8.tflite", "vision_int8.tflite", "dense_int8.tosa"):
        client.put_program(file, MODELS / file)
        with np.load(MODELS / f"{Path(file).stem}.inputs.npz") as given:
            inputs[file] = [array.tolist() for array in given.values()]
    return inputs


def items_on_files(root):
    """Items whose meaning depends on the defaults for decoding, dimensions and outputs."""
    grid = np.arange(9.0).reshape(3, 3)
    data = xr.Dataset({"a": (("y", "x"), 280 + grid / 4), "b": (("x", "y"), grid)}, {"y": [3, 2, 1], "x": [1, 2, 3]})
    packed = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 280.0, "_FillValue": -1}
    data.to_zarr(root / "grid.zarr", encoding={"a": packed}, zarr_format=2)
    a, b = ({"uri": "grid.zarr", "array": name} for name in "ab")
    return [
        {"expr": "a + b", "inputs": {"a": a | {"decode": False}, "b": b | {"dims": None}}},
        {"expr": "twice = a + a; sum(twice)", "each": {"a": a | {"uri": "*.zarr"}}, "outputs": [{"as": "total"}]},
        {"program": "renamed", "inputs": [a], "outputs": [{"as": "x"}, "twice"]},
        {"op": "top_k", "inputs": [[1, 2]], "attrs": {"k": 1}, "outputs": ["best"]},
        {"op": "negative", "inputs": [b], "outputs": [{"uri": "grid.zarr/c"}]},
    ]


def fill(folder, root):
    """Store one of everything, and give the calls that read it back."""
    with in_process(data_dir=folder) as http, Client(str(http.base_url)) as client:
        for dtype in DType:
            client.put_tensor(dtype.value, edges(dtype))
        client.put_tensor("placed", np.ones((2, 0)), device="ipu:1", tile_set="io")
        client.put_tensor("deleted", [1])
        client.delete_tensor("deleted")
        client.put_program("blend", {"inputs": {"x": {"dtype": "f32", "shape": [None]}, "a": 0.25}, "expr": "a * x"})
        client.put_program("model", onnx.parser.parse_model(MODEL).SerializeToString())
        models = put_models(client)
        update = ("POST", "/v1/ops/add_", {"inputs": [{"ref": "int32"}, 1]}, {"idempotency-key": "recorded"})
        http.request(*update[:2], json=update[2], headers=update[3])
        items = [{"op": "take", "inputs": [[1], 3]}, {"expr": "full(66000, 7, dtype=int8)", "encoding": "b64"}]
        finished = client.wait_for_job(client.submit_job([*items, {"op": "abs", "inputs": [[-1.5]]}])["id"])["id"]
    items = [{"op": "negative", "inputs": [{"ref": "float16"}]}, *items_on_files(root)]
    with (
        in_process(data_dir=folder, run_jobs=False, allow_root=[str(root)]) as http,
        Client(str(http.base_url)) as client,
    ):
        queued = client.submit_job(items)["id"]
        client.put_tensor("float16", [0])
        client.put_tensor("patched", np.zeros((80, 1024), np.int32))
        client.patch_tensor("patched", set=7, rows=[0, 79])
        client.patch_tensor("patched", add=1, slice="78:,:2")
        client.patch_tensor("patched", append=np.full((1, 1024), 3, np.int32))
    with closing(sqlite3.connect(folder / "store.db")) as connection, connection:
        assert connection.execute("SELECT count(*) FROM tensorops_patches").fetchone() == (3,)
        connection.execute("UPDATE tensorops_replies SET expires = ?", (FOR_GOOD,))
    shutil.rmtree(folder / "locks")
    (folder / "reserve").unlink()
    paths = [f"/v1/tensors/{dtype}?encoding=b64" for dtype in DType]
    paths += [
        "/v1/tensors/patched?slice=:,1:3",
        "/v1/tensors",
        "/v1/tensors/deleted",
        "/v1/programs",
        f"/v1/jobs/{finished}",
    ]
    paths += [f"/v1/jobs/{finished}/results/{index}" for index in (0, 2)]
    paths += [f"/v1/jobs/{queued}/results/{index}" for index in range(len(items))]
    models |= {"blend": [[1, 2]], "model": [[1, 2]]}
    runs = [("POST", f"/v1/programs/{name}/run", {"inputs": inputs}, {}) for name, inputs in models.items()]
    return [("GET", path, None, {}) for path in paths] + runs + [update], queued


def fill_for_a_team(folder, keys_file):
    """The same names in another namespace, and a job that is named and can be retried."""
    with editing(keys_file) as file:
        file.keys["one"] = Key(namespace="team", role="write", sha256=digest_of(TEAM_KEY.encode()))
        file.namespaces["team"] = Allowance(max_bytes=10**6, share=2)
    with (
        in_process(data_dir=folder, keys_file=keys_file) as http,
        Client(str(http.base_url), api_key=TEAM_KEY) as client,
    ):
        client.put_tensor("int32", [4, 5])
        client.put_program("blend", {"expr": "take(x, at)"})
        items = [{"program": "blend", "inputs": {"x": {"ref": "int32"}, "at": at}} for at in (1, 2)]
        job = client.wait_for_job(client.submit_job(items, name="picks")["id"])["id"]
    paths = ["tensors", "tensors/int32", "programs", "jobs", f"jobs/{job}/results/0", f"jobs/{job}/results/1"]
    return [("GET", f"/v1/{path}", None, AS_TEAM) for path in paths]


def examples():
    """The catalogue's own, where the answer is the same on every processor."""
    for name, op in catalogue.OPS.items():
        if op.dialect not in ("numpy", "onnx", "tosa") or any(
            word in name.lower() for word in ("where", "select", "add")
        ):
            yield "POST", f"/v1/ops/{name}", catalogue.example(op), {}


def main(record):
    record.mkdir()
    of_the_team = fill_for_a_team(record / "data", record / "keys.json")
    calls, queued = fill(record / "data", record / "root")
    scratch = shutil.copytree(record / "data", record / "scratch")
    with serving_a_record(record, scratch) as http, (record / "calls.jsonl").open("w") as file:
        http.get(f"/v1/jobs/{queued}?wait=60")
        for method, path, body, headers in [*calls, *of_the_team, *examples()]:
            reply = http.request(method, path, json=body, headers=headers)
            answer = reply.json() if reply.is_success else {"code": reply.json()["code"]}
            call = {"method": method, "url": path, "json": body, "headers": headers}
            print(json.dumps({"call": call, "status": reply.status_code, "answer": answer}), file=file)
    shutil.rmtree(scratch)
    shutil.rmtree(record / "copied root")


if __name__ == "__main__":
    main(Path(__file__).with_name(sys.argv[1]))
