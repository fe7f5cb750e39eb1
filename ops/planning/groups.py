"""A group of values on their way to being one kernel. It grows from its result toward its operands."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from tensorops.ops.ir.functions import step_count
from tensorops.ops.ir.primitives import ALONG_AXES, Elementwise, Structural
from tensorops.ops.ir.symbolic import equal, never_negative, same
from tensorops.ops.ir.value import Value
from tensorops.ops.planning import indexing
from tensorops.ops.planning.indexing import ZERO, Affine, Index, Loop, innermost
from tensorops.ops.planning.products import column_axis

LARGEST_GROUP = 80
"""In elements. It bounds the time to compile, and keeps a CUDA kernel's arguments within their 32,764 bytes."""


@dataclass(eq=False, slots=True)
class Element:
    """An element of a value that a kernel needs. Until it is given `operands`, it stands for a load."""

    group: "Group"
    value: Value
    index: Index
    mask: tuple[Affine, ...] = ()
    """It is needed only where none of these is negative. Elsewhere its index may be out of range."""
    operands: list["Element"] | None = None
    same_as: "Element | None" = None
    is_factor: bool = False
    """Whether the group's product reads it, which it can do only from memory."""

    @property
    def is_indirect(self) -> bool:
        return any(part.is_indirect for part in self.index)

    def loops(self) -> set[Loop]:
        """Those that it depends on."""
        terms: list[Any] = [term for part in self.index for term, _ in part.terms]
        indirect = [loop for term in terms if type(term) is Element for loop in term.loops()]
        return {*innermost([term for term in terms if type(term) is Loop]), *indirect}

    def other_loops(self) -> list[Loop]:
        own = self.loops()
        return [loop for loop in self.group.loops() if loop not in own]

    def meets_each_element_once(self) -> bool:
        """That is, once in every run through the loops that it depends on."""
        return not (self.mask or self.is_indirect) and equal(count(self.loops()), self.value.size)


def count(loops: set[Loop] | list[Loop]) -> int:
    return prod(loop.size for loop in loops)


class Head(NamedTuple):
    """The matrix product that a group starts from. The rest of the group is its epilogue."""

    product: Element
    factors: tuple[Element, Element]
    inner: list[Loop]
    """The loops that it sums over."""
    columns: Loop | None


