"""The labels on a tensor's axes, and what happens to them when two tensors' axes meet."""

from collections.abc import Callable, Iterable
from functools import reduce
from math import prod
from typing import NamedTuple, TypeAlias

from tensorops.ops.labels.axes import Axis
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.messages import clip, listing, quote
from tensorops.schemas.tensors import Shape

BY_POSITION = 'to go by position, give an input "dims": null'
TRANSPOSE = "transpose one of them"


class Factor(NamedTuple):
    size: int
    axes: tuple[Axis, ...] = ()
    """One for each name that has reached it."""

    @property
    def placed(self) -> tuple[Axis, ...]:
        """Its axes; but one that the graph has cut or reduced to one element goes with anything."""
        return self.axes if self.size != 1 else tuple(axis for axis in self.axes if axis.is_as_stored)


Dim: TypeAlias = tuple[Factor, ...]
"""One axis of a tensor. It has several factors if a reshape has merged them."""
Dims: TypeAlias = tuple[Dim, ...]


def unnamed(shape: Shape) -> Dims:
    return tuple((Factor(size),) for size in shape)


def size_of(dim: Dim) -> int:
    return prod(factor.size for factor in dim)


def axes_of(dim: Dim) -> tuple[Axis, ...]:
    return () if dim[1:] else dim[0].axes


def changed(dim: Dim, size: int, change: Callable[[Axis], Axis]) -> Dim:
    return (Factor(size, tuple(map(change, axes_of(dim)))),)


def broadcast(*operands: Dims) -> Dims:
    """Where an axis gets two names, that of the operand with more names comes first."""

    def pair(first: Dims, second: Dims) -> Dims:
        rank = max(len(first), len(second))
        padded = ((*unnamed((1,) * (rank - len(dims))), *dims) for dims in (first, second))
        return tuple(meet(a, b, first, second) for a, b in zip(*padded, strict=True))

    return reduce(pair, sorted(operands, key=lambda dims: -len(_axes_in(dims))))


def meet(a: Dim, b: Dim, first: Dims, second: Dims, remedy: str | None = None) -> Dim:
    """The axis on which an axis of the first operand and one of the second are paired. Raises if they must not be.

    `remedy` is for names that are out of place, where the operands do not broadcast.
    """
    if a is b:
        return a
    pairs = list(zip(a, b, strict=True)) if len(a) == len(b) else []
    for x, y in pairs:
        for own, other, rest in ((x, y, second), (y, x, first)):
            elsewhere = {axis.name for axis in _axes_in(rest)} - {axis.name for axis in other.axes}
            if other.axes and (stray := next((axis for axis in own.placed if axis.name in elsewhere), None)):
                remedy = TRANSPOSE if a[1:] else remedy or _rearrangement(first, second)
                raise ShapeMismatch(
                    f"the dimension {quote(stray.name)} would be paired with {quote(other.axes[0].name)}, in "
                    f"{_shown(first)} and {_shown(second)}; {remedy}, or {BY_POSITION}"
                )
        for ours, theirs in ((ours, theirs) for ours in x.placed for theirs in y.placed):
            if ours.is_reverse_of(theirs) if ours.name != theirs.name else not ours.may_meet(theirs):
                raise _other_coordinates(ours, theirs, first, second, is_single=1 in (x.size, y.size))
    if pairs and all(x.size == y.size for x, y in pairs):
        return tuple(_met(x, y) for x, y in pairs)
    return max(a, b, key=lambda dim: (size_of(dim) != 1, bool(axes_of(dim)), bool(_axes_in([dim]))))


def _met(x: Factor, y: Factor) -> Factor:
    ours, theirs = x.placed, y.placed
    if not (ours or theirs) and all(axis.span for axis in (*x.axes, *y.axes)):  # as in a[1:2] - a[:1]
        ours, theirs = x.axes, y.axes
    by_name = {axis.name: axis for axis in ours}
    for axis in theirs:
        by_name[axis.name] = by_name[axis.name].met(axis) if axis.name in by_name else axis
    return Factor(x.size, tuple(by_name.values()) or x.axes or y.axes)


def _other_coordinates(a: Axis, b: Axis, first: Dims, second: Dims, *, is_single: bool) -> ShapeMismatch:
    problem, remedy = "has different coordinates", "cut both to the same ones"
    if is_single:
        remedy = "drop an axis of size 1 by indexing it with 0"
    elif a.is_reverse_of(b):
        flips = (f"{clip(name)}[{':, ' * own.index(b.name)}::-1]" for name, own in b.inputs)
        problem, remedy = "runs in opposite directions", f"flip one of them, as in {listing(sorted(flips))}"
    elif a.grid and b.grid and a.grid.coordinates and b.grid.coordinates:
        units = [*filter(None, (each.crs or each.units for each in (a.grid.coordinates, b.grid.coordinates)))]
        problem += f", in {listing(map(quote, units))}," if len(set(units)) > 1 else ""
    names = " or ".join(map(quote, dict.fromkeys((a.name, b.name))))
    return ShapeMismatch(
        f"the dimension {names} {problem} in {_shown(first)} and {_shown(second)}; {remedy}, or {BY_POSITION}"
    )


def _rearrangement(*operands: Dims) -> str:
    """How to put the axes of the operand that has fewer where the other has them."""
    kept, moved = sorted(operands, key=len, reverse=True)
    if len(kept) == len(moved):  # `stack` has given both an axis, which the caller does not see.
        shared = [(a, b) for a, b in zip(kept, moved, strict=True) if (a, b) != unnamed((1, 1))]
        kept, moved = zip(*shared, strict=True)
    wanted, given = _names(kept), _names(moved)
    if len(set(given)) < len(given) or not set(given) <= set(wanted) or len(set(wanted)) < len(wanted):
        return "line their axes up with permute_dims, and with None as in w[:, None]"
    text, order = _subject(moved), [given.index(name) for name in wanted if name in given]
    if order != sorted(order):
        text = f"permute_dims({text}, axes={order})"
    subscripts = [":" if name in given else "None" for name in wanted]
    subscripts = subscripts[subscripts.index(":") :]
    text += f"[{', '.join(subscripts)}]" if "None" in subscripts else ""
    return f"rearrange {_shown(moved)}, as in {text}"


def _axes_in(dims: Iterable[Dim]) -> list[Axis]:
    return [axis for dim in dims for factor in dim for axis in factor.axes]


def _subject(dims: Dims) -> str:
    """An input's name stands for a tensor only if it has that input's axes, so that a remedy can be applied to it."""
    inputs = {origin for axis in _axes_in(dims) for origin in axis.inputs}
    names = listing(sorted(clip(origin.name) for origin in inputs))
    axes = _names(dim for dim in dims if (dim,) != unnamed((1,)))
    return names if [origin.dimensions for origin in inputs] == [axes] else f"<from {names}>"


def _names(dims: Iterable[Dim]) -> tuple[str | None, ...]:
    return tuple(next((axis.name for axis in axes_of(dim)), None) for dim in dims)


def _shown(dims: Dims) -> str:
    names = ("*".join(clip(factor.axes[0].name) if factor.axes else "_" for factor in dim) for dim in dims)
    return f"{_subject(dims)}({', '.join(names)})"
