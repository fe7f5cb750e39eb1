"""A group of values on their way to being one kernel. It grows from its result toward its operands."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from tensorops.ops.ir.primitives import ALONG_AXES, EXACT, Elementwise, Structural
from tensorops.ops.ir.transcendentals import definition
from tensorops.ops.ir.value import Value
from tensorops.ops.planning import indexing
from tensorops.ops.planning.indexing import ZERO, Affine, Index, Loop, innermost

LARGEST_GROUP = 80
"""In nodes. It bounds the time that compiling takes, and keeps a CUDA kernel's arguments within their 32,764 bytes."""


@dataclass(eq=False, slots=True)
class Node:
    """An element of a value that a kernel needs. Until it is given `operands`, it stands for a load."""

    group: "Group"
    value: Value
    index: Index
    mask: tuple[Affine, ...] = ()
    """It is needed only where none of these is negative. Elsewhere its index may be out of range."""
    operands: list["Node"] | None = None
    same_as: "Node | None" = None

    @property
    def is_indirect(self) -> bool:
        return any(part.is_indirect for part in self.index)

    def loops(self) -> set[Loop]:
        """Those that it depends on."""
        terms: list[Any] = [term for part in self.index for term, _ in part.terms]
        indirect = [loop for term in terms if type(term) is Node for loop in term.loops()]
        return {*innermost([term for term in terms if type(term) is Loop]), *indirect}

    def other_loops(self) -> list[Loop]:
        own = self.loops()
        return [loop for loop in self.group.loops() if loop not in own]

    def meets_each_element_once(self) -> bool:
        """That is, once in every run through the loops that it depends on."""
        return not (self.mask or self.is_indirect) and count(self.loops()) == self.value.size


def count(loops: set[Loop] | list[Loop]) -> int:
    return prod(loop.size for loop in loops)


@dataclass(eq=False, slots=True)
class Group:
    position: int
    """Its result's place in the order of running."""
    gpu: str | None
    capacity: int
    weight: int = 0
    kept: list[Loop] = field(default_factory=list)
    reduced: list[Loop] = field(default_factory=list)
    stores: list[Node] = field(default_factory=list)

    @property
    def room(self) -> int:
        return self.capacity - self.weight

    def start(self, result: Value) -> Node:
        loops = {axis: Loop(size) for axis, size in enumerate(result.shape) if size != 1}
        self.kept = list(loops.values())
        index = tuple(Affine.of(loops[axis]) if axis in loops else ZERO for axis in range(result.rank))
        self.stores.append(Node(self, result, index))
        return self.stores[0]

    def loops(self) -> list[Loop]:
        return innermost([*self.kept, *self.reduced])

    def runs_once_in(self, node: Node) -> bool:
        """Whether the node is met once in the whole kernel, and so can be stored."""
        return node.meets_each_element_once() and node.other_loops() in ([], innermost(self.reduced))

    def can_compute(self, node: Node) -> bool:
        value = node.value
        if value.gpu != self.gpu or weight(value) > self.room:
            return False
        if value.primitive in ALONG_AXES:
            return self._line_through(node) is not None
        return not (value.primitive in (Structural.CONCAT, Structural.IOTA) and node.is_indirect)

    def compute(self, node: Node) -> list[Node]:
        """Have the kernel compute a node that it would have loaded. Gives the nodes that this takes."""
        value, index = node.value, node.index
        self.weight += weight(value)
        if isinstance(value.primitive, Elementwise):
            if not self.gpu and is_left_to_numpy(value):  # It will run a tile at a time, for which length is no matter.
                self.capacity = sys.maxsize
            indexes = [indexing.under_broadcast(index, operand.shape) for operand in value.operands]
            node.operands = [Node(self, *pair, node.mask) for pair in zip(value.operands, indexes, strict=True)]
        elif value.primitive is Structural.GATHER:
            (x, indices), axis = value.operands, value.params["axis"]
            picked = Node(self, indices, index[axis : axis + indices.rank], node.mask)
            along = ZERO if x.shape[axis] == 1 else Affine.of(picked)
            node.operands = [Node(self, x, (*index[:axis], along, *index[axis + indices.rank :]), node.mask)]
            return [*node.operands, picked]
        elif value.primitive is Structural.CONCAT:
            node.operands = list(self._parts(node))
        elif value.primitive in ALONG_AXES:
            line = self._line_through(node)
            assert line is not None, "can_compute has found it"
            self.reduced, inner = line
            self.kept = [loop for loop in innermost(self.kept) if loop not in innermost(self.reduced)]
            node.operands = [Node(self, value.operands[0], inner)]
        else:
            node.operands = []
        return node.operands

    def _parts(self, node: Node) -> Iterator[Node]:
        """The parts of a concatenation, each masked to its own stretch."""
        axis = node.value.params["axis"]
        along = node.index[axis]
        for part in node.value.operands:
            size = part.shape[axis]
            ends = (along, indexing.weighted_sum([(along, -1)]).shifted(size - 1))
            index = (*node.index[:axis], ZERO if size == 1 else along, *node.index[axis + 1 :])
            yield Node(self, part, index, (*node.mask, *(end for end in ends if end.bounds[0] < 0)))
            along = along.shifted(-size)

    def _line_through(self, node: Node) -> tuple[list[Loop], Index] | None:
        """The loops that would run along a reduction or a scan, and its operand's index. A kernel has one such set."""
        value, index = node.value, list(node.index)
        if not node.meets_each_element_once():
            return None
        if value.primitive is Structural.SCAN:
            terms = index[value.axes[0]].resolved().terms
            loops = [loop for loop in self.loops() if loop in dict(terms)]
            if node.other_loops() or indexing.counter(loops) != Affine(index[value.axes[0]].offset, terms):
                return None
        else:
            loops = node.other_loops() or ([] if self.reduced else [Loop(value.line_length)])
            if count(loops) != value.line_length:
                return None
            sizes = tuple(value.operands[0].shape[axis] for axis in value.axes)
            if (along := indexing.reshaped((indexing.counter(loops),), (value.line_length,), sizes)) is None:
                return None
            for axis, part in zip(value.axes, along, strict=True):
                index[axis] = part
        if self.reduced and innermost(loops) != innermost(self.reduced):
            return None
        return loops, tuple(index)


def is_left_to_numpy(value: Value) -> bool:
    """Whether it is a function of floats that is neither exact nor defined by us. libm's erf is the one exception."""
    is_ours = value.primitive in EXACT or value.primitive is Elementwise.ERF or definition(value.primitive, value.dtype)
    return value.dtype.is_float and not is_ours


def weight(value: Value) -> int:
    """How much of a group's room computing a value takes."""
    if value.primitive is Structural.CONCAT:
        return 3 * len(value.operands)
    return max(len(value.operands), 1) + len(definition(value.primitive, value.dtype)) // 8
