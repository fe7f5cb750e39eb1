"""The kernels that share another kernel's tasks among threads, none of which touches the interpreter.

Each member works through a share of its own, and then steals what is left of the others'. So a
follower that is asleep, or late to begin, holds nobody up.
Every piece of work is followed by an atomic write, which also puts non-temporal stores in order.
"""

import platform
import time

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Term, Variable
from tensorops.ops.backends.cpu.parallel import shared_state as at

PATIENCE = 100_000
"""Nanoseconds for which a follower looks for another pass before it sleeps: about what waking it takes."""


class _Words:
    """Shared int64 words. `add` and `swap` give the earlier value."""

    def __init__(self, address: Register) -> None:
        self.f, self.address = address.f, address

    def __getitem__(self, word: int) -> Register:
        return self.f.emit(f"load atomic i64, {self.f.pointer(self.address + 8 * word)} seq_cst, align 8", "i64")

    def __setitem__(self, word: int, value: Register) -> None:
        self.f.line(f"store atomic {value}, {self.f.pointer(self.address + 8 * word)} monotonic, align 8")

    def add(self, word: int, value: Term) -> Register:
        return self._change("add", word, value)

    def swap(self, word: int, value: Term) -> Register:
        return self._change("xchg", word, value)

    def slot(self, member: Register) -> "_Words":
        return _Words(self.address + 8 * (at.SLOTS + member * at.LINE))

    def _change(self, how: str, word: int, value: Term) -> Register:
        pointer = self.f.pointer(self.address + 8 * word)
        return self.f.emit(f"atomicrmw {how} {pointer}, {self.address.like(value)} seq_cst", "i64")


def lead(f: Function) -> None:
    """Run a kernel from `start` to `stop`, with the team if it is free. The frame holds, in order:

    - the addresses of the shared state and the kernel;
    - the length of a piece, how many threads may share the pass, and whether it alone is worth waking them for;
    - the kernel's own frame.
    """
    address, kernel, piece, members, is_long = f.words(5)
    shared, frame, undone = _Words(address), f.rest_of_frame(), Variable(f.start)
    for leave in f.forever():
        leave(shared.swap(at.TAKEN, 1).eq(0))
        with f.when(undone.value.eq(f.stop)):
            f.line(f"ret void\n{f.label()}:")
        end = (undone.value + piece).min(f.stop)
        _call(kernel, frame, undone.value, end, f.scratch)
        undone.value = end

    start = undone.value
    pieces = (f.stop - start + piece - 1) // piece
    for member in f.range(0, members):
        shared.slot(member)[at.NEXT] = start + pieces * member // members * piece
        shared.slot(member)[at.END] = (start + pieces * (member + 1) // members * piece).min(f.stop)
    shared[at.KERNEL], shared[at.FRAME], shared[at.PIECE], shared[at.MEMBERS] = kernel, frame, piece, members
    shared[at.SERIAL] = serial = shared[at.SERIAL] + 1
    shared.swap(at.OPEN, serial)
    # Short passes are worth it if they keep coming.
    with f.when(is_long.ne(0) | (_now(f.scratch) - shared[at.LAST_FINISHED] < PATIENCE)):
        for member in f.range(1, members):
            with f.when(shared.slot(member).swap(at.ASLEEP, 0).ne(0)):
                f.call("PyThread_release_lock", [shared.slot(member)[at.WAKE_LOCK]])

    _work(shared, f.constant(0), f.scratch)
    # A follower counts itself in before it looks at OPEN, so after this wait none can reach the caller's memory.
    shared.swap(at.OPEN, 0)
    for leave in f.forever():
        leave((inside := shared[at.INSIDE]).eq(0))
        _wait_while(shared, at.INSIDE, inside)
    shared[at.LAST_FINISHED] = _now(f.scratch)
    shared.swap(at.TAKEN, 0)


def follow(f: Function) -> None:
    """Join passes for as long as the process lives.

    A thread starts with one argument, so the frame holds all: the shared state, the member's number and its scratch.
    """
    address, member, scratch = f.words(3)
    shared, seen, idle_since = _Words(address), Variable(f.constant(0)), Variable(f.constant(0))
    slot = shared.slot(member)

    def sleep() -> None:
        """CPython's own locks need no GIL, and unlike POSIX semaphores they exist everywhere."""
        f.call("PyThread_acquire_lock", [slot[at.WAKE_LOCK], f.constant(1, "i32")], "i32")
        idle_since.value = _now(scratch)

    def is_new(serial: Register) -> Register:
        return serial.ne(0) & serial.ne(seen.value)

    sleep()  # A new lock is open.
    for _ in f.forever():
        serial = shared[at.OPEN]
        with f.when(is_new(serial)):
            seen.value = serial
            shared.add(at.INSIDE, 1)
            with f.when(shared[at.OPEN].eq(serial) & (member < shared[at.MEMBERS])):
                _work(shared, member, scratch)
                idle_since.value = _now(scratch)
            shared.add(at.INSIDE, -1)
        with f.when(serial.ne(0)):  # The leader is still at its share, and the next pass may come straight after.
            idle_since.value = _now(scratch)
        for is_patient in f.either(_now(scratch) - idle_since.value < PATIENCE):
            if is_patient:
                _wait_while(shared, at.OPEN, serial)
                continue
            slot.swap(at.ASLEEP, 1)
            # A pass may have opened just before that. If its leader has rung already, the ring must be taken.
            stays_awake = Variable(is_new(shared[at.OPEN]))
            with f.when(stays_awake.value):
                stays_awake.value = slot.swap(at.ASLEEP, 0).ne(0)
            with f.when(~stays_awake.value):
                sleep()


def _work(shared: _Words, member: Register, scratch: Register) -> None:
    f = shared.f
    kernel, frame, piece, members = (shared[word] for word in (at.KERNEL, at.FRAME, at.PIECE, at.MEMBERS))
    for turn in f.range(0, members):
        slot = shared.slot((member + turn) % members)
        end = slot[at.END]
        for leave in f.forever():
            leave((first := slot.add(at.NEXT, piece)) >= end)
            _call(kernel, frame, first, (first + piece).min(end), scratch)


def _call(kernel: Register, *arguments: Register) -> None:
    kernel.f.line(f"call void {kernel.f.pointer(kernel).text}({', '.join(map(str, arguments))})")


def _now(scratch: Register) -> Register:
    f = scratch.f
    f.call("clock_gettime", [f.constant(time.CLOCK_MONOTONIC, "i32"), f.pointer(scratch)], "i32")
    return f.load(scratch) * 10**9 + f.load(scratch + 8)


def _wait_while(shared: _Words, word: int, value: Register) -> None:
    """For a few microseconds at most. Then the core is offered to others, among whom may be the awaited thread."""
    f, spins = shared.f, Variable(shared.f.constant(0))
    hint = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}.get(platform.machine(), "")
    for leave in f.forever():
        leave(shared[word].ne(value))
        f.line(f'call void asm sideeffect "{hint}", ""()')
        spins.value += 1
        with f.when(spins.value.eq(128)):
            f.call("sched_yield", [], "i32")
        leave(spins.value.eq(128))
