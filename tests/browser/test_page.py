"""The page, in headless Chromium. With PAGE_SCREENSHOT set to a path, the first test also saves its picture."""

import json
import os
import re
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

from support.runtimes import needs_runtimes
from support.servers import in_process, wait_for

pytestmark = needs_runtimes

CARDS = """Object.fromEntries([...document.querySelectorAll("article")].map(card => [
    card.querySelector("h2").textContent,
    {
        cells: [...card.querySelectorAll("td")].map(td => td.textContent + (td.className ? "!" : "")).join(" "),
        colours: new Set([...card.querySelectorAll("td")].map(td => getComputedStyle(td).backgroundColor)).size,
        text: card.textContent,
    },
]))"""


@pytest.fixture
def page(browser, http):
    browser.complaints()
    browser.open(str(http.base_url))
    shown(browser, "tflite.select")
    return browser


def shown(page, name, cells=None):
    """Every card, once this one is there."""

    def when_there():
        cards = page.evaluate(CARDS)
        return name in cards and cells in (None, cards[name]["cells"]) and cards

    return wait_for(when_there, 20)


def says(page, words):
    return wait_for(lambda: words in page.texts("#summary")[0], 20)


def tensor(position, part):
    return f"#tensors fieldset:nth-child({position}) .{part}"


def link(http, op, *tensors, expr=""):
    rows = [[name, dtype, json.dumps(values)] for name, dtype, values in tensors]
    fields = {"mode": "expr" if expr else "op", "op": op, "expr": expr, "tensors": json.dumps(rows)}
    return f"{http.base_url}#{urlencode(fields)}"


def typed(page):
    return page.evaluate("[...document.querySelectorAll('.name, .dtype, .values, #expr, #attrs')].map(e => e.value)")


def settled(page):
    wait_for(lambda: page.evaluate("document.getElementById('answer').ariaBusy") == "false", 20)


def run_curl(page, **environment):
    (command,) = page.texts("#curl")
    done = subprocess.run(["sh", "-c", command], env={**os.environ, **environment}, capture_output=True, check=True)
    return json.loads(done.stdout)


def test_it_opens_on_rows_or_columns(page, http):
    cards = shown(page, "onnx.Where", "1 0 3 0")
    assert cards["tflite.select"]["cells"] == "1 2! 0! 0"
    assert cards["tflite.select"]["colours"] == 3
    assert "picks whole rows" in cards["tflite.select"]["text"]
    assert "Refuses these inputs (rank_mismatch)" in cards["tosa.select"]["text"]
    assert set(run_curl(page)["results"]) == set(cards)
    fetched = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {url.partition("/v1/")[0] for url in fetched} == {str(http.base_url).rstrip("/")}
    assert page.complaints() == []
    if path := os.environ.get("PAGE_SCREENSHOT"):
        Path(path).write_bytes(page.screenshot())


def test_editing_a_tensor_changes_the_answer(page):
    page.type(tensor(1, "values"), "[[true, false], [false, true]]")
    says(page, "All 9 agree")
    page.type(tensor(3, "values"), "[[0, NaN], [-0.0, 0]]")
    shown(page, "tosa.select", "1 NaN -0 4")
    page.type(tensor(3, "values"), "[[0, 0], [0")
    says(page, "y is not JSON")
    assert page.evaluate(CARDS) == {}


def test_picking_an_op_loads_its_example_and_large_integers_stay_exact(page):
    page.choose("#op", "add")
    shown(page, "tosa.add", "3 4 6 12")
    for position, values in ((1, "[9007199254740992]"), (2, "[1]")):
        page.choose(tensor(position, "dtype"), "int64")
        page.type(tensor(position, "values"), values)
    shown(page, "tosa.add", "9007199254740993")


def test_an_expression_runs_in_each_dialect(page):
    page.click("#add")
    page.type("#expr", "where(condition, x + t3, y)")
    assert shown(page, "tflite", "2 4! 0! 0")["onnx"]["cells"] == "2 0 4 0"


def test_a_dialect_that_lacks_an_op_is_left_out_and_several_outputs_have_names(browser, http):
    with browser.as_phone():
        browser.open(link(http, "add", ("x", "int32", [7, -7]), expr="x // -2, x + 1"))
        cards = shown(browser, "tflite", "-4 3 8 -6")
        assert browser.is_on_screen("#summary")
    assert cards["onnx"]["text"] == "onnxNot compared: it has no form of numpy.floor_divide"
    assert browser.texts("#summary")[0].startswith("All 2 that were compared agree, bit for bit. Left out for lack")
    assert browser.texts("article:first-child h3") == ["output_0", "output_1"]


def test_typed_text_stays_text_on_the_page_and_in_the_shell(page):
    page.type("#expr", "x + 1")
    name = "<b id=made>it's</b> $(echo a) `echo b`"
    page.type(tensor(3, "name"), name)
    page.type(tensor(3, "values"), "[[1], 2]")
    says(page, name)
    assert page.evaluate("document.getElementById('made')") is None
    assert run_curl(page)["loc"] == ["inputs", name]
    page.click("#copy")
    assert page.evaluate("getSelection().toString()").strip() == page.texts("#curl")[0]


