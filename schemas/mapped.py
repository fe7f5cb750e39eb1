"""Reading a mapped file without keeping it resident. Every page that is read would count as the process's memory."""

import mmap
from collections.abc import Iterator

import numpy as np

from tensorops.schemas.buffers import offset_in
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB, MIB

SMALL = 4 * KIB
"""Up to this size, a copy takes less memory than the pages that a view would keep mapped."""
_PIECE = 8 * MIB
_NEARBY = 2 * MIB  # Reading one byte may map its neighbours up to this far away.


def release(view: Buffer) -> None:
    """Unmaps the pages in and around a view of a read-only mapping. They come back from the page cache when read.

    Any other buffer is left alone.
    """
    file = view.obj if isinstance(view, memoryview) else None
    if view and isinstance(file, mmap.mmap) and memoryview(file).readonly and hasattr(mmap, "MADV_DONTNEED"):
        start = offset_in(memoryview(file), np.frombuffer(view, np.uint8))
        first = max(start // _NEARBY - 1, 0) * _NEARBY
        file.madvise(mmap.MADV_DONTNEED, first, start - first + len(view) + _NEARBY)


def copy_if_small(view: Buffer) -> memoryview:
    """For a model's tensor, since thousands of small ones may lie scattered among the large."""
    if len(view) > SMALL:
        return memoryview(view)
    copy = memoryview(bytes(view))
    release(view)
    return copy


def in_pieces(content: Buffer) -> Iterator[memoryview]:
    """Each is released when the next is asked for."""
    for start in range(0, len(content), _PIECE):
        yield (piece := memoryview(content)[start : start + _PIECE])
        release(piece)
