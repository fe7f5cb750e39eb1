"""`tensorops programs profile`."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.python import Results
from tensorops.schemas.replies import ProfileEntry
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import print_json, print_table
from tensorops.service.cli.files import read_operands

_MOST_NAMES = 3


def profile(options: argparse.Namespace) -> None:
    inputs, name = read_operands(options.inputs, options), options.name

    def median(run: Callable[[], Results[Any]]) -> list[ProfileEntry]:
        run()  # It may have to be planned.
        return sorted((run().profile or [] for _ in range(max(options.runs, 1))), key=_total)[options.runs // 2]

    if Path(name).is_file():
        from tensorops.ops.local import load

        program = load(name, signature=options.signature)
        steps = median(lambda: program.run(inputs, profile=True))
    elif options.signature:
        raise InvalidRequest("--signature is for a file; a stored program has the one that it was stored with")
    else:
        steps = with_client(options.url, lambda client: median(lambda: client.run_program(name, inputs, profile=True)))
    if options.json:
        print_json({"profile": steps})
        return
    total, costliest = _total(steps), sorted(steps, key=lambda step: -step["seconds"])[: options.top]
    rows = [(f"{1e3 * s['seconds']:.3f}", f"{s['seconds'] / (total or 1):.1%}", _names(s["nodes"])) for s in costliest]
    print_table(["MS", "SHARE", "NODES"], [*rows, (f"{1e3 * total:.3f}", "100%", f"all {len(steps)} steps")])


def _total(steps: Sequence[ProfileEntry]) -> float:
    return sum(step["seconds"] for step in steps)


def _names(nodes: Sequence[str]) -> str:
    more = len(nodes) - _MOST_NAMES
    return ", ".join(nodes[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
