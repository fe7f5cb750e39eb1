"""Reading a file, and replacing one so that it appears whole or not at all."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import KIB

WORTH_MAPPING = 256 * KIB


def read_or_map(path: Path) -> Buffer:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < WORTH_MAPPING:
            return file.readall()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666, *, via: Path | None = None, is_durable: bool = True) -> Iterator[BinaryIO]:
    """A new file, which takes the path's place if the block succeeds. Until then it is beside it, or in `via`."""
    draft = (via or path.parent) / f".{os.urandom(8).hex()}.partial"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        if is_durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if is_durable:
        sync(path.parent)
