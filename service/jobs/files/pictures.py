"""Writes a result as a TIFF or PNG file."""

import json
import math
from collections.abc import Collection, Iterator
from itertools import permutations, product
from typing import Any, BinaryIO

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.labels.dims import Dims, axes_of
from tensorops.schemas.codecs import geotiff
from tensorops.schemas.codecs.libraries import import_with_extra
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeUnsupported, LimitExceeded, OutputMismatch
from tensorops.schemas.limits import MIB
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import UNKNOWN, Shape, show
from tensorops.service.jobs.files.opening import Opened
from tensorops.service.jobs.files.sources import Source, read_whole

_TILE_SIDES = (256, 128, 64, 32, 16)  # TIFF needs multiples of 16.
_TILE_BYTES = 4 * MIB
_PIECE_BYTES = 16 * MIB
_LARGEST_CLASSIC_TIFF = 4 * 10**9  # Its offsets have 32 bits, and deflate can add a little.
_MOST_BANDS = 2**16 - 1
_LONGEST_PNG_SIDE = 10**6  # libpng's limit
_LARGEST_PNG = 256 * MIB  # It is encoded in one piece.


def require_suits_png(dtype: DType, shape: Shape, spec: OutputSpec) -> None:
    import_with_extra("imagecodecs", "PNG")
    if dtype not in (DType.UINT8, DType.UINT16, DType.BOOL):
        raise DTypeUnsupported(f"PNG holds uint8, uint16 or bool, got {dtype}; scale and cast it, or write a .tif")
    if len(shape) not in (2, 3) or 0 in shape or math.prod(shape[2:]) not in (1, 2, 3, 4, UNKNOWN):
        raise OutputMismatch(
            f"PNG holds height x width, with a last axis of 1 to 4 channels or none, got {show(shape)}"
        )
    if UNKNOWN not in shape and (max(shape) > _LONGEST_PNG_SIDE or math.prod(shape) * dtype.itemsize > _LARGEST_PNG):
        limits = f"{_LARGEST_PNG:,} bytes and {_LONGEST_PNG_SIDE:,} pixels a side"
        raise LimitExceeded(f"shape {show(shape)} is over the fixed limits for PNG of {limits}; write a .tif")


def write_png(file: BinaryIO, source: Source, spec: OutputSpec, metadata: Any) -> None:
    import imagecodecs

    pixels = read_whole(source)
    file.write(imagecodecs.png_encode(np.ascontiguousarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels)))


def require_suits_tiff(dtype: DType, shape: Shape, spec: OutputSpec) -> None:
    import_with_extra("tifffile", "TIFF")
    if len(shape) not in (2, 3) or 0 in shape:
        raise OutputMismatch(
            f"TIFF holds height x width, with a first or last axis of bands or none, got {show(shape)}"
        )


def describe_tiff(name: str, dims: Dims, inputs: Collection[Opened]) -> dict[str, Any]:
    """The georeferencing of an input on whose grid the result lies evenly, and which of its axes then has the bands."""
    for file in (file for file in inputs if file.georeferencing):
        grids = dict(filter(None, file.dimensions))
        for across, down in permutations(range(len(dims)), 2) if "x" in grids else ():
            x, y = (
                next((axis.spacing() for axis in axes_of(dims[at]) if axis.lies_on(along, grids[along])), None)
                for at, along in ((across, "x"), (down, "y"))
            )
            if x and y and abs(across - down) == 1:
                sampled = geotiff.Sampling(*x), geotiff.Sampling(*y)
                tags = geotiff.resampled(dict(file.georeferencing), *sampled, is_transposed=across < down)
                return {"tags": [*tags.items()], "is_planar": min(across, down) == 1}
    return {}


def write_tiff(file: BinaryIO, source: Source, spec: OutputSpec, metadata: Any) -> None:
    import tifffile

    shape, tags = source.shape, metadata.get("tags", ())
    is_planar = len(shape) == 3 and metadata.get("is_planar", shape[2] > 4 and shape[2] >= min(shape[:2]))
    bands, height, width = shape if is_planar else (math.prod(shape[2:]), *shape[:2])
    if bands > _MOST_BANDS:
        raise OutputMismatch(f"TIFF holds at most {_MOST_BANDS:,} bands, got {bands:,}")
    dtype = DType.UINT8 if source.dtype is DType.BOOL and bands > 1 else source.dtype  # GDAL would misread the bits.
    pixel_bytes = dtype.itemsize * (1 if is_planar else bands)
    side = next((side for side in _TILE_SIDES if side * side * pixel_bytes <= _TILE_BYTES), _TILE_SIDES[-1])
    tile = (min(side, -(-height // 16) * 16), min(side, -(-width // 16) * 16))
    tiles = _tiles(source, tile, max(_PIECE_BYTES // (math.prod(tile) * pixel_bytes), 1), is_planar)
    is_big = (height + tile[0]) * (width + tile[1]) * bands * dtype.itemsize > _LARGEST_CLASSIC_TIFF
    is_rgb = source.dtype in (DType.UINT8, DType.UINT16) and bands in (3, 4)
    extra_tags = [
        (code, geotiff.TYPES[code], len(value), bytes(value) if code == geotiff.TEXT else value) for code, value in tags
    ]
    with tifffile.TiffWriter(tifffile.FileHandle(file, name="tiff"), bigtiff=is_big) as tiff:
        tiff.write(
            (each.view(dtype.numpy) for each in tiles),
            shape=shape if bands > 1 else (height, width),
            dtype=dtype.numpy,
            photometric="rgb" if is_rgb else "minisblack",
            planarconfig=None if bands == 1 else "separate" if is_planar else "contig",
            # A raster's fourth band is more often infrared than alpha.
            extrasamples=["unspecified" if tags else "unassalpha"] if is_rgb and bands == 4 else None,
            tile=tile,
            compression="zlib",
            compressionargs={"level": 1},
            # By this, tifffile gives a single band its axis back.
            description=json.dumps({"shape": shape}) if bands == 1 and len(shape) == 3 else None,
            metadata=None,
            software=False,
            extratags=[*extra_tags, (geotiff.GDAL_NODATA, "s", 0, "nan")] if dtype.is_float else extra_tags,
            maxworkers=1,
        )


def _tiles(source: Source, tile: tuple[int, int], at_once: int, is_planar: bool) -> Iterator[Array]:
    """In the file's order. So many of a row are read at once."""
    planes = [(range(plane, plane + 1),) for plane in range(source.shape[0])] if is_planar else [()]
    (height, width, *samples), (rows, columns) = source.shape[is_planar:], tile
    for plane, top, left in product(planes, range(0, height, rows), range(0, width, at_once * columns)):
        check_cancelled()
        box = (range(top, min(top + rows, height)), range(left, min(left + at_once * columns, width)))
        part = source.read((*plane, *box, *map(range, samples))).reshape(*map(len, box), -1)
        yield from (part[:, start : start + columns] for start in range(0, len(box[1]), columns))
