"""Writes the coordinates of a mask's true elements, a tile at a time, with no branch that depends on one element."""

from typing import Any

import numpy as np

from tensorops.ops.backends.cpu.compiler.intrinsics import count_bits, inlined, nonzero_bits, pointer, store_eight_plus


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


def coordinates(frame: Any, start: int, stop: int, scratch: int) -> None:
    """The frame holds, in order:

    - the first result that this span of tiles writes, and the one it must stop before;
    - the addresses of the mask, the result, the table of set bits and the table of coordinates within a tile;
    - the result's steps from one true element to the next, and from one axis to the next;
    - the rank, the tiling's `split` and `chunk`, and the shape.
    """
    written, end, mask, result, set_bits, within = frame[0], frame[1], frame[2], frame[3], frame[4], frame[5]
    element_step, axis_step, rank, split, chunk = frame[6], frame[7], frame[8], frame[9], frame[10]
    shape_at = 11
    extent = frame[shape_at + split]
    pieces = (extent + chunk - 1) // chunk
    inner = 1
    for axis in range(split + 1, rank):
        inner *= frame[shape_at + axis]
    positions = pointer(scratch, np.uint16)

    for tile in range(start, stop):
        rest, first = tile // pieces, tile % pieces * chunk
        size = min(chunk, extent - first) * inner
        # The bound matters only if the caller's mask changes under us, between the count and now.
        found = min(find(mask + (rest * extent + first) * inner, size, set_bits, scratch), end - written)
        for axis in range(rank - 1, -1, -1):
            out = pointer(result + 8 * (written * element_step + axis * axis_step), np.int64)
            if axis < split:
                fixed = rest % frame[shape_at + axis]
                rest //= frame[shape_at + axis]
                for k in range(found):
                    out[k * element_step] = fixed
            elif split == rank - 1:
                for k in range(found):
                    out[k * element_step] = first + positions[k]
            else:
                table = pointer(within + 2 * (axis - split) * chunk * inner, np.uint16)
                origin = first if axis == split else 0
                for k in range(found):
                    out[k * element_step] = origin + table[positions[k]]
        written += found
