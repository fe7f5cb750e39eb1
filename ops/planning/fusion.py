"""Deciding which values reach memory. The rest are computed where they are used, inside a kernel's loops.

Values are visited from the results back, so that all of a value's uses are known when its turn comes.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.functions import FUNCTIONS
from tensorops.ops.ir.primitives import ALONG_AXES, TRAITS, VIEWS, Category, Elementwise, Structural
from tensorops.ops.ir.symbolic import hint, same, typical
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning import indexing
from tensorops.ops.planning.groups import LARGEST_GROUP, Element, Group, count, weight
from tensorops.ops.planning.kernel import Kernel
from tensorops.ops.planning.linearizer import linearize
from tensorops.schemas.tensors import UNKNOWN

_COSTLY = {*FUNCTIONS, Elementwise.DIVIDE, Elementwise.FMOD, Elementwise.SQRT}
_MOST_PARTS = 4  # of a concatenation in a kernel, which computes every part at every position
_FEW_LINES = 8
_LONGEST_SERIAL_LINE, _LONGEST_VECTOR_LINE = 2**12, 2**20


@dataclass(eq=False)
class Step:
    """One pass over memory: a kernel with one result or several, or else one primitive that no kernel can hold."""

    results: tuple[Value, ...]
    operands: tuple[Value, ...]
    group: Group | None = None
    frees: tuple[Value, ...] = ()
    """What no later step needs."""
    is_in_place: bool = False
    """Whether it is a concatenation whose parts nothing else reads, so that they can be written where they belong."""

    @property
    def is_view(self) -> bool:
        return self.group is None and self.results[0].primitive in VIEWS

    @property
    def size(self) -> int:
        """How many positions a kernel's loops go through."""
        return count(self.group.loops()) if self.group else self.results[0].size

    @cached_property
    def nodes(self) -> list[str]:
        """Those that it does some of the work of."""
        return [*dict.fromkeys(value.node for value in self.values() if value.node)]

    def kernel(self) -> Kernel:
        assert self.group is not None
        return linearize(self.group, self.operands)

    def values(self) -> list[Value]:
        """What it computes, operands first."""
        return in_dependency_order(self.results, set(self.operands)) if self.group else list(self.results)


def fuse(
    order: Sequence[Value], outputs: Sequence[Value], leaves: Container[Value], capacity: int = LARGEST_GROUP
) -> list[Step]:
    """Steps that leave each output in contiguous memory. `order` has every value, operands first."""
    fusion = _Fusion(order, outputs, leaves, capacity)
    for position in reversed(range(len(order))):
        check_cancelled()
        fusion.visit(order[position], position)
    steps = fusion.steps[::-1]
    for step in steps:
        if step.group:
            step.results = tuple(element.value for element in step.group.stores)
            step.operands = tuple(reversed(step.group.loads))
    return steps


