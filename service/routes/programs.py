"""Stored programs."""

from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from tensorops.ops.diffing import files
from tensorops.ops.diffing.diff import Diff
from tensorops.ops.diffing.samples import Sample
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.diffing import MOST_SAMPLES, DiffRequest
from tensorops.schemas.errors import InvalidRequest, LimitExceeded
from tensorops.schemas.inputs import ProgramName, split_version
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, quote, validate
from tensorops.schemas.replies import DiffReply, OutputsReply, ProgramEntry, ProgramPage, ProgramVersions
from tensorops.schemas.requests import ActivateRequest, ProgramDefinition, ProgramRequest
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.http import formats, multipart, outputs
from tensorops.service.pipeline import decoding, rollouts
from tensorops.service.pipeline.calls import ParsedCall
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import repeatable
from tensorops.service.pipeline.program_uploads import MODEL_TYPES, receive_program
from tensorops.service.residents import refs
from tensorops.service.residents.programs import CalledPrograms
from tensorops.service.routes.common import After, CurrentContext, PageSize, Prefix, answer
from tensorops.service.routes.compute import DryRun, Profiled, run_v1, v1_encoder
from tensorops.service.routes.documenting import gives, takes
from tensorops.service.store.programs.changes import Draft
from tensorops.service.store.programs.stored import Version
from tensorops.service.telemetry.record import CalledVersion

router = APIRouter(prefix="/v1/programs", tags=["Programs"])

AllTensors = Annotated[bool, Query(description="Give every node's result too, under its name")]
Activate = Annotated[bool, Query(description="If false, it is only stored, and runs when it is named, as `name@3`")]
Signature = Annotated[
    str | None,
    Query(description="The key of one of a TFLite model's signatures. By default `serving_default`, or the only one"),
]

_VECTOR = {"dtype": "float32", "shape": [None]}
_DEFINITIONS = {
    "A blend": {"inputs": {"x": _VECTOR, "y": _VECTOR, "alpha": 0.5}, "expr": "alpha * x + (1 - alpha) * y"}
}
_DIFFS = {"A device's blend": {"inputs": {"x": [0, 4], "y": [8, 8]}, "observed": {"output": [4, 6.5]}}}
_ACTIVATIONS = {"The first version": {"version": 1}}
_CALLS = {"The blend": {"inputs": {"x": [0, 4], "y": [8, 8]}}}


@router.get("", responses=gives(ProgramPage))
async def list_programs(
    context: CurrentContext, after: After = "", limit: PageSize = 1000, prefix: Prefix = ""
) -> Response:
    """Stored programs."""
    found = await context.offload(partial(context.programs.page, after, limit + 1, prefix), "store")
    return answer(context, ProgramPage(programs=found[:limit], next=found[limit - 1].name if found[limit:] else None))


@router.put(
    "/{name}", openapi_extra=takes(ProgramDefinition, _DEFINITIONS, *MODEL_TYPES), responses=gives(ProgramEntry)
)
async def put_program(
    context: CurrentContext, name: ProgramName, signature: Signature = None, activate: Activate = True
) -> Response:
    """Keep a graph, an expression or a model as a name's next version, or as `name@3` under that number.

    It is checked as far as its declarations allow, and becomes current once every worker runs it at full speed.
    `If-Match` holds the current version to a number, and `Idempotency-Key` works.
    An ONNX model with external data is multipart: the part `model`, and one for each file, named as the model names it.
    """
    async with receive_program(context, signature) as (definition, digest):
        check = partial(context.programs.check, split_version(name)[0], definition)
        draft = await rollouts.offload(context, lambda: Draft.of(check(), definition, digest))
        context.restart_deadline(context.settings.deadline_for_rollout(draft.nbytes))
        put = partial(rollouts.change_of(context, name, digest).put, draft, activates=activate)
        return _entry_reply(context, await rollouts.offload(context, put))


@router.post("/{name}/activate", openapi_extra=takes(ActivateRequest, _ACTIVATIONS), responses=gives(ProgramEntry))
async def activate_program(context: CurrentContext, name: ProgramName) -> Response:
    """Make a version current, once every worker runs it at full speed. `If-Match` and `Idempotency-Key` work."""
    (name, named), body = split_version(name), await decoding.receive(context)
    asked = (await decoding.decode(context, body, partial(validate, ActivateRequest))).version if body.data else None
    if len({named, asked} - {None}) != 1:
        raise InvalidRequest('give one version, as in {"version": 3}', ("version",))
    nbytes = await context.try_on_loop(partial(context.programs.nbytes, reference := f"{name}@{named or asked}"))
    context.restart_deadline(context.settings.deadline_for_rollout(nbytes))
    change = rollouts.change_of(context, reference, reference)
    return _entry_reply(context, await rollouts.offload(context, change.activate))


@router.get("/{name}", responses=gives(ProgramEntry))
async def get_program(context: CurrentContext, name: ProgramName) -> Response:
    """The inputs and outputs of a program's current version, or of `name@3`."""
    return _entry_reply(context, await context.try_on_loop(partial(context.programs.entry, name)))


