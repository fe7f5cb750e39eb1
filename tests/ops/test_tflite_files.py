"""Reading .tflite files. test_diff.py holds the same models to LiteRT's tensors."""

import contextlib
import struct

import numpy as np
import pytest
import tflite

from support.diffs import MODELS, arrays_in
from tensorops import ops
from tensorops.ops.importers import definition_of
from tensorops.ops.local import LoadedProgram
from tensorops.schemas import errors
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import TFLITE

VISION = (MODELS / "vision_int8.tflite").read_bytes()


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
    model = tflite.Model.GetRootAs(content := bytearray(VISION))
    for index, name in ((1, "CUSTOM"), (2, "LSTM"), (3, "SVDF")):
        overwrite(model.OperatorCodes(index), 0, "b", getattr(tflite.BuiltinOperator, name))
        overwrite(model.OperatorCodes(index), 3, "<i", getattr(tflite.BuiltinOperator, name))
    overwrite(model.Subgraphs(0).Tensors(0), 1, "b", tflite.TensorType.STRING)
    with pytest.raises(errors.InvalidGraph) as refusal:
        loaded(content, max_nodes=1, max_program_nodes=1)
    for need in ("CUSTOM", "LSTM", "SVDF", "STRING"):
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
