"""Stored programs."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from tensorops.ops.graphs.calls import Reader
from tensorops.ops.graphs.programs import Program
from tensorops.schemas.inputs import StoredName
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import OutputsReply, ProgramEntry, ProgramPage
from tensorops.schemas.requests import ProgramDefinition, ProgramRequest
from tensorops.service import pipeline
from tensorops.service.http import formats, outputs, uploads
from tensorops.service.http.context import Exchange
from tensorops.service.routes.common import UNCONDITIONAL, After, CurrentExchange, PageSize, answer
from tensorops.service.routes.compute import DryRun
from tensorops.service.routes.documenting import gives, takes

router = APIRouter(prefix="/v1/programs", tags=["Programs"])

_ONNX = "application/x-onnx"
_VECTOR = {"dtype": "float32", "shape": [None]}
_DEFINITIONS = {
    "A blend": {"inputs": {"x": _VECTOR, "y": _VECTOR, "alpha": 0.5}, "expr": "alpha * x + (1 - alpha) * y"}
}
_CALLS = {"The blend": {"inputs": {"x": [0, 4], "y": [8, 8]}}}


@router.get("", responses=gives(ProgramPage))
async def list_programs(exchange: CurrentExchange, after: After = "", limit: PageSize = 1000) -> Response:
    """Stored programs."""
    found = await asyncio.to_thread(exchange.service.programs.page, after, limit + 1)
    return answer(exchange, ProgramPage(programs=found[:limit], next=found[limit - 1].name if found[limit:] else None))


@router.put(
    "/{name}",
    dependencies=UNCONDITIONAL,
    openapi_extra=takes(ProgramDefinition, _DEFINITIONS, _ONNX),
    responses=gives(ProgramEntry),
)
async def put_program(exchange: CurrentExchange, name: StoredName) -> Response:
    """Keep a graph, an expression or an ONNX model under a name. It is checked as far as its declarations allow."""
    body = await pipeline.receive(exchange, _ONNX)
    exchange.reserve(4 * len(body))
    if formats.body_type(exchange, _ONNX) == _ONNX:
        definition = await exchange.offload(lambda: _from_onnx(bytes(body), exchange.service.settings))
    else:
        definition = await pipeline.decode(exchange, body, lambda document: document)
    return answer(exchange, await exchange.offload(lambda: exchange.service.programs.put(name, definition)))


@router.get("/{name}", responses=gives(ProgramEntry))
async def get_program(exchange: CurrentExchange, name: StoredName) -> Response:
    """A program's inputs and outputs."""
    return answer(exchange, exchange.service.programs.entry(name))


@router.delete("/{name}", status_code=204, dependencies=UNCONDITIONAL)
async def delete_program(exchange: CurrentExchange, name: StoredName) -> Response:
    """Delete a program."""
    await asyncio.to_thread(exchange.service.programs.delete, name)
    return Response(status_code=204)


@router.post(
    "/{name}/run",
    openapi_extra=takes(ProgramRequest, _CALLS, uploads.MEDIA_TYPE),
    responses=gives(OutputsReply, *outputs.FILE_TYPES),
)
async def run_program(request: Request, name: str, dry_run: DryRun = False) -> Response:
    """Run a stored program. Bare values take the dtype that it declares."""
    exchange = Exchange.of(request)
    exchange.op = "program"
    program = await program_named(exchange, name)

    def build(document: Any, read: Reader, limits: Limits) -> pipeline.Asked:
        body = validate(ProgramRequest, document)
        return pipeline.Asked(program.call(body, read, limits), body.encoding or program.encoding)

    return await pipeline.compute(exchange, build, dry_run=dry_run)


async def program_named(exchange: Exchange, name: str) -> Program:
    programs = exchange.service.programs
    return programs.loaded(name) or await exchange.offload(lambda: programs.load(name))


def _from_onnx(content: bytes, limits: Limits) -> dict[str, Any]:
    from tensorops.ops.importers.onnx import definition_of  # `onnx` is slow to import, and most services never need it

    return definition_of(content, limits)
