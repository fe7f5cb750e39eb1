"""The service's settings. Each is also a `TENSOROPS_*` variable."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import NoDecode

from tensorops.ops.machine import usable_cores, usable_memory
from tensorops.ops.settings import EngineSettings


def _comma_separated(text: Any) -> Any:
    return [part.strip() for part in text.split(",") if part.strip()] if isinstance(text, str) else text


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")) / "tensorops"  # noqa: PTH111


Seconds = Annotated[float, Field(gt=0)]
COMMA_SEPARATED = BeforeValidator(_comma_separated)


class Settings(EngineSettings):
    host: str = Field("127.0.0.1", description="The address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on")
    uds: Path | None = Field(None, description="A Unix socket to listen on instead")
    workers: int = Field(1, gt=0, description="Server processes")
    ssl_certfile: Path | None = Field(None, description="Serve TLS with this certificate chain")
    ssl_keyfile: Path | None = Field(None, description="The certificate's private key")
    ssl_keyfile_password: SecretStr | None = Field(None, description="The private key's password")
    ssl_ca_certs: Path | None = Field(None, description="Require a client certificate that these authorities signed")

    api_keys: Annotated[list[SecretStr], NoDecode, COMMA_SEPARATED] = Field([], description="Comma-separated keys")
    no_auth: bool = Field(
        False, description="Listen beyond loopback with no keys, as something else guards the service"
    )

    data_dir: Path = Field(default_factory=_default_data_dir, description="Where programs, tensors and jobs are kept")

    memory_budget_bytes: int | None = Field(
        None,
        gt=0,
        description="Memory for calls in progress, in each worker; by default, a share of half of all memory",
    )
    max_queue: int = Field(64, ge=0, description="Large calls that may wait for a thread, in each worker")
    deadline: Seconds = Field(60, description="Seconds for a direct call to wait and compute")
    read_timeout: Seconds = Field(30, description="Seconds that an upload, or a request's headers, may stall")
    write_timeout: Seconds = Field(30, description="Seconds that a reply may go unread")
    drain_delay: int = Field(0, ge=0, description="Seconds to go on serving after SIGTERM, with /readyz failing")
    drain_timeout: int = Field(25, gt=0, description="Seconds that calls in progress then get to finish")

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="`debug` logs every request")

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if not (self.api_keys or self.no_auth or self.uds or is_loopback(self.host)):
            raise ValueError(
                f"refusing to listen on {self.host!r} with no keys; "
                "set TENSOROPS_API_KEYS, or pass --no-auth if something else guards the service"
            )
        return self

    @property
    def kernel_threads(self) -> int:
        return self.threads or max(usable_cores() // self.workers, 1)

    @property
    def memory_budget(self) -> int:
        return self.memory_budget_bytes or usable_memory() // 2 // self.workers


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
