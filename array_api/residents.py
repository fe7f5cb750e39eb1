"""Which version of a resident tensor an array stands for.

Each use of a handle makes a leaf that has no version yet. The leaf gets one for good when it is first read, or when a
client is seen to write the name. The service refuses a ref to a version that is gone, so no leaf has two values.
"""

import threading
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from typing import Any, cast
from weakref import WeakSet, WeakValueDictionary

from tensorops.array_api.graph import LOCK, Node, Resident, Service
from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import placement_of
from tensorops.schemas.tensors import Tensor

NO_VERSION = 0
"""One that no tensor has, for a leaf that was read at a version that we do not know."""

is_tracing = ContextVar("is_tracing", default=False)


class Readers:
    """What reads one name in this process, at any address: two addresses may lead to one service."""

    def __init__(self) -> None:
        self.versions: dict[Hashable, int] = {}
        """The latest that was seen at each address."""
        self.leaves: WeakSet[Node] = WeakSet()
        self.handles: WeakSet[Handle] = WeakSet()


_readers: WeakValueDictionary[str, Readers] = WeakValueDictionary()


def readers_of(name: str) -> Readers:
    with LOCK:
        return _readers.setdefault(name, Readers())


class Handle:
    """A name's latest value, until `store_array` replaces that."""

    def __init__(self, service: Service, name: str, form: Tensor, version: int) -> None:
        self.service, self.name, self.form, self.readers = service, name, form, readers_of(name)
        self.old: Node | None = None
        self.replaced_at: Hashable = None
        with LOCK:
            self.readers.versions[service._address] = version
            self.readers.handles.add(self)

    def leaf(self) -> Node:
        if self.old:
            return self.old
        source = Resident(self.name, None, self.readers, threading.get_ident())
        leaf = Node(self.form, source, service=self.service, is_traced=is_tracing.get())
        with LOCK:
            self.readers.leaves.add(leaf)
        return leaf


def form_of(entry: Mapping[str, Any]) -> Tensor:
    # A tensor that was given no device is described as being on the CPU, and goes with operands on any.
    placement = placement_of(None if entry["device"] == "cpu" else entry["device"], entry.get("tile_set"))
    return Tensor(DType(entry["dtype"]), tuple(entry["shape"]), placement)


def latest_seen(leaf: Node) -> int:
    """The latest version of a leaf's tensor that this process has seen."""
    readers: Readers = cast(Resident, leaf.source).readers
    return readers.versions[cast(Service, leaf.service)._address]


def version_of(leaf: Node) -> int | None:
    """The version that a leaf has, or would get now. Data has none."""
    if not isinstance(leaf.source, Resident):
        return None
    return latest_seen(leaf) if leaf.source.version is None else leaf.source.version


def leaves_of(name: str) -> list[tuple[Node, Resident]]:
    with LOCK:
        sources = [(leaf, leaf.source) for leaf in readers_of(name).leaves if not leaf.is_traced]
        return [(leaf, source) for leaf, source in sources if isinstance(source, Resident) and source.name == name]


def note_write(address: Hashable, name: str, version: int | None) -> None:
    """After a put, a patch or the like: handles follow it, and what this thread built before it does not.

    What another thread is building is neither before nor after, and would be refused at random.
    """
    with LOCK:
        if (readers := _readers.get(name)) is None:
            return
        for leaf, source in leaves_of(name):
            if source.thread == threading.get_ident():
                source.version = version_of(leaf)
        for handle in readers.handles:
            if handle.service._address == address != handle.replaced_at:  # That store may have gone elsewhere.
                handle.old = None
        if version is not None:
            readers.versions[address] = version


def note_store(address: Hashable, name: str, version: int) -> Readers:
    """After `store_array`: no array that exists follows it."""
    with LOCK:
        readers = readers_of(name)
        for handle in readers.handles:
            if not handle.old or handle.service._address == address:
                handle.old, handle.replaced_at = handle.leaf(), address
        for leaf, source in leaves_of(name):
            source.version = version_of(leaf)
        readers.versions[address] = version
        return readers
