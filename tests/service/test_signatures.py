"""A TFLite model's signatures, and the aliases that their names become, at every door."""

import json
from contextlib import closing

import numpy as np
import pytest

from support.diffs import MODELS, diff_of
from support.jobs import Bench
from support.servers import refusal
from support.tflite_files import Operator, model, several_signatures, tensor, two_results
from tensorops import errors, ops
from tensorops.ops.importers import definition_of
from tensorops.ops.local import LoadedProgram
from tensorops.schemas.limits import Limits
from tensorops.service.cli import main

X, AREA, OFFSET = np.float32([2, 3]), [4, 9], [-2, -3]


def definition(content):
    return definition_of(content, {}, Limits())


def put(http, content, **params):
    headers = {"content-type": "application/x-tflite"}
    return http.put("/v1/programs/signed", content=content, headers=headers, params=params)


def run(http, inputs, outputs=None):
    return http.post("/v1/programs/signed/run", json={"inputs": inputs, "outputs": outputs})


def infer(http, name, *outputs):
    inputs = [{"name": name, "datatype": "FP32", "shape": [2], "data": [2, 3]}]
    return http.post(
        "/v2/models/signed/infer", json={"inputs": inputs, "outputs": [{"name": each} for each in outputs]}
    )


def values(response):
    return [(each["name"], each["data"]) for each in response.json()["outputs"]]


def saved(folder, content, name="m.tflite"):
    (folder / name).write_bytes(content)
    return str(folder / name)


def difference(first, second, order):
    """Its signature gives a - b. The tensors of a and b have these names, and are listed in this order."""
    a, b, y = tensor(first), tensor(second), tensor("y")
    graph = [Operator("SUB", [a, b], y)], [a, b][::order], [y]
    return definition(model(graph, signatures=[("serving_default", 0, {"a": a, "b": b}, {"y": y})]))


def test_names_of_the_signature_work_beside_the_tensors_own(http):
    entry = put(http, two_results()).json()
    ports = [(port["name"], port["aliases"]) for port in entry["inputs"] + entry["outputs"]]
    assert ports == [("serving_default_x:0", ["x"]), ("Call:0", ["offset"]), ("Call:1", ["area"])]
    for inputs in ([[2, 3]], {"x": [2, 3]}, {"serving_default_x:0": [2, 3]}):
        assert values(run(http, inputs)) == [("Call:0", OFFSET), ("Call:1", AREA)]
    assert values(run(http, [[2, 3]], ["area", "offset"])) == [("area", AREA), ("offset", OFFSET)]
    assert values(run(http, [[2, 3]], ["Call:1", "area", "x"])) == [("Call:1", AREA), ("area", AREA), ("x", [2, 3])]
    assert "twice" in refusal(run(http, {"x": [2, 3], "serving_default_x:0": [0, 0]}))
    assert values(infer(http, "x", "area", "Call:0")) == [("area", AREA), ("Call:0", OFFSET)]


def test_in_a_job(tmp_path):
    with closing(Bench(tmp_path)) as bench:
        bench.put_program("p", definition(two_results()))
        outputs = [{"name": name, "uri": f"{name}.npy"} for name in ("area", "offset")]
        bench.run({"program": "p", "inputs": {"x": bench.saved("x.npy", X)}, "outputs": outputs})
        assert [np.load(bench.root / f"{name}.npy").tolist() for name in ("area", "offset")] == [AREA, OFFSET]


def test_a_name_for_two_tensors_is_refused_with_a_spelling_for_each(http):
    put(http, two_results(first="area", second="offset"))
    assert values(run(http, [[2, 3]])) == [("area", OFFSET), ("offset", AREA)]
    for response in (run(http, [[2, 3]], ["area"]), infer(http, "x", "area")):
        assert response.is_client_error
        assert "'tensor:area' or 'alias:area'" in response.text
    asked = run(http, [[2, 3]], ["alias:area", "tensor:area"])
    assert values(asked) == [("alias:area", AREA), ("tensor:area", OFFSET)]


