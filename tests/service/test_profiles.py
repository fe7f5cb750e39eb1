"""Profiles, and the figures of calls that run together."""

import json
from functools import partial

import numpy as np
import onnx
import pytest

from support.batches import behind_the_first
from support.servers import refusal
from tensorops import ops
from tensorops.client import Client
from tensorops.ops.machine import usable_cores
from tensorops.service.cli import main

LAYERS = """<ir_version: 10, opset_import: ["": 21]>
m (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    [first] h = MatMul(x, w)
    [activation] r = Relu(h)
    unnamed = MatMul(r, w)
    [last] y = Softmax(unnamed)
}"""
STEPS = [["first", "activation"], ["unnamed"], ["last"]]
X = np.ones((3, 2), np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(onnx.parser.parse_model(LAYERS), path := tmp_path_factory.mktemp("model") / "layers.onnx")
    return path


@pytest.fixture(scope="module")
def client(http, model):
    with Client(str(http.base_url)) as connected:
        connected.put_program("layers", model)
        yield connected


def nodes(profile):
    assert all(0 < step["seconds"] < 60 for step in profile)
    return [step["nodes"] for step in profile]


def test_steps_have_the_names_of_the_model_s_nodes(client, model):
    for run in (partial(client.run_program, "layers"), ops.load(model).run):
        plain, profiled = run([X]), run([X], profile=True)
        assert (plain.profile, nodes(profiled.profile)) == (None, STEPS)
        assert plain["y"].tobytes() == profiled["y"].tobytes()


def test_any_run_has_one(client, http):
    assert nodes(client.run_op("add", [X, X], profile=True).profile) == [["numpy.add"]]
    stored = client.run({"x": X}, expr="h = x + 1; h * 2", outputs=[{"store": "profiled"}], profile=True)
    assert nodes(stored.profile) == [["h", "numpy.multiply"]]
    assert nodes(client.run({"x": X}, expr="program.layers(x)", profile=True).profile)[-1] == ["layers/last"]
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
    assert nodes(http.post("/v2/models/layers/infer?profile=true", json=body).json()["profile"]) == STEPS
    as_a_file = http.post("/v1/ops/add?profile=true", json={"inputs": [1, 2]}, headers={"accept": "application/x-npy"})
    assert "no place for a profile" in refusal(as_a_file, "invalid_request")


def test_a_step_of_a_loop_has_one_entry_for_all_iterations(client):
    client.put_program("growing", {"expr": "longer = concat([x, x[:1]]); longer"})
    expr = "loop(30, x, body='growing', carry={'x': 'output'})"
    found = [name for step in nodes(client.run({"x": X}, expr=expr, profile=True).profile) for name in step]
    assert (sum(name.endswith("/longer") for name in found), found[-1]) == (1, "numpy.loop")


def test_the_command_prints_the_costliest(client, http, model, capsys):
    for target in ([str(model)], ["layers", "--url", str(http.base_url)]):
        assert main(["programs", "profile", *target, "[[1, 2]]", "--json"]) == 0
        assert nodes(json.loads(capsys.readouterr().out)["profile"]) == STEPS
    assert main(["programs", "profile", str(model), "[[1, 2]]", "--top", "2"]) == 0
    _, *steps, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (len(steps), float(steps[0][0]) >= float(steps[1][0]), total[1:]) == (2, True, ["100%", "all", "3", "steps"])


def test_a_call_that_stores_its_result_has_its_run_counted(client, http):
    def seconds():
        (line,) = (each for each in http.get("/metrics").text.splitlines() if 'total{stage="run"}' in each)
        return float(line.split()[1])

    before = seconds()
    client.run({"x": X}, expr="x + 1", outputs=[{"store": "profiled"}])
    assert seconds() > before


def test_searches_of_one_table_run_together_and_are_counted_so(client):
    table = np.random.default_rng(0).standard_normal((4096, 160), np.float32)
    client.put_tensor("searched", table)
    inputs = {"query": {"dtype": "float32", "shape": [160]}, "table": {"ref": "searched"}}
    calls = [partial(client.run_program, "search", [row]) for row in table[:8]]
    for _ in range(2):  # The second version is compiled for the shapes that the first was called with.
        client.put_program("search", {"inputs": inputs, "expr": "top_k(table @ query, k=3)"})
        calls[0]()
    alone = [call() for call in calls]
    _, before = client.get_program_stats("search")
    futures, sizes = behind_the_first(usable_cores(), calls)
    _, after = client.get_program_stats("search")
    assert [each.result()["values"].tobytes() for each in futures] == [each["values"].tobytes() for each in alone]
    assert sizes == [1, 7]
    assert [after[count] - before[count] for count in ("inference_count", "execution_count")] == [8, 2]
