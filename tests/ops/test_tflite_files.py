"""Reading .tflite files. test_diff.py holds the same models to LiteRT's tensors."""

import contextlib
import struct

import numpy as np
import pytest
import tflite

from support.diffs import MODELS, arrays_in
from support.tensors import assert_same_bits
from support.tflite_cases import CASES
from support.tflite_files import Operator, byte, chain, constant, model, tensor
from tensorops import ops
from tensorops.ops.importers import definition_of
from tensorops.ops.local import LoadedProgram
from tensorops.schemas import errors
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import TFLITE

VISION = (MODELS / "vision_int8.tflite").read_bytes()
X, Y, Z = tensor("x"), tensor("y"), tensor("z")
ONES = constant("w", np.ones((2, 2), np.int8), 0.5)


def loaded(content, **limits):
    return LoadedProgram(definition_of(bytes(content), {}, Limits(**limits), TFLITE))


def overwrite(table, field, form, value):
    """A scalar field, by its place in the schema. The table's bytes must be a bytearray."""
    offset = table._tab.Offset(4 + 2 * field)
    assert offset, "a field at its default is not in the file"
    struct.pack_into(form, table._tab.Bytes, table._tab.Pos + offset, value)


def test_a_model_gives_literts_answer_and_describes_its_quantisation():
    program = ops.load(MODELS / "vision_int8.tflite")
    (given,), (result,) = program.inputs, program.outputs
    assert (given["shape"], given["scale"], given["zero_point"]) == ([1, 14, 14, 3], np.float32(0.05), -3)
    assert (result["dtype"], result["scale"], result["zero_point"]) == ("int8", 1 / 256, -128)
    actual = program.run(arrays_in("vision_int8.inputs.npz"), all_tensors=True)
    np.testing.assert_equal(actual, arrays_in("vision_int8.npz"))


def test_all_that_is_missing_is_listed_before_the_limit_on_nodes():
    root = tflite.Model.GetRootAs(content := bytearray(VISION))
    for index, name in ((1, "CUSTOM"), (2, "LSTM"), (3, "RNN")):
        overwrite(root.OperatorCodes(index), 0, "b", getattr(tflite.BuiltinOperator, name))
        overwrite(root.OperatorCodes(index), 3, "<i", getattr(tflite.BuiltinOperator, name))
    overwrite(root.Subgraphs(0).Tensors(0), 1, "b", tflite.TensorType.STRING)
    with pytest.raises(errors.InvalidGraph) as refusal:
        loaded(content, max_nodes=1, max_program_nodes=1)
    for need in ("CUSTOM", "LSTM", "RNN", "STRING"):
        assert need in refusal.value.detail


def test_every_cut_is_refused():
    for length in range(0, len(VISION.rstrip(b"\0")), 5):
        with pytest.raises(errors.MalformedBody, match="damaged or cut short"):
            loaded(VISION[:length])


@pytest.mark.slow
def test_changed_bytes_are_refused_or_load():
    rng = np.random.default_rng(0)
    for _ in range(200):
        content = np.frombuffer(VISION, np.uint8).copy()
        content[rng.integers(len(content), size=2)] = rng.choice([0, 1, 127, 128, 255, rng.integers(256)], 2)
        with contextlib.suppress(errors.Unprocessable, errors.MalformedBody, errors.LimitExceeded):
            loaded(content)


@pytest.mark.parametrize("name", CASES)
def test_a_rare_file_gives_literts_answer(name):
    content, inputs, expected = CASES[name]
    (actual,) = loaded(content).run(inputs).values()
    assert_same_bits(actual, expected)


def quantized(name, dtype="int8", shape=(1, 2), scale=0.5, zero_point=0):
    return tensor(name, dtype, shape, scale, zero_point)


def dense(*operands, options=None, x=(), y=()):
    return Operator("FULLY_CONNECTED", [quantized("x", *x), *operands], quantized("y", *y), "FullyConnected", options)


