"""A request's context, with the service that it is for."""

import asyncio

from starlette.requests import Request
from starlette.types import Receive, Scope

from tensorops.service.http.context import RequestContext
from tensorops.service.state import Service
from tensorops.service.store.changes import Answer, CancelToken, Change


class Context(RequestContext):
    def __init__(self, service: Service, scope: Scope, receive: Receive, method: str) -> None:
        super().__init__(service.settings, service.metrics, service.admission, scope, receive, method)
        self.service = service

    @staticmethod
    def of(request: Request) -> "Context":
        context: Context = request.scope["tensorops"]
        return context

    async def commit(self, change: Change) -> Answer:
        """Apply a change within the deadline; a slow one, only while the caller waits. A commit that begins, ends."""
        token = CancelToken()
        future = self.service.committer.submit(change._replace(cancel_token=token))
        if change.is_slow:
            self.admission.hold_place(future)
        try:
            await self._wait(future, while_connected=change.is_slow)
        finally:
            if not future.done() and not token.withdraw():
                await asyncio.wait([future])  # The request's files must stay until then.
        return self._outcome(future)
