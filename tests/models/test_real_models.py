"""Real models through the service, against onnxruntime. benchmarks/models makes their files."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.http as triton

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
GREEDY_IN_ONNXRUNTIME = """
import sys, numpy, onnxruntime
session, tokens = onnxruntime.InferenceSession(sys.argv[1]), [*map(int, sys.argv[2:])]
cache, known = [numpy.zeros((1, 12, 0, 64), "f4")] * 12, 0
for _ in range(8):
    given = [[tokens[known:]], [[1] * len(tokens)], [range(known, len(tokens))], *cache]
    logits, *cache = session.run(None, {port.name: numpy.array(x) for port, x in zip(session.get_inputs(), given)})
    known, tokens = len(tokens), [*tokens, logits[0, -1].argmax()]
print(*tokens[-8:])
"""


def printed(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout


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


def test_semantic_search(server, client, tmp_path):
    inputs = Call("minilm.onnx", 12, 16).inputs()
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    np.save(tmp_path / "texts.npy", ids)
    example = [ROOT / "examples/semantic_search.py", FOLDER / "minilm.onnx", tmp_path / "texts.npy"]
    assert printed(sys.executable, *example, TENSOROPS_URL=server.url).startswith("text 0: 1.000\n")

    np.savez(tmp_path / "inputs.npz", **inputs)
    subprocess.run([PYTHON, "-c", IN_ONNXRUNTIME, FOLDER / "minilm.onnx"], cwd=tmp_path, check=True)
    with np.load(tmp_path / "results.npz") as theirs:
        table = (theirs["last_hidden_state"] * mask[..., None]).sum(1)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    query = {"ids": ids[7:8], "mask": mask[7:8]}
    best = client.run_program("search", query)
    assert best["rows"].tolist() == np.argsort(-table @ table[7])[:5].tolist()
    np.testing.assert_allclose(best["scores"], table[best["rows"]] @ table[7], rtol=0, atol=1e-5)

    embedded = client.run_program("embed", query)["output"][0]
    in_two_calls = client.evaluate("top_k(table @ query, k=5).values", table={"ref": "texts"}, query=embedded)
    np.testing.assert_array_equal(best["scores"], in_two_calls)
    given = [triton.InferInput(name, [1, 16], "INT64").set_data_from_numpy(each) for name, each in query.items()]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as v2:
        reply = v2.infer("search", given)
    for name, expected in best.items():
        np.testing.assert_array_equal(reply.as_numpy(name), expected)


def test_generation(server, client):
    model, prompt = FOLDER / "distilgpt2_plain.onnx", [464, 3139, 286, 4881, 318]
    sampled = printed(sys.executable, ROOT / "examples/generate.py", model, *map(str, prompt), TENSOROPS_URL=server.url)

    def generate(seed=None, **inputs):
        tokens = client.run_program("decoder.generate", {"prompt": prompt, "count": 8, **inputs}, seed=seed)["output"]
        return [*map(str, tokens)]

    assert len(sampled.split()) == 64
    assert generate(seed=1) == sampled.split()[:8] != generate(seed=2)
    assert generate(temperature=1e-6) == printed(PYTHON, "-c", GREEDY_IN_ONNXRUNTIME, model, *map(str, prompt)).split()
