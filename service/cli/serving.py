"""`tensorops serve`, `tensorops worker` and `tensorops warm`."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from tensorops.ops.settings import expand_path
from tensorops.schemas.messages import clip, suggestion
from tensorops.service.settings import Settings, is_loopback, read_settings_file

_PREFIX = "TENSOROPS_"
_OF_THE_CLIENT = ("url", "api_key")
_OF_KEYS = ("api_keys", "keys_file")
_NEVER_IGNORED = (
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "uds"),
    *("data_dir", "database_url", "object_store", "shared_store", "job_retention"),
)
"""If one of these were misspelt and left out, the service would be more open than was meant, or would lose data."""
_UNEXPANDED = re.compile(r"(^|,)\s*\$[A-Za-z_]\w*(/|,|$)|\$\{\w+.*\}|\$\(\w+\)")


def settings_from(options: argparse.Namespace) -> Settings:
    """Flags override variables, which override the settings file. A bad setting exits, without showing its value."""
    return _read(options)[0]


def _read(options: argparse.Namespace) -> tuple[Settings, set[str]]:
    """The settings, and the names of all that were written. An empty variable or line is written, but sets nothing."""
    variables = _variables()
    flags = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    try:
        file = flags.get("settings") or variables.get("settings")
        in_file = read_settings_file(Path(expand_path(file))) if file else {}
        given: dict[str, Any] = {
            name: value for source in (in_file, variables) for name, value in source.items() if value
        }
        return Settings(**given | flags), {*in_file, *variables, *flags}
    except ValidationError as failure:
        _stop("; ".join(map(_complaint, failure.errors())))
    except (ValueError, OSError) as reason:
        _stop(str(reason))


def _variables() -> dict[str, str]:
    found = {}
    for variable, value in os.environ.items():
        name = variable[len(_PREFIX) :].lower()
        if not variable.upper().startswith(_PREFIX) or name in _OF_THE_CLIENT:
            continue
        if name in Settings.model_fields:
            if _UNEXPANDED.search(value):
                _stop(f"{variable} refers to another variable, which nothing has expanded; give the value itself")
            found[name] = value
        elif hint := suggestion(name, map(str.upper, Settings.model_fields)):
            if get_close_matches(name, _NEVER_IGNORED, cutoff=0.75):
                _stop(f"there is no setting {clip(variable)}{hint} Correct it or unset it")
            print(f"tensorops: ignoring the variable {clip(variable)}, which is not a setting{hint}", file=sys.stderr)
    return found


def _complaint(error: Mapping[str, Any]) -> str:
    reason = str(error["msg"]).removeprefix("Value error, ")
    return f"{_PREFIX}{str(error['loc'][0]).upper()}: {reason}" if error["loc"] else reason


def _stop(reason: str) -> NoReturn:
    print(f"tensorops: {reason}", file=sys.stderr)
    raise SystemExit(2)


def serve(options: argparse.Namespace) -> None:
    from tensorops.service import serve as server

    settings, written = _read(options)
    if "ssl_ca_certs" in written and settings.ssl_certfile and not settings.ssl_ca_certs:
        _stop("TENSOROPS_SSL_CA_CERTS is empty, so no caller would need a certificate; set it or unset it")
    if not (settings.has_keys or settings.no_auth) and (cause := _why_keys_are_needed(settings, written)):
        _stop(
            f"refusing to start with no keys, because {cause}; "
            "set TENSOROPS_API_KEYS or --keys-file, or pass --no-auth if the service is meant to need none"
        )
    server.serve(settings)


def _why_keys_are_needed(settings: Settings, written: set[str]) -> str | None:
    if empty := [name for name in _OF_KEYS if name in written]:
        return f"{_PREFIX}{empty[0].upper()} is empty"
    names = [f"{_PREFIX}{name.upper()}" for name in _OF_KEYS]
    for variable in (variable.upper() for variable, value in os.environ.items() if value):
        is_about_keys = re.match(f"{_PREFIX}.*(KEY|TOKEN)", variable) or get_close_matches(variable, names, cutoff=0.85)
        if is_about_keys and variable.removeprefix(_PREFIX).lower() not in Settings.model_fields:
            return f"{clip(variable)} is set, which gives the service no key"
    return None if settings.uds or is_loopback(settings.host) else f"it would listen on {settings.host!r}"


def work(options: argparse.Namespace) -> None:
    from tensorops.service.jobs.workers import worker

    worker.work(settings_from(options))


def warm(options: argparse.Namespace) -> int:
    from tensorops.ops.engine import Engine
    from tensorops.ops.settings import EngineSettings

    outcomes: list[str] = []
    Engine(EngineSettings(), outcomes.append).backend.warm_up()
    return int("failed" in outcomes)