def odd(fields):
    return Operator("NEG", [tensor("x", fields=fields)], Y)


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        (Operator("CUSTOM", [X, Y], Z, code={1: "Blur", 3: 32}), r"CUSTOM \(Blur\)"),
        (Operator("ADD", [X, Y], Z, "Add", {2: 1}), "ADD with the unknown field 2 of AddOptions"),
        (Operator("NEG", [X], Y, "Neg", {0: 1}), "NEG with the unknown field 0 of NegOptions"),
        (Operator("MUL", [X, Y], Z, "Add", {0: byte(1)}), "MUL with the unknown field 0 of AddOptions"),
        (dense(ONES, options={1: byte(1)}), "the option weights_format"),
        (dense(ONES, options={5: np.uint8([1])}), "the option quant_spec"),
        (dense(constant("w", ONES.data, [1, 2], 0, 1)), "scales along axis 1"),
        (dense(constant("w", ONES.data, [1, 2], [0, 1])), "a zero point for each channel"),
        (dense(ONES, constant("b", np.int32([1, 1]), 1)), "a bias whose scale"),
        (dense(ONES, constant("b", np.int32([1, 1]), 0.25, 3)), "a zero point for its bias"),
        (Operator("SOFTMAX", [quantized("x")], quantized("y"), "Softmax", {0: np.float32(1)}), "another scale"),
        (Operator("RESHAPE", [quantized("x")], quantized("y", scale=0.502)), "different scales"),
        (Operator("RESHAPE", [quantized("x")], quantized("y", zero_point=1)), "different scales"),
        (odd({4: {4: byte(2), 5: {2: 32}}}), "blockwise"),
        (odd({4: {7: 1}}), "field 7 of QuantizationParameters"),
        (odd({10: 1}), "in another file"),
        (odd({11: 1}), "field 11 of Tensor"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_what_would_not_be_honoured_is_refused(operator, words):
    with pytest.raises(errors.InvalidGraph, match=words):
        loaded(chain(operator))


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        (Operator("SOFTMAX", [X], Y), "beta"),
        (Operator("ADD", [X, Y], Z, "Add", {0: byte(4)}), "fused_activation_function"),
        (Operator("FULLY_CONNECTED", [X, constant("w", ONES.data, 0.5, 3)], tensor("y", shape=(1, 2))), "zero point 0"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_value_that_the_op_does_not_take_is_refused(operator, words):
    with pytest.raises(errors.Unprocessable, match=words):
        loaded(chain(operator))


SHAPE = tensor("shape", "int32")
WIDE = ("int16", (1, 2))


@pytest.mark.parametrize(
    "operators",
    [
        [dense(ONES, y=WIDE)],
        [dense(ONES, x=("int8", (-1, 2)), y=("int16", (-1, 2)))],
        [dense(ONES, x=("int8", (-1, 2)), y=("int8", (-1, 3)))],
        [dense(ONES, y=("int8", (2,)))],
        [Operator("MUL", [quantized("x", *WIDE), quantized("w", *WIDE)], quantized("y"))],
        [Operator("NEG", [X], inner := tensor("y", shape=(3,))), Operator("NEG", [inner], Z)],
        [Operator("NEG", [X], tensor("y", shape=(), fields={8: byte(1)}))],
        [Operator("RESHAPE", [X, SHAPE], tensor("y", "int32", (-1, -1)))],
        [
            Operator("RESHAPE", [X, SHAPE], open_ := tensor("z", shape=())),
            Operator("NEG", [open_], tensor("y", "int32")),
        ],
    ],
)
def test_each_result_is_held_to_its_declaration(operators):
    with pytest.raises(errors.OutputMismatch, match="declares 'y' as"):
        loaded(chain(*operators))


def test_sizes_that_a_file_cannot_know_are_not_held_against_it():
    image, pooled = tensor("x", shape=(-1, -1, -1, 1)), tensor("pooled", shape=(-1, -1, -1, 1))
    unranked, fixed = tensor("unranked", shape=()), tensor("fixed", shape=(2, 1, 1, 1))
    content = chain(
        Operator("MAX_POOL_2D", [image], pooled, "Pool2D", {0: byte(1), 1: 1, 2: 1, 3: 2, 4: 2}),
        Operator("NEG", [pooled], unranked),
        Operator("NEG", [unranked], fixed),
        Operator("WHERE", [fixed], places := tensor("places", "int64", (1, 4))),
        Operator("NEG", [places], tensor("y", "int64", (1, 4))),
    )
    x = np.float32([1, 0, 1]).reshape(3, 1, 1, 1) * np.ones((2, 2, 1), np.float32)
    assert loaded(content).run([x])["y"].tolist() == [[0, 0, 0, 0], [-2, 0, 0, 0]]


def test_an_output_that_is_listed_twice_keeps_both_places():
    graph = [Operator("NEG", [X], Y), Operator("SQUARE", [X], Z)], [X], [Y, Y, Z]
    program = loaded(model(graph, signatures=[("main", 0, {"x": X}, {"a": Y, "b": Y, "c": Z})]))
    assert [each.tolist() for each in program.run([[2, 3]]).values()] == [[-2, -3], [-2, -3], [4, 9]]
    np.testing.assert_equal(program.run([[2, 3]], ["b", "a"]), {"b": [-2, -3], "a": [-2, -3]})


@pytest.mark.parametrize(
    ("attrs", "error"), [({"end": [4]}, errors.ShapeMismatch), ({"end": [1], "ellipsis_mask": 1}, errors.InvalidValue)]
)
def test_an_offset_for_which_litert_gives_unwritten_memory_is_refused(attrs, error):
    with pytest.raises(error, match="offset"):
        ops.call("tflite.strided_slice", np.arange(5), begin=[2], strides=[1], offset=True, **attrs)
