"""Deciding which values reach memory. The rest are computed where they are used, inside a kernel's loops.

Values are visited from the results back, so that all of a value's uses are known when its turn comes.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import ALONG_AXES, EXACT, LEAVES, VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning import indexing
from tensorops.ops.planning.groups import LARGEST_GROUP, Group, Node, count, weight
from tensorops.ops.planning.kernel import Kernel
from tensorops.ops.planning.linearizer import linearize
from tensorops.schemas.tensors import UNKNOWN

_IN_KERNELS = VIEWS | ALONG_AXES | {Structural.IOTA, Structural.CONCAT, Structural.GATHER, *Elementwise}
_CHEAP = EXACT - {Elementwise.DIVIDE, Elementwise.SQRT} | {Structural.IOTA, Structural.GATHER, Structural.CONCAT}
_MOST_PARTS = 4  # of a concatenation in a kernel, which computes every part at every position
_FEW_LINES = 8
_LONGEST_SERIAL_LINE, _LONGEST_VECTOR_LINE = 2**12, 2**20


@dataclass(eq=False, slots=True)
class Step:
    """One pass over memory: a kernel with one result or several, or else one primitive that no kernel can hold."""

    results: tuple[Value, ...]
    operands: tuple[Value, ...]
    group: Group | None = None
    frees: tuple[Value, ...] = ()
    """What no later step needs."""

    @property
    def is_view(self) -> bool:
        return self.group is None and self.results[0].primitive in VIEWS

    @property
    def size(self) -> int:
        """How many positions a kernel's loops go through."""
        return count(self.group.loops()) if self.group else self.results[0].size

    def kernel(self) -> Kernel:
        assert self.group is not None
        return linearize(self.group, self.operands)

    def signature(self) -> Hashable:
        """Equal for steps that compute the same function of their operands, as those of a model's layers do."""
        numbers = {operand: number for number, operand in enumerate(self.operands)}
        parts: list[Hashable] = [(each.dtype, each.shape) for each in self.operands]
        for value in self.values():
            numbers[value] = len(parts)
            used = [numbers[operand] for operand in value.operands]
            parts.append((value.primitive, value.dtype, value.shape, repr(value.params), *used))
        # A kernel may read both a view and, past it, what is under it. The values above do not show that.
        is_plain = not any(each.primitive in VIEWS and _under_views(each, numbers) for each in self.operands)
        return (*parts, *[numbers[result] for result in self.results]) if is_plain else self

    def values(self) -> list[Value]:
        """What it computes, operands first."""
        return in_dependency_order(self.results, set(self.operands)) if self.group else list(self.results)


def fuse(order: Sequence[Value], outputs: Sequence[Value], capacity: int = LARGEST_GROUP) -> list[Step]:
    """Steps that leave each output in contiguous memory. `order` has every value, operands first."""
    fusion = _Fusion(order, outputs, capacity)
    for position in reversed(range(len(order))):
        checkpoint()
        fusion.visit(order[position], position)
    steps = fusion.steps[::-1]
    for step in steps:
        if step.group:
            step.results = tuple(node.value for node in step.group.stores)
            step.operands = tuple(reversed(fusion.loaded[step.group]))
    return steps


