"""Probes and metrics. They need no key."""

import asyncio
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from tensorops.schemas.errors import DeadlineExceeded, Unavailable
from tensorops.schemas.replies import Health
from tensorops.service.http.reply import Reply
from tensorops.service.routes.common import CurrentContext, answer
from tensorops.service.routes.documenting import gives

router = APIRouter(tags=["Operating"])

_LONGEST_PROBE = 3  # seconds


@router.get("/healthz", responses=gives(Health))
async def healthz(context: CurrentContext) -> Response:
    """The process is alive."""
    return answer(context, {"status": "ok"})


@router.get("/readyz", responses=gives(Health))
async def readyz(
    context: CurrentContext,
    exclude: Annotated[Literal["jobs"] | None, Query(description="Leave out the database and the object store")] = None,
) -> Response:
    """The kernels are warm, the keys file and the stores can be used, and the service is not shutting down. Or 503."""
    if context.connection and context.connection.is_draining:
        raise Unavailable("the service is shutting down")
    service = context.service
    await asyncio.to_thread(service.require_keys)
    if not service.warm.is_set():
        raise Unavailable("the kernels are being compiled; calls are answered meanwhile, more slowly")
    context.restart_deadline(_LONGEST_PROBE)
    try:
        await context.offload(partial(service.require_stores, own_only=bool(exclude)), "probes")
    except DeadlineExceeded:
        raise Unavailable(f"checking the stores takes more than {_LONGEST_PROBE} s") from None
    return answer(context, {"status": "ready"})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(context: CurrentContext) -> Response:
    """Prometheus metrics, added up over all workers."""
    context.restart_deadline(3 * _LONGEST_PROBE)
    return Reply(await context.offload(context.service.metrics.render, "probes"), CONTENT_TYPE_PLAIN_0_0_4)
