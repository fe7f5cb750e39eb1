"""Times and durations as numbers: their units (CF conventions, section 4.4), and which results are still such."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from math import gcd
from typing import NamedTuple

import numpy as np

from tensorops.ops.ir.primitives import VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.messages import listing, quote

_SECOND = 10**9
NANOSECONDS = {
    "days": 86400 * _SECOND,
    "hours": 3600 * _SECOND,
    "minutes": 60 * _SECOND,
    "seconds": _SECOND,
    "milliseconds": 10**6,
    "microseconds": 10**3,
    "nanoseconds": 1,
}
_ABBREVIATIONS = {"d": "days", "h": "hours", "hr": "hours", "min": "minutes", "s": "seconds", "sec": "seconds"}
_DATE = re.compile(
    r"(-?\d{1,6})(?:-(\d\d?)(?:-(\d\d?))?)?(?:[ T]+(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.(\d*))?)?)?)?"
    r" *(?:Z|UTC|GMT)? *(?:([+-])(\d\d?)(?::?(\d\d))?)?",
    re.ASCII,
)
_REAL = ("standard", "proleptic_gregorian", "julian")  # They name the same days in different ways.
_CALENDARS = {name: name for name in (*_REAL, "noleap", "all_leap", "360_day")} | {
    "gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}


class Clock(NamedTuple):
    """What the numbers of an array of times, or of durations, stand for."""

    units: str
    tick: int
    """In nanoseconds."""
    epoch: int | None = None
    """In nanoseconds since 1970. Durations have none."""
    calendar: str | None = None

    @classmethod
    def of(cls, units: str, calendar: object = None) -> "Clock":
        word, since, date = (part.strip() for part in units.partition(" since "))
        unit = _ABBREVIATIONS.get(word.lower(), f"{word.lower().removesuffix('s')}s")
        tick = NANOSECONDS.get(unit)
        if tick and not since:
            return cls(unit, tick)
        if not (tick and (parts := _DATE.fullmatch(date))):
            raise InvalidTensor(f"{quote(units)} are not units of time such as 'hours' or 'days since 2000-01-31'")
        if not (known := _CALENDARS.get(str(calendar or "standard").lower())):
            raise InvalidTensor(f"the calendar {quote(calendar)} is none of {listing(_CALENDARS, 'or')}")
        year, month, day = (int(part or 1) for part in parts.group(1, 2, 3))
        hour, minute, second, zone_hours, zone_minutes = (int(part or 0) for part in parts.group(4, 5, 6, 9, 10))
        days = _day_number(year, month, day, known)
        if not (1 <= month <= 12 and day and days < _day_number(year + month // 12, month % 12 + 1, 1, known)):
            raise InvalidTensor(f"the date in {quote(units)} is not in the calendar {known}")
        zone = (zone_hours * 60 + zone_minutes) * (-1 if parts[8] == "-" else 1)
        seconds = ((days * 24 + hour) * 60 + minute - zone) * 60 + second
        return cls(f"{unit} since {date}", tick, seconds * _SECOND + int((parts[7] or "").ljust(9, "0")[:9]), known)

    @property
    def timeline(self) -> str | None:
        """Times on different ones cannot be compared."""
        return "real" if self.calendar in _REAL else self.calendar

    @property
    def unit(self) -> str:
        return self.units.partition(" ")[0]

    def agrees_with(self, other: "Clock") -> bool:
        """Whether their numbers can be used together as they are."""
        is_either_a_duration = self.epoch is None or other.epoch is None
        has_same_start = (self.epoch, self.timeline) == (other.epoch, other.timeline)
        return self.tick == other.tick and (is_either_a_duration or has_same_start)

    def converted(self, numbers: Array, to: "Clock") -> Array:
        """As float64. Integers are moved to the new epoch before anything is rounded."""
        whole, rest = divmod((self.epoch or 0) - (to.epoch or 0), self.tick)
        common, moved = gcd(self.tick, to.tick), numbers.astype(np.float64) + whole
        if numbers.dtype.kind in "iu" and abs(whole) < 2**63:
            moved = np.where(abs(moved) < 2**62, numbers.astype(np.int64) + whole, moved)
        return np.asarray((moved * (self.tick // common) + rest / common) / (to.tick // common))

    @np.errstate(invalid="ignore")
    def elapsed(self, numbers: Array) -> Array:
        """As timedelta64, and for times since 1970. Unless the tick is finer, that is to the nearest microsecond."""
        step, code = (1, "m8[ns]") if self.tick == 1 else (1000, "m8[us]")
        whole = np.floor(numbers) if numbers.dtype.kind == "f" else numbers
        fraction = np.rint((numbers - whole).astype(np.float64) * (self.tick // step)).astype(np.int64)
        return np.asarray(whole.astype(np.int64) * (self.tick // step) + fraction + (self.epoch or 0) // step, code)


def _day_number(year: int, month: int, day: int, calendar: str) -> int:
    """Days since 1970. Years are counted from March, which puts a leap day at the end of one."""
    if calendar == "360_day":
        return (year - 1970) * 360 + (month - 1) * 30 + day - 1
    years, months = divmod(year * 12 + month - 3, 12)
    days = 365 * (years - 1969) + (153 * months + 2) // 5 + day - 307
    if calendar not in _REAL:
        return days + (years - 1969) * (calendar == "all_leap")
    is_julian = calendar == "julian" or (calendar == "standard" and (year, month, day) < (1582, 10, 15))
    return days + years // 4 - (479 if is_julian else years // 100 - years // 400 + 477)


class Kind(Enum):
    TIME = auto()
    DURATION = auto()
    DERIVED = auto()
    """Computed from those in another way, as a mean or a rate is."""


class Measure(NamedTuple):
    """What a value's numbers are, and which input's clock they go by."""

    kind: Kind | None
    """`None` for plain numbers whose units are those of a duration."""
    clock: Clock
    source: str

    @property
    def units(self) -> str | None:
        return self.clock.units if self.kind in (Kind.TIME, Kind.DURATION) else None


_MOVES = {*VIEWS, Structural.GUARD, Structural.GATHER, Structural.SORT}
_FINDS = {Structural.ARG_REDUCE, Structural.ARGSORT, Structural.TOP_K, Structural.SEARCHSORTED}
_PICKS = {Elementwise.SELECT, Structural.CONCAT, "maximum", "minimum", "replace"}  # a primitive, or its `how`


def measure_of(value: Value, operands: Sequence[Measure | None]) -> Measure | None:
    """Raises `InvalidTensor` if it combines numbers that go by different clocks."""
    if value.primitive in _MOVES:
        return operands[0]
    operands = operands[::2] if value.primitive is Structural.SCATTER else operands
    if not (found := [*filter(None, operands)]):
        return None
    first = max(found, key=lambda measure: (measure.clock.epoch is not None, -measure.clock.tick))
    for other in found:
        _require_agreement(first, other)
    if value.dtype is DType.BOOL or value.primitive in _FINDS:
        return None
    kind = _kind_of(value, [measure.kind if measure else None for measure in operands])
    return Measure(kind, Clock.of(first.clock.unit) if kind is Kind.DURATION else first.clock, first.source)


def _kind_of(value: Value, operands: Sequence[Kind | None]) -> Kind | None:
    step, found = value.params.get("how", value.primitive), {*filter(None, operands)}
    if not found:
        return None
    if Kind.DERIVED in found or value.dtype is not DType.FLOAT64:
        return Kind.DERIVED
    if value.primitive in (Elementwise.ADD, Elementwise.SUBTRACT):
        a, b = (int(kind is Kind.TIME) for kind in operands)
        return {0: Kind.DURATION, 1: Kind.TIME}.get(a + b if step is Elementwise.ADD else a - b, Kind.DERIVED)
    if found == {Kind.DURATION} and step in ("add", Elementwise.NEGATIVE, Elementwise.ABSOLUTE):
        return Kind.DURATION
    return found.pop() if step in _PICKS and len(found) == 1 else Kind.DERIVED


def _require_agreement(first: Measure, second: Measure) -> None:
    a, b, both = first.clock, second.clock, f"{quote(first.source)} and {quote(second.source)}"
    if b.timeline not in (None, a.timeline):
        raise InvalidTensor(
            f"{both} have the calendars {a.calendar} and {b.calendar}, whose dates do not correspond; "
            'to use the stored numbers, say "decode": false'
        )
    if not a.agrees_with(b):
        raise InvalidTensor(
            f"{both} are in {quote(a.units)} and {quote(b.units)}; to convert, give {quote(second.source)} "
            f'"units": "{a.unit if b.epoch is None else a.units}"'
        )
