"""A request's context, with the service that it is for."""

import asyncio

from starlette.requests import Request
from starlette.types import Receive, Scope

from tensorops.ops.profiling import Profile
from tensorops.service.http.context import RequestContext
from tensorops.service.state import Service
from tensorops.service.store.database.base import UnansweredCommit
from tensorops.service.store.programs.stored import Programs
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.changes import Change
from tensorops.service.store.tensors.residents import Tensors

_LAST_MOMENT = 1  # seconds past the deadline, for a commit that has begun


class Context(RequestContext):
    profile: Profile | None = None
    """If the call is to give one."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, method: str) -> None:
        super().__init__(service.settings, service.metrics, service.admission, scope, receive, method)
        self.service = service

    @staticmethod
    def of(request: Request) -> "Context":
        context: Context = request.scope["tensorops"]
        return context

    @property
    def tensors(self) -> Tensors:
        """Those of the caller's namespace, as are `programs`. Nothing else is reached from a request."""
        return self.service.stores_of(self.caller)[0]

    @property
    def programs(self) -> Programs:
        return self.service.stores_of(self.caller)[1]

    async def commit(self, change: Change) -> Answer:
        """Apply a change within the deadline; a slow one, only while the caller waits."""
        self.caller.require_write()
        submitted = self.service.committer.submit(self.caller, self.tensors, change)
        if change.is_slow:
            self.admission.hold_place(self.caller, submitted.outcome)
        try:
            await self._wait(submitted.outcome, while_connected=change.is_slow)
        finally:
            causes = [*submitted.lane.causes]
            if not submitted.outcome.done() and not submitted.withdraw():
                await asyncio.wait([submitted.outcome], timeout=_LAST_MOMENT)
        if not submitted.outcome.done() and not submitted.withdraw():
            raise UnansweredCommit
        return self._outcome(submitted.outcome, causes)
