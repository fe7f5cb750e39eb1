"""A named axis, the stored positions that it was cut from, and whether two of them line up."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.ir.shapes import Window
from tensorops.schemas.dtypes import Array

Positions: TypeAlias = range | Array
Span: TypeAlias = tuple[Positions, Positions]
_PADDING = -1  # the position of an element that comes from no stored one
_SAME_PIXEL = 1e-3  # of a pixel: how far apart two rasters may lie
_LONGEST_LISTED = 2**22  # Past this, positions that are no range are not kept.


class Coordinates(NamedTuple):
    values: Array
    units: str | None = None
    crs: str | None = None
    """A name for the coordinate reference system of a raster."""
    attributes: Mapping[str, str] = MappingProxyType({})
    """What is kept when they are written, such as `long_name`."""

    def is_comparable(self, other: "Coordinates") -> bool:
        kinds = {"number" if each.values.dtype.kind in "biuf" else each.values.dtype.kind for each in (self, other)}
        stated = ({self.units, other.units}, {self.crs, other.crs})
        return len(kinds) == 1 and all(len(each - {None}) <= 1 for each in stated)


@dataclass(frozen=True)
class Grid:
    """A dimension as it is stored. Its coordinates are read only when they decide something."""

    key: Hashable
    """Equal for the arrays of one store that share the dimension."""
    size: int
    read: Callable[[], Coordinates | None]

    @cached_property
    def coordinates(self) -> Coordinates | None:
        return self.read()

    def equals(self, other: "Grid") -> bool:
        whole = (range(self.size), range(self.size))
        return self.key == other.key or (self.size == other.size and _agree(self, whole, other, whole))


class Origin(NamedTuple):
    """An input, for a refusal to name."""

    name: str
    dimensions: tuple[str | None, ...]


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    inputs: frozenset[Origin]
    """Those whose axis it is."""
    grid: Grid | None = None
    """`None` once it is sorted or reduced, and so has nothing to do with its coordinates."""
    span: Span | None = None
    """For each element, the first and last stored position that went into it. `None` if data decides them."""

    @classmethod
    def of(cls, name: str, grid: Grid, *inputs: Origin) -> "Axis":
        return cls(name, frozenset(inputs), grid, (range(grid.size), range(grid.size)))

    @property
    def is_as_stored(self) -> bool:
        return bool(self.grid and self.span and all(_same(ends, range(self.grid.size)) for ends in self.span))

    @property
    def has_coordinates(self) -> bool:
        return self.grid is not None and self.grid.coordinates is not None

    def coordinates(self) -> Coordinates | None:
        """Those of its elements, if each lies at one stored position."""
        if not (self.grid and self.span and _same(*self.span) and (stored := self.grid.coordinates)):
            return None
        positions = _listed(self.span[0])
        return None if (positions == _PADDING).any() else stored._replace(values=stored.values[positions])

    def without_coordinates(self) -> "Axis":
        return Axis(self.name, self.inputs)

    def sliced(self, index: slice) -> "Axis":
        return replace(self, span=self.span and (self.span[0][index], self.span[1][index]))

    def taken(self, indices: Array | None) -> "Axis":
        if indices is None or self.span is None:
            return replace(self, span=None)
        low, high = (at.start + indices * at.step if isinstance(at, range) else at[indices] for at in self.span)
        return replace(self, span=(low, high))

    def windowed(self, window: Window, places: int) -> "Axis":
        """Each window is known by its first, middle and last element."""
        starts = (tap * window.dilation for tap in (0, window.length // 2, window.length - 1))
        return _blended([self.sliced(slice(start, start + places * window.step, window.step)) for start in starts])

    def unblocked(self, length: int) -> "Axis | None":
        """If each element stands for a block of so many stored ones, the axis of those."""
        if self.span is None or len(self.span[0]) * length > _LONGEST_LISTED:
            return None
        low, high = map(_listed, self.span)
        if (low == _PADDING).any() or (high - low != length - 1).any():
            return None
        positions = (low[:, None] + np.arange(length)[:: -1 if self._descends else 1]).ravel()
        return replace(self, span=(positions, positions))

    def lies_on(self, name: str, grid: Grid) -> bool:
        return self.name == name and self.grid is not None and self.grid.equals(grid)

    def spacing(self) -> tuple[float, float] | None:
        """The stored position of the first element and the step to the next, if they are evenly spaced.

        One that is made from several lies at their middle, unless padding has cut it short or wrapped it round.
        """
        if not (self.grid and self.span and len(self.span[0])):
            return None
        low, high = map(_listed, self.span)
        places, is_stored = np.arange(len(low)), low != _PADDING
        if not is_stored.any():
            return None
        widths = (high - low)[is_stored]
        usual = places[is_stored & (high - low == np.sort(widths)[len(widths) // 2])]
        first, last = usual[0], usual[-1]
        step = (low[last] - low[first]) / (last - first) if last > first else high[first] - low[first] + 1
        lines = [((low[first] + high[first]) / 2 - first * step, step)]
        if len(low) == self.grid.size and step == 1:  # as after `x - roll(x, 1)`, which is meant to stay in place
            lines.insert(0, (0, 1))
        for start, step in lines:
            at = start + step * places
            is_beyond = (at < 0) | (at > self.grid.size - 1)
            if step and (~is_stored | is_beyond | ((low <= at) & (at <= high))).all():
                return float(start), float(step)
        return None

    def lines_up(self, other: "Axis") -> bool:
        """Whether each element is known to lie where the other's does. One made from several lies among them."""
        if not (self.grid and other.grid and self.span and other.span) or len(self.span[0]) != len(other.span[0]):
            return False
        is_one_grid = self.grid.equals(other.grid)
        if is_one_grid and all(map(_same, self.span, other.span)):
            return True
        if not (self.has_coordinates and other.has_coordinates):
            return False
        if is_one_grid:
            low, high, other_low, other_high = map(_listed, (*self.span, *other.span))
            if (((low <= other_high) & (other_low <= high)) | (low == _PADDING) | (other_low == _PADDING)).all():
                return True
        return _agree(self.grid, _middles(*self.span), other.grid, _middles(*other.span))

    def may_meet(self, other: "Axis") -> bool:
        """Whether an op may pair the elements of two axes of one name.

        Between the arrays of one store, a shift is meant, and so is a flip of an input against itself.
        """
        if self.grid is None or other.grid is None:
            return True
        if self.grid.key == other.grid.key and (self.inputs & other.inputs or self._descends == other._descends):
            return True
        if not (self.has_coordinates and other.has_coordinates):
            return True
        return self.lines_up(other) if self.span and other.span else self.grid.equals(other.grid)

    def is_reverse_of(self, other: "Axis") -> bool:
        has_both = self.has_coordinates and other.has_coordinates
        return has_both and self.sliced(slice(None, None, -1)).lines_up(other) and not self.lines_up(other)

    def met(self, other: "Axis") -> "Axis":
        """The axis that an op gives to the pairs of elements."""
        if self.grid is None or other.grid is None:
            result = replace(self if self.grid else other, span=None)
        elif self.grid.equals(other.grid):
            result = _blended([self, other], is_paired=True)
        else:
            result = self if self.has_coordinates else other
        return replace(result, inputs=self.inputs | other.inputs)

    @property
    def _descends(self) -> bool:
        low = self.span[0] if self.span else range(0)
        if isinstance(low, range):
            return len(low) > 1 and low.step < 0
        steps = np.diff(low[low != _PADDING])
        return bool(steps.size and (steps < 0).all())


