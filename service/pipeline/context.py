"""A request's context, with the service that it is for."""

import asyncio

from starlette.requests import Request
from starlette.types import Receive, Scope

from tensorops.service.http.context import RequestContext
from tensorops.service.state import Service
from tensorops.service.store.changes import Answer, CancelToken, Change
from tensorops.service.store.programs import Programs
from tensorops.service.store.tensors import Tensors


class Context(RequestContext):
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
        """Apply a change within the deadline; a slow one, only while the caller waits. A commit that begins, ends."""
        self.caller.require_write()
        token = CancelToken()
        future = self.service.committer.submit(self.caller, self.tensors, change._replace(cancel_token=token))
        if change.is_slow:
            self.admission.hold_place(self.caller, future)
        try:
            await self._wait(future, while_connected=change.is_slow)
        finally:
            if not future.done() and not token.withdraw():
                await asyncio.wait([future])  # The request's files must stay until then.
        return self._outcome(future)
