"""What an array shares with its views: the node that they are all derived from, which an assignment replaces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from tensorops.array_api.graph import Node
from tensorops.array_api.layouts import ROW_MAJOR, Strides, strides_of
from tensorops.array_api.refusals import catchable
from tensorops.array_api.residents import Handle
from tensorops.array_api.running import compute, cut_if_deep
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.tensors import Tensor


@dataclass(eq=False, frozen=True)
class View:
    parent: "View | None"
    derive: Callable[[Node], Node]
    """From its parent's value to its own."""
    merge: Callable[[Node, Node], Node] | None
    """From its parent's value and its own new one, to its parent's new one. A read-only view has none."""
    strides: Strides


class Pick(NamedTuple):
    """Where a subscript took a view from, and after how many writes to that memory."""

    memory: "Memory"
    parent: View | None
    key: list[Any]
    writes: int


class _Use:
    """Counts among a node's users for as long as it lives."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node
        node.users += 1

    def __del__(self) -> None:
        self.node.users -= 1


class Memory:
    _own: _Use | None = None
    _derived: WeakKeyDictionary[View, _Use] | None = None
    """The views' nodes, until the next write."""
    _possible_aliases: "WeakSet[Memory] | None" = None
    writes = 0
    _last_copy: tuple[object, ...] = ()
    """The parent, the target's and the source's subscripts, and the count of writes with that one."""

    def __init__(self, node: Node) -> None:
        self._own = _Use(node)
        cut_if_deep(node)

    def read(self, view: View | None) -> Node:
        node = self._own.node if self._own else self._borrow()
        if view is None:
            return node
        derived = self._derived or WeakKeyDictionary()
        self._derived = derived if self._own else None
        missing = []
        while view and view not in derived:
            missing.append(view)
            view = view.parent
        node = derived[view].node if view else node
        for view in reversed(missing):
            node = view.derive(node)
            node.strides, derived[view] = view.strides, _Use(node)
        return node

    def write(self, view: View | None, node: Node) -> None:
        """`node` is new, and has the view's dtype and shape."""
        if self._possible_aliases and len(self._possible_aliases) > 1:
            detail = (
                "whether this array shares its memory with another, made by reshape, ravel or einsum, depends on a "
                "layout or a size that is not known; use flatten() or copy() where that one is made"
            )
            raise catchable(InvalidRequest(detail))
        while view:
            if view.merge is None:
                raise catchable(InvalidRequest("this view is read-only; assign to its base, or to a copy"))
            node, view = view.merge(self.read(view.parent), node), view.parent
        self._replace(node)
        self.writes += 1

    def note_copy(self, source: Pick, key: list[Any]) -> None:
        """Refuse the second half of `x[i], x[j] = x[j], x[i]`.

        On views it repeats a row. NumPy's `shuffle` avoids that for its own arrays, and does it to any other.
        """
        is_reverse = self._last_copy == (source.parent, source.key, key, self.writes)
        if is_reverse and source.writes < self.writes and source.key != key:
            remedy = "to swap, write x[[i, j]] = x[[j, i]]; to shuffle, x[rng.permutation(len(x))]"
            raise catchable(InvalidRequest(f"this swap goes through views, and so would repeat a row; {remedy}"))
        self._last_copy = source.parent, key, source.key, self.writes + 1

    def may_alias(self, other: "Memory") -> None:
        """Refuse writes to either while both are in use."""
        other._possible_aliases = self._possible_aliases = self._possible_aliases or WeakSet([self])
        self._possible_aliases.add(other)

    def may_overlap(self, other: "Memory") -> bool:
        return other is self or other in (self._possible_aliases or ())

    def _borrow(self) -> Node:
        """The present value of memory that something else owns."""
        raise NotImplementedError

    def _replace(self, node: Node) -> None:
        node.strides = self._own.node.strides if self._own else ROW_MAJOR
        self._own, self._derived = _Use(node), None
        cut_if_deep(node)


class ResidentMemory(Memory):
    """A resident tensor's, until the first assignment. That changes the array, and never the tensor."""

    def __init__(self, handle: Handle) -> None:
        self._handle: Handle | None = handle

    def _borrow(self) -> Node:
        return cast(Handle, self._handle).leaf()

    def _replace(self, node: Node) -> None:
        self._handle = None
        super()._replace(node)


class SharedMemory(Memory):
    """A NumPy array's. A write goes into it at once, and an op takes the values that it has at that line."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._snapshot = Node(Tensor.of(values), strides=strides_of(values)) if _is_constant(values) else None

    def _borrow(self) -> Node:
        now, last = Tensor.of(self.values), self._snapshot
        if last is None or not (last.form.values is self.values or is_identical(last.form.values, now.values)):
            last = self._snapshot = Node(Tensor.of(now.values.copy()), strides=strides_of(self.values))
        return last

    def _replace(self, node: Node) -> None:
        self.values[...] = compute(node)[0]


def is_identical(first: Values, second: Values) -> bool:
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def _is_constant(values: Any) -> bool:
    """Whether the memory itself is read-only, as that of `bytes` is, or of an array that owns it and is frozen."""
    while isinstance(values, np.ndarray) and values.base is not None:
        values = values.base
    try:
        return not values.flags.writeable if isinstance(values, np.ndarray) else memoryview(values).readonly
    except TypeError:
        return False
