"""Running an op or a graph."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response

from tensorops.ops import catalogue
from tensorops.ops.graphs.calls import Reader, op_call, run_call
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import OutputsReply
from tensorops.schemas.requests import OpRequest, RunRequest
from tensorops.service.http import outputs, uploads
from tensorops.service.http.context import Exchange
from tensorops.service.pipeline import Asked, compute
from tensorops.service.routes.documenting import gives, takes

router = APIRouter(tags=["Running"], responses=gives(OutputsReply, *outputs.FILE_TYPES))

OpName = Annotated[str, Path(openapi_examples={"tflite.select": {"value": "tflite.select"}})]
DryRun = Annotated[bool, Query(description="Only check the call, and describe its outputs. Tensors need no data")]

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


@router.post("/v1/ops/{op}", openapi_extra=takes(OpRequest, _OP_EXAMPLES, uploads.MEDIA_TYPE))
async def run_op(request: Request, op: OpName, dry_run: DryRun = False) -> Response:
    """Run one op and return its outputs. `GET /v1/ops/{op}` has an example body for each op."""
    exchange = Exchange.of(request)
    exchange.op = "unknown"
    found = catalogue.find(op)
    exchange.op = found.name

    def build(document: Any, read: Reader, limits: Limits) -> Asked:
        body = validate(OpRequest, document)
        return Asked(op_call(found, body, read, limits), body.encoding, may_update=True)

    return await compute(exchange, build, dry_run=dry_run, builds=found)


@router.post("/v1/run", openapi_extra=takes(RunRequest, _RUN_EXAMPLES, uploads.MEDIA_TYPE))
async def run_graph(request: Request, dry_run: DryRun = False) -> Response:
    """Run an expression or a graph of ops. All of it is checked before any of it runs."""
    exchange = Exchange.of(request)
    exchange.op = "graph"

    def build(document: Any, read: Reader, limits: Limits) -> Asked:
        body = validate(RunRequest, document)
        return Asked(run_call(body, read, limits), body.encoding)

    return await compute(exchange, build, dry_run=dry_run, builds="graph")
