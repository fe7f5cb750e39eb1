"""Stored programs."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from tensorops.ops.diffing import files
from tensorops.ops.diffing.diff import Diff
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.diffing import DiffRequest
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.inputs import StoredName
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import DiffReply, OutputsReply, ProgramEntry, ProgramPage
from tensorops.schemas.requests import ProgramDefinition, ProgramRequest
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.http import formats, multipart, outputs
from tensorops.service.pipeline import decoding
from tensorops.service.pipeline.calls import ParsedCall
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import repeatable
from tensorops.service.pipeline.program_uploads import MODEL_TYPES, receive_program
from tensorops.service.residents import refs
from tensorops.service.routes.common import UNCONDITIONAL, After, CurrentContext, PageSize, Prefix, answer
from tensorops.service.routes.compute import DryRun, run_v1, v1_encoder
from tensorops.service.routes.documenting import gives, takes

router = APIRouter(prefix="/v1/programs", tags=["Programs"])

AllTensors = Annotated[bool, Query(description="Give every node's result too, under its name")]
Signature = Annotated[
    str | None,
    Query(description="The key of one of a TFLite model's signatures. By default `serving_default`, or the only one"),
]

_VECTOR = {"dtype": "float32", "shape": [None]}
_DEFINITIONS = {
    "A blend": {"inputs": {"x": _VECTOR, "y": _VECTOR, "alpha": 0.5}, "expr": "alpha * x + (1 - alpha) * y"}
}
_DIFFS = {"A device's blend": {"inputs": {"x": [0, 4], "y": [8, 8]}, "observed": {"output": [4, 6.5]}}}
_CALLS = {"The blend": {"inputs": {"x": [0, 4], "y": [8, 8]}}}


@router.get("", responses=gives(ProgramPage))
async def list_programs(
    context: CurrentContext, after: After = "", limit: PageSize = 1000, prefix: Prefix = ""
) -> Response:
    """Stored programs."""
    found = await context.offload(partial(context.programs.page, after, limit + 1, prefix), "store")
    return answer(context, ProgramPage(programs=found[:limit], next=found[limit - 1].name if found[limit:] else None))


@router.put(
    "/{name}",
    dependencies=UNCONDITIONAL,
    openapi_extra=takes(ProgramDefinition, _DEFINITIONS, *MODEL_TYPES),
    responses=gives(ProgramEntry),
)
async def put_program(context: CurrentContext, name: StoredName, signature: Signature = None) -> Response:
    """Keep a graph, an expression or a model under a name. It is checked as far as its declarations allow.

    An ONNX model with external data is multipart: the part `model`, and one for each file, named as the model names it.
    """
    async with receive_program(context, signature) as upload:
        entry = await context.offload(partial(context.programs.check, name, upload.definition))
        await context.offload(partial(context.programs.put, entry, upload.definition), "store")
    return answer(context, entry)


@router.get("/{name}", responses=gives(ProgramEntry))
async def get_program(context: CurrentContext, name: StoredName) -> Response:
    """A program's inputs and outputs."""
    return answer(context, await context.try_on_loop(partial(context.programs.entry, name)))


@router.delete("/{name}", status_code=204, dependencies=UNCONDITIONAL)
async def delete_program(context: CurrentContext, name: StoredName) -> Response:
    """Delete a program."""
    await context.offload(partial(context.programs.delete, name), "store")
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
        call = repeatable(context, program.call(body, read, context.settings, all_tensors=all_tensors), body.seed)
        return ParsedCall(call, v1_encoder(context, body.encoding or program.encoding))

    return await run_v1(context, build, dry_run=dry_run, is_current=is_current)


@router.post("/{name}/diff", openapi_extra=takes(DiffRequest, _DIFFS, multipart.MEDIA_TYPE), responses=gives(DiffReply))
async def diff_program(context: CurrentContext, name: str) -> Response:
    """Hold each node's result to another stored program's, or to a device's, and name the first that differs.

    As multipart, the parts `input` and `observed` are .npy, .npz or safetensors files, and `spec` has the rest as JSON.
    """
    context.op = "diff"
    program, _ = await program_named(context, name)
    body = await decoding.receive(context, multipart.MEDIA_TYPE)
    if formats.body_type(context, multipart.MEDIA_TYPE) == multipart.MEDIA_TYPE:
        body = body._replace(decoder=decoding.Decoder(partial(_diff_form, context.header(b"content-type"), program)))
    request = await decoding.decode(context, body, partial(validate, DiffRequest))
    against = None if request.against is None else (await program_named(context, request.against))[0]
    make = partial(Diff, context.service.engine, request, program, against)
    diff = await context.offload(lambda: refs.with_inputs(context.tensors, context.settings, make).value)
    if (needed := await context.offload(diff.prepare)) > SMALL_BYTES:
        context.reserve(needed)
    return await context.offload(lambda: answer(context, diff.run()))


def _diff_form(content_type: str, program: Program, body: Buffer, limits: Limits) -> Any:
    spec, filed = multipart.decode_diff(content_type, body, limits)
    tensors = files.as_fields(program, filed["input"], filed["observed"])
    if type(spec) is not dict or any(spec.get(field) for field in tensors):
        raise InvalidRequest("spec is a JSON map, and holds inputs or observed only if no part does")
    return spec | tensors


async def program_named(context: Context, name: str) -> tuple[Program, Callable[[], bool]]:
    """The program, and a function that tells whether it is still the one stored under that name."""
    programs = context.programs
    loaded = await context.try_on_loop(partial(programs.loaded, name))
    program, revision = loaded or await context.offload(partial(programs.load, name))
    return program, lambda: programs.revision(name) == revision
