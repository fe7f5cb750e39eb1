"""The command line's connection to a service."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from tensorops.schemas.errors import InvalidRequest
from tensorops.service.cli.display import progress_bar

if TYPE_CHECKING:
    from tensorops.client import Client

Result = TypeVar("Result")
_PROGRESS_DELAY = 0.5  # seconds


def with_client(url: str, send: Callable[["Client"], Result]) -> Result:
    """Calls `send` with a client. On a terminal, a long transfer shows a progress bar, which is gone on return."""
    import httpx  # A command that works in process never pays for these imports.

    from tensorops.client import Client

    with ExitStack() as stack:
        started = time.monotonic()
        bar = cache(lambda: stack.enter_context(progress_bar("transferring", in_bytes=True)))

        def on_progress(done: int, total: int | None) -> None:
            if time.monotonic() - started > _PROGRESS_DELAY:
                bar()(done, total)

        try:
            client = Client(url, retries=1, on_progress=on_progress)
        except httpx.InvalidURL as reason:
            raise InvalidRequest(f"--url is not a URL: {reason}") from None
        return send(stack.enter_context(client))
