"""Receiving the one tensor in the body of a PUT or a swap. A .npy or safetensors file is streamed to disk."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.files import read_or_map
from tensorops.ops.ir.tiling import Tiling
from tensorops.schemas.codecs import BY_MEDIA_TYPE, MSGPACK, Buffer, tensor_files
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, InvalidTensor
from tensorops.schemas.inputs import FileOptions
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.tensors import Input, Scalar, Tensor, clean_bools, raw_bytes
from tensorops.schemas.values import infer_dtype, scalar_to_array
from tensorops.service.http import formats, outputs
from tensorops.service.http.body import reserving, stream_body
from tensorops.service.http.reply import Reply
from tensorops.service.jobs.files.library_arrays import read_content
from tensorops.service.pipeline import decoding, writing
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import Fingerprint, idempotency_key
from tensorops.service.residents.refs import InputReader, with_inputs
from tensorops.service.store.blobs.local import NewBlob
from tensorops.service.store.replies import Answer, IdempotencyKey
from tensorops.service.store.tensors.snapshots import SnapshotResult
from tensorops.service.store.tensors.transactions import Transaction

FILE_TYPES = (
    *outputs.FILE_TYPES,
    *(
        name
        for form in tensor_files.FORMATS
        if isinstance(form, tensor_files.LibraryFormat)
        for name in form.media_types
    ),
    "application/octet-stream",
)
"""But for those that are streamed, the content tells the format."""

_BATCH = 4 * MIB


class Upload(NamedTuple):
    given: Input
    file: NewBlob | None = None
    """Holds the tensor's bytes, if they are on disk already."""


async def write_upload(
    context: Context,
    name: str,
    apply: Callable[[Transaction, Upload], Answer],
    options: FileOptions,
    *,
    keeps_dtype: bool = False,
) -> Reply:
    """Receive a tensor, and change `name` with it. With `keeps_dtype`, bare lists take the dtype that `name` has."""
    media_type = formats.body_type(context, *FILE_TYPES)
    selection = Selection(options.array, options.mode, "name one with ?array=")

    def upload_in(document: Any, read: InputReader) -> Upload:
        if type(document) is list:
            current = read.snapshot.find(name) if keeps_dtype else None
            document = {"dtype": current and current.tensor.dtype, "data": document}
        return Upload(read(document))

    def parse(document: Any) -> SnapshotResult[Upload]:
        return with_inputs(context.tensors, context.settings, partial(upload_in, document))

    with ExitStack() as files:
        if media_type in outputs.FILE_TYPES:
            streamed, key = await _stream_to_disk(context, name, media_type, selection, files)
            upload = SnapshotResult(streamed)
        else:
            body = await _receive(context, media_type, selection)
            key = await idempotency_key(context, body.data)
            if earlier := await writing.earlier_reply(context, key):
                return earlier
            upload = await decoding.decode(context, body, parse)

        def apply_current(transaction: Transaction) -> Answer:
            return apply(
                transaction,
                upload.value if upload.is_current(transaction.describe) else upload.remade(transaction.find),
            )

        return await writing.write(context, frozenset([name]), apply_current, key, reads=upload.seen)


def filled_like(model: Tensor | None, given: Input) -> Tensor:
    """A bare scalar, repeated to the model's shape in the model's dtype. A tensor is itself."""
    if not isinstance(given, Scalar):
        return given
    value = scalar_to_array(given.value, model.dtype if model else infer_dtype([given.value]))
    return Tensor.of(np.full(model.shape if model else (), value, value.dtype))


async def _receive(context: Context, media_type: str, selection: Selection) -> decoding.Body:
    """A document or a whole file. curl sends a file with the type that we take for JSON, unless it is told another."""
    body = await decoding.receive(context, *FILE_TYPES)
    form = None if BY_MEDIA_TYPE.get(media_type) is MSGPACK else tensor_files.format_of(body.data)
    if form is None and media_type in BY_MEDIA_TYPE:
        if selection.array is not None or selection.mode is not None:
            raise InvalidRequest("array and mode go only with a body that is a file")
        return body
    found = form or tensor_files.require_format(body.data, tensor_files.FORMATS)

    def read(data: Buffer, limits: Limits) -> Array:
        return read_content(found, data, selection, limits, context.reserve)

    return body._replace(decoder=decoding.Decoder(read, text_bytes=lambda _: 0))


