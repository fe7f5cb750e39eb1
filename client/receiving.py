"""Collecting a response's body in writable memory. The decoded tensors are views of it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorops.client.sansio import Response
from tensorops.schemas import buffers
from tensorops.schemas.limits import KIB, MIB

CHUNK = 256 * KIB  # httpx copies what it sends, and a copy this small stays in the cache
DIRECT_CHUNK = 2 * MIB  # between two reports of progress

_LARGE_DATA = b"\xa4data\xc6"  # in msgpack, the key "data" and the start of a bin with a 4-byte length

Progress: TypeAlias = Callable[[int, int | None], None]


class ResponseBuffer:
    def __init__(self, status: int, headers: Mapping[str, str], report: Progress) -> None:
        self._status, self._headers, self._report = status, headers, report
        is_sized = "content-length" in headers and "content-encoding" not in headers
        self._size = int(headers["content-length"]) if is_sized else None
        self._memory: Any = bytearray() if self._size is None else None
        self._filled = 0

    def add(self, chunk: bytes) -> None:
        if self._memory is None:
            self._memory = self._allocate(chunk)
        self._memory[self._filled : self._filled + len(chunk)] = chunk
        self._advance(len(chunk))

    def read_rest(self, read_into: Callable[[memoryview], int]) -> bool:
        """Straight into its place, if that is known by now. Says whether it was."""
        if not (self._size and self._filled):
            return False
        while self._filled < self._size:
            self._advance(read_into(self._memory[self._filled : self._filled + DIRECT_CHUNK]))
        return True

    def response(self) -> Response:
        return Response(self._status, self._headers, memoryview(self._memory if self._filled else b"")[: self._filled])

    def _advance(self, count: int) -> None:
        self._filled += count
        if self._filled > CHUNK:
            self._report(self._filled, self._size)

    def _allocate(self, first: bytes) -> memoryview:
        """Offsets the buffer so that the first large tensor is aligned and needs no copy."""
        assert self._size is not None
        marker = first.find(_LARGE_DATA, 0, 1024)
        padding = -(marker + len(_LARGE_DATA) + 4) % 64 if marker >= 0 else 0
        return buffers.empty((padding + self._size,), np.dtype(np.uint8)).data[padding:]
