"""diff as a route, a client method and a command."""

import asyncio
import io
import json
import zipfile

import numpy as np
import pytest

from support.diffs import MODELS, arrays_in
from support.servers import in_process, refusal
from tensorops import errors
from tensorops.client import AsyncClient
from tensorops.schemas.codecs import joined, npy, safetensors
from tensorops.service.cli import main

MODEL, LOWERING, INPUTS = (MODELS / f"dense_int8.{ending}" for ending in ("tflite", "tosa", "inputs.npz"))
X, DUMP = arrays_in("dense_int8.inputs.npz")["x"], arrays_in("dense_int8.npz")
FAULTY = DUMP | {"tanh_4": DUMP["tanh_4"] ^ np.eye(8, 16, dtype=np.int8)}


def as_npz(arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.fixture
def post(http):
    http.put("/v1/programs/dense", content=MODEL.read_bytes(), headers={"content-type": "application/x-tflite"})
    return lambda **body: http.post("/v1/programs/dense/diff", **body)


def test_through_the_client(client):
    assert client.put_program("dense", MODEL)["inputs"][0]["zero_point"] == -3
    client.put_program("lowered", LOWERING.read_bytes())
    client.put_tensor("dense-input", X)
    assert client.diff("dense", [{"ref": "dense-input"}], against="lowered")["agree"]
    first = client.diff("dense", {"x": X}, observed=FAULTY)["first"]
    assert (first["node"], first["op"], first["count"], first["own_count"]) == (4, "tflite.quantized_tanh", 8, 8)
    assert client.diff("dense", [X], observed=FAULTY, tolerance={"atol": 1})["agree"]
    with pytest.raises(errors.NotFound, match="absent"):
        client.diff("dense", [X], against="absent")


def test_through_the_async_client(client, server):
    async def diff():
        async with AsyncClient(server.url) as other:
            return await other.diff("dense", [X], against="dense")

    client.put_program("dense", MODEL)
    assert asyncio.run(diff())["agree"]


def test_in_json_with_values_that_are_not_finite(http):
    http.put("/v1/programs/inverse", json={"expr": "1 / x"})
    body = {"inputs": [[0.0, 2.0]], "observed": {"output": ["NaN", 0.5]}}
    first = http.post("/v1/programs/inverse/diff", json=body).json()["first"]
    assert (first["max_abs"], first["places"]) == (None, [{"index": [0], "value": "Infinity", "other": "NaN"}])


@pytest.mark.parametrize(
    "dump",
    [
        [("dump.npz", as_npz(FAULTY))],
        [("dump.safetensors", joined(safetensors.encode(FAULTY)))],
        [(f"{name}.npy", joined(npy.encode(array))) for name, array in FAULTY.items()],
    ],
    ids=["npz", "safetensors", "npy"],
)
def test_from_files(post, dump):
    reply = post(files=[("input", ("any name.npy", joined(npy.encode(X)))), *(("observed", file) for file in dump)])
    assert reply.json()["first"]["node"] == 4


def test_bad_requests_are_refused(post):
    x, dump = X.tolist(), ("observed", ("dump.npz", as_npz(DUMP)))
    assert "either against or observed" in refusal(post(json={"inputs": [x]}), "invalid_request")
    refusal(post(json={"inputs": [x], "against": "dense", "observed": {}}), "invalid_request")
    refusal(post(json={"inputs": [x], "against": "dense", "tolerance": {"ulps": -1}}), "invalid_request")
    refusal(post(json={"inputs": [x[:2]], "against": "dense"}), "shape_mismatch")
    refusal(post(json={"inputs": [x], "observed": {"tanh_4": {"dtype": "int8", "shape": [8, 16]}}}), "invalid_tensor")
    assert "needs 'x'" in refusal(post(files=[dump]), "arity_mismatch")
    assert "'a.txt'" in refusal(post(files=[("input", ("a.txt", b"1 2")), dump]), "malformed_body")
    assert "damaged" in refusal(post(files=[("observed", ("a.npz", dump[1][1][:-30]))]), "malformed_body")
    assert "twice" in refusal(post(files=[dump, dump]), "invalid_request")
    refusal(post(files=[("other", dump[1])]), "invalid_request")
    refusal(post(files=[dump, ("spec", ("spec.json", b"[]"))]), "invalid_request")


def test_an_archive_counts_as_what_it_unpacks_to(tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("output.npy", joined(npy.encode(np.zeros(2**22, np.int8))))
    with in_process(data_dir=tmp_path, max_body_bytes=2**20) as http:
        http.put("/v1/programs/p", json={"expr": "x"})
        assert "unpacks to" in refusal(http.post("/v1/programs/p/diff", files={"observed": file}), "limit_exceeded")


def test_the_command(tmp_path, capsys):
    def diff(*words):
        return main(["diff", str(MODEL), *map(str, words)]), "".join(capsys.readouterr())

    status, printed = diff(LOWERING, "--input", INPUTS)
    assert (status, printed.splitlines()[-1]) == (0, "All 9 compared nodes agree.")
    (dump := tmp_path / "dump.npz").write_bytes(as_npz(FAULTY))
    status, printed = diff("--input", INPUTS, "--observed", dump)
    assert status == 1
    assert "The first difference is at node 4, tflite.quantized_tanh: 8 of 128 elements." in printed
    assert diff("--input", INPUTS, "--observed", dump, "--atol", 1)[0] == 0

    np.save(lone := tmp_path / "from the device.npy", DUMP["fully_connected_8"])
    assert "8 of 9 nodes have no counterpart" in diff("--input", INPUTS, "--observed", lone)[1]
    np.save(lone, FAULTY["tanh_4"])
    assert json.loads(diff("--input", INPUTS, "--observed", f"tanh_4={lone}", "--json")[1])["first"]["node"] == 4
    assert "a second model" in diff("--input", INPUTS)[1]
    assert "absent.npy" in diff(LOWERING, "--input", tmp_path / "absent.npy")[1]
