"""Whole .tflite files against LiteRT's reference kernels, and against their lowerings by the real converter."""

import json
import os
import shutil
import statistics
import subprocess
import timeit
import zlib
from pathlib import Path

import numpy as np
import pytest

from support.differential import BACKED, unequal
from support.diffs import diff_of
from support.random_calls import random_call
from support.random_tflite_operators import TFLITE_OPERATORS
from support.runtimes import PYTHON, Refusal, needs_runtimes
from support.tensors import assert_close, assert_same_bits
from support.tflite_cases import CASES
from support.tflite_programs import TRIALS
from tensorops import ops
from tensorops.ops.importers import definition_of
from tensorops.ops.local import LoadedProgram
from tensorops.schemas.errors import Unprocessable
from tensorops.schemas.limits import Limits

pytestmark = needs_runtimes

HERE = Path(__file__).parent
FOLDER = Path(os.environ["TFLITE_MODELS"]) if "TFLITE_MODELS" in os.environ else None
SMALL = [f"{net}_{dtype}" for net in ("vision", "dense") for dtype in ("int8", "float32")]
FLOATS = {"atol": 1e-4, "rtol": 1e-4}
RUNS = 9


def by_litert(path, runs=1):
    """Its inputs, each node's result, and the seconds of a run or the words of a refusal."""
    subprocess.run([PYTHON, HERE / "litert_tensors.py", path], env={**os.environ, "RUNS": str(runs)}, check=True)
    if "refusal" in (outcome := json.loads(path.with_suffix(".json").read_text())):
        pytest.skip(f"LiteRT refuses it: {outcome['refusal']}")
    with np.load(path.with_suffix(".inputs.npz")) as inputs, np.load(path.with_suffix(".npz")) as results:
        return dict(inputs), dict(results), outcome["seconds"]


def assert_every_node_matches(path, inputs, results):
    """Each node is given LiteRT's operands, so a float's last bit cannot tip a rounding in a later node."""
    states = {name: results.pop(name) for name in [*results] if name.endswith(" (new)")}
    for name, state in (ops.load(path).run(inputs, [*states]) if states else {}).items():
        np.testing.assert_allclose(state, states[name], **(FLOATS if state.dtype.kind == "f" else {"rtol": 0}))
    exact, near = (diff_of(path, inputs, observed=results, tolerance=each)["layers"] for each in (None, FLOATS))
    layers = [loose if loose["dtype"] == "float32" else strict for strict, loose in zip(exact, near, strict=True)]
    layers = [layer for layer in layers if not layer["tensor"].endswith(" (new)")]
    assert layers
    assert [(layer["node"], layer["op"]) for layer in layers if layer["own_count"] != 0] == []


@pytest.mark.parametrize("op", [op for op in BACKED if op.dialect == "tflite"], ids=lambda op: op.name)
def test_a_file_of_one_operator_gives_what_the_op_gives(runtimes, op):
    compared = 0
    for number in range(4 if op.name in TFLITE_OPERATORS else 25):  # Those calls are all valid.
        with np.errstate(all="ignore"):
            inputs, attrs = random_call(np.random.default_rng([1, zlib.crc32(op.name.encode()), number]), op)
        try:
            expected = ops.call(op.name, *inputs, **attrs)
        except Unprocessable:
            continue
        if not isinstance(file := runtimes.run(op.name, inputs, attrs | {"file": True}), Refusal):
            program = LoadedProgram(definition_of(file.tobytes(), {}, Limits()))
            results = program.run({port["name"]: inputs[int(port["name"][1:])] for port in program.inputs}).values()
            for actual, right in zip(results, expected if type(expected) is tuple else [expected], strict=False):
                assert (actual.dtype, actual.shape) == (right.dtype, right.shape), (number, attrs)
                assert not unequal(op, actual, right).any(), (number, attrs)
            compared += 1
    assert compared


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_answers_are_literts(runtimes, name):
    content, inputs, expected = CASES[name]
    assert_same_bits(runtimes.run("tflite.model", [np.frombuffer(content, np.uint8), *inputs], {}), expected)


@pytest.mark.parametrize("name", TRIALS)
def test_the_recorded_answers_of_several_calls_are_literts(runtimes, name):
    content, inputs, expected, calls = TRIALS[name]
    for wanted, right in enumerate(expected):
        given = [np.frombuffer(content, np.uint8), *inputs]
        assert_close(runtimes.run("tflite.model", given, {"calls": calls, "wanted": wanted}), right)


@pytest.fixture(scope="module", params=range(1, 4))
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([PYTHON, HERE / "small_models.py", folder, str(request.param)], check=True)
    return folder


@pytest.mark.parametrize("name", SMALL)
def test_a_small_model_matches_litert_and_its_lowering(built, name):
    inputs, results, _ = by_litert(path := built / f"{name}.tflite")
    assert_every_node_matches(path, inputs, results)
    reply = diff_of(path, inputs, against=path.with_suffix(".tosa"), tolerance=FLOATS if "float" in name else None)
    # The converter folds a pad into the convolution after it.
    assert {layer["op"] for layer in reply["layers"] if layer["matched"] is None} <= {"tflite.pad"}
    for layer in reply["layers"]:
        if layer["own_count"]:  # The one known difference between the two
            assert (layer["op"], layer["max_abs"] <= 3) == ("tflite.fully_connected", True)
            assert "the other side rounds twice" in layer["rule"]


@pytest.mark.parametrize("model", sorted(FOLDER.rglob("*.tflite")) if FOLDER else [], ids=lambda path: path.name)
def test_a_model_of_the_folder_matches_at_every_node(model, tmp_path):
    inputs, results, theirs = by_litert(path := Path(shutil.copy(model, tmp_path)), RUNS)
    assert_every_node_matches(path, inputs, results)
    program = ops.load(path)
    ours = statistics.median(timeit.repeat(lambda: program.run(inputs), number=1, repeat=3 * RUNS)[-RUNS:])
    print(f"\n{model.name}: {len(results)} nodes, {ours * 1000:.2f} ms, LiteRT's reference {theirs * 1000:.2f} ms")
