"""Snapshot isolation: reading several resident tensors as of one moment.

A request's refs are found one by one as it is parsed. Each is read when it appears, and at the end all are checked
together. If any has changed, the request is parsed again, on all of them read at once.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from tensorops.schemas.errors import TensorOpsError
from tensorops.service.store.tensors.residents import Resident, required

Value = TypeVar("Value")
Find: TypeAlias = Callable[[str], Resident | None]


class Readable(Protocol):
    def find(self, name: str) -> Resident | None: ...

    def find_all(self, names: Collection[str]) -> dict[str, Resident | None]: ...

    def describe_all(self, names: Collection[str]) -> dict[str, Resident]: ...


class Snapshot:
    """The tensors that one reader has read. Reading a name again gives the same version."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self.seen: dict[str, Resident | None] = {}

    def find(self, name: str) -> Resident | None:
        if name not in self.seen:
            self.seen[name] = self._find(name)
        return self.seen[name]

    def get(self, name: str) -> Resident:
        return required(name, self.find(name))


class SnapshotResult(NamedTuple, Generic[Value]):
    """A value, and the resident tensors that it was made from."""

    value: Value
    seen: Mapping[str, Resident | None] = {}
    make: Callable[[Snapshot], Value] | None = None

    def is_current(self, describe: Find) -> bool:
        return _is_current(self.seen, describe)

    def remade(self, find: Find) -> Value:
        """Makes the value again, from other versions of those tensors."""
        return self.make(Snapshot(find)) if self.make else self.value


def with_snapshot(tensors: Readable, make: Callable[[Snapshot], Value]) -> SnapshotResult[Value]:
    """Make a value from tensors that were all current at one moment. `make` may be called more than once."""
    together: dict[str, Resident | None] = {}
    while True:
        snapshot = Snapshot(tensors.find)
        snapshot.seen.update(together)
        try:
            value = make(snapshot)
        except TensorOpsError:  # A refusal must not come of a mix of moments either.
            if _is_consistent(tensors, snapshot.seen, len(together)):
                raise
        else:
            if not snapshot.seen:
                return SnapshotResult(value)  # without `make`, which holds on to the decoded request
            if _is_consistent(tensors, snapshot.seen, len(together)):
                return SnapshotResult(value, snapshot.seen, make)
        together = tensors.find_all(snapshot.seen)


def _is_consistent(tensors: Readable, seen: Mapping[str, Resident | None], read_together: int) -> bool:
    return len(seen) <= max(read_together, 1) or _is_current(seen, tensors.describe_all(seen).get)


def _is_current(seen: Mapping[str, Resident | None], describe: Find) -> bool:
    """Whether none has changed. Comparing versions is enough, since a name never has the same one twice."""
    return all(_version(describe(name)) == _version(resident) for name, resident in seen.items())


def _version(resident: Resident | None) -> int | None:
    return None if resident is None else resident.version
