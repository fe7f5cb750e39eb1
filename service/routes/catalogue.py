"""What the service can compute, and on what."""

import asyncio

from fastapi import APIRouter, Response

from tensorops.ops import catalogue, descriptions
from tensorops.schemas.replies import Catalogue, Devices, OpEntry
from tensorops.service.routes.common import CurrentContext, answer
from tensorops.service.routes.compute import OpName
from tensorops.service.routes.documenting import gives

router = APIRouter(tags=["Catalogue"])


@router.get("/v1/ops", responses=gives(Catalogue))
async def list_ops(context: CurrentContext) -> Response:
    """Every op, with its rules and an example."""
    entries = await asyncio.to_thread(lambda: [descriptions.describe(op) for op in catalogue.OPS.values()])
    return answer(context, Catalogue(ops=entries))


@router.get("/v1/ops/{op}", responses=gives(OpEntry))
async def describe_op(context: CurrentContext, op: OpName) -> Response:
    """One op's operands, dtypes, shape rule, attrs and notes, and an example."""
    return answer(context, descriptions.describe(catalogue.find(op)))


@router.get("/v1/devices", responses=gives(Devices))
async def list_devices(context: CurrentContext) -> Response:
    """The devices that tensors can be placed on."""
    return answer(context, Devices(devices=await asyncio.to_thread(context.service.engine.devices.entries)))
