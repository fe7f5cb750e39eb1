"""`tensorops backup`, `verify` and `share`. The first two migrate no folder: an earlier release may be serving it."""

import argparse
import sys
from collections import Counter
from contextlib import closing
from itertools import chain
from pathlib import Path

from tensorops.schemas.errors import Conflict, NotFound, Unavailable
from tensorops.schemas.messages import listing
from tensorops.service.cli.display import printable, progress_bar
from tensorops.service.cli.serving import settings_from
from tensorops.service.extras import require_extras
from tensorops.service.jobs.verification import count_unfinished
from tensorops.service.jobs.verification import damage_in as damage_in_jobs
from tensorops.service.settings import Settings
from tensorops.service.store import verification
from tensorops.service.store.backup import back_up
from tensorops.service.store.database import SERVING, Database
from tensorops.service.store.locations import Locations
from tensorops.service.store.opening import open_store


def backup(options: argparse.Namespace) -> int:
    folder, outside = _survey(options)
    _require_consent(options, outside, "copied")
    with closing(_opened(folder)) as database, progress_bar("Copying", in_bytes=True) as report:
        back_up(database, options.folder, report)
    outside.write(options.folder)
    return _verify(options.folder, outside)


def verify(options: argparse.Namespace) -> int:
    folder, outside = _survey(options)
    if outside.has_outside_queue or outside.has_shared_store:  # The folder's own queue leads to its object store.
        _require_consent(options, outside, "checked")
    return _verify(folder, outside)


def _survey(options: argparse.Namespace) -> tuple[Path, Locations]:
    """The data folder, and what lies outside it by the settings or by its own note."""
    settings = settings_from(options)
    given = Locations.of(settings).model_dump(exclude_defaults=True)
    return settings.data_dir, Locations.read(settings.data_dir).model_copy(update=given)


def _require_consent(options: argparse.Namespace, outside: Locations, verb: str) -> None:
    if parts := outside.describe():
        if "folder_only" not in options:
            raise Conflict(
                f"{listing(parts)} would not be {verb}. Look after what lies outside the data folder with its own "
                "tools, such as pg_dump and a copy of the object store, and pass --folder-only for the rest"
            )
        print(f"tensorops: not {verb}: {listing(parts)}", file=sys.stderr)


def share(options: argparse.Namespace) -> None:
    options.shared_store = True
    require_extras(settings := settings_from(options))
    from tensorops.service.store.shared.moving import copy_into

    _opened(settings.data_dir).close()
    if count := count_unfinished(settings.data_dir):
        raise Conflict(
            f"the folder's own queue has unfinished jobs ({count:,}), which would never run; "
            "serve it until they have ended, or cancel them"
        )
    source, target = (open_store(settings.model_copy(update={"shared_store": each})) for each in (False, True))
    try:
        with closing(source.database), closing(target.database), source.database.locked(SERVING, wait=False):
            copied = Counter(copy_into(target, source))
    except BlockingIOError:
        raise Conflict("a service is using the data folder; stop it first, or its next changes would be lost") from None
    print(f"Copied {copied['tensors']:,} tensors, {copied['programs']:,} programs and {copied['replies']:,} replies.")
    if (settings.data_dir / "jobs.db").exists():
        print("The jobs in the folder's own queue were not copied. To fetch their results, serve it as before.")


def _opened(folder: Path) -> Database:
    if not (folder / "store.db").is_file():
        raise NotFound(f"{printable(folder)} is not a data folder: it has no store.db")
    return Database(folder, sync=True, migrates=False)


def _verify(folder: Path, outside: Locations) -> int:
    require_extras(settings := Settings.model_construct(data_dir=folder, object_store=outside.object_store))
    count = unchecked = 0
    try:
        with closing(_opened(folder)) as database:
            for sentence in chain(verification.damage_in(database), damage_in_jobs(settings)):
                count += 1
                print(f"damaged: {printable(sentence)}", flush=True)
            unchecked = verification.unchecked_files(database)
    except Unavailable as failure:
        count += 1
        print(f"damaged: {failure.detail}")
    if count and (folder / "jobs.db").exists() and not (outside.object_store or (folder / "jobs").exists()):
        print("If the files of its jobs are in an object store, name that with --object-store.")
    if unchecked:
        print(f"{unchecked:,} files of an earlier release have no checksums yet; `tensorops serve` adds them.")
    print(f"{printable(folder)} {'is damaged' if count else 'is intact'}.")
    return int(bool(count))
