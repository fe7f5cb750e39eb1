"""The outermost middleware: authenticates a request, turns errors into replies, and reports to telemetry."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from tensorops.schemas.errors import Overloaded, TensorOpsError
from tensorops.service.http.authentication import Authentication
from tensorops.service.http.context import RequestContext
from tensorops.service.http.reply import Reply, problem
from tensorops.service.telemetry.requests import Telemetry, log

_CALLER_LEFT = 499  # as nginx counts it


class RequestMiddleware:
    """An ASGI application around FastAPI.

    A request to one of the `direct` routes goes straight to its endpoint, if it asks at most for a profile. FastAPI's
    middleware and dependency solving would take longer than a small call does, and those routes need neither.
    """

    def __init__(
        self,
        api: FastAPI,
        direct: Sequence[APIRoute],
        authentication: Authentication,
        telemetry: Telemetry,
        new_context: Callable[[Scope, Receive, str], RequestContext],
    ) -> None:
        self.api, self._authentication, self._telemetry, self._new_context = api, authentication, telemetry, new_context
        plain = [(route.methods or (), route.path_regex.match, route.endpoint) for route in direct]
        profiled = [
            (*where, partial(endpoint, profile=True))
            for *where, endpoint in plain
            if "profile" in signature(endpoint).parameters
        ]
        self._direct: dict[bytes, Sequence[Any]] = {b"": plain, b"profile=true": profiled}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.api(scope, receive, send)
            return
        if (method := scope["method"]) == "HEAD":  # The server keeps the original, and so sends no body.
            scope = {**scope, "method": "GET"}
        context = self._new_context(scope, receive, method)
        status = sent = 0

        async def observed(message: Message) -> None:
            nonlocal status, sent
            if status:
                sent += len(message.get("body", b""))
            else:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", context.request_id)]
                if scope["method"] == "GET":  # Nothing else is cached.
                    message["headers"].append((b"vary", b"accept"))
            await send(message)

        try:
            self._authentication.check(context, scope["method"], scope["path"])
            await self._dispatch(scope, receive, observed)
        except ClientDisconnect:
            status = _CALLER_LEFT
        except Exception as error:
            if status:
                raise
            await refusal(context, error)(scope, receive, observed)
        finally:
            context.close()
            self._telemetry.report(context, status or _CALLER_LEFT, sent, getattr(scope.get("route"), "name", "other"))

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        for methods, match, endpoint in self._direct.get(scope["query_string"], ()):
            if scope["method"] in methods and (found := match(scope["path"])):
                response = await endpoint(Request(scope, receive), **found.groupdict())
                await response(scope, receive, send)
                return
        await self.api(scope, receive, send)


def refusal(context: RequestContext, error: Exception) -> Reply:
    """The reply for any exception. One that is not ours is a bug: it is logged, and kept from the caller."""
    if isinstance(error, MemoryError):
        error = Overloaded("the machine is out of memory; try again shortly, or send less")
    elif not isinstance(error, TensorOpsError):
        request_id = context.request_id.decode()
        log.error("internal error", exc_info=error, extra={"request_id": request_id})
        error = TensorOpsError(f"this is a bug in tensorops; the server's log has it under request id {request_id}")
    context.code = error.code
    context.metrics.errors(error.code).inc()
    return problem(error, context.path)
