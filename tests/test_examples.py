"""Everything in examples/, and every snippet in the README and the manual, against a running service.

A page's `sh` and `python` blocks run in order, in one empty folder. Blocks that start a server or install
something are marked `console`, and the tests of those things cover them.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile

from support.backing import program
from support.rasters import geotiff_tags
from support.servers import Server
from tensorops.service.settings import Settings

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("examples"), "--allow-root", tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def run(service, tmp_path):
    variables = {
        **os.environ,
        "TENSOROPS_URL": service.url,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def command(*arguments):
        ended = subprocess.run(arguments, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=200)
        assert ended.returncode == 0, (arguments, ended.stdout, ended.stderr)
        return ended.stdout

    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("logits", "got 1,600"),
        ("image_blend", "(720, 1280, 3)"),
        ("raster_job", "succeeded"),
        ("search_index", "best match: True\nas sport, it is found: False\nonce deleted, it is found: False"),
        ("top_p", "drawn: [0, 1, 2],"),
    ],
)
def test_python_examples(run, tmp_path, name, said):
    assert said in run("python", TOP / f"examples/{name}.py", tmp_path)


@pytest.mark.slow
def test_the_image_pipeline(run, tmp_path):
    """The classifier scores each channel's mean, and then its negative. tests/models runs a real one."""
    classifier = """<ir_version: 10, opset_import: ["": 20]> means (float[N, 3, 224, 224] x) => (float[N, 6] y) {
        pooled = GlobalAveragePool(x) flat = Flatten(pooled) opposite = Neg(flat)
        y = Concat<axis = 1>(flat, opposite) }"""
    onnx.save(onnx.parser.parse_model(classifier), tmp_path / "m.onnx")
    np.save(tmp_path / "photo.npy", np.full((300, 451, 3), [10, 255, 120], np.uint8))
    printed = run("python", TOP / "examples/image_pipeline.py", "m.onnx", "photo.npy")
    assert re.findall(r"class (\d)", printed) == ["1", "3", "2", "5", "0"]


@pytest.mark.slow
def test_the_monthly_mean(run, tmp_path):
    import xarray as xr

    days, values = xr.date_range("2024-02-01", "2024-03-02"), np.random.default_rng(0).normal(280, 9, (31, 20, 30))
    t = xr.DataArray(values, {"time": days, "lat": np.arange(20.0), "lon": np.arange(30.0)}, name="t")
    t = t.where(t < 290)
    for day in days:
        t.sel(time=[day]).to_netcdf(tmp_path / f"{day:%F}.nc", engine="scipy")
    written = run("python", TOP / "examples/monthly_mean.py", tmp_path, "2024-02").strip()
    xr.testing.assert_allclose(xr.load_dataset(written).t, t.sel(time="2024-02").mean("time"), rtol=1e-14)


@pytest.mark.slow
def test_classifying_photos(run, tmp_path):
    """The classifier weighs every pixel. Pillow resizes floats here, as it would round bytes."""
    import pyarrow.parquet as pq
    from PIL import Image

    rng, expected = np.random.default_rng(0), []
    weights = rng.standard_normal((3 * 224 * 224, 7), np.float32) / 300
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        linear (float[N, 3, 224, 224] x) => (float[N, 7] y) { flat = Flatten(x) y = MatMul(flat, weights) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "photos").mkdir()
    for number, (mode, size) in enumerate([("RGB", (451, 300)), ("L", (240, 700)), ("CMYK", (333, 500))]):
        scene = Image.fromarray(rng.integers(0, 256, (40, 40, 3), np.uint8))
        scene.resize(size).convert(mode).save(path := tmp_path / f"photos/{number}.jpg")
        with Image.open(path) as photo:
            bands = [band.convert("F").resize((224, 224), Image.BILINEAR) for band in photo.convert("RGB").split()]
        x = (np.stack(bands, -1) - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]
        shares = np.exp(x.transpose(2, 0, 1).ravel() @ weights)
        best = pytest.approx(shares.max() / shares.sum(), rel=1e-5)
        expected.append({"file": str(path), "label": shares.argmax(), "probability": best})
    assert "succeeded: 3 rows" in run("python", TOP / "examples/classify_photos.py", tmp_path, "m.onnx")
    assert pq.read_table(tmp_path / "labels.parquet").to_pylist() == expected


@pytest.mark.slow
def test_the_vegetation_index(run, tmp_path):
    bands = np.random.default_rng(0).integers(0, 50, (2, 300, 400), np.uint16)
    for name, band in zip(("red.tif", "nir.tif"), bands, strict=True):
        tifffile.imwrite(tmp_path / name, band, tile=(128, 128), compression="zlib", extratags=geotiff_tags(nodata=0))
    assert "succeeded" in run("python", TOP / "examples/vegetation_index.py", "red.tif", "nir.tif", "ndvi.tif")
    red, nir = np.where(bands, bands, np.float32("nan"))
    with tifffile.TiffFile(tmp_path / "ndvi.tif") as ndvi, tifffile.TiffFile(tmp_path / "red.tif") as band:
        np.testing.assert_array_equal(ndvi.asarray(), (nir - red) / (nir + red), strict=True)
        assert ndvi.geotiff_metadata == band.geotiff_metadata


@pytest.mark.slow
def test_the_curl_example(run):
    assert '"data":[0,0,0,0,1,2]' in run(TOP / "examples/curl.sh")


@pytest.mark.slow
@pytest.mark.servers
def test_the_node_example(run, tmp_path):
    shutil.copytree(TOP / "examples/node", tmp_path, dirs_exist_ok=True)
    run(program("npm"), "install", "--no-audit", "--no-fund")
    assert run(program("node"), "select.mjs") == '{"shape":[2,2],"values":[1.5,-1,3,-1]}\n'


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_snippets(run, service, page):
    for language, code in BLOCK.findall(page.read_text()):
        code = re.sub(r"(localhost|127\.0\.0\.1):8000", f"127.0.0.1:{service.port}", code).replace(".venv/bin/", "")
        strict = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'
        printed = run("bash", "-ec", strict + code) if language == "sh" else run("python", "-c", code)
        for shown in re.findall(r"^# (\{.*\})$", code, re.MULTILINE):  # a reply, as a comment under its command
            assert shown in printed


def test_the_op_reference_is_up_to_date():
    for name, page in runpy.run_path(TOP / "docs/generate.py")["PAGES"].items():
        assert page() == (TOP / "docs" / name).read_text(), "run `make docs`"


def test_the_manual_has_every_setting_and_no_dead_link():
    operating = (TOP / "docs/operating.md").read_text()
    assert not [name for name in Settings.model_fields if f"`{name.upper()}`" not in operating]
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
