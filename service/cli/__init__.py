"""The `tensorops` command. Each subcommand imports what it needs only when it runs, so that `--help` is instant."""

import argparse
from collections.abc import Sequence

import tensorops
from tensorops.service.cli import serving


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tensorops", description="Exact, fast tensor ops, in process or over HTTP.")
    parser.add_argument("--version", action="version", version=f"tensorops {tensorops.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    serving.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except KeyboardInterrupt:
        return 130
