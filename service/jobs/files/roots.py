"""The roots under which a job may read and write, and the errors of the files there."""

import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.schemas.errors import Forbidden, NotFound, TensorOpsError
from tensorops.schemas.messages import quote
from tensorops.service.store.files import s3
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath

_REQUESTS_AT_ONCE = 8
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|%00")  # Surrogates stand for bytes that are not UTF-8.
_PERMANENT = (errno.EEXIST, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTEMPTY, errno.ENOTSUP, errno.EROFS)


class users_storage:
    """As `storage_errors`, but what is missing or off limits is the caller's error."""

    def __init__(self, uri: str) -> None:
        self._uri = uri

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            raise NotFound(f"there is no file or Zarr array at {quote(self._uri)}, or no folder for one") from None
        if isinstance(error, OSError) and (isinstance(error, PermissionError) or error.errno in _PERMANENT):
            reason = os.strerror(error.errno or errno.EACCES).lower()
            raise Forbidden(f"the service cannot use {quote(self._uri)}: {reason}") from None
        if error is not None:
            with storage_errors():
                raise error


class Roots:
    def __init__(self, roots: Sequence[str], own: Sequence[str] = (), start: str | None = None) -> None:
        """`own` are the service's own files, folders and prefixes, which no root opens to a job.

        `start` was the first root when a job was submitted, and its relative paths keep that meaning.
        """
        self.allowed = roots
        self._own = tuple((StoragePath.of(path) / "").url for path in own)
        self._roots = [StoragePath.of(root) for root in roots]
        self._prefixes = tuple((root / "").url for root in self._roots)
        self.start = start or next(iter(self._prefixes), None)
        self.threads = Threads(1 if all(root.is_local for root in self._roots) else _REQUESTS_AT_ONCE)
        """For work on many files. In S3 that is mostly waiting."""

    def resolve(self, uri: str, *, to_search: bool = False) -> StoragePath:
        """Resolves a caller's `uri`, which must be under a root. A relative path starts from the first root.

        A folder with something of the service's below it is never read or replaced as a whole. It may be given
        `to_search`, by a caller that passes over what `is_own`.
        """
        path = self._under_a_root(uri)
        if self.is_own(path) or (not to_search and any(own.startswith(f"{path.url}/") for own in self._own)):
            raise Forbidden(f"{quote(uri)} is, or holds, the service's own storage, which no job may use")
        return path

    def is_own(self, path: StoragePath) -> bool:
        """Whether a resolved path lies in the service's own state, or in any other data folder, such as a backup."""
        folder = path.url if path.is_local else ""
        while folder:
            if os.access(f"{folder}/store.db", os.F_OK) and os.access(f"{folder}/locks/format", os.F_OK):
                return True
            folder = folder.rpartition("/")[0]
        return f"{path.url}/".startswith(self._own)

    def _under_a_root(self, uri: str) -> StoragePath:
        if not self._roots:
            raise Forbidden(
                "no uri is allowed, because the namespace has no root; `tensorops keys limit NAMESPACE --allow-root` "
                "gives it one, and the service's own --allow-root is for the namespace `default`"
            )
        is_path = "://" not in uri or uri.startswith("file://")
        is_text = len(uri) <= 1024 and not _NOT_TEXT.search(uri)
        is_plain = is_text and all(len(part.encode()) <= 200 for part in uri.split("/"))
        if not is_plain or not (is_path or uri.startswith(s3.SCHEME)):
            raise self._refusal(uri)
        text = uri if "://" in uri or uri.startswith("/") else f"{self.start}{uri}"
        if self._needs_no_resolving(text):
            return StoragePath(text)
        path = StoragePath.of(text)
        # Some S3 servers resolve dots, and fsspec gives a meaning to the other marks.
        is_odd = not path.is_local and (
            {"", ".", ".."} & set(path.url[len(s3.SCHEME) :].split("/"))
            or any(mark in path.url for mark in ("?", "*", "[", "::", "\\"))
        )
        if is_odd or not self._contains(path):
            raise self._refusal(uri)
        return path

    def require_no_escaping_links(self, folder: StoragePath, uri: str) -> None:
        """Refuses a folder that holds a symbolic link to another folder, or to a file outside the roots."""
        for parent, folders, files in os.walk(folder.url) if folder.is_local else ():
            for path in (Path(parent, name) for name in (*folders, *files)):
                target = StoragePath.of(str(path)) if path.is_symlink() else None
                if target and (path.is_dir() or not self._contains(target) or self.is_own(target)):
                    raise self._refusal(uri)

    def _needs_no_resolving(self, text: str) -> bool:
        """Whether it is a local root and then plain names, none a link. That takes far fewer calls than `realpath`."""
        path = next((prefix for prefix in self._prefixes if text.startswith(prefix)), "")
        if not path.startswith("/"):
            return False
        for name in text[len(path) :].split("/"):
            if name in ("", ".", "..") or os.path.islink(path + name):  # noqa: PTH114
                return False
            path += f"{name}/"
        return True

    def _contains(self, path: StoragePath) -> bool:
        return f"{path.url}/".startswith(self._prefixes)

    def _refusal(self, uri: str) -> TensorOpsError:
        return Forbidden(f"{quote(uri)} is not a plain path under a root that --allow-root names")
