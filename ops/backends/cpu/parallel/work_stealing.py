"""The kernels that run a command list and share its tasks among threads, none of which touches the interpreter.

Each member works through a share of its own, and then steals what is left of the others'. So a
follower that is asleep, or late to begin, holds nobody up.
Every piece of work is followed by an atomic write, which also puts non-temporal stores in order.
"""

import platform
import time
from typing import NamedTuple

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Term, Variable
from tensorops.ops.backends.cpu.frames import SCRATCH_BYTES
from tensorops.ops.backends.cpu.parallel import shared_state as at
from tensorops.schemas.limits import KIB, MIB

# All are bytes of memory traffic.
SMALLEST_SHARE, _SMALLEST_SHARE_WHEN_AWAKE = 256 * KIB, 32 * KIB
WORTH_WAKING = 4 * MIB
_SMALLEST_PIECE, _LARGEST_PIECE = 64 * KIB, 16 * MIB

_PIECES_IN_A_SHARE = 64

PATIENCE = 100_000
"""Nanoseconds for which a follower looks for another pass before it sleeps: about what waking it takes."""


class Words:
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

    def slot(self, member: Register) -> "Words":
        return Words(self.address + 8 * (at.SLOTS + member * at.LINE))

    def _change(self, how: str, word: int, value: Term) -> Register:
        pointer = self.f.pointer(self.address + 8 * word)
        return self.f.emit(f"atomicrmw {how} {pointer}, {self.address.like(value)} seq_cst", "i64")


CALL_WORDS = 6
"""Those of the frame of `run_commands` that come before the slots."""


class Header(NamedTuple):
    """What a command starts with. Its frame follows, and then its relocations: each is a position in the frame, and the
    slot whose address is added there."""

    frame: Register
    kernel: Register
    tasks: Register
    traffic: Register
    key_length: Register
    length: Register
    relocations: Register

    @classmethod
    def at(cls, address: Register) -> "Header":
        return cls(address + 48, *address.f.words_at(address, 6))

    @property
    def end(self) -> Register:
        return self.frame + 8 * (self.length + self.relocations)

    def relocate(self, call: Register, frame: Register) -> None:
        f = call.f
        f.call("memcpy", [f.pointer(frame), f.pointer(self.frame), 8 * self.length], "ptr")
        for pair in f.range(self.length, self.length + self.relocations, 2):
            position, slot = f.words_at(self.frame + 8 * pair, 2)
            f.store(frame + 8 * position, f.load(self.frame + 8 * position) + f.load(call + 8 * (CALL_WORDS + slot)))


def run_commands(f: Function) -> None:
    """Run the commands from the address `start` to the address `stop`, unless the call is cancelled.

    The frame holds the address of the shared state, the number of threads, the address of the cancel word, the
    deadline, the traffic of the whole plan, where to note each command's nanoseconds or 0, and each slot's address.
    """
    shared, threads, _, _, total, timings = f.words(CALL_WORDS)
    position, frame, is_long = Variable(f.start), f.scratch + SCRATCH_BYTES, total >= WORTH_WAKING
    timing = Variable(timings)
    for leave in f.forever():
        leave(position.value >= f.stop)
        with f.when(timings.ne(0)):
            f.store(timing.value, _now(f.scratch))
        (command := Header.at(position.value)).relocate(f.frame, frame)
        position.value = command.end
        run_pass(Words(shared), command.kernel, frame, command.tasks, command.traffic, threads, is_long)
        with f.when(timings.ne(0)):
            f.store(timing.value, _now(f.scratch) - f.load(timing.value))
            timing.value += 8


def run_pass(
    shared: Words,
    kernel: Register,
    frame: Register,
    tasks: Register,
    traffic: Register,
    threads: Register,
    is_long: Register,
) -> None:
    members = (traffic // is_long.select(_SMALLEST_SHARE_WHEN_AWAKE, SMALLEST_SHARE)).min(threads).min(tasks).max(1)
    pieces = (traffic // _SMALLEST_PIECE).min(members * _PIECES_IN_A_SHARE).max(traffic // _LARGEST_PIECE).max(members)
    lead(shared, kernel, frame, tasks, (tasks + pieces - 1) // pieces, members, is_long)


def lead(
    shared: Words,
    kernel: Register,
    frame: Register,
    tasks: Register,
    piece: Register,
    members: Register,
    is_long: Register,
) -> None:
    """Run a kernel's tasks, with the team if that pays and it is free."""
    f, undone, is_leading = shared.f, Variable(shared.f.constant(0)), Variable(members < 0)
    for leave in f.forever():
        with f.when(is_cancelled(f.frame, f.scratch)):
            f.line(f"ret void\n{f.label()}:")
        with f.when(members > 1):
            is_leading.value = shared.swap(at.TAKEN, 1).eq(0)
        leave(is_leading.value)
        end = (undone.value + piece).min(tasks)
        f.call_kernel(kernel, frame, undone.value, end, f.scratch)
        undone.value = end
        leave(end.eq(tasks))
    with f.when(is_leading.value):
        shared[at.KERNEL], shared[at.FRAME], shared[at.CALL] = kernel, frame, f.frame
        shared[at.PIECE], shared[at.MEMBERS] = piece, members
        _share(shared, undone.value, tasks, piece, members, is_long)


def _share(
    shared: Words, start: Register, stop: Register, piece: Register, members: Register, is_long: Register
) -> None:
    f = shared.f
    pieces = (stop - start + piece - 1) // piece
    for member in f.range(0, members):
        shared.slot(member)[at.NEXT] = start + pieces * member // members * piece
        shared.slot(member)[at.END] = (start + pieces * (member + 1) // members * piece).min(stop)
    shared[at.SERIAL] = serial = shared[at.SERIAL] + 1
    shared.swap(at.OPEN, serial)
    # Short passes are worth it if they keep coming.
    with f.when(is_long | (_now(f.scratch) - shared[at.LAST_FINISHED] < PATIENCE)):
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
    shared, seen, idle_since = Words(address), Variable(f.constant(0)), Variable(f.constant(0))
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


def _work(shared: Words, member: Register, scratch: Register) -> None:
    f = shared.f
    kernel, frame, call, piece, members = (shared[word] for word in range(at.KERNEL, at.MEMBERS + 1))
    for turn in f.range(0, members):
        slot = shared.slot((member + turn) % members)
        end = slot[at.END]
        for leave in f.forever():
            leave((first := slot.add(at.NEXT, piece)) >= end)
            leave(is_cancelled(call, scratch))
            f.call_kernel(kernel, frame, first, (first + piece).min(end), scratch)


def is_cancelled(call: Register, scratch: Register) -> Register:
    word, deadline = call.f.words_at(call + 16, 2)
    found = Variable(Words(word)[0].ne(0))
    with call.f.when(deadline.ne(0)):
        found.value = _now(scratch) >= deadline
    return found.value


def _now(scratch: Register) -> Register:
    f = scratch.f
    f.call("clock_gettime", [f.constant(time.CLOCK_MONOTONIC, "i32"), f.pointer(scratch)], "i32")
    return f.load(scratch) * 10**9 + f.load(scratch + 8)


def _wait_while(shared: Words, word: int, value: Register) -> None:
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
