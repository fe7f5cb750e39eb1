"""The peers' virtual environments, each made on first use from its file in requirements/."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks.harness.rows import Missing

ROOT = Path(__file__).parents[2]
PEERS = Path(os.environ.get("BENCH_PEERS") or ROOT / ".tools/peers").absolute()
PROJECT = "project"
"""The environment that runs the harness, with tensorops and its locked NumPy and FastAPI."""

versions: dict[str, list[str]] = {}
"""Every package of each environment that this run has used."""


def python(environment: str) -> Path:
    if failure := _prepare(environment):
        raise Missing(f"could not be installed: {failure}")
    return _interpreter(environment)


def _interpreter(environment: str) -> Path:
    return Path(sys.executable) if environment == PROJECT else PEERS / environment / "bin/python"


@cache
def _prepare(environment: str) -> str | None:
    """What went wrong, if anything. It is remembered, so that a hopeless install is tried once."""
    listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
    try:
        if environment != PROJECT:
            _install(environment)
        versions[environment] = sorted(_output(_interpreter(environment), "-I", "-c", listing).split())
    except subprocess.CalledProcessError as error:
        return (error.stderr.strip() or str(error)).splitlines()[-1]
    return None


def _install(environment: str) -> None:
    wanted = ROOT / "benchmarks/requirements" / f"{environment}.txt"
    installed = PEERS / environment / "requirements.txt"
    if installed.exists() and _interpreter(environment).exists() and installed.read_text() == wanted.read_text():
        return
    print(f"installing {environment} in {installed.parent}", file=sys.stderr)
    _output(sys.executable, "-m", "venv", "--clear", installed.parent)
    _output(_interpreter(environment), "-I", "-m", "pip", "install", "--quiet", "--requirement", wanted)
    installed.write_text(wanted.read_text())


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
