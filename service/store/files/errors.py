"""The errors of disks and object stores."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from tensorops.schemas.errors import StorageFull, Unavailable

_S3_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")


@contextmanager
def storage_errors() -> Iterator[None]:
    """Translates errors of the service's own folder or object store to `StorageFull` or `Unavailable`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise disk_full() from error
        raise Unavailable(f"storage cannot be used: {error.strerror or error}") from error
    except Exception as error:
        if _is_from_s3(error):
            raise Unavailable(f"the object store cannot be reached ({type(error).__name__})") from error
        raise


def disk_full() -> StorageFull:
    return StorageFull("the disk is full; nothing was changed")


def is_storage_error(error: Exception) -> bool:
    """Whether a disk or an object store raised it. gzip and bz2 raise `OSError` too, for bad data, with no number."""
    kinds = PermissionError | ConnectionError | TimeoutError
    return _is_from_s3(error) or isinstance(error, kinds) or (isinstance(error, OSError) and error.errno is not None)


def _is_from_s3(error: Exception) -> bool:
    return type(error).__module__.partition(".")[0] in _S3_LIBRARIES