def concatenated(parts: Sequence[tuple[Axis | None, int]]) -> Axis:
    """Axes of one name, each with its size, end to end. `None` is padding."""
    axes = [axis for axis, _ in parts if axis]
    joined = Axis(axes[0].name, frozenset().union(*(axis.inputs for axis in axes)))
    if not all(axis.grid for axis in axes):
        return joined
    grids = list({axis.grid.key: axis.grid for axis in axes if axis.grid}.values())
    *starts, total = accumulate((grid.size for grid in grids), initial=0)
    keys = tuple(grid.key for grid in grids)
    joined = replace(joined, grid=Grid(keys, total, lambda: end_to_end(grids)) if grids[1:] else grids[0])
    if not all(axis.span for axis in axes) or sum(size for _, size in parts) > _LONGEST_LISTED:
        return joined

    def ends(axis: Axis | None, size: int) -> Array:
        if not (axis and axis.grid and axis.span):
            return np.full((2, size), _PADDING)
        own = np.stack([*map(_listed, axis.span)])
        return np.where(own == _PADDING, _PADDING, own + starts[keys.index(axis.grid.key)])

    low, high = np.concatenate([ends(*part) for part in parts], axis=1)
    return replace(joined, span=(low, high))


def end_to_end(grids: Sequence[Grid]) -> Coordinates | None:
    found = [grid.coordinates for grid in grids if grid.coordinates]
    if len(found) < len(grids) or not all(map(found[0].is_comparable, found)):
        return None
    return found[0]._replace(values=np.concatenate(_in_one_precision([each.values for each in found])))


