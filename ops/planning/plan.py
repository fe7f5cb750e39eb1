"""The planner: groups primitives into fused steps, and sizes what they need before anything is allocated."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tensorops.ops.ir.primitives import LEAVES, VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import require_addressable

_SORTS = frozenset({Structural.SORT, Structural.ARGSORT, Structural.TOP_K, Structural.SEARCHSORTED})
_SLOW_PER_ELEMENT = _SORTS | {Structural.SCATTER_ADD}
_SORT_SCRATCH = 16  # bytes for each element of the operand
_BYTES_PER_VALUE = 2048
_SMALLER = "send smaller tensors, or submit a job"


class Instruction(NamedTuple):
    primitive: Elementwise
    dtype: DType
    registers: tuple[int, ...]


class Formula(NamedTuple):
    """A chain of elementwise primitives. Registers number the inputs, then each instruction; the last is the result.

    It holds no size and no constant, so one compiled kernel serves every use of it.
    """

    inputs: tuple[DType, ...]
    instructions: tuple[Instruction, ...]

    @property
    def dtypes(self) -> list[DType]:
        """The dtype in each register."""
        return [*self.inputs, *(instruction.dtype for instruction in self.instructions)]


class Step(NamedTuple):
    """One pass over memory. An elementwise step runs its `formula`; a reduction reduces what its formula gives."""

    result: Value
    operands: tuple[Value, ...]
    formula: Formula | None = None
    frees: tuple[Value, ...] = ()

    @property
    def mapped(self) -> Value:
        """What the formula computes."""
        return self.result.operands[0] if self.result.primitive is Structural.REDUCE else self.result


class Plan(NamedTuple):
    leaves: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    most_bytes: int
    """The most memory that running it can take, beyond its inputs."""
    work: int
    """Roughly how many elementary operations it takes."""
    limits: Limits
    own_bytes: int
    """Roughly the memory that keeping the plan takes."""

    @property
    def uses_a_gpu(self) -> bool:
        return any(step.result.gpu for step in self.steps)


def make_plan(results: Sequence[Value], limits: Limits) -> Plan:
    """Plan the results, each into contiguous memory of its own. Refuses what is over the limits."""
    outputs = tuple(value if _owns_memory(value) else _copy(value) for value in results)
    values = in_dependency_order(outputs)
    leaves = tuple(value for value in values if value.primitive in LEAVES)
    _enforce_each(values, max((leaf.size for leaf in leaves), default=0), limits)
    steps = fuse(outputs, given=set(leaves))
    peak = _peak_bytes(steps)
    limits.enforce("max_result_bytes", peak, "results and intermediates would take {} bytes", _SMALLER)
    masks = [step.operands[0] for step in steps if step.result.primitive is Structural.NONZERO]
    most_bytes = min(peak + sum(8 * mask.rank * mask.size for mask in masks), limits.max_result_bytes)
    own_bytes = sum(_BYTES_PER_VALUE + (value.primitive is Structural.CONSTANT) * value.nbytes for value in values)
    return Plan(leaves, steps, outputs, most_bytes, sum(map(_work, steps)), limits, own_bytes)


def fuse(
    outputs: Sequence[Value],
    given: Container[Value],
    fusable: Callable[[Value], bool] = lambda value: True,
    longest: int | None = None,
) -> tuple[Step, ...]:
    """Steps that compute the outputs from what is given.

    An elementwise value joins the step that uses it, and never reaches memory, when only that step
    uses it, at its own shape and on its own device. So fusing never computes anything twice.
    """
    order = in_dependency_order(outputs, given)
    members: dict[Value, list[Value]] = {}  # by the result of their step, last first
    users: defaultdict[Value, set[Value | None]] = defaultdict(set, {output: {None} for output in outputs})
    for value in reversed(order):
        is_link = isinstance(value.primitive, Elementwise) and fusable(value)
        step = next(iter(users[value])) if is_link and len(users[value]) == 1 else None
        if step is None or len(members[step]) == longest:
            step = value
        members.setdefault(step, []).append(value)
        for operand in value.operands:
            can_join = operand.shape == value.shape if is_link else value.primitive is Structural.REDUCE
            users[operand].add(step if can_join and operand.gpu == value.gpu else None)
    return _with_frees([_step(value, members[value][::-1]) for value in order if value in members], outputs)


def _step(result: Value, members: list[Value]) -> Step:
    if isinstance(result.primitive, Structural) and result.primitive is not Structural.REDUCE:
        return Step(result, result.operands)
    inside = set(members)
    operands = tuple(dict.fromkeys(used for member in members for used in member.operands if used not in inside))
    register = {value: number for number, value in enumerate((*operands, *members))}
    instructions = tuple(
        Instruction(member.primitive, member.dtype, tuple(register[used] for used in member.operands))
        for member in members
        if isinstance(member.primitive, Elementwise)
    )
    return Step(result, operands, Formula(tuple(operand.dtype for operand in operands), instructions))


def _with_frees(steps: list[Step], outputs: Sequence[Value]) -> tuple[Step, ...]:
    needed_later = set(outputs)
    finished = []
    for step in reversed(steps):
        finished.append(step._replace(frees=tuple(set(step.operands) - needed_later)))
        needed_later.update(step.operands)
    return tuple(reversed(finished))


def _copy(value: Value) -> Value:
    return Value(Elementwise.CAST, (value,), value.dtype, value.shape, gpu=value.gpu)


def _under_reshapes(value: Value) -> Value:
    while value.primitive in (Structural.RESHAPE, Structural.GUARD):
        value = value.operands[0]
    return value


def _owns_memory(value: Value) -> bool:
    return _under_reshapes(value).primitive not in LEAVES | VIEWS


def _allocates(value: Value) -> bool:
    if value.primitive is Structural.RESHAPE:  # Only a strided view has to be copied to change its shape.
        return _under_reshapes(value).primitive in VIEWS
    return value.primitive not in VIEWS


def _enforce_each(values: list[Value], largest_input: int, limits: Limits) -> None:
    for value in values:
        limits.enforce("max_rank", value.rank, "a result would have {} axes")
        if value.size > largest_input:
            # Fusion may keep it out of memory, but a few bytes of input must not buy hours of work.
            limits.enforce("max_result_bytes", value.nbytes, "one result alone would take {} bytes", _SMALLER)
        require_addressable(value.shape)


def _peak_bytes(steps: Sequence[Step]) -> int:
    owner: dict[Value, Value] = {}  # A view keeps the memory under it alive.
    holders: defaultdict[Value, int] = defaultdict(int)
    live = peak = 0
    for result, operands, _, frees in steps:
        if _allocates(result):
            owner[result] = result
            live += result.nbytes
        elif operands[0] in owner:
            owner[result] = owner[operands[0]]
        if result in owner:
            holders[owner[result]] += 1
        peak = max(peak, live + (operands[0].size * _SORT_SCRATCH if result.primitive in _SORTS else 0))
        for memory in (owner[value] for value in frees if value in owner):
            holders[memory] -= 1
            live -= 0 if holders[memory] else memory.nbytes
    return peak


def _work(step: Step) -> int:
    result = step.result
    if step.formula is not None:
        return step.mapped.size * max(len(step.formula.instructions), 1)
    if result.primitive is Structural.MATMUL:
        return result.size * max(step.operands[0].shape[-1], 1)
    size = max(value.size for value in (result, *step.operands)) if _allocates(result) else 0
    return size * 32 if result.primitive in _SLOW_PER_ELEMENT else size
