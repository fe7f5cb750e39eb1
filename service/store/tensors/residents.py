"""Reading a namespace's resident tensors. `changes` does the writing."""

import copy
import json
import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tensorops.ops.backends.cuda.residents import mark_as_resident
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import NotFound
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import Row, marks, row_errors
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.storage import Storage, Write
from tensorops.service.store.tensors.contents import Contents, Stored
from tensorops.service.store.tensors.patches import Patch

log = logging.getLogger("tensorops.store")

PAGE_OF_NAMES = "owner = $1 AND name > $2 AND name >= $3 AND name < $3 || '~'"
"""Takes an owner, the name before the page, and a prefix. No name has a character as late as the tilde."""

_UNLOCKED_TRIES = 3


class Resident(NamedTuple):
    """One version of a resident tensor. It never changes, so a reader keeps the version it began with."""

    name: str
    version: int
    tensor: Tensor
    expires: float | None
    stored: Stored | None = None

    @property
    def etag(self) -> str:
        return f'"{self.version}"'

    def entry(self) -> dict[str, Any]:
        """A `ResidentEntry` as a plain map."""
        described = tensor_document(self.name, self.tensor._replace(array=None))
        expiry = {"expires_at": datetime.fromtimestamp(self.expires, UTC).isoformat()} if self.expires else {}
        return {**described, "version": self.version, "bytes": self.tensor.nbytes, **expiry}

    def row(self, owner: str) -> dict[str, Any]:
        assert self.stored
        tensor, named = self.tensor, {"owner": owner, "name": self.name, "version": self.version}
        described = {"dtype": tensor.dtype.value, "shape": json.dumps(tensor.shape), **tensor.placement._asdict()}
        return {**named, **described, "bytes": tensor.nbytes, "expires": self.expires, **self.stored._asdict()}

    @classmethod
    def of(cls, row: Row) -> Self:
        with row_errors():
            shape, placement = tuple(json.loads(row["shape"])), Placement(row["device"], row["tile_set"])
            tensor = Tensor(DType(row["dtype"]), shape, placement)
            if tensor.nbytes != row["bytes"]:
                raise ValueError
            return cls(row["name"], row["version"], tensor, row["expires"], Stored.of(row))


def required(name: str, found: Resident | None) -> Resident:
    if found is None:
        raise NotFound(f"there is no resident tensor {quote(name)}; PUT it first")
    return found


def named(count: int) -> str:
    """The query for some live tensors. It takes their owner, the time and their names."""
    live = "(expires IS NULL OR expires > $2)"
    return f"SELECT * FROM tensorops_tensors WHERE owner = $1 AND {live} AND name IN ({marks(count, after=2)})"


class Tensors:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self.storage, self.owner = storage, storage.namespace
        self.contents = Contents(storage, folder)
        storage.on_removed = self.contents.forget

    def within(self, namespace: str, quota: int | None = None, owner: str | None = None) -> Self:
        """The same store, as another namespace sees it, or another `owner` of versions in that namespace."""
        view = copy.copy(self)
        view.storage, view.owner = self.storage.within(namespace, quota), owner or namespace
        return view

    def find(self, name: str) -> Resident | None:
        return self.find_all([name])[name]

    def find_all(self, names: Collection[str], *, is_held: bool = False) -> dict[str, Resident | None]:
        """These tensors, as they all were at one moment. `is_held` says that the caller has their locks."""
        opened = self._opened(lambda: self._described(names), None, () if is_held else names)
        return dict.fromkeys(names) | {each.name: each for each in opened}

    def get(self, name: str) -> Resident:
        return required(name, self.find(name))

    def opened(self, uncommitted: Resident, patches: Sequence[Patch]) -> Resident:
        """With its data. `patches` are those that follow its last committed version, or its new blob."""

        def latest() -> list[Resident]:  # A checkpoint may have moved on since it was described.
            assert uncommitted.stored
            sql = "SELECT * FROM tensorops_tensors WHERE blob = $1 LIMIT 1"
            rows = self.storage.database.query(sql, uncommitted.stored.blob)
            return [uncommitted._replace(stored=Stored.of(rows[0])) if rows else uncommitted]

        return uncommitted._replace(tensor=self._opened(latest, patches, ())[0].tensor)

    def describe(self, name: str) -> Resident | None:
        """As `find`, without the data."""
        return self.describe_all([name]).get(name)

    def describe_all(self, names: Collection[str]) -> dict[str, Resident]:
        return {each.name: each for each in self._described(names)}

    def page(self, after: str, limit: int, prefix: str = "") -> list[Resident]:
        live = "(expires IS NULL OR expires > $4)"
        sql = f"SELECT * FROM tensorops_tensors WHERE {PAGE_OF_NAMES} AND {live} ORDER BY name LIMIT $5"
        return [*map(Resident.of, self.storage.database.query(sql, self.owner, after, prefix, time.time(), limit))]

    def require_room(self, name: str, nbytes: int) -> None:
        """Refuses an upload before it starts."""
        replaced = self.describe(name)
        self.storage.require_room(nbytes - replaced.tensor.nbytes if replaced else nbytes or 1)

    def expire(self) -> None:
        """Deletes the tensors, in every namespace, whose time is up."""

        def delete(write: Write) -> list[Row]:
            rows = write.delete("tensors", "expires <= $1 AND owner = $2", now, namespace)
            write.retire(max((row["version"] for row in rows), default=0))
            return rows

        due = "SELECT DISTINCT owner FROM tensorops_tensors WHERE expires <= $1"
        for (namespace,) in self.storage.database.query(due, now := time.time()):
            for row in self.storage.within(namespace).write(delete, frees=True):
                log.info("expired", extra={"namespace": namespace, "tensor": row["name"]})

    def _described(self, names: Collection[str]) -> list[Resident]:
        rows = self.storage.database.query(named(len(names)), self.owner, time.time(), *names) if names else []
        return [*map(Resident.of, rows)]

    def _opened(
        self, describe: Callable[[], list[Resident]], pending: Sequence[Patch] | None, to_lock: Collection[str]
    ) -> list[Resident]:
        """A version may go while it is opened. Only one that fails again, with the same row, is damaged."""
        failed = None
        with ExitStack() as held:
            for tries in count():
                if tries == _UNLOCKED_TRIES and to_lock:
                    held.enter_context(self.storage.database.holding(self.storage.namespace, (), to_lock))
                opened = []
                try:
                    for resident in describe():
                        opened.append(self._with_data(resident, pending))
                    break
                except Damaged as sign:
                    if resident == failed:
                        raise sign.in_the("resident tensor", resident.name) from sign
                    failed = resident
        return opened

    def _with_data(self, resident: Resident, pending: Sequence[Patch] | None) -> Resident:
        _, version, tensor, _, stored = resident
        assert stored
        with storage_errors():
            content = self.contents.read(stored, version, tensor.nbytes, pending)
        array = np.frombuffer(content, tensor.dtype.numpy).reshape(tensor.shape)
        if tensor.placement.device and tensor.placement.gpu and pending is None:
            mark_as_resident(array, self.storage.blobs.folder / stored.blob, version)
        return resident._replace(tensor=tensor._replace(array=array))
