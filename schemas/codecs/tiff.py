"""TIFF, through tifffile, a tile or a strip at a time. Its samples have the axes that `tifffile.imread` gives them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

import imagecodecs
import numpy as np
from tifffile import TiffFile, TiffPage
from tifffile.tifffile import jpeg_shape

from tensorops.schemas.codecs import geotiff
from tensorops.schemas.codecs.images import ORIENTATION, convert_colours, turn_upright
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.codecs.tiff_pages import Page, Series, find_series
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.tensors import Shape

_T = TypeVar("_T")
# With these, tifffile would look for a data set's other files, or guess where pages lie.
_THIS_FILE_ALONE: dict[str, Any] = dict.fromkeys(("_multifile", "is_mmstack", "is_ndtiff", "is_scanimage"), False)
_PLAIN_STRIP_BYTES = 256 * KIB
_REQUEST_BYTES = 4 * MIB
_MIN_IS_WHITE, _PALETTE, _YCBCR = 0, 3, 6
_JPEG, _LERC = 7, 34887
_COLOURS = {_MIN_IS_WHITE: "L", 1: "L", 2: "RGB", _PALETTE: "P", 5: "CMYK", _YCBCR: "RGB"}  # by photometric
_ALPHA = {(1,): "a", (2,): "A"}  # by the first extra sample, as Pillow spells premultiplied and straight


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    with TiffFile(file, name="tiff", offset=0, **_THIS_FILE_ALONE) as tiff:
        series = selection.directory or find_series(tiff, selection)
        check_shape(series.shape, limits)
        tiff.filehandle.seek(series.key_offset)
        page = tiff.pages.first if series.key_offset == tiff.pages.first.offset else TiffPage(tiff, 1)
        samples = _Samples(series, page, limits)
        if selection.mode is None:
            stored = _georeferenced(samples.as_stored(), series.axes, page)
        else:
            picture = _georeferenced(_picture(samples, selection.mode, limits), "YXS", page)
            stored = turn_upright(picture, page.tags.valueof(ORIENTATION))
        yield stored._replace(directory=series)


class _Samples:
    """Its full shape is the axes that count pages, and then plane, depth, row, column and sample."""

    def __init__(self, series: Series, page: Any, limits: Limits) -> None:
        self.page, self.shape, self._pages = page, series.shape, series.pages
        self.dtype: np.dtype[Any] = page.dtype
        self.full_shape: Shape = (*series.counts, *page.shaped)
        *_, width, samples = page.shaped
        if page.is_final:  # Plain rows can be read in strips of any length.
            segment = (1, max(_PLAIN_STRIP_BYTES // (width * samples * self.dtype.itemsize), 1), width)
        elif page.is_tiled:
            segment = (page.tiledepth, page.tilelength, page.tilewidth)
        else:
            segment = (1, page.rowsperstrip, width)
        self.segment: Shape = (1, *segment, samples)
        what = f"one {'tile' if page.is_tiled else 'strip'} of it takes {{}} bytes"
        limits.enforce("max_result_bytes", math.prod(self.segment) * self.dtype.itemsize, what)
        self._grid = [-(-size // step) for size, step in zip(page.shaped, self.segment, strict=True)]
        self._nodata = geotiff.nodata_of(page.tags.valueof(geotiff.GDAL_NODATA), self.dtype)

    def as_stored(self) -> Stored:
        def read(index: tuple[slice, ...]) -> Array:
            box = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
            return self.read(_respread(box, self.shape, self.full_shape, range(1))).reshape([*map(len, box)])

        attributes: dict[str, Any] = {} if self._nodata is None else {"_FillValue": self._nodata}
        attributes |= geotiff.packing_of(self.page.tags.valueof(geotiff.GDAL_METADATA), self.page.samplesperpixel)
        block = [*[1] * len(self.full_shape[:-5]), *map(min, self.segment, self.page.shaped)]
        return Stored(self.dtype, self.shape, _respread(block, self.full_shape, self.shape, 1), read, attributes)

    def read(self, box: Sequence[range]) -> Array:
        """A box of the full shape."""
        out, within = np.empty([*map(len, box)], self.dtype), box[-5:]
        steps = zip(within, self.segment, strict=True)
        cells = [*itertools.product(*(range(span.start // step, -(-span.stop // step)) for span, step in steps))]
        read_segments = self._plain_strips if self.page.is_final else self._decoded_segments
        for place in np.ndindex(out.shape[:-5]) if out.size else ():
            number = _flat([span[at] for span, at in zip(box, place, strict=False)], self.full_shape[:-5])
            for cell, segment in read_segments(self._pages[number], cells):
                target, source = [], []
                for span, at, step in zip(within, cell, self.segment, strict=True):
                    start, stop = max(span.start, at * step), min(span.stop, (at + 1) * step)
                    target.append(slice(start - span.start, stop - span.start))
                    source.append(slice(start - at * step, stop - at * step))
                out[(*place, *target)] = (self._nodata or 0) if segment is None else segment[None][tuple(source)]
        return out

    def _plain_strips(self, page: Page, cells: Sequence[Shape]) -> Iterator[tuple[Shape, Array | None]]:
        tiff, rows, (*_, height, width, samples) = self.page.parent, self.segment[2], self.page.shaped
        for plane, depth, strip, *rest in cells:
            start = _flat((plane, depth, strip * rows, 0, 0), self.page.shaped)
            shape = (1, min(rows, height - strip * rows), width, samples)
            tiff.filehandle.seek(page.offsets[0] + start * self.dtype.itemsize)
            content = tiff.filehandle.read(math.prod(shape) * self.dtype.itemsize)
            values = np.frombuffer(content, self.dtype.newbyteorder(tiff.byteorder))
            yield (plane, depth, strip, *rest), values.reshape(shape)

    def _decoded_segments(self, page: Page, cells: Sequence[Shape]) -> Iterator[tuple[Shape, Array | None]]:
        """A tile or strip that a sparse file leaves out is `None`."""
        key, by_index = self.page, {_flat(cell, self._grid): cell for cell in cells}
        offsets, lengths = ([listed[index] for index in by_index] for listed in (page.offsets, page.lengths))
        most_pixels = max(math.prod(self.segment[2:4]), MIB)  # Some writers pad a small one.
        found = key.parent.filehandle.read_segments(offsets, lengths, indices=[*by_index], buffersize=_REQUEST_BYTES)
        for content, index in found:
            # A JPEG stream is decoded at the size that it states itself.
            if content and key.compression == _JPEG and math.prod(jpeg_shape(content)[1:3]) > most_pixels:
                raise InvalidTensor("the TIFF file is damaged: a JPEG stream in it is larger than its tile or strip")
            segment = key.decode(content, index, jpegtables=page.jpeg_tables, jpegheader=key.jpegheader)[0]
            if content and key.compression == _LERC and self.dtype.kind == "f":
                segment = _with_lerc_nans(segment, content)
            yield by_index[index], segment


def _with_lerc_nans(segment: Array, content: bytes) -> Array:
    """LERC keeps NaN in masks, which tifffile passes over. If each band has its own, the bands come first."""
    values, masks = imagecodecs.lerc_decode(content, masks=True)
    if masks is None:
        return segment
    if masks.ndim == 3:
        segment = np.moveaxis(values, 0, -1)[None]
    return np.where(np.moveaxis(masks.reshape(-1, *segment.shape[:-1]), 0, -1), segment, np.nan)


def _picture(samples: _Samples, mode: str, limits: Limits) -> Stored:
    """Height x width x channels, as from a PNG file."""
    page, (*leading, planes, depth, height, width, interleaved) = samples.page, samples.full_shape
    colours, bits = _COLOURS.get(page.photometric, ""), page.bitspersample
    if leading or depth > 1:
        raise InvalidTensor(f"mode converts one image, and it has {math.prod(leading) * depth:,}; drop mode")
    is_known = colours and (page.photometric != _YCBCR or (page.compression == _JPEG and planes == 1))
    if not is_known or samples.dtype.kind not in "bu" or not isinstance(bits, int):
        raise InvalidTensor("mode converts grey, palette, RGB and CMYK samples that are unsigned integers; drop mode")
    colours += _ALPHA.get(tuple(page.extrasamples[:1]), "") if colours in ("L", "RGB") else ""
    if colours[0] == "L" and page.samplesperpixel > len(colours):
        raise InvalidTensor(f"mode converts colours, and it has {page.samplesperpixel} bands of none; drop mode")
    block = (min(samples.segment[2], height), min(samples.segment[3], width), len(mode))
    limits.enforce("max_result_bytes", 4 * block[0] * block[1], "one part of it takes up to {} bytes as colours")

    def read(index: tuple[slice, ...]) -> Array:
        rows, columns = range(height)[index[0]], range(width)[index[1]]
        part = samples.read([range(planes), range(1), rows, columns, range(interleaved)])
        pixels = np.moveaxis(part, 0, -1).reshape(len(rows), len(columns), -1)[..., : len(colours)]
        pixels = pixels.astype(f"u{pixels.itemsize}")
        if page.photometric == _PALETTE:
            return convert_colours(page.colormap.T[pixels[..., 0]], "RGB", mode, 16)[..., index[2]]
        if page.photometric == _MIN_IS_WHITE:
            pixels[..., 0] = 2**bits - 1 - pixels[..., 0]
        return convert_colours(pixels, colours, mode, bits)[..., index[2]]

    return Stored(np.dtype(np.uint8), (height, width, len(mode)), block, read)


def _georeferenced(stored: Stored, axes: str, page: Any) -> Stored:
    """If it has a place on the earth, its axes are named as rioxarray names them."""
    tags = {code: _tag_value(page, code) for code in geotiff.TYPES if code in page.tags}
    if not (tags.keys() & {geotiff.TIEPOINTS, geotiff.TRANSFORMATION, geotiff.RPC} and "YX" in axes):
        return stored
    names = [{"Y": "y", "X": "x"}.get(axis, "band" if len(axes) == 3 else None) for axis in axes]
    sizes = {"y": page.imagelength, "x": page.imagewidth}
    return stored._replace(
        dimensions=names,
        coordinate=lambda name: geotiff.coordinate_of(tags, name, sizes[name]) if name in sizes else None,
        georeferencing=tuple(tags.items()),
    )


def _tag_value(page: Any, code: int) -> bytes | tuple[float, ...]:
    """Text is as it is stored, since keys point into its bytes."""
    tag = page.tags[code]
    return bytes(tag.astuple()[3]) if code == geotiff.TEXT else tuple(np.ravel(tag.value).tolist())


def _respread(values: Sequence[_T], shape: Shape, other: Shape, default: _T) -> tuple[_T, ...]:
    """One value for each axis of a shape, put on the axes of another that differs only in axes of size 1."""
    kept = (value for value, size in zip(values, shape, strict=True) if size != 1)
    return tuple(default if size == 1 else next(kept) for size in other)


def _flat(position: Sequence[int], shape: Sequence[int]) -> int:
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(position))
