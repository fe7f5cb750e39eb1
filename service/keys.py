"""API keys, and the namespace and role that each gives its caller."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, ValidationError

from tensorops.schemas.codecs import text as text_codec
from tensorops.schemas.errors import Forbidden, InvalidRequest
from tensorops.schemas.inputs import Model
from tensorops.schemas.messages import clip
from tensorops.service.settings import Settings

DEFAULT_NAMESPACE = "default"

Name: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")]


class Key(Model):
    namespace: Name
    role: Literal["read", "write"]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Allowance(Model):
    """What a namespace may use. Where it says nothing, the service's settings hold."""

    max_bytes: Annotated[int, Field(ge=0)] | None = None
    allow_root: list[Annotated[str, Field(pattern=r"^(/|s3://)")]] | None = None
    share: Annotated[float, Field(gt=0, le=10**6)] = 1


class KeysFile(Model):
    keys: dict[Name, Key] = Field(default_factory=dict)
    namespaces: dict[Name, Allowance] = Field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "KeysFile":
        try:
            return cls.model_validate_json(text_codec.decode(path.read_bytes()).strip() or "{}")
        except ValidationError as failure:
            raise InvalidRequest(f"the keys file {path} cannot be used: {complaint(failure)}") from None
        except OSError as failure:
            raise InvalidRequest(f"the keys file {path} cannot be read: {failure.strerror}") from None


def complaint(failure: ValidationError) -> str:
    first = failure.errors(include_input=False)[0]
    return f"{clip('.'.join(map(str, first['loc'])))}: {first['msg']}".removeprefix(": ")


def digest_of(key: bytes) -> str:
    """A key is random and long, so a quick hash is as safe as a slow one."""
    return hashlib.sha256(key).hexdigest()


@contextmanager
def editing(path: Path) -> Iterator[KeysFile]:
    """The file is replaced in one step, with its owner and mode, and one editor at a time."""
    path = path.resolve()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield (content := KeysFile.read(path) if path.exists() else KeysFile())
        checked = KeysFile.model_validate(content.model_dump())
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with os.fdopen(os.open(new := Path(scratch, "keys"), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                print(checked.model_dump_json(indent=2, exclude_none=True), file=file, flush=True)
                if path.exists():
                    os.fchown(file.fileno(), path.stat().st_uid if not os.geteuid() else -1, path.stat().st_gid)
                    os.fchmod(file.fileno(), path.stat().st_mode)
                os.fsync(file.fileno())
            new.replace(path)
        os.fsync(folder)
    finally:
        os.close(folder)


@dataclass(eq=False)
class Caller:
    """Whom a request is from."""

    key: str | None = None
    """The key's name."""
    namespace: str = DEFAULT_NAMESPACE
    may_write: bool = True
    allowance: Allowance = field(default_factory=Allowance)
    fraction: float = 1
    """Its namespace's share, over those of all namespaces that have a key."""
    is_stale: bool = False
    """Whether the keys have changed since, so that nothing cached for it may be used."""

    def require_write(self) -> None:
        if not self.may_write:
            raise Forbidden("this key may compute and read, but not change anything")


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.keys_file
        self._unnamed = {
            f"api_keys[{place}]": Key(
                namespace=DEFAULT_NAMESPACE, role="write", sha256=digest_of(key.get_secret_value().encode())
            )
            for place, key in enumerate(settings.api_keys)
        }
        self.are_needed = bool(self._path or self._unnamed)
        self._file: KeysFile | None = None
        self._callers: dict[str, Caller] = {}
        self.reload()

    def find(self, key: bytes) -> Caller | None:
        """It goes by the hash, so the time that it takes tells nothing about any key."""
        return self._callers.get(digest_of(key))

    def reload(self) -> bool:
        """Whether the file has changed. If it cannot be used, this raises, and the keys stay as they were."""
        file = KeysFile.read(self._path) if self._path else KeysFile()
        if file == self._file:
            return False
        keys = self._unnamed | file.keys
        allowances = {key.namespace: file.namespaces.get(key.namespace, Allowance()) for key in keys.values()}
        shares, stale = sum(each.share for each in allowances.values()), self._callers.values()
        self._file, self._callers = (
            file,
            {
                key.sha256: Caller(
                    name, key.namespace, key.role == "write", own := allowances[key.namespace], own.share / shares
                )
                for name, key in keys.items()
            },
        )
        for caller in stale:
            caller.is_stale = True
        return True
