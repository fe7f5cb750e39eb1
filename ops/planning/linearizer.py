"""From a finished group to its kernel."""

from collections.abc import Hashable, Sequence
from functools import reduce

from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.transcendentals import definition
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.groups import Group, Node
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


def linearize(group: Group, operands: Sequence[Value]) -> Kernel:
    linearizer, reduced = _Linearizer(group, operands), innermost(group.reduced)
    registers = [linearizer.register(node) for node in group.stores]
    stores = tuple(
        Store(linearizer.address(number, node.index), register, not node.loops().isdisjoint(reduced))
        for number, (node, register) in enumerate(zip(group.stores, registers, strict=True), len(operands))
    )
    kept_sizes, reduced_sizes = (tuple(loop.size for loop in innermost(each)) for each in (group.kept, group.reduced))
    return Kernel(Body(tuple(linearizer.instructions), stores), kept_sizes, reduced_sizes, tuple(linearizer.addresses))


class _Linearizer:
    def __init__(self, group: Group, operands: Sequence[Value]) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.addresses: list[Address] = []
        self._loops = group.loops()
        self._arrays = {operand: number for number, operand in enumerate(operands)}
        self._registers: dict[Node, int] = {}
        self._conditions: dict[Affine, int] = {}

    def register(self, node: Node) -> int:
        while node.same_as:
            node = node.same_as
        if node not in self._registers:
            self._registers[node] = self._load(node) if node.operands is None else self._computed(node, node.operands)
        return self._registers[node]

    def address(self, array: int | None, index: Index, indices: Sequence[Hashable] = ()) -> int:
        factors = [dict(part.resolved().terms) for part in index]
        steps, index_steps = (
            tuple(tuple(each.get(term, 0) for each in factors) for term in terms) for terms in (self._loops, indices)
        )
        self.addresses.append(Address(array, tuple(part.offset for part in index), steps, index_steps))
        return len(self.addresses) - 1

    def _add(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def _load(self, node: Node) -> int:
        value = node.value
        picked = {term: self.register(term) for part in node.index for term, _ in part.terms if isinstance(term, Node)}
        indices = sorted(picked, key=picked.__getitem__)
        is_safe = all(map(Affine.stays_within, node.index, value.shape))
        mask = self._all_hold(node.mask) if node.mask and not is_safe else None
        address = self.address(self._arrays[value], node.index, indices)
        return self._add(Load(value.dtype, address, tuple(picked[term] for term in indices), mask))

    def _computed(self, node: Node, operands: Sequence[Node]) -> int:
        value, registers = node.value, tuple(map(self.register, operands))
        if isinstance(value.primitive, Elementwise):
            return self._applied(value, registers)
        if value.primitive is Structural.IOTA:
            return self._add(Position(self.address(None, node.index)))
        if value.primitive is Structural.CONCAT:
            return self._chosen(node, operands, registers)
        if value.primitive is Structural.SCAN:
            return self._add(Scan(value.params["how"], value.dtype, (registers[0],)))
        if value.primitive in (Structural.REDUCE, Structural.ARG_REDUCE):
            return self._add(Reduce(value.params["how"], value.dtype, (registers[0],), value.params.get("totals", 1)))
        return registers[0]  # A view or a gather has done its work in its operand's index.

    def _applied(self, value: Value, registers: tuple[int, ...]) -> int:
        if not (steps := definition(value.primitive, value.dtype)):
            return self._add(Apply(Elementwise(value.primitive), value.dtype, registers))
        inner = {steps[0]: registers[0]}
        for step in steps[1:]:
            if step.primitive is Structural.CONSTANT:
                inner[step] = self._add(Literal(step.dtype, int(step.params["array"].view(f"u{step.dtype.itemsize}"))))
            else:
                inner[step] = self._applied(step, tuple(inner[operand] for operand in step.operands))
        return inner[steps[-1]]

    def _chosen(self, node: Node, parts: Sequence[Node], registers: Sequence[int]) -> int:
        chosen = registers[0]
        for part, register in zip(parts[1:], registers[1:], strict=True):
            if own := part.mask[len(node.mask) :]:
                chosen = self._add(Apply(Elementwise.SELECT, node.value.dtype, (self._all_hold(own), register, chosen)))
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
