"""What the Open Inference Protocol, and Triton's extensions of it, say about models. `inference` runs them."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter

import tensorops
from tensorops.ops import catalogue
from tensorops.ops.graphs.calls import op_call
from tensorops.ops.graphs.graph import SEED
from tensorops.ops.op import Op
from tensorops.schemas import inference
from tensorops.schemas.codecs import JSON
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest, NotFound, UnknownOp
from tensorops.schemas.inputs import read_input, split_version
from tensorops.schemas.messages import quote, suggestion, validate
from tensorops.schemas.replies import Port
from tensorops.schemas.requests import OpRequest
from tensorops.service.http.body import read_body
from tensorops.service.pipeline import decoding, rollouts
from tensorops.service.pipeline.context import Context
from tensorops.service.routes.common import CurrentContext
from tensorops.service.routes.documenting import refusals
from tensorops.service.state import Service
from tensorops.service.store.database.base import Row
from tensorops.service.store.programs.stored import Programs
from tensorops.service.telemetry.programs import Figures

router = APIRouter(
    prefix="/v2", tags=["Open Inference Protocol"], responses=refusals(inference.InferError, JSON.media_type)
)

_FIRST_VERSION = "1"  # of an op, whose name then has none
_EXTENSIONS = ["binary_tensor_data", "parameters", "model_configuration", "statistics"]
_INDEX_PATIENCE = 1  # seconds, in which small programs are loaded
_COLD = "it is not warmed up; ask if it is ready, which waits for that or gives the error"
_UNSUPPORTED = {
    "loading a model is not supported; PUT /v1/programs/NAME, or `tensorops programs import`, stores and loads one": [
        "/repository/models/{model}/load"
    ],
    "unloading a model is not supported; DELETE /v1/programs/NAME removes one": ["/repository/models/{model}/unload"],
    "system shared memory is not supported; send binary tensors": ["/systemsharedmemory/{rest:path}"],
    "CUDA shared memory is not supported; send binary tensors": ["/cudasharedmemory/{rest:path}"],
    "trace settings are not supported; set TENSOROPS_OTLP_ENDPOINT": [
        "/trace/setting",
        "/models/{model}/trace/setting",
    ],
    "log settings are not supported; set TENSOROPS_LOG_LEVEL": ["/logging"],
    "generate and generate_stream are not supported; use infer": [
        f"/models/{{model}}{version}/generate{stream}"
        for version in ("", "/versions/{version}")
        for stream in ("", "_stream")
    ],
}


class _Description(NamedTuple):
    versions: list[str]
    inputs: list[Port]
    outputs: list[Port]


@router.get("")
async def server_metadata() -> dict[str, Any]:
    """The server's name, version and extensions."""
    return {"name": "tensorops", "version": tensorops.__version__, "extensions": _EXTENSIONS}


@router.get("/models/stats")
async def all_model_stats(context: CurrentContext) -> dict[str, Any]:
    """The counts and times of every version of the namespace's programs, on this node, since it started."""
    return await context.offload(lambda: _stats(context, context.programs.rows()), "store")


@router.get("/models/{model}/stats", name="model_stats")
@router.get("/models/{model}/versions/{version}/stats", name="model_version_stats")
async def model_stats(context: CurrentContext, model: str, version: str = "") -> dict[str, Any]:
    """The counts and times of a program's versions, or of one, on this node, since it started."""
    if isinstance(found := await resolve(context, model, version), Op):
        raise InvalidRequest(f"{quote(model)} is an op, and only programs have statistics; /metrics counts ops")

    def read() -> dict[str, Any]:
        if not (rows := context.programs.rows(found)):
            raise context.programs.missing(found)
        return _stats(context, rows)

    return await context.offload(read, "store")


