"""The CF conventions for packed and missing values (sections 8.1 and 2.5.1), as xarray applies them to Zarr."""

import base64
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorops.ops.planning.regions import Box
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidRequest, InvalidTensor
from tensorops.schemas.tensors import Shape
from tensorops.schemas.values import NON_FINITE
from tensorops.service.jobs.streaming.sources import Source

DIMENSIONS = "_ARRAY_DIMENSIONS"
"""The attribute that has an array's dimension names in Zarr format 2."""

_MISSING = ("_FillValue", "missing_value")
_NUMBERS = ("scale_factor", "add_offset", *_MISSING)


def attributes_of(array: Any) -> dict[str, Any]:
    """A Zarr array's attributes. Format 2 has `_FillValue` as the array's fill value, and 3 has a float's in base64."""
    attributes = dict(array.attrs)
    for name in (name for name in _MISSING if isinstance(attributes.get(name), str)):
        attributes[name] = NON_FINITE.get(attributes[name], attributes[name])
    if array.metadata.zarr_format == 2 and array.fill_value is not None:
        attributes["_FillValue"] = array.fill_value
    elif isinstance(text := attributes.get("_FillValue"), str):
        try:
            (attributes["_FillValue"],) = struct.unpack("<d", base64.standard_b64decode(text))
        except (ValueError, struct.error):
            attributes["_FillValue"] = text
    return attributes


def unapplied(array: Any) -> list[str]:
    """The attributes that would change an array's values. In format 2, a fill value counts only beside dimensions."""
    attributes = attributes_of(array) if DIMENSIONS in array.attrs or array.metadata.zarr_format > 2 else array.attrs
    return [name for name in (*_NUMBERS, "_Unsigned") if name in attributes and not _is_nan(attributes[name])]


def _is_nan(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


def fill_value_of(attributes: Mapping[str, Any], dtype: DType) -> Any:
    """The `_FillValue` among an output's attributes, if there is one."""
    if (given := attributes.get("_FillValue")) is None:
        return None
    low, high = dtype.bounds
    if dtype.is_float and (type(given) in (int, float) or given in list(NON_FINITE)):
        with np.errstate(over="ignore"):
            return float(dtype.numpy.type(given))
    if type(given) not in (int, float, bool) or not low <= given <= high or given % 1:
        raise InvalidRequest(f"_FillValue must be a number that {dtype} can hold", ("outputs",))
    return dtype.numpy.type(given).item()


def to_store(attributes: Mapping[str, Any], dtype: DType, zarr_format: int) -> tuple[dict[str, Any], Any]:
    """The attributes and the fill value of a Zarr array for which `attributes_of` gives these."""
    fill, rest = fill_value_of(attributes, dtype), {k: v for k, v in attributes.items() if k != "_FillValue"}
    if fill is not None and zarr_format > 2:
        rest["_FillValue"] = base64.standard_b64encode(struct.pack("<d", fill)).decode() if dtype.is_float else fill
    return rest, fill


@dataclass(frozen=True)
class Decoded:
    """`raw * scale + offset`, with NaN for what is missing."""

    raw: Source
    seen_as: np.dtype[Any]
    """The raw values' dtype, with the sign that `_Unsigned` gives it."""
    dtype: DType
    missing: tuple[Any, ...]
    scale: float | None
    offset: float | None

    @property
    def shape(self) -> Shape:
        return self.raw.shape

    @property
    def block_shape(self) -> Shape | None:
        return self.raw.block_shape

    @property
    def fingerprint(self) -> str:
        return self.raw.fingerprint

    @np.errstate(all="ignore")
    def read(self, box: Box) -> Array:
        values = self.raw.read(box).view(self.seen_as).astype(self.dtype.numpy)
        for missing in self.missing:
            np.copyto(values, np.nan, where=values == missing)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def decoded(raw: Source, attributes: Mapping[str, Any]) -> Source:
    if raw.dtype is DType.BOOL:
        return raw
    stored = raw.dtype.numpy
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, str(attributes.get("_Unsigned"))), stored.kind)
    seen_as = np.dtype(f"{kind}{stored.itemsize}")
    scale, offset, fills, others = (_numbers(attributes, name) for name in _NUMBERS)
    if scale.size > 1 or offset.size > 1:
        raise InvalidTensor("its scale_factor and add_offset must each be one number")
    if seen_as != stored:
        fills = fills.astype(stored).view(seen_as)
    missing = tuple(number for number in (*fills, *others) if not np.isnan(number))
    if scale.size or offset.size:
        stays_whole = kind != "f" and scale.dtype.kind == "i" and not (offset.size or missing)
        dtype = DType.INT64 if stays_whole else DType.FLOAT64
    elif missing and kind != "f":
        dtype = DType.FLOAT32 if stored.itemsize <= 2 else DType.FLOAT64
    else:
        dtype = DType.BOOL if attributes.get("dtype") == "bool" else DType.of(seen_as)
    if dtype is raw.dtype and not (missing or scale.size or offset.size):
        return raw
    return Decoded(raw, seen_as, dtype, missing, *(each.item() if each.size else None for each in (scale, offset)))


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    given = attributes.get(name)
    listed = [] if given is None else given if type(given) is list else [given]
    if (
        not all(isinstance(each, int | float | np.number) for each in listed)
        or np.array(listed).dtype.kind not in "iuf"
    ):
        raise InvalidTensor(f"its attribute {name} is not a number")
    return np.array(listed)
