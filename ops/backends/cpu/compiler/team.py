"""Sharing one pass of a kernel among threads, none of which touches the interpreter.

Each member works through a share of its own, and then through what is left of the others'. So a
follower that is asleep, or late to begin, holds nobody up.
Every piece of work is followed by an atomic write, which also puts streamed stores in order.
"""

import time
from typing import Any

import numpy as np
from numba import types

from tensorops.ops.backends.cpu.compiler.intrinsics import (
    address_of,
    atomic_add,
    atomic_load,
    atomic_swap,
    call_kernel,
    inlined,
    pointer,
    relax,
)
from tensorops.ops.backends.cpu.parallel import board as at

PATIENCE = 100_000
"""Nanoseconds for which a follower looks for another pass before it sleeps: about what waking it takes."""

_CLOCK = time.CLOCK_MONOTONIC
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
# CPython's own locks need no GIL, and unlike POSIX semaphores they exist everywhere.
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.int64, types.int32))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))


@inlined
def now(scratch: int) -> Any:
    _clock_gettime(_CLOCK, scratch)
    return pointer(scratch, np.int64)[0] * 10**9 + pointer(scratch, np.int64)[1]


@inlined
def wait_while(board: Any, word: int, value: int) -> None:
    """For a few microseconds at most. Then the core is offered to others, among whom may be the awaited thread."""
    for _ in range(128):
        if atomic_load(board, word) != value:
            return
        relax()
    _sched_yield()


@inlined
def work(board: Any, member: int, scratch: int) -> None:
    kernel, frame, piece, members = board[at.KERNEL], board[at.FRAME], board[at.PIECE], board[at.MEMBERS]
    for turn in range(members):
        seat = at.SEATS + (member + turn) % members * at.LINE
        end = board[seat + at.END]
        while True:
            first = atomic_add(board, seat + at.NEXT, piece)
            if first >= end:
                break
            call_kernel(kernel, frame, first, min(first + piece, end), scratch)


def lead(frame: Any, start: int, stop: int, scratch: int) -> None:
    """Run a kernel from `start` to `stop`, with the team if it is free. The frame holds, in order:

    - the addresses of the board and the kernel;
    - the length of a piece, how many threads may share the pass, and whether it alone is worth waking them for;
    - the kernel's own frame.
    """
    board, kernel, piece, members, is_long = pointer(frame[0], np.int64), frame[1], frame[2], frame[3], frame[4]
    inner = address_of(frame) + 8 * 5
    while atomic_swap(board, at.TAKEN, 1):
        if start == stop:
            return
        call_kernel(kernel, inner, start, min(start + piece, stop), scratch)
        start = min(start + piece, stop)

    pieces = (stop - start + piece - 1) // piece
    for member in range(members):
        seat = at.SEATS + member * at.LINE
        board[seat + at.NEXT] = start + pieces * member // members * piece
        board[seat + at.END] = min(start + pieces * (member + 1) // members * piece, stop)
    board[at.KERNEL], board[at.FRAME], board[at.PIECE], board[at.MEMBERS] = kernel, inner, piece, members
    board[at.SERIAL] += 1
    atomic_swap(board, at.OPEN, board[at.SERIAL])
    if is_long or now(scratch) - board[at.LAST_FINISHED] < PATIENCE:  # Short passes are worth it if they keep coming.
        for member in range(1, members):
            seat = at.SEATS + member * at.LINE
            if atomic_swap(board, seat + at.ASLEEP, 0):
                _release(board[seat + at.BELL])

    work(board, 0, scratch)
    # A follower counts itself in before it looks at OPEN, so after this wait none can reach the caller's memory.
    atomic_swap(board, at.OPEN, 0)
    inside = atomic_load(board, at.INSIDE)
    while inside:
        wait_while(board, at.INSIDE, inside)
        inside = atomic_load(board, at.INSIDE)
    board[at.LAST_FINISHED] = now(scratch)
    atomic_swap(board, at.TAKEN, 0)


def follow(frame: Any, unused_start: int, unused_stop: int, unused_scratch: int) -> None:
    """Join passes for as long as the process lives.

    A thread starts with one argument, so the frame holds all: the board, the member's number and its scratch.
    """
    board, member, scratch = pointer(frame[0], np.int64), frame[1], frame[2]
    seat, seen, idle_since = at.SEATS + member * at.LINE, 0, 0
    _acquire(board[seat + at.BELL], 1)  # A new lock is open.
    while True:
        serial = atomic_load(board, at.OPEN)
        if serial not in (0, seen):
            seen = serial
            atomic_add(board, at.INSIDE, 1)
            if atomic_load(board, at.OPEN) == serial and member < board[at.MEMBERS]:
                work(board, member, scratch)
                idle_since = now(scratch)
            atomic_add(board, at.INSIDE, -1)
        elif now(scratch) - idle_since < PATIENCE:
            wait_while(board, at.OPEN, serial)
        else:
            atomic_swap(board, seat + at.ASLEEP, 1)
            # A pass may have opened just before that. If its leader has rung already, the ring must be taken.
            if atomic_load(board, at.OPEN) in (0, seen) or not atomic_swap(board, seat + at.ASLEEP, 0):
                _acquire(board[seat + at.BELL], 1)
                idle_since = now(scratch)