@router.get("/models/{model}/ready", name="model_ready")
@router.get("/models/{model}/versions/{version}/ready", name="model_version_ready")
async def model_ready(context: CurrentContext, model: str, version: str = "") -> dict[str, Any]:
    """200 for any model that exists. For a stored program, that waits until it runs at full speed."""
    warming, programs = context.service.warming, context.programs
    found = await resolve(context, model, version)
    if isinstance(found, str) and not await context.try_on_loop(partial(warming.is_ready, programs, found)):
        nbytes = await context.try_on_loop(partial(programs.nbytes, found))
        context.restart_deadline(context.settings.deadline_for_rollout(nbytes))
        await rollouts.offload(context, partial(warming.make_ready, programs, found))
    return {"name": model, "ready": True}


@router.get("/models/{model}", name="model_metadata")
@router.get("/models/{model}/versions/{version}", name="model_version_metadata")
async def model_metadata(context: CurrentContext, model: str, version: str = "") -> dict[str, Any]:
    """A model's inputs and outputs. The protocol cannot say "any", so an op shows one dtype and rank that it takes."""
    versions, *sides = await _describe(context, model, version)
    inputs, outputs = (
        [{"name": each.name, "datatype": _datatype(each), "shape": _dims(each)} for each in side] for side in sides
    )
    return {"name": model, "versions": versions, "platform": "tensorops", "inputs": inputs, "outputs": outputs}


@router.get("/models/{model}/config", name="model_config")
@router.get("/models/{model}/versions/{version}/config", name="model_version_config")
async def model_config(context: CurrentContext, model: str, version: str = "") -> dict[str, Any]:
    """The same in the form of Triton's configuration. `max_batch_size` is 0, since `dims` has every axis."""
    _, inputs, outputs = await _describe(context, model, version)

    def common(port: Port) -> dict[str, Any]:
        return {
            "name": port.name,
            "data_type": f"TYPE_{_datatype(port)}",
            "dims": _dims(port),
            "is_shape_tensor": False,
        }

    return {
        "name": model,
        "platform": "tensorops",
        "backend": "tensorops",
        "version_policy": {"all": {}},
        "max_batch_size": 0,
        "input": [common(port) | {"format": "FORMAT_NONE", "optional": port.optional} for port in inputs],
        "output": [common(port) | {"label_filename": ""} for port in outputs],
    }


@router.post("/repository/index")
async def repository_index(context: CurrentContext) -> list[dict[str, str]]:
    """Every op, and every version of the stored programs; with `{"ready": true}`, only those that are `READY`.

    Asking starts the warm-up of the current versions, which are `LOADING` until it ends.
    """
    programs, body = context.programs, await read_body(context, "max_text_bytes")
    parse = partial(validate, inference.IndexRequest)
    only_ready = (
        bool(body) and (await decoding.decode(context, decoding.Body(body, decoding.Decoder(JSON.decode)), parse)).ready
    )
    rows = await context.offload(programs.rows, "store")
    cold = [row for row in rows if not programs.is_warm(row["revision"])]
    cold = [row for row in cold if row["is_current"] or not row["weights"] or programs.peek(row["revision"])]
    loading = set[str]()
    if cold:
        cold.sort(key=lambda row: bool(row["weights"]))
        warming = context.service.warming.start(programs, [(row["name"], row["revision"]) for row in cold])
        if (await asyncio.wait([asyncio.wrap_future(warming)], timeout=_INDEX_PATIENCE))[1]:
            loading = {row["revision"] for row in cold}

    def state_of(revision: str) -> dict[str, str]:
        if programs.is_warm(revision):
            return {"state": "READY"}
        return {"state": "LOADING" if revision in loading else "UNAVAILABLE", "reason": _COLD}

    models = [
        {"name": op.unversioned_name, "version": version_of(op), "state": "READY"} for op in catalogue.OPS.values()
    ]
    models += [{"name": row["name"], "version": str(row["version"]), **state_of(row["revision"])} for row in rows]
    return [model for model in models if model["state"] == "READY" or not only_ready]


