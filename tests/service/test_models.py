"""Stored programs from ONNX files."""

import os
from contextlib import closing

import msgpack
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.op_cases import node_tests
from support.servers import in_process, post_msgpack, refusal
from support.tensors import array_of, wire
from tensorops import errors, ops
from tensorops.service.cli import main
from tensorops.service.settings import Settings
from tensorops.service.state import Service


def run(http, name, inputs):
    return http.post(f"/v1/programs/{name}/run", json={"inputs": inputs})


def put_onnx(http, name, content):
    return http.put(f"/v1/programs/{name}", content=content, headers={"content-type": "application/x-onnx"})


def model(nodes, initializers=(), opset=21, x=(TensorProto.FLOAT, ["rows", 2])):
    inputs, outputs = [helper.make_tensor_value_info("x", *x)], [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]).SerializeToString()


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
    nodes = [helper.make_node(op, ["x", "w"], [out]) for op, out in (("StringConcat", "a"), ("ImageDecoder", "y"))]
    detail = refusal(put_onnx(http, "m", model(nodes, [outside], x=(TensorProto.STRING, [1]))), "invalid_graph")
    assert all(
        part in detail for part in ("StringConcat", "ImageDecoder", "external data file 'weights.bin'", "STRING")
    )
    assert "opset 6" in refusal(put_onnx(http, "m", model([helper.make_node("Add", ["x", "x"], ["y"])], opset=6)))
    for content in (b"", b"not a model"):
        refusal(put_onnx(http, "m", content), "malformed_body")


@pytest.mark.slow
def test_onnx_s_own_node_tests(http):
    tests, failures = list(node_tests()), {}
    for test in tests:
        try:
            content, headers = test.model.SerializeToString(), {"content-type": "application/x-onnx"}
            stored = http.put("/v1/programs/node?activate=false", content=content, headers=headers)  # with no warm-up
            assert stored.is_success, stored.text
            target = f"/v1/programs/node@{stored.json()['version']}/run"
            response = post_msgpack(http, target, {"inputs": list(map(wire, test.inputs))})
            assert response.is_success, response.text
            outputs = msgpack.unpackb(response.content)["outputs"]
            assert [output["name"] for output in outputs] == [value.name for value in test.model.graph.output]
            for actual, expected in zip(map(array_of, outputs), test.expected, strict=True):
                test.assert_matches(actual, expected)
        except AssertionError as error:
            failures[test.name] = str(error)[:300]
    assert not failures
    assert len(tests) == 1923


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>{text}')


def values(response):
    assert response.is_success, response.text
    return {each["name"]: each["data"] for each in response.json()["outputs"]}


def test_a_refusal_counts_each_missing_operator_and_names_a_node(http):
    nodes = [helper.make_node(op, ["x"], [out]) for op, out in (("Odd", "a"), ("Odd", "b"), ("Rare", "y"))]
    detail = refusal(put_onnx(http, "m", model(nodes)), "invalid_graph")
    assert "the operator Odd (2 nodes, such as 'a'); the operator Rare (1 node, 'y')" in detail


def test_what_is_missing_comes_before_any_limit(tmp_path):
    chain = [helper.make_node("Relu", [f"x{n or ''}"], [f"x{n + 1}"]) for n in range(9)]
    with in_process(data_dir=tmp_path, max_nodes=5, max_program_nodes=8) as http:
        assert "ImageDecoder" in refusal(
            put_onnx(http, "m", model([*chain, helper.make_node("ImageDecoder", ["x9"], ["y"])])), "invalid_graph"
        )
        too_long = model([*chain, helper.make_node("Relu", ["x9"], ["y"])])
        assert "MAX_PROGRAM_NODES" in refusal(put_onnx(http, "m", too_long), "limit_exceeded")


