"""Batch jobs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.replies import ItemState, Job, JobPage, OutputsReply, ResultPage
from tensorops.schemas.requests import JobRequest
from tensorops.service.http import formats, outputs
from tensorops.service.http.reply import Reply
from tensorops.service.jobs.manager import JobManager
from tensorops.service.pipeline import decoding
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import idempotency_key
from tensorops.service.routes.common import UNCONDITIONAL, After, CurrentContext, PageSize, answer
from tensorops.service.routes.documenting import gives, takes

Returned = TypeVar("Returned")

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])

_EXAMPLES = {
    "Two items": {"items": [{"op": "add", "inputs": [[1, 2], 10]}, {"expr": "sum(x)", "inputs": {"x": [1, 2]}}]}
}
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 0.25


@router.post(
    "",
    status_code=202,
    dependencies=UNCONDITIONAL,
    openapi_extra=takes(JobRequest, _EXAMPLES),
    responses=gives(Job, status=202),
)
async def submit_job(context: CurrentContext) -> Response:
    """Check every item, and accept the job once it is on disk."""
    body = await decoding.receive(context)
    key = await idempotency_key(context, body.data)
    job = await _briefly(context, lambda manager: manager.jobs.recorded(key)) if key else None
    if job is None:
        document: Any = await decoding.decode(context, body)
        context.reserve(2 * len(body.data))
        manager = await _briefly(context, lambda manager: manager.with_room())
        enqueue = await context.offload(lambda: manager.check(document))
        job = await context.offload(lambda: enqueue(key), "jobs")
        context.service.jobs.wake()
    return answer(context, job, 202, {"location": f"/v1/jobs/{job.id}"})


@router.get("", responses=gives(JobPage))
async def list_jobs(context: CurrentContext, after: After = "", limit: PageSize = 100) -> Response:
    """Jobs, newest first."""
    found = await _briefly(context, lambda manager: manager.jobs.page(after, limit + 1))
    return answer(context, JobPage(jobs=found[:limit], next=found[limit - 1].id if found[limit:] else None))


@router.get("/{job_id}", responses=gives(Job))
async def get_job(
    context: CurrentContext,
    job_id: str,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the job to end")] = 0,
) -> Response:
    """A job's state and progress."""
    deadline = (start := monotonic()) + wait
    while True:
        context.restart_deadline()
        job = await _briefly(context, lambda manager: manager.jobs.get(job_id))
        if job.finished_at or monotonic() >= deadline or context.is_ending:
            return answer(context, job)
        pause = max(_SHORTEST_POLL, (monotonic() - start) / 25)  # So the answer is late by a small share of the wait.
        await asyncio.sleep(min(pause, _LONGEST_POLL, deadline - monotonic()))


@router.get("/{job_id}/results", responses=gives(ResultPage))
async def list_results(
    context: CurrentContext,
    job_id: str,
    after: Annotated[int, Query(ge=-1, description="The `next` of the page before")] = -1,
    limit: PageSize = 1000,
    state: Annotated[ItemState | None, Query(description="Only the items in this state")] = None,
) -> Response:
    """A page of the items' results, in order. It is shorter than `limit` where the results are large."""

    def page(manager: JobManager) -> Response:
        results, has_more = manager.results(job_id, after + 1, limit, state)
        following = results[-1]["index"] if results and has_more else None
        return _Delivery(context, job_id, results, answer(context, {"results": results, "next": following}))

    return await _briefly(context, page)


@router.get("/{job_id}/results/{index}", responses=gives(OutputsReply, *outputs.FILE_TYPES))
async def get_result(context: CurrentContext, job_id: str, index: int) -> Response:
    """What the direct call would have answered, errors included. Until the item has run, `not_ready`."""

    def reply(manager: JobManager) -> Response:
        entry, media_type = manager.result(job_id, index), formats.reply_type(context, *outputs.FILE_TYPES)
        encoded = outputs.reply(
            media_type, entry["outputs"], {name: entry.get(name) for name in ("seed", "version")}, {}
        )
        return _Delivery(context, job_id, [{"index": index}], encoded)

    return await _briefly(context, reply)


@router.post("/{job_id}/retry", dependencies=UNCONDITIONAL, responses=gives(Job))
async def retry_job(context: CurrentContext, job_id: str) -> Response:
    """Run the failed items again. They read their files anew, but refs and programs as at submission."""
    job = await _briefly(context, lambda manager: manager.retry(job_id))
    context.service.jobs.wake()
    return answer(context, job)


@router.post("/{job_id}/cancel", dependencies=UNCONDITIONAL, responses=gives(Job))
async def cancel_job(context: CurrentContext, job_id: str) -> Response:
    """Stop a job. Items that have finished keep their results, and a job that has ended stays as it is."""
    return answer(context, await _briefly(context, lambda manager: manager.cancel(job_id)))


@router.delete("/{job_id}", status_code=204, dependencies=UNCONDITIONAL)
async def delete_job(context: CurrentContext, job_id: str) -> Response:
    """Stop a job and forget it, with its results. What it wrote to a `uri` or stored stays."""
    await _briefly(context, lambda manager: manager.delete(job_id))
    return Response(status_code=204)


class _Delivery(Response):
    """A reply with results, which count as fetched just before its last bytes are sent.

    So a download that breaks off counts for nothing, and a caller that has its results finds the room for its next job.
    """

    def __init__(self, context: Context, job_id: str, entries: list[dict[str, Any]], reply: Reply) -> None:
        self._context, self._reply, self.background = context, reply, None
        self._record = lambda manager: manager.record_fetched(job_id, entries)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, left = self._context, float(self._reply.headers.get("content-length", "inf"))

        async def recording(message: Message) -> None:
            nonlocal left
            if message["type"] == "http.response.body" and left:
                left = left - len(message.get("body", b"")) if message.get("more_body") else 0
                if not left and context.method == "GET" and not (context.connection and context.connection.is_lost):
                    context.restart_deadline()
                    with suppress(TensorOpsError, ClientDisconnect):  # They are only kept for longer.
                        await _briefly(context, self._record)
            await send(message)

        await self._reply(scope, receive, recording)


async def _briefly(context: Context, action: Callable[[JobManager], Returned]) -> Returned:
    return await context.offload(lambda: action(context.service.jobs.manager().within(context.caller)), "jobs")
