"""Group commit: the changes that queue up behind one commit share the next."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

from tensorops.schemas.errors import Overloaded
from tensorops.service.keys import Caller
from tensorops.service.shares import Shares
from tensorops.service.store.changes import Answer, Change, commit
from tensorops.service.store.tensors import Tensors

_LARGEST_GROUP = 256
_MOST_WAITING = 4096
_THREADS = 64  # They mostly wait, for the disk or for a name, and must not keep the writers of other names waiting.


_Names: TypeAlias = tuple[str, frozenset[str]]  # a namespace, and some of its tensors


class _Waiting(NamedTuple):
    change: Change
    outcome: "asyncio.Future[Answer]"
    caller: Caller
    tensors: Tensors


class Committer:
    """Used only from the event loop."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "tensorops-commit")
        self._waiting: dict[_Names, list[_Waiting]] = {}
        self._leaders: set[asyncio.Task[None]] = set()
        self._places = Shares(_MOST_WAITING)

    def submit(self, caller: Caller, tensors: Tensors, change: Change) -> "asyncio.Future[Answer]":
        if not self._places.has_room(caller, 1):
            raise Overloaded("too many updates are waiting for the disk; try again shortly")
        if (names := (tensors.namespace, change.names)) not in self._waiting:
            leader = asyncio.create_task(self._lead(names))
            self._leaders.add(leader)
            leader.add_done_callback(self._leaders.discard)
        outcome: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(names, []).append(_Waiting(change, outcome, caller, tensors))
        self._places.add(caller, 1)
        return outcome

    async def close(self) -> None:
        await asyncio.gather(*self._leaders)
        self._pool.shutdown()

    async def _lead(self, names: _Names) -> None:
        while waiting := self._waiting[names]:
            # A slow change begins a group, or those before it could be neither committed nor withdrawn while it ran.
            most = min(len(waiting), _LARGEST_GROUP)
            size = next((place for place in range(1, most) if waiting[place].change.is_slow), most)
            group, self._waiting[names] = waiting[:size], waiting[size:]
            changes = [each.change for each in group]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._pool, commit, group[-1].tensors, changes)
            for (_, future, caller, _), outcome in zip(group, outcomes, strict=True):
                self._places.add(caller, -1)
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                    future.exception()  # A withdrawn change has nobody else to look at its outcome.
                else:
                    future.set_result(outcome)
        del self._waiting[names]