@router.get("/{name}/versions", responses=gives(ProgramVersions))
async def list_versions(context: CurrentContext, name: ProgramName) -> Response:
    """The versions of a program that are kept."""

    def read() -> ProgramVersions:
        if not (found := context.programs.versions(bare := split_version(name)[0])):
            raise context.programs.missing(bare)
        return ProgramVersions(
            name=bare, current=next((each.version for each in found if each.current), None), versions=found
        )

    return answer(context, await context.offload(read, "store"))


@router.delete("/{name}", status_code=204)
async def delete_program(context: CurrentContext, name: ProgramName) -> Response:
    """Delete a program with all its versions, or as `name@3` one that is not current. `If-Match` works."""
    await context.offload(rollouts.change_of(context, name).delete, "store")
    return Response(status_code=204)


@router.post(
    "/{name}/run",
    openapi_extra=takes(ProgramRequest, _CALLS, multipart.MEDIA_TYPE),
    responses=gives(OutputsReply, *outputs.FILE_TYPES),
)
async def run_program(
    request: Request, name: str, dry_run: DryRun = False, all_tensors: AllTensors = False, profile: Profiled = False
) -> Response:
    """Run a program's current version, or `name@3`. Bare values take the dtype that it declares."""
    context = Context.of(request)
    context.op = "program"
    (program, _, version), is_current = await program_to_run(context, name)
    if dry_run:
        context.program = None

    def build(document: Any, read: Reader) -> ParsedCall:
        body = validate(ProgramRequest, document)
        call = repeatable(context, program.call(body, read, context.settings, all_tensors=all_tensors), body.seed)
        return ParsedCall(call, v1_encoder(context, body.encoding or program.encoding, version))

    return await run_v1(context, build, dry_run=dry_run, profile=profile, is_current=is_current)


@router.post("/{name}/diff", openapi_extra=takes(DiffRequest, _DIFFS, multipart.MEDIA_TYPE), responses=gives(DiffReply))
async def diff_program(context: CurrentContext, name: str) -> Response:
    """Hold each node's result to another stored program's, or to a device's, and rank the layers by what they lose.

    As multipart, the parts `input`, `sample` and `observed` are files of tensors, and `spec` has the rest as JSON.
    """
    context.op = "diff"
    program = (await program_named(context, name)).program
    body = await decoding.receive(context, multipart.MEDIA_TYPE)
    if formats.body_type(context, multipart.MEDIA_TYPE) == multipart.MEDIA_TYPE:
        body = body._replace(decoder=decoding.Decoder(partial(_diff_form, context.header(b"content-type"), program)))
    request = await decoding.decode(context, body, partial(validate, DiffRequest))
    against = None if request.against is None else (await program_named(context, request.against)).program

    def read_all(read: Reader) -> tuple[Diff, list[Sample]]:
        diff = Diff(context.service.engine, request, program, against, read)
        if len(samples := list(islice(diff.samples(), MOST_SAMPLES + 1))) > MOST_SAMPLES:
            raise LimitExceeded(
                f"a request may have {MOST_SAMPLES:,} samples; the command takes any number", ("samples",)
            )
        return diff, samples

    def run() -> Response:
        for sample in samples:
            diff.add(sample)
        return answer(context, diff.reply())

    make = CalledPrograms(context.programs).reading_with(read_all)
    with about(f"cannot compare {quote(name)} with {quote(request.against)}" if against else ""):
        diff, samples = await context.offload(lambda: refs.with_inputs(context.tensors, context.settings, make).value)
        if (needed := await context.offload(lambda: max(map(diff.bytes_for, samples)))) > SMALL_BYTES:
            context.reserve(needed)
        return await context.offload(run)


def _diff_form(content_type: str, program: Program, body: Buffer, limits: Limits) -> Any:
    spec, filed = multipart.decode_diff(content_type, body, limits)
    tensors = files.as_fields(program, [*chain(*filed["input"])], [*chain(*filed["observed"])])
    tensors |= {"samples": [files.as_inputs(program, each) for each in filed["sample"]]} if filed["sample"] else {}
    if type(spec) is not dict or any(spec.get(field) for field in tensors):
        raise InvalidRequest("spec is a JSON map, and holds inputs, samples or observed only if no part does")
    return spec | tensors


async def program_named(context: Context, name: str) -> Version:
    programs = context.programs
    return await context.try_on_loop(partial(programs.find, name)) or await context.offload(partial(programs.get, name))


async def program_to_run(context: Context, name: str) -> tuple[Version, Callable[[], bool]]:
    """The version, in whose figures the call counts, and a function that tells whether the name still stands for it."""
    programs, (_, revision, number) = context.programs, (found := await program_named(context, name))
    context.program = CalledVersion(split_version(name)[0], number, revision)
    return found, lambda: programs.revision(name) == revision


def _entry_reply(context: Context, entry: ProgramEntry) -> Response:
    return answer(context, entry, headers={"etag": f'"{entry.version}"'} if entry.current else None)
