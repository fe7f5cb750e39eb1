"""A small call whose envelope is known, from its body to its reply in one step. `protocol` says when."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from time import perf_counter

from tensorops.ops.cancellation import within
from tensorops.service.http.context import LOOP_ALLOWANCE, Exchange
from tensorops.service.http.middleware import log
from tensorops.service.state import Service


def offer_shortcut(exchange: Exchange, key: Hashable, body_length: int, still_holds: Callable[[], bool] | None) -> None:
    """Unless the application must see every request: to trace it, to log it, or to look up its idempotency key."""
    is_watched = exchange.service.tracer or log.isEnabledFor(logging.DEBUG) or b"idempotency-key" in exchange.headers
    if exchange.connection and not is_watched:
        exchange.connection.offer(body_length, partial(_answer, exchange.service, key, exchange.op, still_holds))


def _answer(
    service: Service, key: Hashable, op: str, still_holds: Callable[[], bool] | None, body: bytes
) -> tuple[bytes, bytes] | None:
    started = perf_counter()
    if not (recalled := service.envelopes.recall(key, body)):
        return None
    known, arrays = recalled
    timing = known.prepared.timing
    try:
        if timing.seconds > LOOP_ALLOWANCE or not (stencil := known.stencil) or (still_holds and not still_holds()):
            return None
        decoded = perf_counter()
        (result,) = within(LOOP_ALLOWANCE, partial(known.prepared.executable, arrays))
    except Exception:  # The call changes nothing, so the application can run it again, on a thread if it was slow.
        timing.seconds = perf_counter() - started
        return None
    ended = perf_counter()
    timing.seconds = ended - decoded
    content = stencil.before + result.tobytes() + stencil.after
    stages = (("decode", decoded - started), ("run", ended - decoded))
    service.metrics.received_bytes.total += len(body)
    service.metrics.count_request(op, 200, len(content), ended - started, stages)
    return stencil.header_lines, content
