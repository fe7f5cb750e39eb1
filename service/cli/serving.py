"""`tensorops serve`, `tensorops worker` and `tensorops warm`."""

import argparse
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from tensorops.service.settings import Settings, mistyped, read_settings_file


def settings_from(options: argparse.Namespace) -> Settings:
    """Flags override variables, which override the settings file. A bad setting exits, without showing its value."""
    for name in os.environ:
        if hint := mistyped(name):
            print(f"tensorops: ignoring the variable {hint}", file=sys.stderr)
    flags = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    try:
        in_file = read_settings_file(Path(options.settings)) if "settings" in options else {}
        unset = {name: value for name, value in in_file.items() if not os.environ.get(f"TENSOROPS_{name.upper()}")}
        return Settings(**unset | flags)
    except ValidationError as failure:
        _stop("; ".join(map(_complaint, failure.errors())))
    except (ValueError, OSError) as reason:
        _stop(str(reason))


def _complaint(error: Mapping[str, Any]) -> str:
    return f"TENSOROPS_{str(error['loc'][0]).upper()}: {error['msg']}" if error["loc"] else str(error["ctx"]["error"])


def _stop(reason: str) -> NoReturn:
    print(f"tensorops: {reason}", file=sys.stderr)
    raise SystemExit(2)


def serve(options: argparse.Namespace) -> None:
    from tensorops.service import serve as server

    settings = settings_from(options)
    if not settings.is_guarded:
        _stop(
            f"refusing to listen on {settings.host!r} with no keys; "
            "set TENSOROPS_API_KEYS or --keys-file, or pass --no-auth if something else guards the service"
        )
    server.serve(settings)


def work(options: argparse.Namespace) -> None:
    from tensorops.service.jobs import worker

    worker.work(settings_from(options))


def warm(options: argparse.Namespace) -> int:
    from tensorops.ops.engine import Engine
    from tensorops.ops.settings import EngineSettings

    outcomes: list[str] = []
    Engine(EngineSettings(), outcomes.append).backend.warm_up()
    return int("failed" in outcomes)
