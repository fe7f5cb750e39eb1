"""TIFF as an input and as an output, and what becomes of its georeferencing."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from support.rasters import geotiff_tags
from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.schemas.inputs import Location
from tensorops.schemas.limits import Limits
from tensorops.service.jobs import failures
from tensorops.service.jobs.files import pictures, publishing
from tensorops.service.jobs.files.opening import open_source
from tensorops.service.jobs.files.roots import Roots
from tensorops.service.jobs.files.sources import read_whole
from tensorops.service.jobs.items.plans import StreamedPlan

RNG = np.random.default_rng(0)
GREY = {"photometric": "minisblack"}
RASTER = RNG.random((40, 60), np.float32)


def opened(file, **options):
    return open_source(Location(uri=file.name, **options), Roots([str(file.parent)]), Limits()).source


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((700, 500), "u2", {}),
        ((50, 70), ">i4", {"byteorder": ">", "bigtiff": True}),
        ((50, 70), "?", {}),
        ((50, 70), "u2", {"compression": "lzw", "predictor": True, "rowsperstrip": 7}),
        ((50, 70), "f4", {"compression": "zstd", "predictor": True, "tile": (16, 32)}),
        ((50, 70, 3), "u1", {"compression": "jpeg", "tile": (16, 32)}),
        ((50, 70, 5), "i8", {"planarconfig": "contig", "tile": (16, 16), **GREY}),
        ((5, 50, 70), "u2", {"planarconfig": "separate", "compression": "zlib", "rowsperstrip": 9, **GREY}),
        ((5, 50, 70), "f8", {"planarconfig": "separate", **GREY}),
        ((6, 20, 30), "u1", {"metadata": None, "compression": "zlib"}),
        ((2, 1, 5, 20, 30, 1), "u1", {}),
        ((6, 20, 30), "u2", {"imagej": True, "truncate": True}),
        ((2, 5, 20, 30, 3), "u1", {"ome": True, "photometric": "rgb"}),
        ((20, 20, 30), "u1", {"volumetric": True, "tile": (16, 16, 16)}),
    ],
)
def test_samples_are_what_tifffile_reads(file, shape, dtype, options):
    tifffile.imwrite(file, RNG.integers(0, 2 if dtype == "?" else 200, shape).astype(dtype), **options)
    source, expected = opened(file), tifffile.imread(file)
    assert_same_bits(read_whole(source), expected)
    for _ in range(3):
        box = tuple(range(*sorted(RNG.choice(size + 1, 2, replace=False).tolist())) for size in source.shape)
        assert_same_bits(source.read(box), expected[np.ix_(*box)])


def test_pages_are_not_searched_for_each_read(file, monkeypatch):
    tifffile.imwrite(file, pages := np.stack([RASTER, -RASTER]), compression="zlib", metadata=None)
    source = opened(file)
    monkeypatch.delattr(tifffile.TiffFile, "series")
    assert_same_bits(read_whole(source), pages)


def test_overviews_masks_and_pages_that_differ(file):
    with tifffile.TiffWriter(file) as tiff:
        for array, kind in ((RASTER, 0), (RASTER > 0.5, 4), (RASTER[::2, ::2], 1), (RASTER[::2, ::2] > 0.5, 5)):
            tiff.write(array, subfiletype=kind, metadata=None, photometric="mask" if kind & 4 else None)
    assert_same_bits(read_whole(opened(file)), RASTER)
    assert_same_bits(read_whole(opened(file, array="mask")), RASTER > 0.5)
    tifffile.imwrite(file, RASTER[:7], append=True, metadata=None)
    with pytest.raises(errors.InvalidTensor, match="holds '0' and '1'"):
        opened(file)
    assert_same_bits(read_whole(opened(file, array="1")), RASTER[:7])


def test_an_ome_file_s_companion_is_not_read(file):
    parts = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{z}</UUID></TiffData>'
        for z, name in enumerate((file.name, "b.tif"))
    )
    sizes = 'DimensionOrder="XYZCT" Type="float" SizeX="60" SizeY="40" SizeZ="2" SizeC="1" SizeT="1"'
    ome = f'<?xml version="1.0"?><OME UUID="urn:uuid:0"><Image><Pixels {sizes}>{parts}</Pixels></Image></OME>'
    for each in (file, file.with_name("b.tif")):
        tifffile.imwrite(each, RASTER, description=ome, metadata=None)
    assert (tifffile.imread(file).shape, opened(file).shape) == ((2, 40, 60), (40, 60))


@pytest.mark.parametrize(("dtype", "nodata"), [("i2", -9999), ("u1", 0), ("f4", -9999.9), ("f4", "nan")])
def test_nodata_and_tiles_that_are_left_out(file, dtype, nodata):
    tiles, tags = iter([np.ones((16, 16), dtype), None]), geotiff_tags(nodata=nodata)
    tifffile.imwrite(file, tiles, shape=(16, 32), dtype=dtype, tile=(16, 16), compression="zlib", extratags=tags)
    assert_same_bits(read_whole(opened(file))[0, 15:17], np.float32([1, np.nan]))
    assert_same_bits(read_whole(opened(file, decode=False))[0, 15:17], np.array([1, float(nodata)]).astype(dtype))


def test_lerc_s_masks(file):
    bands = np.stack([RASTER[:16, :16], RASTER[16:32, :16]])
    tile, tags = imagecodecs.lerc_encode(bands, masks=bands > 0.2, planar=True), {"planarconfig": "contig", **GREY}
    tifffile.imwrite(file, iter([tile]), shape=(16, 16, 2), dtype="f4", tile=(16, 16), compression="lerc", **tags)
    assert_same_bits(read_whole(opened(file)), np.moveaxis(np.where(bands > 0.2, bands, np.nan), 0, -1))


def test_gdal_s_scale_and_offset(file):
    def save(*items):
        xml = "".join(f'<Item sample="{band}" role="{role}">{number}</Item>' for band, role, number in items)
        tags = [(42112, "s", 0, f"<GDALMetadata>{xml}</GDALMetadata>")]
        tifffile.imwrite(file, np.uint16([[[2, 4]]]), planarconfig="contig", extratags=tags, **GREY)

    save((0, "scale", 0.5), (1, "scale", 0.5), (0, "offset", -3), (1, "offset", -3))
    assert read_whole(opened(file)).tolist() == [[[-2, -1]]]
    save((0, "scale", 0.5))
    with pytest.raises(errors.InvalidTensor, match='"decode": false'):
        opened(file)
    assert read_whole(opened(file, decode=False)).tolist() == [[[2, 4]]]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((20, 30), {"photometric": "miniswhite"}),
        ((20, 30), {"photometric": "palette", "colormap": RNG.integers(0, 2**16, (3, 256), np.uint16)}),
        ((3, 20, 30), {"photometric": "rgb", "planarconfig": "separate"}),
        ((20, 30, 4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        ((20, 30, 4), {"photometric": "separated"}),
    ],
)
def test_a_mode_gives_the_picture(file, shape, options):
    tifffile.imwrite(file, np.sort(RNG.integers(0, 256, shape, np.uint8)), **options)  # No colour is above its alpha.
    with Image.open(file) as image:
        assert_same_bits(read_whole(opened(file, mode="RGB")), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
def test_a_file_that_is_cut_short(file, options):
    pages = [Image.fromarray(page) for page in RNG.integers(0, 256, (3, 20, 32), np.uint8)]
    pages[0].save(whole := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:], **options)
    for length in range(8, whole.getbuffer().nbytes - 30, 97):
        file.write_bytes(whole.getvalue()[:length])
        with pytest.raises(errors.InvalidTensor, match=r"cut short|damaged"):
            read_whole(opened(file))


def test_a_strip_that_is_too_large(file):
    tifffile.imwrite(file, iter([b"x"]), shape=(60_000,) * 2, dtype="u1", compression="zlib", rowsperstrip=60_000)
    with pytest.raises(errors.LimitExceeded, match="one strip of it takes 3,600,000,000 bytes"):
        opened(file)


def test_a_jpeg_stream_that_is_larger_than_its_tile(file):
    tile = imagecodecs.jpeg8_encode(np.zeros((2000, 2000), np.uint8))
    tifffile.imwrite(file, iter([bytes(tile)]), shape=(16, 16), dtype="u1", tile=(16, 16), compression="jpeg")
    with pytest.raises(errors.InvalidTensor, match="larger than its tile"):
        read_whole(opened(file))


def raster(bench, name="a.tif", array=RASTER, **place):
    tifffile.imwrite(bench.root / name, array, extratags=geotiff_tags(**place))
    return {"uri": name}


def item(expr, uri="o.tif", **inputs):
    return {"expr": expr, "inputs": inputs, "outputs": [{"uri": uri, "overwrite": True}]}


def transform_of(file):
    """From column and row to x and y, less the corner that `geotiff_tags` has by default."""
    with tifffile.TiffFile(file) as tiff:
        if not (found := tiff.geotiff_metadata):
            return None
    assert found["ProjectedCSTypeGeoKey"] == 32633
    if "ModelTransformation" in found:
        (a, b, _, c), (d, e, _, f), *_ = found["ModelTransformation"]
    else:
        (a, height, _), (*_, c, f, _) = found["ModelPixelScale"], found["ModelTiepoint"]
        b, d, e = 0, 0, -height
    return a, b, c - 500_000, d, e, f - 4_100_000


def test_georeferencing_follows_the_result(bench):
    x, same = raster(bench), (10, 0, 0, 0, -10, 0)
    expected = {
        "stack([x, x - roll(x, shift=1, axis=0)])": same,
        "onnx.MaxPool(x[None, None], kernel_shape=[3, 3], pads=[1, 1, 1, 1])[0]": same,
        "x[3:, 2:9]": (10, 0, 20, 0, -10, -30),
        "x[::-1]": (10, 0, 0, 0, 10, -400),
        "permute_dims(x, axes=[1, 0])": (0, 10, 0, -10, 0, 0),
        "max(reshape(x, shape=[20, 2, 15, 4]), axis=[1, 3])": (40, 0, 0, 0, -20, 0),
        "roll(x, shift=5, axis=0)": None,
        "sort(x, axis=1)": None,
    }
    outputs = [{"uri": f"{number}.tif"} for number in range(len(expected))]
    bench.run({"expr": ", ".join(expected), "inputs": {"x": x}, "outputs": outputs})
    assert dict(zip(expected, (transform_of(bench.root / each["uri"]) for each in outputs), strict=True)) == expected
    bench.run(item("x[::2, ::2]", x=raster(bench, is_point=True)))
    assert transform_of(bench.root / "o.tif") == (20, 0, 0, 0, -20, 0)


def test_rasters_that_do_not_line_up(bench):
    x = raster(bench)
    for place, said in [({"left": 500_010.0}, "'x' has different"), ({"epsg": 32634}, "EPSG:32634")]:
        with pytest.raises(errors.ShapeMismatch, match=said):
            bench.submit(item("x + y", x=x, y=raster(bench, "b.tif", **place)))
    bench.run(item("y + x", x=x, y={"uri": "b.tif", "dims": None}))
    assert transform_of(bench.root / "o.tif") == (10, 0, 0, 0, -10, 0)
    bench.run(item("x[:, 1:] + y[:, :-1]", x=x, y=raster(bench, "b.tif", left=500_010.000001)))
    assert transform_of(bench.root / "o.tif") == (10, 0, 10, 0, -10, 0)


def test_a_stack_of_rasters(bench):
    for name, left in (("d1.tif", 500_000.0), ("d2.tif", 500_000.000001), ("e.tif", 500_010.0)):
        raster(bench, name, left=left)
    bench.run(item("max(x, axis=0)", x={"uri": "d*.tif", "stack": True}))
    assert transform_of(bench.root / "o.tif") == (10, 0, 0, 0, -10, 0)
    with pytest.raises(errors.ShapeMismatch, match=r"'e\.tif' has other coordinates"):
        bench.submit(item("max(x, axis=0)", x={"uri": "[de]*.tif", "stack": True}))


def test_an_input_that_is_replaced_keeps_its_georeferencing_through_a_retry(bench, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.setattr(publishing, "stage", stage)
        raise errors.Unavailable("not now")

    stage = publishing.stage
    monkeypatch.setattr(publishing, "stage", fail_once)
    monkeypatch.setattr(failures, "pause_after", lambda *_: 0)
    assert bench.finish(bench.submit(item("x[1:] * 2", "a.tif", x=raster(bench)))).state == "succeeded"
    assert_same_bits(tifffile.imread(bench.root / "a.tif"), RASTER[1:] * 2)
    assert transform_of(bench.root / "a.tif") == (10, 0, 0, 0, -10, -10)


def test_a_large_raster_streams_there_and_back(bench, monkeypatch):
    monkeypatch.setattr(pictures, "_LARGEST_CLASSIC_TIFF", 2**20)
    monkeypatch.setattr(pictures, "_PIECE_BYTES", 2**19)
    samples = RNG.integers(0, 9, (700, 900), np.uint16)
    request = item("x", x=raster(bench, array=samples, nodata=0))
    assert isinstance(bench.plan_of(request), StreamedPlan)
    bench.run(request)
    with tifffile.TiffFile(bench.root / "o.tif") as tiff:
        assert (tiff.is_bigtiff, tiff.pages.first.is_tiled, tiff.pages.first.tags[42113].value) == (True, True, "nan")
        assert_same_bits(tiff.asarray(), np.where(samples, samples, np.float32("nan")))


def test_what_a_tiff_output_holds(bench):
    cases = {"YX": [(5, 1)], "YXS": [(20, 30, 7), (2, 3, 4)], "SYX": [(7, 20, 30)], "YXQ": [(20, 30, 1)]}
    for axes, shape in ((axes, shape) for axes, shapes in cases.items() for shape in shapes):
        bench.run(item("x", x=bench.saved("x.npy", array := RNG.integers(0, 9, shape))))
        with tifffile.TiffFile(bench.root / "o.tif") as tiff:
            assert (tiff.series[0].axes, tiff.asarray().tolist()) == (axes, array.tolist())
    bench.run(item("x", "p.tiff", x={"uri": "o.tif"}))
    assert (bench.root / "p.tiff").read_bytes() == (bench.root / "o.tif").read_bytes()
    for shape in [(4,), (0, 2), (2, 2, 2, 3)]:
        with pytest.raises(errors.OutputMismatch, match="TIFF holds height x width"):
            bench.submit(item("x", x=bench.saved("x.npy", np.ones(shape))))