def test_it_works_with_a_key_and_never_shows_it(browser, tmp_path):
    with in_process(api_keys="open-sesame-0123456789", data_dir=tmp_path) as http:
        browser.open(str(http.base_url))
        says(browser, "needs an API key")
        browser.type("#key", "open-barley")
        says(browser, "did not accept this API key")
        browser.type("#key", "open—sesame")
        says(browser, "a character that no key can have")
        browser.type("#key", "open-sesame-0123456789")
        shown(browser, "tflite.select", "1 2! 0! 0")
        assert "sesame" not in browser.texts("body")[0] + browser.send("url")
        assert run_curl(browser, TENSOROPS_API_KEY="open-sesame-0123456789")["agree"] is False
        assert browser.is_shown("#variable")
        with pytest.raises(subprocess.CalledProcessError) as unset:
            run_curl(browser, TENSOROPS_API_KEY="")
        assert b"TENSOROPS_API_KEY: set it to your API key" in unset.value.stderr


def test_the_address_holds_the_comparison_through_a_reload_a_link_and_back(page):
    page.type("#expr", "x + y * 2")
    page.type(tensor(3, "values"), "[[1, 1], [1, NaN]]")
    shown(page, "onnx", "3 4 5 NaN")
    before, address = typed(page), page.send("url")

    def leave_and_come_back():
        page.click("header a")
        wait_for(lambda: page.send("url").endswith("/docs"))
        page.send("back", {})

    def change_view_and_come_back():
        page.click("#to-models")
        assert not page.is_shown("#dialects")
        page.send("back", {})
        wait_for(lambda: page.is_shown("#dialects"))

    for go in (
        lambda: page.send("refresh", {}),
        lambda: page.open(address),
        leave_and_come_back,
        change_view_and_come_back,
    ):
        go()
        shown(page, "onnx", "3 4 5 NaN")
        assert typed(page) == before
    page.open(address[:-20])
    shown(page, "tflite.select")
    assert page.is_shown("#damaged")


@pytest.mark.parametrize(
    ("dtype", "values", "cells"),
    [
        ("float32", [2**30, 2**60, 0.1, 1e30], "1073741824 1.1529215e+18 0.1 1e+30"),
        ("float64", [2**53 + 2, 2**60, 0.1], "9007199254740994 1.152921504606847e+18 0.1"),
        ("bfloat16", [2**40], "1099511627776"),
    ],
)
def test_a_float_has_all_its_digits_or_an_exponent(browser, http, dtype, values, cells):
    browser.open(link(http, "abs", ("x", dtype, values)))
    assert shown(browser, "numpy.abs")["numpy.abs"]["cells"] == cells


def test_tensors_go_by_name_and_no_name_may_come_twice(page):
    page.type(tensor(2, "name"), "y")
    says(page, "Two tensors are named y")
    page.type(tensor(3, "name"), "x")
    shown(page, "onnx.Where", "0 2 0 4")
    page.type("#expr", "x + 1")
    page.type(tensor(1, "name"), "x")
    says(page, "Two tensors are named x")


def test_changing_the_op_keeps_what_was_typed(page):
    page.type(tensor(3, "values"), "[10, 20]")
    page.type("#expr", "x * y")
    shown(page, "onnx", "10 40 30 80")
    before = typed(page)
    page.choose("#op", "add")
    shown(page, "onnx.Add", "11 22 13 24")
    assert typed(page) == before
    assert page.texts("#takes") == ["add takes x1 and x2. Left out: condition."]
    page.click("#example")
    shown(page, "onnx.Add", "3 4 6 12")


def test_typed_values_take_the_names_that_the_next_op_needs(browser, http):
    browser.open(link(http, "add", ("x1", "int32", [-5]), ("x2", "int32", [7])))
    shown(browser, "onnx.Add", "2")
    browser.choose("#op", "negative")
    shown(browser, "onnx.Neg", "5")
    assert typed(browser)[1:7] == ["x", "int32", "[-5]", "x2", "int32", "[7]"]


def test_there_is_nothing_to_copy_while_an_input_is_invalid(page):
    page.type(tensor(3, "values"), "[0")
    says(page, "y is not JSON")
    assert page.evaluate("document.getElementById('copy').disabled")
    page.type(tensor(3, "values"), "[[9, 9], [9, 9]]")
    shown(page, "onnx.Where", "1 9 3 9")
    assert not page.evaluate("document.getElementById('copy').disabled")


def test_every_example_runs_and_shows_only_real_differences(page, http):
    choose = """(async op => {
        document.getElementById("op").value = op;
        await compareDialects();
        return [document.getElementById("summary").textContent, document.querySelectorAll(".differs").length];
    })(arguments[0])"""
    seen = {entry["name"]: page.evaluate(choose, entry["name"]) for entry in http.get("/v1/compare").json()["ops"]}
    assert not [summary for summary, _ in seen.values() if not re.match(r"All \d+ agree|Compared with", summary)]
    differing = {name for name, (_, count) in seen.items() if count}
    assert differing == {"where", "argwhere", "divide", "astype", "argmax", "argmin", "cumulative_sum"}
    assert seen["sum"][0] == seen["mean"][0] == "All 2 agree, bit for bit."


