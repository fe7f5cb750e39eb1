"""Resizing: along one axis at a time, each new element is a weighted sum of some gathered ones."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.dialects.onnx.common import IMAGE, INT64, ints, saturated, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import sizes_of, some_axes
from tensorops.ops.ir.symbolic import divides
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, Role, known
from tensorops.schemas.dtypes import FLOATS, NUMERIC, Array, DType
from tensorops.schemas.errors import DTypeUnsupported, InvalidRequest, InvalidValue, ShapeMismatch
from tensorops.schemas.inputs import Ints
from tensorops.schemas.rounding import round_to
from tensorops.schemas.tensors import require_addressable, show

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_EXACT = 2**53  # Below this an integer is a float64, so a fraction's bits are those of its lowest terms.


class _Sources(NamedTuple):
    """Where each new element lies among the old: exactly at `whole + rest / denominator`."""

    whole: Value
    rest: Value
    denominator: int

    def nearest(self, rounding: Rounding) -> Value:
        most_that_stays = {
            "floor": self.denominator,
            "ceil": 0,
            "round_prefer_floor": self.denominator // 2,
            "round_prefer_ceil": (self.denominator - 1) // 2,
        }
        return self.whole + (self.rest > most_that_stays[rounding]).to(DType.INT64)


class _Scale(NamedTuple):
    """A fraction. Unlike Python's it takes symbolic sizes, so that one plan serves images of any size."""

    up: int
    down: int

    def exceeds(self, other: "_Scale") -> bool:
        return self.up * other.down > other.up * self.down

    def of(self, size: int) -> int:
        """Rounded to the nearest, with halves up."""
        product = self.up * size
        return product // self.down if divides(self.down, product) else (2 * product + self.down) // (2 * self.down)


_ONE = _Scale(1, 1)


