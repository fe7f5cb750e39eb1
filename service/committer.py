"""Group commit: the changes that queue up behind one commit share the next."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tensorops.ops import cancellation
from tensorops.schemas.errors import Overloaded
from tensorops.service.admission import Admission
from tensorops.service.keys import Caller
from tensorops.service.shares import Shares
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.changes import CancelToken, Change, commit
from tensorops.service.store.tensors.residents import Tensors
from tensorops.service.store.waiting import awaited

_LARGEST_GROUP = 256
_MOST_WAITING = 4096


@dataclass
class _Lane:
    """The changes of one namespace to the same tensors."""

    waiting: list["Submitted"] = field(default_factory=list)
    group: list["Submitted"] = field(default_factory=list)
    abandoned: cancellation.Event = field(default_factory=cancellation.Event)
    causes: list[str] = field(default_factory=list)
    """What the group is waiting for."""


class Submitted(NamedTuple):
    change: Change
    token: CancelToken
    outcome: "asyncio.Future[Answer]"
    caller: Caller
    tensors: Tensors
    lane: _Lane

    def withdraw(self) -> bool:
        """Returns false if it is too late. A group stops once all of it has been withdrawn."""
        if (is_withdrawn := self.token.withdraw()) and all(each.token.is_set() for each in self.lane.group):
            self.lane.abandoned.set()
        return is_withdrawn


class Committer:
    """Used only from the event loop."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._places = admission, Shares(_MOST_WAITING)
        self._lanes: dict[tuple[str, frozenset[str]], _Lane] = {}
        self._leaders: set[asyncio.Task[None]] = set()

    def submit(self, caller: Caller, tensors: Tensors, change: Change) -> Submitted:
        if not self._places.has_room(caller, 1):
            raise Overloaded("too many updates are waiting for the disk; try again shortly")
        if (key := (tensors.owner, change.names)) not in self._lanes:
            self._lanes[key] = _Lane()
            self._leaders.add(leader := asyncio.create_task(self._lead(key)))
            leader.add_done_callback(self._leaders.discard)
        token, outcome, lane = CancelToken(), asyncio.get_running_loop().create_future(), self._lanes[key]
        lane.waiting.append(Submitted(change._replace(cancel_token=token), token, outcome, caller, tensors, lane))
        self._places.add(caller, 1)
        return lane.waiting[-1]

    async def close(self) -> None:
        await asyncio.gather(*self._leaders)

    async def _lead(self, key: tuple[str, frozenset[str]]) -> None:
        lane = self._lanes[key]
        awaited.set(lane.causes)
        while waiting := lane.waiting:
            # A slow change begins a group, or those before it could not be committed while it ran.
            most = min(len(waiting), _LARGEST_GROUP)
            size = next((place for place in range(1, most) if waiting[place].change.is_slow), most)
            lane.group, lane.waiting, last = waiting[:size], waiting[size:], waiting[size - 1]
            lane.abandoned = cancellation.Event() if lane.abandoned.is_set() else lane.abandoned
            outcomes: Sequence[Answer | Exception]
            try:
                if all(each.token.is_set() for each in lane.group):
                    raise cancellation.Abandoned
                work = partial(commit, last.tensors, [each.change for each in lane.group])
                outcomes = await self._admission.submit(last.caller, work, lane.abandoned, "commits")
            except (Overloaded, cancellation.Abandoned) as error:
                outcomes = [error] * size
            for each, outcome in zip(lane.group, outcomes, strict=True):
                self._places.add(each.caller, -1)
                if isinstance(outcome, Exception):
                    each.outcome.set_exception(outcome)
                    each.outcome.exception()  # A withdrawn change has nobody else to look at its outcome.
                else:
                    each.outcome.set_result(outcome)
        lane.group = []
        del self._lanes[key]
