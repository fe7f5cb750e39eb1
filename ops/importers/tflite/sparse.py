"""Where the stored elements of a sparse tensor go.

It is a tree with a level for each axis, and one more for each axis that is cut into blocks. A level is dense, or
compressed as the rows of a CSR matrix are.
"""

from math import prod

import numpy as np

from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.tflite.schema import Level, Sparsity
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

_DENSE, _COMPRESSED = 0, 1
_INDEX_DTYPES = {1: "<i4", 2: "<u2", 3: "u1"}


def places(file: File, table: Table, shape: Shape) -> Array:
    """Their positions in the flattened tensor. A ValueError or a LookupError stands for damage."""
    order, blocked = table.integers(Sparsity.TRAVERSAL_ORDER), table.integers(Sparsity.BLOCK_MAP)
    levels = dict(zip(order, table.tables(Sparsity.LEVELS), strict=True))
    if sorted(order) != [*range(len(shape) + len(blocked))] or min(blocked, default=0) < 0:
        raise ValueError("the levels are not the axes")
    sizes, strides = list(shape), [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in blocked:
        if (block := levels[len(sizes)].number(Level.DENSE_SIZE, "i")) < 1 or sizes[axis] % block:
            raise ValueError("the blocks do not fill an axis")
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    found: Array = np.zeros(1, np.int64)
    for axis, level in levels.items():
        kind, size = level.number(Level.FORMAT, "b"), sizes[axis]
        if kind == _DENSE and level.number(Level.DENSE_SIZE, "i") == size:
            file.spend(max(len(found), 1) * size)
            found = (found[:, None] + np.arange(size) * strides[axis]).ravel()
            continue
        segments, indices = (_integers(level, field) for field in (Level.SEGMENTS, Level.INDICES))
        is_whole = kind == _COMPRESSED and len(segments) == len(found) + 1 and segments[0] == 0
        if not is_whole or segments[-1] != len(indices) or ((indices < 0) | (indices >= size)).any():
            raise ValueError("a level does not suit its axis")
        found = np.repeat(found, np.diff(segments)) + indices * strides[axis]
    return found


def _integers(level: Table, field: int) -> Array:
    """A union of vectors, whose kind is the field before it."""
    dtype = np.dtype(_INDEX_DTYPES[level.number(field - 1, "B")])
    return np.frombuffer(level.table(field).data(0, dtype.itemsize), dtype).astype(np.int64)
