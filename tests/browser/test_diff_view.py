"""Comparing models on the page. With DIFF_SCREENSHOT set to a path, the first test also saves its picture."""

import os
import threading
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from support.browser import END, LEFT, TAB
from support.runtimes import PYTHON, needs_runtimes
from support.servers import in_process, wait_for
from tensorops.schemas.replies import DiffReply, Layer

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


def test_two_dropped_models_give_a_strip_with_the_first_difference_marked(page, http, good, faulty, x):
    page.drop("h1", good, faulty, x)
    assert "sum2 (onnx.Add, node 4): 10 of 512 elements differ." in verdict(page, "The first difference")
    assert strip(page) == "✓✓✓✓✕→→→→→→→"
    assert page.evaluate("[...document.querySelectorAll('.first')].map(each => each.ariaLabel)") == [
        "sum2 (onnx.Add, node 4) differs by its own fault; the first difference"
    ]
    if path := os.environ.get("DIFF_SCREENSHOT"):
        Path(path).write_bytes(page.screenshot())
    page.click("#strip button:nth-child(7)")
    assert page.texts("#details h2") == ["sum3 (onnx.Add, node 6) inherits a difference"]
    assert page.texts(".places th") == ["Index", "good.onnx", "faulty.onnx"]
    assert page.texts(".places tbody tr:first-child td") == ["[0, 5, 10]", "45.375", "45.875"]
    bars = page.evaluate("[...document.querySelectorAll('.spread span')].map(each => each.className)")
    assert [run for run, name in enumerate(bars) if name] == [(5 * 64 + column) // 2 for column in range(10, 40, 3)]
    assert "between [0, 5, 10] and [0, 5, 37]" in page.texts("figcaption")[0]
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
    page.type("#atol", f"0.75{TAB}")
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
    assert page.texts("#notes") == ["The inputs are those in the dump."]
    page.pick("#other", saved(tmp_path / "sum0.npy", X + 1))
    verdict(page, "The first difference is in sum0")
    assert "its differences mean nothing" in page.texts("#notes")[0]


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
        assert page.texts("#details h2")[0].startswith("t901 ")


def test_on_a_phone_each_control_has_its_own_label_and_room_to_tap(page, good, faulty, x):
    page.drop("h1", good, faulty, x)
    verdict(page, "The first difference")
    with page.as_phone():
        labels, sides = zip(*page.controls(), strict=True)
    assert all(labels)
    assert len(set(labels)) == len(labels)
    assert min(sides) >= 44


def test_each_state_has_its_own_sign_and_names_stay_text(page):
    name = "<img id=made src=x>"
    counts = [(0, 0), (2, 1), (2, 0), (2, None)]
    common = {"op": "Add", "tensor": name, "dtype": "int8", "shape": [4], "size": 4, "places": [], "spread": []}
    common = dict.fromkeys(Layer.__annotations__) | common
    layers = [Layer(common, node=n, matched=name, count=count, own_count=own) for n, (count, own) in enumerate(counts)]
    layers[1]["rule"] = "One rounds up."
    reply = DiffReply(agree=False, first=layers[1], layers=[*layers, Layer(common, node=4)])
    page.evaluate("showDiff(arguments[0], ['a', arguments[1]])", reply, name)
    assert strip(page) == "✓✕→?\N{EN DASH}"
    assert page.texts("#verdict") == [
        f"The first difference is in {name} (Add, node 1): 2 of 4 elements differ. One rounds up. "
        "In all, 3 of 4 compared layers differ. 1 layer has no match, and was not compared."
    ]
    assert page.evaluate("document.getElementById('made')") is None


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
        browser.type("#key", f"open-sesame-0123456789{TAB}")
        assert "sum2" in verdict(browser, "The first difference")
