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
from tensorops.ops.settings import EngineSettings, LocalPath, expand_path, require_bare
from tensorops.schemas.codecs import text as text_codec
from tensorops.schemas.limits import GIB, MIB
from tensorops.schemas.messages import quote, suggestion

_EXPANSION = re.compile(r"\$[A-Za-z_{(]|`.+`")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_ONLY_A_COMMENT = re.compile(r"[^=]*=[ \t]+#")
_SLOWEST_STORE = 32 * MIB  # a second
_SQLITE = "sqlite:///"
_FROM_PARENT = "_TENSOROPS_SETTINGS"


def _comma_separated(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    return [part.strip() for part in require_bare(text).split(",") if part.strip()] if text.strip() else []


def _key(key: SecretStr) -> SecretStr:
    if not require_bare(key.get_secret_value()).isprintable():
        raise ValueError("a key holds a line break or another control character; put commas between keys")
    return key


def _place(text: str) -> str:
    if re.match(r"[A-Za-z0-9+]+:/", text) and not text.startswith(("s3://", "file://")):
        raise ValueError("expected a folder, or s3://BUCKET/PREFIX")
    return str(expand_path(text))


def _database_url(url: SecretStr) -> SecretStr:
    if (text := url.get_secret_value()).startswith(_SQLITE):
        return SecretStr(_SQLITE + expand_path(text.removeprefix(_SQLITE)))
    if not text.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        raise ValueError("expected postgresql://USER:PASSWORD@HOST/DATABASE")
    return url


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")) / "tensorops"  # noqa: PTH111


Seconds = Annotated[float, Field(gt=0)]
Place = Annotated[str, AfterValidator(_place)]
ApiKey = Annotated[SecretStr, AfterValidator(_key)]
COMMA_SEPARATED = BeforeValidator(_comma_separated)


class Settings(EngineSettings):
    settings: LocalPath | None = Field(None, description="A file with more settings, which the command line reads")
    host: str = Field("127.0.0.1", description="The address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on")
    uds: LocalPath | None = Field(None, description="A Unix socket to listen on instead")
    workers: int = Field(1, gt=0, description="Server processes")
    ssl_certfile: LocalPath | None = Field(None, description="Serve TLS with this certificate chain")
    ssl_keyfile: LocalPath | None = Field(None, description="The certificate's private key")
    ssl_keyfile_password: SecretStr | None = Field(None, description="The private key's password")
    ssl_ca_certs: LocalPath | None = Field(
        None, description="Require a client certificate that these authorities signed"
    )

    api_keys: Annotated[list[ApiKey], NoDecode, COMMA_SEPARATED] = Field([], description="Comma-separated keys")
    keys_file: LocalPath | None = Field(None, description="Named keys, with namespaces and roles; see `tensorops keys`")
    no_auth: bool = Field(
        False, description="Listen beyond loopback with no keys, as something else guards the service"
    )

    data_dir: LocalPath = Field(
        default_factory=_default_data_dir, description="Where programs, tensors and jobs are kept"
    )

    sync: bool = Field(True, description="Sync every change to disk before acknowledging it")
    max_resident_bytes: int = Field(64 * GIB, ge=0, description="The quota for all that is stored")
    max_upload_bytes: int = Field(
        16 * GIB, gt=0, description="A model, or a .npy or safetensors file PUT as a resident tensor"
    )
    kept_versions: int = Field(3, ge=0, description="A program's newest versions that are kept besides the current one")

    allow_root: Annotated[list[Place], NoDecode, COMMA_SEPARATED] = Field(
        [], description="Comma-separated folders or `s3://` prefixes under which jobs may read and write"
    )
    database_url: Annotated[SecretStr, AfterValidator(_database_url)] | None = Field(
        None, description="A PostgreSQL database for the job queue, in place of SQLite"
    )
    object_store: Place | None = Field(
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
    job_retention_bytes: int = Field(
        16 * GIB, ge=0, description="Jobs' results; past this, fetched ones go, and then new jobs are refused"
    )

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
    program_metrics: bool = Field(
        False, description="Name programs and their namespaces in /metrics, which needs no key"
    )
    slow_call: Seconds = Field(1, description="Seconds from which a call is logged")

    @model_validator(mode="after")
    def _require_companions(self) -> Self:
        if self.shared_store and (self.job_database or not self.object_store):
            raise ValueError("--shared-store needs a PostgreSQL --database-url and an --object-store")
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile, without which there is no TLS")
        return self

    def for_child(self) -> dict[str, str]:
        """The environment variable from which a child process gets these settings."""

        def plain(value: SecretStr | Path) -> str:
            return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

        return {_FROM_PARENT: json.dumps(self.model_dump(exclude_unset=True), default=plain)}

    @classmethod
    def from_parent(cls) -> Self:
        return cls(**json.loads(os.environ[_FROM_PARENT]))

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.keys_file)

    @property
    def job_database(self) -> Path | None:
        """The queue's SQLite file, unless the queue is in PostgreSQL."""
        if self.database_url is None:
            return self.data_dir / "jobs.db"
        url = self.database_url.get_secret_value()
        return Path(url.removeprefix(_SQLITE).partition("?")[0]) if url.startswith(_SQLITE) else None

    @property
    def own_paths(self) -> list[str]:
        """Every file, folder and S3 prefix that holds the service's state or its secrets."""
        paths = [value for _, value in self if isinstance(value, Path)]
        queue = [f"{self.job_database}{end}" for end in ("", "-wal", "-shm", "-journal") if self.job_database]
        others = (self.object_store, os.environ.get("PROMETHEUS_MULTIPROC_DIR"))
        return [str(path) for path in (*paths, *queue, *others) if path]

    @property
    def orphan_age(self) -> float:
        """Seconds after which what a request began, and has not committed, counts as abandoned."""
        return self.deadline + 60

    def deadline_for(self, nbytes: int) -> float:
        """Seconds for storing so much."""
        return self.deadline + nbytes // _SLOWEST_STORE

    def deadline_for_rollout(self, nbytes: int) -> float:
        """Seconds for storing a model and warming it up, first in one worker and then in the others."""
        return 3 * self.deadline_for(nbytes)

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


def read_settings_file(path: Path) -> dict[str, Any]:
    """Lines of `TENSOROPS_NAME=value`, as a shell, systemd or Compose would read them, in any Unicode encoding.

    Those three disagree about `$NAME`, so it is refused: taken as it stands, it would be a key that anyone can guess.
    """
    if not (text := text_codec.decode(path.read_bytes())).strip():
        raise ValueError(f"the settings file {path} is empty; fill it, or leave out --settings")
    found = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        leading = binding.original.string[: -len(binding.original.string.lstrip()) or None]
        place = f"{path}, line {binding.original.line + leading.count(chr(10))}"
        if binding.error or (binding.key and binding.value is None):
            raise ValueError(f"{place}: expected TENSOROPS_NAME=value")
        name = (binding.key or "").lower().removeprefix("tensorops_")
        if name in found:
            raise ValueError(f"{place}: {binding.key} is set twice")
        if name == "settings":
            raise ValueError(f"{place}: one settings file cannot name another")
        if name and name not in Settings.model_fields:
            raise ValueError(
                f"{place}: there is no setting {quote(binding.key)}{suggestion(name, Settings.model_fields)}"
            )
        if binding.value and _EXPANSION.search(binding.value) and not _SINGLE_QUOTED.match(binding.original.string):
            raise ValueError(
                f"{place}: {binding.key} refers to a variable or a command, and a settings file expands neither; "
                "write the value itself, set it in the environment, or put it in single quotes if it is meant as it is"
            )
        if "\ufffd" in (binding.value or ""):
            raise ValueError(f"{place}: {binding.key} is not Unicode text; save the file as UTF-8")
        if name:  # Some versions of python-dotenv take the comment in `NAME= # comment` for the value.
            found[name] = "" if _ONLY_A_COMMENT.match(binding.original.string) else binding.value
    return found
