"""`tensorops backup` and `tensorops verify`. Neither migrates a folder, since an earlier release may be serving it."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from tensorops.schemas.errors import NotFound, Unavailable
from tensorops.service.cli.display import printable, progress_bar
from tensorops.service.cli.serving import settings_from
from tensorops.service.store import verification
from tensorops.service.store.backup import back_up
from tensorops.service.store.database import Database


def backup(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    with closing(_opened(settings.data_dir)) as database, progress_bar("Copying", in_bytes=True) as report:
        back_up(database, options.folder, report)
    for name in ("database_url", "object_store"):
        if getattr(settings, name):
            print(f"tensorops: what is kept at TENSOROPS_{name.upper()} is not in the backup", file=sys.stderr)
    return _verify(options.folder)


def verify(options: argparse.Namespace) -> int:
    return _verify(settings_from(options).data_dir)


def _opened(folder: Path) -> Database:
    if not (folder / "store.db").is_file():
        raise NotFound(f"{printable(folder)} is not a data folder: it has no store.db")
    return Database(folder, sync=True, migrates=False)


def _verify(folder: Path) -> int:
    count = unchecked = 0
    try:
        with closing(_opened(folder)) as database:
            for sentence in verification.damage_in(database):
                count += 1
                print(f"damaged: {printable(sentence)}", flush=True)
            unchecked = verification.unchecked_files(database)
    except Unavailable as failure:
        count += 1
        print(f"damaged: {failure.detail}")
    if unchecked:
        print(f"{unchecked:,} files of an earlier release have no checksums yet; `tensorops serve` adds them.")
    print(f"{printable(folder)} {'is damaged' if count else 'is intact'}.")
    return int(bool(count))
