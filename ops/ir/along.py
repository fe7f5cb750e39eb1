"""Indexing along one axis, which is a gather from the flattened tensor: how to build it, and how to recognise it."""

from collections.abc import Container
from math import prod
from typing import NamedTuple

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value
from tensorops.schemas.tensors import Shape


def positions(shape: Shape, axis: int) -> Value:
    """Each element's position along one axis, ready to broadcast to the shape."""
    return prim.reshape(prim.iota(shape[axis]), [shape[axis], *[1] * (len(shape) - axis - 1)])


def flat_positions(shape: Shape, along: Value, axis: int, extent: Shape) -> Value:
    """Row-major positions in `shape`: `along` on one axis, and on the others every position within `extent`."""
    flat = along * prod(shape[axis + 1 :])
    for other in range(len(shape)):
        if other != axis:
            flat = flat + positions(extent, other) * prod(shape[other + 1 :])
    return flat


def take_along(x: Value, along: Value, axis: int, extent: Shape | None = None) -> Value:
    """NumPy's `take_along_axis`, for int64 indices known to be in range."""
    return prim.gather(prim.reshape(x, [x.size]), flat_positions(x.shape, along, axis, extent or x.shape), 0)


class TakenAlong(NamedTuple):
    x: Value
    along: Value
    axis: int
    extent: Shape


def taken_along(value: Value, given: Container[Value] = ()) -> TakenAlong | None:
    """The arguments of the `take_along` that made this value, if one did and they do not lie behind a given value."""
    if value.primitive is not Structural.GATHER or value.operands[0].rank != 1:
        return None
    x, flat = value.operands
    is_flattened = x.primitive is Structural.RESHAPE and flat.primitive is Elementwise.ADD and x not in given
    x = x.operands[0] if is_flattened else x
    extent, others = list(x.shape), set(range(x.rank))
    while len(others) > 1 and flat.primitive is Elementwise.ADD and flat not in given:
        flat, term = flat.operands
        if not term.operands or (other := x.rank - term.rank) not in others:
            return None
        counted = term.operands[0]
        iota = counted.operands[0] if counted.primitive is Structural.RESHAPE else counted
        if iota.primitive is not Structural.IOTA or counted.shape[:1] != iota.shape or not _is_strided(term, x, other):
            return None
        extent[other] = iota.size
        others.remove(other)
    if len(others) != 1 or value.rank != x.rank or flat in given or not _is_strided(flat, x, axis := others.pop()):
        return None
    return TakenAlong(x, flat.operands[0], axis, tuple(extent))


def _is_strided(term: Value, x: Value, axis: int) -> bool:
    """Whether it is something times the row-major stride of an axis."""
    if term.primitive is not Elementwise.MULTIPLY:
        return False
    factor = term.operands[1]
    is_number = factor.primitive is Structural.CONSTANT and not factor.rank
    return is_number and int(factor.params["array"]) == prod(x.shape[axis + 1 :])
