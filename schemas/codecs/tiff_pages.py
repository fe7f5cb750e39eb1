"""Finds the pages of a TIFF file that make one array, and checks that all of them are there."""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorops.schemas.codecs import geotiff
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.tensors import Shape

_MOST_PAGES = 2**20
_LAST_BASELINE_TAG = 532


class Page(NamedTuple):
    offsets: Sequence[int]
    """Of its tiles or strips."""
    lengths: Sequence[int]
    jpeg_tables: bytes | None = None


class Series(NamedTuple):
    shape: Shape
    axes: str
    """In tifffile's letters."""
    counts: Shape
    """The sizes of the axes that count pages, but for those of 1."""
    key_offset: int
    """Of the page whose tags stand for all."""
    pages: Sequence[Page]


def find_series(tiff: Any, selection: Selection) -> Series:
    _require_whole_directory(tiff)
    series = _chosen_series(tiff, selection)
    key, size = series.keyframe, tiff.filehandle.size
    if key.dtype is None or key.dtype.kind not in "biuf" or not key.size:
        raise InvalidTensor("it has no samples that are real numbers of a known type")
    sizes, own = ([size for size in shape if size != 1] for shape in (series.shape, key.shape))
    counts = sizes[: len(sizes) - len(own)]
    if sizes != [*counts, *own] or (count := math.prod(counts)) > _MOST_PAGES:
        raise InvalidTensor("the shape that its description gives is not that of its pages")
    if key.is_final and (start := series.dataoffset) is not None:  # Then only the first page need be listed.
        pages = [Page([start + number * key.nbytes], [key.nbytes]) for number in range(count)]
    else:
        pages = [Page(each.dataoffsets, each.databytecounts, each.jpegtables) for each in series if each is not None]
    # tifffile would read what is missing as zeros.
    segments = 1 if key.is_final else math.prod(key.chunked)
    if len(pages) < count or any(min(len(page.offsets), len(page.lengths)) < segments for page in pages):
        raise InvalidTensor("the TIFF file is damaged: it lacks some of its pages, tiles or strips")
    if (end := max(max(map(sum, zip(page.offsets, page.lengths, strict=False))) for page in pages)) > size:
        raise InvalidTensor(f"the TIFF file is cut short: it has {size:,} of {end:,} bytes")
    return Series(tuple(series.shape), series.axes, tuple(counts), key.offset, pages)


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
