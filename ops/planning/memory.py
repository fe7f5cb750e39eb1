"""Where each kernel's results lie: in an output, or at an offset in the one arena that a call allocates."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tensorops.ops.ir.primitives import TRAITS, Structural
from tensorops.ops.ir.shapes import round_up, row_major
from tensorops.ops.ir.symbolic import hint, largest
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.layouts import innermost_axes, strides_of
from tensorops.schemas.tensors import Shape

ALIGNMENT = 64
_MOST_GAPS = 64  # that are looked at for one buffer


class Place(NamedTuple):
    output: Value | None
    """Whose memory it is in. Without one, it is in the arena."""
    offset: int
    strides: Shape


class Memory(NamedTuple):
    places: Mapping[Value, Place]
    """The results of other steps are arrays that NumPy allocates."""
    arena_bytes: int
    total_bytes: int


def lay_out(steps: Sequence[Step], outputs: Sequence[Value]) -> Memory:
    # Each placed value lies within a buffer: the result of a kernel, or a concatenation that kernels write into.
    inner, within = innermost_axes(steps, outputs), dict[Value, tuple[Value, int, Shape]]()
    for step in reversed(steps):
        for value in step.results if step.is_in_place or (step.group and not step.group.is_left_to_numpy) else ():
            within.setdefault(value, (value, 0, strides_of(value, inner.get(value))))
        for value in step.results if step.is_in_place else ():
            buffer, offset, strides = within[value]
            for part in step.operands:
                within[part] = buffer, offset, strides
                offset += part.shape[value.axes[0]] * strides[value.axes[0]]

    owner, first, last = {value: place[0] for value, place in within.items()}, dict[Value, int](), dict[Value, int]()
    for turn, step in enumerate(steps):
        result = step.results[0]
        if step.is_view and step.operands[0] in owner:
            owner[result] = buffer = owner[step.operands[0]]
            if result.primitive is Structural.RESHAPE and result.size and step.operands[0] in within:
                within[result] = buffer, 0, row_major(result.shape, result.dtype.itemsize)
        for buffer in (owner[value] for value in (*step.operands, *step.results) if value in owner):
            first.setdefault(buffer, turn)
            last[buffer] = turn

    output_of = {owner[output]: output for output in outputs if output in within}
    offsets = _offsets({buffer: (first[buffer], last[buffer]) for buffer in first if buffer not in output_of})
    places = {
        value: Place(output_of.get(buffer), offsets.get(buffer, 0) + offset, strides)
        for value, (buffer, offset, strides) in within.items()
    }
    arena_bytes = largest(offset + round_up(buffer.nbytes, ALIGNMENT) for buffer, offset in offsets.items())
    others = peak_bytes(steps, {result for step in steps for result in step.results} - places.keys())
    return Memory(places, arena_bytes, arena_bytes + sum(output.nbytes for output in output_of) + others)


def _offsets(lifetimes: Mapping[Value, tuple[int, int]]) -> dict[Value, int]:
    """First fit, for this call's sizes. With other sizes the buffers keep their order, so they still never overlap."""
    live: list[Value] = []
    spans: dict[Value, range] = {}
    below: defaultdict[Value, list[Value]] = defaultdict(list)
    for buffer, (first, _) in lifetimes.items():
        near, size = (
            [each for each in live[-_MOST_GAPS:] if lifetimes[each][1] >= first],
            hint(round_up(buffer.nbytes, ALIGNMENT)),
        )
        far = live[:-_MOST_GAPS]
        for lower, upper in pairwise([far[-1] if far else None, *near, None]):
            start = spans[lower].stop if lower else 0
            if upper is None or start + size <= spans[upper].start:
                break
        near.insert(near.index(upper) if upper else len(near), buffer)
        live[-_MOST_GAPS:], spans[buffer] = near, range(start, start + size)
        below[buffer] += [lower] if lower else []
        if upper:
            below[upper].append(buffer)
    offsets: dict[Value, int] = {}
    for buffer in sorted(spans, key=lambda each: spans[each].start):
        offsets[buffer] = largest(offsets[lower] + round_up(lower.nbytes, ALIGNMENT) for lower in below[buffer])
    return offsets


def peak_bytes(steps: Sequence[Step], counted: Container[Value] | None = None) -> int:
    """The most that some results, or all, take at one time, if each is freed after its last use."""

    def levels() -> Iterator[int]:
        owner: dict[Value, Value] = {}  # A view keeps the memory under it alive.
        holders: defaultdict[Value, int] = defaultdict(int)
        live = 0
        for step in steps:
            for result in (each for each in step.results if counted is None or each in counted):
                if not step.is_view:
                    owner[result] = result
                    live += result.nbytes
                elif step.operands[0] in owner:
                    owner[result] = owner[step.operands[0]]
                if result in owner:
                    holders[owner[result]] += 1
            scratch = TRAITS[step.results[0].primitive].scratch
            yield live + (scratch and scratch * step.operands[0].size)
            for memory in (owner[value] for value in step.frees if value in owner):
                holders[memory] -= 1
                live -= 0 if holders[memory] else memory.nbytes

    return largest(levels())
