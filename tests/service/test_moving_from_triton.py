"""A Triton repository is imported, and tritonclient's calls about its models go on working."""

import json
import time

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tensorops.service.cli import main

SCALING = """<ir_version: 10, opset_import: ["": 21]>
m (float[N, 2] x) => (float[N, 2] y) <float w = {%d}> { y = Mul(x, w) }"""
CONFIG = """# a comment
name: "plain" platform: "onnxruntime_onnx" max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 2 ] } ]
output { name: "y", data_type: TYPE_FP32, dims: -1 }
instance_group [ { count: 2, kind: KIND_GPU, gpus: [0, 1] }, { kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
parameters: { key: "intra_op_thread_count" value: { string_value: "1" } }"""


@pytest.fixture
def stub(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def write(repository, name, versions, config=None, file="model.onnx"):
    for version in versions:
        (path := repository / name / str(version) / file).parent.mkdir(parents=True)
        onnx.save(onnx.parser.parse_model(SCALING % int(version)), path, "protobuf")
    if config:
        (repository / name / "config.pbtxt").write_text(config)


def imported(server, repository, capsys):
    status = main(["programs", "import", str(repository), "--url", server.url, "--json"])
    printed = json.loads(capsys.readouterr().out)
    stored = [f"{each['name']}@{each['version']}{'*' * each['current']}" for each in printed["versions"]]
    return status, stored, {each["name"]: each["reason"] for each in printed["not_imported"]}


def infer(stub, model, version="", shape=(1, 2)):
    x = triton.InferInput("x", shape, "FP32").set_data_from_numpy(np.ones(shape, "f4"))
    result = stub.infer(model, [x], version)
    return result.as_numpy("y")[0, 0], result.get_response()["model_version"]


def test_names_numbers_and_policies_are_kept(server, stub, tmp_path, capsys):
    write(tmp_path, "plain", [2, 10, "007"], CONFIG)
    write(tmp_path, "pinned", [1, 2, 3], "version_policy: { specific: { versions: [1, 2] } }")
    write(
        tmp_path, "latest", [1, 2, 3], 'version_policy { latest { num_versions: 2 } } default_model_filename: "n"', "n"
    )
    write(tmp_path, "nested", [4], file="model.onnx/model.onnx")
    stored = ["latest@2", "latest@3*", "nested@4*", "pinned@1", "pinned@2*", "plain@2", "plain@10*"]
    assert imported(server, tmp_path, capsys) == imported(server, tmp_path, capsys) == (0, stored, {})
    assert [infer(stub, "plain"), infer(stub, "plain", "2"), infer(stub, "pinned")] == [(10, "10"), (2, "2"), (2, "2")]
    assert stub.get_model_metadata("plain", "2")["versions"] == ["2", "10"]
    assert [stub.is_model_ready("plain", version) for version in ("", "2", "1", "x")] == [True, True, False, False]
    index = [each for each in stub.get_model_repository_index() if each["name"] == "plain"]
    assert index == [{"name": "plain", "version": version, "state": "READY"} for version in ("2", "10")]


def test_what_cannot_be_taken_is_named_and_the_rest_is_stored(server, tmp_path, capsys):
    configs = {
        "sequence_batching": "sequence_batching { }",
        "ensemble": 'platform: "ensemble" ensemble_scheduling { step [ { model_name: "a" } ] }',
        "python": 'backend: "python"',
        "reshape": 'output [ { name: "y" dims: [1] reshape: { shape: [ ] } } ]',
        "read": "input [ {",
    }
    for name, config in configs.items():
        write(tmp_path, name, [1], config)
    write(tmp_path, "model.plan", [1], file="model.plan")
    write(tmp_path, "history", range(1, 6))
    write(tmp_path, "cut", [1, 2])
    (tmp_path / "cut/2/model.onnx").write_bytes(b"\x08\x0a\x3a\xff")
    status, stored, refused = imported(server, tmp_path, capsys)
    assert (status, stored) == (1, ["cut@1", "history@2", "history@3", "history@4", "history@5*"])
    assert refused.keys() == {*configs, "model.plan@1", "history@1", "cut@2"}
    assert all(name in refused[name] for name in configs)
    assert "KEPT_VERSIONS" in refused["history@1"]
    assert main(["programs", "import", str(tmp_path / "cut/1"), "--url", server.url]) == 1


def test_metadata_and_config_have_the_declared_shapes(stub, client):
    text = """<ir_version: 10, opset_import: ["": 21]>
    m (int32[N, 3] x, bool c, float[2] d) => (int32[N, 3] y, float[2] z) <float[2] d = {1, 2}> { z = Neg(d)
        y = If(c) <then_branch = t () => (int32[N, 3] a) { a = Abs(x) },
                   else_branch = f () => (int32[N, 3] b) { b = Neg(x) }> }"""
    client.put_program("branching", onnx.parser.parse_model(text).SerializeToString())
    metadata, config = stub.get_model_metadata("branching"), stub.get_model_config("branching", "1")
    shapes = [[-1, 3], [], [2], [-1, 3], [2]]
    assert [port["shape"] for port in metadata["inputs"] + metadata["outputs"]] == shapes
    assert [port["dims"] for port in config["input"] + config["output"]] == shapes
    assert [port["data_type"] for port in config["output"]] == ["TYPE_INT32", "TYPE_FP32"]
    assert ([port["optional"] for port in config["input"]], config["max_batch_size"]) == ([False, False, True], 0)


def test_statistics(server, stub, client):
    started = int(time.time() * 1000)
    for number in (1, 2):
        client.put_program("counted", onnx.parser.parse_model(SCALING % number).SerializeToString())
    for _ in range(7):
        infer(stub, "counted")
    with pytest.raises(InferenceServerException):
        infer(stub, "counted", shape=(1, 3))
    for dry_run in (False, True):
        client.run_program("counted", [[[1, 2]]], dry_run=dry_run)
    first, second = stub.get_inference_statistics("counted")["model_stats"]
    assert (first["version"], first["inference_count"], first["last_inference"]) == ("1", 0, 0)
    assert (second["inference_count"], second["execution_count"], second["last_inference"] >= started) == (8, 8, True)
    stats = second["inference_stats"]
    assert [stats[key]["count"] for key in ("success", "fail", "queue", "compute_infer")] == [8, 1, 8, 8]
    assert 0 < stats["compute_infer"]["ns"] < stats["success"]["ns"]
    assert stub.get_inference_statistics("counted", "2")["model_stats"] == [second]
    assert second in stub.get_inference_statistics()["model_stats"]
    assert "counted" not in server.http.get("/metrics").text


@pytest.mark.parametrize(
    ("method", "arguments", "said"),
    [
        ("load_model", ["m"], "loading a model is not supported"),
        ("unload_model", ["m"], "unloading a model is not supported"),
        ("get_trace_settings", [], "trace settings"),
        ("update_trace_settings", ["m", {}], "trace settings"),
        ("get_log_settings", [], "log settings"),
        ("register_system_shared_memory", ["r", "/key", 8], "system shared memory"),
        ("get_cuda_shared_memory_status", [], "CUDA shared memory"),
        ("get_inference_statistics", ["add"], "only programs have statistics"),
        ("get_model_config", ["nowhere"], "no model 'nowhere'.*programs import"),
        ("infer", ["nowhere", [], "2"], "no model 'nowhere'"),
    ],
)
def test_the_rest_is_refused_by_name(stub, method, arguments, said):
    with pytest.raises(InferenceServerException, match=said):
        getattr(stub, method)(*arguments)
