"""Receiving the body of a program's PUT. A model is streamed to disk, and its weights stay views of that file."""

import asyncio
import hashlib
import threading
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from tensorops.ops import importers
from tensorops.ops.files import read_or_map
from tensorops.schemas.codecs import JSON, Buffer
from tensorops.schemas.errors import InvalidRequest, MalformedBody
from tensorops.schemas.limits import MIB
from tensorops.schemas.program_files import ONNX, looks_like_a_model
from tensorops.service.http import formats, multipart
from tensorops.service.http.body import plain_length
from tensorops.service.pacing import Pacer
from tensorops.service.pipeline import decoding, rollouts
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.uploads import in_batches
from tensorops.service.store.blobs.local import NewBlob

MODEL_TYPES = (*importers.MEDIA_TYPES, multipart.MEDIA_TYPE)

_MODEL = "model"
_COPIES = 4  # that parsing, checking and storing make of whatever is not a view
_WORTH_COLLECTING = 16 * MIB
_SEND_PARTS = "send one part named model, and one for each external data file, named as the model names it"
_SAY_ITS_TYPE = f"send a model with its Content-Type, which is one of {', '.join(importers.MEDIA_TYPES)}"
_FOR_A_DEFINITION = f"PUT a definition's large tensors as resident tensors and give each as a ref; or {_SAY_ITS_TYPE}"
_FOR_A_MODEL = "raise that setting on the service, or quantise the model's weights"


class ProgramUpload(NamedTuple):
    definition: Any
    digest: str
    """The SHA-256 of the file or the definition, decompressed, in hex. `_digest` has that of several files."""


@asynccontextmanager
async def receive_program(context: Context, signature: str | None) -> AsyncIterator[ProgramUpload]:
    """A definition, or a model as one. Store it within the block, whose deadline has grown with the upload's size."""
    with ExitStack() as in_progress:
        if (media_type := formats.body_type(context, *MODEL_TYPES)) in MODEL_TYPES:
            definition, digest = await _receive_model(context, media_type, signature, in_progress)
        else:
            importers.require_no_signature(signature)
            definition, digest = await _receive_definition(context, media_type)
        yield ProgramUpload(definition, digest)


async def _receive_definition(context: Context, media_type: str) -> tuple[Any, str]:
    body = await decoding.receive(context, remedy=_FOR_A_DEFINITION)
    if media_type == JSON.media_type and looks_like_a_model(body.data):
        raise MalformedBody(f"the body is not JSON; {_SAY_ITS_TYPE}")
    context.reserve(_COPIES * len(body.data))
    return await decoding.decode(context, body), (await asyncio.to_thread(hashlib.sha256, body.data)).hexdigest()


async def _receive_model(
    context: Context, media_type: str, signature: str | None, in_progress: ExitStack
) -> tuple[Any, str]:
    content, parts = await _stream_to_disk(context, media_type, in_progress)
    if len(content) >= _WORTH_COLLECTING:
        _free_after_the_request(memoryview(content).obj, context.service.pacer)
    context.finished("read")
    context.restart_deadline(context.settings.deadline_for(len(content)))
    context.reserve(_COPIES * min(len(content), context.settings.max_text_bytes))
    files = {name: memoryview(content)[part.start : part.stop] for name, part in parts.items()}
    stated = ONNX if media_type == multipart.MEDIA_TYPE else media_type

    def reserve(nbytes: int) -> None:
        context.reserve(_COPIES * nbytes)

    model = files.pop(_MODEL)
    load = partial(importers.definition_of, model, files, context.settings, stated, signature, reserve)
    return await rollouts.offload(context, load), _digest(parts, signature)


class _Part:
    """One of a model's files. They follow one another in a single file on disk."""

    def __init__(self, file: NewBlob) -> None:
        self._file, self.sha256 = file, hashlib.sha256()
        self.start = self.stop = file.size

    def write(self, data: Buffer) -> int:
        self._file.write([data])
        self.sha256.update(data)
        self.stop = self._file.size
        return len(data)


async def _stream_to_disk(context: Context, media_type: str, in_progress: ExitStack) -> tuple[Buffer, dict[str, _Part]]:
    """The file has no name by the time that this returns, so it goes with the last view of its content."""
    storage, parts, counted, received = context.tensors.storage, dict[str, _Part](), 0, 0

    def require_quota() -> None:
        raise storage.refusal(counted)

    async def count_up_to(nbytes: int) -> None:
        """How much room the program needs is known only later, since older versions may give way."""
        nonlocal counted
        more, counted = nbytes - counted, nbytes
        if counted > min(storage.quota, storage.own_quota):
            await context.try_on_loop(require_quota)
        in_progress.enter_context(context.admission.uploading(context.caller, more))

    def begin(name: str, filename: str = "") -> _Part:
        context.settings.enforce_program_nodes(len(parts) + 1)
        if name in parts:
            raise InvalidRequest(_SEND_PARTS)
        return parts.setdefault(name, _Part(file))

    is_form = media_type == multipart.MEDIA_TYPE
    form = multipart.FormReader(context.header(b"content-type"), begin) if is_form else None
    await count_up_to(plain_length(context, "max_upload_bytes", _FOR_A_MODEL) or 0)
    on_disk = ExitStack()
    try:
        file = await asyncio.to_thread(on_disk.enter_context, storage.blobs.create(counted))
        write = form.write if form else begin(_MODEL).write
        async for batch in in_batches(context, _FOR_A_MODEL):
            if (received := received + len(batch)) > counted:  # It is chunked or compressed.
                await count_up_to(received)
            await asyncio.to_thread(write, memoryview(batch))
        if form:
            form.finish()
        if _MODEL not in parts:
            raise InvalidRequest(_SEND_PARTS)
        return await asyncio.to_thread(read_or_map, file.path), parts
    finally:
        await asyncio.to_thread(on_disk.close)


def _digest(parts: Mapping[str, _Part], signature: str | None) -> str:
    """For several files, that of what `sha256sum` prints for them, by the names of their parts and in that order.

    A signature makes another program of the same file, so it follows those lines.
    """
    if len(parts) == 1 and signature is None:
        return parts[_MODEL].sha256.hexdigest()
    lines = (f"{parts[name].sha256.hexdigest()}  {name}\n" for name in sorted(parts))
    return hashlib.sha256("".join([*lines, signature or ""]).encode()).hexdigest()


def _free_after_the_request(mapping: object, pacer: Pacer) -> None:
    """On a thread, since freeing a large file's pages would hold up the event loop."""
    held, is_alive = [mapping], weakref.ref(mapping)

    def free() -> None:
        held.clear()
        if is_alive() is not None:  # A refusal's traceback holds all that was parsed, in a cycle.
            pacer.collect_later()

    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: threading.Thread(target=free, daemon=True).start())