def test_a_slow_reply_shows_a_busy_sign_and_never_replaces_a_later_one(browser, proxy):
    browser.open(proxy.url)
    shown(browser, "onnx.Where")
    arrived, release = threading.Event(), threading.Event()
    proxy.trouble = lambda *_: (arrived.set(), release.wait(20))
    browser.type(tensor(3, "values"), "7")
    assert arrived.wait(20)
    wait_for(lambda: browser.is_shown("#answer .busy"), 20)
    proxy.trouble = lambda *_: None
    browser.type(tensor(3, "values"), "8")
    shown(browser, "onnx.Where", "1 8 3 8")
    count = "performance.getEntriesByType('resource').length"
    before = browser.evaluate(count)
    release.set()
    wait_for(lambda: browser.evaluate(count) > before, 20)
    assert browser.evaluate(CARDS)["onnx.Where"]["cells"] == "1 8 3 8"
    assert not browser.is_shown("#answer .busy")


@pytest.mark.parametrize(("trouble", "words"), [("drop", "No reply came from the service"), (502, "HTTP status 502")])
def test_a_failed_call_gives_a_sentence_and_can_be_tried_again(browser, proxy, trouble, words):
    browser.open(proxy.url)
    shown(browser, "onnx.Where")
    proxy.trouble = lambda *_: trouble
    browser.type(tensor(3, "values"), "7")
    says(browser, words)
    assert browser.evaluate(CARDS) == {}
    proxy.trouble = lambda *_: None
    browser.click("#retry")
    shown(browser, "onnx.Where", "1 7 3 7")
    assert browser.evaluate("document.activeElement.id") == "summary"


@pytest.mark.parametrize(
    ("shape", "index"), [([2, 9], [1, 8]), ([1000], [900]), ([60, 30], [50, 25]), ([40, 4, 5], [33, 2, 4])]
)
def test_the_first_difference_is_in_view(browser, http, shape, index):
    x = np.full(shape, 100.0)
    x[tuple(index)] = -0.5  # TFLite rounds this to +0.0.
    with browser.as_phone():
        browser.open(link(http, "round", ("x", "float32", x.tolist())))
        cards = shown(browser, "tflite.round")
        assert f"1 element differs, at index {index}" in cards["tflite.round"]["text"]
        assert browser.texts(".marked") == ["0"]
        assert browser.is_in_view(".marked")
        assert "-0" in cards["numpy.round"]["cells"].split()


def test_the_slices_of_a_result_are_drawn_apart(browser, http):
    browser.open(link(http, "abs", ("x", "int32", [[[1, 2], [3, 4]], [[5, 6], [7, 8]]])))
    shown(browser, "numpy.abs")
    assert browser.texts("article:first-child :is(.slice, table)") == ["[0, :, :]", "1234", "[1, :, :]", "5678"]


def test_equal_values_of_two_dtypes_are_not_marked(browser, http):
    browser.open(link(http, "divide", ("x1", "int64", [2**53 + 2, 2**53 + 1, 0]), ("x2", "int64", [1, 1, -1])))
    cards = shown(browser, "onnx.Div")
    assert cards["numpy.divide"]["cells"] == "9007199254740994 9007199254740992 -0"
    assert cards["onnx.Div"]["cells"] == "9007199254740994 9007199254740993! 0"


def test_it_uses_plain_words_and_lists_the_attrs(page):
    assert page.texts("#summary") == [
        "Compared with numpy.where, 3 give the same result, 3 give a different result and 2 refuse these inputs."
    ]
    assert "2 elements differ, the first at index [0, 1]" in page.texts(".status")
    page.choose("#op", "sum")
    shown(page, "onnx.ReduceSum")
    assert "keepdims: boolean, in numpy.sum and onnx.ReduceSum" in page.texts("#attr-list li")
    assert page.texts("#attr-list code") == ["axis", "dtype", "keepdims", "axes", "noop_with_empty_axes"]


def test_on_a_phone_each_control_has_its_own_label_and_room_to_tap(page):
    page.type(tensor(3, "name"), "Y")
    settled(page)
    with page.as_phone():
        labels, sides = zip(*page.controls(), strict=True)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert "Values of Y, as JSON" in labels
    assert all(labels)
    assert len(set(labels)) == len(labels)
    assert min(sides) >= 44


def test_the_docs_list_the_routes_and_load_nothing_from_elsewhere(browser, http):
    browser.complaints()
    browser.open(str(http.base_url.join("/docs")))
    wait_for(lambda: "/v1/run" in browser.texts(".opblock-summary-path"))
    loaded = browser.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert len(loaded) >= 3
    assert all(url.startswith(str(http.base_url)) for url in loaded)
    assert not browser.complaints()
