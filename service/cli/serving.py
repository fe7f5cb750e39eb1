"""`tensorops serve` and `tensorops warm`."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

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
    serve.add_argument("--data-dir", metavar="PATH", help="where state is kept (default: ~/.local/share/tensorops)")
    serve.set_defaults(run=_serve)

    warm = commands.add_parser("warm", help="compile the common kernels now, so that the next start is quick")
    warm.set_defaults(run=_warm)


def settings_from(options: argparse.Namespace) -> "Settings":
    """Flags over variables. A bad one ends the program with a message that names it, and never shows its value."""
    from pydantic import ValidationError

    from tensorops.service.settings import Settings

    try:
        return Settings(**{name: value for name, value in vars(options).items() if name in Settings.model_fields})
    except ValidationError as failure:
        for error in failure.errors():
            subject = f"TENSOROPS_{str(error['loc'][0]).upper()}: " if error["loc"] else ""
            print(f"tensorops: {subject}{error['msg'].removeprefix('Value error, ')}", file=sys.stderr)
        raise SystemExit(2) from None


def _serve(options: argparse.Namespace) -> None:
    from tensorops.service.serve import serve

    serve(settings_from(options))


def _warm(options: argparse.Namespace) -> int:
    from tensorops.ops.engine import Engine
    from tensorops.ops.settings import EngineSettings

    outcomes: list[str] = []
    Engine(EngineSettings(), outcomes.append).backend.warm_up()
    return int("failed" in outcomes)
