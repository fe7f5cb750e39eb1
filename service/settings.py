"""The service's settings. Each is also a `TENSOROPS_*` variable."""

import io
import ipaddress
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dotenv.parser import parse_stream
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import NoDecode

from tensorops.ops.machine import usable_cores, usable_memory
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.codecs import text as text_codec
from tensorops.schemas.limits import GIB
from tensorops.schemas.messages import clip, quote, suggestion

_EXPANSION = re.compile(r"\$[A-Za-z_{(]|`.+`")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")


def _comma_separated(text: Any) -> Any:
    """Splits at commas, or parses a JSON list, whose entries may hold commas."""
    if not isinstance(text, str):
        return text
    return (
        json.loads(text)
        if text.startswith(('["', "[]"))
        else [part.strip() for part in text.split(",") if part.strip()]
    )


def _database_url(url: SecretStr) -> SecretStr:
    if not url.get_secret_value().startswith(("postgresql://", "postgres://", "postgresql+psycopg://", "sqlite:///")):
        raise ValueError("expected postgresql://USER:PASSWORD@HOST/DATABASE")
    return url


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
    keys_file: Path | None = Field(None, description="Named keys, with namespaces and roles; see `tensorops keys`")
    no_auth: bool = Field(
        False, description="Listen beyond loopback with no keys, as something else guards the service"
    )

    data_dir: Path = Field(default_factory=_default_data_dir, description="Where programs, tensors and jobs are kept")

    sync: bool = Field(True, description="Sync every change to disk before acknowledging it")
    max_resident_bytes: int = Field(64 * GIB, ge=0, description="The quota for resident tensors")
    max_upload_bytes: int = Field(16 * GIB, gt=0, description="A .npy or safetensors file PUT as a resident tensor")

    allow_root: Annotated[list[str], NoDecode, COMMA_SEPARATED] = Field(
        [], description="Comma-separated folders or `s3://` prefixes under which jobs may read and write"
    )
    database_url: Annotated[SecretStr, AfterValidator(_database_url)] | None = Field(
        None, description="A PostgreSQL database for the job queue, in place of SQLite"
    )
    object_store: str | None = Field(
        None, description="A shared folder or `s3://` prefix for jobs' payloads and results"
    )
    shared_store: bool = Field(False, description="Keep programs and resident tensors in those two, for all replicas")
    store_cache_bytes: int = Field(16 * GIB, ge=0, description="The data folder's cache of a shared store's files")
    dask_scheduler: str | None = Field(None, description="A Dask scheduler on which large items' chunks run")
    run_jobs: bool = Field(True, description="Whether `serve` runs jobs, as well as accepting them")
    max_job_items: int = Field(100_000, gt=0, description="Items in a job")
    max_queued_items: int = Field(1_000_000, gt=0, description="Unfinished items in all jobs")
    job_memory_bytes: int = Field(GIB, gt=0, description="Memory for an item that reads or writes a `ref` or `uri`")
    job_attempts: int = Field(5, gt=0, description="Tries without progress after which an item fails")
    job_lease: Seconds = Field(10, description="Seconds of silence after which a worker's items are taken over")
    job_retention: Seconds = Field(7 * 86400, description="Seconds for which a finished job is kept")
    job_retention_bytes: int = Field(16 * GIB, ge=0, description="Jobs' results; past this, the oldest finished go")

    memory_budget_bytes: int | None = Field(
        None,
        gt=0,
        description="Memory for calls in progress, in each worker; by default, a share of half of all memory",
    )
    max_queue: int = Field(64, ge=0, description="Large calls that may wait for a thread, in each worker")
    deadline: Seconds = Field(60, description="Seconds for a direct call to wait and compute")
    read_timeout: Seconds = Field(30, description="Seconds that headers may take, or an upload stay under 1 KiB/s")
    write_timeout: Seconds = Field(30, description="Seconds that a reply may go unread")
    drain_delay: int = Field(0, ge=0, description="Seconds to go on serving after SIGTERM, with /readyz failing")
    drain_timeout: int = Field(25, gt=0, description="Seconds that calls in progress then get to finish")

    otlp_endpoint: str | None = Field(None, description="Send OpenTelemetry traces to this OTLP/HTTP collector")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="`debug` logs every request")
    slow_call: Seconds = Field(1, description="Seconds from which a call is logged")

    @model_validator(mode="after")
    def _shared_store_has_its_parts(self) -> Self:
        is_postgres = self.database_url and self.database_url.get_secret_value().startswith("postgres")
        if self.shared_store and not (is_postgres and self.object_store):
            raise ValueError("--shared-store needs a PostgreSQL --database-url and an --object-store")
        return self

    def as_variables(self) -> dict[str, str]:
        """The settings that were given, as environment variables for a child process."""

        def plain(value: Any) -> str:
            return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

        return {
            f"TENSOROPS_{name.upper()}": json.dumps(list(map(plain, value)))
            if isinstance(value, list)
            else plain(value)
            for name, value in self
            if name in self.model_fields_set and value is not None
        }

    @property
    def is_guarded(self) -> bool:
        return bool(self.api_keys or self.keys_file or self.no_auth or self.uds or is_loopback(self.host))

    @property
    def job_database(self) -> Path:
        return self.data_dir / "jobs.db"

    @property
    def kernel_threads(self) -> int:
        return self.threads or max(usable_cores() // self.workers, 1)

    @property
    def cuda_memory_share(self) -> float:
        return super().cuda_memory_share / (self.workers + 1)  # Jobs run in a process of their own.

    @property
    def memory_budget(self) -> int:
        return self.memory_budget_bytes or usable_memory() // 2 // self.workers


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def mistyped(variable: str) -> str | None:
    """A warning if the variable looks like a misspelt setting, and else `None`."""
    known = [f"TENSOROPS_{name.upper()}" for name in Settings.model_fields]
    if not variable.upper().startswith("TENSOROPS_") or variable.upper() in (*known, "TENSOROPS_URL"):
        return None
    # The prefix is left out of the comparison, or every name would look like every other.
    hint = suggestion(variable[len("TENSOROPS_") :], (name.upper() for name in Settings.model_fields))
    return f"{clip(variable)}, which is not a setting of the service{hint}" if hint else None


def read_settings_file(path: Path) -> dict[str, Any]:
    """Lines of `TENSOROPS_NAME=value`, as a shell, systemd or Compose would read them, in any Unicode encoding.

    Those three disagree about `$NAME`, so it is refused: taken as it stands, it would be a key that anyone can guess.
    """
    found = {}
    for binding in parse_stream(io.StringIO(text_codec.decode(path.read_bytes()), newline=None)):
        leading = binding.original.string[: -len(binding.original.string.lstrip()) or None]
        place = f"{path}, line {binding.original.line + leading.count(chr(10))}"
        if binding.error or (binding.key and binding.value is None):
            raise ValueError(f"{place}: expected TENSOROPS_NAME=value")
        name = (binding.key or "").lower().removeprefix("tensorops_")
        if name in found:
            raise ValueError(f"{place}: {binding.key} is set twice")
        if name and name not in Settings.model_fields:
            raise ValueError(
                f"{place}: there is no setting {quote(binding.key)}{suggestion(name, Settings.model_fields)}"
            )
        if binding.value and _EXPANSION.search(binding.value) and not _SINGLE_QUOTED.match(binding.original.string):
            raise ValueError(
                f"{place}: {binding.key} refers to a variable or a command, and a settings file expands neither; "
                "write the value itself, set it in the environment, or put it in single quotes if it is meant as it is"
            )
        if binding.value:
            found[name] = binding.value
    return found