class _Axis(NamedTuple):
    axis: int
    old: int
    new: int
    scale: _Scale
    start: Fraction = Fraction(0)
    end: Fraction = Fraction(1)

    @property
    def turn(self) -> tuple[bool, int]:
        """Gathering along the last axis is slowest, so that is done when the tensor is smallest."""
        return (True, -self.axis) if self.scale.exceeds(_ONE) else (False, self.axis)

    @property
    def is_unchanged(self) -> bool:
        return self.scale.up == self.scale.down and self.new == self.old and self.start == 0 and self.end == 1

    def line(self, transformation: Transformation) -> tuple[int, int, int]:
        """Where the first new element lies among the old, the step to the next, and the denominator of both."""
        (up, down), last = self.scale, self.old - 1
        match transformation:
            case "asymmetric":
                return 0, down, up
            case "tf_half_pixel_for_nn":
                return down, 2 * down, 2 * up
            case "align_corners" | "pytorch_half_pixel" if self.new == 1:
                return 0, 0, 1
            case "align_corners" | "tf_crop_and_resize":
                unit, gaps = math.lcm(self.start.denominator, self.end.denominator), self.new - 1
                start, end = int(self.start * unit) * last, int(self.end * unit) * last
                return (start * gaps, end - start, unit * gaps) if gaps else (start + end, 0, 2 * unit)
            case "half_pixel_symmetric":
                return (1 - self.new) * down + last * up, 2 * down, 2 * up
        return down - up, 2 * down, 2 * up

    def sources(self, transformation: Transformation) -> _Sources:
        first, step, denominator = self.line(transformation)
        if denominator * self.new > _EXACT or not all(-_EXACT < end < _EXACT for end in (first, step * self.new)):
            first, step, denominator = _within_int64(int(first), int(step), int(denominator), int(self.new))
        (start, offset), (stride, gain) = divmod(first, denominator), divmod(step, denominator)
        at = prim.iota(self.new)
        rest = at * gain + offset
        return _Sources(at * stride + start + rest // denominator, rest % denominator, denominator)

    def gathered(self, x: Value, positions: Value) -> Value:
        """Beyond an edge, the edge's element."""
        return prim.gather(x, prim.minimum(prim.maximum(positions, 0), self.old - 1), self.axis)

    def spread(self, x: Value, rank: int) -> Value:
        return prim.reshape(x, [*x.shape, *[1] * (rank - self.axis - 1)])


def _within_int64(first: int, step: int, denominator: int, count: int) -> tuple[int, int, int]:
    """A line in lowest terms. Only that of an axis of billions, or of a roi next to 0, has to be rounded."""
    start, stride = Fraction(first, denominator), Fraction(step * (count > 1), denominator)
    if math.ceil(abs(start)) + math.ceil(abs(stride)) * count >= 2**62:
        raise InvalidValue("roi lies too far outside the input")
    denominator = min(math.lcm(start.denominator, stride.denominator), max(2**62 // count, 1))
    return round(start * denominator), round(stride * denominator), denominator


@dataclass(frozen=True)
class _Filter:
    mode: Mode
    rounding: Rounding = "floor"
    antialias: bool = False
    cubic_a: float = -0.75
    excludes_outside: bool = False

    def applied(self, x: Value, along: _Axis, sources: _Sources) -> Value:
        if self.mode == "nearest":
            return along.gathered(x, sources.nearest(self.rounding))
        up, down = along.scale if self.antialias and _ONE.exceeds(along.scale) else _ONE
        squeeze = constant(up, DType.FLOAT64) / down
        reach = ((1 if self.mode == "linear" else 2) * down - 1) // up + 1
        offsets = prim.iota(2 * reach) + (1 - reach)
        taps = prim.reshape(sources.whole, [along.new, 1]) + offsets
        fractions = prim.reshape(sources.rest, [along.new, 1]).to(DType.FLOAT64) / sources.denominator
        weights = self._weights(abs(offsets.to(DType.FLOAT64) - fractions) * squeeze)
        if self.excludes_outside:
            weights = select((taps >= 0) & (taps < along.old), weights, 0)
        weights = weights / prim.reduce("add", weights, 1, keepdims=True)
        return prim.reduce("add", along.gathered(x, taps) * along.spread(weights.to(x.dtype), x.rank), along.axis + 1)

    def _weights(self, distance: Value) -> Value:
        if self.mode == "linear":
            return prim.maximum(1 - distance, 0)
        a = self.cubic_a  # Keys, "Cubic convolution interpolation for digital image processing", 1981
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * a
        return select(distance <= 1, near, select(distance < 2, far, 0))


def _resized(
    x: Value, axes: list[_Axis], transformation: Transformation, filters: list[_Filter], outside: float = 0
) -> Value:
    dtype, crops = x.dtype, transformation == "tf_crop_and_resize"
    interpolates = any(each.mode != "nearest" for each in filters)
    if interpolates and dtype not in NUMERIC:
        raise DTypeUnsupported(f"{dtype} cannot be interpolated; use the mode nearest")
    if interpolates:
        x = x.to(DType.FLOAT32 if dtype.bits <= 16 or dtype is DType.FLOAT32 else DType.FLOAT64)
    is_outside = constant(False, DType.BOOL)
    for along, own in sorted(zip(axes, filters, strict=True), key=lambda pair: pair[0].turn):
        if along.new and not along.old:
            raise ShapeMismatch(f"axis {along.axis} is empty, so it cannot be resized to {along.new}")
        if along.new == 0:
            x = prim.slice_axis(x, along.axis, slice(0))
        elif not along.is_unchanged:
            sources = along.sources(transformation)
            x = own.applied(x, along, sources)
            is_outside = is_outside | along.spread((sources.whole < 0) | (sources.nearest("ceil") >= along.old), x.rank)
    if crops:
        x = select(is_outside, constant(round_to(np.asarray(outside), DType.FLOAT32), DType.FLOAT32).to(x.dtype), x)
    return saturated(prim.rint(x) if interpolates and dtype.is_integer else x, dtype)


def _by_scales(x: Value, axes: tuple[int, ...], scales: Array) -> list[_Axis]:
    factors = _numbers("scales", scales, len(axes))
    if not all(factor > 0 for factor in factors):
        raise InvalidValue("scales must be above 0")
    found = []
    for axis, scale in zip(axes, factors, strict=True):
        new: Any = x.shape[axis] * (int(scale) if scale.is_integer() else scale)
        require_addressable((new,))
        if isinstance(new, float):
            new = int(np.float32(new)) if new < 2**24 else int(new)  # so that 10 * 0.7 is 7
        found.append(_Axis(axis, x.shape[axis], new, _Scale(*_fraction_for(scale).as_integer_ratio())))
    return found


def _fraction_for(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 3/5 for 0.6, whose bits are a little more."""
    candidates = (Fraction(number).limit_denominator(2**bits) for bits in count())
    return next(each for each in candidates if float(np.float32(float(each))) == number)


def _numbers(name: str, given: Array, count: int) -> list[float]:
    if given.shape != (count,):
        raise ShapeMismatch(f"{name} needs shape [{count}], got {show(given.shape)}")
    numbers = round_to(given.astype(np.float64), DType.FLOAT32)
    if not np.isfinite(numbers).all():
        raise InvalidValue(f"{name} must be finite")
    return [float(number) for number in numbers]


def _by_sizes(x: Value, axes: tuple[int, ...], sizes: Array, policy: str) -> list[_Axis]:
    if len(wanted := sizes_of(ints(sizes))) != len(axes):
        raise ShapeMismatch(f"sizes needs shape [{len(axes)}], got {show(sizes.shape)}")
    scales = [
        _Scale(new // old, 1) if divides(old := max(x.shape[axis], 1), new) else _Scale(new, old)
        for axis, new in zip(axes, wanted, strict=True)
    ]
    if policy != "stretch":
        common = reduce(lambda a, b: a if a.exceeds(b) == (policy == "not_smaller") else b, scales)
        scales, wanted = [common] * len(axes), tuple(common.of(x.shape[axis]) for axis in axes)
    return [_Axis(axis, x.shape[axis], wanted[n], scales[n]) for n, axis in enumerate(axes)]


@within_rounding.op(
    "Resize",
    [
        Operand("X"),
        *(known(name, NUMERIC, optional=True) for name in ("roi", "scales")),
        Operand("sizes", INT64, Role.CONSTANT, optional=True, takes_symbolic_sizes=True),
    ],
    notes=[
        "Coordinates are exact. A float32 in scales or roi stands for the simple fraction that rounds to it.",
        "Interpolated integers are rounded to the nearest, and saturate.",
    ],
    example={"inputs": [IMAGE], "attrs": {"sizes": [1, 1, 2, 2], "mode": "linear"}},
)
def resize(
    x: Value,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    """Resize these axes, or all, by scales or to sizes. An empty operand counts as left out."""
    roi, scales, sizes = (each if each is not None and each.size else None for each in (roi, scales, sizes))
    named = some_axes(axes or None, x.rank)
    if scales is not None and sizes is None:
        along = _by_scales(x, named, scales)
    elif sizes is not None and scales is None:
        along = _by_sizes(x, named, sizes, keep_aspect_ratio_policy)
    else:
        raise InvalidRequest("needs either scales or sizes")
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        ends = [*map(_fraction_for, _numbers("roi", roi, 2 * len(along)))]
        along = [each._replace(start=ends[n], end=ends[len(along) + n]) for n, each in enumerate(along)]
    filters = [_Filter(mode, nearest_mode, antialias, cubic_coeff_a, exclude_outside)] * len(along)
    return _resized(x, along, coordinate_transformation_mode, filters, extrapolation_value)


def _scale(x: Value, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    along = _by_scales(x, tuple(range(x.rank)), scales)
    filters = [_Filter(mode, "ceil" if _ONE.exceeds(each.scale) else "floor") for each in along]
    return _resized(x, along, "asymmetric", filters)


for _name, _summary in {
    "Upsample": "Resize every axis by its scale, with asymmetric coordinates.",
    "Resize@10": "Resize as it was in opset 10: every axis by its scale, with asymmetric coordinates.",
}.items():
    _operands = [Operand("X"), known("scales", FLOATS)]
    within_rounding.add(_name, _operands, _scale, _summary, example={"inputs": [IMAGE, [1.0, 1.0, 2.0, 1.0]]})
