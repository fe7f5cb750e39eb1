"""Where a TIFF's pixels lie on the earth (OGC GeoTIFF 1.1), and what GDAL's tags say about its values."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from xml.etree import ElementTree

import numpy as np

from tensorops.schemas.codecs.stored import Stored
from tensorops.schemas.dtypes import Array

PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, RPC = 33550, 33922, 34264, 50844
KEYS, DOUBLES, TEXT = 34735, 34736, 34737
GDAL_METADATA, GDAL_NODATA = 42112, 42113
TYPES = {**dict.fromkeys((PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, RPC, DOUBLES), "d"), KEYS: "H", TEXT: "s"}
"""The tags of georeferencing, each with its type as `struct` writes it."""

CRS = "_GeoTIFF_CRS"
"""The attribute of a coordinate that names its reference system."""

Tags: TypeAlias = Mapping[int, Any]

_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC_CRS, _PROJECTED_CRS = 1024, 1025, 2048, 3072
_GEOGRAPHIC, _PIXEL_IS_POINT, _USER_DEFINED = 2, 2, 32767


class Sampling(NamedTuple):
    """Element `i` of a result's axis is centred on the stored pixel `first + i * step`."""

    first: float
    step: float


def coordinate_of(tags: Tags, name: str, size: int) -> Stored:
    """The centres of the pixels along `x` or `y`. A skewed grid has only their numbers, in a system of its own."""
    axis, transform, system = "xy".index(name), _transform(tags), _system(tags)
    if transform is None or transform[0, 1] or transform[1, 0]:
        placement = [tags.get(TIEPOINTS), tags.get(RPC)] if transform is None else transform.tolist()
        start, step, system = 0.0, 1.0, f"the skewed grid {_digest([system, placement])}"
    else:
        start, step = transform[axis, 2], transform[axis, axis]

    def read(index: tuple[slice, ...]) -> Array:
        return start + step * (np.arange(*index[0].indices(size)) + _centre(tags))

    return Stored(np.dtype(np.float64), (size,), (size,), read, {CRS: system} if system else {}, [name])


def resampled(tags: Tags, x: Sampling, y: Sampling, *, is_transposed: bool) -> Tags:
    """The tags of a raster that was cut, flipped, thinned or transposed. Control points are not carried over to it."""
    centre = _centre(tags)
    across, down = (each.first + centre - centre * each.step for each in (x, y))
    to_stored = np.array([[x.step, 0, across], [0, y.step, down], [0, 0, 1]])
    to_stored = to_stored[:, [1, 0, 2]] if is_transposed else to_stored
    if (to_stored == np.eye(3)).all():
        return tags
    if (transform := _transform(tags)) is None:
        return {}
    (a, b, c), (d, e, f) = (transform[:, :, None] * to_stored).sum(axis=1).tolist()
    system = {code: tags[code] for code in (KEYS, DOUBLES, TEXT) if code in tags}
    if b == d == 0 and e < 0 < a:
        return {PIXEL_SCALE: (a, -e, 0.0), TIEPOINTS: (0.0, 0.0, 0.0, c, f, 0.0), **system}
    return {TRANSFORMATION: (a, b, 0.0, c, d, e, 0.0, f, *[0.0] * 7, 1.0), **system}


def nodata_of(text: str | None, dtype: np.dtype[Any]) -> Any:
    """The sample that stands for no data, if the dtype has it."""
    if not text:
        return None
    number = int(text) if text.lstrip("-").isdigit() else float(text.replace(",", "."))
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = dtype.type(number)
        return rounded if np.isinf(rounded) == np.isinf(float(number)) else None
    is_held = dtype.kind != "b" and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number % 1 == 0
    return dtype.type(number) if is_held else None


def packing_of(metadata: str | None, bands: int) -> dict[str, list[float]]:
    """The distinct scales and offsets of the bands, by CF's names, unless they change nothing."""
    items = [*ElementTree.fromstring(metadata).iter("Item")] if metadata else []
    packing = {}
    for role, name, neutral in (("scale", "scale_factor", 1.0), ("offset", "add_offset", 0.0)):
        by_band = {item.get("sample"): float(item.text or "") for item in items if item.get("role") == role}
        if (distinct := {*by_band.values(), *[neutral] * (len(by_band) < bands)}) != {neutral}:
            packing[name] = sorted(distinct)
    return packing


def _transform(tags: Tags) -> Array | None:
    """The 2 x 3 matrix from column, row and 1 to x and y."""
    if TIEPOINTS in tags and PIXEL_SCALE in tags and all(tags[PIXEL_SCALE][:2]):
        (column, row, _, x, y), (width, height) = tags[TIEPOINTS][:5], tags[PIXEL_SCALE][:2]
        height = abs(height)  # GDAL takes a negative one for a writer's slip.
        return np.array([[width, 0, x - column * width], [0, -height, y + row * height]])
    return np.reshape(tags[TRANSFORMATION], (4, 4))[:2, [0, 1, 3]] if TRANSFORMATION in tags else None


def _centre(tags: Tags) -> float:
    """Where the first pixel's centre is, in columns and rows."""
    return 0.0 if _keys(tags).get(_RASTER_TYPE) == _PIXEL_IS_POINT else 0.5


def _keys(tags: Tags) -> dict[int, Any]:
    directory = tags.get(KEYS, ())[4:]
    entries = zip(*(directory[field::4] for field in range(4)), strict=False)
    return {key: tags.get(code, ())[at : at + count] if code else at for key, code, count, at in entries if key}


def _system(tags: Tags) -> str | None:
    """A name for the coordinate reference system, which is the same for files that spell it with other words."""
    keys = {key: value for key, value in _keys(tags).items() if key != _RASTER_TYPE}
    code = keys.get(_GEOGRAPHIC_CRS if keys.get(_MODEL_TYPE) == _GEOGRAPHIC else _PROJECTED_CRS)
    if code not in (None, 0, _USER_DEFINED):
        return f"EPSG:{code}"
    numbers = {key: value for key, value in keys.items() if not isinstance(value, bytes)}
    return f"the custom system {_digest(numbers if DOUBLES in tags else keys)}" if keys else None


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
