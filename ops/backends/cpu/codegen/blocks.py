"""Turning a block of an array about, so that neighbours along a slow axis come to lie in one vector."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, bits_of

SIDE = 16
_BYTES_AHEAD = 256


class Block(NamedTuple):
    """Up to `SIDE` runs of up to `SIDE` elements. In the `buffer`, vector i has element i of every run."""

    f: Function
    kind: str
    buffer: Register
    address: Register
    stride: Register
    """From one run to the next."""
    runs: Register | int
    length: Register
    packed: int = 0
    """The length, if it is known and the runs lie end to end."""
    step: Register | None = None
    """From one element of a run to the next, if that may be other than their size."""
    pitch: int = 0
    """From one vector to the next in the buffer, if they do not lie end to end."""

    @property
    def itemsize(self) -> int:
        return bits_of(self.kind) // 8

    def vector_at(self, number: Register | int) -> Register:
        return self.buffer + number * (self.pitch or SIDE * self.itemsize)

    def read(self) -> None:
        f, packed = self.f, self.packed
        for mask in self._if_whole(reading=True):
            if packed:
                flat = [f.load(self.address + n * SIDE * self.itemsize, self.kind, SIDE) for n in range(packed)]
                vectors = [_picked(flat, range(first, SIDE * packed, packed)) for first in range(packed)]
            elif mask is None and self.itemsize >= 4:
                self._read_in_pieces()
                continue
            else:
                vectors = _transposed(
                    [f.load(self.address + self.stride * n, self.kind, SIDE, mask) for n in range(SIDE)]
                )
            for number, vector in enumerate(vectors):
                f.store(self.vector_at(number), vector)

    def _read_in_pieces(self) -> None:
        """Loads put each 16 bytes into their half of a register, so that no shuffle has to cross between the halves."""
        f, unit = self.f, 16 // self.itemsize
        interleaved = [
            [half * unit + lane // 2 + lane % 2 * 2 * unit for half in (0, 1) for lane in range(first, first + unit)]
            for first in (0, unit)
        ]
        for run, number in product(range(0, SIDE, 2 * unit), range(0, SIDE, unit)):
            corner = self.address + self.stride * run + number * self.itemsize
            pieces = [f.load(corner + self.stride * row, self.kind, unit) for row in range(2 * unit)]
            rows = [low.shuffle(range(2 * unit), high) for low, high in zip(pieces[:unit], pieces[unit:], strict=True)]
            for _ in range(unit // 2):
                pairs = zip(rows[: unit // 2], rows[unit // 2 :], strict=True)
                rows = [a.shuffle(picks, b) for a, b in pairs for picks in interleaved]
            for offset, vector in enumerate(rows):
                f.store(self.vector_at(number + offset) + run * self.itemsize, vector)

    def prefetch(self, ahead: Register | int = _BYTES_AHEAD) -> None:
        """Ask for a later block."""
        for run in range(0 if self.packed else SIDE):
            self.f.prefetch(self.address + self.stride * run + ahead)

    def write(self, streaming: Register) -> None:
        f, packed = self.f, self.packed
        for mask in self._if_whole(reading=False):
            if packed:
                vectors = [f.load(self.vector_at(n), self.kind, SIDE) for n in range(packed)]
                picks = [first * SIDE + run for run in range(SIDE) for first in range(packed)]
                store_vectors(
                    self.address, [_picked(vectors, picks[n * SIDE :][:SIDE]) for n in range(packed)], streaming
                )
                continue
            for run, vector in enumerate(
                _transposed([f.load(self.vector_at(n), self.kind, SIDE) for n in range(SIDE)])
            ):
                f.store(self.address + self.stride * run, vector, mask)

    def _if_whole(self, *, reading: bool) -> Iterator[Register | None]:
        """Have the caller move a whole block, under the mask that this gives. Others go element by element."""
        f = self.f
        is_whole = f.frame.like(self.runs).eq(SIDE)
        is_whole = is_whole if self.step is None else is_whole & self.step.eq(self.itemsize)
        is_masked = f.target.has_masks and not self.packed
        for whole in f.either(is_whole if is_masked or self.packed else is_whole & self.length.eq(SIDE)):
            if whole:
                yield f.first_lanes(self.length, SIDE) if is_masked else None
                continue
            for run in f.range(0, self.runs):
                for number in f.range(0, self.length):
                    outside = (
                        self.address + run * self.stride + number * (self.itemsize if self.step is None else self.step)
                    )
                    inside = self.vector_at(number) + run * self.itemsize
                    f.store(inside if reading else outside, f.load(outside if reading else inside, self.kind))


def store_vectors(address: Register, vectors: Sequence[Register], streaming: Register) -> None:
    """End to end. `streaming` is 0 if the stores are to be non-temporal where alignment allows, and otherwise 1."""
    f, nbytes = address.f, vectors[0].lanes * vectors[0].bits // 8
    alignment = min(nbytes, 64)
    for is_ordinary in f.either(((address | streaming) & alignment - 1).ne(0)):
        for number, vector in enumerate(vectors):
            if is_ordinary:
                f.store(address + number * nbytes, vector)
            else:
                f.store_non_temporal(address + number * nbytes, vector, alignment)


def _picked(vectors: Sequence[Register], picks: Sequence[int]) -> Register:
    """Picks count through all the vectors. They are taken two at a time, or LLVM would move each lane by itself."""
    first, *others = sorted({pick // SIDE for pick in picks})
    result = vectors[first].shuffle([pick % SIDE for pick in picks])
    for number in others:
        lanes = [SIDE + pick % SIDE if pick // SIDE == number else lane for lane, pick in enumerate(picks)]
        result = result.shuffle(lanes, vectors[number])
    return result


def _transposed(rows: Sequence[Register]) -> list[Register]:
    """Swap the corners of ever smaller squares."""
    result, side = list(rows), len(rows)
    for size in (side >> level for level in range(1, side.bit_length())):
        low = [side + lane - size if lane & size else lane for lane in range(side)]
        high = [side + lane if lane & size else lane + size for lane in range(side)]
        for row in (row for row in range(side) if not row & size):
            a, b = result[row], result[row + size]
            result[row], result[row + size] = a.shuffle(low, b), a.shuffle(high, b)
    return result
