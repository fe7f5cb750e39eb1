"""Dividing a computation into stages, and each stage into tasks that need little memory.

A stage ends wherever a result depends on all of its operand: at a reduction or a list of coordinates.
Reductions of one shape along the same axes share a stage, so a masked mean reads its data once.
The division depends only on shapes and the memory allowed, so every attempt makes the same chunks.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

import numpy as np

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, in_dependency_order, place
from tensorops.ops.planning.plan import make_plan
from tensorops.ops.planning.regions import Box, cut, whole
from tensorops.schemas.errors import LimitExceeded
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import UNKNOWN, Shape

_UNBOUNDED = Limits(max_result_bytes=sys.maxsize)
_SHORTEST_RUN = 2**17  # elements of a reduction's result that are worth a task of their own
_MOST_TILES = 2**20


class CannotStream(LimitExceeded):
    """An item cannot be divided into tasks that fit in memory. The detail says why."""


@dataclass(frozen=True)
class Stage:
    """One pass over a shape, the domain, in tiles. A task is a run of tiles that make one box of the results."""

    results: Sequence[Value]
    kind: Structural | None
    """`REDUCE`, `NONZERO`, or `None` if the results have the domain's shape and are only written."""
    tile: Shape = ()
    at_once: int = 1
    """How many tasks fit in memory together."""

    @property
    def computed(self) -> list[Value]:
        """The values that are computed for each tile: the results, or the operands of a reduction or `NONZERO`."""
        return [result.operands[0] if self.kind else result for result in self.results]

    @property
    def domain(self) -> Shape:
        return self.computed[0].shape

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(self.results[0].params["axes"]) if self.kind is Structural.REDUCE else ()

    @cached_property
    def spans(self) -> list[list[range]]:
        """How each axis of the domain is cut."""
        return [
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self.domain, self.tile, strict=True)
        ]

    @cached_property
    def boxes(self) -> int:
        return math.prod(len(spans) for axis, spans in enumerate(self.spans) if axis not in self.reduced)

    @cached_property
    def tiles_per_box(self) -> int:
        return math.prod(len(self.spans[axis]) for axis in self.reduced)

    @cached_property
    def tasks_per_box(self) -> int:
        """More than one only where there would be too few tasks to share out, or to resume from."""
        box_size = math.prod(size for axis, size in enumerate(self.tile) if axis not in self.reduced)
        wanted = 1024 if box_size <= 8 * KIB else 32
        return min(self.tiles_per_box, max(wanted // self.boxes, 1))

    @property
    def tasks(self) -> int:
        return self.boxes * self.tasks_per_box

    def tiles(self, task: int) -> Iterator[Box]:
        box, share = divmod(task, self.tasks_per_box)
        counts = [1 if axis in self.reduced else len(spans) for axis, spans in enumerate(self.spans)]
        cell = np.unravel_index(box, counts) if counts else ()
        choices = [spans if axis in self.reduced else [spans[cell[axis]]] for axis, spans in enumerate(self.spans)]
        start, stop = (self.tiles_per_box * each // self.tasks_per_box for each in (share, share + 1))
        return islice(product(*choices), start, stop)


def divide(results: Sequence[Value], block_shapes: Mapping[Value, Shape | None], memory: int) -> list[Stage]:
    """Stages, in running order, after which every result that is not empty can be read.

    `grains` has each input, with the shape of the blocks that it is stored in. A task takes at most `memory`.
    """
    depth: dict[Value, int] = defaultdict(int)
    groups: defaultdict[tuple[object, ...], list[Value]] = defaultdict(list)
    for value in in_dependency_order(results):
        depth[value] = max((depth[operand] for operand in value.operands), default=0)
        if value.primitive is Structural.NONZERO and value.operands[0].size and value.operands[0].rank:
            depth[value] += 1
            groups[depth[value], value].append(value)
        elif UNKNOWN in value.shape:
            raise CannotStream(f"{value.primitive} is applied to a result whose size depends on data")
        elif value.primitive is Structural.REDUCE and value.operands[0].size:
            depth[value] += 1
            groups[depth[value], value.operands[0].shape, value.params["axes"]].append(value)
    ends = {value for group in groups.values() for value in group}
    for result in dict.fromkeys(results):
        if result not in ends and result.size:
            groups[sys.maxsize, result.shape].append(result)

    stages, given = [], set(block_shapes)
    for key in sorted(groups, key=lambda key: key[0]):  # type: ignore[arg-type, return-value]
        kind = Structural(groups[key][0].primitive) if key[0] != sys.maxsize else None
        stages.append(_tiled(Stage(groups[key], kind), given, block_shapes, memory))
        given.update(groups[key] if kind else ())
    return stages


def _tiled(stage: Stage, given: Container[Value], block_shapes: Mapping[Value, Shape | None], memory: int) -> Stage:
    """Halve the tile, an axis at a time, until it takes a sixteenth of the memory or halving no longer helps."""
    domain, reduced = stage.domain, stage.reduced
    target = min(memory // 16, 64 * MIB)
    is_ordered = stage.kind is Structural.NONZERO  # Its tiles must follow one another in row-major order.
    block_shape = [1] * len(domain)
    for value, _ in cut(stage.computed, whole(domain), given).reads:
        # Aligned at the last axis, which also suits a stack of several arrays.
        blocks = zip(value.shape[::-1], (block_shapes.get(value) or ())[::-1], strict=False)
        for axis, (size, block) in enumerate(blocks, 1):
            if axis <= len(domain) and size == domain[-axis]:
                block_shape[-axis] = max(block_shape[-axis], block)

    def footprint(tile: Sequence[int]) -> int:
        part = cut(stage.computed, whole(tuple(tile)), given)
        kept = math.prod(1 if axis in reduced else size for axis, size in enumerate(tile))
        read = sum(math.prod(map(len, box)) * value.dtype.itemsize for value, box in part.reads)
        plan = make_plan(tile_results(stage, part.values), _UNBOUNDED)
        return read + plan.most_bytes + (8 * kept * len(stage.results) if reduced else 0)

    def halvings(tile: list[int]) -> Iterator[list[int]]:
        others = [axis for axis in range(len(tile)) if axis not in reduced]
        is_roomy = math.prod(tile[axis] for axis in others) >= 2 * _SHORTEST_RUN
        order = [*others, *reduced] if is_roomy else [*reduced, *others]
        order = [axis for axis in order if tile[axis] > 1][: 1 if is_ordered else None]
        for step in (block_shape, [1] * len(tile)):  # A stored block is split only as a last resort.
            for axis in order:
                if tile[axis] > step[axis]:
                    yield [*tile[:axis], -(-tile[axis] // (2 * step[axis])) * step[axis], *tile[axis + 1 :]]

    tile = list(domain)
    needed = footprint(tile)
    while needed > target:
        smaller = next(((half, less) for half in halvings(tile) if (less := footprint(half)) < 0.9 * needed), None)
        if smaller is None:
            break
        tile, needed = smaller
    if needed > memory:
        uncut = sorted(cut(stage.computed, whole(tuple(min(size, 1) for size in domain)), given).uncut)
        raise CannotStream(f"{listing(uncut) if uncut else 'one step'} needs {needed:,} bytes of it at once")
    if math.prod(-(-size // step) for size, step in zip(domain, tile, strict=True)) > _MOST_TILES:
        raise CannotStream(f"it would take more than the fixed limit of {_MOST_TILES:,} chunks")
    return Stage(stage.results, stage.kind, tuple(tile), max(memory // (2 * needed + 1), 1))


def tile_results(stage: Stage, parts: Sequence[Value]) -> list[Value]:
    """The stage's partial results for one tile, given that tile of each computed value."""
    if stage.kind is Structural.NONZERO:
        made = [prim.nonzero(parts[0])]
    elif stage.kind is Structural.REDUCE:
        pairs = zip(stage.results, parts, strict=True)
        made = [prim.reduced(result.params["how"], part, stage.reduced) for result, part in pairs]
    else:
        return list(parts)
    for value, result in zip(made, stage.results, strict=True):
        place([value], result.gpu, parts)
    return made
