"""Locks on a file system."""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorops.schemas.errors import Unavailable
from tensorops.service.store.files.disk import open_private
from tensorops.service.store.waiting import polling

_STALE = 5  # seconds


@contextmanager
def locked(path: Path, cause: str | None = None, *, shared: bool = False) -> Iterator[None]:
    """Holds a lock against the other threads and processes of this host. It is released if its holder dies.

    Without a `cause` to wait for, a lock that is taken raises `BlockingIOError`.
    """
    with open_private(path, "a+b") as file:
        for _ in polling(cause or ""):
            with suppress(*[BlockingIOError] * bool(cause)):
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
        yield


@contextmanager
def sole_writer(path: Path) -> Iterator[Path]:
    """Locks a name against other hosts too, by renames alone. Gives the folder through which a file must go there.

    A holder that takes seconds has that folder removed, and so can no longer move anything.
    """
    lock, own = path.with_name(f".{path.name}.lock"), os.urandom(8).hex()
    first_seen: dict[str, float] = {}
    for _ in polling("another writer of the file", 0.002):
        (draft := path.with_name(f".{own}.partial")).joinpath(own).mkdir(parents=True)
        try:
            draft.rename(lock)  # A folder never replaces one that has anything in it.
            break
        except OSError as error:
            shutil.rmtree(draft)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) and not lock.exists():
                raise
        with suppress(OSError):
            for holder in lock.iterdir():
                if time.monotonic() > first_seen.setdefault(holder.name, time.monotonic()) + _STALE:
                    shutil.rmtree(holder)
            lock.rmdir()
    try:
        yield lock / own
    except FileNotFoundError:
        if (lock / own).exists():
            raise
        raise Unavailable("writing a file took so long that another writer took over its lock") from None
    finally:
        with suppress(OSError):
            shutil.rmtree(lock / own)
            lock.rmdir()
