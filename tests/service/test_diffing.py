"""diff as a route, a client method and a command."""

import asyncio
import io
import json
import re
import zipfile

import numpy as np
import onnx
import pytest

from support import twins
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


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A float model, its int8 twin in which relu2 clips, and a file for each of three samples."""
    folder, samples = tmp_path_factory.mktemp("twins"), twins.images(3)
    onnx.save(model := twins.convnet(), folder / "float.onnx")
    onnx.save(twins.quantised(model, samples, {"relu2": 0.25}), folder / "int8.onnx")
    for number, sample in enumerate(samples):
        np.save(folder / f"sample{number}.npy", sample)
    return folder / "float.onnx", folder / "int8.onnx", samples


def test_samples_give_one_reply_by_every_route(pair, http, client, capsys):
    model, other, samples = pair
    assert main(["diff", str(model), str(other), "--samples", str(model.with_name("sample*.npy")), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["samples"], printed["worst"][0]) == (3, 4)
    for path in (model, other):
        client.put_program(path.stem, path, activate=False)
        http.put(f"/v1/programs/{path.stem}", content=path.read_bytes(), headers={"content-type": "application/x-onnx"})
    assert client.diff("float@1", samples=([each] for each in samples), against="int8@1") == printed
    files = [("sample", ("a.npy", joined(npy.encode(each)))) for each in samples]
    assert http.post("/v1/programs/float/diff", files=files, data={"spec": '{"against": "int8"}'}).json() == printed
    body = {"against": "int8", "samples": [[samples[0].tolist()], [[1.0]]]}
    detail = refusal(http.post("/v1/programs/float/diff", json=body), "rank_mismatch")
    assert detail.startswith("cannot compare 'float' with 'int8': sample 1: ")
    http.put("/v1/programs/row", json={"inputs": {"x": {"shape": [1]}}, "expr": "x + 1"})
    rows = http.post("/v1/programs/row/diff", json={"against": "row", "samples": [[[0] * (2**14 + 1)]]})
    assert "16,384 samples" in refusal(rows, "limit_exceeded")
    for more in ({"samples": []}, {"inputs": [1]}, {"against": None, "observed": {"y": 1}}):
        refusal(http.post("/v1/programs/float/diff", json=body | more), "invalid_request")


def test_the_command_takes_images_as_samples(tmp_path, capsys):
    from PIL import Image

    for shade in (10, 200):
        Image.new("RGB", (3, 2), (shade, 0, 0)).save(tmp_path / f"{shade}.png")
    for name, expr in (("a", "x + 0"), ("b", "minimum(x, 100)")):
        (tmp_path / f"{name}.json").write_text(json.dumps({"expr": expr}))
    assert main(["diff", *map(str, sorted(tmp_path.glob("*.json"))), "--samples", f"{tmp_path}/*.png", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["first"]["count"] == 6


def test_the_command_as_a_gate(pair, capsys):
    model, other, _ = pair
    words = ["diff", str(model), str(other), "--input", str(model.with_name("sample0.npy")), "--min-sqnr"]
    assert main([*words, "1"]) == 0
    assert main([*words, "40"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"node 4, onnx.Relu: .* would gain .*\n +Its result's range, 0 to .*, clips", printed)
    assert printed.endswith("The outputs do not reach 40 dB.\n")


@pytest.mark.parametrize(
    ("other", "words", "reason"),
    [
        ("sample0.npy", ["--input", "sample0.npy"], "sample0.npy: "),
        ("absent.onnx", ["--input", "sample0.npy"], "absent.onnx"),
        (MODEL, ["--input", "sample0.npy"], "the program takes shape [8, 16]"),
        ("int8.onnx", ["--input", "absent.npy"], "absent.npy: No such file"),
        ("int8.onnx", ["--samples", "absent*.npy"], "no file matches absent*.npy"),
        ("int8.onnx", ["--samples", "sample0.npy", INPUTS], "inputs.npz: "),
        ("int8.onnx", [], "needs 'x'"),
    ],
)
def test_what_cannot_be_compared_exits_with_2_and_one_sentence(pair, monkeypatch, capsys, other, words, reason):
    monkeypatch.chdir(pair[0].parent)
    assert main(["diff", "float.onnx", str(other), *map(str, words)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot compare float.onnx with {other}: " in line
    assert reason in line
