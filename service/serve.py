"""Running the application under uvicorn."""

import contextlib
import gc
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from tensorops.schemas.limits import MIB
from tensorops.service.extras import require_extras
from tensorops.service.keys import Keys
from tensorops.service.replay.protocol import ReplayProtocol
from tensorops.service.settings import Settings
from tensorops.service.stopping import end_after_a_signal
from tensorops.service.store.folder.opening import DataFolder
from tensorops.service.telemetry import logs

_CLOSING = 2  # seconds, after the drain, for closing the stores and the job worker


def serve(settings: Settings) -> None:
    # Found out here, these end the program with a message. In a worker they would end only that, again and again.
    require_extras(settings)
    Keys(settings).reload()
    DataFolder(settings).close()
    os.environ.update(settings.for_child())
    with contextlib.ExitStack() as stack:
        if settings.workers > 1:
            # Empty at every launch, or counts would carry over. Workers read the variable as they start.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="tensorops-")
            )
            os.environ.setdefault("OPENBLAS_NUM_THREADS", str(settings.kernel_threads))
        password = settings.ssl_keyfile_password
        config = uvicorn.Config(
            f"{__name__}:application",
            factory=True,
            host=settings.host,
            port=settings.port,
            fd=stack.enter_context(_unix_socket(settings.uds, settings.has_keys)) if settings.uds else None,
            workers=settings.workers,
            http=ReplayProtocol,
            ws="none",
            lifespan="on",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=logs.configuration(settings.log_level),
            timeout_lame_duck=settings.drain_delay,
            timeout_graceful_shutdown=settings.drain_timeout,
            timeout_worker_healthcheck=30,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_keyfile_password=password.get_secret_value() if password else None,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
        )
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        if settings.workers > 1:
            workers = Multiprocess(config, [config.bind_socket()])
            end_after_a_signal(settings.drain_delay + settings.drain_timeout + _CLOSING + 1)
            workers.run()
        else:
            (server := uvicorn.Server(config)).run()
            if not server.started:
                raise SystemExit(3)


@contextlib.contextmanager
def _unix_socket(path: Path, has_keys: bool) -> Iterator[int]:
    """Its descriptor. uvicorn would open its own to every user. Nobody can connect until uvicorn listens on it."""
    if path.is_socket():
        path.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            path.chmod(0o666 if has_keys else 0o600)
            yield listener.fileno()
        finally:
            path.unlink(missing_ok=True)


def application() -> ASGIApp:
    from tensorops.service.app import create_app  # only a worker needs it

    settings = Settings.from_parent()
    end_after_a_signal(settings.drain_delay + settings.drain_timeout + _CLOSING)
    app = create_app(settings)
    ReplayProtocol.header_timeout = settings.read_timeout
    service = app.api.state.service
    ReplayProtocol.cache, ReplayProtocol.telemetry = service.request_cache, service.telemetry
    gc.freeze()  # What exists by now lives on, so full collections need not walk it.
    # glibc keeps up to twice the largest block that it has seen freed. Until then, every call would fault in its
    # temporaries afresh (see M_MMAP_THRESHOLD in mallopt(3)).
    bytes(8 * MIB)
    return app
