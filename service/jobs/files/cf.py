"""The CF conventions for packed values, missing ones and times (8.1, 2.5.1 and 4.4), as xarray applies them."""

import base64
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorops.ops.labels.axes import Coordinates
from tensorops.ops.labels.times import NANOSECONDS, Clock
from tensorops.ops.planning.regions import Box, whole
from tensorops.schemas import buffers
from tensorops.schemas.codecs.geotiff import CRS
from tensorops.schemas.codecs.variables import DESCRIPTIVE
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, OutputMismatch
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Shape
from tensorops.schemas.values import NON_FINITE
from tensorops.service.jobs.files.sources import InMemory, Source, pieces_of

DIMENSIONS = "_ARRAY_DIMENSIONS"
"""The attribute that has an array's dimension names in Zarr format 2."""

HAS_NO_CLOCK = "units converts the times or durations of an array that is decoded, and this has none"

_MISSING = ("_FillValue", "missing_value")
_PACKING = ("scale_factor", "add_offset")
_KEPT = (*DESCRIPTIVE, "units", "calendar", "dtype")
_NOT_A_TIME = np.iinfo(np.int64).min
_SPELLINGS = {  # Other units are not compared, since two spellings of one cannot be told from two units.
    "degrees": re.compile(r"deg(ree)?s?[_ ]?(n|north|e|east)?"),
    "m": re.compile(r"m|met(er|re)s?"),
    "km": re.compile(r"km|kilomet(er|re)s?"),
    "hPa": re.compile(r"hpa|mb|mbar|millibars?|hectopascals?"),
    "Pa": re.compile(r"pa|pascals?"),
}


def attributes_of(array: Any) -> dict[str, Any]:
    """A Zarr array's attributes. Format 2 has `_FillValue` as the array's fill value, and 3 has a float's in base64.

    Outside the conventions, a fill value is only what unwritten chunks hold: by default 0, which is not missing.
    """
    attributes = dict(array.attrs)
    is_conventional = DIMENSIONS in attributes or (array.fill_value and attributes.keys() & _PACKING)
    for name in (name for name in _MISSING if isinstance(attributes.get(name), str)):
        attributes[name] = NON_FINITE.get(attributes[name], attributes[name])
    if array.metadata.zarr_format == 2 and array.fill_value is not None and is_conventional:
        attributes["_FillValue"] = array.fill_value
    elif isinstance(text := attributes.get("_FillValue"), str):
        try:
            (attributes["_FillValue"],) = struct.unpack("<d", base64.standard_b64decode(text))
        except (ValueError, struct.error):
            attributes["_FillValue"] = text
    return attributes


def require_inert(attributes: Mapping[str, Any]) -> None:
    """Refuses an output's attributes if they would have xarray read other numbers, or fail to open its group."""
    for name, given in attributes.items():
        if name in (*_PACKING, "_Unsigned", "_Encoding") or (name, given) == ("dtype", "bool"):
            problem = "would have xarray decode values that are written as they were computed; drop it"
        elif name == DIMENSIONS:
            problem = "is written from dims; give that instead"
        elif name == "coordinates" and type(given) is not str:
            problem = "must be names with spaces between"
        elif name == "missing_value" and not all(type(each) in (int, float) for each in _listed(given)):
            problem = "must be a number, or a list of them"
        else:
            continue
        raise InvalidRequest(f"the attribute {name} {problem}", ("outputs",))


