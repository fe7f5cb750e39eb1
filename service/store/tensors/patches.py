"""A patch: new bytes for some places of a tensor. Applying one twice, or a log from any earlier point, is harmless."""

import mmap
import struct
from typing import Any, Self

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import MIB

PAGE = mmap.PAGESIZE
_AT_ONCE = 8 * MIB
_HEAD = struct.Struct("<qq")  # the count of runs, and their width


class Patch:
    """Runs of bytes, all of one width. Two patches are equal only if they are one object."""

    __slots__ = ("data", "offsets", "pages", "weight")

    def __init__(self, offsets: Array, data: Array) -> None:
        """`offsets` has where each run starts, as int64. `data` is uint8, with a row for each run."""
        self.offsets, self.data = offsets, data
        self.pages = _pages(offsets, data.shape[1]) if data.size else []
        """The start and stop, in bytes, of each stretch of whole pages that it touches."""
        self.weight = _HEAD.size + offsets.nbytes + data.nbytes + sum(stop - start for start, stop in self.pages)
        """The memory that it costs a reader: itself, and a copy of each page. It is never 0."""

    @classmethod
    def decode(cls, body: Buffer) -> Self:
        count, width = _HEAD.unpack_from(body)
        data = np.ndarray((count, width), np.uint8, body, _HEAD.size + 8 * count)
        return cls(np.ndarray(count, np.int64, body, _HEAD.size), data)

    def encode(self) -> list[Buffer]:
        return [_HEAD.pack(*self.data.shape), self.offsets.tobytes(), self.data.ravel().data]

    def apply(self, content: Array) -> None:
        """`content` is flat uint8."""
        count, width = self.data.shape
        if count == 1 or width > _AT_ONCE:
            for offset, run in zip(self.offsets.tolist(), self.data, strict=True):
                for start in range(0, width, _AT_ONCE):
                    check_cancelled()
                    content[offset + start : offset + min(start + _AT_ONCE, width)] = run[start : start + _AT_ONCE]
        elif self.data.size:
            windows = np.lib.stride_tricks.sliding_window_view(content, width, writeable=True)
            for start in range(0, count, step := _AT_ONCE // max(width, PAGE)):
                check_cancelled()
                windows[self.offsets[start : start + step]] = self.data[start : start + step]


def _pages(offsets: Array, width: int) -> list[tuple[int, int]]:
    first: Any = offsets.item() if len(offsets) == 1 else np.sort(offsets)
    starts, stops = first // PAGE * PAGE, -(-(first + width) // PAGE) * PAGE
    if len(offsets) == 1:
        return [(starts, stops)]
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return list(zip(starts[np.append(0, gaps + 1)].tolist(), stops[np.append(gaps, -1)].tolist(), strict=True))
