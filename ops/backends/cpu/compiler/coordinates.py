"""Writes the coordinates of a mask's true elements, a tile at a time, with no branch that depends on one element."""

from typing import Any

import numpy as np

from tensorops.ops.backends.cpu.compiler.intrinsics import (
    LINE_BYTES,
    address_of,
    count_bits,
    inlined,
    nonzero_bits,
    pointer,
    store_eight_plus,
    stream_eight_plus,
)
from tensorops.ops.backends.cpu.compiler.tiles import measure


@inlined
def find(mask: int, size: int, set_bits: int, positions: int) -> int:
    """List the positions of the true bytes as uint16, and count them.

    Eight candidates are stored for every eight bytes, and the end moves past those that were real.
    """
    found = 0
    whole = size - size % 64
    for base in range(0, whole, 64):
        bits = nonzero_bits(mask + base)
        if bits:
            for byte in range(8):
                pattern = np.int64(bits >> np.uint64(8 * byte)) & 0xFF
                store_eight_plus(positions + 2 * found, set_bits + 16 * pattern, np.uint16(base + 8 * byte))
                found += count_bits(pattern)
    for position in range(whole, size):
        pointer(positions, np.uint16)[found] = position
        found += pointer(mask, np.uint8)[position] != 0
    return found


@inlined
def stream_out(out: Any, positions: Any, found: int, origin: int) -> None:
    """Write whole cache lines past the caches, and the ends in the ordinary way."""
    head = min(-address_of(out) % LINE_BYTES // 8, found)
    tail = found - (found - head) % 8
    for k in range(head):
        out[k] = origin + positions[k]
    for k in range(head, tail, 8):
        stream_eight_plus(address_of(out) + 8 * k, address_of(positions) + 2 * k, origin)
    for k in range(tail, found):
        out[k] = origin + positions[k]


def tally(frame: Any, start: int, stop: int, scratch: int) -> None:
    """Count the true elements of each tile. The frame holds, in order:

    - the addresses of the mask and of the counts;
    - the rank, the tiling's `split` and `chunk`, and the shape.
    """
    mask, counts, rank, split, chunk = frame[0], pointer(frame[1], np.int64), frame[2], frame[3], frame[4]
    extent, pieces, inner = measure(frame, 5, rank, split, chunk)
    for tile in range(start, stop):
        rest, first = tile // pieces, tile % pieces * chunk
        size, origin = min(chunk, extent - first) * inner, mask + (rest * extent + first) * inner
        found, whole = 0, size - size % 64
        for base in range(0, whole, 64):
            found += count_bits(nonzero_bits(origin + base))
        for position in range(whole, size):
            found += pointer(origin, np.uint8)[position] != 0
        counts[tile] = found


def coordinates(frame: Any, start: int, stop: int, scratch: int) -> None:
    """The frame holds, in order:

    - the addresses of the mask, of each tile's first place in the result, and of the result;
    - the addresses of the table of set bits and of the table of coordinates within a tile;
    - the result's steps from one true element to the next, and from one axis to the next;
    - whether to write the last axis past the caches;
    - the rank, the tiling's `split` and `chunk`, and the shape.
    """
    mask, starts, result, set_bits, within = frame[0], pointer(frame[1], np.int64), frame[2], frame[3], frame[4]
    element_step, axis_step, streams = frame[5], frame[6], frame[7]
    rank, split, chunk, shape_at = frame[8], frame[9], frame[10], 11
    extent, pieces, inner = measure(frame, shape_at, rank, split, chunk)
    positions = pointer(scratch, np.uint16)

    for tile in range(start, stop):
        written, counted = starts[tile], starts[tile + 1] - starts[tile]
        if not counted:
            continue
        rest, first = tile // pieces, tile % pieces * chunk
        size = min(chunk, extent - first) * inner
        # The bound matters only if the caller's mask changes under us, between the count and now.
        found = min(find(mask + (rest * extent + first) * inner, size, set_bits, scratch), counted)
        for axis in range(rank - 1, -1, -1):
            out = pointer(result + 8 * (written * element_step + axis * axis_step), np.int64)
            if axis < split:
                fixed = rest % frame[shape_at + axis]
                rest //= frame[shape_at + axis]
                for k in range(found):
                    out[k * element_step] = fixed
            elif split == rank - 1 and streams:
                stream_out(out, positions, found, first)
            elif split == rank - 1:
                for k in range(found):
                    out[k * element_step] = first + positions[k]
            else:
                table = pointer(within + 2 * (axis - split) * chunk * inner, np.uint16)
                origin = first if axis == split else 0
                for k in range(found):
                    out[k * element_step] = origin + table[positions[k]]
