"""TIFF, through tifffile, a tile or a strip at a time. Its samples have the axes that `tifffile.imread` gives them."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

import imagecodecs
import numpy as np
from tifffile import TiffFile
from tifffile.tifffile import jpeg_shape

from tensorops.schemas.codecs import geotiff
from tensorops.schemas.codecs.images import ORIENTATION, convert_colours, turn_upright
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.tensors import Shape

_T = TypeVar("_T")
# With these, tifffile would look for a data set's other files, or guess where pages lie.
_THIS_FILE_ALONE: dict[str, Any] = dict.fromkeys(("_multifile", "is_mmstack", "is_ndtiff", "is_scanimage"), False)
_MOST_PAGES = 2**20
_PLAIN_STRIP_BYTES = 256 * KIB
_REQUEST_BYTES = 4 * MIB
_LAST_BASELINE_TAG = 532
_MIN_IS_WHITE, _PALETTE, _YCBCR = 0, 3, 6
_JPEG, _LERC = 7, 34887
_COLOURS = {_MIN_IS_WHITE: "L", 1: "L", 2: "RGB", _PALETTE: "P", 5: "CMYK", _YCBCR: "RGB"}  # by photometric
_ALPHA = {(1,): "a", (2,): "A"}  # by the first extra sample, as Pillow spells premultiplied and straight


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    with TiffFile(file, name="tiff", offset=0, **_THIS_FILE_ALONE) as tiff:
        _require_whole_directory(tiff)
        series = _chosen_series(tiff, selection)
        samples, page = _Samples(series, limits), series.keyframe
        if selection.mode is None:
            yield _georeferenced(samples.as_stored(), series.axes if samples.shape == series.shape else "", page)
        else:
            picture = _picture(samples, selection.mode, limits)
            yield turn_upright(_georeferenced(picture, "YXS", page), page.tags.valueof(ORIENTATION))


def _require_whole_directory(tiff: Any) -> None:
    """tifffile passes over pages and tags that it cannot reach, and would follow a circle of pages for hours."""
    form, handle, pages = tiff.tiff, tiff.filehandle, tiff.pages
    if not pages:
        raise InvalidTensor("the TIFF file is cut short or damaged: it has no page")
    with suppress(IndexError):
        pages[min(handle.size // form.tagsize, _MOST_PAGES)]
        raise InvalidTensor(f"its pages form a circle, or are more than {_MOST_PAGES:,}")
    handle.seek(pages.next_page_offset)
    if handle.read(form.offsetsize) != bytes(form.offsetsize):
        raise InvalidTensor(f"the TIFF file is cut short or damaged after page {len(pages)}")
    handle.seek(pages.first.offset)
    (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
    for code, *_ in struct.iter_unpack(form.tagheaderformat, handle.read(count * form.tagsize)):
        matters = code <= _LAST_BASELINE_TAG or code in (*geotiff.TYPES, geotiff.GDAL_METADATA, geotiff.GDAL_NODATA)
        if matters and code not in pages.first.tags:
            raise InvalidTensor(f"the TIFF file is cut short or damaged: its tag {code} cannot be read")


def _chosen_series(tiff: Any, selection: Selection) -> Any:
    """Pages that are alike make one array, which has a number. Overviews are passed over, and a mask has a name."""
    every = [level for series in tiff.series for level in series.levels]
    full_size = [each for each in every if not each.keyframe.is_reduced] or every
    images = [each for each in full_size if not each.keyframe.is_mask] or full_size
    by_name = {str(number): each for number, each in enumerate(images)}
    if selection.array and (masks := [each for each in full_size if each.keyframe.is_mask]):
        by_name["mask"] = masks[0]
    return by_name[selection.choose_one([*by_name])]


class _Samples:
    """A series of pages. Its full shape is the axes that count pages, then plane, depth, row, column and sample."""

    def __init__(self, series: Any, limits: Limits) -> None:
        self.series, self.page = series, series.keyframe
        page = self.page
        if page.dtype is None or page.dtype.kind not in "biuf" or not page.size:
            raise InvalidTensor("it has no samples that are real numbers of a known type")
        self.dtype: np.dtype[Any] = page.dtype
        self.shape: Shape = tuple(series.shape)
        sizes, own = ([size for size in shape if size != 1] for shape in (self.shape, page.shape))
        leading = sizes[: len(sizes) - len(own)]
        if sizes != [*leading, *own]:
            raise InvalidTensor("the shape that its description gives is not that of its pages")
        check_shape(self.shape, limits)
        self.full_shape: Shape = (*leading, *page.shaped)
        *_, width, samples = page.shaped
        if page.is_final:  # Plain rows can be read in strips of any length.
            segment = (1, max(_PLAIN_STRIP_BYTES // (width * samples * self.dtype.itemsize), 1), width)
        else:
            segment = (
                (page.tiledepth, page.tilelength, page.tilewidth) if page.is_tiled else (1, page.rowsperstrip, width)
            )
        self.segment: Shape = (1, *segment, samples)
        what = f"one {'tile' if page.is_tiled else 'strip'} of it takes {{}} bytes"
        limits.enforce("max_result_bytes", math.prod(self.segment) * self.dtype.itemsize, what)
        self.counts = [-(-size // step) for size, step in zip(page.shaped, self.segment, strict=True)]
        self.nodata = geotiff.nodata_of(page.tags.valueof(geotiff.GDAL_NODATA), self.dtype)
        self._start = series.dataoffset if page.is_final else None
        self._require_in_file(math.prod(leading))

    def as_stored(self) -> Stored:
        def read(index: tuple[slice, ...]) -> Array:
            box = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
            return self.read(_respread(box, self.shape, self.full_shape, range(1))).reshape([*map(len, box)])

        attributes: dict[str, Any] = {} if self.nodata is None else {"_FillValue": self.nodata}
        attributes |= geotiff.packing_of(self.page.tags.valueof(geotiff.GDAL_METADATA), self.page.samplesperpixel)
        block = [*[1] * len(self.full_shape[:-5]), *map(min, self.segment, self.page.shaped)]
        return Stored(self.dtype, self.shape, _respread(block, self.full_shape, self.shape, 1), read, attributes)

    def read(self, box: Sequence[range]) -> Array:
        """A box of the full shape."""
        out, within = np.empty([*map(len, box)], self.dtype), box[-5:]
        steps = zip(within, self.segment, strict=True)
        cells = [*itertools.product(*(range(span.start // step, -(-span.stop // step)) for span, step in steps))]
        for place in np.ndindex(out.shape[:-5]) if out.size else ():
            page = _flat([span[at] for span, at in zip(box, place, strict=False)], self.full_shape[:-5])
            for cell, segment in self._segments(page, cells):
                target, source = [], []
                for span, at, step in zip(within, cell, self.segment, strict=True):
                    start, stop = max(span.start, at * step), min(span.stop, (at + 1) * step)
                    target.append(slice(start - span.start, stop - span.start))
                    source.append(slice(start - at * step, stop - at * step))
                out[(*place, *target)] = (self.nodata or 0) if segment is None else segment[None][tuple(source)]
        return out

    def _segments(self, number: int, cells: Sequence[Shape]) -> Iterator[tuple[Shape, Array | None]]:
        """Some tiles or strips of a page. One that a sparse file leaves out is `None`."""
        key, handle = self.page, self.series.parent.filehandle
        if key.is_final:
            start = self.series[number].dataoffsets[0] if self._start is None else self._start + number * key.nbytes
            (*_, height, width, samples), rows = key.shaped, self.segment[2]
            for cell in cells:
                row, shape = cell[2] * rows, (1, min(rows, height - cell[2] * rows), width, samples)
                handle.seek(start + _flat((*cell[:2], row, 0, 0), key.shaped) * self.dtype.itemsize)
                content = handle.read(math.prod(shape) * self.dtype.itemsize)
                yield cell, np.frombuffer(content, self.dtype.newbyteorder(key.parent.byteorder)).reshape(shape)
            return
        page, by_index = self.series[number], {_flat(cell, self.counts): cell for cell in cells}
        offsets, lengths = ([listed[index] for index in by_index] for listed in (page.dataoffsets, page.databytecounts))
        most_pixels = max(math.prod(self.segment[2:4]), MIB)  # Some writers pad a small one.
        for content, index in handle.read_segments(offsets, lengths, indices=[*by_index], buffersize=_REQUEST_BYTES):
            # A JPEG stream is decoded at the size that it states itself.
            if content and key.compression == _JPEG and math.prod(jpeg_shape(content)[1:3]) > most_pixels:
                raise InvalidTensor("the TIFF file is damaged: a JPEG stream in it is larger than its tile or strip")
            segment = key.decode(content, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
            if content and key.compression == _LERC and self.dtype.kind == "f":
                segment = _with_lerc_nans(segment, content)
            yield by_index[index], segment

    def _require_in_file(self, count: int) -> None:
        """tifffile would read what is missing as zeros."""
        ends, segments = [], 1 if self.page.is_final else math.prod(self.counts)
        if self._start is not None:
            ends.append(self._start + count * self.page.nbytes)
        for number in range(count) if self._start is None else ():
            page = self.series[number] if number < len(self.series) else None
            if page is None or min(len(page.dataoffsets), len(page.databytecounts)) < segments:
                raise InvalidTensor(f"the TIFF file is damaged: page {number + 1} is missing, or some of its parts")
            ends.append(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))))
        if (end := max(ends)) > (size := self.series.parent.filehandle.size):
            raise InvalidTensor(f"the TIFF file is cut short: it has {size:,} of {end:,} bytes")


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
