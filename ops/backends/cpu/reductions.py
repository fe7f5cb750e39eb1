"""Reducing a chain tile by tile, so that what is reduced never reaches memory."""

from collections import defaultdict
from math import prod

import numpy as np

from tensorops.ops.backends.cpu.chains import TILE, Chain
from tensorops.ops.backends.cpu.launch import launch
from tensorops.ops.backends.cpu.parallel.threads import PARALLEL_BYTES
from tensorops.ops.backends.cpu.specs import LONGEST_FORMULA, compilable
from tensorops.ops.backends.reference import structural
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value, elementwise
from tensorops.ops.planning.plan import Step, fuse
from tensorops.ops.planning.tiling import Tile, Tiling, narrowed
from tensorops.schemas.dtypes import Array, DType

# Tiles are shared out by the shape alone, so that a float sum does not depend on the number of threads.
_FEWEST_TASKS = 16
_RUNNING_TOTALS = 2**14  # that stay in the L2 cache while every layer goes by


class Reduction:
    def __init__(self, step: Step, chain: Chain) -> None:
        self.chain, self.result = chain, step.result
        self.how, self.axes = step.result.params["how"], step.result.params["axes"]
        self.accumulator = DType.FLOAT64 if self.result.dtype.is_float and self.how == "add" else self.result.dtype
        leading = len(self.axes)
        self.is_layered = (
            self.axes == tuple(range(leading)) and leading and prod(chain.result.shape[leading:]) > TILE // 2
        )
        """Whether large layers lie on top of one another. They are then combined one at a time, in order."""
        self._accumulating = self._with_running_total() if self.is_layered else None

    def __call__(self, *arrays: Array) -> Array:
        out = np.empty(self.result.shape, self.result.dtype.numpy)
        if not self._layer_by_layer(arrays, out):
            self._tile_by_tile(arrays, out)
        return out

    def _with_running_total(self) -> Step | None:
        """The chain and one step of the reduction as a single formula, if that can be compiled."""
        total = Value(Structural.INPUT, (), self.accumulator, self.result.shape)
        combined = elementwise(Elementwise(self.how), total, self.chain.result.to(self.accumulator))
        step, *others = fuse([combined], {total, *self.chain.operands}, compilable, LONGEST_FORMULA)
        return step if not others and compilable(combined) else None

    def _layer_by_layer(self, arrays: tuple[Array, ...], out: Array) -> bool:
        """One compiled loop does it all. False if there is none yet."""
        step, chain, leading = self._accumulating, self.chain, len(self.axes)
        if step is None or step.formula is None:
            return False
        loop, walk = (
            chain.kernels.get(step.formula, chain.result.size * len(step.formula.instructions)),
            chain.kernels.get("walk"),
        )
        if loop is None or walk is None:
            return False
        shape, tiling = chain.result.shape, Tiling.of(out.shape[leading:], _RUNNING_TOTALS)
        identity = structural.reduce(np.empty(0, self.accumulator.numpy), how=self.how, axes=(0,))[0]

        def fill(span: tuple[int, int]) -> None:
            for tile in map(tiling.tile, range(*span)):
                totals = np.full(tiling.shape_of(tile), identity)
                under_each_layer = np.broadcast_to(totals, (*shape[:leading], *totals.shape))
                region = (*[slice(None)] * leading, *tile)
                parts = dict(
                    zip(
                        chain.operands,
                        (array[narrowed(region, array.shape, len(shape)) or ...] for array in arrays),
                        strict=True,
                    )
                )
                launch(
                    loop,
                    walk,
                    *(parts.get(operand, under_each_layer) for operand in step.operands),
                    out=under_each_layer,
                )
                out[region] = totals

        chain.threads.map(fill, chain.threads.spans(tiling.total, chain.traffic))
        return True

    def _tile_by_tile(self, arrays: tuple[Array, ...], out: Array) -> None:
        chain, how, axes, accumulator = self.chain, self.how, self.axes, self.accumulator.numpy
        tiling, stages, combine = chain.tiling, chain.stages(), getattr(np, how)

        def partial_of(tile: Tile) -> Array:
            part = chain.compute(stages, arrays, tile)
            return part if all(part.shape[axis] == 1 for axis in axes) else structural.reduce(part, how=how, axes=axes)

        def total_of(tiles: list[Tile]) -> Array:
            parts = map(partial_of, tiles)
            total = next(parts).astype(accumulator if len(tiles) > 1 else out.dtype)
            if how == "add" and self.accumulator.is_float:
                total += 0  # A sum starts from +0.0, so it is never -0.0.
            for part in parts:
                combine(total, part, out=total)
            return total

        def fill(tiles: list[Tile]) -> None:
            out[narrowed(tiles[0], out.shape, out.ndim)] = total_of(tiles)

        by_region: defaultdict[tuple[int | None, ...], list[Tile]] = defaultdict(list)
        for tile in map(tiling.tile, range(tiling.total)):
            by_region[tuple(part.start for part in narrowed(tile, out.shape, out.ndim))].append(tile)
        regions = list(by_region.values())

        if chain.traffic + chain.result.nbytes < PARALLEL_BYTES:
            chain.threads.map(fill, regions, at_once=1)
        elif len(regions) >= _FEWEST_TASKS or self.is_layered:
            chain.threads.map(fill, regions)
        else:
            length = -(-tiling.total // _FEWEST_TASKS)
            for tiles in regions:
                totals = chain.threads.map(
                    total_of, [tiles[start : start + length] for start in range(0, len(tiles), length)]
                )
                out[narrowed(tiles[0], out.shape, out.ndim)] = combine.reduce(totals, dtype=accumulator)
