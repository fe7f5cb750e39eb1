"""Comparing dialects, and translating between them."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

from fastapi import APIRouter, Query, Response

from tensorops.ops.comparing.comparison import Comparison
from tensorops.ops.comparing.families import comparable_ops
from tensorops.ops.comparing.translation import translate
from tensorops.ops.graphs.calls import Reader
from tensorops.schemas.comparing import ComparableOps, CompareRequest, TranslateRequest
from tensorops.schemas.messages import validate
from tensorops.schemas.replies import CompareReply, TranslateReply
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.pipeline import decoding
from tensorops.service.pipeline.context import Context
from tensorops.service.residents import refs
from tensorops.service.routes.common import CurrentContext, answer
from tensorops.service.routes.documenting import gives, takes

Made = TypeVar("Made")

router = APIRouter(tags=["Dialects"])

_COMPARE_EXAMPLES = {
    "Rows or columns": {
        "op": "where",
        "inputs": [[True, False], {"dtype": "int32", "data": [[1, 2], [3, 4]]}, 0],
    },
    "Judging a device's result": {
        "op": "tosa.exp",
        "inputs": [{"dtype": "float32", "data": [1]}],
        "observed": [2.718282],
        "tolerance": {"ulps": 2},
    },
}
_SQUARE = {"dtype": "float32", "shape": [2, 2]}
_TRANSLATE_EXAMPLES = {
    "A row mask": {"op": "tflite.select", "to": "tosa", "inputs": [{"dtype": "bool", "shape": [2]}, _SQUARE, _SQUARE]}
}


async def _with_inputs(context: Context, make: Callable[[Reader], Made]) -> Made:
    tensors, limits = context.tensors, context.settings
    return await context.offload(lambda: refs.with_inputs(tensors, limits, make, need_data=False).value)


@router.get("/v1/compare", responses=gives(ComparableOps))
async def list_comparable_ops(context: CurrentContext) -> Response:
    """Every op that more than one dialect has, with its forms and an example."""
    return answer(context, ComparableOps(ops=await asyncio.to_thread(comparable_ops)))


@router.post("/v1/compare", responses=gives(CompareReply), openapi_extra=takes(CompareRequest, _COMPARE_EXAMPLES))
async def compare_dialects(
    context: CurrentContext,
    dry_run: Annotated[bool, Query(description="Compare only the rules, even if the tensors have data")] = False,
) -> Response:
    """Run each dialect's form of an op or an expression, and say how the results part."""
    context.op = "compare"
    request = await decoding.decode(context, await decoding.receive(context), partial(validate, CompareRequest))
    comparison = await _with_inputs(context, partial(Comparison, context.service.engine, request, dry_run=dry_run))
    if (needed := await context.offload(comparison.prepare)) > SMALL_BYTES:
        context.reserve(needed)
    return await context.offload(lambda: answer(context, comparison.run()))


@router.post(
    "/v1/translate", responses=gives(TranslateReply), openapi_extra=takes(TranslateRequest, _TRANSLATE_EXAMPLES)
)
async def translate_op(context: CurrentContext) -> Response:
    """Rewrite a select, a search for coordinates or an add as a graph in another dialect's ops."""
    context.op = "translate"
    request = await decoding.decode(context, await decoding.receive(context), partial(validate, TranslateRequest))
    graph = await _with_inputs(context, partial(translate, context.service.engine, request))
    return answer(context, graph)
