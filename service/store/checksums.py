"""Checksums: one for a value in a row, and one for each block of a file. A row of the table has a segment's."""

import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xxhash

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB, MIB

BLOCK = 64 * KIB
SEGMENT = 16 * MIB
_BLOCKS = SEGMENT // BLOCK

Sums: TypeAlias = dict[int, int]
"""By the block's number."""


class Damaged(Exception):
    """Stored bytes are not what was written. The text says how."""


def of(data: Buffer) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1  # A database's integers are signed.


def of_pieces(pieces: Iterable[Buffer]) -> int:
    """As `of` gives for them joined."""
    running = xxhash.xxh3_64()
    for piece in pieces:
        running.update(piece)
    return running.intdigest() >> 1


def of_blocks(content: Buffer, blocks: Iterable[int]) -> Sums:
    view = memoryview(content)
    return {block: of(view[block * BLOCK : (block + 1) * BLOCK]) for block in blocks}


def blocks_in(nbytes: int, segment: int | None = None) -> range:
    blocks = range(-(-nbytes // BLOCK))
    return blocks if segment is None else blocks[segment * _BLOCKS : (segment + 1) * _BLOCKS]


def segments_in(nbytes: int) -> range:
    return range(-(-nbytes // SEGMENT))


def require_equal(found: Sums, recorded: Sums) -> None:
    """A file of format 1 has no recorded sums at first."""
    for block, checksum in found.items():
        if recorded and recorded.get(block) != checksum:
            raise Damaged(f"the block at byte {block * BLOCK:,} does not match its checksum")


def require_intact(body: bytes, checksum: int) -> bytes:
    if not isinstance(body, bytes) or of(body) != checksum:
        raise Damaged("its row in the database does not match its checksum")
    return body


def recorded(query: Callable[..., Sequence[Any]], file: str, blocks: Iterable[int]) -> Sums:
    """The sums of the whole segments that hold these blocks."""
    sums: Sums = {}
    for segment in {block // _BLOCKS for block in blocks}:
        check_cancelled()
        for (packed,) in query("SELECT sums FROM checksums WHERE file = ? AND segment = ?", file, segment):
            sums.update(enumerate(np.frombuffer(packed, "<i8", len(packed) // 8).tolist(), segment * _BLOCKS))
    return sums


def record(connection: sqlite3.Connection, file: str, sums: Mapping[int, int]) -> None:
    """`sums` holds whole segments, which replace those recorded."""
    segments: dict[int, list[int]] = {}
    for block in sorted(sums):
        segments.setdefault(block // _BLOCKS, []).append(sums[block])
    connection.executemany(
        "INSERT INTO checksums VALUES (?, ?, ?) ON CONFLICT (file, segment) DO UPDATE SET sums = excluded.sums",
        [(file, segment, np.array(each, "<i8").tobytes()) for segment, each in segments.items()],
    )


class Running:
    """The sums of a file that is written in pieces of any size."""

    def __init__(self) -> None:
        self.size = 0
        self._whole: list[int] = []
        self._rest = bytearray()

    def add(self, piece: memoryview) -> None:
        self.size += len(piece)
        filling = -len(self._rest) % BLOCK
        self._rest += piece[:filling]
        if len(self._rest) == BLOCK:
            self._whole.append(of(memoryview(self._rest)))
            self._rest = bytearray()
        end = filling + max(len(piece) - filling, 0) // BLOCK * BLOCK
        self._whole += [of(piece[start : start + BLOCK]) for start in range(filling, end, BLOCK)]
        self._rest += piece[end:]

    def sums(self) -> Sums:
        return dict(enumerate([*self._whole, *[of(bytes(self._rest))] * bool(self._rest)]))
