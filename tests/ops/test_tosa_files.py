"""Reading TOSA flatbuffers. differential/record_tosa_model.py wrote the model, and the reference model's answer."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from support import tosa_files as files
from support.tosa_files import model, operator, tensor
from tensorops import ops
from tensorops.ops.importers.tosa import definition_of
from tensorops.ops.local import LoadedProgram
from tensorops.schemas import errors
from tensorops.schemas.limits import Limits

SMALL = Path(__file__).parent.parent / "cases" / "models" / "small_int8.tosa"
DOUBLE = operator(files.ADD, ["x", "x"], ["y"])
X, Y = tensor("x"), tensor("y")


def loaded(content, **limits):
    return LoadedProgram(definition_of(content, Limits(**limits)))


def test_a_model_gives_the_reference_models_answer():
    answer, program = json.loads(SMALL.with_suffix(".tosa.json").read_text()), ops.load(SMALL)
    assert [(port["name"], port["dtype"], port["shape"]) for port in program.outputs] == [("y", "int32", [1, 4, 2])]
    assert program.run([answer["x"]])["y"].tolist() == answer["y"]
    assert program.run([answer["x"]], ["sums"])["sums"].shape == (1, 3, 3, 3)


def test_each_operator_is_one_node_in_the_files_order():
    nodes = definition_of(SMALL.read_bytes(), Limits())["nodes"]
    assert [(node["name"], node["op"]) for node in nodes[:3]] == [
        ("padding", "tosa.const_shape"),
        ("padded_0", "tosa.const"),
        ("padded", "tosa.pad"),
    ]
    assert len(nodes) == 23
    assert not any(node.get("hidden") for node in nodes)


def test_every_cut_is_refused():
    content = SMALL.read_bytes()
    for length in range(0, len(content.rstrip(b"\0")), 7):
        with pytest.raises(errors.MalformedBody, match="damaged or cut short"):
            loaded(content[:length])


@pytest.mark.slow
def test_changed_bytes_are_refused_or_load():
    rng = np.random.default_rng(0)
    for _ in range(300):
        content = np.fromfile(SMALL, np.uint8)
        content[rng.integers(len(content), size=2)] = rng.choice([0, 1, 127, 128, 255, rng.integers(256)], 2)
        with contextlib.suppress(errors.Unprocessable, errors.MalformedBody, errors.LimitExceeded):
            loaded(content.tobytes())


def test_offsets_that_lead_to_the_same_bytes_cannot_multiply_the_work():
    wide = operator(files.ADD, ["x"] * 5000, ["y"])
    with pytest.raises(errors.MalformedBody):
        loaded(model([wide] * 5000, [X, Y]))


def test_all_that_is_missing_is_listed_before_the_limit_on_nodes():
    operators = [
        operator(files.CUSTOM, ["x"], ["a"], {0: "Blur", 1: "acme"}),
        *(operator(code, ["x"], ["b"]) for code in (files.FFT2D, files.VARIABLE_READ, 200)),
        operator(files.MUL, ["x", "x", "x"], ["y"]),
    ]
    with pytest.raises(errors.InvalidGraph) as refusal:
        loaded(model(operators, [X, tensor("y", files.INT48, [-1])]), max_nodes=1, max_program_nodes=1)
    for need in ("acme.Blur", "FFT2D", "VARIABLE_READ", "number 200", "shift is not a constant", "INT48", "left open"):
        assert need in refusal.value.detail


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (model([DOUBLE], [X, Y], version=(0, 80)), errors.InvalidGraph, "TOSA 0.80"),
        (model([DOUBLE], [X, tensor("y", shape=[3])]), errors.OutputMismatch, "declares"),
        (model([DOUBLE], [X, tensor("y", files.FP32)]), errors.OutputMismatch, "float32"),
        (model([DOUBLE], [X]), errors.InvalidGraph, "does not declare"),
        (model([DOUBLE], [X, Y, Y]), errors.InvalidGraph, "twice"),
        (model([operator(files.ADD, ["x"], ["y"])], [X, Y]), errors.ArityMismatch, "takes 2"),
        (model([operator(files.ADD, ["x", "x"], [])], [X, Y]), errors.ArityMismatch, "one result"),
        (model([operator(files.ADD, ["x", "y"], ["y"])], [X, Y]), errors.InvalidGraph, "cycle"),
        (model([operator(files.CONST, [], ["y"])], [X, tensor("y", data=b"1234")]), errors.InvalidTensor, "damaged"),
        (model([operator(files.ADD, ["x", "x"], ["y"], {0: 1})], [X, Y]), errors.InvalidGraph, "ADD with the unknown"),
        (model([operator(files.REVERSE, ["x"], ["y"], {0: 0, 1: 1})], [X, Y]), errors.InvalidGraph, "unknown field 1"),
        (model([operator(files.CAST, ["x"], ["y"], {0: np.uint8(1)})], [X, Y]), errors.InvalidGraph, "input_unsigned"),
        (model([DOUBLE | {6: 1}], [X, Y]), errors.InvalidGraph, "field 6 of TosaOperator"),
        (model([DOUBLE], [X, Y | {14: 1}]), errors.InvalidGraph, "field 14 of TosaTensor"),
        (model([DOUBLE], [X, Y], fields={3: {1: np.uint64(4)}}), errors.InvalidGraph, "later schema"),
        (model([DOUBLE], [X, Y], regions=("encode", "decode")), errors.InvalidGraph, "'encode' and 'decode'"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_model_that_breaks_a_rule_is_refused(content, error, words):
    with pytest.raises(error, match=words):
        loaded(content)


def test_an_inner_result_is_held_to_its_declaration_too():
    operators = [operator(files.IDENTITY, ["x"], ["inner"]), DOUBLE]
    assert loaded(model(operators, [X, Y, tensor("inner")])).run([[1, 2]])["y"].tolist() == [2, 4]
    with pytest.raises(errors.OutputMismatch, match="inner"):
        loaded(model(operators, [X, Y, tensor("inner", files.INT8)]))


def test_an_output_that_is_listed_twice_keeps_both_places():
    results = loaded(model([DOUBLE], [X, Y], outputs=["y", "y", "x"])).run([[1, 2]])
    np.testing.assert_equal([*results.items()], [("y", [2, 4]), ("y (2)", [2, 4]), ("x", [1, 2])])


def test_data_may_lie_after_the_flatbuffer():
    def with_data_at(offset):
        constant = tensor("y") | {7: np.uint64(offset), 8: np.uint64(8)}
        return model([operator(files.CONST, [], ["y"])], [constant], inputs=[], after=np.int32([7, -9]).tobytes())

    end = len(with_data_at(2))
    assert loaded(with_data_at(end - 8)).run([])["y"].tolist() == [7, -9]
    with pytest.raises(errors.MalformedBody):
        loaded(with_data_at(end - 4))
