"""Group commit: the changes that queue up behind one commit share the next."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tensorops.schemas.errors import Overloaded
from tensorops.service.store.changes import Answer, Change, commit
from tensorops.service.store.tensors import Tensors

_LARGEST_GROUP = 256
_MOST_WAITING = 4096
_THREADS = 64  # They mostly wait, for the disk or for a name, and must not keep the writers of other names waiting.


class Committer:
    """Used only from the event loop."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._pool = ThreadPoolExecutor(_THREADS, "tensorops-commit")
        self._waiting: dict[frozenset[str], list[tuple[Change, asyncio.Future[Answer]]]] = {}
        self._leaders: set[asyncio.Task[None]] = set()
        self._count = 0

    def submit(self, change: Change) -> "asyncio.Future[Answer]":
        if self._count >= _MOST_WAITING:
            raise Overloaded("too many updates are waiting for the disk; try again shortly")
        if change.names not in self._waiting:
            leader = asyncio.create_task(self._lead(change.names))
            self._leaders.add(leader)
            leader.add_done_callback(self._leaders.discard)
        outcome: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(change.names, []).append((change, outcome))
        self._count += 1
        return outcome

    async def close(self) -> None:
        await asyncio.gather(*self._leaders)
        self._pool.shutdown()

    async def _lead(self, names: frozenset[str]) -> None:
        while waiting := self._waiting[names]:
            # A slow change begins a group, or those before it could be neither committed nor withdrawn while it ran.
            most = min(len(waiting), _LARGEST_GROUP)
            size = next((place for place in range(1, most) if waiting[place][0].is_slow), most)
            group, self._waiting[names] = waiting[:size], waiting[size:]
            changes = [change for change, _ in group]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._pool, commit, self._tensors, changes)
            self._count -= len(group)
            for (_, future), outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                    future.exception()  # A withdrawn change has nobody else to look at its outcome.
                else:
                    future.set_result(outcome)
        del self._waiting[names]
