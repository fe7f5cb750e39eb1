"""The versions of tensors and programs that a job reads.

A pin is a copy of the row, with the job as its owner. It shares the blobs, which count toward the quota once, and go
with the last row that uses them.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from tensorops.service.store.database.base import marks
from tensorops.service.store.programs.stored import Programs, locate
from tensorops.service.store.storage import BlobGone, Write
from tensorops.service.store.tensors.residents import Resident, Tensors, named
from tensorops.service.store.waiting import polling

TABLES = ("tensors", "programs")


class Pins(NamedTuple):
    tensors: Tensors
    programs: Programs

    def of(self, job: str, namespace: str, quota: int | None = None) -> "Pins":
        """What that job has pinned."""
        tensors = self.tensors.within(namespace, quota, f"/{job}/{namespace}")
        return Pins(tensors, self.programs.within(tensors.storage, tensors.owner))

    def jobs(self) -> list[list[str]]:
        """The id and the namespace of each that has pins. No namespace sorts before 0."""
        owners = " UNION ".join(f"SELECT owner FROM tensorops_{table} WHERE owner < '0'" for table in TABLES)
        return [owner.split("/")[1:] for (owner,) in self.tensors.storage.database.query(owners)]

    def rows(self) -> list[tuple[str, dict[str, Any]]]:
        query, owner = self.tensors.storage.database.query, self.tensors.owner
        return [
            (table, dict(row))
            for table in TABLES
            for row in query(f"SELECT * FROM tensorops_{table} WHERE owner = $1", owner)
        ]

    def release(self) -> None:
        def delete(write: Write) -> None:
            for table in TABLES:
                write.delete(table, "owner = $1", self.tensors.owner)

        if self.rows():
            self.tensors.storage.write(delete, frees=True, is_durable=False)

    def pin_program(self, name: str) -> None:
        """The current version, or the one that `name@3` names. The pin goes by the name as it is given."""
        where, (_, *values) = locate(self.tensors.storage.namespace, name)
        self._pin("programs", [name], f"SELECT * FROM tensorops_programs WHERE {where}", *values, name=name)

    # With these, `with_snapshot` pins what it reads.

    def find(self, name: str) -> Resident | None:
        return self.find_all([name])[name]

    def find_all(self, names: Collection[str]) -> dict[str, Resident | None]:
        self._pin("tensors", names, named(len(names)), time.time(), *names)
        return self.tensors.find_all(names, is_held=True)

    def describe_all(self, names: Collection[str]) -> dict[str, Resident]:
        return self.tensors.within(self.tensors.storage.namespace).describe_all(names)

    def _pin(self, table: str, names: Collection[str], current: str, *values: Any, **changed: Any) -> None:
        owner, storage = self.tensors.owner, self.tensors.storage

        def pin(write: Write) -> None:
            write.delete(table, f"owner = $1 AND name IN ({marks(len(names), 1)})", owner, *names)
            changes = {"owner": owner, "expires": None, **changed}
            write.insert(table, *(dict(row) | changes for row in write.query(current, storage.namespace, *values)))

        for _ in polling("what keeps being replaced"):
            with suppress(BlobGone):
                return storage.write(pin)
        return None