def _refuse_by_name(reason: str, paths: Iterable[str]) -> None:
    async def unsupported() -> None:
        raise InvalidRequest(reason)

    for path in paths:
        router.add_api_route(path, unsupported, methods=["GET", "POST"], include_in_schema=False)


for _entry in _UNSUPPORTED.items():
    _refuse_by_name(*_entry)


def version_of(op: Op) -> str:
    return op.name.partition("@")[2] or _FIRST_VERSION


async def resolve(context: Context, model: str, version: str) -> Op | str:
    return await context.try_on_loop(partial(model_named, context.programs, model, version))


def model_named(programs: Programs, model: str, version: str) -> Op | str:
    """The op, or a stored program's name with any version. A program comes first, so a new op can never hide one."""
    if model not in catalogue.OPS and programs.exists(model):
        if version and split_version(f"{model}@{version}")[1] is None:
            raise NotFound(f"the program {quote(model)} has no version {quote(version)}; versions count from 1")
        return f"{model}@{version}" if version else model
    try:
        catalogue.find(model.partition("@")[0])
    except UnknownOp:
        known = [*(row["name"] for row in programs.rows()), *(name.removeprefix("numpy.") for name in catalogue.OPS)]
        raise UnknownOp(
            f"there is no model {quote(model)}{suggestion(model, known) or '.'} POST /v2/repository/index lists the "
            "models, and PUT /v1/programs/NAME or `tensorops programs import` stores one"
        ) from None
    return catalogue.find(model if version in ("", _FIRST_VERSION) else f"{model}@{version}")


async def _describe(context: Context, model: str, version: str) -> _Description:
    if isinstance(found := await resolve(context, model, version), Op):
        return _describe_example(found, context.service)

    def read() -> _Description:
        entry = context.programs.entry(found)
        return _Description(
            [str(row["version"]) for row in context.programs.rows(entry.name)], entry.inputs, entry.outputs
        )

    return await context.try_on_loop(read)


def _describe_example(op: Op, service: Service) -> _Description:
    read = partial(read_input, limits=service.settings)
    call = op_call(op, OpRequest(**catalogue.example(op)), read, service.settings)
    inputs = [(str(name), getattr(given, "dtype", DType.INT64)) for name, given in call.inputs.items() if name != SEED]
    outputs = [(name, tensor.dtype) for name, tensor, _ in service.engine.describe(call)]
    ports = ([Port(name=name, dtype=dtype, shape=None) for name, dtype in side] for side in (inputs, outputs))
    return _Description([version_of(other) for other in catalogue.versions(op)], *ports)


def _datatype(port: Port) -> str:
    return inference.DATATYPES[port.dtype or DType.FLOAT32]


def _dims(port: Port) -> list[int]:
    return [-1] if port.shape is None else [-1 if size is None else size for size in port.shape]


def _stats(context: Context, rows: list[Row]) -> dict[str, Any]:
    totals = context.service.telemetry.programs.totals([row["revision"] for row in rows])
    return {"model_stats": [_model_stat(row, totals[row["revision"]]) for row in rows]}


def _model_stat(row: Row, figures: Figures) -> dict[str, Any]:
    durations = {
        "success": (figures.successes, figures.success_time),
        "fail": (figures.failures, figures.failure_time),
        "queue": (figures.successes, figures.queue_time),
        "compute_input": (figures.successes, figures.input_time),
        "compute_infer": (figures.successes, figures.run_time),
        "compute_output": (figures.successes, figures.output_time),
        "cache_hit": (0, 0),
        "cache_miss": (0, 0),
    }
    return {
        "name": row["name"],
        "version": str(row["version"]),
        "last_inference": int(figures.last_call * 1000),
        "inference_count": int(figures.successes),
        "execution_count": round(figures.executions),
        "inference_stats": {
            name: {"count": int(count), "ns": int(seconds * 1e9)} for name, (count, seconds) in durations.items()
        },
        "response_stats": {},
        "batch_stats": [],
        "memory_usage": [],
    }
