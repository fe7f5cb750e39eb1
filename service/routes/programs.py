"""Stored programs."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from tensorops.ops import importers
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.inputs import StoredName
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import OutputsReply, ProgramEntry, ProgramPage
from tensorops.schemas.requests import ProgramDefinition, ProgramRequest
from tensorops.service.http import formats, multipart, outputs
from tensorops.service.pipeline import decoding
from tensorops.service.pipeline.calls import ParsedCall
from tensorops.service.pipeline.context import Context
from tensorops.service.routes.common import UNCONDITIONAL, After, CurrentContext, PageSize, answer
from tensorops.service.routes.compute import DryRun, run_v1, v1_encoder
from tensorops.service.routes.documenting import gives, takes

router = APIRouter(prefix="/v1/programs", tags=["Programs"])

AllTensors = Annotated[bool, Query(description="Give every node's result too, under its name")]

_MODEL_TYPES = (*importers.MEDIA_TYPES, multipart.MEDIA_TYPE)
_VECTOR = {"dtype": "float32", "shape": [None]}
_DEFINITIONS = {
    "A blend": {"inputs": {"x": _VECTOR, "y": _VECTOR, "alpha": 0.5}, "expr": "alpha * x + (1 - alpha) * y"}
}
_CALLS = {"The blend": {"inputs": {"x": [0, 4], "y": [8, 8]}}}


@router.get("", responses=gives(ProgramPage))
async def list_programs(context: CurrentContext, after: After = "", limit: PageSize = 1000) -> Response:
    """Stored programs."""
    found = await asyncio.to_thread(context.service.programs.page, after, limit + 1)
    return answer(context, ProgramPage(programs=found[:limit], next=found[limit - 1].name if found[limit:] else None))


@router.put(
    "/{name}",
    dependencies=UNCONDITIONAL,
    openapi_extra=takes(ProgramDefinition, _DEFINITIONS, *_MODEL_TYPES),
    responses=gives(ProgramEntry),
)
async def put_program(context: CurrentContext, name: StoredName) -> Response:
    """Keep a graph, an expression or a model under a name. It is checked as far as its declarations allow.

    An ONNX model with external data is multipart: the part `model`, and one for each file, named as the model names it.
    """
    body = await decoding.receive(context, *_MODEL_TYPES)
    context.reserve(4 * len(body.data))
    if formats.body_type(context, *_MODEL_TYPES) in _MODEL_TYPES:
        definition = await context.offload(partial(_imported, context, body.data))
    else:
        definition = await decoding.decode(context, body)
    return answer(context, await context.offload(lambda: context.service.programs.put(name, definition)))


@router.get("/{name}", responses=gives(ProgramEntry))
async def get_program(context: CurrentContext, name: StoredName) -> Response:
    """A program's inputs and outputs."""
    return answer(context, context.service.programs.entry(name))


@router.delete("/{name}", status_code=204, dependencies=UNCONDITIONAL)
async def delete_program(context: CurrentContext, name: StoredName) -> Response:
    """Delete a program."""
    await asyncio.to_thread(context.service.programs.delete, name)
    return Response(status_code=204)


@router.post(
    "/{name}/run",
    openapi_extra=takes(ProgramRequest, _CALLS, multipart.MEDIA_TYPE),
    responses=gives(OutputsReply, *outputs.FILE_TYPES),
)
async def run_program(
    request: Request, name: str, dry_run: DryRun = False, all_tensors: AllTensors = False
) -> Response:
    """Run a stored program. Bare values take the dtype that it declares."""
    context = Context.of(request)
    context.op = "program"
    program, is_current = await program_named(context, name)

    def build(document: Any, read: Reader) -> ParsedCall:
        body = validate(ProgramRequest, document)
        call = program.call(body, read, context.settings, all_tensors=all_tensors)
        return ParsedCall(call, v1_encoder(context, body.encoding or program.encoding))

    return await run_v1(context, build, dry_run=dry_run, is_current=is_current)


async def program_named(context: Context, name: str) -> tuple[Program, Callable[[], bool]]:
    """The program, and a function that tells whether it is still the one stored under that name."""
    programs = context.service.programs
    program, revision = programs.loaded(name) or await context.offload(partial(programs.load, name))
    return program, lambda: programs.revision(name) == revision


def _imported(context: Context, body: Buffer) -> dict[str, Any]:
    if (media_type := formats.body_type(context, *_MODEL_TYPES)) != multipart.MEDIA_TYPE:
        return importers.definition_of(body, {}, context.settings, media_type)
    model, files = multipart.decode_model(context.header(b"content-type"), body, context.settings)
    return importers.definition_of(model, files, context.settings)
