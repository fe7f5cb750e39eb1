"""Writes a table from the results that its items have in the queue, a page at a time."""

import binascii
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.messages import about, quote_path
from tensorops.service.jobs.files import publishing
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.roots import users_storage
from tensorops.service.jobs.files.writers import import_tables
from tensorops.service.jobs.items.gathering import Table
from tensorops.service.jobs.manager import JobManager
from tensorops.service.jobs.queue.jobs import BATCH
from tensorops.service.jobs.workers.runner import Attempt


def write_table(table: Table, job: str, manager: JobManager, attempt: Attempt) -> list[publishing.Staged]:
    """It replaces the one that the same job wrote, before a crash or a retry. A local one is only staged."""
    tables, destination = import_tables(), Destination.of(table.spec, manager.checker.roots)
    publishing.remove_leftovers(destination, attempt.owner, attempt.token)
    with users_storage(destination.uri):
        earlier = tables.origin_of(destination.path) if attempt.token > 1 else None
    if earlier and earlier.job == job:
        replacing = table.spec.model_copy(update={"overwrite": True, "skip_existing": False})
        destination = destination._replace(spec=replacing)
    if destination.require_usable() and destination.spec.skip_existing:
        return []

    def pages() -> Iterator[list[Any]]:
        for entries in _results(table, job, manager):
            yield [tables.Row(entry["file"], *_arrays_and_units(entry)) for entry in entries]

    def write(file: BinaryIO) -> None:
        with about(f"the table {quote_path(destination.uri)}", "outputs"):
            origin = tables.Origin(job, manager.jobs.count_failed(job, table.start, table.stop))
            tables.write_rows(file, tables.columns_of(chain.from_iterable(pages())), pages(), origin)

    if destination.path.is_local:
        return [publishing.stage_file(destination, write, attempt.owner, attempt.token)]
    with publishing.spooled(write, manager.settings.data_dir) as (pieces, size):
        publishing.upload_file(destination, pieces, size, attempt.require_lease)
    return []


def _results(table: Table, job: str, manager: JobManager) -> Iterator[list[dict[str, Any]]]:
    """They count as fetched. If the table fails, its own error never is, so they are still kept."""
    start = table.start
    while start < table.stop:
        check_cancelled()
        entries, _ = manager.results(job, start, BATCH, "succeeded")
        if not (entries := [entry for entry in entries if entry["index"] < table.stop]):
            return
        yield entries
        manager.record_fetched(job, entries)
        start = entries[-1]["index"] + 1


def _arrays_and_units(entry: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, str]]:
    outputs = [output for output in entry["outputs"] if output.keys() & {"data", "b64"}]
    units = {output["name"]: output["units"] for output in outputs if "units" in output}
    return {output["name"]: _array_of(output) for output in outputs}, units


def _array_of(output: Mapping[str, Any]) -> Array:
    if "data" in output:
        return np.asarray(output["data"])
    return np.frombuffer(binascii.a2b_base64(output["b64"]), DType(output["dtype"]).numpy).reshape(output["shape"])
