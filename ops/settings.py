"""The settings that computing needs. Each is also a `TENSOROPS_*` variable."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorops.ops.machine import usable_cores
from tensorops.schemas.limits import Limits

_WRAPPED = re.compile(r"""\[.*\]|\(.*\)|\{.*\}|["'\u2018-\u201f].*["'\u2018-\u201f]""", re.DOTALL)


def require_bare(text: str) -> str:
    """Refuses a value that is blank, or that has quotes or brackets around it, which would become a part of it."""
    if not text.strip():
        raise ValueError("it is empty")
    if _WRAPPED.fullmatch(text.strip()):
        raise ValueError("write it with no brackets or quotes around it, and a list with plain commas, as in a,b")
    return text


def expand_path(path: Any) -> Any:
    """Replaces a leading `~`, as a shell would have."""
    if not isinstance(path, str | Path):
        return path
    if (expanded := os.path.expanduser(require_bare(str(path)))).startswith("~"):  # noqa: PTH111
        raise ValueError("it starts with ~, but there is no such home folder; write the whole path")
    return expanded


LocalPath = Annotated[Path, BeforeValidator(expand_path)]


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tensorops"  # noqa: PTH111


class EngineSettings(BaseSettings, Limits):
    model_config = SettingsConfigDict(env_prefix="TENSOROPS_", env_ignore_empty=True)

    backend: Annotated[Literal["cpu", "reference"], Field(description="`reference` is plain NumPy")] = "cpu"
    threads: Annotated[int | None, Field(gt=0, description="Kernel threads; by default, a share of the cores")] = None
    ipus: Annotated[int, Field(ge=0, le=1024, description="Virtual IPUs")] = 4
    cache_dir: LocalPath = Field(
        default_factory=_default_cache_dir, validate_default=False, description="Where compiled kernels are kept"
    )
    max_kernels: Annotated[int, Field(ge=0, description="Fused kernels that stay loaded with no plan")] = 1024
    cuda_memory_bytes: Annotated[
        int | None, Field(gt=0, description="Memory that one process may take on each GPU; by default, a share of 80%")
    ] = None

    @property
    def cuda_memory_share(self) -> float:
        return 0.8

    @property
    def kernel_threads(self) -> int:
        return self.threads or usable_cores()
