"""A call from its body to its reply. Each route brings a decoder, and a function that builds the call and its encoder.

A stage stays on the event loop while it is small, since a hop to a thread would cost more than it does. That
it is small is only an estimate, so a stage that outlasts its allowance there starts again on a thread.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from tensorops.ops.engine import NamedTensor, Prepared
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.graphs.graph import Call
from tensorops.schemas.errors import InvalidRequest, Unavailable
from tensorops.service.admission import SMALL_BYTES, is_quick
from tensorops.service.http.reply import Encoder, Reply
from tensorops.service.pipeline import writing
from tensorops.service.pipeline.conditions import Conditions
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.decoding import Body, decode
from tensorops.service.pipeline.idempotency import idempotency_key, is_known
from tensorops.service.replay.request_cache import is_cacheable
from tensorops.service.residents import refs
from tensorops.service.residents.programs import CalledPrograms
from tensorops.service.store.replies import Answer, IdempotencyKey
from tensorops.service.store.tensors.snapshots import SnapshotResult
from tensorops.service.store.tensors.transactions import Transaction

_QUICK_NODES = 16


class ParsedCall(NamedTuple):
    call: Call
    encode: Encoder
    may_update: bool = False
    """Whether it may add into a resident tensor."""
    may_repeat: bool = True
    """False if the body holds something unique, such as an id, so that caching it is no use."""

    def reply(self, outputs: Sequence[NamedTensor]) -> Reply:
        return self.encode(outputs, self.call.seed)


Builder: TypeAlias = Callable[[Any, Reader], ParsedCall]
"""Takes a decoded body."""
_Execute: TypeAlias = Callable[[Prepared | None], list[NamedTensor]]
_Encode: TypeAlias = Callable[[Sequence[NamedTensor]], Reply]


async def run_call(
    context: Context,
    body: Body,
    build: Builder,
    *,
    dry_run: bool = False,
    has_key: bool = False,
    is_current: Callable[[], bool] | None = None,
) -> Reply:
    """`is_current` is needed if `build` depends on more than the request, such as a stored program."""
    service, limits = context.service, context.settings
    # Most calls with an Idempotency-Key write nothing, so the body is hashed only if the key is known or is needed.
    key = None
    with suppress(Unavailable):  # The call may need nothing that is stored. A commit looks for its key again.
        key = await idempotency_key(context, body.data) if has_key and await is_known(context) else None
    if earlier := await writing.earlier_reply(context, key):
        return earlier
    if found := service.request_cache.find(context.cache_key, body.data):
        cached, arrays = found
        context.finished("decode")
        return await _run(context, cached.prepared, lambda _: cached.prepared.run(arrays), cached.encode)

    called = CalledPrograms(context.programs)

    def parse(document: Any) -> SnapshotResult[ParsedCall]:
        make = called.reading_with(partial(build, document))
        return refs.with_inputs(context.tensors, limits, make, need_data=not dry_run)

    parsed = await decode(context, body, parse)
    is_current = called.also_current(is_current)
    call, encode, may_update, may_repeat = parsed.value
    updated = refs.updated_by(call, may_update=may_update) if parsed.seen else None
    specs = call.graph.specs
    refs.require_distinct_stores(specs)
    if any(spec.uri is not None for spec in specs):
        raise InvalidRequest("a uri can be written only in a job; POST the call to /v1/jobs", ("outputs",))
    if dry_run:
        return encode(await context.offload(partial(service.engine.describe, call)))

    names = frozenset([updated] if updated else [spec.store for spec in specs if spec.store])
    if names:
        context.caller.require_write()
    elif parsed.seen and Conditions.of(context).are_given:
        raise InvalidRequest("If-Match and If-None-Match need a call that writes one tensor, and this one only reads")
    seen_before, plan = service.engine.cached(call), partial(_plan, context, call)
    is_small = len(call.graph.nodes) <= _QUICK_NODES and not call.graph.reads_values
    execute, reply = partial(_execute, context, call), parsed.value.reply
    if not (seen_before or is_small or names):  # One hop to a thread serves both stages.
        return await context.offload(lambda: _runner(context, plan(), execute, reply)())
    prepared = seen_before or await (context.try_on_loop if is_small else context.offload)(plan)
    if names:
        key = key or (await idempotency_key(context, body.data) if has_key else None)
        return await _run_and_store(context, parsed, prepared, names, updated, key)
    is_unique = has_key or parsed.seen or call.graph.draws or context.profile
    in_place = body.decoder.decode_in_place if may_repeat and not is_unique else None
    may_recheck = not (is_current and limits.shared_store)  # The event loop cannot ask a shared store.
    if (
        seen_before
        and in_place
        and may_recheck
        and is_cacheable(context, body.data, body.decoder.text_bytes, seen_before)
    ):
        inputs = parse(in_place(body.data, limits)).value.call.inputs
        service.request_cache.add(context, body.data, inputs, seen_before, encode, is_current)
    return await _run(context, prepared, execute, reply)


def _plan(context: Context, call: Call) -> Prepared | None:
    prepared = context.service.engine.prepare(call)
    context.finished("plan")
    return prepared


def _execute(context: Context, call: Call, prepared: Prepared | None) -> list[NamedTensor]:
    execute = context.service.engine.execute
    return context.profile.record(execute, call, prepared) if context.profile else execute(call, prepared)


async def _run(context: Context, prepared: Prepared | None, execute: _Execute, encode: _Encode) -> Reply:
    run = _runner(context, prepared, execute, encode)
    return await (context.try_on_loop if is_quick(prepared) else context.offload)(run)


def _runner(context: Context, prepared: Prepared | None, execute: _Execute, encode: _Encode) -> Callable[[], Reply]:
    """Reserves memory for a call that changes nothing, and gives the function that runs it."""
    _reserve_for(context, prepared)

    def run() -> Reply:
        started = perf_counter()
        try:
            results = execute(prepared)
            context.finished("run")
            reply = encode(results)
            context.finished("encode")
            return reply
        finally:
            if prepared:
                prepared.timing.seconds = perf_counter() - started

    return run


async def _run_and_store(
    context: Context,
    parsed: SnapshotResult[ParsedCall],
    prepared: Prepared | None,
    names: frozenset[str],
    updated: str | None,
    key: IdempotencyKey | None,
) -> Reply:
    """Run a call that writes these names, as one step.

    A slow call is computed like any other, with no name locked. Only if what it read has changed by then is it computed
    again, under the locks. A quick call, or an add in place, costs no more than its commit and is computed with it.
    """
    engine = context.service.engine
    reserved = _reserve_for(context, prepared)
    is_slow = not (updated or is_quick(prepared))

    def execute(call: Call, prepared: Prepared | None) -> list[NamedTensor]:
        context.finished("queue")
        outputs = _execute(context, call, prepared)
        context.finished("run")
        return outputs

    ahead = await context.offload(partial(execute, parsed.value.call, prepared)) if is_slow else []

    def apply(transaction: Transaction) -> Answer:
        if parsed.is_current(transaction.describe):
            made = parsed.value
            outputs = ahead or execute(made.call, prepared)
        else:
            ahead.clear()
            made = parsed.remade(transaction.find)
            replanned = engine.prepare(made.call)
            _reserve_for(context, replanned, beyond=reserved)
            outputs = execute(made.call, replanned)
        reply = made.reply(
            [
                output._replace(tensor=output.tensor._replace(array=None, origin=kept)) if kept else output
                for output, kept in refs.apply_outputs(outputs, updated, transaction)
            ]
        )
        return Answer(200, {"content-type": reply.media_type or "", **reply.extra_headers}, reply.content)

    return await writing.write(context, names, apply, key, reads=parsed.seen, is_slow=is_slow)


def _reserve_for(context: Context, prepared: Prepared | None, beyond: int = 0) -> int:
    """Reserve what a plan needs `beyond` what was reserved for an earlier one, and give that amount."""
    needed = (prepared.plan.most_bytes if prepared else context.settings.max_result_bytes) - beyond
    if needed <= SMALL_BYTES:
        return 0
    context.reserve(needed)
    return needed