@pytest.mark.slow
def test_ten_thousand_nodes_with_a_weight_each(http):
    names = ["x", *(f"x{n}" for n in range(9999)), "y"]
    nodes = [helper.make_node("Add", [names[n], f"w{n}"], [names[n + 1]]) for n in range(10_000)]
    weights = [numpy_helper.from_array(np.float32([1, n % 2]), f"w{n}") for n in range(10_000)]
    assert put_onnx(http, "deep", model(nodes, weights)).is_success
    assert values(run(http, "deep", [[[0, 0]]])) == {"y": [[10_000, 5000]]}


BRANCHING = """
g (float[N] x, bool twice) => (float[M] y, int64[1] place) {
    size = Size(x)
    two = Constant<value_int = 2>()
    is_pair = Equal(size, two)
    y = If(is_pair) <
        then_branch = paired () => (float[M] t) <int64[1] shape = {2}> {
            pair = Reshape(x, shape)
            t = If(twice) <
                then_branch = doubled () => (float[M] t) { t = own.scaled<by = 2.0>(pair) },
                else_branch = plain () => (float[M] u) { u = own.scaled(pair) }>
        },
        else_branch = joined () => (float[M] t) { t = Concat<axis = 0>(x, x) }>
    one = Constant<value_ints = [1]>()
    best, place = TopK(y, one)
}
<domain: "own", opset_import: ["": 21]>
scaled <by: float = -1.0> (x, most) => (y) {
    factor = Constant<value_float: float = @by>()
    product = Mul(x, factor)
    y = Clip(product, , most)
}
"""


def test_branches_and_a_model_s_own_functions(http):
    assert put_onnx(http, "if", parsed(BRANCHING).SerializeToString()).is_success
    assert values(run(http, "if", [[1, 2], True])) == {"y": [2, 4], "place": [1]}
    assert values(run(http, "if", [[1, 2], False])) == {"y": [-1, -2], "place": [0]}
    assert values(run(http, "if", [[1, 2, 3], True])) == {"y": [1, 2, 3] * 2, "place": [2]}  # It cannot be reshaped.
    everything = values(http.post("/v1/programs/if/run?all_tensors=true", json={"inputs": [[1, 2], True]}))
    assert everything == {"y": [2, 4], "place": [1], "size": 2, "two": 2, "is_pair": True, "one": [1], "best": [4]}


def test_functions_that_never_end_are_refused(tmp_path):
    def calling(*bodies):
        functions = [
            f'<domain: "own", opset_import: ["own": 1]> f{n} (x) => (y) {{ {body} }}' for n, body in enumerate(bodies)
        ]
        return parsed(f"g (float[1] x) => (float[1] y) {{ y = own.f0(x) }} {' '.join(functions)}").SerializeToString()

    doubling = [f"half = own.f{n + 1}(x) y = own.f{n + 1}(half)" for n in range(40)]
    with in_process(data_dir=tmp_path, max_program_nodes=2000) as http:
        assert "calls itself" in refusal(put_onnx(http, "m", calling("y = own.f0(x)")), "invalid_graph")
        refusal(put_onnx(http, "m", calling(*doubling, "")), "limit_exceeded")


WEIGHTS = np.random.default_rng(0).integers(-9, 9, (2, 2, 70_001)).astype(np.float32)
PRODUCT = np.float32([[1, 2]]) @ WEIGHTS.sum(0)


def saved_with_external_data(folder, **options):
    nodes = [helper.make_node("Add", ["a", "b"], ["w"]), helper.make_node("MatMul", ["x", "w"], ["y"])]
    whole = onnx.load_from_string(model(nodes, [*map(numpy_helper.from_array, WEIGHTS, "ab")]))
    onnx.save(whole, folder / "m.onnx", save_as_external_data=True, **options)
    return folder / "m.onnx"


