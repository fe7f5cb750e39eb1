"""Stored programs, from definitions and from ONNX files."""

import msgpack
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.op_cases import node_tests
from support.servers import in_process, post_msgpack, refusal
from support.tensors import array_of, wire

VECTOR = {"dtype": "float32", "shape": [None]}
BLEND = {"inputs": {"alpha": 0.5, "x": VECTOR, "y": VECTOR}, "expr": "alpha * x + (1 - alpha) * y"}


def run(http, name, inputs):
    return http.post(f"/v1/programs/{name}/run", json={"inputs": inputs})


def put_onnx(http, name, content):
    return http.put(f"/v1/programs/{name}", content=content, headers={"content-type": "application/x-onnx"})


def model(nodes, initializers=(), opset=21, x=(TensorProto.FLOAT, ["rows", 2])):
    inputs, outputs = [helper.make_tensor_value_info("x", *x)], [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]).SerializeToString()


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


def test_a_model_with_weights_free_sizes_and_an_older_opset(http):
    weights = numpy_helper.from_array(np.array([[1, 0, 2, 0], [0, 1, 0, 2]], np.float32), "w.0")
    nodes = [
        helper.make_node("MatMul", ["x", "w.0"], ["product"]),
        helper.make_node("Split", ["product"], ["left", "right"], axis=1),
        helper.make_node("Unsqueeze", ["right"], ["deep"], axes=[2]),
        helper.make_node("Softmax", ["deep"], ["y"]),
    ]
    entry = put_onnx(http, "old", model(nodes, [weights], opset=11)).json()
    assert (entry["inputs"][0]["shape"], entry["outputs"][0]["shape"]) == ([None, 2], [None, 2, 1])
    assert run(http, "old", [[[1, 1]]]).json()["outputs"][0]["data"] == [[[0.5], [0.5]]]


def test_a_model_is_refused_with_all_that_is_missing(http):
    outside = numpy_helper.from_array(np.ones(2, np.float32), "w")
    onnx.external_data_helper.set_external_data(outside, "weights.bin")
    nodes = [helper.make_node(op, ["x", "w"], [out]) for op, out in (("Conv", "a"), ("LSTM", "y"))]
    detail = refusal(put_onnx(http, "m", model(nodes, [outside], x=(TensorProto.STRING, [1]))), "invalid_graph")
    assert all(part in detail for part in ("Conv", "LSTM", "external data for 'w'", "STRING"))
    assert "opset 6" in refusal(put_onnx(http, "m", model([helper.make_node("Add", ["x", "x"], ["y"])], opset=6)))
    for content in (b"", b"not a model"):
        refusal(put_onnx(http, "m", content), "malformed_body")


def test_onnx_s_own_node_tests(http):
    tests, failures = list(node_tests()), {}
    for test in tests:
        try:
            assert (stored := put_onnx(http, "node", test.model.SerializeToString())).is_success, stored.text
            response = post_msgpack(http, "/v1/programs/node/run", {"inputs": list(map(wire, test.inputs))})
            assert response.is_success, response.text
            outputs = msgpack.unpackb(response.content)["outputs"]
            assert [output["name"] for output in outputs] == [value.name for value in test.model.graph.output]
            for actual, expected in zip(map(array_of, outputs), test.expected, strict=True):
                test.assert_matches(actual, expected)
        except AssertionError as error:
            failures[test.name] = str(error)[:300]
    assert not failures
    assert len(tests) == 583
