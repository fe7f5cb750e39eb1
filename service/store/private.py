"""Files and folders that only the service's user can use. The umask stays as it is, for what jobs write for users."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


def open_private(path: Path, mode: str) -> FileIO:
    """Opens a binary file, unbuffered. If it is new, it is private."""
    return FileIO(path, mode, opener=partial(os.open, mode=PRIVATE_FILE))


def create_database(path: Path) -> None:
    """Makes an empty file for SQLite, which gives its mode to the -wal and -shm files.

    One that exists is not opened, since closing it would drop the locks that SQLite holds on it in this process.
    """
    with suppress(FileExistsError):
        path.touch(PRIVATE_FILE, exist_ok=False)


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
