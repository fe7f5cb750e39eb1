"""Stored programs, from definitions. test_models.py has those from files."""

import pytest

from support.servers import in_process, refusal

VECTOR = {"dtype": "float32", "shape": [None]}
BLEND = {"inputs": {"alpha": 0.5, "x": VECTOR, "y": VECTOR}, "expr": "alpha * x + (1 - alpha) * y"}


def run(http, name, inputs):
    return http.post(f"/v1/programs/{name}/run", json={"inputs": inputs})


def test_a_program_is_shared_replaced_and_kept_across_restarts(tmp_path):
    with in_process(data_dir=tmp_path) as first, in_process(data_dir=tmp_path) as second:
        entry = first.put("/v1/programs/blend", json=BLEND).json()
        assert entry["outputs"] == [{"name": "output", **VECTOR, "optional": False}]
        assert second.get("/v1/programs/blend").json() == entry
        assert run(second, "blend", [[0, 4], [8, 8]]).json()["outputs"][0]["data"] == [4, 6]
        assert run(second, "blend", {"x": [0], "y": [8], "alpha": 0.25}).json()["outputs"][0]["data"] == [6]
        first.put("/v1/programs/blend", json={"expr": "b - a"})
        assert run(second, "blend", [10, 1]).json()["outputs"][0]["data"] == 9
    with in_process(data_dir=tmp_path) as restarted:
        assert [each["name"] for each in restarted.get("/v1/programs").json()["programs"][0]["inputs"]] == ["b", "a"]
        assert restarted.delete("/v1/programs/blend").status_code == 204
        for response in (
            run(restarted, "blend", []),
            restarted.get("/v1/programs/blend"),
            restarted.delete("/v1/programs/blend"),
        ):
            refusal(response, "not_found")


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ([[1]], "arity_mismatch"),
        ([[1], [1], 1, 1], "arity_mismatch"),
        ({"x": [1], "y": [1], "z": 1}, "arity_mismatch"),
        ([{"dtype": "float64", "data": [1]}, [1]], "dtype_mismatch"),
        ([[[1]], [1]], "rank_mismatch"),
        ([[1, 2], [1, 2, 3]], "shape_mismatch"),
    ],
)
def test_a_call_is_held_to_the_declarations(http, inputs, code):
    http.put("/v1/programs/blend", json=BLEND)
    refusal(run(http, "blend", inputs), code)


def test_a_full_list_of_inputs_goes_in_the_order_declared(http):
    http.put("/v1/programs/less", json={"inputs": {"a": 2, "x": None}, "expr": "a - x"})
    assert [run(http, "less", inputs).json()["outputs"][0]["data"] for inputs in ([10, 1], [1])] == [9, 1]


def test_a_program_reads_its_refs_anew_and_keeps_its_stores(http):
    definition = {"inputs": {"x": None, "w": {"ref": "weights"}}, "expr": "x * w", "outputs": [{"store": "weighted"}]}
    http.put("/v1/programs/weigh", json=definition)
    for weight in (2, 3):
        http.put("/v1/tensors/weights", json=[weight])
        run(http, "weigh", [10])
        assert http.get("/v1/tensors/weighted").json()["data"] == [10 * weight]
    refusal(http.post("/v1/programs/weigh/run", json={"inputs": [1], "outputs": [{"name": "y"}]}), "invalid_request")
    refusal(http.put("/v1/programs/weigh", json=BLEND, headers={"if-none-match": "*"}), "version_mismatch")


def test_a_broken_definition_is_refused_and_replaces_nothing(http):
    http.put("/v1/programs/blend", json=BLEND)
    for definition, code in [
        ({"inputs": {"x": VECTOR}, "expr": "x & x"}, "dtype_unsupported"),
        ({"inputs": ["x"], "expr": "x + y"}, "invalid_graph"),
        ({"inputs": {"x": {"dtype": "int8", "shape": [2]}}, "expr": "reshape(x, [3])"}, "shape_mismatch"),
        ({"expr": "nothing(x)"}, "unknown_op"),
    ]:
        refusal(http.put("/v1/programs/blend", json=definition), code)
    refusal(http.put("/v1/programs/.hidden", json=BLEND), "invalid_request")
    assert run(http, "blend", [[1], [1]]).is_success


NODES = [
    {"name": "twice", "op": "add", "inputs": ["x", "x"]},
    {"name": "top", "op": "top_k", "inputs": ["twice"], "attrs": {"k": 1}},
    {"name": "total", "op": "sum", "inputs": ["twice"]},
]
OF_NODES = {"nodes": NODES, "outputs": ["total", "top.values"]}
OF_LOCALS = {"expr": "twice = x + x; top = top_k(twice, 1); sum(twice)"}


def by_name(response):
    return {each["name"]: each["data"] for each in response.json()["outputs"]}


