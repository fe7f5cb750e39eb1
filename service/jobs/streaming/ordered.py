"""The stages that add or multiply floats along an axis that they cut. They keep to `ir.orders`, so no bit changes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.along import positions
from tensorops.ops.ir.orders import LANES, PRODUCT_BLOCK, RUN, SUM_BLOCK
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.planning.regions import Box, factors_of
from tensorops.ops.planning.summation import in_turn, is_float_sum
from tensorops.ops.reference import reductions
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.streaming.stages import Evaluate, Needs, Reduction, Scatter, Stage

_FEW_LANES = 4
_FEWEST_TERMS = 8  # of each line in a task, or writing its totals would take longer than adding them
_SHORTEST_ROW = 2**14  # elements; down to this, whole columns are quicker than lanes that go from tile to tile


class Sum(Reduction):
    """Reductions along one axis, a float sum among them.

    A tile of 2^n blocks is a subtree. Shorter tiles hand on a block's lanes, or the few of them that they fill.
    """

    @property
    def _length(self) -> int:
        return self.domain[self.reduced[0]]

    @cached_property
    def _lanes(self) -> int:
        """How many are handed on."""
        size = self.tile[self.reduced[0]]
        return 0 if size >= min(self._length, SUM_BLOCK) else size if LANES % size == 0 else LANES

    @cached_property
    def leaves(self) -> int:
        if not self._lanes:
            return super().leaves
        blocks, rest = divmod(self._length, SUM_BLOCK)
        return -(-(blocks * LANES + min(rest, LANES)) // self._lanes)

    @cached_property
    def leaves_per_task(self) -> int:
        return max(super().leaves_per_task, _power_of_two_in(max(_FEWEST_TERMS * self.leaves // self._length, 1)))

    def leaf(self, number: int) -> Iterator[Box]:
        if not self._lanes:
            return super().leaf(number)
        (block, lane), size = divmod(number * self._lanes, LANES), self.tile[self.reduced[0]]
        start, stop = block * SUM_BLOCK, min((block + 1) * SUM_BLOCK, self._length)
        if size == self._lanes:
            return ((range(first, min(first + size, stop)),) for first in range(start + lane, stop, LANES))
        return ((range(*pair),) for pair in pairwise([start, *range(start - start % size + size, stop, size), stop]))

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        return self.continued((), parts, ()) if self._lanes else super().partials(parts)

    def continued(self, box: Box, parts: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        (axis,), width, made = self.reduced, self._lanes, []
        skipped = box[axis].start % width if totals else 0
        for number, (result, x) in enumerate(zip(self.results, parts, strict=True)):
            earlier, how, zero = totals[number : number + 1], result.params["how"], constant(0, result.dtype)
            if is_float_sum(result):
                sizes = skipped, -(skipped + x.shape[axis]) % width
                before, after = (prim.broadcast_to(zero, replaced(x.shape, axis, size)) for size in sizes)
                terms = prim.concat([*earlier, before, x.to(result.dtype), after], axis)
                made.append(in_turn(prim.reshape(terms, replaced(x.shape, axis, 1, -1, width)), axis))
            else:
                made.append(prim.reduced(how, prim.concat([*earlier, x], axis), (axis,)))
        return made

    def leaf_total(self, boxes: Iterator[Box], evaluate: Evaluate) -> list[Array]:
        pairs = zip(self.results, super().leaf_total(boxes, evaluate), strict=True)
        return [
            reductions.reduce(total, **result.params) if self._lanes > 1 and is_float_sum(result) else total
            for result, total in pairs
        ]

    def held_bytes(self, tile: Sequence[int]) -> int:
        return super().held_bytes(tile) + 8 * self.cell_size(tile) * self._lanes * sum(map(is_float_sum, self.results))

    def halvings(self, tile: Shape, steps: Shape) -> Iterator[Shape]:
        (axis,), has_long_rows = self.reduced, self.cell_size(tile) >= 2 * _SHORTEST_ROW
        halves = [*super().halvings(tile, steps)]
        if tile[axis] <= SUM_BLOCK and has_long_rows:
            halves.sort(key=lambda half: half[axis] != tile[axis])
        for half in halves:
            power = _power_of_two_in(half[axis])
            is_aligned = half[axis] != tile[axis] and (power >= SUM_BLOCK or power % steps[axis] == 0)
            yield replaced(half, axis, power) if is_aligned else half
        if tile[axis] > _FEW_LANES and _FEW_LANES % steps[axis] == 0:  # All the lanes may take more than a half saves.
            yield replaced(tile, axis, _FEW_LANES)


class Product(Stage):
    """A matrix product. The domain is its shape and then the inner axis, of which a tile has 2^n runs."""

    @property
    def domain(self) -> Shape:
        return (*self.results[0].shape, self.results[0].operands[0].shape[-1])

    @property
    def reduced(self) -> tuple[int, ...]:
        return (self.results[0].rank,)

    @property
    def result_axes(self) -> Sequence[int | None]:
        return range(self.results[0].rank)

    @property
    def _tiles_per_leaf(self) -> int:
        return max(PRODUCT_BLOCK // self.tile[-1], 1)

    @cached_property
    def leaves(self) -> int:
        return -(-len(self.spans[-1]) // self._tiles_per_leaf)

    def leaf(self, number: int) -> Iterator[Box]:
        return zip(self.spans[-1][number * self._tiles_per_leaf : (number + 1) * self._tiles_per_leaf], strict=True)

    def needs(self, box: Box) -> Needs:
        return factors_of(self.results[0], box[:-1], box[-1])

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        a, b = parts
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return [replace(self.results[0], operands=(a, b), shape=shape)]

    def continued(self, box: Box, parts: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        (a, b), runs = parts, (slice(start, start + RUN) for start in range(0, len(box[-1]), RUN))
        products = (self.partials([prim.slice_axis(a, -1, run), prim.slice_axis(b, -2, run)])[0] for run in runs)
        return [sum(products, totals[0])]

    def halvings(self, tile: Shape, steps: Shape) -> Iterator[Shape]:
        for half in super().halvings(tile, steps):
            if half[-1] == tile[-1]:
                yield half
            elif tile[-1] > RUN:
                yield (*half[:-1], max(_power_of_two_in(half[-1]), RUN))


def _power_of_two_in(size: int) -> int:
    return 1 << size.bit_length() - 1


class _InTurn(Stage):
    """From the first element to the last, so one task goes through all the tiles of a cell."""

    leaves = 1

    def leaf(self, number: int) -> Iterator[Box]:
        return product(*(self.spans[axis] for axis in self.reduced))

    def halvings(self, tile: Shape, steps: Shape) -> Iterator[Shape]:
        """Tiles have to follow one another in row-major order."""
        later = [axis for axis in self.reduced if tile[axis] > 1][1:]
        return (half for half in super().halvings(tile, steps) if all(half[axis] == tile[axis] for axis in later))


class FloatProd(_InTurn, Reduction):
    """Products of floats along axes."""

    def continued(self, box: Box, parts: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        first, *others = (positions(parts[0].shape, axis) for axis in self.reduced)
        is_first = sum(others, first).eq(0)
        return self.partials([select(is_first, total * x, x) for total, x in zip(totals, parts, strict=True)])


class FloatScatter(_InTurn, Scatter):
    """A scatter that adds or multiplies floats."""

    def continued(self, box: Box, parts: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        return self.partials([*totals, *parts[1:]])
