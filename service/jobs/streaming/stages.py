"""The kinds of stage. Each says what one tile needs, how tiles' results combine, and how they are read back."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.along import take_along, taken_along
from tensorops.ops.ir.orders import in_a_tree
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, constant, place
from tensorops.ops.planning.regions import Box, index_of, shape_of, whole
from tensorops.ops.reference import elementwise, reductions, sorting
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files.sources import Source
from tensorops.service.jobs.streaming.chunks import Chunks, Combine, ReadCell, Transposed, read_combined
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath

Needs: TypeAlias = Sequence[tuple[Value, Box]]
Build: TypeAlias = Callable[[Sequence[Value]], list[Value]]
Evaluate: TypeAlias = Callable[[Needs, Build | None, Sequence[Array]], list[Array]]
"""Computes boxes of values, or what is built on those and then on some arrays."""

_FEWEST_TASKS, _MOST_TASKS = 32, 1024
_LEAVES_PER_TASK = 4
_SHORTEST_RUN = 2**17  # elements of a reduction's result that are worth a task of their own
_LONGEST_GAP = MIB  # Between two rows that are further apart, a second read costs less than reading on.


@dataclass(frozen=True)
class Stage:
    """One pass over a shape, the domain, in tiles.

    This plain kind writes values of one shape. The others cut an axis that their primitive needs all of. A cell of
    their results is then a tree of leaves, each of one tile or of several in turn, and a task is a subtree.
    """

    results: Sequence[Value]
    tile: Shape = ()
    at_once: int = 1
    """How many tasks fit in memory together."""

    @property
    def domain(self) -> Shape:
        return self.results[0].shape

    @property
    def reduced(self) -> tuple[int, ...]:
        """The axes of the domain along which tiles are combined."""
        return ()

    @property
    def result_axes(self) -> Sequence[int | None]:
        """For each axis of a result, the domain's that it is cut like, if any."""
        return [None if axis in self.reduced else axis for axis in range(len(self.domain))]

    def needs(self, box: Box) -> Needs:
        return [(result, box) for result in self.results]

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        """One tile's results, given what it needs."""
        return list(parts)

    def continued(self, box: Box, parts: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        """The results of a leaf's later tile, given also those of the tile before."""
        raise NotImplementedError

    def placed_partials(self, parts: Sequence[Value], box: Box = ()) -> list[Value]:
        """With a box, the last parts are the results of the tile before."""
        count = len(self.results)
        made = self.continued(box, parts[:-count], parts[-count:]) if box else self.partials(parts)
        place(made, self.results[0].gpu, parts)
        return made

    def compute(self, box: Box, evaluate: Evaluate) -> list[Array]:
        return evaluate(self.needs(box), None if type(self) is Stage else self.placed_partials, ())

    def leaf_total(self, boxes: Iterator[Box], evaluate: Evaluate) -> list[Array]:
        totals = self.compute(next(boxes), evaluate)
        for box in boxes:
            totals = evaluate(self.needs(box), partial(self.placed_partials, box=box), totals)
        return totals

    def run(self, task: int, evaluate: Evaluate) -> list[Array]:
        """What the task writes."""
        number, share = divmod(task, self.tasks_per_cell)
        counts = [1 if axis in self.reduced else len(spans) for axis, spans in enumerate(self.spans)]
        cell = [spans[at] for spans, at in zip(self.spans, _unravel(number, counts), strict=True)]

        def in_the_cell(along: Box) -> Box:
            return tuple(
                along[self.reduced.index(axis)] if axis in self.reduced else own for axis, own in enumerate(cell)
            )

        leaves = range(self.leaves)[share * self.leaves_per_task :][: self.leaves_per_task]
        totals = (self.leaf_total(map(in_the_cell, self.leaf(leaf)), evaluate) for leaf in leaves)
        return self.to_write(in_a_tree(self.merged, totals))

    def merged(self, totals: list[Array], parts: list[Array]) -> list[Array]:
        return [self._combine(result)(*pair) for result, *pair in zip(self.results, totals, parts, strict=True)]

    def to_write(self, totals: list[Array]) -> list[Array]:
        return [np.asarray(total, result.dtype.numpy) for total, result in zip(totals, self.results, strict=True)]

    def written(self, folder: StoragePath) -> list[Source]:
        """The results, once every task has its file in the folder."""
        edges = [
            [0, size] if axis is None else [0, *(span.stop for span in self.spans[axis])]
            for axis, size in zip(self.result_axes, self.results[0].shape, strict=True)
        ]
        files = self._files(folder)
        return [Chunks(result.dtype, edges, files, self._reader(number)) for number, result in enumerate(self.results)]

    def cell_size(self, tile: Sequence[int]) -> int:
        """How many elements of each result a tile of this shape contributes to."""
        sizes = zip(self.result_axes, self.results[0].shape, strict=True)
        return math.prod(size if axis is None else tile[axis] for axis, size in sizes)

    def held_bytes(self, tile: Sequence[int]) -> int:
        """What a task holds besides one tile's own memory."""
        return 8 * self.cell_size(tile) * len(self.results) if self.reduced else 0

    @cached_property
    def spans(self) -> list[list[range]]:
        """How each axis of the domain is cut."""
        return [
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self.domain, self.tile, strict=True)
        ]

    @cached_property
    def cells(self) -> int:
        return math.prod(len(spans) for axis, spans in enumerate(self.spans) if axis not in self.reduced)

    @cached_property
    def leaves(self) -> int:
        """For each cell."""
        return math.prod(len(self.spans[axis]) for axis in self.reduced)

    def leaf(self, number: int) -> Iterator[Box]:
        """Its tiles, on the reduced axes."""
        choices = [self.spans[axis] for axis in self.reduced]
        yield tuple(spans[at] for spans, at in zip(choices, _unravel(number, [*map(len, choices)]), strict=True))

    @cached_property
    def leaves_per_task(self) -> int:
        """A power of two. It is less than a cell only where there would be too few tasks to share or to resume from."""
        most = _MOST_TASKS if self.cell_size(self.tile) <= 8 * KIB else _FEWEST_TASKS
        wanted = min(max(self.cells * self.leaves // _LEAVES_PER_TASK, _FEWEST_TASKS), most)
        return 1 << ((self.leaves - 1) // max(wanted // self.cells, 1)).bit_length()

    @property
    def tasks_per_cell(self) -> int:
        return -(-self.leaves // self.leaves_per_task)

    @property
    def tasks(self) -> int:
        return self.cells * self.tasks_per_cell

    def halvings(self, tile: Shape, steps: Shape) -> Iterator[Shape]:
        """The smaller tiles to try, best first. Their sizes are multiples of the steps."""
        others = [axis for axis in range(len(tile)) if axis not in self.reduced]
        is_roomy = math.prod(tile[axis] for axis in others) >= 2 * _SHORTEST_RUN
        for axis in [*others, *self.reduced] if is_roomy else [*self.reduced, *others]:
            if tile[axis] > steps[axis]:
                yield replaced(tile, axis, -(-tile[axis] // (2 * steps[axis])) * steps[axis])

    def _combine(self, result: Value) -> Combine:
        return partial(_apply, Elementwise(_how(result)))

    def _files(self, folder: StoragePath) -> list[list[StoragePath]]:
        shares = range(self.tasks_per_cell)
        return [[folder / str(cell * len(shares) + share) for share in shares] for cell in range(self.cells)]

    def _reader(self, number: int) -> ReadCell:
        result, before = self.results[number], sum(each.dtype.itemsize for each in self.results[:number])
        return partial(read_combined, result.dtype, before, self._combine(result))


def _unravel(number: int, counts: Sequence[int]) -> Sequence[Any]:
    return np.unravel_index(number, counts) if counts else ()


def _apply(primitive: Elementwise, earlier: Array, later: Array) -> Array:
    return np.asarray(elementwise.function(primitive, dtype := DType.of(later.dtype), dtype)(earlier, later))


def _how(result: Value) -> str:
    return str(result.params.get("how", "add"))


class Reduction(Stage):
    """Reductions of one shape along the same axes."""

    @property
    def domain(self) -> Shape:
        return self.results[0].operands[0].shape

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.results[0].axes

    def needs(self, box: Box) -> Needs:
        return [(result.operands[0], box) for result in self.results]

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        pairs = zip(self.results, parts, strict=True)
        return [prim.reduced(result.params["how"], part, self.reduced) for result, part in pairs]

    def _combine(self, result: Value) -> Combine:
        return partial(_reduce_both, _how(result))


def _reduce_both(how: str, earlier: Array, later: Array) -> Array:
    if how == "add":  # The same bits, since no partial sum is -0.0, and in a fraction of the time.
        return reductions.with_one_nan(np.add(earlier, later, out=buffers.empty(later.shape, later.dtype)))
    return reductions.reduce(np.stack([earlier, later]), how=how, axes=(0,))[0, ...]


class Scatter(Stage):
    """A scatter that combines, as a histogram's does. The domain is the shape of its updates."""

    @property
    def domain(self) -> Shape:
        return self.results[0].operands[2].shape

    @property
    def reduced(self) -> tuple[int, ...]:
        (axis,), indices = self.results[0].axes, self.results[0].operands[1]
        return tuple(range(axis, axis + indices.rank))

    @property
    def result_axes(self) -> Sequence[int | None]:
        return [*range(self.reduced[0]), None, *range(self.reduced[-1] + 1, len(self.domain))]

    def needs(self, box: Box) -> Needs:
        """The first tile starts from the tensor, and the others from what changes nothing."""
        (x, indices, updates), start, stop = self.results[0].operands, self.reduced[0], self.reduced[-1] + 1
        if any(span.start for span in box[start:stop]):
            low, high = x.dtype.bounds
            neutral = {"add": -0.0 if x.dtype.is_float else 0, "multiply": 1, "maximum": low, "minimum": high}
            x = prim.broadcast_to(constant(neutral[_how(self.results[0])], x.dtype), x.shape)
        return [(x, (*box[:start], range(x.shape[start]), *box[stop:])), (indices, box[start:stop]), (updates, box)]

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        return [replace(self.results[0], operands=tuple(parts), shape=parts[0].shape)]


class TopK(Stage):
    """The positions that `top_k` finds, and then whatever is taken at them.

    A task's file has its best positions, those elements, and the elements that were compared.
    """

    @property
    def domain(self) -> Shape:
        return self.results[0].operands[0].shape

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.results[0].axes

    @cached_property
    def _picked_from(self) -> list[Value]:
        taken = filter(None, map(taken_along, self.results[1:]))
        return [*(each.x for each in taken), self.results[0].operands[0]]

    def needs(self, box: Box) -> Needs:
        return [(value, box) for value in self._picked_from]

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        (axis,), keys = self.reduced, parts[-1]
        found = prim.top_k(keys, min(self.results[0].params["k"], keys.shape[axis]), axis)
        return [found, *(take_along(part, found, axis) for part in parts)]

    def compute(self, box: Box, evaluate: Evaluate) -> list[Array]:
        found, *picked = super().compute(box, evaluate)
        return [found + box[self.reduced[0]].start, *picked]

    def merged(self, totals: list[Array], parts: list[Array]) -> list[Array]:
        """The earlier tile's candidates go first, so they win a tie."""
        (axis,) = self.reduced
        joined = [np.concatenate(pair, axis) for pair in zip(totals, parts, strict=True)]
        best = sorting.top_k(joined[-1], k=min(self.results[0].params["k"], joined[-1].shape[axis]), axis=axis)
        return [np.take_along_axis(each, best, axis) for each in joined]

    def to_write(self, totals: list[Array]) -> list[Array]:
        return totals

    def held_bytes(self, tile: Sequence[int]) -> int:
        return 8 * super().held_bytes(tile)

    def _reader(self, number: int) -> ReadCell:
        return partial(self._read_best, number)

    def _read_best(self, number: int, files: Sequence[StoragePath], shape: Shape, box: Box) -> Array:
        (axis,), dtypes = self.reduced, [DType.INT64, *(value.dtype for value in self._picked_from)]
        lines = (*index_of(box[:axis]), slice(None), *index_of(box[axis + 1 :]))

        def candidates(file: StoragePath) -> list[Array]:
            with storage_errors():
                content = file.read()
            starts = list(accumulate((dtype.itemsize for dtype in dtypes), initial=0))
            count = len(content) // starts[-1]
            return [
                np.frombuffer(content, dtype.numpy, count, start * count).reshape(replaced(shape, axis, -1))[lines]
                for dtype, start in zip(dtypes, starts, strict=False)
            ]

        best = reduce(self.merged, map(candidates, files))[number]
        return best[(*[slice(None)] * axis, *index_of(box[axis : axis + 1]))]


@dataclass(frozen=True)
class Gather(Stage):
    """A gather along a long axis. A tile computes its indices, and then only the runs of rows that they name."""

    slab: int = 1
    """How many rows are computed at once, at most."""
    block: int = 1
    """How many rows are stored together."""

    def needs(self, box: Box) -> Needs:
        (_, indices), (axis,) = self.results[0].operands, self.results[0].axes
        return [(indices, box[axis : axis + indices.rank]), self._rows(box, range(self.slab))]

    def held_bytes(self, tile: Sequence[int]) -> int:
        """The result, the rows on their way into it, and the indices' order."""
        _, named = self.needs(whole(tuple(tile)))[0]
        return 2 * math.prod(tile) * self.results[0].dtype.itemsize + 32 * math.prod(shape_of(named))

    def compute(self, box: Box, evaluate: Evaluate) -> list[Array]:
        (result,), (axis,) = self.results, self.results[0].axes
        indices = evaluate(self.needs(box)[:1], None, ())[0].reshape(-1)
        order = np.argsort(indices)
        ascending = indices[order]
        row = shape_of(self._rows(box, range(1))[1])
        gap = max(_LONGEST_GAP // (math.prod(row) * result.dtype.itemsize), self.block)
        ends_a_run = (np.diff(ascending // self.slab) > 0) | (np.diff(ascending) > gap)
        out, before = np.empty(replaced(row, axis, indices.size), result.dtype.numpy), list[Any]([slice(None)] * axis)
        for start, stop in pairwise([0, *(np.flatnonzero(ends_a_run) + 1), indices.size]):
            run = range(int(ascending[start]), int(ascending[stop - 1]) + 1)
            (rows,) = evaluate([self._rows(box, run)], None, ())
            out[(*before, order[start:stop])] = rows[(*before, ascending[start:stop] - run.start)]
        return [out.reshape(shape_of(box))]

    def _rows(self, box: Box, rows: range) -> tuple[Value, Box]:
        (x, indices), (axis,) = self.results[0].operands, self.results[0].axes
        return x, (*box[:axis], rows, *box[axis + indices.rank :])


class Coordinates(Stage):
    """The coordinates of what is not zero. Its tiles must follow one another in row-major order."""

    @property
    def domain(self) -> Shape:
        return self.results[0].operands[0].shape

    def needs(self, box: Box) -> Needs:
        return [(self.results[0].operands[0], box)]

    def partials(self, parts: Sequence[Value]) -> list[Value]:
        return [prim.nonzero(parts[0])]

    def compute(self, box: Box, evaluate: Evaluate) -> list[Array]:
        (found,) = super().compute(box, evaluate)
        found += np.array([span.start for span in box])
        return [found]

    def cell_size(self, tile: Sequence[int]) -> int:
        return math.prod(tile)

    def halvings(self, tile: Shape, steps: Shape) -> Iterator[Shape]:
        later = [axis for axis, size in enumerate(tile) if size > 1][1:]
        return (half for half in super().halvings(tile, steps) if all(half[axis] == tile[axis] for axis in later))

    def written(self, folder: StoragePath) -> list[Source]:
        rank = len(self.domain)
        with storage_errors():
            files = folder.listing()
        ends = accumulate((files[str(task)]["size"] // (8 * rank) for task in range(self.tasks)), initial=0)
        coordinates = Chunks(DType.INT64, [list(ends), [0, rank]], self._files(folder), self._reader(0))
        return [Transposed(coordinates) if self.results[0].params["axis_first"] else coordinates]
