"""The `tensorops` command.

The exit code is 0 for success, 1 if the work was refused or failed, 2 for a wrong command line or setting, and 3 if
the service cannot be reached or answers 503. `diff` keeps 1 for a difference, and fails with 2.
"""

import json
import os
import pkgutil
import sys
from collections.abc import Sequence

from tensorops.schemas.errors import InvalidRequest, TensorOpsError
from tensorops.service.cli.arguments import parse


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        return int(pkgutil.resolve_name(f"{__name__}.{options.handler}")(options) or 0)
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
        return int(getattr(options, "failure", 3 if error.status == 503 else 1))
