"""A direct call from end to end: read, decode, check and plan, run, encode.

Each stage stays on the event loop while it is small, since a hop to a thread would cost more than it does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorops.ops.calls import Reader
from tensorops.ops.engine import NamedTensor
from tensorops.ops.graph import Call
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.replies import tensor_document
from tensorops.service.http import formats
from tensorops.service.http.exchange import Exchange
from tensorops.service.http.intake import SMALL_BODY, read_body
from tensorops.service.http.reply import Reply

Parsed = TypeVar("Parsed")

_QUICK_TEXT = 8 * KIB
_QUICK_BINARY = 16 * MIB
_QUICK_NODES = 16
_QUICK_WORK = 2**19
_BYTES_PER_TEXT_BYTE = 24  # what Python's lists and floats take, at worst


class Asked(NamedTuple):
    call: Call
    encoding: str | None


Builder: TypeAlias = Callable[[Any, Reader, Limits], Asked]
"""Makes a call of a decoded body."""


async def compute(exchange: Exchange, build: Builder, *, dry_run: bool) -> Reply:
    limits = exchange.service.settings
    read = partial(read_input, limits=limits, need_data=not dry_run)
    call, encoding = await decode(exchange, lambda document: build(document, read, limits))
    encode = partial(encode_outputs, formats.reply_type(exchange), encoding)
    if dry_run:
        return encode(await exchange.offload(partial(exchange.service.engine.describe, call)))
    return await run(exchange, call, encode)


async def decode(exchange: Exchange, parse: Callable[[Any], Parsed]) -> Parsed:
    """Read a JSON or msgpack body, and give it to `parse`."""
    limits, codec = exchange.service.settings, BY_MEDIA_TYPE[formats.body_type(exchange)]
    body = await read_body(exchange, "max_text_bytes" if codec is JSON else "max_body_bytes")

    def finish(document: Any) -> Parsed:
        parsed = parse(document)
        exchange.finished("decode")
        return parsed

    text = len(body) if len(body) <= _QUICK_TEXT else codec.text_bytes(body)
    if text <= _QUICK_TEXT and len(body) <= _QUICK_BINARY:
        return finish(codec.decode(body, limits))
    exchange.reserve(_BYTES_PER_TEXT_BYTE * min(text, limits.max_text_bytes))
    return await exchange.offload(lambda: finish(codec.decode(body, limits)))


async def run(exchange: Exchange, call: Call, encode: Callable[[list[NamedTensor]], Reply]) -> Reply:
    engine = exchange.service.engine
    prepared = engine.cached(call)
    if prepared is None:
        is_quick = len(call.graph.nodes) <= _QUICK_NODES and not call.graph.reads_values
        prepared = engine.prepare(call) if is_quick else await exchange.offload(partial(engine.prepare, call))
    exchange.finished("plan")

    def finish() -> Reply:
        outputs = engine.execute(call, prepared)
        exchange.finished("run")
        reply = encode(outputs)
        exchange.finished("encode")
        return reply

    needed = prepared.plan.most_bytes if prepared else engine.limits.max_result_bytes
    if needed > SMALL_BODY:
        exchange.reserve(needed)
    return finish() if prepared and prepared.plan.work <= _QUICK_WORK else await exchange.offload(finish)


def encode_outputs(media_type: str, encoding: str | None, outputs: Sequence[NamedTensor]) -> Reply:
    document = {"outputs": [tensor_document(name, tensor, encoding) for name, tensor, _ in outputs]}
    return Reply(BY_MEDIA_TYPE[media_type].encode(document), media_type)
