"""What the ONNX importer honours and refuses: each operator's history, and what a model declares."""

import ast
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from support.tensors import assert_close, assert_same_values
from tensorops import errors, ops
from tensorops.ops.dialects import onnx as dialect
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.ops.importers.onnx.support import OPSETS, missing_for, op_for

INF = np.inf


@pytest.fixture
def load(tmp_path):
    def load(text, opset=21):
        onnx.save(
            onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}'), tmp_path / "m.onnx"
        )
        return ops.load(tmp_path / "m.onnx")

    return load


def missing_in(node, opset):
    graph = helper.make_graph([node], "g", [], [])
    return missing_for(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), ())


def versions():
    """Each operator that we have, in each opset in which the importer takes it, with one output and with all."""
    newest = min(OPSETS[-1], onnx.defs.onnx_opset_version())
    for name in sorted({op.unversioned_name.removeprefix("onnx.") for op in dialect.dialect.ops} - {"If"}):
        for opset in (each for each in range(1, newest + 1) if onnx.defs.has(name, each)):
            schema = onnx.defs.get_schema(name, opset)
            for count in {1, len(schema.outputs)}:
                node = helper.make_node(name, [], [f"y{n}" for n in range(count)])
                if opset in OPSETS or not missing_in(node, opset):
                    yield schema, opset, node


def as_number(value):
    """As a schema holds a default."""
    if isinstance(value, float):
        return float(np.float32(value))
    return next((code for code, dtype in DTYPE_BY_CODE.items() if dtype is value), value)


DEFAULTS_OF_NONE = {"output_dtype": 0, "precision": 0, "axes": [0, 2, 3], "activations": [b"Tanh", b"Tanh"]}
"""What our lowerings take `None` for."""
REFUSED = {"consumed_inputs", "sparse_value", "value_string", "value_strings"}
RENAMED_INPUTS = {("BatchNormalization", "mean"): "input_mean", ("BatchNormalization", "var"): "input_var"}


def test_every_version_of_every_operator_is_honoured_or_refused():
    faults, count = set(), 0
    for schema, opset, node in versions():
        op, count = op_for(node, opset), count + 1
        assert not missing_in(node, opset)
        where = f"{schema.name}-{schema.since_version} as {op.name}"
        inputs = [RENAMED_INPUTS.get((schema.name, each.name), each.name) for each in schema.inputs]
        if "shapes" in op.by_name:  # A sequence is two tensors.
            inputs[:1] = "values", "shapes"
        if inputs != [*op.by_name][: len(inputs)] or len(node.output) > len(op.results or node.output):
            faults.add(f"{where}: inputs {inputs}, or {len(node.output)} outputs")
        for name, attribute in schema.attributes.items():
            if name in REFUSED:
                assert missing_in(helper.make_node(schema.name, [], node.output, **{name: 1}), opset)
            elif name not in op.attr_names:
                has_default = attribute.default_value.type and name != "ratio"  # That counts only in training.
                if op.aliases.get(name, name) not in op.by_name or has_default:
                    faults.add(f"{where}: {name} is unknown, or an operand without its default")
            elif attribute.default_value.type:
                theirs, ours = helper.get_attribute_value(attribute.default_value), op.attrs.model_fields[name].default
                theirs = theirs.decode() if isinstance(theirs, bytes) else theirs
                if theirs != (DEFAULTS_OF_NONE[name] if ours is None else as_number(ours)):
                    faults.add(f"{where}: {name} is {theirs} by default, not {ours}")
    assert not faults
    assert count > 3000


def test_a_lowering_reads_each_attr_that_could_change_its_result():
    unread = set()
    for file in Path(dialect.__file__).parent.glob("*.py"):
        for function in (each for each in ast.walk(ast.parse(file.read_text())) if isinstance(each, ast.FunctionDef)):
            read = {each.id for each in ast.walk(function) if isinstance(each, ast.Name)}
            unread |= {each.arg for each in function.args.kwonlyargs} - read
    # Two are for 8-bit floats and one for training before opset 12, which cannot be asked for.
    # An unsorted TopK may have any order, and LinearAttention's chunk_size is a hint.
    assert unread == {"saturate", "round_mode", "ratio", "sorted", "chunk_size"}


