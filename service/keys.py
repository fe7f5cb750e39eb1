"""API keys, and the namespace and role that each gives its caller."""

import fcntl
import hashlib
import json
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, ValidationError, model_validator

from tensorops.ops.files import replacing
from tensorops.schemas.codecs import text as text_codec
from tensorops.schemas.errors import Forbidden, InvalidRequest
from tensorops.schemas.inputs import Model
from tensorops.schemas.messages import clip, quote
from tensorops.service.settings import Settings

log = logging.getLogger("tensorops.keys")

DEFAULT_NAMESPACE = "default"

_GRACE = 28.5  # seconds since the file was last usable. It is read once a second, so its keys are gone within 30.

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

    @model_validator(mode="after")
    def _require_distinct_keys(self) -> Self:
        names: dict[str, str] = {}
        for name, key in self.keys.items():
            if (first := names.setdefault(key.sha256, name)) != name:
                raise ValueError(f"{quote(first)} and {quote(name)} are the same key; remove one")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if not (text := text_codec.decode(path.read_bytes()).strip()):
                raise ValueError("it is empty; `tensorops keys add` puts a key in it")
            return cls.model_validate(json.loads(text, object_pairs_hook=_distinct_fields))
        except json.JSONDecodeError as failure:
            raise InvalidRequest(f"the keys file {path} cannot be used: it is not JSON ({failure})") from None
        except (ValueError, RecursionError) as failure:
            reason = complaint(failure) if isinstance(failure, ValidationError) else failure
            raise InvalidRequest(f"the keys file {path} cannot be used: {reason}") from None
        except OSError as failure:
            raise InvalidRequest(f"the keys file {path} cannot be read: {failure.strerror}") from None

    def allowance_of(self, namespace: str) -> Allowance:
        """Only `default` has the service's roots. Another namespace has those that it was given."""
        own = self.namespaces.get(namespace, Allowance())
        return own if namespace == DEFAULT_NAMESPACE else own.model_copy(update={"allow_root": own.allow_root or []})


def _distinct_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has {quote(twice[0])} twice in one map; remove one")
    return dict(pairs)


def complaint(failure: ValidationError) -> str:
    first = failure.errors(include_input=False)[0]
    return f"{clip('.'.join(map(str, first['loc'])))}: {first['msg'].removeprefix('Value error, ')}".removeprefix(": ")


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
        yield (content := KeysFile.read(path) if path.exists() and path.read_bytes().strip() else KeysFile())
        checked = KeysFile.model_validate(content.model_dump())
        with replacing(path, 0o600) as file:
            file.write(f"{checked.model_dump_json(indent=2, exclude_none=True)}\n".encode())
            if path.exists():
                os.fchown(file.fileno(), path.stat().st_uid if not os.geteuid() else -1, path.stat().st_gid)
                os.fchmod(file.fileno(), path.stat().st_mode)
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
    """The callers by their keys. There are none until `reload` has succeeded."""

    def __init__(self, settings: Settings) -> None:
        self._path = settings.keys_file
        self._unnamed = {
            f"api_keys[{place}]": Key(
                namespace=DEFAULT_NAMESPACE, role="write", sha256=digest_of(key.get_secret_value().encode())
            )
            for place, key in enumerate(settings.api_keys)
        }
        self.are_needed = settings.has_keys
        self._file: KeysFile | None = None
        self._callers: dict[str, Caller] = {}
        self._last_read, self._lock = monotonic(), threading.Lock()

    def find(self, key: bytes) -> Caller | None:
        """It goes by the hash, so the time that it takes tells nothing about any key."""
        return self._callers.get(digest_of(key)) if key else None

    def reload(self) -> None:
        """Follow the file. If it cannot be used this raises, and its keys last only until the grace period ends."""
        with self._lock:
            try:
                file = KeysFile.read(self._path) if self._path else KeysFile()
            except InvalidRequest:
                if self._file and monotonic() - self._last_read > _GRACE:
                    log.error("the keys of the keys file no longer work, until it is mended")
                    self._replace(None, {key: each for key, each in self._callers.items() if each.key in self._unnamed})
                raise
            self._last_read = monotonic()
            if file != self._file:
                if self._callers:
                    log.info("the keys have changed")
                self._replace(file, _callers_of(self._unnamed | file.keys, file))

    def _replace(self, file: KeysFile | None, callers: dict[str, Caller]) -> None:
        stale, self._file, self._callers = self._callers, file, callers
        for key, caller in stale.items():
            caller.is_stale = callers.get(key) is not caller


def _callers_of(keys: dict[str, Key], file: KeysFile) -> dict[str, Caller]:
    allowances = {key.namespace: file.allowance_of(key.namespace) for key in keys.values()}
    shares = sum(each.share for each in allowances.values())
    return {
        key.sha256: Caller(
            name, key.namespace, key.role == "write", own := allowances[key.namespace], own.share / shares
        )
        for name, key in keys.items()
    }
