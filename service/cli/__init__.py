"""The `tensorops` command.

Each subcommand imports what it needs only when it runs, so that `--help` is instant. The exit code is 0 for
success, 1 if the work was refused or failed, 2 for a wrong command line and 3 if the service cannot be reached.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence

import tensorops
from tensorops.service.cli import comparing, computing, jobs, serving, stored


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tensorops", description="Exact, fast tensor ops, in process or over HTTP.")
    parser.add_argument("--version", action="version", version=f"tensorops {tensorops.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (serving, computing, comparing, stored, jobs):
        module.add_to(commands)
    options = _parse(parser, arguments)

    from tensorops.schemas.errors import InvalidRequest, TensorOpsError

    try:
        return int(options.run(options) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TensorOpsError, OSError) as failure:
        error = failure if isinstance(failure, TensorOpsError) else InvalidRequest(str(failure))
        if getattr(options, "json", False):
            print(json.dumps(error.to_problem()))
        print(f"tensorops: {error.code}: {error.detail}", file=sys.stderr)
        return 3 if error.status == 503 else 1


def _parse(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> argparse.Namespace:
    """argparse leaves over any tensors that follow an option, and takes `-inf` or `-1e3` for one."""
    options, rest = parser.parse_known_args(arguments)
    tensors = getattr(options, "operands", getattr(options, "inputs", None))
    if rest and (tensors is None or any(re.match(r"-(?!inf|\.?[0-9])", word, re.IGNORECASE) for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if tensors is not None:
        tensors += rest
    return options
