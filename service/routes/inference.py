"""The Open Inference Protocol. Every op and stored program is a model of the same name."""

import re
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from tensorops.ops import catalogue
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.engine import NamedTensor
from tensorops.ops.graphs.calls import Reader, op_call
from tensorops.ops.graphs.graph import Call
from tensorops.ops.op import Op
from tensorops.ops.profiling import Profile
from tensorops.ops.programs import Program
from tensorops.schemas import inference
from tensorops.schemas.codecs import JSON, Encoded
from tensorops.schemas.errors import InvalidRequest, MalformedBody
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import OpRequest, ProgramRequest
from tensorops.service.http.body import read_body
from tensorops.service.http.reply import Reply
from tensorops.service.pipeline.calls import ParsedCall, run_call
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.decoding import Body, Decoder
from tensorops.service.residents import refs
from tensorops.service.routes import operating
from tensorops.service.routes.common import CurrentContext, answer
from tensorops.service.routes.compute import Profiled
from tensorops.service.routes.documenting import refusals, takes
from tensorops.service.routes.models import model_named, version_of
from tensorops.service.routes.programs import program_to_run

router = APIRouter(
    prefix="/v2", tags=["Open Inference Protocol"], responses=refusals(inference.InferError, JSON.media_type)
)

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_LARGEST_COMPRESSED = 32 * MIB  # tritonclient refuses to expand more
_COMPRESSED_AT_A_TIME = 128 * KIB
_TEXT_PER_BYTE = 12  # at most, for a float16
_HYPHENATED = re.compile(r"input-([0-9]{1,4})")
_EXAMPLES = {
    "For the model add": {
        "inputs": [{"name": name, "datatype": "FP32", "shape": [2], "data": [1, 2]} for name in ("x1", "x2")]
    }
}


@router.get("/health/live")
async def v2_live(context: CurrentContext) -> Response:
    """As `/healthz`."""
    return answer(context, {"status": "ok", "live": True})


@router.get("/health/ready")
async def v2_ready(context: CurrentContext) -> Response:
    """As `/readyz`."""
    await operating.readyz(context)
    return answer(context, {"status": "ready", "ready": True})


@router.post(
    "/models/{model}/infer", openapi_extra=takes(inference.InferRequest, _EXAMPLES, "application/octet-stream")
)
async def infer(request: Request, model: str, profile: Profiled = False) -> Response:
    """Run an op or a stored program."""
    return await infer_version(request, model, "", profile)


@router.post("/models/{model}/versions/{version}/infer", openapi_extra=takes(inference.InferRequest, _EXAMPLES))
async def infer_version(request: Request, model: str, version: str, profile: Profiled = False) -> Response:
    """Run a version of a program, or of an op: version `1.1` of `tosa.select` is `tosa.select@1.1`."""
    context = Context.of(request)
    context.op, context.profile = "unknown", Profile() if profile else None
    find, limits = partial(model_named, context.programs, model, version), context.settings
    target: Op | Program
    is_current: Callable[[], bool] | None
    if isinstance(found := await context.try_on_loop(find), Op):
        context.op, version = found.name, version_of(found)
        target, is_current = found, None if model in catalogue.OPS else lambda: find() is found
    else:
        context.op = "program"
        (target, _, number), is_current = await program_to_run(context, found)
        version = str(number)

    stated = context.header(inference.HEADER_LENGTH.encode())
    body = await read_body(context, "max_body_bytes" if stated else "max_text_bytes")
    if stated and not (stated.isascii() and stated.isdigit() and len(stated) < 20 and 0 < int(stated) <= len(body)):
        raise MalformedBody("Inference-Header-Content-Length must be the length of the JSON that starts the body")
    text_bytes = int(stated) if stated else len(body)

    decode = partial(inference.decode, text_bytes, _parameters_of(target))

    def build(parsed: inference.Inference, read: Reader) -> ParsedCall:
        # Some clients list every encoding unasked. Only one that names a single encoding has asked for it.
        names, encoding = {"model_name": model, "model_version": version}, context.headers.get(b"accept-encoding", b"")
        encode = partial(_reply, names, parsed._replace(inputs=[]), encoding, context.profile)
        return ParsedCall(_call_of(target, parsed, limits, read), encode, may_repeat=parsed.id is None)

    decoder = Decoder(decode, lambda _: text_bytes, decode)
    return await run_call(context, Body(body, decoder), build, is_current=is_current)


