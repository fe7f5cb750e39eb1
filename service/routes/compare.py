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
from tensorops.schemas.comparing import ComparableOps, CompareReply, CompareRequest, TranslateReply, TranslateRequest
from tensorops.schemas.messages import validate
from tensorops.service import pipeline
from tensorops.service.http.context import Exchange
from tensorops.service.http.intake import SMALL_BODY
from tensorops.service.residents import refs
from tensorops.service.routes.common import CurrentExchange, answer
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


async def _with_inputs(exchange: Exchange, make: Callable[[Reader], Made]) -> Made:
    tensors, limits = exchange.service.tensors, exchange.service.settings
    return await exchange.offload(lambda: refs.with_inputs(tensors, limits, make, need_data=False).value)


@router.get("/v1/compare", responses=gives(ComparableOps))
async def list_comparable_ops(exchange: CurrentExchange) -> Response:
    """Every op that more than one dialect has, with its forms and an example."""
    return answer(exchange, ComparableOps(ops=await asyncio.to_thread(comparable_ops)))


@router.post("/v1/compare", responses=gives(CompareReply), openapi_extra=takes(CompareRequest, _COMPARE_EXAMPLES))
async def compare_dialects(
    exchange: CurrentExchange,
    dry_run: Annotated[bool, Query(description="Compare only the rules, even if the tensors have data")] = False,
) -> Response:
    """Run each dialect's form of an op or an expression, and say how the results part."""
    exchange.op = "compare"
    request = await pipeline.decode(exchange, await pipeline.receive(exchange), partial(validate, CompareRequest))
    comparison = await _with_inputs(exchange, partial(Comparison, exchange.service.engine, request, dry_run=dry_run))
    if (needed := await exchange.offload(comparison.prepare)) > SMALL_BODY:
        exchange.reserve(needed)
    return await exchange.offload(lambda: answer(exchange, comparison.run()))


@router.post(
    "/v1/translate", responses=gives(TranslateReply), openapi_extra=takes(TranslateRequest, _TRANSLATE_EXAMPLES)
)
async def translate_op(exchange: CurrentExchange) -> Response:
    """Rewrite a select, a search for coordinates or an add as a graph in another dialect's ops."""
    exchange.op = "translate"
    request = await pipeline.decode(exchange, await pipeline.receive(exchange), partial(validate, TranslateRequest))
    graph = await _with_inputs(exchange, partial(translate, exchange.service.engine, request))
    return answer(exchange, graph)
