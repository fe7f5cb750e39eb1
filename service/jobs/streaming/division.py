"""Dividing a computation into stages, and each stage into tiles that need little memory.

A stage ends where a result depends on more of its operand than a tile can hold. What stays within a short row does not
end one, so a model goes over its batch axis in one pass. Reductions of one shape along the same axes share a stage, so
a masked mean reads its data once. The division depends only on shapes and the memory allowed, so every attempt makes
the same chunks.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.along import taken_along
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, in_dependency_order, place
from tensorops.ops.planning.plan import make_plan
from tensorops.ops.planning.regions import Box, cut_each, shape_of, whole
from tensorops.ops.planning.summation import is_float_sum, one_axis_at_a_time
from tensorops.schemas.errors import LimitExceeded
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import UNKNOWN, Shape
from tensorops.service.jobs.streaming.ordered import FloatProd, FloatScatter, Product, Sum
from tensorops.service.jobs.streaming.stages import Coordinates, Gather, Reduction, Scatter, Stage, TopK

BlockShapes: TypeAlias = Mapping[Value, Shape | None]
"""Each value that can be read, with the shape of the blocks that it is stored in, if any."""

_UNBOUNDED = Limits(max_result_bytes=sys.maxsize)
_FEW_TERMS = 256  # times smaller than what they are computed from
_MOST_TILES = 2**20
_FEWEST_ROWS = 64  # of each operand in a tile of a product, for it to be quick
_MOST_REPEATS = 4  # of decoding a stored block; past this, copying the tensor first costs less


class CannotStream(LimitExceeded):
    """An item cannot be divided into tasks that fit in memory. The detail says why."""


def with_sums_by_axis(results: Sequence[Value]) -> list[Value]:
    """The same, with one axis to each float sum, and to each reduction that can share its stage."""
    order, rewritten = in_dependency_order(results), dict[Value, Value]()
    summed = _summed(order)
    for value in order:
        rewritten[value] = same = value.of(tuple(rewritten[operand] for operand in value.operands))
        is_reduction = value.primitive is Structural.REDUCE and not _rounds_in_turn(value)
        if is_reduction and value.axes[1:] and (value.operands[0].shape, value.axes) in summed:
            rewritten[value] = one_axis_at_a_time(same)
            place([rewritten[value]], value.gpu, same.operands)
    return [rewritten[result] for result in results]


def _summed(values: Sequence[Value]) -> set[tuple[Shape, tuple[int, ...]]]:
    return {(each.operands[0].shape, each.axes) for each in values if is_float_sum(each) and each.axes}


def _rounds_in_turn(value: Value) -> bool:
    """Of a reduction or a scatter."""
    hows = ("multiply",) if value.primitive is Structural.REDUCE else ("add", "multiply")
    return value.dtype.is_float and value.params["how"] in hows


def divide(results: Sequence[Value], block_shapes: BlockShapes, memory: int) -> list[Stage]:
    """Stages, in running order, after which every result that is not empty can be read. A task takes at most `memory`.

    Few stages are tried first. If those do not fit, or repeat much work, every step that can end a stage does.
    """
    divisions, refusal, tried = [], None, None
    for is_eager in (False, True):
        stages = _grouped(results, memory, is_eager)
        if (ends := [list(stage.results) for stage in stages]) == tried:
            break
        tried = ends
        try:
            divisions.append(_tile_all(stages, block_shapes, memory))
        except CannotStream as error:
            refusal = error
        if divisions and not divisions[-1].faults:
            break
    if refusal and not divisions:
        raise refusal
    return min(divisions, key=lambda division: (division.faults, division.copies)).stages


def _target(memory: int) -> int:
    """The memory that a tile should take."""
    return min(memory // 16, 64 * MIB)


def _grouped(results: Sequence[Value], memory: int, is_eager: bool) -> list[Stage]:
    depth: dict[Value, int] = {}
    largest: dict[Value, int] = {}  # in bytes, of the values since the last stage that each is computed from
    groups: defaultdict[tuple[int, type[Stage], object], list[Value]] = defaultdict(list)
    order = in_dependency_order(results)
    summed = _summed(order)
    for value in order:
        depth[value] = max((depth[operand] for operand in value.operands), default=0)
        largest[value] = value.nbytes
        taken = taken_along(value)
        if taken and (found := groups.get((depth[taken.along], TopK, taken.along))):
            fits = (taken.x.shape, value.shape) == (taken.along.operands[0].shape, taken.along.shape)
            if fits and (taken.axis,) == taken.along.axes and depth[taken.x] < depth[taken.along]:
                found.append(value)
                continue
        kind = _kind(value, largest, memory, is_eager)
        if kind is Reduction and (value.operands[0].shape, value.axes) in summed:
            (terms,), kind = value.operands, Sum
            if _FEW_TERMS * terms.nbytes <= largest[terms]:  # Any tasks can share those, unlike their sum.
                depth[value] = depth[terms] = depth[terms] + 1
                largest[terms] = terms.nbytes
                groups[depth[terms], Stage, terms.shape].append(terms)
        if kind:
            depth[value] += 1
            shared = (value.operands[0].shape, value.axes, value.gpu) if issubclass(kind, Reduction) else value
            groups[depth[value], kind, shared].append(value)
        else:
            largest[value] = max([value.nbytes, *(largest[operand] for operand in value.operands)])
    ends = {value for group in groups.values() for value in group}
    for result in dict.fromkeys(results):
        if result not in ends and result.size:
            groups[sys.maxsize, Stage, result.shape].append(result)
    return [key[1](groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def _kind(value: Value, largest: Mapping[Value, int], memory: int, is_eager: bool) -> type[Stage] | None:
    """The kind of stage that a value ends, if any."""
    primitive, operands = value.primitive, value.operands
    if primitive is Structural.NONZERO and operands[0].size and operands[0].rank:
        return Coordinates
    if UNKNOWN in value.shape:
        raise CannotStream(f"{primitive} is applied to a result whose size depends on data")
    if not value.size or not all(operand.size for operand in operands):
        return None

    def bytes_for(operand: Value, elements: int) -> int:
        """When eager, this counts what they are computed from."""
        return (largest[operand] if is_eager else operand.nbytes) * elements // operand.size

    if primitive in (Structural.REDUCE, Structural.TOP_K):
        row = math.prod(operands[0].shape[min(value.axes, default=0) :])
        if is_eager or row == operands[0].size or bytes_for(operands[0], row) > _target(memory) // 8:
            return TopK if primitive is Structural.TOP_K else FloatProd if _rounds_in_turn(value) else Reduction
    elif primitive is Structural.MATMUL:
        if is_eager and max(map(largest.__getitem__, operands)) > max(4 * value.nbytes, _target(memory)):
            return Product  # What follows may need all of it, as `argmax` does.
        lines = zip(operands, value.shape[-2:], strict=True)
        if (
            sum(bytes_for(each, min(count, _FEWEST_ROWS) * operands[0].shape[-1]) for each, count in lines)
            > memory // 8
        ):
            return Product
    elif primitive is Structural.SCATTER and value.params["how"] != "replace" and operands[1].rank:
        if max(largest[operands[1]], is_eager * largest[operands[2]]) > _target(memory):
            return FloatScatter if _rounds_in_turn(value) else Scatter
    elif primitive is Structural.GATHER:
        x, taken = operands[0], taken_along(value)
        row = taken.x.shape[taken.axis] if taken else math.prod(x.shape[value.axes[0] :])
        if bytes_for(x, row) > memory // 8:
            return Gather
    return None


class _Division(NamedTuple):
    stages: list[Stage]
    faults: int
    """How many of them copy an input, repeat much work, or have very large tiles."""
    copies: int


def _tile_all(stages: Sequence[Stage], block_shapes: BlockShapes, memory: int) -> _Division:
    given, tiled, faults = dict(block_shapes), [], 0
    for stage in stages:
        fitted = _Tiler(stage, given, memory).fitted()
        if copied := [
            value for value in fitted.reread if math.prod(given[value] or ()) * value.dtype.itemsize < memory
        ]:
            for value in copied:
                tiled.append(_Tiler(Stage([value]), given, memory, may_split_blocks=False).fitted().stage)
                given[value] = None
            fitted = _Tiler(stage, given, memory).fitted()
        tiled.append(fitted.stage)
        faults += len(copied) + fitted.is_wasteful
        given.update(dict.fromkeys(stage.results))
    return _Division(tiled, faults, len(tiled) - len(stages))


class _Cost(NamedTuple):
    """What the first tile takes."""

    nbytes: int
    work: int
    reads: Sequence[tuple[Value, Box]]


class _Fitted(NamedTuple):
    stage: Stage
    is_wasteful: bool
    reread: list[Value]
    """The inputs whose blocks it would decode many times over."""


class _Tiler:
    def __init__(self, stage: Stage, given: BlockShapes, memory: int, *, may_split_blocks: bool = True) -> None:
        self._stage, self._given, self._memory, self._may_split_blocks = stage, given, memory, may_split_blocks

    def fitted(self) -> _Fitted:
        """Halve the tile, an axis at a time, until it meets the target or halving no longer helps."""
        stage, memory, ones = self._stage, self._memory, (1,) * len(self._stage.domain)
        in_one_piece = self._cost(stage, stage.domain)
        # What even the smallest tile needs, such as a model's weights, is worth spreading over more than one row.
        target = max(_target(memory), min(2 * self._cost(stage, ones).nbytes, memory // 4))
        tile, cost = self._shrunk(stage.domain, in_one_piece, self._block_shape(), target)
        if cost.nbytes > (memory // 4 if self._may_split_blocks else memory):
            tile, cost = self._shrunk(tile, cost, ones, memory // 4 if self._may_split_blocks else target)
        if cost.nbytes > memory:
            uncut = cut_each(stage.needs(whole(ones)), self._given).uncut
            cause = sorted(uncut if uncut or type(stage) is Stage else [stage.results[0].primitive])
            raise CannotStream(f"{listing(cause) if cause else 'one step'} needs {cost.nbytes:,} bytes of it at once")
        tiles = math.prod(-(-size // step) for size, step in zip(stage.domain, tile, strict=True))
        if tiles > _MOST_TILES:
            raise CannotStream(f"it would take more than the fixed limit of {_MOST_TILES:,} chunks")
        is_wasteful = cost.nbytes > memory // 4 or tiles * cost.work > 3 * in_one_piece.work
        if isinstance(stage, Gather):
            stage, cost = self._with_slab(stage, tile, cost)
            x = stage.results[0].operands[0]
            reread = [x] if tiles > _MOST_REPEATS and self._given.get(x) else []
        else:
            reread = [value for value, box in cost.reads if self._is_reread(value, box, tiles)]
        fitted = replace(stage, tile=tile, at_once=max(memory // (2 * cost.nbytes + 1), 1))
        return _Fitted(fitted, is_wasteful, list(dict.fromkeys(reread)))

    def _cost(self, stage: Stage, tile: Shape) -> _Cost:
        check_cancelled()
        stage = replace(stage, tile=tile)
        part = cut_each(stage.needs(whole(tile)), self._given)
        read = sum(math.prod(shape_of(box)) * value.dtype.itemsize for value, box in part.reads)
        plan = make_plan(stage.placed_partials(part.values), _UNBOUNDED)
        return _Cost(read + plan.most_bytes + stage.held_bytes(tile), plan.work, part.reads)

    def _shrunk(self, tile: Shape, cost: _Cost, steps: Shape, target: int) -> tuple[Shape, _Cost]:
        while cost.nbytes > target:
            halves = ((half, self._cost(self._stage, half)) for half in self._stage.halvings(tile, steps))
            smaller = next(((half, less) for half, less in halves if less.nbytes < 0.9 * cost.nbytes), None)
            if smaller is None:
                break
            tile, cost = smaller
        return tile, cost

    def _block_shape(self) -> Shape:
        """For each axis of the domain, the size of the stored blocks that cutting it would cut."""
        domain = self._stage.domain
        sizes = [1] * len(domain)
        for axis in range(len(domain)) if any(self._given.values()) else ():
            thin = whole(replaced(domain, axis, 1))
            for value, box in cut_each(self._stage.needs(thin), self._given).reads:
                for size, span, block in zip(value.shape, box, self._given[value] or (), strict=False):
                    if size == domain[axis] > len(span):
                        sizes[axis] = max(sizes[axis], block)
        return tuple(sizes)

    def _is_reread(self, value: Value, box: Box, tiles: int) -> bool:
        if not (blocks := self._given[value]):
            return False
        sizes = zip(value.shape, box, blocks, strict=True)
        decoded = math.prod(min(-(-len(span) // block) * block, size) for size, span, block in sizes)
        return tiles * decoded > _MOST_REPEATS * value.size

    def _with_slab(self, stage: Gather, tile: Shape, cost: _Cost) -> tuple[Gather, _Cost]:
        """As many rows at once as the target allows, besides the tile itself."""
        (x, _), (axis,) = stage.results[0].operands, stage.results[0].axes
        block = (self._given.get(x) or (1,) * x.rank)[axis]
        stage, most = replace(stage, block=block), min(cost.nbytes + _target(self._memory), self._memory)
        while stage.slab < x.shape[axis]:
            wider = replace(stage, slab=min(max(2 * stage.slab, block), x.shape[axis]))
            allowed = max(most, self._memory // 2) if wider.slab <= block else most
            if (more := self._cost(wider, tile)).nbytes > allowed:
                break
            stage, cost = wider, more
        return stage, cost
