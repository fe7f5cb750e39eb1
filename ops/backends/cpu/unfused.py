"""Running a step that has no compiled kernel, one primitive at a time and with the bits that the kernel would give.

Large intermediates live only in tiles, which threads share.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

from tensorops.ops.backends import StepFunction
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.primitives import Primitives
from tensorops.ops.backends.reference import evaluator, unfused
from tensorops.ops.ir.primitives import ALONG_AXES, LEAVES, VIEWS
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.regions import Box, cut, index_of, whole
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import Shape

TILE_BYTES = 2 * MIB
_FEWEST_TILES = 2  # Cutting a graph takes as long as a few passes over a tile.
_SHORTEST_ROW = 256
_READ_PER_WRITTEN = 8  # Reading a reduction's operand takes no memory, but must end soon enough to be cancelled.


class Unfused:
    def __init__(self, runtime: Runtime) -> None:
        self._threads = runtime.threads
        self._on_the_team, self._on_one_thread = Primitives(runtime), Primitives(runtime._replace(threads=Threads(1)))

    def implement(self, step: Step) -> StepFunction:
        if max(_sizes(step.values())) <= _FEWEST_TILES * TILE_BYTES:
            return unfused(step, self._on_the_team.function)
        given = set(step.operands)
        tilings = [(result, _boxes(result, given)) for result in step.results]

        def run(*operands: Array) -> list[Array]:
            arrays = dict(zip(step.operands, operands, strict=True))
            outs = [buffers.empty(result.shape, result.dtype.numpy) for result in step.results]
            for (result, boxes), out in zip(tilings, outs, strict=True):
                self._threads.map(partial(self._fill, result, arrays, out), boxes)
            return outs

        return run

    def _fill(self, result: Value, arrays: dict[Value, Array], out: Array, box: Box) -> None:
        part = cut([result], box, arrays)
        operands = [arrays[value][index_of(needed) or ...] for value, needed in part.reads]
        (out[index_of(box)],) = evaluator(part.values, part.inputs, self._on_one_thread.function)(*operands)


def _sizes(values: Sequence[Value]) -> list[int]:
    """The bytes that each computed value takes, and the last one even if it is a view."""
    computed = [value for value in values if value.primitive not in LEAVES | VIEWS]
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
