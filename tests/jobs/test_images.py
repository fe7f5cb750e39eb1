"""PNG, JPEG and WebP as inputs, and PNG as an output."""

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.ops.engine import Prepared
from tensorops.schemas.codecs import tensor_files
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.limits import Limits
from tensorops.service.jobs.files.library_arrays import read_content
from tensorops.service.jobs.items.plans import StreamedPlan

RNG = np.random.default_rng(0)
PHOTO = Image.fromarray(RNG.integers(0, 256, (24, 37, 4), np.uint8))


def read(content, mode=None):
    form = tensor_files.require_format(content, tensor_files.FORMATS)
    return read_content(form, content, Selection(mode=mode), Limits())


def encoded(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def as_pillow_shows(content, mode):
    with Image.open(io.BytesIO(content)) as image:
        return np.atleast_3d(ImageOps.exif_transpose(image).convert(mode))


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


@pytest.mark.parametrize(
    ("form", "stored", "options", "given"),
    [
        *(("PNG", mode, {}, mode) for mode in ("L", "LA", "RGB", "RGBA")),
        ("PNG", "1", {}, "L"),
        ("PNG", "P", {}, "RGBA"),
        *(("JPEG", mode, {}, mode) for mode in ("L", "RGB", "CMYK")),
        ("JPEG", "RGB", {"progressive": True}, "RGB"),
        ("JPEG", "RGB", {"keep_rgb": True}, "RGB"),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}, "RGB"),
        ("WEBP", "RGB", {}, "RGB"),
        ("WEBP", "RGBA", {"lossless": True}, "RGBA"),
    ],
)
def test_an_image_is_what_pillow_shows(form, stored, options, given):
    content = encoded(PHOTO.convert(stored), form, **options)
    for mode in (None, "L", "LA", "RGB", "RGBA"):
        assert_same_bits(read(content, mode), as_pillow_shows(content, mode or given))


def test_a_palette_of_few_bits_and_a_transparent_colour():
    content = encoded(PHOTO.convert("RGB").quantize(4), "PNG", bits=2)
    assert_same_bits(read(content), as_pillow_shows(content, "RGB"))
    content = encoded(Image.fromarray(np.uint8([[7, 8]])), "PNG", transparency=7)
    assert (read(content).tolist(), read(content, "LA").tolist()) == ([[[7], [8]]], [[[7, 0], [8, 255]]])


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_every_orientation(form):
    for orientation in range(1, 9):
        content = encoded(PHOTO.convert("RGB"), form, exif=exif(orientation))
        assert_same_bits(read(content, "RGB"), as_pillow_shows(content, "RGB"))


def test_exif_after_a_png_s_pixels_and_exif_that_is_nonsense():
    plain = encoded(PHOTO, "PNG")
    for tags, turns in ((exif(6).tobytes()[6:], -1), (b"nonsense", 0)):
        assert_same_bits(read(plain[:-12] + png_chunk(b"eXIf", tags) + plain[-12:]), np.rot90(PHOTO, turns))


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_16_bits_are_kept_or_scaled(mode):
    pixels = RNG.integers(0, 2**16, (5, 6, len(mode)), np.uint16)
    content = imagecodecs.png_encode(pixels)
    assert_same_bits(read(content), pixels)
    assert_same_bits(read(content, mode), (pixels // 256).astype(np.uint8))


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
def test_a_file_that_is_cut_short(form):
    content = encoded(PHOTO.convert("RGB"), form)
    for length in (20, len(content) // 2, len(content) - 30):
        with pytest.raises(errors.InvalidTensor, match="cut short"):
            read(content[:length])


@pytest.mark.parametrize("form", ["PNG", "WEBP"])
def test_an_animation(form):
    with pytest.raises(errors.InvalidTensor, match="animation of 2 frames"):
        read(encoded(PHOTO, form, save_all=True, append_images=[PHOTO.rotate(90)]))


def test_too_many_pixels_are_refused_from_the_header():
    png, jpeg = (encoded(PHOTO.convert("L"), form) for form in ("PNG", "JPEG"))
    png = png[:8] + png_chunk(b"IHDR", struct.pack(">II", 60_000, 50_000) + png[24:29]) + png[33:]
    for content in (png, jpeg.replace(struct.pack(">HH", 24, 37), struct.pack(">HH", 50_000, 60_000), 1)):
        with pytest.raises(errors.LimitExceeded, match="60,000 x 50,000 pixels"):
            read(content)


@pytest.mark.parametrize(("side", "plan"), [(200, Prepared), (900, StreamedPlan)])
def test_an_image_is_decoded_once(bench, monkeypatch, side, plan):
    pixels, decode, calls = RNG.integers(0, 256, (side, side, 3), np.uint8), imagecodecs.png_decode, []
    (bench.root / "a.png").write_bytes(imagecodecs.png_encode(pixels, 0))
    monkeypatch.setattr(imagecodecs, "png_decode", lambda content: calls.append(1) or decode(content))
    item = {"expr": "max(x) - x", "inputs": {"x": {"uri": "a.png"}}, "outputs": [{"uri": "o.png"}]}
    assert isinstance(bench.plan_of(item), plan)
    bench.run(item)
    assert len(calls) == 1
    assert_same_bits(as_pillow_shows((bench.root / "o.png").read_bytes(), "RGB"), 255 - pixels)


def test_what_a_png_output_holds(bench):
    def write(array):
        return {"expr": "x", "inputs": {"x": bench.saved("x.npy", array)}, "outputs": [output]}

    output = {"uri": "o.PNG", "overwrite": True}
    for shape, dtype in [((3, 5), "u1"), ((3, 5, 1), "u2"), ((1, 1, 2), "u1"), ((3, 1), "u1"), ((3, 5, 4), "u2")]:
        bench.run(write(pixels := RNG.integers(0, np.iinfo(dtype).max, shape, dtype)))
        assert_same_bits(read((bench.root / "o.PNG").read_bytes()), np.atleast_3d(pixels))
    bench.run(write([[True, False]]))
    assert read((bench.root / "o.PNG").read_bytes()).tolist() == [[[255], [0]]]
    with pytest.raises(errors.DTypeUnsupported, match="got float64"):
        bench.submit(write(np.ones((2, 2))))
    for shape in [(4,), (3, 8, 8), (0, 2), (1, 2, 2, 3)]:
        with pytest.raises(errors.OutputMismatch, match="PNG holds height x width"):
            bench.submit(write(np.ones(shape, np.uint8)))


@pytest.mark.parametrize(("uri", "library"), [("o.png", "imagecodecs"), ("o.tif", "tifffile")])
def test_an_output_without_the_extra(bench, monkeypatch, uri, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(errors.InvalidRequest, match=r'pip install ".\[formats\]"'):
        bench.submit({"expr": "x", "inputs": {"x": [[True]]}, "outputs": [{"uri": uri}]})
