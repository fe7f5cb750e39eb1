"""Running a step one primitive at a time, with its large intermediates only ever in tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from tensorops.ops.backends import StepFunction
from tensorops.ops.ir.primitives import ALONG_AXES, LEAVES, VIEWS
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.products import im2col_views
from tensorops.ops.planning.regions import Box, cut, index_of, whole
from tensorops.ops.reference import evaluator
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import Shape

TILE_BYTES = 2 * MIB
_FEWEST_TILES = 2  # Cutting a graph takes as long as a few passes over a tile.
_SHORTEST_ROW = 256
_READ_PER_WRITTEN = 8  # Reading a reduction's operand takes no memory, but must end soon enough to be cancelled.


def needs_tiles(step: Step) -> bool:
    return max(_sizes(step.values())) > _FEWEST_TILES * TILE_BYTES


def in_tiles(
    step: Step, function_for: Callable[[Value], Callable[..., Array]], each: Callable[[Any, Sequence[Box]], list[Any]]
) -> StepFunction:
    """`each` applies a function to every box, perhaps on several threads."""
    tilings = [(result, _boxes(result, set(step.operands))) for result in step.results]

    def fill(result: Value, arrays: dict[Value, Array], out: Array, box: Box) -> None:
        part = cut([result], box, arrays)
        operands = [arrays[value][index_of(needed) or ...] for value, needed in part.reads]
        (out[index_of(box)],) = evaluator(part.values, part.inputs, function_for)(*operands)

    def run(*operands: Array) -> list[Array]:
        arrays = dict(zip(step.operands, operands, strict=True))
        outs = [buffers.empty(result.shape, result.dtype.numpy) for result in step.results]
        for (result, boxes), out in zip(tilings, outs, strict=True):
            each(partial(fill, result, arrays, out), boxes)
        return outs

    return run


def _sizes(values: Sequence[Value]) -> list[int]:
    """The bytes that each computed value takes, and the last one even if it is a view."""
    computed = [value for value in values if value.primitive not in LEAVES | VIEWS] + [*im2col_views(values)]
    read = [value.operands[0].nbytes // _READ_PER_WRITTEN for value in computed if value.primitive in ALONG_AXES]
    return [values[-1].nbytes, *(value.nbytes for value in computed), *read]


def _boxes(result: Value, given: set[Value]) -> Sequence[Box]:
    """Cut one axis after another until the intermediates are small, but none whose parts would repeat much work."""
    tile: Shape = result.shape
    before = _sizes(in_dependency_order([result], given))
    for axis, size in enumerate(result.shape):
        extent = max(size * TILE_BYTES // max(before), _SHORTEST_ROW if axis == result.rank - 1 else 1)
        if extent < size and max(before) > 1.5 * TILE_BYTES:
            smaller = (*tile[:axis], extent, *tile[axis + 1 :])
            after = _sizes(in_dependency_order(cut([result], whole(smaller), given).values))
            if sum(after) * size <= 1.5 * sum(before) * extent:
                tile, before = smaller, after
    spans = [
        [range(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(result.shape, tile, strict=True)
    ]
    return list(product(*spans))
