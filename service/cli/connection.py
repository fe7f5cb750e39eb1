"""The command line's connection to a service."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from tensorops.schemas.errors import InvalidRequest
from tensorops.service.cli.display import progress_bar

if TYPE_CHECKING:
    from tensorops.client import Client

_PROGRESS_DELAY = 0.5  # seconds


@contextmanager
def connect(url: str) -> Iterator["Client"]:
    """A client that shows a progress bar, on a terminal, once a transfer has gone on for a while."""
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
        yield stack.enter_context(client)