def _call_of(target: Op | Program, parsed: inference.Inference, limits: Limits, read: Reader) -> Call:
    known = list(target.input_names if isinstance(target, Program) else target.by_name)
    by_folded = {name.lower(): name for name in known}
    inputs: Any = {name if name in known else by_folded.get(name.lower(), name): given for name, given in parsed.inputs}
    if len(inputs) < len(parsed.inputs):
        raise InvalidRequest("two inputs have one name")
    numbered = _by_position(parsed.inputs)
    if not inputs.keys() <= set(known) and numbered.keys() == set(range(len(inputs))):
        inputs = [numbered[position] for position in range(len(inputs))]
    if isinstance(target, Op):
        return op_call(target, OpRequest(inputs=inputs, attrs=parsed.attrs, seed=parsed.seed), read, limits)
    if parsed.attrs:
        raise InvalidRequest(f"a program takes no parameters but seed, got {quote(next(iter(parsed.attrs)))}")
    asked = _entries_for(target, target.current_output_names(read, limits), parsed.binary_by_output)
    call = target.call(ProgramRequest(inputs=inputs, outputs=asked, seed=parsed.seed), read, limits)
    refs.updated_by(call, may_update=False)
    if any(spec.store or spec.uri for spec in call.graph.specs):
        raise InvalidRequest("this program stores its outputs, so it can be run only under /v1")
    return call


def _by_position(inputs: Sequence[tuple[str, Any]]) -> dict[int, Any]:
    """`input-N` counts from 0 in KServe, and from 1 in MLServer."""
    first = 0 if any(name == "input-0" for name, _ in inputs) else 1
    return {
        int(found[1]) - first if (found := _HYPHENATED.fullmatch(name)) else inference.position_in(name, "input"): given
        for name, given in inputs
    }


def _parameters_of(target: Op | Program) -> set[str]:
    return {*target.attr_names, *target.by_name, *target.aliases} if isinstance(target, Op) else {*target.declared}


def _entries_for(program: Program, own: Sequence[str], names: Collection[str]) -> list[Any] | None:
    """A call's `outputs`, if inner tensors are among those asked for. Otherwise the reply picks from the program's."""
    is_own = all(name in own or name not in program.graph.tensors for name in names)
    if is_own and program.aliases.targets.keys().isdisjoint(names):
        return None
    by_position = {name: dict(enumerate(own)).get(inference.position_in(name, "output"), name) for name in names}
    known = {*own, *program.graph.tensors}
    return [{"name": name if name in known else by_position[name], "as": name} for name in names]


def _reply(
    fields: dict[str, Any],
    parsed: inference.Inference,
    encoding: bytes,
    profile: Profile | None,
    results: Sequence[NamedTensor],
    seed: int | None = None,
) -> Reply:
    fields = fields | {"profile": profile.entries} if profile else fields
    content, length = inference.encode(fields, parsed, [result[:2] for result in results], seed)
    headers = {} if length is None else {inference.HEADER_LENGTH: str(length)}
    if encoding in _WINDOW_BITS:
        most_bytes = sum(result.tensor.nbytes for result in results) * (1 if length else _TEXT_PER_BYTE)
        if most_bytes < _LARGEST_COMPRESSED:
            content, headers["content-encoding"] = _compressed(content, _WINDOW_BITS[encoding]), encoding.decode()
    return Reply(content, JSON.media_type if length is None else "application/octet-stream", headers=headers)


def _compressed(content: Encoded, window_bits: int) -> bytes:
    stream, pieces = zlib.compressobj(1, wbits=window_bits), []
    for part in [content] if isinstance(content, bytes) else content:
        for start in range(0, len(part), _COMPRESSED_AT_A_TIME):
            check_cancelled()
            pieces.append(stream.compress(memoryview(part)[start : start + _COMPRESSED_AT_A_TIME]))
    return b"".join([*pieces, stream.flush()])