def require_none_masked(source: Source, attributes: Mapping[str, Any]) -> None:
    """Refuses a result that xarray would not read back, for the missing values that its attributes name."""
    named = [fill_value_of(attributes, source.dtype), *_listed(attributes.get("missing_value"))]
    missing = [each for each in named if each is not None and each == each]
    for part in map(source.read, pieces_of(source)) if missing else ():
        if np.isin(part, missing).any() or (source.dtype.is_integer and not _fits_float64(part)):
            raise OutputMismatch(
                "with _FillValue or missing_value in attrs, xarray would read some of its elements as NaN, or round "
                "them; drop the attribute, and compute NaN for what is missing"
            )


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
    clock: Clock | None = None
    """If it holds times or durations, the one that they are stored by. In int64 they have no room for NaT."""
    wanted: Clock | None = None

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
        raw = self.raw.read(box).view(self.seen_as)
        np.copyto(values := buffers.empty(raw.shape, self.dtype.numpy), raw, "unsafe")
        for missing in self.missing:
            np.copyto(values, np.nan, where=raw == missing)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        if self.clock is None:
            return values
        if self.dtype is DType.INT64:
            if (raw == _NOT_A_TIME).any():
                raise InvalidTensor(f'an input holds NaT; to read that as NaN, give it "units": "{self.clock.units}"')
            return values
        numbers = raw if self.scale is None and self.offset is None else values
        if self.wanted:
            return np.where(np.isnan(values), np.nan, self.clock.converted(numbers, self.wanted))
        if numbers.dtype.kind != "f" and not _fits_float64(numbers[~np.isnan(values)]):
            raise InvalidTensor(
                f"float64 would round some of the times in {quote(self.clock.units)}; "
                'give the input "units" with a nearer date or a longer unit'
            )
        return values


def decoded(raw: Source, attributes: Mapping[str, Any], units: str | None = None) -> tuple[Source, Clock | None]:
    """The values that xarray reads; but times and durations are float64, with NaN for NaT, and have a clock."""
    nominal = nominal_clock_of(attributes)
    clock = _clock_of(attributes) or (nominal if units else None)
    wanted = _wanted(units, clock)
    if raw.dtype is DType.BOOL:
        return raw, None
    stored = raw.dtype.numpy
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, str(attributes.get("_Unsigned"))), stored.kind)
    seen_as = np.dtype(f"{kind}{stored.itemsize}")
    scale, offset, fills, others = (_numbers(attributes, name) for name in (*_PACKING, *_MISSING))
    if scale.size > 1 or offset.size > 1:
        raise InvalidTensor(
            'its scale_factor and add_offset must each be one number; to use the stored values, say "decode": false'
        )
    if seen_as != stored:
        fills = fills.astype(stored).view(seen_as)
    missing = tuple(number for number in (*fills, *others) if not np.isnan(number))
    if clock:
        dtype = DType.FLOAT64
    elif attributes.get("dtype") == "bool":
        dtype, missing = DType.BOOL, ()
    elif kind == "f" and not missing and (fills.size or others.size):
        dtype = raw.dtype
    elif scale.size or offset.size:
        stays_whole = kind != "f" and scale.dtype.kind == "i" and not (offset.size or missing)
        is_float32 = scale.dtype == np.float32 and (
            not offset.size or (offset.dtype == np.float32 and (kind == "f" or stored.itemsize != 4))
        )
        dtype = DType.INT64 if stays_whole else DType.FLOAT32 if is_float32 else DType.FLOAT64
    elif missing and kind != "f":
        dtype = DType.FLOAT32 if stored.itemsize <= 2 else DType.FLOAT64
    else:
        dtype = DType.of(seen_as)
    may_hold_nat = seen_as == np.int64 and bool(clock or nominal)
    missing += (_NOT_A_TIME,) if may_hold_nat and dtype.is_float else ()
    if dtype is raw.dtype and not (missing or scale.size or offset.size or wanted or may_hold_nat):
        return raw, clock
    factor, shift = (each.item() if each.size and dtype is not DType.BOOL else None for each in (scale, offset))
    stored_by = clock or (nominal if dtype is DType.INT64 else None)
    return Decoded(raw, seen_as, dtype, missing, factor, shift, stored_by, wanted), wanted or clock


def nominal_clock_of(attributes: Mapping[str, Any]) -> Clock | None:
    """If its units are those of a duration. xarray takes it for one only if its attribute `dtype` says so too."""
    return Clock.of(units) if (units := str(attributes.get("units"))) in NANOSECONDS else None


def _clock_of(attributes: Mapping[str, Any]) -> Clock | None:
    if not (isinstance(units := attributes.get("units"), str) and " since " in units):
        return nominal_clock_of(attributes) if str(attributes.get("dtype")).startswith("timedelta64") else None
    try:
        return Clock.of(units, attributes.get("calendar"))
    except InvalidTensor as error:
        raise InvalidTensor(f'{error.detail}; to use the stored numbers, say "decode": false') from None


