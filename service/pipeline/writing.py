"""The one way in which a request changes resident tensors."""

from collections.abc import Callable, Iterable
from functools import partial

from tensorops.schemas.errors import InvalidRequest
from tensorops.service.http.reply import Reply
from tensorops.service.pipeline.conditions import Conditions
from tensorops.service.pipeline.context import Context
from tensorops.service.store.replies import Answer, IdempotencyKey, recorded
from tensorops.service.store.tensors.changes import Change
from tensorops.service.store.tensors.transactions import Transaction


async def earlier_reply(context: Context, key: IdempotencyKey | None) -> Reply | None:
    """The reply to the first request with this key. Ask before reading any ref, which may have gone since."""
    earlier = await context.try_on_loop(partial(recorded, context.tensors.storage, key)) if key else None
    return reply_of(earlier) if earlier else None


async def write(
    context: Context,
    names: frozenset[str],
    apply: Callable[[Transaction], Answer],
    key: IdempotencyKey | None,
    *,
    reads: Iterable[str] = (),
    is_slow: bool = False,
) -> Reply:
    """Commit a change, if the request's conditions hold. The arguments are those of `Change`."""
    conditions = Conditions.of(context)
    if conditions.are_given and len(names) > 1:
        raise InvalidRequest("If-Match and If-None-Match need a call that writes one tensor, not several")

    def if_conditions_hold(transaction: Transaction) -> Answer:
        for name in names if conditions.are_given else ():
            conditions.require(name, transaction.describe(name))
        return apply(transaction)

    return reply_of(await context.commit(Change(names, if_conditions_hold, key, frozenset(reads), is_slow)))


def reply_of(answer: Answer) -> Reply:
    return Reply(answer.content, None, answer.status, answer.headers)
