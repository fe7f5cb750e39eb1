"""A path on a local disk or in S3."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec

from tensorops.ops.files import replacing
from tensorops.schemas.codecs import Buffer
from tensorops.service.store.files import s3
from tensorops.service.store.files.disk import PRIVATE_FILE, make_folder, write_leaving_room
from tensorops.service.store.files.locks import sole_writer

_READ_BUFFER = 4096


class StoragePath(NamedTuple):
    url: str
    """An absolute path, or `s3://bucket/key`."""

    @classmethod
    def of(cls, text: str) -> "StoragePath":
        """From a path or URL. A path's symbolic links are followed."""
        if text.startswith(s3.SCHEME):
            return cls(text.rstrip("/"))
        path = unquote(text.removeprefix("file://").removeprefix("localhost")) if text.startswith("file://") else text
        return cls(os.path.realpath(path))

    @property
    def is_local(self) -> bool:
        return not self.url.startswith(s3.SCHEME)

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("file") if self.is_local else s3.filesystem()

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(f"{self.url.rstrip('/')}/{name}")

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        if not self.is_local:
            return bytes(self._call("cat_file", start=start, end=end))
        with open(self.url, "rb", _READ_BUFFER) as file:  # noqa: PTH123
            if start:
                file.seek(start)
            return file.read(-1 if end is None else end - (start or 0))

    def info(self) -> dict[str, Any]:
        """As fsspec describes it. On a local disk that is done here, in a fraction of the time."""
        if not self.is_local:
            return dict(self._call("info"))
        found = os.stat(self.url)  # noqa: PTH116
        kind = "file" if stat.S_ISREG(found.st_mode) else "directory" if stat.S_ISDIR(found.st_mode) else "other"
        return {"type": kind, "size": found.st_size, "mtime": found.st_mtime, "created": found.st_ctime}

    def exists(self) -> bool:
        try:
            return bool(self.info())
        except FileNotFoundError:
            return False

    def write(self, pieces: Iterable[Buffer], size: int = 0) -> None:
        """Writes a file of the service's own, whole or not at all. One that may be very large needs its `size`."""
        if not self.is_local:
            return s3.upload(self.url, pieces, size)
        make_folder(Path(self.url).parent)
        with replacing(Path(self.url), PRIVATE_FILE) as file:
            return write_leaving_room(file, pieces)

    def update(self, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replaces a user's small file with what `change` makes of it, unless that is `None`. No update is lost."""
        if not self.is_local:
            s3.update(self.url, change)
            return
        make_folder((path := Path(self.url)).parent, 0o777)
        with sole_writer(path) as via:
            if (content := change(self.read() if self.exists() else None)) is not None:
                with replacing(path, via=via) as file:
                    write_leaving_room(file, [content])

    def files(self) -> dict[str, dict[str, Any]]:
        """fsspec's description of each file at or below here, by its path from here."""
        start = len(self.url.removeprefix(s3.SCHEME)) + 1
        return {name[start:]: info for name, info in self._call("find", detail=True).items()}

    def listing(self) -> dict[str, dict[str, Any]]:
        """Likewise, of each entry of a folder."""
        start = len((self / "").url.removeprefix(s3.SCHEME))
        try:
            return {entry["name"][start:].rstrip("/"): entry for entry in self._call("ls", detail=True)}
        except FileNotFoundError:
            return {}

    def remove(self) -> None:
        """Removes a file, or a folder and all in it. The name is never taken for a pattern."""
        with suppress(FileNotFoundError):
            if self.is_local:
                self.fs.rm(self.url, recursive=True)
            else:
                for key in self._call("find"):
                    s3.call("rm_file", key)

    def _call(self, method: str, **options: Any) -> Any:
        return getattr(self.fs, method)(self.url, **options) if self.is_local else s3.call(method, self.url, **options)
