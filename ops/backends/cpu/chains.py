"""Running a fused chain of elementwise primitives, with whatever kernels are ready.

Once hot, a chain is one compiled loop, or a few with NumPy's transcendental functions between them.
Until then each primitive runs by itself. Either way intermediates live only in cache-sized tiles,
and the bits that come out are the same, save which of two NaNs a product keeps.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from tensorops.ops.backends.cpu.kernel_cache import Kernel, Kernels
from tensorops.ops.backends.cpu.launch import Launcher, launch
from tensorops.ops.backends.cpu.parallel.team import team_of
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.specs import LONGEST_FORMULA, compilable
from tensorops.ops.backends.reference import elementwise
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.planning.plan import Formula, Step, fuse
from tensorops.ops.planning.tiling import Tile, Tiling, narrowed
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array

TILE = 2**16

Stage: TypeAlias = tuple[Step, Callable[..., object]]
"""A part of a chain, and a function of its operands that fills `out`."""


class Chain:
    def __init__(self, step: Step, kernels: Kernels, threads: Threads) -> None:
        self.result, self.operands = step.mapped, step.operands
        self.kernels, self.threads = kernels, threads
        self.tiling = Tiling.of(self.result.shape, TILE)
        self._fused = fuse([self.result], set(self.operands), compilable, LONGEST_FORMULA)
        self._hot: list[Stage] | None = None
        self.whole: Callable[..., Array] | None = None
        """The chain as one compiled loop, once there is one."""

    def __call__(self, *arrays: Array) -> Array:
        stages = self.stages()
        if self.whole:
            return self.whole(*arrays)
        out = buffers.empty(self.result.shape, self.result.dtype.numpy)

        def fill(span: tuple[int, int]) -> None:
            for tile in map(self.tiling.tile, range(*span)):
                self.compute(stages, arrays, tile, out[tile])

        self.threads.map(fill, self.threads.spans(self.tiling.total, self.traffic))
        return out

    @cached_property
    def traffic(self) -> int:
        """Roughly the bytes that a tiled run moves."""
        return 3 * self.result.size * max(sum(step.result.dtype.itemsize for step in self._unfused), 1)

    def stages(self) -> list[Stage]:
        """The quickest way to run the chain now. Asking counts as one use of it."""
        if self._hot is not None:
            return self._hot
        wanted = [step for step in self._fused if compilable(step.result)]
        loops = [
            self.kernels.get(_formula(step), step.result.size * len(_formula(step).instructions)) for step in wanted
        ]
        walk, team = self.kernels.get("walk"), team_of(self.threads.count, self.kernels)
        if not (walk and team and all(loops)):
            return [self._stage(step, walk) for step in self._unfused]
        hot = [self._stage(step, walk) for step in self._fused]
        if len(hot) == 1 and loops and loops[0]:
            self.whole = Launcher(self.result, loops[0], walk, team).compute
        self._hot = hot
        return hot

    def compute(self, stages: list[Stage], arrays: Sequence[Array], tile: Tile, out: Array | None = None) -> Array:
        """One tile of the result."""
        checkpoint()
        shape = self.tiling.shape_of(tile)
        parts = {
            operand: array[narrowed(tile, array.shape, len(shape)) or ...]
            for operand, array in zip(self.operands, arrays, strict=True)
        }
        for (result, operands, _, frees), function in stages:
            part = out if result is self.result and out is not None else np.empty(shape, result.dtype.numpy)
            function(*[parts[operand] for operand in operands], out=part)
            parts[result] = part
            for value in frees:
                del parts[value]
        return parts[self.result]

    @cached_property
    def _unfused(self) -> tuple[Step, ...]:
        return fuse([self.result], set(self.operands), lambda value: False)

    def _stage(self, step: Step, walk: Kernel | None) -> Stage:
        formula = _formula(step)
        loop = self.kernels.get(formula) if compilable(step.result) else None
        if loop is not None and walk is not None:
            return step, partial(launch, loop, walk)
        ((primitive, dtype, registers),) = formula.instructions
        function = elementwise.function(primitive, formula.inputs[registers[-1]], dtype)
        return step._replace(operands=step.result.operands), function


def _formula(step: Step) -> Formula:
    assert step.formula is not None, "every step of a chain is elementwise"
    return step.formula