def test_an_input_and_an_output_may_share_a_name():
    program = LoadedProgram(definition(two_results(area="x")))
    assert program.run({"x": X}, ["x"])["x"].tolist() == AREA
    program = LoadedProgram(definition(two_results(first="x")))
    assert program.run({"x": X}, ["x"])["x"].tolist() == OFFSET


def test_an_ambiguous_input_is_taken_only_if_the_others_settle_it():
    program = LoadedProgram(difference("t", "a", 1))
    for inputs in ({"a": X, "b": [1, 1]}, {"t": X, "a": [1, 1]}):
        assert program.run(inputs)["y"].tolist() == [1, 2]
    with pytest.raises(errors.InvalidRequest, match="also an alias"):
        LoadedProgram(difference("b", "a", 1)).run({"a": X, "b": X})


def test_any_definition_may_have_aliases():
    plain = {"inputs": ["x"], "expr": "doubled = x * 2; doubled + 1"}
    program = LoadedProgram(plain | {"aliases": {"inputs": {"in": "x"}, "outputs": {"twice": "doubled"}}})
    assert program.run({"in": X}, ["twice"])["twice"].tolist() == [4, 6]
    for aliases in ({"inputs": {"in": "doubled"}}, {"outputs": {"twice": "absent"}}, {"outputs": {"twice": [1]}}):
        with pytest.raises(errors.InvalidGraph, match="alias"):
            LoadedProgram(plain | {"aliases": aliases})


def test_diff_takes_a_dump_by_either_name():
    signed = definition(two_results())
    assert diff_of(signed, {"x": X}, observed={"area": AREA, "Call:0": OFFSET})["agree"]
    assert diff_of(signed, [], observed={"x": X, "area": OFFSET})["first"]["tensor"] == "Call:1"


def test_diff_pairs_two_models_by_their_signatures():
    assert diff_of(definition(two_results()), [X], definition(two_results(first="Call:1", second="Call:0")))["agree"]
    assert not diff_of(definition(two_results()), [X], definition(two_results(area="offset", offset="area")))["agree"]
    for other in (difference("1", "0", -1), difference("b", "a", -1), {"inputs": ["b", "a"], "expr": "a - b"}):
        assert diff_of(difference("0", "1", 1), {"a": X, "b": X * 3}, other)["agree"]


def test_the_usual_signature_or_the_only_one_runs(http):
    for keys, expected in ((["train", "serving_default"], AREA), (["only"], OFFSET), ([], OFFSET)):
        put(http, several_signatures(*keys))
        assert values(run(http, [[2, 3]])) == [("out", expected)]
    assert "'encode' and 'decode'" in refusal(put(http, several_signatures("encode", "decode")), "invalid_request")


def test_a_signature_is_picked_by_its_key(client, tmp_path):
    path = saved(tmp_path, several_signatures("serving_default", "square"))
    client.put_program("signed", path, signature="square")
    assert client.run_program("signed", {"x": X}, outputs=["y"])["y"].tolist() == AREA
    assert ops.load(path, signature="square").run([X])["out"].tolist() == AREA
    with pytest.raises(errors.InvalidRequest, match="it has 'serving_default' and 'square'"):
        client.put_program("signed", path, signature="cube")
    for other in ({"expr": "x"}, MODELS / "small_int8.tosa"):
        with pytest.raises(errors.InvalidRequest, match="only a TFLite model"):
            client.put_program("signed", other, signature="square")


def test_on_the_command_line(client, server, tmp_path, capsys):
    path = saved(tmp_path, several_signatures("negate", "square"))
    assert not main(["programs", "put", "signed", path, "--signature", "square", "--url", server.url])
    assert "out or y" in capsys.readouterr().out
    assert client.run_program("signed", [X])["out"].tolist() == AREA
    np.save(x := str(tmp_path / "x.npy"), X)
    np.save(y := str(tmp_path / "y.npy"), X * X)
    square = saved(tmp_path, json.dumps({"expr": "x * x"}).encode(), "square.json")
    for others in ([path, path], [path, square], [square, path], [path, "--observed", y]):
        assert main(["diff", *others, "--input", x, "--signature", "square"]) == 0
    assert main(["diff", path, path, "--input", x, "--signature", "square", "--other-signature", "negate"]) == 1