@pytest.mark.parametrize(
    ("node", "opset", "named"),
    [
        ("Relu(x)", OPSETS.stop, f"Relu of opset {OPSETS.stop}"),
        ("Selu(x)", 5, "Selu of opset 5"),
        ("Relu<alpha = 0.5>(x)", 21, "'alpha' of Relu"),
        ("Softmax<axis = 0, axis = 1>(x)", 21, "twice"),
    ],
)
def test_what_is_not_honoured_is_refused(load, node, opset, named):
    with pytest.raises(errors.InvalidGraph, match=named):
        load(f"(float[2, 2] x) => (float[2, 2] y) {{ y = {node} }}", opset)


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        ("y = Clip<max = 3.4e38, min = 2.0>(x)", 6, [2, INF]),
        ("y = Clip(x)", 10, [1, INF]),
        ("y = Clip(x)", 11, [1, 65504]),
        ("y = Pad<pads = [1, 0], value = -3.4e38>(x)", 10, [-INF, 1, INF]),
        ("same, y = Dropout<ratio = 0.2>(x)", 7, [1, 1]),
    ],
)
def test_an_older_opset_keeps_its_meaning(load, node, opset, expected):
    model = load(f"(float16[2] x) => (float16[N] y) {{ {node} }}", opset)
    assert_same_values(model.run([np.float16([1, INF])])["y"], np.float16(expected))


def test_hamming_s_coefficients_changed_in_opset_29(load):
    for opset, first in ((28, 4 / 46), (29, 0.08)):
        model = load("(int64 size) => (float[N] y) { y = HammingWindow(size) }", opset)
        assert_close(model.run([2])["y"], np.float32([first, 1]))


def test_before_opset_14_more_outputs_ask_for_training(load):
    text = """(float[2, 1] x) => (float[2, 1] y, float[1] a, float[1] b, float[1] c, float[1] d, float[2, 1] z)
    <float[1] one = {1}> {
        y, a, b, c, d = BatchNormalization<epsilon = 0.0, momentum = 0.5>(x, one, one, one, one)
        z = BatchNormalization<epsilon = 0.0>(x, one, one, one, one)
    }"""
    results = {name: each.ravel().tolist() for name, each in load(text, 9).run([[[1], [5]]]).items()}
    assert results == {"y": [0, 2], "a": [2], "b": [2.5], "c": [3], "d": [0.5], "z": [1, 5]}


def test_an_output_may_be_listed_twice_or_be_an_input_or_a_weight(load):
    model = load("(float[1] x) => (float[1] y, float[1] y, float[1] x, float[1] w) <float[1] w = {2}> { y = Neg(x) }")
    assert {name: each.item() for name, each in model.run([[1]]).items()} == {"y": -1, "x": 1, "w": 2}


def declaring(x="float[4, 2]", inner="float[4, 2]", y="float[4, 2]"):
    return f"({x} x) => ({y} y) <{inner} inner> {{ inner = Relu(x) y = Neg(inner) }}"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (declaring(y="double[4, 2]"), "'y' as float64, but it is float32"),
        (declaring(y="string[4, 2]"), "'y' as STRING"),
        (declaring(inner="int32[4, 2]"), r"\(onnx.Relu\): the model declares 'inner' as int32"),
        (declaring(x="float[]", inner="int32[4, 2]"), "'inner' as int32"),
        (declaring(inner="float[8]"), r"'inner' as \[8\], but it is \[4, 2\]"),
        (declaring(y="float[2, 4]"), r"'y' as \[2, 4\], but it is \[4, 2\]"),
        (declaring(x="float[N, 2]", y="float[N, 3]"), r"'y' as \[\?, 3\], but it is \[\?, 2\]"),
        ("(float[N] x, int64[1] shape) => (int64[N] y) { y = Reshape(x, shape) }", "'y' as int64"),
        ("(float[4] x) => (float[1, N] y) { found = NonZero(x) y = Neg(found) }", "'y' as float32"),
        ("(float[4] x) => (float[1] y, int32[1] i) <int64[1] k = {1}> { y, i = TopK(x, k) }", "'i' as int32"),
    ],
)
def test_a_node_is_held_to_its_declaration(load, text, complaint):
    with pytest.raises(errors.OutputMismatch, match=complaint):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        declaring(x="float[N, 2]", inner="float[1, 2]", y="float[1, 2]"),  # The batch was freed after export.
        declaring(inner="float[1, 2]"),
        declaring(inner="float", y="float"),  # An empty shape is often written for an unknown one.
        declaring(x="float[]", y="float[1, 2, 3]"),
        "(float[N, 2] x) => (float[2] y) <int32[1] gone> { some = Squeeze(x) y = Neg(some) }",
    ],
)
def test_stale_shapes_are_passed_over_as_in_onnxruntime(load, text):
    assert load(text).run([np.ones((4, 2), np.float32)])["y"].tolist() == [[-1, -1]] * 4