class _Fusion:
    def __init__(self, order: Sequence[Value], outputs: Sequence[Value], capacity: int) -> None:
        self._capacity = capacity
        self.steps: list[Step] = []
        self.loaded: defaultdict[Group, dict[Value, None]] = defaultdict(dict)
        self._uses: defaultdict[Value, list[Node]] = defaultdict(list)
        self._needed_at = dict.fromkeys(outputs, len(order))
        """For what has to be in memory whatever the kernels do: the first position that reads it."""
        self._contiguous = set(outputs)
        self._lines = _line_lengths(order)

    def visit(self, value: Value, position: int) -> None:
        uses = _distinct(self._uses.pop(value, []))
        if value.primitive in LEAVES:
            self._load(uses)
        elif not _fits_a_kernel(value):
            self._alone(value, position, uses)
        elif value.primitive in VIEWS:
            self._view(value, position, uses)
        elif value not in self._needed_at and self._is_worth_inlining(value, uses):
            for node in uses:
                self._compute(node)
        elif host := self._host(value, uses):
            host.group.stores.append(host)
            self._compute(host)
            self._load([node for node in uses if node is not host])
        elif value.primitive is Structural.CONCAT and len(value.operands) > _MOST_PARTS:
            self._alone(value, position, uses)
        else:
            self._compute(root := self._start(value, position, uses))
            if _is_long_line(value):
                root.group.capacity = root.group.weight + 1  # for a cast

    def _view(self, view: Value, position: int, uses: list[Node]) -> None:
        if view in self._contiguous and view.primitive is not Structural.RESHAPE:
            root = self._start(view, position, uses)
            uses = root.operands = [Node(root.group, view, root.index)]
            self._needed_at.pop(view)
        elif view in self._contiguous:  # Its operand will be in memory too, so the uses lose nothing by reading that.
            self._alone(view, position, uses)
            return
        if any(window.span > window.step for window in view.params.get("windows", ())):
            self._needed_at[view.operands[0]] = position  # Windows that overlap would compute elements again.
        stuck = []
        for node in uses:
            if (index := indexing.under_view(view, node.index)) is None:
                stuck.append(node)
            else:
                node.value, node.index = view.operands[0], index
                self._uses[node.value].append(node)
        if stuck or view in self._needed_at:
            self._alone(view, position, stuck)

    def _alone(self, value: Value, position: int, uses: list[Node]) -> None:
        self._load(uses)
        self.steps.append(Step((value,), value.operands))
        self._needed_at.update(dict.fromkeys(value.operands, position))
        if value.primitive is Structural.RESHAPE and _fits_a_kernel(value):  # A strided view cannot be reshaped.
            self._contiguous.update(value.operands)

    def _start(self, value: Value, position: int, uses: list[Node]) -> Node:
        self._load(uses)
        group = Group(position, value.gpu, self._capacity)
        self.steps.append(Step((), (), group))
        return group.start(value)

    def _load(self, nodes: list[Node]) -> None:
        for node in nodes:
            self.loaded[node.group][node.value] = None

    def _compute(self, node: Node) -> None:
        for needed in node.group.compute(node):
            self._uses[needed.value].append(needed)

    def _is_worth_inlining(self, value: Value, uses: list[Node]) -> bool:
        """Nothing is computed twice, unless that costs less than a trip through memory."""
        if value.primitive in ALONG_AXES:
            return len(uses) == 1 and _may_join(uses[0])
        computed = sum(min(count(node.loops()), value.size) if node.mask else count(node.loops()) for node in uses)
        is_widening = value.primitive is Elementwise.CAST and value.nbytes >= value.operands[0].nbytes
        return (
            (computed <= value.size or is_widening or value.primitive is Structural.IOTA)
            and all(_may_join(node) and not self._repeats_costly_work(node) for node in uses)
            and all(
                sum(other.group is node.group for other in uses) * weight(value) <= node.group.room for node in uses
            )
        )

    def _repeats_costly_work(self, node: Node) -> bool:
        """A kernel computes a scalar only once, and what depends on its kept axes alone only once for each line."""
        value = node.value
        if value.primitive in _CHEAP or value.size == 1 or not (others := node.other_loops()):
            return False
        if node.group.reduced:
            return others != indexing.innermost(node.group.reduced)
        return count(others) != self._lines.get(value)

    def _host(self, value: Value, uses: list[Node]) -> Node | None:
        """A use whose kernel can store the value on its way, before anything else needs it."""
        if not uses:
            return None
        first, *later = sorted(uses, key=lambda node: node.group.position)
        others = [self._needed_at.get(value), *(node.group.position for node in later[:1])]
        is_first = all(position is None or first.group.position < position for position in others)
        if not (is_first and first.group.room > weight(value) and first.group.runs_once_in(first) and _may_join(first)):
            return None
        first.group.weight += 1
        return first


def _under_views(view: Value, values: Container[Value]) -> bool:
    """Whether any of these values is what a view, or a view of views, is of."""
    while view.primitive in VIEWS:
        if (view := view.operands[0]) in values:
            return True
    return False


def _distinct(nodes: list[Node]) -> list[Node]:
    if len(nodes) < 2:
        return nodes
    found: dict[Hashable, Node] = {}
    for node in nodes:
        key = (node.group, len(node.mask), *(part.resolved() for part in (*node.index, *node.mask)))
        if found.setdefault(key, node) is not node:
            node.same_as = found[key]
    return list(found.values())


def _fits_a_kernel(value: Value) -> bool:
    shapes = (value.shape, *(operand.shape for operand in value.operands))
    return value.primitive in _IN_KERNELS and not any(0 in shape or UNKNOWN in shape for shape in shapes)


def _may_join(node: Node) -> bool:
    value = node.value
    has_many_parts = value.primitive is Structural.CONCAT and len(value.operands) > _MOST_PARTS
    return not has_many_parts and not _is_long_line(value) and node.group.can_compute(node)


def _is_long_line(value: Value) -> bool:
    """Whether one thread has to go a long way, so that other work is better done in a kernel of its own."""
    if value.primitive not in ALONG_AXES or value.operands[0].size >= _FEW_LINES * value.line_length:
        return False
    is_serial = value.primitive is Structural.SCAN or value.params["how"] == "multiply"
    return value.line_length > (_LONGEST_SERIAL_LINE if is_serial else _LONGEST_VECTOR_LINE)


def _line_lengths(order: Sequence[Value]) -> dict[Value, int]:
    """For each value that is made of a reduction's results, element for element, the length of that one's lines."""
    lengths: dict[Value, int] = {}
    for value in order:
        if value.primitive in (Structural.REDUCE, Structural.ARG_REDUCE):
            lengths[value] = value.line_length
        elif isinstance(value.primitive, Elementwise) or value.primitive is Structural.RESHAPE:
            for operand in value.operands:
                if operand in lengths and operand.size == value.size:
                    lengths[value] = lengths[operand]
    return lengths
