"""Reducing a chain tile by tile, so that what is reduced never reaches memory."""

from collections import defaultdict

import numpy as np

from tensorops.ops.backends.cpu.chains import Chain
from tensorops.ops.backends.cpu.threads import PARALLEL_BYTES
from tensorops.ops.backends.reference import structural
from tensorops.ops.tiling import Tile, narrowed
from tensorops.schemas.dtypes import Array

# Tiles are shared out by the shape alone, so that a float sum does not depend on the number of threads.
_FEWEST_TASKS = 16


def reduce(chain: Chain, *arrays: Array, how: str, axes: tuple[int, ...]) -> Array:
    dtype, tiling, stages = chain.result.dtype, chain.tiling, chain.stages()
    out = np.empty([1 if axis in axes else size for axis, size in enumerate(tiling.shape)], dtype.numpy)
    combine = getattr(np, how)
    accumulator = np.float64 if dtype.is_float and how == "add" else dtype.numpy

    def partial_of(tile: Tile) -> Array:
        part = chain.compute(stages, arrays, tile)
        return part if all(part.shape[axis] == 1 for axis in axes) else structural.reduce(part, how=how, axes=axes)

    def total_of(tiles: list[Tile]) -> Array:
        parts = map(partial_of, tiles)
        total = next(parts).astype(accumulator if len(tiles) > 1 else dtype.numpy)
        if how == "add" and dtype.is_float:
            total += 0  # A sum starts from +0.0, so it is never -0.0.
        for part in parts:
            combine(total, part, out=total)
        return total

    by_region: defaultdict[tuple[int | None, ...], list[Tile]] = defaultdict(list)
    for tile in map(tiling.tile, range(tiling.total)):
        by_region[tuple(part.start for part in narrowed(tile, out.shape, out.ndim))].append(tile)
    regions = list(by_region.values())

    def fill(tiles: list[Tile]) -> None:
        out[narrowed(tiles[0], out.shape, out.ndim)] = total_of(tiles)

    if chain.traffic + chain.result.nbytes < PARALLEL_BYTES:
        for tiles in regions:
            fill(tiles)
    elif len(regions) >= _FEWEST_TASKS:
        chain.threads.map(fill, regions)
    else:
        length = -(-tiling.total // _FEWEST_TASKS)
        for tiles in regions:
            runs = [tiles[start : start + length] for start in range(0, len(tiles), length)]
            totals = chain.threads.map(total_of, runs)
            out[narrowed(tiles[0], out.shape, out.ndim)] = combine.reduce(totals, dtype=accumulator)
    return out
