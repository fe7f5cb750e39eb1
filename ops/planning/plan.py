"""The planner: simplifies a graph, fuses it into steps, and sizes what they need before anything is allocated."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorops.ops.ir.primitives import LEAVES, Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.fusion import Step, fuse
from tensorops.ops.planning.simplifier import simplify
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN, require_addressable

_SORTS = frozenset({Structural.SORT, Structural.ARGSORT, Structural.TOP_K, Structural.SEARCHSORTED})
_SLOW_PER_ELEMENT = _SORTS | {Structural.SCATTER}
_SORT_SCRATCH = 16  # bytes for each element of the operand
_PER_OVERLAP = 64  # operations, for one pair of boxes
_BYTES_PER_VALUE = 2048
_SMALLER = "send smaller tensors, or submit a job"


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
        return any(step.results[0].gpu for step in self.steps)


def make_plan(results: Sequence[Value], limits: Limits) -> Plan:
    """Plan the results, each into contiguous memory of its own. Refuses what is over the limits."""
    _enforce_each(values := in_dependency_order(results), limits)
    checks, results = simplify(values, results)
    outputs = tuple(_in_memory_of_their_own(results))
    values = in_dependency_order([*checks, *outputs])
    steps = fuse(values, [*checks, *outputs])
    peak = _peak_bytes(_with_frees(steps, outputs))
    if peak > limits.max_result_bytes and not any(value.gpu for value in values):
        # A chain too long to compile can still run a tile at a time, with nothing in memory between its parts.
        steps = fuse(values, [*checks, *outputs], capacity=sys.maxsize)
        peak = _peak_bytes(_with_frees(steps, outputs))
    limits.enforce("max_result_bytes", peak, "results and intermediates would take {} bytes", _SMALLER)
    masks = [step.operands[0] for step in steps if step.results[0].primitive is Structural.NONZERO]
    most_bytes = min(peak + sum(8 * mask.rank * mask.size for mask in masks), limits.max_result_bytes)
    own_bytes = sum(_BYTES_PER_VALUE + (value.primitive is Structural.CONSTANT) * value.nbytes for value in values)
    leaves = tuple(value for value in values if value.primitive in LEAVES)
    return Plan(leaves, tuple(steps), outputs, most_bytes, sum(map(work_of, steps)), limits, own_bytes)


def work_of(step: Step) -> int:
    result = step.results[0]
    if step.group:
        return step.size * max(step.group.weight // 2, 1)
    if result.primitive in (Structural.MATMUL, Structural.CORRELATE):
        return result.size * max(step.operands[0].shape[-1], 1)
    if result.primitive is Structural.SUPPRESS:
        return result.size * _PER_OVERLAP * int(min(result.params["most"], result.shape[-1]))
    size = 0 if step.is_view else max(value.size for value in (result, *step.operands))
    return size * 32 if result.primitive in _SLOW_PER_ELEMENT else size


def _in_memory_of_their_own(results: Sequence[Value]) -> Iterator[Value]:
    """Each result, or a copy of it if its memory is an input's, a constant's or an earlier result's."""
    taken: set[Value] = set()
    for result in results:
        owner = result
        while owner.primitive is Structural.RESHAPE:
            owner = owner.operands[0]
        is_loose_view = owner.primitive is Structural.SLICE and UNKNOWN in owner.shape
        if owner.primitive in LEAVES or owner in taken or is_loose_view or not result.size:
            yield Value(Elementwise.CAST, (result,), result.dtype, result.shape, gpu=result.gpu)
        else:
            taken.add(owner)
            yield result


def _with_frees(steps: list[Step], outputs: Sequence[Value]) -> list[Step]:
    needed_later = set(outputs)
    for step in reversed(steps):
        step.frees = tuple(set(step.operands) - needed_later)
        needed_later.update(step.operands)
    return steps


def _enforce_each(values: list[Value], limits: Limits) -> None:
    largest_input = max((value.size for value in values if value.primitive in LEAVES), default=0)
    for value in values:
        if value.rank > limits.max_rank:
            limits.enforce("max_rank", value.rank, "a result would have {} axes")
        if value.size > largest_input:
            # Fusion may keep it out of memory, but a few bytes of input must not buy hours of work.
            limits.enforce("max_result_bytes", value.nbytes, "one result alone would take {} bytes", _SMALLER)
        require_addressable(value.shape)


def _peak_bytes(steps: Sequence[Step]) -> int:
    owner: dict[Value, Value] = {}  # A view keeps the memory under it alive.
    holders: defaultdict[Value, int] = defaultdict(int)
    live = peak = 0
    for step in steps:
        for result in step.results:
            if not step.is_view:
                owner[result] = result
                live += result.nbytes
            elif step.operands[0] in owner:
                owner[result] = owner[step.operands[0]]
            if result in owner:
                holders[owner[result]] += 1
        peak = max(peak, live + (step.operands[0].size * _SORT_SCRATCH if step.results[0].primitive in _SORTS else 0))
        for memory in (owner[value] for value in step.frees if value in owner):
            holders[memory] -= 1
            live -= 0 if holders[memory] else memory.nbytes
    return peak
