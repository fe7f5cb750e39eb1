"""Finds which tensors of two models correspond, when names are lost and one node has become many.

A node is computed again from the counterparts of its operands, which leaves out any inherited difference. Its own
counterpart is then the nearest in value among the other model's tensors that follow from those.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import islice
from operator import and_
from typing import NamedTuple

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.diffing.run import Run
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.tensors import Shape

_NEAR = 0.25  # Unrelated tensors are about 1.4 apart.
_SAMPLE = 2**14  # elements, from which a distance is estimated
_CANDIDATES = 64  # for each tensor, the first in the other model's order
_SECOND_THOUGHTS = 8  # of those, how many are tried when a later node does not fit
_LONGEST_FUSION = 4  # nodes after the first
_CHANNEL_MOVES: dict[int, list[Shape]] = {3: [(0, 2, 1)], 4: [(0, 2, 3, 1), (0, 3, 1, 2)]}


class Counterpart(NamedTuple):
    name: str
    array: Array
    """In this side's shape and layout, if it has this side's dtype and size."""


def layouts(array: Array, shape: Shape) -> list[Array]:
    """The ways to read an array as one of this shape: as it lies, or with its channels moved."""
    if array.size != np.prod(shape, dtype=np.int64):
        return []
    moved = [each for axes in _CHANNEL_MOVES.get(array.ndim, ()) if (each := array.transpose(axes)).shape == shape]
    return [array, *moved] if array.shape == shape else [*moved, array.reshape(shape)]


class Matcher:
    def __init__(self, own: Run, other: Run, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """`inputs` and `outputs` have the other side's for each of this side's."""
        self._own, self._other = own, other
        self._found = {
            name: Counterpart(inputs[name], own.tensors[name].values) for name in own.inputs if name in inputs
        }
        self._values = {name: own.tensors[name].values for name in own.inputs}
        """The counterpart's values or, without one, what follows from the counterparts before it."""
        self._outputs = outputs
        self._are_alike = _outline(own) == _outline(other)
        self._certain: set[str] = set()
        self._readers: dict[str, list[str]] = defaultdict(list)
        for name, step in own.steps.items():
            for operand in step.operands.values():
                self._readers[operand].append(name)

        # Sets of the other side's tensors are integers, with one bit for each.
        self._names = [*other.inputs, *other.steps]
        self._of_form: dict[tuple[DType, int], int] = defaultdict(int)
        self._following = {name: 1 << place for place, name in enumerate(self._names)}
        for name in reversed(self._names):
            bit = self._following[name] & -self._following[name]
            self._of_form[other.tensors[name].dtype, other.tensors[name].values.size] |= bit
            for operand in other.steps[name].operands.values() if name in other.steps else ():
                self._following[operand] |= self._following[name]
        self._origins = _origins(other)
        self._regions: dict[str, int] = {}
        """For each of this side's tensors, those that follow from the counterparts of all that it follows from."""

    def counterparts(self) -> dict[str, Counterpart]:
        for name in self._own.steps:
            check_cancelled()
            self._match(name)
        return self._found

    def _match(self, name: str) -> None:
        if (namesake := self._namesake(name)) or name in self._own.constants:
            self._certain.add(name)
            self._settle(name, namesake, self._own.tensors[name].values)
            return
        distance, best, expected = self._nearest(name, self._values, self._found)
        if distance > _noise(expected) and self._reconsidered_operands(name, distance):
            distance, best, expected = self._nearest(name, self._values, self._found)
        if best and name not in self._outputs and distance > _noise(expected):
            best = None if distance >= _NEAR or self._is_fused(name, expected, best, distance) else best
        self._settle(name, best, expected)

    def _settle(self, name: str, counterpart: Counterpart | None, expected: Array) -> None:
        if counterpart is None and name in self._outputs:
            counterpart = next(self._candidates(name, 0))
        self._regions[name] = self._region(name, self._found)
        self._values[name] = counterpart.array if counterpart and is_like(counterpart.array, expected) else expected
        if counterpart:
            self._found[name] = counterpart

    def _namesake(self, name: str) -> Counterpart | None:
        """Converters number their tensors, so a name counts only if all the wiring, or this node's, is the same."""
        step, own = self._other.steps.get(name), self._own.steps[name]
        if step is None or self._outputs.get(name, name) != name:
            return None
        found = Counterpart(name, self._other.tensors[name].values)
        if not is_like(found.array, self._own.tensors[name].values):
            return None
        if self._are_alike:
            return found
        if name in self._own.constants:
            return None if _distance(found.array, self._own.tensors[name].values) else found
        operands = [self._found.get(each) for each in own.operands.values() if each not in self._own.constants]
        theirs = [each for each in step.operands.values() if each not in self._other.constants]
        return found if step.op == own.op and [each and each.name for each in operands] == theirs else None

    def _region(self, name: str, found: Mapping[str, Counterpart]) -> int:
        operands = [each for each in self._own.steps[name].operands.values() if each not in self._own.constants]
        regions = [
            self._following[self._origins[found[each].name]] if each in found else self._regions.get(each, -1)
            for each in operands
        ]
        return reduce(and_, regions, -1)

    def _candidates(self, name: str, region: int) -> Iterator[Counterpart]:
        own = self._own.tensors[name]
        if name in self._outputs:
            array = self._other.tensors[self._outputs[name]].values
            yield from (Counterpart(self._outputs[name], each) for each in layouts(array, own.shape) or [array])
            return
        remaining = region & self._of_form[own.dtype, own.values.size]
        while remaining:
            other = self._names[(remaining & -remaining).bit_length() - 1]
            remaining &= remaining - 1
            yield from (Counterpart(other, each) for each in layouts(self._other.tensors[other].values, own.shape))

    def _nearest(
        self, name: str, values: Mapping[str, Array], found: Mapping[str, Counterpart]
    ) -> tuple[float, Counterpart | None, Array]:
        """The distance, the candidate, and what this node gives. Of equals, the first new one of its shape wins."""
        replayed, own = self._own.replay(name, values), self._own.tensors[name]
        expected = own.values if replayed is None else replayed
        taken = {self._origins[found[each].name] for each in self._own.steps[name].operands.values() if each in found}
        best, least = None, (np.inf, True, True)
        for each in islice(self._candidates(name, self._region(name, found)), _CANDIDATES):
            check_cancelled()
            rank = (
                _distance(each.array, expected),
                self._origins[each.name] in taken,
                self._other.tensors[each.name].shape != own.shape,
            )
            if best is None or rank < least:
                best, least = each, rank
            if not any(least):
                break
        return least[0], best, expected

    def _reconsidered_operands(self, name: str, distance: float) -> bool:
        """A faulty tensor is far from its node's result. It shows itself by being what the next node was given."""
        for operand in self._own.steps[name].operands.values():
            if operand not in self._own.steps or operand in self._certain:
                continue
            for other in islice(self._candidates(operand, self._regions[operand]), _SECOND_THOUGHTS):
                if not 0 < _distance(other.array, self._values[operand]) < np.inf:
                    continue
                values, found = ChainMap({operand: other.array}, self._values), ChainMap({operand: other}, self._found)
                nearer, best, _ = self._nearest(name, values, found)
                if best and best.name != other.name and nearer < min(distance, _NEAR) / 8:
                    self._values[operand], self._found[operand] = other.array, other
                    return True
        return False

    def _is_fused(self, name: str, expected: Array, candidate: Counterpart, distance: float) -> bool:
        """Whether the candidate is rather the result of a later node, such as the ReLU after a convolution."""
        values = ChainMap({name: expected}, self._values)
        for _ in range(_LONGEST_FUSION):
            name = next(iter(self._readers[name]), "")
            if not name or self._own.tensors[name].values.size != expected.size:
                return False
            for operand in self._own.steps[name].operands.values():
                values.setdefault(operand, self._own.tensors[operand].values)
            if (later := self._own.replay(name, values)) is None:
                return False
            if _distance(candidate.array, later.reshape(expected.shape)) < distance / 2:
                return True
            values[name] = later
        return False


