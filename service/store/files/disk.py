"""Files and folders on a local disk. The service's own are private; what jobs write for users goes by the umask."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from io import BufferedRandom, FileIO
from pathlib import Path
from typing import Any, BinaryIO

from tensorops.ops.files import sync
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import StorageFull
from tensorops.schemas.limits import MIB

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700

_HEADROOM = 64 * MIB


def open_private(path: Path, mode: str) -> FileIO:
    """Opens a binary file, unbuffered. If it is new, it is private."""
    return FileIO(path, mode, opener=partial(os.open, mode=PRIVATE_FILE))


def make_folder(folder: Path, mode: int = PRIVATE_FOLDER) -> None:
    if not folder.is_dir():
        make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


def write_leaving_room(file: BinaryIO, pieces: Iterable[Buffer]) -> None:
    for piece in pieces:
        require_headroom(file.name, len(piece))
        file.write(piece)


def open_leaving_room(file: str | int) -> BinaryIO:
    """Opens a new file, or a descriptor, for a library to write and read. Each write requires headroom."""
    return BufferedRandom(_LeavingRoom(file, "x+", closefd=isinstance(file, str)))


class _LeavingRoom(FileIO):
    def write(self, piece: Any) -> int:
        require_headroom(self.name, len(piece))
        return super().write(piece)


def require_headroom(path: Path | str, nbytes: int) -> None:
    """Raises `StorageFull` unless the write leaves some space free, which a database needs even to delete."""
    total, _, free = shutil.disk_usage(path)
    headroom = min(_HEADROOM, total // 8)
    if total and free - nbytes < headroom:  # Some network file systems give no sizes.
        raise StorageFull(f"the disk is full, but for the {headroom:,} bytes that jobs leave free")


def restrict_folder(folder: Path, is_ours: Callable[[str], object]) -> None:
    """Makes our entries of a folder private, and the folder too unless it holds others, as /tmp or a project does."""
    names = {path.name for path in folder.iterdir()} - {"lost+found"}
    ours = set(filter(is_ours, names))
    for path in [folder / name for name in ours] + ([folder] if ours == names else []):
        restrict(path)


def restrict(path: Path) -> None:
    """Makes it private with all below it, unless it is private already. What another user owns stays as it is."""
    with suppress(OSError):
        if (mode := path.stat().st_mode) & 0o077:
            for entry in path.iterdir() if stat.S_ISDIR(mode) else ():
                if not entry.is_symlink():
                    restrict(entry)
            path.chmod(stat.S_IMODE(mode) & ~0o077)
