"""The cases in tests/cases, whose answers come from each dialect's own runtime or source."""

import msgpack
import numpy as np
import pytest

from support.engines import run
from support.servers import in_process, post_msgpack, refusal
from support.tensors import CASES, array_of, assert_same_bits

OPS = sorted({case["op"] for case in CASES})


@pytest.fixture(scope="module", params=["cpu", "reference"])
def service(request, tmp_path_factory):
    with in_process(backend=request.param, data_dir=tmp_path_factory.mktemp("data")) as client:
        yield client


def over_json(service, path, body):
    response = service.post(path, json={**body, "encoding": "b64"})
    return response, response.json()


def over_msgpack(service, path, body):
    inputs = [{**given, "b64": None, "data": array_of(given).tobytes()} for given in body["inputs"]]
    response = post_msgpack(service, path, {**body, "inputs": inputs})
    return response, msgpack.unpackb(response.content) if response.is_success else None


@pytest.mark.parametrize("send", [over_json, over_msgpack])
@pytest.mark.parametrize("op", OPS)
def test_cases(service, op, send):
    for case in (case for case in CASES if case["op"] == op):
        body = {field: case[field] for field in ("inputs", "attrs", "outputs") if field in case}
        response, reply = send(service, f"/v1/ops/{op}", body)
        if "error" in case["expect"]:
            assert refusal(response, case["expect"]["error"]).startswith(f"{op}: "), case["id"]
        else:
            assert response.is_success, (case["id"], response.text)
            assert_same_bits(array_of(reply["outputs"][0]), array_of(case["expect"]["outputs"][0]))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow
def test_a_dry_run_foretells_each_case(http, op):
    for case in (case for case in CASES if case["op"] == op):
        inputs = [{field: value for field, value in given.items() if field != "b64"} for given in case["inputs"]]
        response = http.post(f"/v1/ops/{op}?dry_run=true", json={"inputs": inputs, "outputs": case.get("outputs")})
        if case["expect"].get("error", "unpredictable_result") != "unpredictable_result":
            refusal(response, case["expect"]["error"])
        elif "outputs" in case["expect"]:
            ((described,), (expected,)) = response.json()["outputs"], case["expect"]["outputs"]
            assert "data" not in described
            assert described["dtype"] == expected["dtype"]
            assert all(size in (None, real) for size, real in zip(described["shape"], expected["shape"], strict=True))


def test_the_kernels_give_the_cases_answers(tuned):
    """The cases are too small to reach the compiled loops, so each is repeated along a new last axis."""
    checked = 0
    for case in CASES:
        if "outputs" in case["expect"] and len(case["inputs"]) > 1 and all(len(x["shape"]) < 6 for x in case["inputs"]):
            inputs = [array_of(given) for given in case["inputs"]]
            is_row_mask = case["op"] in ("tflite.select", "nd4j.where") and inputs[0].shape != inputs[1].shape
            wide = [x if is_row_mask and x is inputs[0] else np.repeat(x[..., None], 2051, -1) for x in inputs]
            expected = array_of(case["expect"]["outputs"][0])
            assert_same_bits(run(tuned, case["op"], *wide), np.repeat(expected[..., None], 2051, -1))
            checked += 1
    assert checked > 300
