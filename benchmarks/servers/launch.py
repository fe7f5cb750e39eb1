"""Starting each server, as one process on a free port of loopback. Each is ready when it is returned."""

import json
import os
import shutil
import socket
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness.environments import python
from benchmarks.harness.processes import Process
from benchmarks.harness.rows import Missing
from benchmarks.harness.run import Run
from benchmarks.servers.connection import LOOPBACK, Connection, request

_PROGRAMS = "benchmarks.servers.programs"
_MODEL_READY = "/v2/models/where/ready"
_STARTUP_TIMEOUT = 120


class Server(Process):
    def __init__(self, command: Sequence[object], variables: Mapping[str, object], port: int, probe: str) -> None:
        start = time.perf_counter()
        super().__init__(command, variables)
        self.port = port
        try:
            while not self._answers(probe):
                if self.popen.poll() is not None or time.perf_counter() - start > _STARTUP_TIMEOUT:
                    raise self.failure("did not start")
                time.sleep(0.02)
        except BaseException:
            self.__exit__()
            raise
        self.seconds_to_ready = time.perf_counter() - start

    def _answers(self, path: str) -> bool:
        try:
            with Connection(self.port) as connection:
                connection.send(request("GET", path))
        except (OSError, Missing):
            return False
        return True


def tensorops(run: Run, *flags: object, **settings: object) -> Server:
    """`tensorops serve` with a data folder of its own, and any further flags and settings."""
    port = _free_port()
    serve = [sys.executable, "-m", "tensorops.service", "serve"]
    command = [*serve, "--host", LOOPBACK, "--port", port, "--workers", 1, "--data-dir", run.folder(), *flags]
    return Server(command, run.tensorops_variables(**settings), port, "/readyz")


def bare_socket(run: Run) -> Server:
    port = _free_port()
    return Server([sys.executable, "-m", f"{_PROGRAMS}.bare_socket", port], {}, port, "/0")


def fastapi(run: Run) -> Server:
    """On the same FastAPI, uvicorn, uvloop and httptools as tensorops."""
    port = _free_port()
    uvicorn = [sys.executable, "-m", "uvicorn", "--host", LOOPBACK, "--port", port, "--no-access-log"]
    return Server([*uvicorn, f"{_PROGRAMS}.plain_fastapi:app"], {}, port, "/openapi.json")


def mlserver(run: Run) -> Server:
    """With inference in the server's own process, and no access log, metrics or compression."""
    program, folder, port = python("mlserver").with_name("mlserver"), run.folder(), _free_port()
    settings = {
        "host": LOOPBACK,
        "http_port": port,
        "grpc_port": _free_port(),
        "parallel_workers": 0,
        "debug": False,
        "gzip_enabled": False,
        "metrics_endpoint": None,
        "metrics_dir": str(run.folder()),
        "environments_dir": str(run.folder()),
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps({"name": "where", "implementation": "model.Where"}))
    shutil.copy(Path(__file__).with_name("programs") / "mlserver_model.py", folder / "model.py")
    return Server([program, "start", folder], {}, port, _MODEL_READY)


def triton(run: Run) -> Server:
    """The real server from NVIDIA's wheel, whose only back end is the Python one, with one model instance."""
    version = sysconfig.get_python_version()
    packages = python("triton").parents[1] / f"lib/python{version}/site-packages"
    home, models, port = packages / "pytriton/tritonserver", run.folder(), _free_port()
    backends = shutil.copytree(home / "backends", run.folder(), dirs_exist_ok=True)
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backends / "python")
    (models / "where/1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("programs") / "triton_model.py", models / "where/1/model.py")
    shutil.copy(Path(__file__).with_name("programs") / "triton_config.pbtxt", models / "where/config.pbtxt")
    command = [
        home / "bin/tritonserver",
        f"--model-repository={models}",
        f"--backend-directory={backends}",
        f"--http-address={LOOPBACK}",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
    ]
    variables = {
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
        # Its embedded Python takes the packages of the first `python3` on PATH. With NumPy 2, outputs come back empty.
        "PATH": f"{python('triton').parent}:{os.defpath}",
    }
    return Server(command, variables, port, _MODEL_READY)


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]