@pytest.mark.parametrize("options", [{"location": 'the "poids" é.bin'}, {"all_tensors_to_one_file": False}])
def test_external_data_goes_along_with_a_path(server, client, tmp_path, capsys, options):
    path = saved_with_external_data(tmp_path, **options)
    np.testing.assert_array_equal(ops.load(path).run({"x": [[1, 2]]})["y"], PRODUCT)
    assert list(ops.load(str(path)).run([[[1, 2]]], ["w"])) == ["w"]
    with pytest.raises(errors.OutputMismatch, match="no tensor 'z'"):
        ops.load(path).run([[[1, 2]]], ["z"])
    client.put_program("outside", path)
    np.testing.assert_array_equal(client.run_program("outside", [[[1, 2]]])["y"], PRODUCT)
    assert client.run_program("outside", [[[1, 2]]], all_tensors=True).keys() == {"y", "w"}
    assert not main(["programs", "put", "outside", str(path), "--url", server.url])
    assert not main(["programs", "run", "outside", "[[1, 2]]", "--tensor", "w", "--url", server.url])
    assert "70001" in capsys.readouterr().out


@pytest.mark.parametrize("location", ["../secret", "/etc/hostname", "absent.bin"])
def test_a_model_cannot_have_other_files_read(client, http, tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(8))
    (folder := tmp_path / "model").mkdir()
    outside = numpy_helper.from_array(np.ones(2, np.float32), "w")
    onnx.external_data_helper.set_external_data(outside, location)
    (folder / "m.onnx").write_bytes(content := model([helper.make_node("Add", ["x", "w"], ["y"])], [outside]))
    for reader in (ops.load, lambda path: client.put_program("m", path)):
        with pytest.raises(errors.InvalidRequest, match=location):
            reader(folder / "m.onnx")
    assert location in refusal(put_onnx(http, "m", content), "invalid_graph")


def test_damaged_files_are_refused(http, client, tmp_path):
    content, data = saved_with_external_data(tmp_path, location="w").read_bytes(), (tmp_path / "w").read_bytes()
    assert "cut short" in refusal(
        http.put("/v1/programs/m", files={"model": content, "w": data[:-1]}), "invalid_tensor"
    )
    refusal(http.put("/v1/programs/m", files={"w": data}), "invalid_request")
    refusal(http.put("/v1/programs/m", files={"model": content[:-9], "w": data}), "malformed_body")
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    with pytest.raises(errors.MalformedBody, match="TFLite"):
        client.put_program("m", tmp_path / "m.tflite")
    whole, rng = parsed(BRANCHING).SerializeToString(), np.random.default_rng(0)
    for place in rng.integers(len(whole), size=150):
        assert put_onnx(http, "m", whole[:place] + rng.bytes(1) + whole[place + 1 :]).status_code < 500


def test_weights_are_mapped_counted_and_removed(tmp_path):
    content = onnx.load(saved_with_external_data(tmp_path)).SerializeToString()
    settings = {"data_dir": tmp_path / "data", "max_resident_bytes": 3 * WEIGHTS.nbytes // 2}
    with in_process(**settings) as http:
        assert all(put_onnx(http, "m", content).is_success for _ in range(2))
        refusal(put_onnx(http, "other", content), "storage_full")
    (file,) = (tmp_path / "data/files").iterdir()
    with closing((service := Service(Settings(**settings))).folder):
        service.tensors.storage.blobs.sweep()
        weights = [each.params["array"] for each in service.programs.get("m").program.graph.weights.values()]
        assert [(each.ctypes.data % 64, each.flags.writeable) for each in weights] == [(0, False)] * 2
    with in_process(**settings) as http:
        assert values(run(http, "m", [[[1, 2]]]))["y"] == PRODUCT.tolist()
    os.truncate(file, 100)
    with in_process(**settings) as http:
        assert "damaged" in refusal(run(http, "m", [[[1, 2]]]), "unavailable")
        assert http.delete("/v1/programs/m").is_success
        assert not file.exists()
        assert put_onnx(http, "other", content).is_success
