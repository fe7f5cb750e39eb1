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
    refusal(http.put("/v1/programs/weigh", json=BLEND, headers={"if-none-match": "*"}), "invalid_request")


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


def test_outputs_name_a_program_s_tensors_or_go_by_position(http):
    def asked(name, outputs, query=""):
        response = http.post(f"/v1/programs/{name}/run{query}", json={"inputs": [[1, 3]], "outputs": outputs})
        return {each["name"]: each["data"] for each in response.json()["outputs"]}

    nodes = [
        {"name": "twice", "op": "add", "inputs": ["x", "x"]},
        {"name": "top", "op": "top_k", "inputs": ["twice"], "attrs": {"k": 1}},
        {"name": "total", "op": "sum", "inputs": ["twice"]},
    ]
    http.put("/v1/programs/nodes", json={"inputs": ["x"], "nodes": nodes, "outputs": ["total", "top.values"]})
    assert asked("nodes", ["twice"]) == {"twice": [2, 6]}
    assert asked("nodes", ["top.values", "total"]) == {"top.values": [6], "total": 8}
    assert asked("nodes", ["renamed", "top.indices", "x"]) == {"renamed": 8, "top.indices": [1], "x": [1, 3]}
    assert asked("nodes", ["renamed"]) == {"renamed": 8, "top.values": [6]}
    assert asked("nodes", None, "?all_tensors=true").keys() == {"total", "twice", "top.values", "top.indices"}
    refusal(
        http.post("/v1/programs/nodes/run", json={"inputs": [[1]], "outputs": ["twice", "a", "b"]}), "output_mismatch"
    )

    x = {"name": "x", "datatype": "INT32", "shape": [2], "data": [1, 3]}
    inner = http.post("/v2/models/nodes/infer", json={"inputs": [x], "outputs": [{"name": "twice"}]}).json()["outputs"]
    assert [(each["name"], each["data"]) for each in inner] == [("twice", [2, 6])]

    http.put("/v1/programs/locals", json={"expr": "twice = x + x; sum(twice)"})
    assert asked("locals", ["twice"]) == {"twice": [2, 6]}
    assert asked("locals", ["x"]) == {"x": 8}
    assert asked("locals", None, "?all_tensors=true") == {"output": 8, "twice": [2, 6]}
