"""Paths on a local disk or in S3, and their errors."""

import contextlib
import errno
import fcntl
import os
import random
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import quote
from tensorops.service.store.database import storage_errors
from tensorops.service.store.files import sync
from tensorops.service.store.private import PRIVATE_FOLDER, open_private

S3 = "s3://"
_S3_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")
_SMALLEST_PART = 50 * MIB
_MOST_PARTS = 10_000  # of one upload to S3
_READ_BUFFER = 4096
_UPDATE_TRIES = 20
_LOST_A_RACE = (errno.EEXIST, errno.EINVAL, errno.EBUSY, errno.EIO)  # what s3fs makes of a failed precondition
_HEADROOM = 64 * MIB


class StoragePath(NamedTuple):
    url: str
    """An absolute path, or `s3://bucket/key`."""

    @classmethod
    def of(cls, text: str) -> "StoragePath":
        """From a path or URL. A path's symbolic links are followed."""
        if text.startswith(S3):
            return cls(text.rstrip("/"))
        path = unquote(text.removeprefix("file://").removeprefix("localhost")) if text.startswith("file://") else text
        return cls(os.path.realpath(path))

    @property
    def is_local(self) -> bool:
        return not self.url.startswith(S3)

    @property
    def fs(self) -> Any:
        # Other processes write here too, so a listing must never come from a cache.
        return fsspec.filesystem("file") if self.is_local else fsspec.filesystem("s3", use_listings_cache=False)

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(f"{self.url.rstrip('/')}/{name}")

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        if not self.is_local:
            return bytes(self.fs.cat_file(self.url, start=start, end=end))
        with open(self.url, "rb", _READ_BUFFER) as file:  # noqa: PTH123
            if start:
                file.seek(start)
            return file.read(-1 if end is None else end - (start or 0))

    def info(self) -> dict[str, Any]:
        """As fsspec describes it. On a local disk that is done here, in a fraction of the time."""
        if not self.is_local:
            return dict(self.fs.info(self.url))
        found = os.stat(self.url)  # noqa: PTH116
        kind = "file" if stat.S_ISREG(found.st_mode) else "directory" if stat.S_ISDIR(found.st_mode) else "other"
        return {"type": kind, "size": found.st_size, "mtime": found.st_mtime, "created": found.st_ctime}

    def exists(self) -> bool:
        try:
            return bool(self.info())
        except FileNotFoundError:
            return False

    def update(self, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replaces a small file with what `change` makes of it, unless that is `None`. No other update is lost."""
        if not self.is_local:
            self._update_remotely(change)
            return
        make_folder(folder := Path(self.url).parent)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if (content := change(self.read() if self.exists() else None)) is not None:
                self.write([content], is_private=False)
        finally:
            os.close(descriptor)

    def _update_remotely(self, change: Callable[[bytes | None], bytes | None]) -> None:
        bucket, _, key = self.url.removeprefix(S3).partition("/")
        for tries in range(1, _UPDATE_TRIES + 1):
            condition = {"IfMatch": self.info()["ETag"]} if self.exists() else {"IfNoneMatch": "*"}
            if (content := change(self.read() if "IfMatch" in condition else None)) is None:
                return
            try:
                self.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content, **condition)
                return
            except OSError as error:
                if not isinstance(error, FileExistsError) and error.errno not in _LOST_A_RACE:
                    raise
            time.sleep(random.uniform(0, 0.02 * tries))
        raise Unavailable(f"{quote(self.url)} keeps changing, or the object store refuses conditional writes")

    def write(self, pieces: Iterable[Buffer], size: int = 0, *, is_private: bool = True) -> None:
        """Write a file, which appears whole or not at all, and survives a power cut. `size` is as for `upload`.

        The service's own files are private. A user's file is not, and has the mode that the umask gives.
        """
        if not self.is_local:
            self.upload(pieces, size)
            return
        path = Path(self.url)
        make_folder(path.parent, is_private=is_private)
        partial = path.with_name(f".{os.urandom(8).hex()}.partial")
        try:
            write_new(partial.as_posix(), pieces, is_private=is_private)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)

    def upload(self, pieces: Iterable[Buffer], size: int = 0, *, replace: bool = True) -> None:
        """Write an object in S3. One that may be very large needs its `size`, so that its parts are few enough."""
        part = max(_SMALLEST_PART, size // (_MOST_PARTS - 1) + 1)
        file = self.fs.open(self.url, "wb" if replace else "xb", block_size=part, autocommit=False)
        try:
            with file:
                for piece in pieces:
                    file.write(piece)
            file.commit()
        except BaseException:
            with contextlib.suppress(OSError):  # The first failure is the one to report.
                file.discard()
            raise

    def files(self) -> dict[str, dict[str, Any]]:
        """fsspec's description of each file at or below here, by its path from here."""
        start = len(self.url.removeprefix(S3)) + 1
        return {name[start:]: info for name, info in self.fs.find(self.url, detail=True).items()}

    def require_listable(self) -> None:
        """Checks S3 with one listing request, which a policy that is limited to this prefix allows."""
        bucket, _, prefix = (self / "").url.removeprefix(S3).partition("/")
        self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)

    def listing(self) -> dict[str, int]:
        """The size of each entry of a folder, by name."""
        try:
            return {entry["name"].rpartition("/")[2]: entry["size"] for entry in self.fs.ls(self.url, detail=True)}
        except FileNotFoundError:
            return {}

    def remove(self) -> None:
        """Remove a file, or a folder and all in it. The name is never taken for a pattern."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_local:
                self.fs.rm(self.url, recursive=True)
            else:
                for key in self.fs.find(self.url):
                    self.fs.rm_file(key)


def write_new(path: str, pieces: Iterable[Buffer], *, is_private: bool = False) -> None:
    """Writes a file that does not exist yet. The caller syncs it."""
    with open_private(Path(path), "xb") if is_private else FileIO(path, "xb") as file:
        for piece in pieces:
            require_headroom(path, len(piece))
            rest = memoryview(piece)
            while rest:
                rest = rest[file.write(rest) :]


def require_headroom(folder: Path | str, nbytes: int) -> None:
    """Raises `StorageFull` unless the write leaves some space free, which a database needs even to delete."""
    total, _, free = shutil.disk_usage(folder)
    headroom = min(_HEADROOM, total // 8)
    if total and free - nbytes < headroom:  # Some network file systems give no sizes.
        raise StorageFull(f"the disk is full, but for the {headroom:,} bytes that jobs leave free")


def make_folder(folder: Path, *, is_private: bool = False) -> None:
    if not folder.is_dir():
        make_folder(folder.parent, is_private=is_private)
        folder.mkdir(PRIVATE_FOLDER if is_private else 0o777, exist_ok=True)
        sync(folder.parent)


def is_storage_error(error: Exception) -> bool:
    """Whether a disk or an object store raised it. gzip and bz2 raise `OSError` too, for bad data, with no number."""
    kinds = PermissionError | ConnectionError | TimeoutError
    return _is_from_s3(error) or isinstance(error, kinds) or (isinstance(error, OSError) and error.errno is not None)


def _is_from_s3(error: Exception) -> bool:
    return type(error).__module__.partition(".")[0] in _S3_LIBRARIES


@contextlib.contextmanager
def own_storage() -> Iterator[None]:
    """Translates errors of the service's own folder or object store to `StorageFull` or `Unavailable`."""
    try:
        with storage_errors():
            yield
    except Exception as error:
        if _is_from_s3(error):
            raise Unavailable(f"the object store cannot be reached ({type(error).__name__})") from error
        raise
