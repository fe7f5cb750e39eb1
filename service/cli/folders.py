"""`tensorops backup`, `verify` and `share`. The first two migrate no folder: an earlier release may be serving it."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorops.ops.engine import Engine
from tensorops.schemas.errors import Conflict, NotFound, Unavailable
from tensorops.schemas.messages import listing
from tensorops.service.cli.display import printable, progress_bar
from tensorops.service.cli.serving import settings_from
from tensorops.service.extras import require_extras
from tensorops.service.jobs import migration
from tensorops.service.settings import Settings
from tensorops.service.store.blobs.remote import RemoteBlobs
from tensorops.service.store.files.locks import locked
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.folder.backup import back_up, linked_copy
from tensorops.service.store.folder.copying import copy_store
from tensorops.service.store.folder.locations import Locations
from tensorops.service.store.folder.opening import SERVING, DataFolder
from tensorops.service.store.folder.verification import damage_in
from tensorops.service.store.migrations.runner import is_current
from tensorops.service.store.pins import Pins
from tensorops.service.store.programs.stored import Programs
from tensorops.service.store.tensors.residents import Tensors


def backup(options: argparse.Namespace) -> int:
    folder, outside = _survey(options)
    _require_consent(options, outside, "copied")
    with progress_bar("Copying", in_bytes=True) as report:
        back_up(folder, options.folder, report)
    outside.write(options.folder)
    return _verify(options.folder, outside)


def verify(options: argparse.Namespace) -> int:
    folder, outside = _survey(options)
    if outside.has_outside_queue or outside.has_shared_store:  # The folder's own queue leads to its object store.
        _require_consent(options, outside, "checked")
    return _verify(folder, outside)


def _survey(options: argparse.Namespace) -> tuple[Path, Locations]:
    """The data folder, and what lies outside it by the settings or by its own note."""
    settings = _of_a_folder(options)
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
    require_extras(settings := _of_a_folder(options))
    path, own = (
        settings.data_dir,
        settings.model_copy(update={"shared_store": False, "database_url": None, "object_store": None}),
    )
    try:
        with locked(path / SERVING) if (path / "locks").exists() else ExitStack(), closing(DataFolder(own)) as source:
            ((count, unfinished),) = source.queue.database.query(
                "SELECT count(*), count(*) - count(finished) FROM tensorops_jobs"
            )
            if unfinished:
                raise Conflict(
                    f"the folder's own queue has unfinished jobs ({unfinished:,}), which would never run; "
                    "serve it until they have ended, or cancel them"
                )
            with closing(DataFolder(settings)) as target:
                copied = Counter(copy_store(Tensors(source.store, path), Tensors(target.store, path)))
    except BlockingIOError:
        raise Conflict("a service is using the data folder; stop it first, or its next changes would be lost") from None
    print(
        f"Copied {copied['tensors']:,} tensors, {copied['programs']:,} versions of programs "
        f"and {copied['replies']:,} replies."
    )
    if count:
        print("The jobs in the folder's own queue were not copied. To fetch their results, serve it as before.")


def _of_a_folder(options: argparse.Namespace) -> Settings:
    if not ((settings := settings_from(options)).data_dir / "store.db").is_file():
        raise NotFound(f"{printable(settings.data_dir)} is not a data folder: it has no store.db")
    return settings


def _verify(folder: Path, outside: Locations) -> int:
    count = 0
    try:
        for sentence in _damage_in(folder, outside.object_store):
            count += 1
            print(f"damaged: {printable(sentence)}", flush=True)
    except Unavailable as failure:
        count += 1
        print(f"damaged: {failure.detail}")
    if count and not outside.object_store and not any(folder.glob("jobs/*/*")):
        print("If the files of its jobs are in an object store, name that with --object-store.")
    print(f"{printable(folder)} {'is damaged' if count else 'is intact'}.")
    return int(bool(count))


def _damage_in(path: Path, object_store: str | None) -> Iterator[str]:
    """A folder of an earlier format is checked by migrating a copy, which leaves the object store as it is."""
    require_extras(settings := Settings.model_construct(data_dir=path, object_store=object_store))
    with ExitStack() as stack:
        if is_old := not is_current(path):
            print("The folder has an earlier format. What that kept without checksums is checked only for its length.")
            settings = Settings.model_construct(data_dir=(path := stack.enter_context(linked_copy(path))), sync=False)
        folder = stack.enter_context(closing(DataFolder(settings)))
        tensors = Tensors(folder.store, path)
        if is_old:
            pins = Pins(tensors, Programs(tensors, path, Engine(settings)))
            migration.convert(
                folder.queue, pins, StoragePath.of(object_store or str(path / "jobs")), None, removes=False
            )
        elif object_store:  # What is fetched is not kept.
            cache = {"data_dir": Path(stack.enter_context(TemporaryDirectory())), "store_cache_bytes": 0}
            folder.queue.blobs = RemoteBlobs(folder.queue.database, settings.model_copy(update=cache))
        yield from damage_in(tensors)
        yield from damage_in(Tensors(folder.queue, path))
