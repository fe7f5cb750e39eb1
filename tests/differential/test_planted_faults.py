"""diff on the twins that onnxruntime's tools make, and on real models, healthy and with a fault planted at random.

`make test-diff` runs more trials, and adds the real models that benchmarks/models makes.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import planting, twins
from support.diffs import definition_at, diff_of
from support.runtimes import PYTHON, needs_runtimes

pytestmark = needs_runtimes

MODELS = Path(os.environ.get("DIFF_MODELS", ""))
TRIALS = int(os.environ.get("DIFF_TRIALS", 5))
KINDS = ["qdq", "qoperator", "dynamic", "half"]
TINY = {"resnet8": ("pretrainedResnet", "pretrainedResnet_quant", 255), "mobilenet": ("vww_96_float", "vww_96_int8", 1)}
REAL = [(name, kind) for name in TINY for kind in (*KINDS, "tflite", "onnx against tflite")]
REAL += [("resnet18", "qdq"), *(("minilm", kind) for kind in ("dynamic", "4-bit", "4-bit qdq", "half"))]
CASES = [("convnet", kind) for kind in KINDS] + REAL * ("DIFF_MODELS" in os.environ)
SUFFERING_DB = 3


def pictures(count, size):
    """From 0 to 1, with less in the finer detail, as photographs have."""
    rng, steps = np.random.default_rng(0), np.fft.fftfreq(size)
    waves = np.fft.fft2(
        rng.standard_normal((count, 1, 1, size, size)) + rng.standard_normal((count, 1, 3, size, size)) / 3
    )
    pixels = np.fft.ifft2(waves / (np.hypot(*np.meshgrid(steps, steps)) + 1 / size) ** 1.3).real
    return np.float32((0.45 + 0.22 * pixels / pixels.std()).clip(0, 1))


def float_model(name):
    """In ONNX, and each of its inputs for several samples."""
    if name == "convnet":
        return twins.convnet(), {"x": np.stack(twins.images(8))}
    if name in TINY:
        tflite = definition_at(MODELS / f"tiny/{TINY[name][0]}.tflite")
        return twins.channels_first(tflite), {
            "x": pictures(8, next(iter(tflite["inputs"].values()))["shape"][1]) * TINY[name][2]
        }
    del (model := onnx.load(MODELS / f"{name}.onnx")).graph.value_info[:]
    ids = np.random.default_rng(0).integers(1000, 30_000, (4, 1, 16))
    text = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return model, text if name == "minilm" else {"pixels": (pictures(4, 224) - 0.45) / 0.22}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a float model, its samples, and the folder of its twins."""
    found = {}

    def make(name):
        if name not in found:
            folder, (model, samples) = tmp_path_factory.mktemp(name), float_model(name)
            onnx.save(model, folder / "float.onnx")
            np.savez(folder / "samples.npz", **samples)
            kinds = [kind for each, kind in CASES if each == name and "tflite" not in kind]
            subprocess.run([PYTHON, Path(__file__).with_name("quantizing.py"), folder, *kinds], check=True)
            found[name] = model, [list(each) for each in zip(*samples.values(), strict=True)], folder
        return found[name]

    return make


def layer_of(model, index):
    """A product's index, and those of the bias and the activation that a quantiser makes one layer of with it."""
    found, nodes, constants = [index], model.graph.node, {each.name for each in model.graph.initializer}
    for place, node in enumerate(nodes):
        is_part = node.op_type in ("Relu", "Clip") or (node.op_type == "Add" and constants & set(node.input))
        if is_part and nodes[found[-1]].output[0] in node.input:
            found.append(place)
    return found


@pytest.mark.parametrize("name", dict(CASES))
def test_a_planted_fault_is_ranked_first_in_95_of_100_trials(made, name):
    counts = [count_misses(made, name, kind) for each, kind in CASES if each == name]
    assert sum(counts) <= 0.05 * TRIALS * len(counts)


def count_misses(made, name, kind):
    model, samples, folder = made(name)
    first, rng, inputs = twins.definition(model), np.random.default_rng(0), samples[0]
    if "tflite" in kind:
        other, first = definition_at(MODELS / f"tiny/{TINY[name][1]}.tflite"), first
        if kind == "tflite":
            first, inputs = definition_at(MODELS / f"tiny/{TINY[name][0]}.tflite"), [inputs[0].transpose(0, 2, 3, 1)]
    else:
        other = onnx.load(folder / f"{kind}.onnx")
    healthy = diff_of(first, inputs, other if "tflite" in kind else twins.definition(other))
    products = [layer["node"] for layer in healthy["layers"] if planting.is_product(layer["op"])]
    missed, count = [], 0
    while count < TRIALS:
        fault = planting.FAULTS[rng.integers(5)]
        if "tflite" in kind:
            faulty, number = planting.in_tflite(other, fault, rng)
            right = [products[number]] if kind == "tflite" else layer_of(model, products[number])
        elif planted := planting.in_onnx(other, fault, rng):
            faulty, names = twins.definition(planted[0]), [node.name for node in model.graph.node]
            right = layer_of(model, names.index(max(filter(planted[1].startswith, names), key=len)))
        else:
            continue
        is_anonymous = count % 2
        reply = diff_of(first, inputs, planting.anonymous(faulty) if is_anonymous else faulty)
        assert not reply["agree"]
        if reply["outputs"][0]["sqnr_db"] < healthy["outputs"][0]["sqnr_db"] - SUFFERING_DB:
            count += 1
            if reply["worst"][0] not in right:
                own = {each["node"]: each["own_sqnr_db"] and round(each["own_sqnr_db"], 1) for each in reply["layers"]}
                missed.append(
                    (
                        fault,
                        is_anonymous,
                        {node: own[node] for node in right},
                        reply["worst"][0],
                        own[reply["worst"][0]],
                    )
                )
    print(f"\n{name}, {kind}: first in {TRIALS - len(missed)} of {TRIALS}", *missed, sep="\n  ")
    return len(missed)


@pytest.mark.parametrize("name", [name for name, kind in CASES if kind == "qdq"])
def test_the_ratios_are_those_of_onnxruntimes_debugging_tools(made, name):
    """They have one for each tensor that is quantised.

    onnxruntime sums floats where we sum integers, so a few roundings tip the other way. That moves the ratio of a
    tensor with only dozens of values by up to a decibel, so those are held to it only in the small model.
    """
    _, samples, folder = made(name)
    theirs = json.loads((folder / "ratios.json").read_text())
    layers = diff_of(folder / "float.onnx", [], folder / "qdq.onnx", samples=samples)["layers"]
    layers = [layer for layer in layers if layer["tensor"] in theirs]
    assert len(layers) >= len(theirs) - 2  # the input's, and the output's from before its rounding
    gaps = [abs(each["sqnr_db"] - theirs[each["tensor"]]) for each in layers if each["size"] > 500 or name == "convnet"]
    print(f"\n{name}: {len(gaps)} ratios, within {max(gaps):.3f} dB, and half within {np.median(gaps):.3f} dB")
    assert max(gaps) < 0.5
