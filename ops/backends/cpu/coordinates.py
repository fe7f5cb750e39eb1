"""The coordinates of true elements: count each span of the mask, then fill its share of the result."""

from functools import lru_cache
from itertools import accumulate

import numpy as np

from tensorops.ops.backends.cpu.kernels import Kernels
from tensorops.ops.backends.cpu.launch import address, pack, scratch
from tensorops.ops.backends.cpu.threads import Threads
from tensorops.ops.backends.reference import structural
from tensorops.ops.tiling import Tiling
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import Shape

_TILE = 2048

# For each byte, the positions of its set bits, followed by whatever.
_SET_BITS = np.argsort(1 - np.unpackbits(np.arange(256, dtype="u1")[:, None], axis=1, bitorder="little"), stable=True)
_SET_BITS = _SET_BITS.astype(np.uint16)


def coordinates(mask: Array, *, axis_first: bool, limits: Limits, kernels: Kernels, threads: Threads) -> Array:
    kernel = kernels.get("coordinates")
    if kernel is None:
        return structural.nonzero(mask, axis_first=axis_first, limits=limits)
    rank, tiling = mask.ndim, Tiling.of(mask.shape, _TILE)
    flat = np.ascontiguousarray(mask).reshape(-1)
    spans = threads.spans(tiling.total, 8 * mask.size)
    counts = threads.map(
        lambda span: int(np.count_nonzero(flat[tiling.offset(span[0]) : tiling.offset(span[1])])), spans
    )
    starts = [0, *accumulate(counts)]
    count = starts[-1]
    structural.enforce_coordinates(count, rank, limits)

    out = buffers.empty((rank, count) if axis_first else (count, rank), np.dtype(np.int64))
    within = _within_tile(tiling.tile_shape)
    frame = pack(
        *map(address, (flat, out, _SET_BITS, within)),
        *((1, count) if axis_first else (rank, 1)),
        *(rank, tiling.split, tiling.chunk, *mask.shape),
    )
    threads.map(
        lambda task: kernel.call(pack(starts[task], starts[task + 1]) + frame, *spans[task], scratch()),
        [task for task, found in enumerate(counts) if found],
    )
    return out


@lru_cache(32)
def _within_tile(shape: Shape) -> Array:
    """For each axis, the coordinate of every position in a tile."""
    return np.indices(shape, np.uint16).reshape(len(shape), -1)
