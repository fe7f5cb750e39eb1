"""The page, in headless Chromium. With PAGE_SCREENSHOT set to a path, the first test also saves its picture."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.browser import chromium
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


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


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


def run_curl(page, **environment):
    (command,) = page.texts("#curl")
    done = subprocess.run(["sh", "-c", command], env={**os.environ, **environment}, capture_output=True, check=True)
    return json.loads(done.stdout)


def test_it_opens_on_rows_or_columns(page, http):
    cards = shown(page, "onnx.Where", "1 0 3 0")
    assert cards["tflite.select"]["cells"] == "1 2! 0! 0"
    assert cards["tflite.select"]["colours"] == 3
    assert "picks whole rows" in cards["tflite.select"]["text"]
    assert "refuses: rank_mismatch" in cards["tosa.select"]["text"]
    assert set(run_curl(page)["results"]) == set(cards)
    fetched = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert set(fetched) == {str(http.base_url.join("/v1/compare"))}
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
        says(browser, "needs a valid API key")
        browser.type("#key", "open-sesame-0123456789")
        shown(browser, "tflite.select", "1 2! 0! 0")
        assert "sesame" not in browser.texts("body")[0]
        assert run_curl(browser, TENSOROPS_API_KEY="open-sesame-0123456789")["agree"] is False


def test_the_docs_list_the_routes_and_load_nothing_from_elsewhere(browser, http):
    browser.complaints()
    browser.open(str(http.base_url.join("/docs")))
    wait_for(lambda: "/v1/run" in browser.texts(".opblock-summary-path"))
    loaded = browser.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert len(loaded) >= 3
    assert all(url.startswith(str(http.base_url)) for url in loaded)
    assert not browser.complaints()
