"""Real models through the service, against onnxruntime. benchmarks/models makes their files."""

import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.runtimes import PYTHON, ROOT

pytestmark = pytest.mark.skipif("CHECK_MODELS" not in os.environ, reason="needs the models; .ci/check-models runs it")

FOLDER = Path(os.environ.get("CHECK_MODELS", "")).absolute()
Call = runpy.run_path(ROOT / "benchmarks/models/__init__.py")["Call"]
IN_ONNXRUNTIME = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
results = session.run(None, dict(numpy.load("inputs.npz")))
numpy.savez("results.npz", **{output.name: result for output, result in zip(session.get_outputs(), results)})
"""


@pytest.fixture
def both(client, tmp_path):
    """Our results and onnxruntime's, in pairs."""

    def run(path, inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        subprocess.run([PYTHON, "-c", IN_ONNXRUNTIME, path], cwd=tmp_path, check=True)
        client.put_program("model", path)
        ours = client.run_program("model", inputs)
        with np.load(tmp_path / "results.npz") as theirs:
            assert list(ours) == list(theirs)
            return [(ours[name], theirs[name]) for name in ours]

    return run


@pytest.mark.parametrize(
    "call", [Call("minilm.onnx", 1, 16), Call("minilm.onnx", 8, 128), Call("resnet18.onnx", 3)], ids=repr
)
def test_float_models(both, call):
    ((ours, theirs),) = both(FOLDER / call.file, call.inputs())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-5, strict=True)


def test_the_quantised_model(both):
    """Where a last bit tips one rounding to uint8, all later layers move. They move less than quantising moves them."""
    call = Call("minilm-dynamic.onnx", 4, 48)
    ((ours, theirs),) = both(FOLDER / call.file, call.inputs())
    ((_, unquantised),) = both(FOLDER / "minilm.onnx", call.inputs())
    print(np.linalg.norm(ours - theirs), np.linalg.norm(unquantised - theirs), np.linalg.norm(theirs))
    assert np.linalg.norm(ours - theirs) < np.linalg.norm(unquantised - theirs)


def test_each_layer_of_the_quantised_model_on_onnxruntime_s_operands(both, tmp_path):
    """With the tensors that are rounded to uint8 made inputs, nothing can tip, and so all agrees closely."""
    model, inputs = onnx.load(FOLDER / "minilm-dynamic.onnx"), Call("minilm-dynamic.onnx", 4, 48).inputs()
    rounding = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = list(dict.fromkeys(node.input[0] for node in rounding))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(model, tmp_path / "open.onnx")
    inputs |= {
        f"given {name}": theirs
        for name, (_, theirs) in zip(names, both(tmp_path / "open.onnx", inputs)[1:], strict=True)
    }
    model.graph.input.extend(onnx.helper.make_tensor_value_info(f"given {name}", 1, None) for name in names)
    for node in rounding:
        node.input[0] = f"given {node.input[0]}"
    onnx.save(model, tmp_path / "cut.onnx")
    for ours, theirs in both(tmp_path / "cut.onnx", inputs):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-5, strict=True)


def test_the_image_pipeline(both, tmp_path):
    pipeline = runpy.run_path(ROOT / "examples/image_pipeline.py")["pipeline"]
    onnx.save(pipeline(onnx.load(FOLDER / "resnet18.onnx")), tmp_path / "pipeline.onnx")
    image = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    probabilities, classes = both(tmp_path / "pipeline.onnx", {"image": image})
    np.testing.assert_allclose(*probabilities, rtol=1e-3)
    np.testing.assert_array_equal(*classes)