def _blended(axes: Sequence[Axis], *, is_paired: bool = False) -> Axis:
    """Axes on one grid, when each element is made from the one in its place on all of them."""
    spans = [axis.span for axis in axes if axis.span]
    if len(spans) == len(axes) and all(all(map(_same, spans[0], span)) for span in spans[1:]):
        return axes[0]
    if len(spans) < len(axes) or len(spans[0][0]) > _LONGEST_LISTED:
        return replace(axes[0], span=None)
    lows, highs = ([*map(_listed, ends)] for ends in zip(*spans, strict=True))
    low, high = np.minimum.reduce(lows), np.maximum.reduce(highs)
    # One that is made from both ends of a periodic axis, as by `roll`, lies at one of them.
    last = axes[0].grid.size - 1 if axes[0].grid else 0
    wraps = (low != _PADDING) & (2 * (high - low) > last + 1) & is_paired
    return replace(axes[0], span=(np.where(wraps, 0, low), np.where(wraps, last, high)))


def _middles(low: Positions, high: Positions) -> Span:
    """Where elements that are made from several lie: anywhere in their blocks, or if those overlap, at the middle."""
    low, high = _listed(low), _listed(high)
    if (low[1:] > high[:-1]).all():
        return low, high
    before, after = (np.where(low == _PADDING, _PADDING, (low + high + up) // 2) for up in (0, 1))
    return before, after


def _agree(first: Grid, on_first: Span, second: Grid, on_second: Span) -> bool:
    """Whether each stretch of one grid's coordinates touches the other's."""
    ours, theirs = first.coordinates, second.coordinates
    if not (ours and theirs and ours.is_comparable(theirs)):
        return False
    stored = (_listed(on_first[0]) != _PADDING) & (_listed(on_second[0]) != _PADDING)
    ends = [each.values[_listed(at)[stored]] for each, span in ((ours, on_first), (theirs, on_second)) for at in span]
    a, b, c, d = _in_one_precision(ends)
    if ours.crs and theirs.crs and first.size > 1:  # Each file has rounded its own origin and pixel size.
        slack = abs(ours.values[1] - ours.values[0]) * _SAME_PIXEL
        a, b = np.minimum(a, b) - slack, np.maximum(a, b) + slack
    touch = ((a <= c) | (a <= d) | (b <= c) | (b <= d)) & ((c <= a) | (c <= b) | (d <= a) | (d <= b))
    return bool((touch | ((a != a) & (c != c))).all())


@np.errstate(over="ignore")
def _in_one_precision(arrays: list[Array]) -> list[Array]:
    """Floats are rounded to the narrowest among them, so that a float32 copy of a coordinate equals it."""
    if any(array.dtype.kind != "f" for array in arrays):
        return arrays
    return [array.astype(min(each.dtype for each in arrays)) for array in arrays]


def _same(a: Positions, b: Positions) -> bool:
    if isinstance(a, range) and isinstance(b, range):
        return a == b
    return a is b or (len(a) == len(b) and np.array_equal(_listed(a), _listed(b)))


def _listed(positions: Positions) -> Array:
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions
