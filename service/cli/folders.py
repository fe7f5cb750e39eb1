"""`tensorops backup`, `verify` and `share`. The first two migrate no folder: an earlier release may be serving it."""

import argparse
import sys
from collections import Counter
from contextlib import closing
from itertools import chain
from pathlib import Path

from tensorops.schemas.errors import Conflict, NotFound, Unavailable
from tensorops.service.cli.display import printable, progress_bar
from tensorops.service.cli.serving import settings_from
from tensorops.service.extras import require_extras
from tensorops.service.jobs.verification import damage_in as damage_in_jobs
from tensorops.service.settings import Settings
from tensorops.service.store import verification
from tensorops.service.store.backup import back_up
from tensorops.service.store.database import SERVING, Database
from tensorops.service.store.opening import open_store


def backup(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    with closing(_opened(settings.data_dir)) as database, progress_bar("Copying", in_bytes=True) as report:
        back_up(database, options.folder, report)
    for name in ("database_url", "object_store"):
        if getattr(settings, name):
            print(f"tensorops: what is kept at TENSOROPS_{name.upper()} is not in the backup", file=sys.stderr)
    return _verify(settings.model_copy(update={"data_dir": options.folder}))


def verify(options: argparse.Namespace) -> int:
    return _verify(settings_from(options))


def share(options: argparse.Namespace) -> None:
    options.shared_store = True
    require_extras(settings := settings_from(options))
    from tensorops.service.store.shared.moving import copy_into

    _opened(settings.data_dir).close()
    source, target = (open_store(settings.model_copy(update={"shared_store": each})) for each in (False, True))
    try:
        with closing(source.database), closing(target.database), source.database.locked(SERVING, wait=False):
            copied = Counter(copy_into(target, source))
    except BlockingIOError:
        raise Conflict("a service is using the data folder; stop it first, or its next changes would be lost") from None
    print(f"Copied {copied['tensors']:,} tensors, {copied['programs']:,} programs and {copied['replies']:,} replies.")
    if settings.job_database.exists():
        print("The jobs in the folder's own queue were not copied. To fetch their results, serve it as before.")


def _opened(folder: Path) -> Database:
    if not (folder / "store.db").is_file():
        raise NotFound(f"{printable(folder)} is not a data folder: it has no store.db")
    return Database(folder, sync=True, migrates=False)


def _verify(settings: Settings) -> int:
    folder, count, unchecked = settings.data_dir, 0, 0
    try:
        with closing(_opened(folder)) as database:
            for sentence in chain(verification.damage_in(database), damage_in_jobs(settings)):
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
