"""A direct call from end to end: read, decode, check and plan, run, encode.

Each stage stays on the event loop while it is small, since a hop to a thread would cost more than it does. That
it is small is only an estimate, so a stage that outlasts its allowance there starts again on a thread.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorops.ops.engine import NamedTensor, Prepared
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.graphs.graph import Call
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, MSGPACK, Buffer, msgpack
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.replies import tensor_document
from tensorops.service.http import formats, outputs, uploads
from tensorops.service.http.context import LOOP_ALLOWANCE, Exchange
from tensorops.service.http.idempotency import once_for
from tensorops.service.http.intake import SMALL_BODY, read_body
from tensorops.service.http.reply import Reply
from tensorops.service.replay import request_cache
from tensorops.service.replay.reply_template import Encode
from tensorops.service.replay.request_cache import Known
from tensorops.service.replay.shortcuts import offer_shortcut
from tensorops.service.residents import refs, writing
from tensorops.service.store.changes import Answer, Draft, Once
from tensorops.service.store.snapshots import Derived
from tensorops.service.store.tensors import Resident

Parsed = TypeVar("Parsed")

_QUICK_TEXT = 8 * KIB
_QUICK_BINARY = 16 * MIB
_QUICK_NODES = 16
_QUICK_WORK = 2**19
_WORK_PER_STEP = 2**11  # in Python, however small the step
_BYTES_PER_TEXT_BYTE = 24  # what Python's lists and floats take, at worst


class Asked(NamedTuple):
    call: Call
    encoding: str | None
    may_update: bool = False


Builder: TypeAlias = Callable[[Any, Reader, Limits], Asked]
"""Makes a call of a decoded body."""


async def compute(exchange: Exchange, build: Builder, *, dry_run: bool, builds: Hashable = None) -> Reply:
    """`builds` stands for what `build` does. If it is given, envelopes are remembered under it."""
    service, headers = exchange.service, exchange.headers
    body = await receive(exchange, uploads.MEDIA_TYPE)
    once = await once_for(exchange, body) if b"idempotency-key" in headers and not dry_run else None
    if once and (earlier := writing.earlier_reply(exchange, once)):
        return earlier
    key = (builds, headers.get(b"content-type"), headers.get(b"accept"))
    if not dry_run and (reply := await repeat(exchange, key, body)):
        return reply

    def parse(document: Any) -> Derived[Asked]:
        limits = service.settings
        return refs.with_inputs(
            service.tensors, limits, lambda read: build(document, read, limits), need_data=not dry_run
        )

    asked = await decode(exchange, body, parse, is_call=True)
    call, encoding, may_update = asked.value
    updated = refs.updated_by(call, may_update=may_update) if asked.seen else None
    specs = refs.specs_of(call)
    refs.require_distinct_stores(specs)
    if any(spec.uri is not None for spec in specs):
        raise InvalidRequest("a uri can be written only in a job; POST the call to /v1/jobs", ("outputs",))
    media_type = formats.reply_type(exchange, *outputs.FILE_TYPES)
    encode = partial(_outputs_reply, media_type, encoding)
    if dry_run:
        return encode(await exchange.offload(partial(service.engine.describe, call)))

    seen_before = service.engine.cached(call)
    prepared = seen_before or await prepare(exchange, call)
    if names := frozenset([updated] if updated else [spec.store for spec in specs if spec.store]):
        answer = partial(_stored_answer, media_type, encoding)
        return await _run_and_store(exchange, asked, prepared, names, updated, once, answer)
    if seen_before and builds and not asked.seen and _has_short_envelope(exchange, body):
        in_views = parse(msgpack.decode(body, service.settings, all_bins_as_views=True)).value.call
        remember(exchange, key, body, in_views, seen_before, encode)
    return await run(exchange, call, prepared, encode)


def remember(exchange: Exchange, key: Hashable, body: Buffer, call: Call, prepared: Prepared, encode: Encode) -> None:
    is_small = max(len(body), prepared.plan.most_bytes) <= SMALL_BODY and _looks_quick(prepared)
    exchange.service.envelopes.remember(key, body, call, Known(prepared, encode, is_small))


async def repeat(
    exchange: Exchange, key: Hashable, body: Buffer, still_holds: Callable[[], bool] | None = None
) -> Reply | None:
    """Answer a body whose envelope is known. The request's head must decide the key, for as long as `still_holds`."""
    if len(body) > _QUICK_BINARY or not (recalled := exchange.service.envelopes.recall(key, body)):
        return None
    known, arrays = recalled
    exchange.finished("decode")
    if known.stencil:
        offer_shortcut(exchange, key, len(body), still_holds)
    return await _finish(exchange, known.prepared, partial(known.prepared.run, arrays), known.encode)


def _has_short_envelope(exchange: Exchange, body: Buffer) -> bool:
    is_msgpack = BY_MEDIA_TYPE.get(formats.body_type(exchange, uploads.MEDIA_TYPE)) is MSGPACK
    return (
        is_msgpack and len(body) <= _QUICK_BINARY and msgpack.text_bytes(body) < min(len(body), request_cache.LONGEST)
    )


