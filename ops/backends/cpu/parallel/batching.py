"""Calls that multiply by the same weights or resident table run together, with no delay and no setting.

While one batch runs, the calls that come for the same operand wait, each on its own thread, and are the next batch.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from math import inf
from time import perf_counter
from typing import NamedTuple, Protocol

from tensorops.schemas.limits import MIB

# A product's traffic is the bytes of its right operand as float32, and as much again for each 16 rows.
_SMALLEST_OPERANDS = MIB  # Less stays in the cache from call to call.
_LONGEST_CALL, _LONGEST_BATCH = 6, 64  # in traffic, as multiples of the operands' bytes


class Caller(Protocol):
    @property
    def due(self) -> float:
        """Its deadline, by `perf_counter`."""

    def waiting(self) -> AbstractContextManager[object]:
        """Meanwhile its thread needs no processor."""

    def note_batch(self, size: int, waited: float) -> None: ...


_this_thread = threading.local()


@contextmanager
def on_behalf_of(caller: Caller) -> Iterator[None]:
    """Only within this does a thread's work join any batch."""
    _this_thread.caller = caller
    try:
        yield
    finally:
        _this_thread.caller = None


class Shareable(NamedTuple):
    """What the shareable ones among some commands multiply by."""

    slot: int | None
    offset: int
    """With that slot's address, if any, this is the address of the largest operand."""
    nbytes: int
    """Of all the operands, as float32."""
    longest_frame: int

    def suits_a_batch(self, traffic: int) -> bool:
        """Only short calls gain, and so none waits for a long one."""
        return self.nbytes >= _SMALLEST_OPERANDS and traffic <= _LONGEST_CALL * self.nbytes


class Work(NamedTuple):
    """Some commands of one call."""

    call: bytes
    """The frame that `run_commands` takes."""
    start: int
    stop: int
    traffic: int
    longest_frame: int


@dataclass(slots=True)
class _Member:
    work: Work
    due: float
    woken: threading.Event = field(default_factory=threading.Event)
    leads: Sequence["_Member"] = ()
    batch: tuple[int, float] | None = None
    """Once it has run: with how many in all, and from when."""


class Batcher:
    def __init__(self, run: Callable[[Sequence[Work]], None]) -> None:
        self._run, self._lock = run, threading.Lock()
        self._queues: dict[Hashable, deque[_Member]] = {}

    def run(self, work: Work, key: Hashable, operand_bytes: int) -> None:
        """Along with the calls that are waiting under the same key."""
        caller: Caller | None = getattr(_this_thread, "caller", None)
        if caller is None:
            return self._run([work])
        member, arrived = _Member(work, caller.due), perf_counter()
        with self._lock:
            if key in self._queues:
                self._queues[key].append(member)
            else:
                self._queues[key], member.leads = deque(), [member]
        if not member.leads:
            with caller.waiting():
                member.woken.wait()
        if member.leads:
            self._lead(member, key, operand_bytes)
        if member.batch is None:  # Its leader failed before it began.
            return self._run([work])
        return caller.note_batch(member.batch[0], member.batch[1] - arrived)

    def _lead(self, leader: _Member, key: Hashable, operand_bytes: int) -> None:
        members, leader.leads, started = leader.leads, (), perf_counter()
        try:
            self._run([each.work for each in members])
            for member in members:
                member.batch = len(members), started
        finally:
            pace = (perf_counter() - started) / sum(each.work.traffic for each in members)
            with self._lock:
                if following := _next_batch(self._queues[key], _LONGEST_BATCH * operand_bytes, pace):
                    following[0].leads = following
                else:
                    del self._queues[key]
            for member in (*following[:1], *members):
                member.woken.set()


def _next_batch(queue: deque[_Member], most_traffic: int, pace: float) -> list[_Member]:
    """The oldest, as far as they should take under half the time that any of them has left."""
    batch, traffic, time_left, now = list[_Member](), 0, inf, perf_counter()
    while queue:
        traffic += queue[0].work.traffic
        if queue[0].due > now:
            time_left = min(time_left, queue[0].due - now)
        if batch and (traffic > most_traffic or 2 * traffic * pace > time_left):
            break
        batch.append(queue.popleft())
    return batch
