"""The flags that commands share, and the client that they describe."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorops.client import Client

_PATIENCE = 0.5  # seconds before a transfer shows its progress


def add_command(commands: Any, name: str, run: Any, summary: str, *, in_process: bool = False, **more: Any) -> Any:
    """A subcommand with `--url` and `--json`. Without a URL it works in process if it can, and else on loopback."""
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", **more)
    otherwise = "work in this process" if in_process else "http://127.0.0.1:8000"
    parser.add_argument(
        "--url",
        default=os.environ.get("TENSOROPS_URL") or (None if in_process else otherwise),
        help=f"the service to use, with the key in TENSOROPS_API_KEY (default: TENSOROPS_URL, or else {otherwise})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, as the service would answer")
    parser.set_defaults(run=run)
    return parser


@contextmanager
def connected(options: argparse.Namespace) -> Iterator["Client"]:
    """A client that shows a progress bar, on a terminal, once a transfer has gone on for a while."""
    import httpx

    from tensorops.client import Client
    from tensorops.schemas.errors import InvalidRequest
    from tensorops.service.cli.display import progress_bar

    with ExitStack() as stack:
        started = time.monotonic()
        bars: list[Callable[[float, float | None], None]] = []

        def on_progress(done: int, total: int | None) -> None:
            if not bars and time.monotonic() - started > _PATIENCE:
                bars.append(stack.enter_context(progress_bar("transferring", in_bytes=True)))
            for update in bars:
                update(done, total)

        try:
            client = Client(options.url, retries=1, on_progress=on_progress)
        except httpx.InvalidURL as reason:
            raise InvalidRequest(f"--url is not a URL: {reason}") from None
        yield stack.enter_context(client)
