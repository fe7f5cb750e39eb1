"""Whether another user could have written a file, which must then not be loaded as code. Root is trusted."""

import grp
import os
import pwd
import stat
from pathlib import Path


def others_can_write(found: os.stat_result) -> bool:
    if found.st_uid not in (0, os.geteuid()) or found.st_mode & stat.S_IWOTH:
        return True
    return bool(found.st_mode & stat.S_IWGRP) and not _is_own_group(found.st_gid)


def find_exposed(folder: Path, *, creates: bool) -> Path | None:
    """The first of a resolved folder and its parents through which another user could change what it holds.

    One that is missing raises `FileNotFoundError`, unless this `creates` it.
    """
    for path in (*reversed(folder.parents), folder):
        if creates:
            path.mkdir(0o755, exist_ok=True)
        found = path.lstat()
        # In a sticky folder, such as /tmp, only an entry's owner can replace it, and that entry is checked next.
        is_sticky = path != folder and found.st_mode & stat.S_ISVTX and found.st_uid in (0, os.geteuid())
        if others_can_write(found) and not is_sticky:
            return path
    return None


def _is_own_group(number: int) -> bool:
    """Many systems give each user but root a group of their own, and a umask that lets it write."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return 0 != number == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