async def _run_and_store(
    exchange: Exchange,
    asked: Derived[Asked],
    prepared: Prepared | None,
    names: frozenset[str],
    updated: str | None,
    once: Once | None,
    encode: Callable[[Sequence[tuple[NamedTensor, Resident | None]]], Answer],
) -> Reply:
    """Run a call that writes these names, as one step.

    A slow call is computed like any other, with no name locked. Only if what it read has changed by then is it computed
    again, under the locks. A quick call, or an add in place, costs no more than its commit and is computed with it.
    """
    engine = exchange.service.engine
    reserved = _reserve_for(exchange, prepared)
    is_slow = not (updated or _is_quick(prepared))
    ahead = await exchange.offload(partial(engine.execute, asked.value.call, prepared)) if is_slow else []

    def apply(draft: Draft) -> Answer:
        if asked.is_current(draft.describe):
            outputs = ahead or engine.execute(asked.value.call, prepared)
        else:
            ahead.clear()
            call = asked.remade(draft.find).call
            replanned = engine.prepare(call)
            _reserve_for(exchange, replanned, beyond=reserved)
            outputs = engine.execute(call, replanned)
        return encode(refs.apply_outputs(outputs, updated, draft))

    return await writing.write(exchange, names, apply, once, reads=asked.seen, is_slow=is_slow)


async def receive(exchange: Exchange, *other_types: str) -> Buffer:
    """Read a body that is JSON, msgpack or one of the other types."""
    is_text = formats.body_type(exchange, *other_types) == JSON.media_type
    return await read_body(exchange, "max_text_bytes" if is_text else "max_body_bytes")


async def decode(exchange: Exchange, body: Buffer, parse: Callable[[Any], Parsed], *, is_call: bool = False) -> Parsed:
    """Decode what `receive` read, and give it to `parse`."""
    limits, codec = exchange.service.settings, BY_MEDIA_TYPE.get(formats.body_type(exchange, uploads.MEDIA_TYPE))
    if codec is None:
        exchange.reserve(len(body))
        content_type = exchange.header(b"content-type")
        return await decoding(exchange, len(body), len(body), lambda: parse(uploads.decode(body, content_type, limits)))
    text = len(body) if len(body) <= _QUICK_TEXT else codec.text_bytes(body)
    decoder = codec.decode_call if is_call else codec.decode
    return await decoding(exchange, len(body), text, lambda: parse(decoder(body, limits)))


async def decoding(exchange: Exchange, body_bytes: int, text_bytes: int, work: Callable[[], Parsed]) -> Parsed:
    """Do the work of decoding a body, of which some is text, wherever its size calls for."""
    if text_bytes <= _QUICK_TEXT and body_bytes <= _QUICK_BINARY:
        parsed = await exchange.try_on_loop(work)
    else:
        exchange.reserve(_BYTES_PER_TEXT_BYTE * min(text_bytes, exchange.service.settings.max_text_bytes))
        parsed = await exchange.offload(_collector_paused()(work))
    exchange.finished("decode")
    return parsed


async def prepare(exchange: Exchange, call: Call) -> Prepared | None:
    engine = exchange.service.engine
    is_quick = len(call.graph.nodes) <= _QUICK_NODES and not call.graph.reads_values
    prepared = await (exchange.try_on_loop if is_quick else exchange.offload)(partial(engine.prepare, call))
    exchange.finished("plan")
    return prepared


async def run(exchange: Exchange, call: Call, prepared: Prepared | None, encode: Encode) -> Reply:
    """Run a call that changes nothing."""
    return await _finish(exchange, prepared, partial(exchange.service.engine.execute, call, prepared), encode)


async def _finish(
    exchange: Exchange, prepared: Prepared | None, execute: Callable[[], list[NamedTensor]], encode: Encode
) -> Reply:
    _reserve_for(exchange, prepared)

    def finish() -> Reply:
        started = perf_counter()
        try:
            results = execute()
            exchange.finished("run")
            reply = encode(results)
            exchange.finished("encode")
            return reply
        finally:
            if prepared:
                prepared.timing.seconds = perf_counter() - started

    return await (exchange.try_on_loop if _is_quick(prepared) else exchange.offload)(finish)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of new lists would set off collections that hold the GIL for longer than decoding them does."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _is_quick(prepared: Prepared | None) -> bool:
    return prepared is not None and prepared.timing.seconds <= LOOP_ALLOWANCE and _looks_quick(prepared)


def _looks_quick(prepared: Prepared) -> bool:
    return prepared.plan.work + _WORK_PER_STEP * len(prepared.plan.steps) <= _QUICK_WORK


def _reserve_for(exchange: Exchange, prepared: Prepared | None, beyond: int = 0) -> int:
    """Reserve what a plan needs `beyond` what was reserved for an earlier one, and give that amount."""
    needed = (prepared.plan.most_bytes if prepared else exchange.service.settings.max_result_bytes) - beyond
    if needed <= SMALL_BODY:
        return 0
    exchange.reserve(needed)
    return needed


def _outputs_reply(media_type: str, encoding: str | None, results: Sequence[NamedTensor]) -> Reply:
    tensors = [tensor_document(name, tensor, encoding) for name, tensor, _ in results]
    return Reply(*outputs.encode(media_type, {"outputs": tensors}, tensors))


def _stored_answer(
    media_type: str, encoding: str | None, results: Sequence[tuple[NamedTensor, Resident | None]]
) -> Answer:
    tensors = [
        {**tensor_document(name, tensor._replace(array=None)), "ref": kept.name, "version": kept.version}
        if kept
        else tensor_document(name, tensor, encoding)
        for (name, tensor, _), kept in results
    ]
    content, media_type = outputs.encode(media_type, {"outputs": tensors}, tensors)
    etags = [kept.etag for _, kept in results if kept]
    return Answer(200, {"content-type": media_type, **({"etag": etags[0]} if len(etags) == 1 else {})}, content)