@dataclass(eq=False, slots=True)
class Group:
    position: int
    """Its result's place in the order of running."""
    gpu: str | None
    capacity: int
    weight: int = 0
    kept: list[Loop] = field(default_factory=list)
    reduced: list[Loop] = field(default_factory=list)
    stores: list[Element] = field(default_factory=list)
    loads: dict[Value, Element] = field(default_factory=dict)
    """One element of each value that it reads."""
    head: Head | None = None

    @property
    def is_left_to_numpy(self) -> bool:
        return self.capacity == sys.maxsize

    @property
    def room(self) -> int:
        return self.capacity - self.weight

    def start(self, result: Value) -> Element:
        loops = {axis: Loop(size) for axis, size in enumerate(result.shape) if size != 1}
        self.kept = list(loops.values())
        index = tuple(Affine.of(loops[axis]) if axis in loops else ZERO for axis in range(result.rank))
        self.stores.append(Element(self, result, index))
        return self.stores[0]

    def loops(self) -> list[Loop]:
        return innermost([*self.kept, *self.reduced])

    def runs_once_in(self, element: Element) -> bool:
        """Whether the element is met once in the whole kernel, and so can be stored."""
        return element.meets_each_element_once() and element.other_loops() in ([], innermost(self.reduced))

    def can_compute(self, element: Element) -> bool:
        value = element.value
        if value.gpu != self.gpu or element.is_factor or weight(value) > self.room:
            return False
        if value.primitive is Structural.MATMUL:
            is_free = not (self.head or self.reduced or self.is_left_to_numpy or element.other_loops())
            terms = element.index[column_axis(value)].resolved().terms
            return is_free and element.meets_each_element_once() and _is_one_loop(terms, value)
        if value.primitive in ALONG_AXES:
            return not self.head and self._line_through(element) is not None
        return not (value.primitive in (Structural.CONCAT, Structural.IOTA) and element.is_indirect)

    def compute(self, element: Element) -> list[Element]:
        """Have the kernel compute an element that it would have loaded. Gives the elements that this takes."""
        value, index = element.value, element.index
        self.weight += weight(value)
        if isinstance(value.primitive, Elementwise):
            indexes = [indexing.under_broadcast(index, operand.shape) for operand in value.operands]
            element.operands = [
                Element(self, *pair, element.mask) for pair in zip(value.operands, indexes, strict=True)
            ]
        elif value.primitive is Structural.GATHER:
            (x, indices), axis = value.operands, value.params["axis"]
            picked = Element(self, indices, index[axis : axis + indices.rank], element.mask)
            along = ZERO if x.shape[axis] == 1 else Affine.of(picked)
            element.operands = [Element(self, x, (*index[:axis], along, *index[axis + indices.rank :]), element.mask)]
            return [*element.operands, picked]
        elif value.primitive is Structural.CONCAT:
            element.operands = list(self._parts(element))
        elif value.primitive is Structural.MATMUL:
            self.head = _head(element)
            element.operands = list(self.head.factors)
        elif value.primitive in ALONG_AXES:
            line = self._line_through(element)
            assert line is not None, "can_compute has found it"
            self.reduced, inner = line
            self.kept = [loop for loop in innermost(self.kept) if loop not in innermost(self.reduced)]
            element.operands = [Element(self, value.operands[0], inner)]
        else:
            element.operands = []
        return element.operands

    def _parts(self, element: Element) -> Iterator[Element]:
        """The parts of a concatenation, each masked to its own stretch."""
        axis = element.value.params["axis"]
        along = element.index[axis]
        for part in element.value.operands:
            size = part.shape[axis]
            ends = (along, indexing.weighted_sum([(along, -1)]).shifted(size - 1))
            index = (*element.index[:axis], ZERO if size == 1 else along, *element.index[axis + 1 :])
            own = (end for end in ends if not never_negative(end.bounds[0]))
            yield Element(self, part, index, (*element.mask, *own))
            along = along.shifted(-size)

    def _line_through(self, element: Element) -> tuple[list[Loop], Index] | None:
        """The loops that would run along a reduction or a scan, and its operand's index. A kernel has one such set."""
        value, index = element.value, list(element.index)
        if not element.meets_each_element_once():
            return None
        if value.primitive is Structural.SCAN:
            terms = index[value.axes[0]].resolved().terms
            loops = [loop for loop in self.loops() if loop in dict(terms)]
            if element.other_loops() or indexing.counter(loops) != Affine(index[value.axes[0]].offset, terms):
                return None
        else:
            loops = element.other_loops() or ([] if self.reduced else [Loop(value.line_length)])
            if not equal(count(loops), value.line_length):
                return None
            sizes = tuple(value.operands[0].shape[axis] for axis in value.axes)
            if (along := indexing.reshaped((indexing.counter(loops),), (value.line_length,), sizes)) is None:
                return None
            for axis, part in zip(value.axes, along, strict=True):
                index[axis] = part
        if self.reduced and innermost(loops) != innermost(self.reduced):
            return None
        return loops, tuple(index)


def _is_one_loop(terms: frozenset[tuple[Any, int]], product: Value) -> bool:
    """Whether one loop runs forward through all of a product's columns."""
    sizes = tuple((loop.size, factor) for loop, factor in terms)
    return not terms or same(sizes, ((product.shape[column_axis(product)], 1),))


def _head(product: Element) -> Head:
    (a, b), (*batch, row, column) = product.value.operands, product.index
    inner = [Loop(a.shape[-1])] if a.shape[-1] != 1 else []
    indexes = (*batch, row, indexing.counter(inner)), (*batch, indexing.counter(inner), column)
    left, right = (
        Element(product.group, factor, indexing.under_broadcast(index, factor.shape), is_factor=True)
        for factor, index in zip((a, b), indexes, strict=True)
    )
    columns: Any = next(iter(dict(product.index[column_axis(product.value)].resolved().terms)), None)
    if columns:
        columns.may_split = False  # Packed weights are not affine in parts of it.
    return Head(product, (left, right), inner, columns)


def weight(value: Value) -> int:
    """How much of a group's room computing a value takes."""
    if value.primitive is Structural.CONCAT:
        return 3 * len(value.operands)
    return max(len(value.operands), 1) + step_count(value.primitive, value.dtype) // 8
