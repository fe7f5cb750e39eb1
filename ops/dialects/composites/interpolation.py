"""Reading images between their pixels."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Literal, NamedTuple, TypeAlias

from tensorops.ops.dialects.composites import add, clamped, with_unit_axes
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ShapeMismatch

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Edge: TypeAlias = Literal["zeros", "edge", "reflect", "symmetric"]
"""What lies outside an image. The last three are NumPy's modes of padding."""

_FARTHEST = 2.0**40
_CUBIC = -0.75  # Keys's parameter


class _Tap(NamedTuple):
    """One of the pixels along an axis that a point is read from."""

    position: Value
    weight: Value
    is_inside: Value


def sample(images: Value, which: Value, coordinates: Sequence[Value], mode: Mode, edge: Edge) -> Value:
    """From floats `[batch, *space, channels]`, gives `[*points, channels]`. Pixels are at whole coordinates.

    `which` has each point's image. It and the coordinates, one for each axis of space, broadcast to the points.
    """
    return reduce(add, weighted_pixels(images, which, coordinates, mode, edge))


def weighted_pixels(
    images: Value, which: Value, coordinates: Sequence[Value], mode: Mode, edge: Edge
) -> Iterator[Value]:
    """The terms that `sample` adds up."""
    by_axis = [list(_taps(*pair, mode, edge)) for pair in zip(coordinates, images.shape[1:-1], strict=True)]
    for taps in product(*by_axis):
        places, weights, masks = zip(*taps, strict=True)
        weight, is_inside = (with_unit_axes(reduce(Value.__mul__, each), -1) for each in (weights, masks))
        term = pixels(images, which, places) * weight.to(images.dtype)
        yield select(is_inside, term, 0) if edge == "zeros" else term


def pixels(images: Value, which: Value, places: Sequence[Value]) -> Value:
    """Like `sample`, at int64 positions. Those outside count as the nearest inside."""
    if 0 in images.shape[1:-1]:
        raise ShapeMismatch("an image without pixels cannot be sampled")
    for place, size in zip(places, images.shape[1:-1], strict=True):
        which = which * size + prim.minimum(prim.maximum(place, 0), size - 1)
    return prim.gather(prim.reshape(images, (prod(images.shape[:-1]), images.shape[-1])), which, 0)


def to_position(whole: Value) -> Value:
    """A whole float as int64. NaN is far outside any image."""
    return select(whole > -_FARTHEST, prim.minimum(whole, _FARTHEST), -_FARTHEST).to(DType.INT64)


def _taps(coordinate: Value, size: int, mode: Mode, edge: Edge) -> Iterator[_Tap]:
    coordinate = clamped(coordinate, -_FARTHEST, _FARTHEST)
    whole = prim.rint(coordinate) if mode == "nearest" else prim.floor(coordinate)
    first = to_position(whole)
    for offset, weight in _weights(coordinate - whole, mode).items():
        place = first + offset
        if edge in ("reflect", "symmetric"):
            period = 2 * size if edge == "symmetric" else max(2 * size - 2, 1)
            place = prim.minimum(place % period, period - (edge == "symmetric") - place % period)
        yield _Tap(place, weight, (place >= 0) & (place < size))


def _weights(fraction: Value, mode: Mode) -> dict[int, Value]:
    def near(distance: Value) -> Value:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Value) -> Value:
        return ((_CUBIC * distance - 5 * _CUBIC) * distance + 8 * _CUBIC) * distance - 4 * _CUBIC

    if mode == "cubic":
        return {-1: far(1 + fraction), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}
    return {0: 1 - fraction, 1: fraction} if mode == "linear" else {0: constant(1, fraction.dtype)}
