"""Arithmetic on shapes and axes, in exact integers."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from tensorops.ops.ir.symbolic import is_symbolic
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.messages import clip, listing
from tensorops.schemas.tensors import Shape, show


class Window(NamedTuple):
    """`length` elements that lie `dilation` apart, and that move along an axis by `step`."""

    axis: int
    length: int
    step: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.length - 1) * self.dilation + 1

    def places(self, size: int) -> int:
        """How many times it fits into an axis of this size."""
        return max((size - self.span) // self.step + 1, 0)

    def reach(self, places: int) -> int:
        """How long an axis it needs for so many places."""
        return (places - 1) * self.step + self.span


def windowed(shape: Shape, windows: Sequence[Window]) -> Shape:
    """Each window's places instead of its axis, and then a new axis for each window's elements."""
    places = {window.axis: window.places(shape[window.axis]) for window in windows}
    return (*(places.get(axis, size) for axis, size in enumerate(shape)), *(window.length for window in windows))


def windowed_strides(strides: Sequence[int], shape: Shape, windows: Sequence[Window]) -> tuple[int, ...]:
    """The strides that go with `windowed`. A step that is never taken may be of any size, so it counts as 0."""
    steps = {window.axis: window.step * (window.places(shape[window.axis]) > 1) for window in windows}
    within = (strides[window.axis] * window.dilation * (window.length > 1) for window in windows)
    return (*(stride * steps.get(axis, 1) for axis, stride in enumerate(strides)), *within)


@lru_cache(1024)
def try_broadcast(*shapes: Shape) -> Shape | None:
    """The shape that NumPy's rule gives, or `None`."""
    axes = list(zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1))
    stretched = [{size for size in sizes if not is_symbolic(size)} - {1} for sizes in axes]
    if any(len(fixed) > 1 for fixed in stretched):  # first, since that needs no guard
        return None
    result = []
    for sizes, fixed in zip(axes, stretched, strict=True):
        first, *others = [*fixed, *(size for size in sizes if is_symbolic(size) and size != 1)] or [1]
        if any(size != first for size in others):
            return None
        result.append(first)
    return tuple(reversed(result))


def broadcast_shapes(*shapes: Shape) -> Shape:
    shape = try_broadcast(*shapes)
    if shape is None:
        raise ShapeMismatch(f"shapes {listing(map(show, shapes))} do not broadcast")
    return shape


def one_axis(axis: int, rank: int) -> int:
    """An axis counted from the front. A negative one counts from the back."""
    if not -rank <= axis < rank:
        allowed = f"use {-rank} to {rank - 1}" if rank else "it has no axes"
        raise ShapeMismatch(f"axis {clip(axis)} is out of range for rank {rank}; {allowed}")
    return axis % rank


def some_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. `None` means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(one_axis(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes))
    if len(set(found)) < len(found):
        raise ShapeMismatch(f"the axes {listing(found)} repeat; name each once")
    return found


def sliced(index: slice, size: int) -> tuple[int, int, int]:
    """The first position, the step and the count. `slice.indices` would fix a symbolic size."""
    step = index.step or 1
    low, high = (0, size) if step > 0 else (-1, size - 1)
    start, stop = (
        default if end is None else max(end + size, low) if end < 0 else min(end, high)
        for end, default in zip((index.start, index.stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    return start, step, max(-((start - stop) // step), 0)


def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with `sizes`, which may be none or several, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@lru_cache(1024)
def row_major(shape: Shape, itemsize: int = 1) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


@lru_cache(1024)
def matching_axes(first: Shape, second: Shape) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
    """For a reshape that is not empty, the shortest runs of axes that match in size, less those of size 1."""
    lefts, rights = (iter([axis for axis, size in enumerate(shape) if size != 1]) for shape in (first, second))
    runs = []
    for axis in lefts:
        left, right = [axis], [next(rights)]
        while difference := prod(first[each] for each in left) - prod(second[each] for each in right):
            if difference < 0:
                left.append(next(lefts))
            else:
                right.append(next(rights))
        runs.append((left, right))
    return runs


def sizes_of(shape: Sequence[int]) -> Shape:
    """A caller's shape, in which no size may be negative."""
    if any(size < 0 for size in shape):
        raise ShapeMismatch(f"sizes cannot be negative, got {clip(list(shape))}")
    return tuple(shape)


def with_free_axis_filled(target: Sequence[int], source: Shape) -> Shape:
    """A reshape's target, with its -1 worked out."""
    known = sizes_of([size for size in target if size != -1])
    free = len(target) - len(known)
    size, per_free = prod(source), prod(known)
    if free == 0 and per_free == size:
        return known
    if free == 1 and per_free > 0 and size % per_free == 0:
        return tuple(size // per_free if given == -1 else given for given in target)
    raise ShapeMismatch(
        f"shape {show(source)} has {size:,} elements and cannot become {clip(list(target))}; "
        "the sizes must multiply to the same, and one of them may be -1"
    )
