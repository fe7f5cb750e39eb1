"""Checking everything in a storage against its checksums. It may run beside the service."""

from collections.abc import Iterator

from tensorops.schemas.errors import Unavailable
from tensorops.schemas.messages import quote
from tensorops.service.keys import DEFAULT_NAMESPACE
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.blobs.local import Missing
from tensorops.service.store.database.base import Row, marks, rows_of
from tensorops.service.store.tensors.residents import Resident, Tensors

_KEYS = {
    "tensors": ("owner", "name"),
    "programs": ("owner", "name", "version"),
    "replies": ("namespace", "key"),
    "items": ("job", "position"),
}
_MAY_RUN = "SELECT 1 FROM tensorops_jobs WHERE id = $1 AND input_bytes IS NOT NULL"


def damage_in(tensors: Tensors) -> Iterator[str]:
    """A sentence for each thing that is damaged."""
    database = tensors.storage.database
    yield from (f"{database.name}: {row[0]}" for row in database.query("PRAGMA integrity_check") if row[0] != "ok")
    for table, key in _KEYS.items():
        again = f"SELECT * FROM tensorops_{table} WHERE ({', '.join(key)}) = ({marks(len(key))})"
        for row in rows_of(database, table, *key):
            while sign := _sign_of_damage(
                tensors, table, row
            ):  # What was replaced meanwhile is checked in its new form.
                if not (now := database.query(again, *(row[column] for column in key))):
                    break
                if now[0] == row or (now[0]["blob"] == row["blob"] and not isinstance(sign, Missing)):
                    yield f"{_named(table, row)}: {sign}"
                    break
                row = now[0]


def _sign_of_damage(tensors: Tensors, table: str, row: Row) -> Exception | None:
    blobs = tensors.storage.blobs
    try:
        if table == "tensors" and (stored := Resident.of(row).stored) and stored.takes_patches:
            blobs.path(stored.blob)
            tensors.contents.verify(stored.blob)
            tensors.contents.log(stored, row["version"])
            tensors.contents.tidy()
        elif table != "items" or row["state"] == "succeeded" or tensors.storage.database.query(_MAY_RUN, row["job"]):
            blobs.body(row)
        if table == "programs" and row["weights"]:
            blobs.content(row["weights"])
    except FileNotFoundError:
        return Missing()
    except (Damaged, Unavailable, OSError) as sign:
        return sign
    return None


def _named(table: str, row: Row) -> str:
    if table == "items":
        return f"{'the result of ' * (row['state'] == 'succeeded')}item {row['position']} of the job {row['job']}"
    what = (
        "a reply that is recorded for an Idempotency-Key"
        if table == "replies"
        else f"the {table[:-1]} {quote(row['name'])}"
    )
    if table == "programs" and row["version"] > 0:
        what = f"version {row['version']} of {what}"
    if (owner := row[0]).startswith("/"):
        return f"{what} of the job {owner.split('/')[1]}"
    return what if owner == DEFAULT_NAMESPACE else f"{what} of the namespace {quote(owner)}"
