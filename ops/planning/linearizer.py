"""From a finished group to its kernel."""

from collections.abc import Hashable, Sequence
from functools import reduce

from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.groups import Element, Group
from tensorops.ops.planning.indexing import Affine, Index, innermost
from tensorops.ops.planning.kernel import (
    Address,
    Apply,
    Body,
    Instruction,
    Kernel,
    Literal,
    Load,
    Position,
    Reduce,
    Scan,
    Store,
)
from tensorops.schemas.dtypes import DType

_SHIFTS = (Elementwise.LEFT_SHIFT, Elementwise.RIGHT_SHIFT)  # By a count that is in the code, they are much cheaper.


def linearize(group: Group, operands: Sequence[Value]) -> Kernel:
    linearizer, reduced = _Linearizer(group, operands), innermost(group.reduced)
    registers = [linearizer.register(element) for element in group.stores]
    stores = tuple(
        Store(linearizer.address(number, element.index), register, not element.loops().isdisjoint(reduced))
        for number, (element, register) in enumerate(zip(group.stores, registers, strict=True), len(operands))
    )
    if head := group.head:
        for factor in head.factors:
            linearizer.address(operands.index(factor.value), factor.index)
        reduced = innermost(head.inner)
    kept_sizes, reduced_sizes = (tuple(loop.size for loop in each) for each in (innermost(group.kept), reduced))
    return Kernel(
        Body(tuple(linearizer.instructions), stores), kept_sizes, reduced_sizes, tuple(linearizer.addresses), bool(head)
    )


class _Linearizer:
    def __init__(self, group: Group, operands: Sequence[Value]) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.addresses: list[Address] = []
        self._loops = group.loops() + innermost(group.head.inner if group.head else ())
        self._arrays = {operand: number for number, operand in enumerate(operands)}
        self._registers: dict[Element, int] = {}
        self._conditions: dict[Affine, int] = {}
        if group.head:
            product = group.head.product
            address = self.address(len(operands) + len(group.stores), product.index)
            self._registers[product] = self._add(Load(product.value.dtype, address))

    def register(self, element: Element) -> int:
        while element.same_as:
            element = element.same_as
        if element not in self._registers:
            self._registers[element] = (
                self._load(element) if element.operands is None else self._computed(element, element.operands)
            )
        return self._registers[element]

    def address(self, array: int | None, index: Index, indices: Sequence[Hashable] = ()) -> int:
        factors = [dict(part.resolved().terms) for part in index]
        steps, index_steps = (
            tuple(tuple(each.get(term, 0) for each in factors) for term in terms) for terms in (self._loops, indices)
        )
        self.addresses.append(Address(array, tuple(part.offset for part in index), steps, index_steps))
        return len(self.addresses) - 1

    def _add(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def _load(self, element: Element) -> int:
        value = element.value
        picked = {
            term: self.register(term) for part in element.index for term, _ in part.terms if isinstance(term, Element)
        }
        indices = sorted(picked, key=picked.__getitem__)
        is_safe = all(map(Affine.stays_within, element.index, value.shape))
        mask = self._all_hold(element.mask) if element.mask and not is_safe else None
        address = self.address(self._arrays[value], element.index, indices)
        return self._add(Load(value.dtype, address, tuple(picked[term] for term in indices), mask))

    def _computed(self, element: Element, operands: Sequence[Element]) -> int:
        value = element.value
        if (
            value.primitive in _SHIFTS
            and (count := operands[1].value).primitive is Structural.CONSTANT
            and not count.rank
        ):
            return self._applied(value, (self.register(operands[0]), self._literal(count)))
        registers = tuple(map(self.register, operands))
        if isinstance(value.primitive, Elementwise):
            return self._applied(value, registers)
        if value.primitive is Structural.IOTA:
            return self._add(Position(self.address(None, element.index)))
        if value.primitive is Structural.CONCAT:
            return self._chosen(element, operands, registers)
        if value.primitive is Structural.SCAN:
            return self._add(Scan(value.params["how"], value.dtype, (registers[0],)))
        if value.primitive in (Structural.REDUCE, Structural.ARG_REDUCE):
            return self._add(Reduce(value.params["how"], value.dtype, (registers[0],), value.params.get("totals", 1)))
        return registers[0]  # A view or a gather has done its work in its operand's index.

    def _applied(self, value: Value, registers: tuple[int, ...]) -> int:
        return self._add(Apply(Elementwise(value.primitive), value.dtype, registers))

    def _literal(self, scalar: Value) -> int:
        return self._add(Literal.of(scalar))

    def _chosen(self, element: Element, parts: Sequence[Element], registers: Sequence[int]) -> int:
        chosen = registers[0]
        for part, register in zip(parts[1:], registers[1:], strict=True):
            if own := part.mask[len(element.mask) :]:
                chosen = self._add(
                    Apply(Elementwise.SELECT, element.value.dtype, (self._all_hold(own), register, chosen))
                )
            else:
                chosen = register
        return chosen

    def _all_hold(self, mask: Sequence[Affine]) -> int:
        for condition in mask:
            if condition not in self._conditions:
                pair = self._add(Literal(DType.INT64, 0)), self._add(Position(self.address(None, (condition,))))
                self._conditions[condition] = self._add(Apply(Elementwise.LESS_EQUAL, DType.BOOL, pair))
        return reduce(
            lambda *pair: self._add(Apply(Elementwise.BITWISE_AND, DType.BOOL, pair)),
            [self._conditions[condition] for condition in mask],
        )
