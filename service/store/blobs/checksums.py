"""Checksums: one for a body in a row, and one for each block of a blob."""

from collections.abc import Iterable

import numpy as np
import xxhash

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import Unavailable
from tensorops.schemas.limits import KIB
from tensorops.schemas.messages import quote

BLOCK = 64 * KIB


class Damaged(Exception):
    """Stored bytes are not what was written. The text says how."""

    def in_the(self, kind: str, name: str) -> Unavailable:
        return Unavailable(f"the {kind} {quote(name)} is damaged ({self}); PUT or DELETE it")


def of(data: Buffer) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1  # A database's integers are signed.


def blocks_in(nbytes: int) -> range:
    return range(-(-nbytes // BLOCK))


def of_blocks(content: Buffer, blocks: Iterable[int]) -> Array:
    view = memoryview(content)
    return np.array([of(view[block * BLOCK : (block + 1) * BLOCK]) for block in blocks], "<i8")


def require_intact(content: Buffer, sums: Array, blocks: Iterable[int]) -> None:
    view = memoryview(content)
    for block in blocks:
        if block >= len(sums) or of(view[block * BLOCK : (block + 1) * BLOCK]) != sums[block]:
            raise Damaged(f"the block at byte {block * BLOCK:,} does not match its checksum")


class Running:
    """The sums of a blob that is written in pieces of any size."""

    def __init__(self) -> None:
        self.size = 0
        self._whole: list[int] = []
        self._rest = xxhash.xxh3_64()

    def add(self, piece: memoryview) -> None:
        """A piece must end within its block, which has `room` for so many bytes."""
        self._rest.update(piece)
        self.size += len(piece)
        if self.room == BLOCK:
            self._whole.append(self._rest.intdigest() >> 1)
            self._rest.reset()

    @property
    def room(self) -> int:
        return BLOCK - self.size % BLOCK

    def sums(self) -> bytes:
        return np.array([*self._whole, *[self._rest.intdigest() >> 1] * (self.room < BLOCK)], "<i8").tobytes()
