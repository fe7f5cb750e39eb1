"""Computing one box of a value from boxes of its operands, so that a tensor larger than memory can go by in pieces."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from math import lcm, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.along import TakenAlong, take_along, taken_along
from tensorops.ops.ir.primitives import LEAVES, TRAITS, Elementwise, Structural
from tensorops.ops.ir.shapes import matching_axes
from tensorops.ops.ir.value import Value, constant, in_dependency_order, place
from tensorops.schemas.tensors import Shape

Box: TypeAlias = tuple[range, ...]
"""Consecutive positions on each axis."""


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The box as a NumPy index into the whole tensor, or into a larger box of it."""
    origins = [0] * len(box) if within is None else [span.start for span in within]
    return tuple(slice(span.start - origin, span.stop - origin) for span, origin in zip(box, origins, strict=True))


class Cut(NamedTuple):
    values: list[Value]
    reads: list[tuple[Value, Box]]
    """The boxes of given values that are needed."""
    inputs: list[Value]
    """What stands for each of those. Its name is its position here."""
    uncut: set[Structural]
    """Primitives that had to be computed whole for the sake of a part."""


def cut(values: Sequence[Value], box: Box, given: Container[Value]) -> Cut:
    """The same box of each value, in terms of boxes of the given ones."""
    return cut_each([(value, box) for value in values], given)


def cut_each(boxes: Sequence[tuple[Value, Box]], given: Container[Value]) -> Cut:
    """A box of each value, in terms of boxes of the given ones."""
    order = in_dependency_order([value for value, _ in boxes], given)
    # In the order of asking, so that tiles which differ only in where they lie give equal graphs, and share a plan.
    wanted: defaultdict[Value, dict[Box, None]] = defaultdict(dict)
    for value, box in boxes:
        wanted[value][box] = None
    recipes: dict[tuple[Value, Box], _Recipe] = {}
    for value in reversed(order):
        asked = list(wanted[value])
        if hull := _hull(asked):
            for part in (part for part in asked if part != hull):
                recipes[value, part] = _Recipe([(value, hull)], partial(_narrow, box=part, held=hull))
        for part in [hull] if hull else asked:
            recipes[value, part] = _recipe(value, part, given)
            for operand, needed in recipes[value, part].needs:
                wanted[operand][needed] = None

    reads = [(value, part) for value, parts in wanted.items() if value in given for part in parts]
    built = {
        (value, part): Value(Structural.INPUT, (), value.dtype, shape_of(part), {"name": number})
        for number, (value, part) in enumerate(reads)
    }
    inputs = list(built.values())
    for key, recipe in reversed(recipes.items()):
        parts = [built[need] for need in recipe.needs]
        built[key] = recipe.build(*parts)
        place([built[key]], key[0].gpu, parts)
    uncut = {Structural(value.primitive) for (value, _), recipe in recipes.items() if recipe.is_uncut}
    return Cut([built[key] for key in boxes], reads, inputs, uncut)


def _hull(boxes: Sequence[Box]) -> Box | None:
    """The one box around several, if computing it costs no more than computing each."""
    if len(boxes) < 2 or not all(sizes := [prod(shape_of(box)) for box in boxes]):
        return None
    hull = tuple(
        range(min(span.start for span in spans), max(span.stop for span in spans)) for spans in zip(*boxes, strict=True)
    )
    return hull if prod(shape_of(hull)) <= sum(sizes) else None


class _Recipe(NamedTuple):
    needs: list[tuple[Value, Box]]
    build: Callable[..., Value]
    is_uncut: bool = False


def _recipe(value: Value, box: Box, given: Container[Value]) -> _Recipe:
    primitive, operands, shape = value.primitive, value.operands, shape_of(box)

    def rebuilt(*parts: Value) -> Value:
        return Value(primitive, parts, value.dtype, shape, value.params, value.gpu)

    if 0 in shape:
        return _Recipe([], lambda: constant(np.empty(shape, value.dtype.numpy), value.dtype))
    if isinstance(primitive, Elementwise):
        return _Recipe([(operand, _under_broadcast(box, operand.shape)) for operand in operands], rebuilt)
    if primitive is Structural.BROADCAST:
        return _Recipe([(operands[0], _under_broadcast(box, operands[0].shape))], lambda x: prim.broadcast_to(x, shape))
    if primitive is Structural.GUARD:
        return _Recipe([(operands[0], box), (operands[1], ())], rebuilt)
    if primitive is Structural.TRANSPOSE:
        axes = value.params["axes"]
        return _Recipe([(operands[0], tuple(box[axes.index(axis)] for axis in range(value.rank)))], rebuilt)
    if primitive is Structural.IOTA:
        return _Recipe([], lambda: prim.iota(shape[0]) + box[0].start)
    if primitive is Structural.SLICE:
        return _slice(value, box)
    if primitive is Structural.CONCAT:
        return _concat(value, box)
    if primitive is Structural.RESHAPE:
        return _reshape(value, box)
    if primitive is Structural.WINDOWS:
        return _windows(value, box)
    if primitive is Structural.MATMUL:
        return _Recipe(factors_of(value, box, range(operands[0].shape[-1])), rebuilt, True)
    if primitive is Structural.SEARCHSORTED:
        return _Recipe([(operands[0], whole(operands[0].shape)), (operands[1], box)], rebuilt, True)
    if primitive is Structural.DESCEND:
        x, roots, *tables = operands
        needs = [(x, (box[1], range(x.shape[1]))), (roots, box[:1]), *((each, whole(each.shape)) for each in tables)]
        return _Recipe(needs, rebuilt)
    if primitive is Structural.SCATTER:
        return _scatter(value, box)
    if taken := taken_along(value, given):
        return _taken_along(taken, box)
    if primitive is Structural.GATHER:
        (x, indices), axis = operands, value.params["axis"]
        stop = axis + indices.rank
        return _Recipe(
            [(x, (*box[:axis], range(x.shape[axis]), *box[stop:])), (indices, box[axis:stop])], rebuilt, True
        )
    if TRAITS[primitive].takes_whole_lines:
        needed, made = (
            tuple(range(size) if axis in value.axes else box[axis] for axis, size in enumerate(each.shape))
            for each in (operands[0], value)
        )
        return _Recipe(
            [(operands[0], needed)],
            lambda x: _narrow(replace(value, operands=(x,), shape=shape_of(made)), box, made),
            made != box or primitive is Structural.SORT,
        )
    return _Recipe(
        [(operand, whole(operand.shape)) for operand in operands],
        lambda *parts: _narrow(replace(value, operands=parts), box, whole(value.shape)),
        primitive not in LEAVES,
    )


