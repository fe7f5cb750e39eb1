"""Which axis of each intermediate is contiguous. That keeps a convolutional net's channels last from layer to layer."""

from collections.abc import Mapping, Sequence

from tensorops.ops.ir.shapes import replaced, row_major
from tensorops.ops.ir.symbolic import hint
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.groups import Element, Group
from tensorops.ops.planning.indexing import Loop, innermost
from tensorops.schemas.tensors import Shape


def strides_of(value: Value, inner: int | None) -> Shape:
    """Row-major, but with this axis moved to the end."""
    if inner is None:
        return row_major(value.shape, value.dtype.itemsize)
    *others, last = row_major((*replaced(value.shape, inner), value.shape[inner]), value.dtype.itemsize)
    return (*others[:inner], last, *others[inner:])


def innermost_axes(steps: Sequence[Step], outputs: Sequence[Value]) -> dict[Value, int | None]:
    """A product's operand suits the product. Any other value follows its kernel's product or largest operand."""
    in_numpy = [step for step in steps if not (step.group or step.is_in_place)]
    chosen: dict[Value, int | None] = dict.fromkeys([*outputs, *(each for step in in_numpy for each in step.operands)])
    for head in (step.group.head for step in steps if step.group and step.group.head):
        a, columns = head.factors[0], head.columns
        is_lanewise = columns and _axis_along(a, columns) is not None
        for loop in [columns] if is_lanewise else innermost(head.inner)[-1:]:
            chosen.setdefault(a.value, _axis_along(a, loop))
    for step in steps:
        if group := step.group:
            loop = group.head.columns if group.head else _contiguous_loop(group, chosen)
            for store in group.stores:
                chosen.setdefault(store.value, _axis_along(store, loop))
        elif step.is_in_place:
            chosen.setdefault(step.results[0], chosen[max(step.operands, key=lambda part: hint(part.size))])
    return chosen


def _contiguous_loop(group: Group, chosen: Mapping[Value, int | None]) -> Loop | None:
    load = max(group.loads.values(), key=lambda each: hint(each.value.size), default=None)
    if load is None or hint(load.value.size) < hint(group.stores[0].value.size):
        return None
    last = max((axis for axis, size in enumerate(load.value.shape) if size != 1), default=None)
    if (axis := last if chosen.get(load.value) is None else chosen[load.value]) is None:
        return None
    factors = dict(load.index[axis].resolved().terms)
    return next((loop for loop in innermost(group.kept) if hint(factors.get(loop)) == 1), None)


def _axis_along(element: Element, loop: Loop | None) -> int | None:
    return next((axis for axis, part in enumerate(element.index) if loop in dict(part.resolved().terms)), None)
