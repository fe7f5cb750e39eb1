"""Comparing models on the page. With DIFF_SCREENSHOT set to a path, the first test also saves its picture."""

import json
import os
import re
import threading
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from support.browser import END, ENTER, LEFT, TAB
from support.runtimes import PYTHON, needs_runtimes
from support.servers import in_process, wait_for
from tensorops.schemas.replies import Layer

pytestmark = needs_runtimes

HEAD = '<ir_version: 10, opset_import: ["": 21]>'
RUNTIMES = PYTHON.parents[1]
BLOCKS = 6
X = np.arange(1, 513, dtype=np.float32).reshape(1, 8, 64) / 8
BIAS = np.ones((8, 64), np.float32)


def save(path, text, external=False, **weights):
    model = onnx.parser.parse_model(HEAD + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")
    return path


def network(path, fault=0.0, **options):
    """Blocks of an Add and a Relu. The fault is in a part of the third block's bias."""
    weights = {f"b{n}": BIAS.copy() for n in range(BLOCKS)}
    weights["b2"][5, 10:40:3] += fault
    nodes = " ".join(
        f"sum{n} = Add({f'relu{n - 1}' if n else 'x'}, b{n}) relu{n} = Relu(sum{n})" for n in range(BLOCKS)
    )
    text = f"net (float[N, 8, 64] x) => (float[N, 8, 64] relu{BLOCKS - 1}) {{ {nodes} }}"
    return save(path, text, **options, **weights)


def convolutions(path, scales=()):
    """With a scale for each result, it is quantised."""
    rng, nodes, weights = np.random.default_rng(0), [], {"zero": np.int8(0)}
    for n in range(8):
        weights[f"w{n}"] = rng.normal(0, 1 / 6, (4, 4, 3, 3)).astype(np.float32)
        conv = f"Conv<pads=[1, 1, 1, 1]>({f'conv{n - 1}' if n else 'x'}, w{n})"
        if scales:
            weights[f"s{n}"] = np.float32(scales[n])
            nodes += [f"f{n} = {conv}", f"q{n} = QuantizeLinear(f{n}, s{n}, zero)"]
        nodes.append(f"conv{n} = " + (f"DequantizeLinear(q{n}, s{n}, zero)" if scales else conv))
    text = f"net (float[1, 4, 16, 16] x) => (float[1, 4, 16, 16] conv7) {{ {' '.join(nodes)} }}"
    return save(path, text, **weights)


def saved(path, array):
    np.save(path, array)
    return path


@pytest.fixture
def good(tmp_path):
    return network(tmp_path / "good.onnx")


@pytest.fixture
def faulty(tmp_path):
    return network(tmp_path / "faulty.onnx", 0.5)


@pytest.fixture
def x(tmp_path):
    return saved(tmp_path / "input.npy", X)


@pytest.fixture
def page(browser, http):
    browser.open(f"{http.base_url}#view=models")
    browser.complaints()
    return browser


def verdict(page, words):
    """The summary, once it has these words and the page has cleared up."""
    state = "[document.getElementById('verdict').textContent, document.getElementById('outcome').ariaBusy]"

    def when_done():
        text, busy = page.evaluate(state)
        return words in text and busy == "false" and text

    return wait_for(when_done, 40)


def strip(page):
    return "".join(page.texts("#strip button"))


def temporary_programs(http):
    return [each["name"] for each in http.get("/v1/programs").json()["programs"] if each["name"].startswith("page-")]


def test_a_quantised_twin_opens_on_its_worst_layer_with_the_range_that_clips(page, tmp_path):
    images = np.random.default_rng(1).normal(size=(3, 1, 4, 16, 16)).astype(np.float32)
    twin = convolutions(tmp_path / "int8.onnx", [1 / 128 if n == 4 else 1 / 32 for n in range(8)])
    samples = [saved(tmp_path / "photo.npy", images[0]), saved(tmp_path / "batch.npy", images[1:, 0])]
    page.drop("h1", convolutions(tmp_path / "float.onnx"), twin, *samples)
    said = verdict(page, "The outputs differ")
    assert re.search(r"ratio of \d+\.\d dB\. The worst layer is conv4 \(onnx.Conv, node 4\), at \d+\.\d dB", said)
    assert "over 3 samples" in page.texts("#notes")[0]
    assert page.texts("#worst [aria-pressed=true]") == page.texts("#worst button")[:1]
    assert "clip" in page.texts(".cause")[0]
    assert page.texts(".key.limits") == ["Clipping range, -1 to 0.992"]
    assert len(page.texts(".histogram path")) == 4
    assert "the outputs would gain" in page.texts("#details dl")[0]
    if path := os.environ.get("DIFF_SCREENSHOT"):
        Path(path).write_bytes(page.screenshot())
    page.click_across("#curves", 1.5 / 8)
    page.press(LEFT)
    assert page.texts("#details h2")[0].startswith("conv0 ")
    assert page.texts(".key.limits") == ["Clipping range, -4 to 3.97"]
    page.type("#min_sqnr_db", f"3{TAB}")
    assert "The worst layer is conv4" in verdict(page, "The outputs agree within the tolerance")
    assert page.complaints() == []


def test_layers_that_agree_do_not_hide_a_missing_output(page, tmp_path):
    nodes = "{ y = Relu(x) z = Neg(y) }"
    both = save(tmp_path / "both.onnx", f"net (float[4] x) => (float[4] y, float[4] z) {nodes}")
    page.drop("h1", both, save(tmp_path / "one.onnx", f"net (float[4] x) => (float[4] y) {nodes}"))
    assert "agree" not in verdict(page, "The outputs differ")
    assert [text[:15] for text in page.texts("#outputs li")] == ["Output y agrees", "Output z differ"]


def test_two_dropped_models_give_a_strip_with_the_first_difference_marked(page, http, good, faulty, x):
    page.drop("h1", good, faulty, x)
    assert "sum2 (onnx.Add, node 4): 10 of 512 elements differ." in verdict(page, "The first difference")
    assert strip(page) == "✓✓✓✓✕→→→→→→→"
    assert page.evaluate("[...document.querySelectorAll('.first')].map(each => each.ariaLabel)") == [
        "sum2 (onnx.Add, node 4) differs by its own fault; the first difference"
    ]
    page.click("#strip button:nth-child(7)")
    assert page.texts("#details h2") == ["sum3 (onnx.Add, node 6) inherits a difference"]
    assert page.texts(".places th") == ["Index", "good.onnx", "faulty.onnx"]
    assert page.texts(".places tbody tr:first-child td") == ["[0, 5, 10]", "45.375", "45.875"]
    bars = page.evaluate("[...document.querySelectorAll('.spread span')].map(each => each.className)")
    assert [run for run, name in enumerate(bars) if name] == [(5 * 64 + column) // 2 for column in range(10, 40, 3)]
    assert "between [0, 5, 10] and [0, 5, 37]" in page.texts("#details figcaption")[-1]
    assert temporary_programs(http) == []
    assert page.complaints() == []


def test_with_no_inputs_it_makes_the_same_random_ones_each_time_and_says_so(page, good, faulty):
    seen = []
    for _ in range(2):
        page.send("refresh", {})
        page.pick("#model", good)
        page.pick("#other", faulty)
        verdict(page, "sum2")
        seen.append(page.texts(".places td:nth-child(2)"))
    assert seen[0] == seen[1]
    assert len(set(seen[0])) > 1
    assert "random values, from seed 1, for x (float32 [1, 8, 64])" in page.texts("#notes")[0]


def test_a_tolerance_excuses_small_differences(page, good, faulty, x):
    page.drop("h1", good, faulty, x)
    verdict(page, "The first difference")
    page.type("#atol", f"a little{TAB}")
    verdict(page, "atol must be a number")
    page.type("#atol", "0.75")
    assert verdict(page, "agree") == "All 12 layers that were compared agree, within the tolerance."


@pytest.mark.parametrize("kind", ["npz", "npy"])
def test_a_dump_shows_its_fault_and_leaves_what_it_lacks_unmatched(page, tmp_path, good, x, kind):
    dump = {"sum0": X + 1, "relu0": X + 1, "sum1": X + 2}
    dump["sum1"][0, 7, 63] = -0.1
    np.savez(tmp_path / "device.npz", **dump)
    files = [saved(tmp_path / f"{name}.npy", array) for name, array in dump.items()]
    page.drop("[data-slot=inputs]", x)
    page.drop("[data-slot=other]", *(files if kind == "npy" else [tmp_path / "device.npz"]))
    page.drop("[data-slot=model]", good)
    assert "9 layers have no match, and were not compared." in verdict(page, "The first difference is in sum1")
    assert strip(page) == "✓✓✕" + "\N{EN DASH}" * 9
    assert page.texts(".places td") == ["[0, 7, 63]", "66", "-0.1"]
    page.click("#strip button:last-child")
    assert page.texts("#details h2") == ["relu5 (onnx.Relu, node 11) has no match, so is not compared"]
    assert page.texts("#details dt") == ["Tensor"]


def test_with_no_input_files_a_dump_gives_its_own_or_is_warned_of(page, tmp_path, good):
    np.savez(tmp_path / "whole.npz", x=X, sum0=X + 1)
    page.drop("h1", good, tmp_path / "whole.npz")
    verdict(page, "The one layer that was compared agrees")
    assert page.texts("#notes") == ["Taken as the dump: whole.npz. The inputs are those in the dump."]
    page.pick("#other", saved(tmp_path / "sum0.npy", X + 1))
    verdict(page, "The first difference is in sum0")
    assert "its differences mean nothing" in page.texts("#notes")[0]


def test_dropped_tensors_are_sorted_by_what_fits_the_model_and_none_goes_unsaid(page, http, tmp_path, good, faulty):
    page.drop("h1", saved(tmp_path / "photo.npy", X))
    verdict(page, "Add a model")
    assert page.texts("#notes") == ["Kept until a model shows what they are: photo.npy."]
    page.drop("h1", good)
    verdict(page, "Add a second model")
    assert page.texts(".chosen") == ["good.onnx", "", "photo.npy"]
    page.drop("h1", saved(tmp_path / "device.npy", X + BLOCKS))
    verdict(page, "The one layer that was compared agrees")
    page.drop("h1", faulty)
    verdict(page, "The first difference is in sum2")
    assert page.texts(".chosen") == ["good.onnx", "faulty.onnx", "photo.npy"]
    assert page.texts("#notes") == ["No longer used: device.npy."]
    page.drop("h1", saved(tmp_path / "board_output.npy", X))
    wait_for(lambda: "not used beside a second model: board_output.npy" in page.texts("#notes")[0], 40)
    assert page.texts(".chosen")[2] == "photo.npy"
    assert temporary_programs(http) == []


def test_a_file_that_holds_only_inputs_is_no_dump(page, tmp_path, good):
    np.savez(tmp_path / "a.npz", x=X)
    header = json.dumps({"x": {"dtype": "F32", "shape": X.shape, "data_offsets": [0, X.nbytes]}}).encode()
    (tmp_path / "b.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + X.tobytes())
    page.drop("h1", good, tmp_path / "a.npz", tmp_path / "b.safetensors")
    verdict(page, "Add a second model")
    assert page.texts(".chosen") == ["good.onnx", "", "a.npz and b.safetensors"]


def test_on_a_phone_the_refusal_or_the_result_is_in_view(page, tmp_path, good, faulty):
    (tmp_path / "notes.txt").write_text("not a model")
    with page.as_phone():
        for box, file, words in (
            ("#model", tmp_path / "notes.txt", "is not a model"),
            ("#model", good, "Add a second"),
            ("#other", faulty, "The first difference"),
        ):
            page.pick(box, file)
            verdict(page, words)
            assert page.is_on_screen("#verdict")


def test_a_tflite_model_agrees_with_its_lowering_to_tosa(page):
    (example,) = RUNTIMES.glob("lib/*/site-packages/tosa_tools/assets/reference_model/examples/test_conv2d_*_qi8_*")
    page.drop("h1", example / "model.tflite", *example.glob("flatbuffer-tflite/*.tosa"))
    assert verdict(page, "agree") == "The one layer that was compared agrees, bit for bit."
    assert "(int8 [1, 32, 32, 8])" in page.texts("#notes")[0]


def test_a_model_may_come_with_its_external_data(page, tmp_path, good):
    split = network(tmp_path / "split.onnx", external=True)
    page.drop("h1", split, tmp_path / "split.onnx.data", good)
    assert verdict(page, "agree") == "All 12 layers that were compared agree, bit for bit."


def test_a_thousand_layers_on_a_phone_and_by_keyboard(page, tmp_path):
    def chain(name, odd):
        weights = {"c": np.float32([1]), "odd": np.float32([odd])}
        nodes = " ".join(f"t{n + 1} = Add(t{n}, {'odd' if n == 900 else 'c'})" for n in range(1000))
        return save(tmp_path / name, f"chain (float[4] t0) => (float[4] t1000) {{ {nodes} }}", **weights)

    with page.as_phone():
        page.pick("#model", chain("one.onnx", 1))
        page.pick("#other", chain("two.onnx", 2))
        verdict(page, "The first difference is in t901")
        assert strip(page) == "✓" * 900 + "✕" + "→" * 99
        assert page.is_in_view(".first")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.evaluate("document.getElementById('run').focus()")
        for keys, heading in ((TAB, "t901 "), (LEFT, "t900 "), (END, "t1000 ")):
            page.press(keys)
            assert page.evaluate("document.activeElement.ariaLabel").startswith(heading)
            assert page.texts("#details h2")[0].startswith(heading)
        page.click("#earlier")
        page.press(ENTER)
        assert page.texts("#details h2")[0].startswith("t901 ")
        assert page.evaluate("[document.activeElement.id, document.activeElement.ariaDisabled]") == ["earlier", "true"]


def test_on_a_phone_each_control_has_its_own_label_and_room_to_tap(page, good, faulty, x):
    page.drop("h1", good, faulty, x)
    verdict(page, "The first difference")
    with page.as_phone():
        labels, sides = zip(*page.controls(), strict=True)
    assert all(labels)
    assert len(set(labels)) == len(labels)
    assert min(sides) >= 44


def layer(node, **fields):
    described = {"node": node, "op": "Add", "tensor": f"t{node}", "dtype": "int8", "shape": [4], "size": 4}
    return dict.fromkeys(Layer.__annotations__) | described | {"places": [], "spread": []} | fields


def show(page, layers, other="b", **fields):
    """Draws a reply that would be hard to get from real models."""
    reply = {"agree": False, "first": layers[0], "layers": layers, "worst": [], "outputs": [], "samples": 1} | fields
    page.evaluate("showDiff(arguments[0], ['a', arguments[1]])", reply, other)
    return page.texts("#verdict")[0]


def test_each_state_has_its_own_sign_and_names_stay_text(page):
    name = "<img id=made src=x>"
    counts = [(0, 0), (2, 1), (2, 0), (2, None)]
    layers = [layer(n, tensor=name, matched=name, count=count, own_count=own) for n, (count, own) in enumerate(counts)]
    histogram = {"low": 0, "high": 1, "counts": [1] * 32, "other": [1] * 32}
    layers[1] |= {"rule": "One rounds up.", "sqnr_db": 20, "own_sqnr_db": 20, "histogram": histogram}
    layers[3]["rule"] = "One rounds down."
    outputs = [{"name": name, "matched": name, "agree": False, "sqnr_db": 20, "cosine": 1, "rule": name}] * 2
    assert show(page, [*layers, layer(4)], name, first=layers[1], worst=[1], outputs=outputs) == (
        f"The first difference is in {name} (Add, node 1): 2 of 4 elements differ. One rounds up. "
        "The outputs differ, with a signal-to-noise ratio of 20.0 dB at worst. "
        "In all, 3 of 4 compared layers differ. 1 layer has no match, and was not compared."
    )
    assert strip(page) == "✓✕→?\N{EN DASH}"
    assert page.evaluate("document.getElementById('made')") is None
    page.click("#later")
    assert "One rounds down." in page.texts("#details")[0]
    assert "unknown" not in page.texts("#details")[0]


def test_five_hundred_layers_in_the_plot_on_a_phone_and_by_keyboard(page):
    lossy = {"matched": "q", "count": 4, "own_count": 4, "cosine": 0.9}
    layers = [layer(n, **lossy, own_sqnr_db=12 if n == 300 else 40, sqnr_db=11 if n >= 300 else 30) for n in range(500)]
    layers[499] = layer(499)
    with page.as_phone():
        show(page, layers, worst=[300, *range(300)])
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.click("#worst li:last-child button")
        page.press(TAB)
        for keys, spoken in (
            (LEFT, "t2 (Add, node 2). Own loss: signal to noise 40.0 dB. Accumulated loss: signal to noise 30.0 dB"),
            (END, "t499 (Add, node 499) has no match, so is not compared"),
        ):
            page.press(keys)
            assert page.evaluate("document.activeElement.ariaValueText") == spoken
            assert page.texts("#details h2")[0].startswith(spoken[:12])
        page.click_across("#curves", 308 / 500)  # A finger misses a bar that is half a pixel wide.
        assert page.texts("#details h2")[0].startswith("t300 ")
        assert page.is_on_screen("#details h2")
        labels, sides = zip(*page.controls(), strict=True)
    assert all(labels)
    assert min(sides) >= 44
    assert page.complaints() == []


def test_bad_files_give_a_sentence_and_leave_no_program_behind(page, http, tmp_path, good, faulty):
    broken = tmp_path / "<b id=made>.onnx"
    broken.write_bytes(b"not a model")
    (tmp_path / "notes.txt").write_text("not tensors")
    page.pick("#model", good)
    page.pick("#other", tmp_path / "notes.txt")
    verdict(page, "notes.txt is not a model")
    page.pick("#other", broken)
    verdict(page, "<b id=made>.onnx was not stored.")
    assert page.evaluate("document.getElementById('made')") is None
    assert temporary_programs(http) == []
    page.pick("#inputs", saved(tmp_path / "x.npy", np.zeros(3, np.float32)))
    verdict(page, "was not stored.")
    page.pick("#other", faulty)
    assert "page-" not in verdict(page, "[3]")
    assert not page.is_shown("#diff")
    assert temporary_programs(http) == []


def test_the_models_are_deleted_when_the_diff_fails_or_the_page_is_left(browser, http, proxy, good, faulty):
    proxy.trouble = lambda method, _: method == "POST" and 502
    browser.open(f"{proxy.url}#view=models")
    browser.drop("h1", good, faulty)
    verdict(browser, "HTTP status 502")
    assert temporary_programs(http) == []
    release = threading.Event()
    proxy.trouble = lambda method, _: method == "POST" and release.wait(20) and "drop"
    browser.click("#run")
    wait_for(lambda: len(temporary_programs(http)) == 2 and browser.is_shown("#outcome .busy"), 20)
    browser.open("about:blank")
    wait_for(lambda: not temporary_programs(http), 10)
    release.set()


def test_it_works_with_a_key(browser, tmp_path, good, faulty):
    with in_process(api_keys="open-sesame-0123456789", data_dir=tmp_path / "data") as http:
        browser.open(str(http.base_url))
        browser.drop("h1", good, faulty)
        verdict(browser, "needs an API key")
        browser.type("#key", "open-sesame-0123456789")
        assert "sum2" in verdict(browser, "The first difference")
