"""The planner: simplifies a graph, fuses it into steps, and sizes what they need before anything is allocated."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorops.ops.ir.loops import Loop
from tensorops.ops.ir.primitives import LEAVES, TRAITS, Elementwise, Structural
from tensorops.ops.ir.symbolic import largest
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.fusion import Step, fuse
from tensorops.ops.planning.memory import Memory, lay_out, peak_bytes
from tensorops.ops.planning.products import im2col_views, terms_of
from tensorops.ops.planning.simplifier import simplify
from tensorops.ops.planning.weights import prepared_values
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN, require_addressable

_BYTES_PER_VALUE = 2048
_SMALL_WINDOW = 9  # elements; reading each this often is never much work
_ANY_LOOP = 2**24  # operations, where nobody can tell
_SMALLER = "send smaller tensors, or submit a job"


class Plan(NamedTuple):
    leaves: tuple[Value, ...]
    """What no step computes: inputs, constants, sizes, and what follows from a program's weights alone."""
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    memory: Memory | None
    """There is none if it runs on a GPU, or keeps to the limit only by freeing each result after its last use."""
    most_bytes: int
    """The most memory that running it can take, beyond its inputs."""
    work: int
    """Roughly how many elementary operations it takes."""
    limits: Limits
    own_bytes: int
    """Roughly the memory that keeping the plan takes."""
    weight_bytes: int
    """What it also keeps alive, and shares with its program."""

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in self.leaves if leaf.primitive is Structural.INPUT]

    @property
    def uses_a_gpu(self) -> bool:
        return any(step.results[0].gpu for step in self.steps)


def make_plan(results: Sequence[Value], limits: Limits, *, has_weights: bool = False) -> Plan:
    """Plan the results, each into contiguous memory of its own. Refuses what is over the limits.

    With `has_weights` the constants are a program's: it keeps them, and whatever is computed from them alone.
    """
    _enforce_each(values := in_dependency_order(results), limits)
    checks, results = simplify(values, results)
    outputs = tuple(_in_memory_of_their_own(results))
    values = in_dependency_order(wanted := [*checks, *outputs])
    uses_a_gpu = any(value.gpu for value in values)
    prepared = prepared_values(values, wanted) if has_weights and not uses_a_gpu else {}
    values = in_dependency_order(wanted, prepared) if prepared else values
    used = dict.fromkeys(each for value in values for each in (*value.operands, value))
    leaves = dict.fromkeys(value for value in used if value in prepared or value.primitive in LEAVES)

    steps = _with_frees(fuse(list(used), wanted, leaves), outputs)
    if (peak := peak_bytes(steps)) > limits.max_result_bytes and not uses_a_gpu:
        # A chain too long to compile can still run a tile at a time, with nothing in memory between its parts.
        steps = _with_frees(fuse(list(used), wanted, leaves, capacity=sys.maxsize), outputs)
        peak = peak_bytes(steps)
    limits.enforce("max_result_bytes", peak, "results and intermediates would take {} bytes", _SMALLER)
    memory = None if uses_a_gpu else lay_out(steps, outputs)
    memory = memory if memory and memory.total_bytes <= limits.max_result_bytes else None
    masks = [step.operands[0] for step in steps if step.results[0].primitive is Structural.NONZERO]
    most_bytes = largest([peak, memory.total_bytes if memory else 0])
    if masks:
        most_bytes = min(most_bytes + sum(8 * mask.rank * mask.size for mask in masks), limits.max_result_bytes)
    constant_bytes = sum(
        leaf.nbytes for leaf in leaves if leaf.primitive is Structural.CONSTANT and "weight" not in leaf.params
    )
    weight_bytes = sum(prepared.values()) + sum(leaf.nbytes for leaf in leaves if "weight" in leaf.params)
    own_bytes, work = _BYTES_PER_VALUE * len(used) + constant_bytes, sum(map(work_of, steps))
    for whole in (step.results[0] for step in steps if step.results[0].primitive is Structural.LOOP):
        loop, most = whole.params["loop"], whole.params["most"]
        body = plan_body(loop, limits, has_weights)
        is_open = not body or any(UNKNOWN in each.shape for each in loop.results)
        most_bytes = limits.max_result_bytes if is_open or not body else most_bytes + 2 * body.most_bytes
        work += body.work * most if body and most != UNKNOWN and not loop.has_condition else _ANY_LOOP
        own_bytes += body.own_bytes if body else _BYTES_PER_VALUE * 1024
    return Plan(tuple(leaves), tuple(steps), outputs, memory, most_bytes, work, limits, own_bytes, weight_bytes)


def plan_body(loop: Loop, limits: Limits, has_weights: bool) -> Plan | None:
    """`None` for one that is planned as it runs. It is planned once, so the first caller's `has_weights` holds."""
    if Plan not in loop.kept:
        loop.kept[Plan] = None if callable(loop.body) else make_plan(loop.body, limits, has_weights=has_weights)
    return loop.kept[Plan]  # type: ignore[no-any-return]


def work_of(step: Step) -> int:
    result = step.results[0]
    if step.group:
        start, stop = terms_of(step.group.head.product.value) if step.group.head else (0, 0)
        return step.size * (stop - start + max(step.group.weight // 2, 1))
    if result.primitive is Structural.MATMUL:
        return result.size * max(step.operands[0].shape[-1], 1)
    work = 0 if step.is_in_place else TRAITS[result.primitive].work
    if result.primitive is Structural.SUPPRESS:
        return result.size * work * int(min(result.params["most"], result.shape[-1]))
    return work * largest(value.size for value in (result, *step.operands))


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
    """Fusion may keep a value out of memory, but a few bytes of input must not buy hours of work."""
    im2col, largest_input = im2col_views(values), largest(value.size for value in values if value.primitive in LEAVES)
    for value in values:
        if value.rank > limits.max_rank:
            limits.enforce("max_rank", value.rank, "a result would have {} axes")
        allowed = limits.max_result_bytes * (_SMALL_WINDOW if value.primitive is Structural.WINDOWS else 1)
        if value not in im2col and value.nbytes > allowed and value.size > largest_input:
            limits.enforce("max_result_bytes", value.nbytes, "one result alone would take {} bytes", _SMALLER)
        require_addressable(value.shape)
