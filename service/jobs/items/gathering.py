"""Gathering: an `each` whose output is one Parquet table, with a row for each file.

Each file's item keeps its result in the queue, as if it had no `uri`. The table is one more item, which callers never
see. It has a negative position, is queued once all the others have ended, and writes their results.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from tensorops.ops.engine import Engine, NamedTensor, Prepared
from tensorops.ops.graphs.calls import output_specs
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.errors import Conflict, InvalidRequest, TensorOpsError
from tensorops.schemas.limits import TRUSTED, Limits
from tensorops.schemas.messages import about, quote, quote_path
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Tensor
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.roots import users_storage
from tensorops.service.jobs.files.writers import PARQUET, import_tables
from tensorops.service.jobs.items.checking import Item
from tensorops.service.jobs.items.plans import StreamedPlan

IN_TABLE = "in_table"
"""A field of a gathered item as it is queued. If the table was there to be skipped, it has the outputs to report."""

_OF_THE_TABLE = {"uri", "overwrite", "skip_existing", "dims", "chunks", "attrs"}


class Table(NamedTuple):
    spec: OutputSpec
    start: int
    stop: int
    """The positions of its items."""

    def encode(self) -> bytes:
        return msgpack.encode_to_keep([self.spec.model_dump(), self.start, self.stop])

    @classmethod
    def decode(cls, payload: Any) -> "Table":
        spec, start, stop = msgpack.decode(payload, TRUSTED)
        return cls(OutputSpec(**spec), start, stop)


def split_off_table(document: dict[str, Any], limits: Limits) -> tuple[dict[str, Any], OutputSpec | None]:
    """An item with `each`, without what its entries say of a table; and the table's own entry, if it has one."""
    entries, table = document.get("outputs"), None
    if type(entries) is not list:
        return document, None
    entries = list(entries)
    for position, spec in enumerate(output_specs(entries, limits)):
        if spec.uri and spec.uri.lower().endswith(PARQUET.endings) and "{stem}" not in spec.uri:
            own = OutputSpec(**spec.model_dump(include=_OF_THE_TABLE))
            if table and table != own:
                problem = "an item gathers into one table; give each entry for it the same uri and options"
                raise InvalidRequest(problem, ("outputs", position))
            table = own
            entries[position] = {key: value for key, value in entries[position].items() if key not in _OF_THE_TABLE}
    return {**document, "outputs": entries}, table


def check_table(table: Destination, sample: Item, engine: Engine) -> list[dict[str, Any]] | None:
    """Refuses what cannot be gathered there. If the table is to be skipped, gives the outputs that say so."""
    tables = import_tables()
    columns = [each for each in _outputs(sample, engine) if not (each.spec and (each.spec.uri or each.spec.store))]
    table.require_as_named()
    with about(f"the output {quote_path(table.uri)}", "outputs"):
        for name, tensor, _ in columns:
            tables.require_column(name, tensor.dtype)
            tables.require_suits((1, *tensor.shape))
    if not (table.require_usable() and table.spec.skip_existing):
        return None
    with users_storage(table.uri):
        origin = tables.origin_of(table.path)
    if origin and origin.missing_rows:
        raise Conflict(
            f"{quote_path(table.uri)} exists, but lacks the rows of {origin.missing_rows:,} failed files; "
            f'retry the job {quote(origin.job)}, or give it "overwrite": true'
        )
    return [{**tensor_document(name, tensor), "uri": table.uri, "skipped": True} for name, tensor, _ in columns]


def _outputs(item: Item, engine: Engine) -> list[NamedTensor]:
    """As far as they are known without running it."""
    if isinstance(item.plan, Prepared | StreamedPlan):
        return [NamedTensor(it.name, Tensor(it.value.dtype, it.value.shape), it.spec) for it in item.plan.results]
    with suppress(TensorOpsError):
        return engine.describe(item.call)
    return []