class _Fusion:
    def __init__(
        self, order: Sequence[Value], outputs: Sequence[Value], leaves: Container[Value], capacity: int
    ) -> None:
        self._leaves, self._capacity = leaves, capacity
        self.steps: list[Step] = []
        self._uses: defaultdict[Value, list[Element]] = defaultdict(list)
        self._needed_at = dict.fromkeys(outputs, len(order))
        """For what has to be in memory whatever the kernels do: the first position that reads it."""
        self._contiguous = set(outputs)
        self._lines = _line_lengths(order)
        self._readers = Counter([*outputs, *(operand for value in order for operand in value.operands)])
        self._padded: set[Value] = set()
        """What is written in place if it is a concatenation, even though no product reads it."""

    def visit(self, value: Value, position: int) -> None:
        uses = _distinct(self._uses.pop(value, []))
        if value in self._leaves:
            self._load(uses)
        elif not _fits_a_kernel(value):
            self._alone(value, position, uses)
        elif value.primitive in VIEWS:
            self._view(value, position, uses)
        elif value.primitive is Structural.CONCAT and (value in self._padded or any(use.is_factor for use in uses)):
            self._in_place(value, position, uses)
        elif value not in self._needed_at and self._is_worth_inlining(value, uses):
            for element in uses:
                self._compute(element)
        elif host := self._host(value, uses):
            host.group.stores.append(host)
            self._compute(host)
            self._load([element for element in uses if element is not host])
        elif value.primitive is Structural.CONCAT and len(value.operands) > _MOST_PARTS:
            self._alone(value, position, uses)
        else:
            self._compute(root := self._start(value, position, uses))
            if _is_long_line(value):
                root.group.capacity = root.group.weight + 1  # for a cast

    def _in_place(self, value: Value, position: int, uses: list[Element]) -> None:
        """Each part gets a kernel that writes it into the whole. So padding costs a convolution no extra pass."""
        self._load(uses)
        self.steps.append(step := Step((value,), (), is_in_place=True))
        for part in value.operands:
            if part.primitive is Structural.CONCAT and self._readers[part] == 1 and part not in self._leaves:
                self._padded.add(part)
                step.operands += (part,)
            else:
                step.operands += (copy := Value(Elementwise.CAST, (part,), part.dtype, part.shape),)
                self._compute(self._start(copy, position, []))

    def _view(self, view: Value, position: int, uses: list[Element]) -> None:
        if view in self._contiguous and view.primitive is not Structural.RESHAPE:
            root = self._start(view, position, uses)
            uses = root.operands = [Element(root.group, view, root.index)]
            self._needed_at.pop(view)
        elif view in self._contiguous:  # Its operand will be in memory too, so the uses lose nothing by reading that.
            self._alone(view, position, uses)
            return
        if any(window.span > window.step for window in view.params.get("windows", ())):
            base = view  # Windows that overlap would compute its elements again.
            while base.primitive in VIEWS and base not in self._leaves:
                (base,) = base.operands
            self._needed_at[base] = position
            self._padded.update([] if base.gpu else [base])
        stuck = []
        for element in uses:
            if (index := indexing.under_view(view, element.index)) is None:
                stuck.append(element)
            else:
                element.value, element.index = view.operands[0], index
                self._uses[element.value].append(element)
        if stuck or view in self._needed_at:
            self._alone(view, position, stuck)

    def _alone(self, value: Value, position: int, uses: list[Element]) -> None:
        self._load(uses)
        self.steps.append(Step((value,), value.operands))
        self._needed_at.update(dict.fromkeys(value.operands, position))
        if value.primitive is Structural.RESHAPE and _fits_a_kernel(value):  # A strided view cannot be reshaped.
            self._contiguous.update(value.operands)

    def _start(self, value: Value, position: int, uses: list[Element]) -> Element:
        self._load(uses)
        group = Group(position, value.gpu, self._capacity)
        self.steps.append(Step((), (), group))
        return group.start(value)

    def _load(self, elements: list[Element]) -> None:
        for element in elements:
            element.group.loads.setdefault(element.value, element)

    def _compute(self, element: Element) -> None:
        for needed in element.group.compute(element):
            self._uses[needed.value].append(needed)

    def _is_worth_inlining(self, value: Value, uses: list[Element]) -> bool:
        """Nothing is computed twice, unless that costs less than a trip through memory."""
        if TRAITS[value.primitive].category is not Category.POINTWISE:
            return len(uses) == 1 and _may_join(uses[0])
        size, counts = hint(value.size), [hint(count(use.loops())) for use in uses]
        computed = sum(min(each, size) if use.mask else each for use, each in zip(uses, counts, strict=True))
        is_widening = value.primitive is Elementwise.CAST and value.dtype.itemsize >= value.operands[0].dtype.itemsize
        return (
            (computed <= size or is_widening or value.primitive is Structural.IOTA)
            and all(_may_join(element) and not self._repeats_costly_work(element) for element in uses)
            and all(
                sum(other.group is element.group for other in uses) * weight(value) <= element.group.room
                for element in uses
            )
        )

    def _repeats_costly_work(self, element: Element) -> bool:
        """A kernel computes a scalar only once, and what depends on its kept axes alone only once for each line."""
        value = element.value
        if value.primitive not in _COSTLY or value.size == 1 or not (others := element.other_loops()):
            return False
        if element.group.reduced:
            return others != indexing.innermost(element.group.reduced)
        return not same(count(others), self._lines.get(value))

    def _host(self, value: Value, uses: list[Element]) -> Element | None:
        """A use whose kernel can store the value on its way, before anything else needs it."""
        if not uses:
            return None
        first, *later = sorted(uses, key=lambda element: element.group.position)
        others = [self._needed_at.get(value), *(element.group.position for element in later[:1])]
        is_first = all(position is None or first.group.position < position for position in others)
        if not (is_first and first.group.room > weight(value) and first.group.runs_once_in(first) and _may_join(first)):
            return None
        first.group.weight += 1
        return first


def _distinct(elements: list[Element]) -> list[Element]:
    if len(elements) < 2:
        return elements
    found: dict[Hashable, Element] = {}
    for element in elements:
        key = (
            element.group,
            element.is_factor and element,
            len(element.mask),
            *(part.resolved() for part in (*element.index, *element.mask)),
        )
        if found.setdefault(key, element) is not element:
            element.same_as = found[key]
    return list(found.values())


def _fits_a_kernel(value: Value) -> bool:
    shapes = (value.shape, *(operand.shape for operand in value.operands))
    category = TRAITS[value.primitive].category
    is_fused = category is not Category.OPAQUE and not (category is Category.CONTRACTION and value.gpu)
    return is_fused and not any(0 in shape or UNKNOWN in shape for shape in shapes)


def _may_join(element: Element) -> bool:
    value = element.value
    has_many_parts = value.primitive is Structural.CONCAT and len(value.operands) > _MOST_PARTS
    return not has_many_parts and not _is_long_line(value) and element.group.can_compute(element)


def _is_long_line(value: Value) -> bool:
    """Whether one thread has to go a long way, so that other work is better done in a kernel of its own."""
    if value.primitive not in ALONG_AXES or typical(value.operands[0].size // value.line_length) >= _FEW_LINES:
        return False
    is_serial = value.primitive is Structural.SCAN or value.params["how"] == "multiply"
    return typical(value.line_length) > (_LONGEST_SERIAL_LINE if is_serial else _LONGEST_VECTOR_LINE)


def _line_lengths(order: Sequence[Value]) -> dict[Value, int]:
    """For each value that is made of a reduction's results, element for element, the length of that one's lines."""
    lengths: dict[Value, int] = {}
    for value in order:
        if value.primitive in (Structural.REDUCE, Structural.ARG_REDUCE):
            lengths[value] = value.line_length
        elif isinstance(value.primitive, Elementwise) or value.primitive is Structural.RESHAPE:
            for operand in value.operands:
                if operand in lengths and same(operand.size, value.size):
                    lengths[value] = lengths[operand]
    return lengths