def _wanted(units: str | None, clock: Clock | None) -> Clock | None:
    if units is None:
        return None
    if clock is None:
        raise InvalidRequest(HAS_NO_CLOCK, ("units",))
    if ((wanted := Clock.of(units, clock.calendar)).epoch is None) != (clock.epoch is None):
        raise InvalidRequest(f"it is in {quote(clock.units)}, so units must be of that form", ("units",))
    return wanted


def coordinates_of(values: Array, attributes: dict[str, Any]) -> Coordinates:
    kept = {name: text for name in _KEPT if isinstance(text := attributes.get(name), str)}
    return _comparable(values, attributes)._replace(attributes=kept)


def encoded(coordinates: Coordinates) -> tuple[Array, dict[str, str]]:
    """The values and attributes that `coordinates_of` reads as these. Times are counted in the longest exact unit."""
    values, attributes = coordinates.values, dict(coordinates.attributes)
    if values.dtype.kind != "m":
        return values, attributes
    step, code = (1, "m8[ns]") if values.dtype == "m8[ns]" else (1000, "m8[us]")
    steps = values.astype(code).view(np.int64)
    if coordinates.units == "durations":
        if clock := nominal_clock_of(attributes):  # xarray may take them for plain numbers, so the unit must stay.
            whole, rest = np.divmod(steps, ratio := clock.tick // step)
            return steps / ratio if rest.any() else whole, attributes
        since, attributes["dtype"] = "", "timedelta64[ns]"
    else:
        since, calendar = " since 1970-01-01", attributes.setdefault("calendar", "proleptic_gregorian")
        steps = steps - (Clock.of(f"days{since}", calendar).epoch or 0) // step
    unit, ratio = next((unit, tick // step) for unit, tick in NANOSECONDS.items() if not (steps % (tick // step)).any())
    return steps // ratio, {**attributes, "units": unit + since}


def _comparable(values: Array, attributes: dict[str, Any]) -> Coordinates:
    """In a form that does not depend on how they were stored. None of them may be missing (CF, section 5)."""
    if values.dtype.kind == "M":
        return Coordinates(values - np.datetime64(0, "D"), "real dates")
    if values.dtype.kind == "m":
        return Coordinates(values, "durations")
    if values.dtype.kind not in "biuf":
        return Coordinates(
            np.array([each.decode(errors="replace") if type(each) is bytes else str(each) for each in values.tolist()])
        )
    packing = {name: attributes[name] for name in (*_PACKING, "_Unsigned") if name in attributes}
    values = decoded(InMemory(values.astype(values.dtype.newbyteorder("="))), packing)[0].read(whole(values.shape))
    with suppress(InvalidTensor, OverflowError):
        clock = _clock_of(attributes) or nominal_clock_of(attributes)
        # A time that was never written is NaN, or NetCDF's default fill value.
        if clock and (values.dtype.kind != "f" or (abs(values) < np.float64(2**63)).all()):
            return Coordinates(clock.elapsed(values), f"{clock.timeline} dates" if clock.timeline else "durations")
    units = str(attributes.get("units", "")).strip()
    spellings = (name for name, forms in _SPELLINGS.items() if forms.fullmatch(units.lower()))
    return Coordinates(values, next(spellings, units if " since " in units else None), attributes.get(CRS))


@np.errstate(invalid="ignore")
def _fits_float64(integers: Array) -> bool:
    return bool((integers.astype(np.float64).astype(integers.dtype) == integers).all())


def _listed(given: Any) -> list[Any]:
    return [] if given is None else given if type(given) is list else [given]


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    listed = _listed(attributes.get(name))
    if (
        not all(isinstance(each, int | float | np.number) for each in listed)
        or np.array(listed).dtype.kind not in "iuf"
    ):
        raise InvalidTensor(f'its attribute {name} is not a number; to use the stored values, say "decode": false')
    return np.array(listed)
