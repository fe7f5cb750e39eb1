"""Resident tensors."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.inputs import (
    ArrayName,
    Device,
    FileOptions,
    ImageMode,
    InlineTensor,
    StoredName,
    TileSet,
    placement_of,
)
from tensorops.schemas.replies import ResidentEntries, ResidentEntry, ResidentPage, TensorReply, tensor_document
from tensorops.schemas.requests import PatchesRequest, PatchRequest, TimeToLive
from tensorops.schemas.tensors import Placement, Scalar, Tensor
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.http import formats, outputs
from tensorops.service.http.reply import Reply
from tensorops.service.pipeline import patches
from tensorops.service.pipeline.conditions import Conditions
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import idempotency_key
from tensorops.service.pipeline.uploads import FILE_TYPES, Upload, filled_like, write_upload
from tensorops.service.pipeline.writing import reply_of, write
from tensorops.service.residents.refs import expiry
from tensorops.service.residents.subscripts import sliced
from tensorops.service.routes.common import After, CurrentContext, PageSize, Prefix, answer
from tensorops.service.routes.documenting import gives, takes
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.residents import Resident
from tensorops.service.store.tensors.transactions import Transaction

router = APIRouter(prefix="/v1/tensors", tags=["Resident tensors"])

_BODY = takes(InlineTensor, {"A vector": {"dtype": "float32", "data": [0, 0, 0]}}, *FILE_TYPES)
_PATCHES = {
    "Setting": {"set": [1, 2], "rows": [0, 2]},
    "Adding": {"add": 1, "slice": "1:"},
    "Appending": {"append": [7]},
}
_SEVERAL = {"A vector and its tag": {"vectors": {"append": [[0.6, 0.8]]}, "tags": {"append": [3]}}}
_ONE_TENSOR = gives(TensorReply, *outputs.FILE_TYPES)

Encoding = Annotated[Literal["b64"] | None, Query(description="`b64` puts the data in base64")]
Arrays = Annotated[
    list[ArrayName] | None, Query(description="Which array, variable or column of a file. Repeated, several columns")
]
Mode = Annotated[ImageMode | None, Query(description="What an image's colours are converted to")]


@router.get("", responses=gives(ResidentPage))
async def list_tensors(
    context: CurrentContext, after: After = "", limit: PageSize = 1000, prefix: Prefix = ""
) -> Response:
    """Resident tensors, without their data."""
    found = await context.try_on_loop(partial(context.tensors.page, after, limit + 1, prefix))
    following = found[limit - 1].name if len(found) > limit else None
    return answer(context, {"tensors": [resident.entry() for resident in found[:limit]], "next": following})


@router.put("/{name}", openapi_extra=_BODY, responses=gives(ResidentEntry))
async def put_tensor(
    context: CurrentContext,
    name: StoredName,
    ttl: Annotated[TimeToLive | None, Query(description="Seconds for which it is kept")] = None,
    device: Annotated[Device | None, Query(description="For a body that cannot state one")] = None,
    tile_set: TileSet | None = None,
    array: Arrays = None,
    mode: Mode = None,
) -> Response:
    """Keep a tensor under a name. The body may be a file. A .npy or safetensors file is streamed to disk."""
    codec = formats.reply_codec(context)

    def apply(transaction: Transaction, upload: Upload) -> Answer:
        tensor = _placed(context, filled_like(None, upload.given), Placement(device, tile_set))
        kept = transaction.put(name, tensor, expiry(ttl), upload.file)
        return Answer(200, {"content-type": codec.media_type, "etag": kept.etag}, codec.encode(kept.entry()))

    return await write_upload(context, name, apply, _file_options(array, mode))


@router.patch("/{name}", openapi_extra=takes(PatchRequest, _PATCHES), responses=gives(ResidentEntry))
async def patch_tensor(request: Request, name: str) -> Response:
    """Set or add to some rows or a slice, or append rows, at the cost of that part."""
    return await patches.patch(Context.of(request), name)


@router.patch("", openapi_extra=takes(PatchesRequest, _SEVERAL), responses=gives(ResidentEntries))
async def patch_tensors(request: Request) -> Response:
    """Change parts of several tensors in one commit."""
    return await patches.patch(Context.of(request), None)


@router.get("/{name}", responses=_ONE_TENSOR)
async def get_tensor(
    context: CurrentContext,
    name: StoredName,
    part: Annotated[str | None, Query(alias="slice", max_length=1024, description="As in NumPy: `1:3,:`")] = None,
    encoding: Encoding = None,
) -> Response:
    """A resident tensor, or a slice of it. The ETag is its version."""
    resident = await context.try_on_loop(partial(context.tensors.get, name))
    conditions = Conditions.of(context)
    conditions.require_match(name, resident)
    media_type, etag = formats.reply_type(context, *outputs.FILE_TYPES), resident.etag
    if conditions.is_unchanged(resident):
        return Reply(b"", None, 304, {"etag": etag})
    tensor = (
        resident.tensor if part is None else Tensor.of(sliced(resident.tensor.values, part), resident.tensor.placement)
    )
    if encoding or not (tensor.values.flags.c_contiguous or media_type in outputs.FILE_TYPES):
        _reserve_copy(context, tensor)
    reading = resident._replace(tensor=tensor)
    if tensor.nbytes <= SMALL_BYTES:
        return reply_of(_tensor_answer(reading, etag, media_type, encoding))
    return reply_of(await asyncio.to_thread(_tensor_answer, reading, etag, media_type, encoding))


@router.delete("/{name}", status_code=204)
async def delete_tensor(context: CurrentContext, name: StoredName) -> Response:
    """Delete a resident tensor. Its versions are never used again."""

    def apply(transaction: Transaction) -> Answer:
        transaction.delete(name)
        return Answer(204, {}, b"")

    return await write(context, frozenset([name]), apply, await idempotency_key(context, b""))


@router.post("/{name}/swap", openapi_extra=_BODY, responses=_ONE_TENSOR)
async def swap_tensor(
    context: CurrentContext, name: StoredName, encoding: Encoding = None, array: Arrays = None, mode: Mode = None
) -> Response:
    """Replace the value and return the old one, in one step. A scalar fills the tensor. The ETag is the new version."""
    media_type = formats.reply_type(context, *outputs.FILE_TYPES)

    def apply(transaction: Transaction, upload: Upload) -> Answer:
        old = transaction.get(name)
        if encoding or isinstance(upload.given, Scalar):
            _reserve_copy(context, old.tensor)
        tensor = filled_like(old.tensor, upload.given)
        tensor = _placed(context, tensor, Placement() if any(tensor.placement) else old.tensor.placement)
        return _tensor_answer(old, transaction.put(name, tensor, old.expires, upload.file).etag, media_type, encoding)

    return await write_upload(context, name, apply, _file_options(array, mode), keeps_dtype=True)


def _file_options(arrays: list[str] | None, mode: ImageMode | None) -> FileOptions:
    return FileOptions(array=arrays[0] if arrays and len(arrays) == 1 else arrays, mode=mode)


def _placed(context: Context, tensor: Tensor, fallback: Placement) -> Tensor:
    if any(own and other and own != other for own, other in zip(tensor.placement, fallback, strict=True)):
        raise InvalidTensor("the body and the query state different placements")
    placement = placement_of(tensor.placement.device or fallback.device, tensor.placement.tile_set or fallback.tile_set)
    context.service.engine.devices.require(placement.device)
    return tensor._replace(placement=placement)


def _reserve_copy(context: Context, tensor: Tensor) -> None:
    remedy = "accept application/x-npy, which streams"
    context.settings.enforce("max_result_bytes", tensor.nbytes, "this would copy {} bytes into memory", remedy)
    context.reserve(tensor.nbytes)


def _tensor_answer(resident: Resident, etag: str, media_type: str, encoding: str | None) -> Answer:
    document: dict[str, Any] = {
        **tensor_document(resident.name, resident.tensor, encoding),
        "version": resident.version,
    }
    content, media_type = outputs.encode(media_type, document, [document])
    return Answer(200, {"content-type": media_type, "etag": etag}, content)
