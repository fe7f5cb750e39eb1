"""A stage's results, read back from the files that its tasks wrote."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tensorops.ops.ir.orders import in_a_tree
from tensorops.ops.planning.regions import Box, index_of, shape_of
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files.sources import RawFile, Source
from tensorops.service.store.files.paths import StoragePath

Combine: TypeAlias = Callable[[Array, Array], Array]
"""Of an earlier and a later partial result."""
ReadCell: TypeAlias = Callable[[Sequence[StoragePath], Shape, Box], Array]
"""Given a cell's files and its shape, a box within it."""


@dataclass(frozen=True)
class Chunks:
    """A grid of cells, each in the files that one or more tasks wrote."""

    dtype: DType
    edges: Sequence[Sequence[int]]
    """For each axis, where the cells start, and where the last one ends."""
    files: Sequence[Sequence[StoragePath]]
    """For each cell in row-major order, the files of its partial results."""
    read_cell: ReadCell
    block_shape = None
    fingerprint = ""

    @cached_property
    def shape(self) -> Shape:
        return tuple(edges[-1] for edges in self.edges)

    def read(self, box: Box) -> Array:
        touched = [
            range(bisect.bisect_right(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
            for edges, span in zip(self.edges, box, strict=True)
        ]
        out = np.empty(shape_of(box), self.dtype.numpy)
        for cell in itertools.product(*touched) if out.size else ():
            held = tuple(range(edges[n], edges[n + 1]) for edges, n in zip(self.edges, cell, strict=True))
            common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, box, strict=True))
            if 0 not in shape_of(common):
                number = np.ravel_multi_index(cell, [len(edges) - 1 for edges in self.edges]) if cell else 0
                within = tuple(range(part.start, part.stop) for part in index_of(common, held))
                part = self.read_cell(self.files[int(number)], shape_of(held), within)
                if common == box:
                    return np.asarray(part, self.dtype.numpy)
                out[index_of(common, box)] = part
        return out


@dataclass(frozen=True)
class Transposed:
    source: Source
    block_shape = None
    fingerprint = ""

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return self.source.shape[::-1]

    def read(self, box: Box) -> Array:
        return self.source.read(box[::-1]).T


def read_combined(
    dtype: DType, bytes_before: int, combine: Combine, files: Sequence[StoragePath], shape: Shape, box: Box
) -> Array:
    """A `ReadCell`. `bytes_before` is what the results that come before this one in a file take, for each element."""
    layout = Layout(dtype.numpy, shape, bytes_before * math.prod(shape))
    with np.errstate(all="ignore"):
        total = in_a_tree(combine, (RawFile(file, layout).read(box) for file in files))
        return np.asarray(total, dtype.numpy)
