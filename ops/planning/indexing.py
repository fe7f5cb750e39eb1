"""Index arithmetic: which element of an operand a kernel wants, as a function of where its loops stand."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import matching_axes, row_major, sliced
from tensorops.ops.ir.symbolic import divides, never_negative
from tensorops.ops.ir.value import Value
from tensorops.schemas.tensors import Shape


@dataclass(eq=False, slots=True)
class Loop:
    size: int
    parts: tuple["Loop", "Loop"] | None = None
    """The outer and the inner loop that have taken its place, once a reshape has needed it split."""
    may_split: bool = True


def innermost(loops: Iterable[Loop]) -> list[Loop]:
    """The loops that stand for these now."""
    return [inner for loop in loops for inner in (innermost(loop.parts) if loop.parts else (loop,))]


class Affine(NamedTuple):
    """A constant plus multiples of some terms. A term is a loop's counter, or else an index that is read from data."""

    offset: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @classmethod
    def of(cls, term: Hashable) -> "Affine":
        return cls(0, frozenset({(term, 1)}))

    def shifted(self, amount: int) -> "Affine":
        return Affine(self.offset + amount, self.terms)

    def resolved(self) -> "Affine":
        """In terms of loops that are not split."""
        if not any(isinstance(term, Loop) and term.parts for term, _ in self.terms):
            return self
        counters = [
            (counter(innermost([term])) if isinstance(term, Loop) else Affine.of(term), factor)
            for term, factor in self.terms
        ]
        return weighted_sum(counters).shifted(self.offset)

    @property
    def is_indirect(self) -> bool:
        return not all(isinstance(term, Loop) for term, _ in self.terms)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the most that it comes to, if it is not indirect."""
        spans = [factor * (term.size - 1) for term, factor in self.terms if isinstance(term, Loop)]
        return self.offset + sum(min(span, 0) for span in spans), self.offset + sum(max(span, 0) for span in spans)

    def stays_within(self, size: int) -> bool:
        least, most = self.bounds
        return not self.is_indirect and never_negative(least) and never_negative(size - 1 - most)


Index: TypeAlias = tuple[Affine, ...]
"""One for each axis of a value. That of a size-1 axis is 0."""

ZERO = Affine()


def weighted_sum(parts: Iterable[tuple[Affine, int]]) -> Affine:
    offset, factors = 0, dict[Hashable, int]()
    for part, weight in parts:
        offset += weight * part.offset
        for term, factor in part.terms:
            factors[term] = factors.get(term, 0) + weight * factor
    return Affine(offset, frozenset(factors.items()))


def counter(loops: Sequence[Loop]) -> Affine:
    """How many steps a nest of loops has taken."""
    return Affine(0, frozenset(zip(loops, row_major(tuple(loop.size for loop in loops)), strict=True)))


def under_broadcast(index: Index, shape: Shape) -> Index:
    return tuple(
        ZERO if size == 1 else part for part, size in zip(index[len(index) - len(shape) :], shape, strict=True)
    )


def under_view(view: Value, index: Index) -> Index | None:
    """The index into a view's operand. There is none for a reshape that would need a division."""
    shape = view.operands[0].shape
    if view.primitive is Structural.RESHAPE:
        return reshaped(index, view.shape, shape)
    if view.primitive is Structural.TRANSPOSE:
        return tuple(index[view.params["axes"].index(axis)] for axis in range(view.rank))
    if view.primitive is Structural.SLICE:
        *before, picked, _ = view.params["key"]
        axis = len(before)
        if not isinstance(picked, slice):
            return (*index[:axis], Affine(picked + shape[axis] * (picked < 0)), *index[axis:])
        start, step, _ = sliced(picked, shape[axis])
        return (*index[:axis], weighted_sum([(index[axis], step)]).shifted(start), *index[axis + 1 :])
    if view.primitive is Structural.WINDOWS:
        along = {
            window.axis: weighted_sum([(index[window.axis], window.step), (within, window.dilation)])
            for window, within in zip(view.params["windows"], index[len(shape) :], strict=True)
        }
        return tuple(along.get(axis, index[axis]) for axis in range(len(shape)))
    return under_broadcast(index, shape)


def reshaped(index: Index, shape: Shape, target: Shape) -> Index | None:
    """The index of the same element in another shape. Loops are split where that helps."""
    result = [ZERO] * len(target)
    for sources, targets in matching_axes(shape, target):
        rest = weighted_sum(
            (index[axis], prod(shape[later] for later in sources if later > axis)) for axis in sources
        ).resolved()
        for axis in targets[:0:-1]:
            if (divided := _divided(rest, target[axis])) is None:
                return None
            rest, result[axis] = divided
        result[targets[0]] = rest
    return tuple(result)


def _divided(dividend: Affine, divisor: int) -> tuple[Affine, Affine] | None:
    """The quotient and the remainder, if both are affine."""
    for term, factor in dividend.terms:
        if isinstance(term, Loop) and term.may_split and divides(abs(factor), divisor):
            steps = divisor // abs(factor)
            if divides(steps, term.size) and 1 < steps < term.size:
                term.parts = Loop(term.size // steps), Loop(steps)
    terms = dividend.resolved().terms
    whole = frozenset((term, factor // divisor) for term, factor in terms if divides(divisor, factor))
    remainder = Affine(dividend.offset % divisor, frozenset(pair for pair in terms if not divides(divisor, pair[1])))
    return (Affine(dividend.offset // divisor, whole), remainder) if remainder.stays_within(divisor) else None
