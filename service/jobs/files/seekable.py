"""The file object that a decoder gets. It has no name and no descriptor, wherever its bytes are."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB, MIB

_SHORTEST_REQUEST, _LONGEST_REQUEST = 64 * KIB, 4 * MIB
_REQUESTS_KEPT = 8


class Ranges(NamedTuple):
    size: int
    fetch: Callable[[int, int], Buffer]
    """From a start to a stop."""


File: TypeAlias = str | Ranges
"""A local path, or else how to get parts of it."""


@contextmanager
def open_seekable(file: File) -> Iterator[BinaryIO]:
    """If its bytes could not be had, that error is raised at the end, whatever a library has made of it."""
    with ExitStack() as stack:
        if isinstance(file, Ranges):
            raw = _RawFile(file.size, _ReadAhead(file).fill)
        else:
            stack.callback(os.close, descriptor := os.open(file, os.O_RDONLY))
            raw = _RawFile(os.fstat(descriptor).st_size, lambda view, start: os.preadv(descriptor, [view], start))
        try:
            yield stack.enter_context(io.BufferedReader(raw))
        finally:
            if raw.failure:
                raise raw.failure


class _RawFile(io.RawIOBase):
    def __init__(self, size: int, fill: Callable[[memoryview, int], int]) -> None:
        self._size, self._fill, self._position = size, fill, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("an offset lies before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._size - self._position, 0)]
        try:
            count = self._fill(view, self._position) if view else 0
        except Exception as error:
            self.failure = error
            raise
        self._position += count
        return count

    def readall(self) -> bytes:
        pieces = []
        while piece := self.read(min(max(self._size - self._position, 0), _LONGEST_REQUEST)):
            pieces.append(piece)
        return b"".join(pieces)


class _ReadAhead:
    """Requests grow while the file is read in order. The last few are kept, since headers are read in no order."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._length, self._stop = ranges, 0, 0
        self._kept = deque[tuple[int, memoryview]](maxlen=_REQUESTS_KEPT)

    def fill(self, view: memoryview, start: int) -> int:
        rests = (part[start - first :] for first, part in self._kept if 0 <= start - first < len(part))
        found = (next(rests, None) or self._request(start, len(view)))[: len(view)]
        view[: len(found)] = found
        return len(found)

    def _request(self, start: int, needed: int) -> memoryview:
        is_in_order = 0 <= start - self._stop < _SHORTEST_REQUEST
        self._length = min(max(2 * self._length * is_in_order, needed, _SHORTEST_REQUEST), _LONGEST_REQUEST)
        self._stop = min(start + self._length, self._ranges.size)
        self._kept.appendleft((start, part := memoryview(self._ranges.fetch(start, self._stop))))
        return part
