"""The coordinates of true elements: count each tile of the mask, then fill its share of the result."""

from functools import lru_cache

import numpy as np

from tensorops.ops.backends.cpu.frames import STREAMED_BYTES, address, pack
from tensorops.ops.backends.cpu.kernel_cache import Kernels
from tensorops.ops.backends.cpu.parallel.team import team_of
from tensorops.ops.backends.reference import structural
from tensorops.ops.planning.tiling import Tiling
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import Shape

_TILE = 2048

# For each byte, the positions of its set bits, followed by whatever.
_SET_BITS = np.argsort(1 - np.unpackbits(np.arange(256, dtype="u1")[:, None], axis=1, bitorder="little"), stable=True)
_SET_BITS = _SET_BITS.astype(np.uint16)


def coordinates(mask: Array, *, axis_first: bool, limits: Limits, kernels: Kernels, threads: int) -> Array:
    tally, fill, team = kernels.get("tally"), kernels.get("coordinates"), team_of(threads, kernels)
    if not (tally and fill and team):
        return structural.nonzero(mask, axis_first=axis_first, limits=limits)
    mask, rank, tiling = np.ascontiguousarray(mask), mask.ndim, Tiling.of(mask.shape, _TILE)
    tiles = pack(rank, tiling.split, tiling.chunk, *mask.shape)

    starts = np.zeros(tiling.total + 1, np.int64)
    orders, rounds = team.plan(tally.address, tiling.total, mask.size)
    team.run(orders + pack(address(mask), address(starts[1:])) + tiles, rounds)
    count = int(np.cumsum(starts, out=starts)[-1])
    structural.enforce_coordinates(count, rank, limits)

    out = buffers.empty((rank, count) if axis_first else (count, rank), np.dtype(np.int64))
    within, traffic = _within_tile(tiling.tile_shape), mask.size + out.nbytes
    element_step, axis_step = (1, count) if axis_first else (rank, 1)
    streams = element_step == 1 and traffic >= STREAMED_BYTES
    frame = pack(*map(address, (mask, starts, out, _SET_BITS, within)), element_step, axis_step, streams)
    orders, rounds = team.plan(fill.address, tiling.total, traffic)
    team.run(orders + frame + tiles, rounds)
    return out


@lru_cache(32)
def _within_tile(shape: Shape) -> Array:
    """For each axis, the coordinate of every position in a tile."""
    return np.indices(shape, np.uint16).reshape(len(shape), -1)