@pytest.mark.parametrize(
    ("definition", "outputs", "expected"),
    [
        (OF_NODES, ["twice"], {"twice": [2, 6]}),
        (OF_NODES, ["total"], {"total": 8}),
        (OF_NODES, ["top.values", "total"], {"top.values": [6], "total": 8}),
        (OF_NODES, [{"as": "sum"}, "top.indices", "x"], {"sum": 8, "top.indices": [1], "x": [1, 3]}),
        (OF_NODES, [{"as": "twice"}], {"twice": 8, "top.values": [6]}),
        (OF_NODES, [{"name": "top", "as": "t"}], {"t.values": [6], "t.indices": [1]}),
        (OF_NODES, ["total", {"name": "total", "as": "again"}], {"total": 8, "again": 8}),
        ({"nodes": NODES, "outputs": [{"name": "twice", "as": "total"}]}, ["total"], {"total": [2, 6]}),
        (OF_LOCALS, ["twice", "output"], {"twice": [2, 6], "output": 8}),
        (OF_LOCALS | {"outputs": ["twice"]}, [{"dtype": "int64"}], {"twice": [2, 6]}),
        (OF_LOCALS | {"outputs": [{"as": "total"}]}, ["twice", "total"], {"twice": [2, 6], "total": 8}),
        ({"expr": "-x", "outputs": ["minus"]}, ["minus"], {"minus": [-1, -3]}),
    ],
)
def test_a_name_selects_a_tensor_and_as_renames_it(http, definition, outputs, expected):
    assert http.put("/v1/programs/picked", json={"inputs": ["x"], **definition}).is_success
    assert by_name(http.post("/v1/programs/picked/run", json={"inputs": [[1, 3]], "outputs": outputs})) == expected


@pytest.mark.parametrize("definition", [OF_NODES, OF_LOCALS, {"expr": "x + x", "outputs": ["twice"]}])
def test_a_misspelt_name_is_refused_with_the_nearest(http, definition):
    http.put("/v1/programs/picked", json={"inputs": ["x"], **definition})
    call = {"inputs": {"x": [1, 3]}, "outputs": ["twcie"]}
    replies = [
        http.post("/v1/programs/picked/run", json=call),
        http.post("/v1/programs/picked/run?all_tensors=true&dry_run=true", json=call),
        http.post("/v1/jobs", json={"items": [call | {"program": "picked"}]}),
        http.post("/v1/run", json=call | OF_LOCALS),
        http.put("/v1/programs/other", json=OF_LOCALS | {"outputs": ["twcie"]}),
    ]
    for reply in replies:
        assert "did you mean twice" in refusal(reply, "output_mismatch")


def test_all_tensors_and_the_description_follow_the_selection(http):
    entry = http.put("/v1/programs/picked", json=OF_LOCALS | {"outputs": [{"name": "top", "as": "t"}]}).json()
    assert [port["name"] for port in entry["outputs"]] == ["t.values", "t.indices"]
    everything = by_name(http.post("/v1/programs/picked/run?all_tensors=true", json={"inputs": [[1, 3]]}))
    assert list(everything) == ["t.values", "t.indices", "twice", "top.values", "top.indices"]


def test_inner_tensors_beside_positions_under_v2(http):
    http.put("/v1/programs/picked", json={"inputs": ["x"], **OF_NODES})
    x = {"name": "x", "datatype": "INT32", "shape": [2], "data": [1, 3]}
    asked = {"inputs": [x], "outputs": [{"name": "OUTPUT1"}, {"name": "twice"}]}
    assert by_name(http.post("/v2/models/picked/infer", json=asked)) == {"OUTPUT1": [6], "twice": [2, 6]}
    asked["outputs"][0]["name"] = "totla"
    assert "did you mean total" in http.post("/v2/models/picked/infer", json=asked).json()["error"]


def test_an_op_s_results_go_by_position(http):
    def top(*outputs):
        return http.post("/v1/ops/top_k", json={"inputs": [[1, 3]], "attrs": {"k": 1}, "outputs": outputs})

    assert by_name(top("best")) == {"best": [3], "indices": [1]}
    assert by_name(top({}, {"as": "values_at"})) == {"values": [3], "values_at": [1]}
    for meant_for_the_second in ("indices", "indice", "index"):
        assert "here stands values" in refusal(top(meant_for_the_second), "output_mismatch")
    pool = {"inputs": [[[[1.0, 2.0]]]], "attrs": {"kernel_shape": [2]}, "outputs": ["Indices"]}
    refusal(http.post("/v1/ops/onnx.MaxPool", json=pool), "output_mismatch")


@pytest.mark.parametrize("given", [[0.0, 1.0], [1, 0.5], {"data": [0.0, 1.0]}, {"dtype": "float32", "data": [0, 1]}])
def test_real_values_are_not_taken_for_a_quantised_input_s_integers(http, given):
    declared = {"inputs": {"x": {"dtype": "int8"}}, "quantization": {"x": {"scale": 0.25, "zero_point": -3}}}
    http.put("/v1/programs/quantised", json=declared | {"expr": "x"})
    assert "scale 0.25 and zero point -3" in refusal(run(http, "quantised", [given]), "dtype_mismatch")
    assert by_name(run(http, "quantised", [[0, 1]])) == {"output": [0, 1]}


def test_one_result_of_a_local_name_can_be_selected(http):
    http.put("/v1/programs/best", json={"expr": "top = top_k(x, k=1); x + 1"})
    (output,) = http.post("/v1/programs/best/run", json={"inputs": [[1, 3]], "outputs": ["top.indices"]}).json()[
        "outputs"
    ]
    assert (output["name"], output["data"]) == ("top.indices", [1])


def test_v2_names_the_nearest_output(http):
    http.put("/v1/programs/best", json={"expr": "top_k(x, k=1)"})
    x = {"name": "x", "datatype": "INT32", "shape": [2], "data": [1, 3]}
    reply = http.post("/v2/models/best/infer", json={"inputs": [x], "outputs": [{"name": "indexes"}]})
    assert "did you mean indices?" in reply.json()["error"]
