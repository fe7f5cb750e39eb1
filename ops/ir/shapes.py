"""Arithmetic on shapes and axes, in exact integers."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import prod

from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.messages import clip, listing
from tensorops.schemas.tensors import Shape, show


def try_broadcast(*shapes: Shape) -> Shape | None:
    """The shape that NumPy's rule gives, or `None`."""
    result = []
    for sizes in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        stretched = set(sizes) - {1}
        if len(stretched) > 1:
            return None
        result.append(stretched.pop() if stretched else 1)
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


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with `sizes`, which may be none or several, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def row_major(shape: Shape, itemsize: int = 1) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def matching_axes(first: Shape, second: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """For a reshape that is not empty, the shortest runs of axes that match in size, less those of size 1."""
    lefts, rights = (iter([axis for axis, size in enumerate(shape) if size != 1]) for shape in (first, second))
    for axis in lefts:
        left, right = [axis], [next(rights)]
        while difference := prod(first[each] for each in left) - prod(second[each] for each in right):
            if difference < 0:
                left.append(next(lefts))
            else:
                right.append(next(rights))
        yield left, right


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