def is_like(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape


def _origins(run: Run) -> dict[str, str]:
    """For each tensor, the first that it is only a copy of, in another shape or layout. Later nodes may read either."""
    origins = {name: name for name in run.tensors}
    for name, step in run.steps.items():
        check_cancelled()
        array, operands = run.tensors[name].values, set(step.operands.values()) - run.constants
        for source in operands if len(operands) == 1 else ():
            if any(not _distance(each, array) for each in layouts(run.tensors[source].values, array.shape)):
                origins[name] = origins[source]
    return origins


def _outline(run: Run) -> list[tuple[str, list[str]]]:
    return [(name, [*step.operands.values()]) for name, step in run.steps.items()]


def _noise(array: Array) -> float:
    """The distance that another order of summing can cause."""
    dtype = DType.of(array.dtype)
    return 0 if not dtype.is_float else 1e-4 if dtype.itemsize > 2 else 1e-2


@np.errstate(all="ignore")
def _distance(actual: Array, expected: Array) -> float:
    """The mean gap, as a share of how much the expected values vary. It is 0 only if they are equal."""
    if not is_like(actual, expected):
        return np.inf
    if not ((actual != expected) & ((actual == actual) | (expected == expected))).any():
        return 0.0
    stride = actual.size // _SAMPLE | 1
    a, b = (
        np.clip(np.nan_to_num(each.flat[::stride].astype(np.float64)), -1e100, 1e100) for each in (actual, expected)
    )
    return max(float(abs(a - b).mean() / (abs(b - b.mean()).mean() or abs(b).mean() or 1)), 1e-30)
