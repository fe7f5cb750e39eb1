"""A request's part in a rollout: where its work runs, and the terms of its change."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tensorops.service.pipeline.conditions import Conditions
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import Fingerprint
from tensorops.service.store.programs.changes import Change

Result = TypeVar("Result")


async def offload(context: Context, work: Callable[[], Result]) -> Result:
    """Import, check or warm up a model, on a thread that no call needs, and at a pace that lets calls go first."""
    return await context.offload(partial(context.service.pacer.run, work), "rollouts")


def change_of(context: Context, reference: str, content: str = "") -> Change:
    """`content` stands for the body, in telling whether a request repeats the one that had its Idempotency-Key."""
    (fingerprint := Fingerprint(context)).add(content.encode())
    require, peers = Conditions.of(context).require, context.service.warming.peers
    return Change(context.programs, reference, context.settings, peers, require, fingerprint.key(), context.origin())
