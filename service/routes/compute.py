"""Running an op or a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response

from tensorops.ops.engine import NamedTensor
from tensorops.ops.graphs.calls import Reader, op_call, run_call
from tensorops.ops.graphs.program_ops import ProgramOp, find_op
from tensorops.ops.profiling import Profile
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import OutputsReply, tensor_document
from tensorops.schemas.requests import OpRequest, RunRequest
from tensorops.service.http import formats, multipart, outputs
from tensorops.service.http.reply import Encoder, Reply
from tensorops.service.pipeline import calls, decoding
from tensorops.service.pipeline.calls import Builder, ParsedCall
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import repeatable
from tensorops.service.routes.documenting import gives, takes
from tensorops.service.store.tensors.residents import Resident

router = APIRouter(tags=["Running"], responses=gives(OutputsReply, *outputs.FILE_TYPES))

OpName = Annotated[str, Path(openapi_examples={"tflite.select": {"value": "tflite.select"}})]
DryRun = Annotated[bool, Query(description="Only check the call, and describe its outputs. Tensors need no data")]
Profiled = Annotated[bool, Query(description="Add the seconds that each step took, with the names of its nodes")]

_OP_EXAMPLES = {
    "Bare values": {"inputs": [[True, False], [[1, 2], [3, 4]], [[0, 0], [0, 0]]]},
    "Named operands, a dtype and a scalar": {
        "inputs": {"condition": [True, False], "x": {"dtype": "float32", "data": [1.5, "NaN"]}, "y": 0}
    },
}
_XY = {"x": [1.0, -2.0], "y": [10.0, 20.0]}
_RUN_EXAMPLES = {
    "An expression": {"inputs": _XY, "expr": "where(x > 0, x + y, 0)"},
    "Nodes": {
        "inputs": _XY,
        "nodes": [
            {"name": "c", "op": "greater", "inputs": ["x", 0]},
            {"name": "s", "op": "onnx.Add", "inputs": ["x", "y"]},
            {"name": "out", "op": "where", "inputs": ["c", "s", 0]},
        ],
        "outputs": ["out"],
    },
}


@router.post("/v1/ops/{op}", openapi_extra=takes(OpRequest, _OP_EXAMPLES, multipart.MEDIA_TYPE))
async def run_op(request: Request, op: OpName, dry_run: DryRun = False, profile: Profiled = False) -> Response:
    """Run one op, or a stored program as `program.NAME`. `GET /v1/ops/{op}` has an example body for each op."""
    context = Context.of(request)
    context.op = "unknown"
    found = find_op(op)
    context.op = "program" if isinstance(found, ProgramOp) else found.name

    def build(document: Any, read: Reader) -> ParsedCall:
        body = validate(OpRequest, document)
        call = repeatable(context, op_call(found, body, read, context.settings), body.seed)
        return ParsedCall(call, v1_encoder(context, body.encoding), may_update=found.updates)

    return await run_v1(context, build, dry_run=dry_run, profile=profile)


@router.post("/v1/run", openapi_extra=takes(RunRequest, _RUN_EXAMPLES, multipart.MEDIA_TYPE))
async def run_graph(request: Request, dry_run: DryRun = False, profile: Profiled = False) -> Response:
    """Run an expression or a graph of ops. All of it is checked before any of it runs."""
    context = Context.of(request)
    context.op = "graph"

    def build(document: Any, read: Reader) -> ParsedCall:
        body = validate(RunRequest, document)
        call = repeatable(context, run_call(body, read, context.settings), body.seed)
        return ParsedCall(call, v1_encoder(context, body.encoding))

    return await run_v1(context, build, dry_run=dry_run, profile=profile)


async def run_v1(
    context: Context, build: Builder, *, dry_run: bool, profile: bool, is_current: Callable[[], bool] | None = None
) -> Reply:
    body = await decoding.receive(context, multipart.MEDIA_TYPE, is_call=True)
    context.profile = Profile() if profile else None
    has_key = b"idempotency-key" in context.headers and not dry_run
    return await calls.run_call(context, body, build, dry_run=dry_run, has_key=has_key, is_current=is_current)


def v1_encoder(context: Context, encoding: str | None, version: int | None = None) -> Encoder:
    media_type = formats.reply_type(context, *outputs.FILE_TYPES)
    if context.profile and media_type in outputs.FILE_TYPES:
        raise InvalidRequest("a bare file has no place for a profile; accept JSON or msgpack")
    return partial(_reply, media_type, encoding, version, context.profile)


def _reply(
    media_type: str,
    encoding: str | None,
    version: int | None,
    profile: Profile | None,
    results: Sequence[NamedTensor],
    seed: int | None = None,
) -> Reply:
    tensors, etags = [], []
    for name, tensor, _ in results:
        tensors.append(tensor_document(name, tensor, encoding))
        if isinstance(stored := tensor.origin, Resident):
            tensors[-1].update(ref=stored.name, version=stored.version)
            etags.append(stored.etag)
    fields = {"seed": seed, "version": version, "profile": profile and profile.entries}
    return outputs.reply(media_type, tensors, fields, {"etag": etags[0]} if len(etags) == 1 else {})
