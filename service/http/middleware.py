"""The outermost layer: lets a request in, turns our errors into replies, and counts and logs what happened."""

import logging
from collections.abc import Sequence
from time import perf_counter

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from tensorops.schemas.errors import Overloaded, TensorOpsError
from tensorops.service.http.access import Access
from tensorops.service.http.context import Exchange
from tensorops.service.http.reply import Reply, problem
from tensorops.service.state import Service

log = logging.getLogger("tensorops.requests")

_CALLER_LEFT = 499  # as nginx counts it


class Gate:
    """An ASGI application around FastAPI.

    A plain POST to one of the `direct` routes goes straight to its endpoint. FastAPI's middleware and
    dependency solving would take longer than a small call does, and those routes need neither.
    """

    def __init__(self, api: FastAPI, service: Service, direct: Sequence[APIRoute]) -> None:
        self.api, self.service = api, service
        self._direct = [(route.path_regex.match, route.endpoint) for route in direct]
        self._access = Access(service.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.api(scope, receive, send)
            return
        if (method := scope["method"]) == "HEAD":  # The server keeps the original, and so sends no body.
            scope = {**scope, "method": "GET"}
        exchange = Exchange(self.service, scope, receive, method)
        status = sent = 0

        async def observed(message: Message) -> None:
            nonlocal status, sent
            if status:
                sent += len(message.get("body", b""))
            else:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.request_id)]
                if scope["method"] == "GET":  # Nothing else is cached.
                    message["headers"].append((b"vary", b"accept"))
            await send(message)

        try:
            self._access.check(exchange, scope["method"], scope["path"])
            await self._dispatch(scope, receive, observed)
        except ClientDisconnect:
            status = _CALLER_LEFT
        except Exception as error:
            if status:
                raise
            await refusal(exchange, error, scope["path"])(scope, receive, observed)
        finally:
            exchange.close()
            self._record(exchange, scope, status or _CALLER_LEFT, sent)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and not scope["query_string"]:
            for match, endpoint in self._direct:
                if found := match(scope["path"]):
                    response = await endpoint(Request(scope, receive), **found.groupdict())
                    await response(scope, receive, send)
                    return
        await self.api(scope, receive, send)

    def _record(self, exchange: Exchange, scope: Scope, status: int, sent: int) -> None:
        seconds = perf_counter() - exchange.started
        label = exchange.op or getattr(scope.get("route"), "name", "other")
        self.service.metrics.count_request(label, status, sent, seconds if exchange.op else None, exchange.stages)
        if self.service.tracer:
            self.service.tracer.record(exchange, label, status)
        level = logging.DEBUG if status < 400 else logging.INFO
        if log.isEnabledFor(level):
            fields = {"method": exchange.method, "path": scope["path"][:256], "status": status, "code": exchange.code}
            fields |= {"request_id": exchange.request_id.decode(), "seconds": round(seconds, 6)}
            log.log(level, "request", extra=fields)


def refusal(exchange: Exchange, error: Exception, path: str) -> Reply:
    """The reply for any exception. One that is not ours is a bug: it is logged, and kept from the caller."""
    if isinstance(error, MemoryError):
        error = Overloaded("the machine is out of memory; try again shortly, or send less")
    elif not isinstance(error, TensorOpsError):
        request_id = exchange.request_id.decode()
        log.error("internal error", exc_info=error, extra={"request_id": request_id})
        error = TensorOpsError(f"this is a bug in tensorops; the server's log has it under request id {request_id}")
    exchange.code = error.code
    exchange.service.metrics.errors(error.code).inc()
    return problem(error, path)
