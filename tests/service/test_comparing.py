"""Compare and translate over HTTP, through the client and from the command line."""

import json
import re

import numpy as np
import pytest

from support.servers import in_process, refusal
from tensorops import errors
from tensorops.client import Client
from tensorops.service.cli import main

SQUARE = {"dtype": "float32", "data": [[1, 2], [3, 4]]}
ROWS_OR_COLUMNS = {"op": "where", "inputs": [[True, False], SQUARE, 0]}
DESCRIBED = [{"dtype": "bool", "shape": [2]}, *[{"dtype": "float32", "shape": [2, 2]}] * 2]


def test_compare(http):
    reply = http.post("/v1/compare", json=ROWS_OR_COLUMNS).json()
    assert reply["agree"] is False
    assert reply["results"]["tflite.select"]["outputs"][0]["data"] == [[1, 2], [0, 0]]
    assert reply["results"]["tosa.select"]["error"]["code"] == "rank_mismatch"
    dry = http.post("/v1/compare?dry_run=true", json=ROWS_OR_COLUMNS).json()
    assert dry == http.post("/v1/compare", json={"op": "where", "inputs": [*DESCRIBED[:2], 0]}).json()
    assert {each["kind"] for each in dry["differences"]} == {"meaning", "refusal"}
    assert "where" in [entry["name"] for entry in http.get("/v1/compare").json()["ops"]]


def test_a_translation_runs_as_it_comes(http):
    graph = http.post("/v1/translate", json={"op": "tflite.select", "to": "tosa", "inputs": DESCRIBED}).json()
    assert [node["op"] for node in graph["nodes"]] == ["tosa.reshape", "tosa.select"]
    inputs = {"condition": [True, False], "x": SQUARE, "y": {**SQUARE, "data": [[0, 0], [0, 0]]}}
    assert http.post("/v1/run", json={**graph, "inputs": inputs}).json()["outputs"][0]["data"] == [[1, 2], [0, 0]]


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        ("compare", [], "invalid_request"),
        ("compare", {**ROWS_OR_COLUMNS, "opts": []}, "invalid_request"),
        ("compare", {**ROWS_OR_COLUMNS, "ops": ["tosa.selekt"]}, "unknown_op"),
        ("compare", {**ROWS_OR_COLUMNS, "observed": "x"}, "invalid_tensor"),
        ("compare", {**ROWS_OR_COLUMNS, "observed": 1, "tolerance": 3}, "invalid_request"),
        ("compare", {"op": "add", "inputs": [{"ref": "absent"}, 1]}, "not_found"),
        ("compare", {"expr": "x +", "inputs": {"x": 1}}, "invalid_graph"),
        ("translate", {"op": "where", "to": "torch", "inputs": DESCRIBED}, "invalid_request"),
        ("translate", {"op": "where", "to": "tosa", "inputs": DESCRIBED[:2]}, "arity_mismatch"),
        ("translate", {"op": "onnx.NonZero", "to": "tosa", "inputs": DESCRIBED[:1]}, "untranslatable"),
    ],
)
def test_refusals(http, route, body, code):
    assert refusal(http.post(f"/v1/{route}", json=body), code)


def test_the_limit_counts_all_the_dialects_results_and_only_the_page_needs_no_key(tmp_path):
    key = "open-sesame-0123456789"
    with in_process(max_result_bytes=2**20, api_keys=key, data_dir=tmp_path) as http:
        page = http.get("/")
        assert page.headers["content-security-policy"].startswith("default-src 'none';")
        assert not re.search(r"https?://|unsafe-", page.text + page.headers["content-security-policy"])
        body = {"op": "add", "inputs": [[[1]] * 256, [[1] * 256]], "encoding": "b64"}
        assert refusal(http.post("/v1/compare", json=body), "unauthorized")
        http.headers["authorization"] = f"Bearer {key}"
        assert "fewer ops" in refusal(http.post("/v1/compare", json=body), "limit_exceeded")
        assert http.post("/v1/compare", json={**body, "ops": ["numpy", "onnx"]}).json()["agree"]


def test_the_client(http):
    mask, x = np.array([True, False]), np.array([[1, 2], [3, 4]], np.float32)
    with Client(str(http.base_url)) as client:
        reply = client.compare("tflite.select", [mask, x, 0], observed=np.where(mask, x, 0), tolerance={"ulps": 1})
        assert reply["results"]["tflite.select"]["outputs"][0]["data"].tolist() == [[1, 2], [0, 0]]
        assert reply["observed"]["passes"] is False
        graph = client.translate("tflite.select", "onnx", [mask, x, x])
        assert client.run({"condition": mask, "x": x, "y": -x}, **graph)["output"].tolist() == [[1, 2], [-3, -4]]
        with pytest.raises(errors.Untranslatable):
            client.translate("argwhere", "popxl", [mask])


@pytest.fixture(params=["in process", "by url"])
def command(request, http, capsys):
    def run(line):
        code = main([*line.split(), *(["--url", str(http.base_url)] if request.param == "by url" else [])])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("line", "code", "shown"),
    [
        ("compare where [true,false] [[1,2],[3,4]] 0", 1, "2 differing, first at [0, 1], by up to 3 ulps"),
        ("compare where [true,false] [[1,2],[3,4]] 0 --ops onnx,tflite.select_v2", 0, "All agree."),
        ("compare where bool[2] float32[2,2] float32[2,2]", 1, "another meaning"),
        ("compare x+y x=f32[2] y=f32[2]", 0, "tflite.add, for some values: LiteRT"),
        ("compare x//-2 x=i32[2]", 1, "has no form of numpy.floor_divide"),
        ("compare tosa.add [1,2] [1,2] --observed [2,5]", 1, "observed fails: 1 differing, first at [1]"),
        ("compare tosa.add [1,2] [1,2] --observed [2,5] --ulps 1", 0, "observed matches numpy.add"),
        ("translate tflite.select bool[2] f32[2,2] f32[2,2] --to tosa", 0, "tosa.reshape(condition, shape=[2, 1])"),
        ("translate onnx.Add f64[2] f64[2] --to tosa", 1, "untranslatable"),
    ],
)
def test_the_commands_exit_codes(command, line, code, shown):
    actual, text = command(line)
    assert (actual, shown in text) == (code, True), text


def test_the_command_prints_the_services_json(command, http):
    code, text = command("compare add [1,2] 0.5 --json")
    assert (code, json.loads(text)) == (1, http.post("/v1/compare", json={"op": "add", "inputs": [[1, 2], 0.5]}).json())