def factors_of(product: Value, box: Box, inner: range) -> list[tuple[Value, Box]]:
    """The boxes of its two operands that give one box of a matrix product, summed over a span of the inner axis."""
    a, b = product.operands
    rows, columns = (*box[:-1], inner), (*box[:-2], inner, box[-1])
    return [(a, _under_broadcast(rows, a.shape)), (b, _under_broadcast(columns, b.shape))]


def _under_broadcast(box: Box, shape: Shape) -> Box:
    return tuple(
        range(1) if size == 1 else span for span, size in zip(box[len(box) - len(shape) :], shape, strict=True)
    )


def _narrow(x: Value, box: Box, held: Box) -> Value:
    """From `x`, which holds one box, a smaller one."""
    for axis, (part, size) in enumerate(zip(index_of(box, held), x.shape, strict=True)):
        x = x if part == slice(0, size) else prim.slice_axis(x, axis, part)
    return x


def _slice(value: Value, box: Box) -> _Recipe:
    (x,), (*before, index, _) = value.operands, value.params["key"]
    axis = len(before)
    picked = range(x.shape[axis])[index]
    if isinstance(picked, int):
        return _Recipe(
            [(x, (*box[:axis], range(picked, picked + 1), *box[axis:]))], lambda part: prim.slice_axis(part, axis, 0)
        )
    picked = picked[box[axis].start : box[axis].stop]
    covering = range(min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1)
    return _Recipe(
        [(x, (*box[:axis], covering, *box[axis + 1 :]))],
        lambda part: prim.slice_axis(part, axis, slice(None, None, picked.step)),
    )


def _windows(value: Value, box: Box) -> _Recipe:
    (x,), windows = value.operands, value.params["windows"]
    covered = {each.axis: range(box[each.axis].start * each.step, each.reach(box[each.axis].stop)) for each in windows}
    needed = tuple(covered.get(axis, box[axis]) for axis in range(x.rank))
    made = (*box[: x.rank], *whole(value.shape[x.rank :]))
    return _Recipe([(x, needed)], lambda part: _narrow(prim.windows(part, windows), box, made))


def _taken_along(taken: TakenAlong, box: Box) -> _Recipe:
    x, along, axis, extent = taken
    others = _under_broadcast(box, extent)
    lines = (*others[:axis], range(x.shape[axis]), *others[axis + 1 :])
    needs = [(x, lines), (along, _under_broadcast(box, along.shape))]
    return _Recipe(needs, lambda part, picks: take_along(part, picks, axis), True)


def _scatter(value: Value, box: Box) -> _Recipe:
    (x, indices, updates), axis = value.operands, value.params["axis"]
    made = (*box[:axis], range(x.shape[axis]), *box[axis + 1 :])
    needs = [(x, made), (indices, whole(indices.shape))]
    needs.append((updates, (*box[:axis], *whole(indices.shape), *box[axis + 1 :])))
    return _Recipe(needs, lambda *parts: _narrow(replace(value, operands=parts, shape=shape_of(made)), box, made), True)


def _concat(value: Value, box: Box) -> _Recipe:
    axis, start, needs = value.params["axis"], 0, []
    for part in value.operands:
        span = range(max(box[axis].start - start, 0), min(box[axis].stop - start, part.shape[axis]))
        needs += [(part, (*box[:axis], span, *box[axis + 1 :]))] if span else []
        start += part.shape[axis]
    return _Recipe(needs, lambda *parts: prim.concat(parts, axis) if len(parts) > 1 else parts[0])


def _reshape(value: Value, box: Box) -> _Recipe:
    """Of each run of axes that the reshape merges or splits, the first can be cut. The others are taken whole."""
    (x,) = value.operands
    needed, made = list(whole(x.shape)), list(whole(value.shape))
    for (source, *inner_sources), (target, *inner_targets) in matching_axes(x.shape, value.shape):
        before, after = prod(x.shape[axis] for axis in inner_sources), prod(value.shape[axis] for axis in inner_targets)
        unit = lcm(before, after)
        start, stop = box[target].start * after // unit * unit, -(-box[target].stop * after // unit) * unit
        needed[source], made[target] = range(start // before, stop // before), range(start // after, stop // after)
    held = tuple(made)
    return _Recipe(
        [(x, tuple(needed))], lambda part: _narrow(prim.reshape(part, shape_of(held)), box, held), held != box
    )
