"""A call's seed, on its way through the routes, the client and the command line."""

import json

import numpy as np
import pytest

from support.random_numbers import fractions
from support.servers import refusal
from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.service.cli import main

X = np.zeros(4)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/ops/uniform", {"attrs": {"size": 4}}),
        ("/v1/run", {"expr": "uniform(size=4)"}),
        ("/v1/programs/noise/run", {}),
    ],
)
def test_the_reply_gives_the_seed(http, path, body):
    assert http.put("/v1/programs/noise", json={"expr": "uniform(size=4)"}).is_success
    replies = [http.post(path, json=body | seed).json() for seed in ({}, {}, {"seed": 0})]
    assert replies[0]["seed"] != replies[1]["seed"] != replies[2]["seed"] == 0
    for reply in replies:
        assert reply["outputs"][0]["data"] == fractions([4], seed=reply["seed"]).tolist()
    as_file = http.post(path, json=body, headers={"accept": "application/x-npy"})
    assert as_file.content.endswith(fractions([4], seed=int(as_file.headers["x-tensorops-seed"])).tobytes())
    assert http.post(f"{path}?dry_run=true", json=body).json().keys() - {"version"} == {"outputs"}
    refusal(http.post(path, json=body | {"seed": 2**53}), "invalid_request")


def test_openapi_gives_its_range(http):
    seed = http.get("/openapi.json").json()["components"]["schemas"]["RunRequest"]["properties"]["seed"]
    assert seed["anyOf"][0] == {"type": "integer", "minimum": 0, "exclusiveMaximum": 2**53}


def test_a_call_that_draws_nothing_has_no_seed(http):
    reply = http.post("/v1/ops/add", json={"inputs": [1, 2], "seed": 1})
    assert reply.json().keys() == {"outputs"}
    assert "x-tensorops-seed" not in reply.headers


@pytest.mark.parametrize("outputs", [[], [{"store": "noise"}]])
def test_a_repeat_with_a_key_gives_the_first_reply(http, outputs):
    body = {"expr": "normal(size=4)", "outputs": outputs}
    first, again, other = (
        http.post("/v1/run", json=body, headers={"idempotency-key": f"seed {key} {len(outputs)}"}) for key in "aab"
    )
    assert (first.json(), first.headers["x-tensorops-seed"]) == (again.json(), again.headers["x-tensorops-seed"])
    assert first.json()["seed"] != other.json()["seed"]


def test_under_v2_it_is_a_parameter(http):
    def infer(**parameters):
        return http.post("/v2/models/uniform/infer", json={"inputs": [], "parameters": {"size": 4, **parameters}})

    assert infer(seed=3).json()["parameters"] == {"seed": 3}
    for reply in (infer().json(), infer(seed=3).json()):
        assert reply["outputs"][0]["data"] == fractions([4], seed=reply["parameters"]["seed"]).tolist()
    assert infer(seed=-1).status_code == 400
    assert [port["name"] for port in http.get("/v2/models/uniform").json()["inputs"]] == ["low", "high"]


def test_dialects_are_not_compared_on_random_numbers(http):
    refusal(http.post("/v1/compare", json={"expr": "x + normal()", "inputs": {"x": [1.0]}}), "invalid_request")


def test_a_repeated_request_is_not_replayed(client):
    drawn = [client.run_op("uniform", [X]) for _ in range(8)]
    assert len({results.seed for results in drawn}) == 8
    for results in drawn:
        assert_same_bits(results["output"], fractions([4], seed=results.seed))
    for seed in (*[1] * 6, 2, np.int64(3)):
        assert_same_bits(client.call("uniform", X, seed=seed), fractions([4], seed=int(seed)))


def test_the_client_passes_it_everywhere(client):
    client.put_program("noise", {"expr": "uniform(x)"})
    expected = fractions([4], seed=9)
    assert_same_bits(client.evaluate("uniform(x)", x=X, seed=9), expected)
    assert_same_bits(client.run({"x": X}, expr="uniform(x)", seed=9)["output"], expected)
    assert_same_bits(client.run_program("noise", [X], seed=9)["output"], expected)
    assert client.run_program("noise", [X]).seed != client.run_program("noise", [X]).seed
    assert client.diff("noise", [X], observed={"output": expected}, seed=9)["agree"]
    assert client.run_op("add", [X, X]).seed is None
    with pytest.raises(errors.InvalidRequest, match="seed"):
        client.evaluate("uniform()", seed=-1)
    client.delete_program("noise")


@pytest.mark.slow
def test_a_job_s_results_give_their_seeds(client):
    job = client.submit_job([{"op": "uniform", "inputs": [X], "seed": seed} for seed in (None, 4)])["id"]
    client.wait_for_job(job)
    drawn, given = client.list_job_results(job)
    assert_same_bits(drawn["output"], fractions([4], seed=drawn.seed))
    assert given.seed == client.get_job_result(job, 1).seed == 4
    client.delete_job(job)


def test_the_command_line(capsys, server):
    for where in ([], ["--url", server.url]):
        for command in (["call", "uniform", "-a", "size=4"], ["eval", "uniform(size=4)"]):
            assert main([*command, *where, "--json", "--seed", "6"]) == 0
            reply = json.loads(capsys.readouterr().out)
            assert (reply["seed"], reply["outputs"][0]["data"]) == (6, fractions([4], seed=6).tolist())
    assert main(["eval", "integers(1 << 60)"]) == 0
    out, err = capsys.readouterr()
    assert main(["eval", "integers(1 << 60)", "--seed", err.removeprefix("seed: ").strip()]) == 0
    assert capsys.readouterr().out == out