async def _stream_to_disk(
    context: Context, name: str, media_type: str, selection: Selection, files: ExitStack
) -> tuple[Upload, IdempotencyKey | None]:
    """`files` closes any file that this makes."""
    tensors, fingerprint = context.tensors, Fingerprint(context)
    batches = in_batches(context)
    head = await anext(batches)
    layout = await asyncio.to_thread(_layout_in, head, media_type, selection, context.settings)
    await context.try_on_loop(partial(tensors.require_room, name, layout.nbytes))
    files.enter_context(context.admission.uploading(context.caller, layout.nbytes))
    written = await asyncio.to_thread(files.enter_context, tensors.storage.blobs.create(layout.nbytes))

    def write(batch: bytearray, skip: int = 0) -> None:
        fingerprint.add(memoryview(batch))
        if written.size + len(batch) - skip > layout.nbytes:
            raise InvalidTensor(f"more than the {layout.nbytes:,} bytes that the header describes follow it")
        written.write([memoryview(batch)[skip:]])

    await asyncio.to_thread(write, head, layout.offset)
    async for batch in batches:
        await asyncio.to_thread(write, batch)
    layout.require_length(written.size)

    def finish() -> Upload:
        clean, stored = written, layout.view(read_or_map(written.path))
        if not _is_clean(stored):
            clean = files.enter_context(tensors.storage.blobs.create(layout.nbytes))
            clean.write(_cleaned(stored))
            stored = np.frombuffer(read_or_map(clean.path), layout.dtype.numpy).reshape(layout.shape)
        return Upload(Tensor.of(stored), clean)

    upload = await asyncio.to_thread(finish)
    context.restart_deadline(context.settings.deadline_for(layout.nbytes))
    # Now, so that the commit does not hold the name's lock while gigabytes are synced or uploaded.
    await context.offload(partial(tensors.storage.blobs.persist, [upload.file]), "store")
    return upload, fingerprint.key()


async def in_batches(context: Context, remedy: str = "") -> AsyncIterator[bytearray]:
    """The body. Two batches are in memory at a time, and they are reserved as the first of them arrives."""
    batch, is_first, arrived = bytearray(), True, reserving(context)
    async for chunk in stream_body(context, "max_upload_bytes", remedy):
        if is_first:
            arrived(2 * len(chunk))
        batch += chunk
        if len(batch) >= _BATCH:
            yield batch
            batch, is_first = bytearray(), False
    yield batch


def _layout_in(head: bytearray, media_type: str, selection: Selection, limits: Limits) -> Layout:
    form, view = tensor_files.BY_MEDIA_TYPE[media_type], memoryview(head)
    selection.require_among(form.options, form.title)
    if len(names := form.names(view)) != 1:
        remedy = "send one at a time, or name one with ?array= and send it as application/octet-stream"
        raise InvalidTensor(f"the {form.title} file holds {len(names)} tensors; {remedy}")
    assert form.layout_of
    file_size = len(head) if len(head) < _BATCH else None  # A short first batch is the whole file.
    layout = form.layout_of(view, selection.choose_one(names), file_size, limits)
    limits.enforce("max_upload_bytes", layout.nbytes, "the header describes {} bytes")
    return layout


def _is_clean(stored: Array) -> bool:
    has_odd_bools = stored.dtype == np.bool_ and stored.view(np.uint8).max(initial=0) > 1
    return stored.dtype.isnative and stored.flags.c_contiguous and not has_odd_bools


def _cleaned(stored: Array) -> Iterator[memoryview]:
    """The array's bytes as the store keeps them: little-endian, in C order, with bools of 0 and 1."""
    if stored.size:
        stored = np.atleast_1d(stored)
        tiling = Tiling.of(stored.shape, _BATCH)
        for number in range(tiling.total):
            yield raw_bytes(clean_bools(Tensor.of(stored[tiling.tile(number)]).values))
