"""`tensorops serve`, `tensorops worker` and `tensorops warm`."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tensorops.service.settings import Settings

_MORE = "Every flag is also a variable, such as TENSOROPS_PORT. docs/operating.md lists the other settings."


def add_to(commands: Any) -> None:
    serve = commands.add_parser("serve", help="start the service", epilog=_MORE, argument_default=argparse.SUPPRESS)
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", help="the port to listen on (default: 8000)")
    serve.add_argument("--uds", metavar="PATH", help="listen on a Unix socket instead")
    serve.add_argument("--workers", metavar="N", help="server processes, which share the cores (default: 1)")
    serve.add_argument("--no-auth", action="store_true", help="listen beyond loopback with no TENSOROPS_API_KEYS")
    serve.add_argument("--ssl-certfile", metavar="PATH", help="serve TLS with this certificate chain")
    serve.add_argument("--ssl-keyfile", metavar="PATH", help="the certificate's private key")
    serve.add_argument("--ssl-ca-certs", metavar="PATH", help="require client certificates signed by these")
    serve.set_defaults(run=_serve)

    worker = commands.add_parser(
        "worker", help="run jobs from a queue", epilog=_MORE, argument_default=argparse.SUPPRESS
    )
    worker.set_defaults(run=_work)

    for parser in (serve, worker):
        parser.add_argument(
            "--data-dir", metavar="PATH", help="where state is kept (default: ~/.local/share/tensorops)"
        )
        parser.add_argument(
            "--allow-root", action="append", metavar="PATH_OR_URL", help="where jobs may read and write"
        )
        parser.add_argument("--database-url", metavar="URL", help="keep the job queue in PostgreSQL")
        parser.add_argument("--object-store", metavar="PATH_OR_URL", help="keep jobs' payloads and results there")
        parser.add_argument("--dask-scheduler", metavar="ADDRESS", help="run large items' chunks on a Dask cluster")
        parser.add_argument("--settings", metavar="FILE", help="read TENSOROPS_NAME=value lines; variables come first")

    warm = commands.add_parser("warm", help="compile the common kernels now, so that the next start is quick")
    warm.set_defaults(run=_warm)


def settings_from(options: argparse.Namespace) -> "Settings":
    """Flags, then variables, then the settings file. A bad one ends the program, and its value is never shown."""
    from pydantic import ValidationError

    from tensorops.service.settings import Settings, mistyped, read_settings_file

    for name in os.environ:
        if hint := mistyped(name):
            print(f"tensorops: ignoring the variable {hint}", file=sys.stderr)
    flags = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    try:
        in_file = read_settings_file(Path(options.settings)) if "settings" in options else {}
        return Settings(
            **{name: value for name, value in in_file.items() if not os.environ.get(f"TENSOROPS_{name.upper()}")}
            | flags
        )
    except ValidationError as failure:
        _stop("; ".join(f"TENSOROPS_{str(error['loc'][0]).upper()}: {error['msg']}" for error in failure.errors()))
    except (ValueError, OSError) as reason:
        _stop(str(reason))


def _stop(reason: str) -> NoReturn:
    print(f"tensorops: {reason}", file=sys.stderr)
    raise SystemExit(2)


def _serve(options: argparse.Namespace) -> None:
    from tensorops.service.serve import serve

    settings = settings_from(options)
    if not settings.is_guarded:
        _stop(
            f"refusing to listen on {settings.host!r} with no keys; "
            "set TENSOROPS_API_KEYS, or pass --no-auth if something else guards the service"
        )
    serve(settings)


def _work(options: argparse.Namespace) -> None:
    from tensorops.service.jobs.worker import work

    work(settings_from(options))


def _warm(options: argparse.Namespace) -> int:
    from tensorops.ops.engine import Engine
    from tensorops.ops.settings import EngineSettings

    outcomes: list[str] = []
    Engine(EngineSettings(), outcomes.append).backend.warm_up()
    return int("failed" in outcomes)
