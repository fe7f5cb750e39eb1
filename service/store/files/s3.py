"""Requests to S3. Each is given up when its caller leaves."""

import asyncio
import errno
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from typing import Any

import fsspec

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import Unavailable
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import quote
from tensorops.service.store.waiting import result_of

SCHEME = "s3://"

_SMALLEST_PART = 32 * MIB
_MOST_PARTS = 10_000
_UPDATE_TRIES = 20
_LOST_A_RACE = (errno.EEXIST, errno.EINVAL, errno.EBUSY, errno.EIO)  # what s3fs makes of a failed precondition


def filesystem() -> Any:
    return fsspec.filesystem("s3", use_listings_cache=False)  # Other processes write there too.


def call(method: str, *arguments: Any, **options: Any) -> Any:
    """A method of fsspec's."""
    future = _start(method, *arguments, **options)
    try:
        return result_of(future, "the object store")
    finally:
        future.cancel()


def require_listable(url: str) -> None:
    """One listing request, which a policy that is limited to this prefix allows."""
    bucket, prefix = _address(f"{url}/").values()
    call("call_s3", "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)


def upload(url: str, pieces: Iterable[Buffer], size: int = 0, *, replace: bool = True) -> None:
    """An object that may be very large needs about its `size`, so that its parts are few enough."""
    address, condition = _address(url), {} if replace else {"IfNoneMatch": "*"}
    length = max(_SMALLEST_PART, size // (_MOST_PARTS - 1) + 1)
    if len(first := next(parts := _in_parts(pieces, length), b"")) < length:
        call("call_s3", "put_object", Body=first, **address, **condition)
        return
    address["UploadId"] = call("call_s3", "create_multipart_upload", **address)["UploadId"]
    try:
        sent = [
            {"PartNumber": n, "ETag": call("call_s3", "upload_part", PartNumber=n, Body=part, **address)["ETag"]}
            for n, part in enumerate(chain([first], parts), 1)
        ]
        call("call_s3", "complete_multipart_upload", MultipartUpload={"Parts": sent}, **address, **condition)
    except BaseException:
        _start("call_s3", "abort_multipart_upload", **address)
        raise


def update(url: str, change: Callable[[bytes | None], bytes | None]) -> None:
    """As `StoragePath.update`, by conditional writes."""
    for tries in range(1, _UPDATE_TRIES + 1):
        condition, before = {"IfNoneMatch": "*"}, None
        with suppress(FileNotFoundError):
            condition, before = {"IfMatch": call("info", url)["ETag"]}, call("cat_file", url)
        if (content := change(before)) is None:
            return
        try:
            call("call_s3", "put_object", Body=content, **_address(url), **condition)
            return
        except OSError as error:
            if not isinstance(error, FileExistsError) and error.errno not in _LOST_A_RACE:
                raise
        time.sleep(random.uniform(0, 0.02 * tries))
    raise Unavailable(f"{quote(url)} keeps changing, or the object store refuses conditional writes")


def _start(method: str, *arguments: Any, **options: Any) -> Future[Any]:
    fs = filesystem()
    return asyncio.run_coroutine_threadsafe(getattr(fs, f"_{method}")(*arguments, **options), fs.loop)


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


def _in_parts(pieces: Iterable[Buffer], length: int) -> Iterator[bytes]:
    """All but the last have that length. Some stores, such as R2, take no others."""
    part = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while len(part) + len(rest) >= length:
            taken = length - len(part)
            part += rest[:taken]
            yield bytes(part)
            part, rest = bytearray(), rest[taken:]
        part += rest
    if part:
        yield bytes(part)
