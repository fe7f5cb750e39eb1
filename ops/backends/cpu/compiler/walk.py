"""Runs any formula's loop over broadcast or strided operands, a tile at a time.

An operand that is contiguous within a tile is passed as it is. Any other is first laid out in a slot
of scratch memory, small enough to stay in the L1 cache; a scalar or a repeated row is laid out only
once. So each formula needs one compiled loop, whatever the shapes.
"""

from typing import Any

import numpy as np

from tensorops.ops.backends.cpu.compiler.intrinsics import (
    VECTOR_BYTES,
    address_of,
    call_kernel,
    fill_half_vector,
    fill_vector,
    inlined,
    pointer,
)
from tensorops.ops.backends.cpu.compiler.tiles import measure


@inlined
def lay_out(kind: Any, itemsize: int, slot: int, address: int, offsets: int, rows: int, run: int, step: int) -> None:
    """Copy `rows` runs of elements `step` bytes apart, which start at `address` plus each offset."""
    offset = pointer(offsets, np.int64)
    run_bytes = run * itemsize
    if step == 0 and 2 * run_bytes <= VECTOR_BYTES:  # Each store overruns its row, and the next one mends that.
        for row in range(rows):
            fill_half_vector(slot + row * run_bytes, pointer(address + offset[row], kind)[0])
    elif step == 0 and run_bytes <= VECTOR_BYTES:
        for row in range(rows):
            fill_vector(slot + row * run_bytes, pointer(address + offset[row], kind)[0])
    elif step == 0:
        for row in range(rows):
            value = pointer(address + offset[row], kind)[0]
            for done in range(0, run_bytes, VECTOR_BYTES):
                fill_vector(slot + row * run_bytes + done, value)
    elif step == itemsize and run_bytes >= VECTOR_BYTES:
        for row in range(rows):
            source, target = pointer(address + offset[row], kind), pointer(slot + row * run_bytes, kind)
            for i in range(run):
                target[i] = source[i]
    elif rows > run:
        for i in range(run):
            for row in range(rows):
                pointer(slot, kind)[row * run + i] = pointer(address + offset[row] + i * step, kind)[0]
    else:
        for row in range(rows):
            start = address + offset[row]
            for i in range(run):
                pointer(slot, kind)[row * run + i] = pointer(start + i * step, kind)[0]


def walk(frame: Any, start: int, stop: int, scratch: int) -> None:
    """The frame holds, in order:

    - the loop's address, whether the result is also an operand, the number of arrays, and their addresses,
      the result's first;
    - the rank, the tiling's `split` and `chunk`, the size of a slot, and the shape;
    - for each array: its item size, the index of its row offsets or -1 if it needs none, and its strides;
    - the row offsets.
    """
    loop, by_a_slot, count = frame[0], frame[1], frame[2]
    at = 3 + count
    rank, split, chunk, slot_bytes = frame[at], frame[at + 1], frame[at + 2], frame[at + 3]
    shape_at = at + 4
    records_at = shape_at + rank
    offsets = address_of(frame) + 8 * (records_at + count * (rank + 2))
    extent, pieces, inner = measure(frame, shape_at, rank, split, chunk)

    arguments = pointer(scratch, np.int64)
    held_address, held_size = pointer(scratch + 8 * count, np.int64), pointer(scratch + 16 * count, np.int64)
    for k in range(count):
        held_size[k] = 0

    for tile in range(start, stop):
        first = tile % pieces * chunk
        size = min(chunk, extent - first) * inner
        run = size if split == rank - 1 else frame[shape_at + rank - 1]
        for k in range(count):
            record = records_at + k * (rank + 2)
            address = frame[3 + k] + first * frame[record + 2 + split]
            rest = tile // pieces
            for axis in range(split - 1, -1, -1):
                address += rest % frame[shape_at + axis] * frame[record + 2 + axis]
                rest //= frame[shape_at + axis]
            if frame[record + 1] < 0:
                arguments[k] = address
                continue
            slot = arguments[k] = scratch + (k + 1) * slot_bytes
            if size > held_size[k] or address != held_address[k]:
                held_address[k], held_size[k] = address, size
                itemsize, own, step = frame[record], offsets + 8 * frame[record + 1], frame[record + 1 + rank]
                if itemsize == 1:
                    lay_out(np.uint8, 1, slot, address, own, size // run, run, step)
                elif itemsize == 2:
                    lay_out(np.uint16, 2, slot, address, own, size // run, run, step)
                elif itemsize == 4:
                    lay_out(np.uint32, 4, slot, address, own, size // run, run, step)
                else:
                    lay_out(np.uint64, 8, slot, address, own, size // run, run, step)
        target = arguments[0]
        if by_a_slot:  # A loop that wrote over one of its operands would not be vectorised.
            arguments[0] = scratch + slot_bytes
        call_kernel(loop, scratch, 0, size, 0)
        if by_a_slot:
            for at in range(size * frame[records_at]):
                pointer(target, np.uint8)[at] = pointer(scratch + slot_bytes, np.uint8)[at]
