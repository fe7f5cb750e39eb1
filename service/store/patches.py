"""A patch: new bytes for some places of a tensor. Applying one twice, or a log from any earlier point, is harmless."""

import mmap
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import raw_bytes

PAGE = mmap.PAGESIZE
_AT_ONCE = 8 * MIB


@dataclass(frozen=True, eq=False)
class Patch:
    """Runs of bytes, all of one width. Two patches are equal only if they are one object."""

    offsets: Array
    """Where each run starts, as int64."""
    data: Array
    """uint8, with a row for each run."""

    @classmethod
    def decode(cls, body: Buffer) -> Self:
        count, width = np.frombuffer(body, "<i8", 2).tolist()
        data = np.frombuffer(body, np.uint8, offset=16 + 8 * count)
        return cls(np.frombuffer(body, "<i8", count, 16), data.reshape(count, width))

    def encode(self) -> list[Buffer]:
        return [raw_bytes(each) for each in (np.array(self.data.shape, "<i8"), self.offsets.astype("<i8"), self.data)]

    @cached_property
    def pages(self) -> list[tuple[int, int]]:
        """The start and stop, in bytes, of each stretch of whole pages that it touches."""
        if not self.data.size:
            return []
        offsets = np.sort(self.offsets)
        starts, stops = offsets // PAGE * PAGE, -(-(offsets + self.data.shape[1]) // PAGE) * PAGE
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return list(zip(starts[[0, *(gaps + 1)]].tolist(), stops[[*gaps, -1]].tolist(), strict=True))

    @cached_property
    def weight(self) -> int:
        """The memory that it costs a reader: itself, and a copy of each page. It is never 0."""
        return 16 + self.offsets.nbytes + self.data.nbytes + sum(stop - start for start, stop in self.pages)

    def apply(self, content: Array) -> None:
        """`content` is flat uint8."""
        count, width = self.data.shape
        if count == 1 or width > _AT_ONCE:
            for offset, run in zip(self.offsets.tolist(), self.data, strict=True):
                for start in range(0, width, _AT_ONCE):
                    checkpoint()
                    content[offset + start : offset + min(start + _AT_ONCE, width)] = run[start : start + _AT_ONCE]
        elif self.data.size:
            windows = np.lib.stride_tricks.sliding_window_view(content, width, writeable=True)
            for start in range(0, count, step := _AT_ONCE // max(width, PAGE)):
                checkpoint()
                windows[self.offsets[start : start + step]] = self.data[start : start + step]
