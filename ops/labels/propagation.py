"""Follows dimension names and coordinates through the primitives, and refuses operands that do not line up."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from math import prod
from typing import NamedTuple, TypeAlias

from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs.graph import Name
from tensorops.ops.ir.along import taken_along
from tensorops.ops.ir.primitives import VIEWS, Elementwise, Structural
from tensorops.ops.ir.shapes import Window, matching_axes
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.labels.axes import Axis, concatenated
from tensorops.ops.labels.dims import TRANSPOSE, Dim, Dims, Factor, axes_of, broadcast, changed, meet, size_of, unnamed
from tensorops.ops.labels.times import Measure, measure_of
from tensorops.ops.planning.plan import make_plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import UNKNOWN, Shape

_MOST_WORK = 2**24  # operations, to learn what a gather picks
_FINDS_POSITIONS = (Structural.ARG_REDUCE, Structural.ARGSORT, Structural.TOP_K)
_KEEPS_POSITIONS = (*VIEWS, Structural.GUARD, Elementwise.CAST, Elementwise.SELECT)


class Labels(NamedTuple):
    dims: Dims
    measure: Measure | None = None
    points_into: Dim | None = None
    """The axis that its elements are positions on, as those of `argmax` are."""

    @classmethod
    def of(cls, shape: Shape, axes: Sequence[Axis | None], measure: Measure | None) -> "Labels":
        named = zip(shape, axes or [None] * len(shape), strict=True)
        return cls(tuple((Factor(size, (axis,) if axis else ()),) for size, axis in named), measure)


_Known: TypeAlias = Callable[[Value], Array | None]


def propagate(
    results: Sequence[Value],
    inputs: Mapping[Name, Labels],
    arrays: Mapping[Name, Array],
    originals: Mapping[Value, Value],
) -> list[Labels]:
    """The results' labels. Raises `ShapeMismatch` if operands do not line up.

    `arrays` has the inputs that are at hand, which may tell what a gather picks. `originals` has, in the order of their
    making, the stand-ins for values whose size depends on data.
    """
    found: dict[Value, Labels] = {}
    for value in in_dependency_order([*originals.values(), *results]):
        check_cancelled()
        if value in originals:
            found[value] = _sized(found[originals[value]], value.shape)
        elif value.primitive is Structural.INPUT and value.params.get("name") in inputs:
            found[value] = inputs[value.params["name"]]
        else:
            operands = [found[operand] for operand in value.operands]
            dims = _dims_of(value, found, lambda indices: _evaluated(indices, arrays))
            measure = measure_of(value, [operand.measure for operand in operands])
            found[value] = Labels(dims, measure, _points_into(value, operands))
    return [found[result] for result in results]


def _dims_of(value: Value, found: Mapping[Value, Labels], known: _Known) -> Dims:
    operands, shape = [found[operand].dims for operand in value.operands], value.shape
    if not any(factor.axes for dims in operands for dim in dims for factor in dim) and (
        value.primitive is not Structural.GATHER
    ):
        return unnamed(shape)
    x = operands[0]
    match value.primitive:
        case Elementwise():
            return broadcast(*operands)
        case Structural.BROADCAST:
            return broadcast(x, unnamed(shape))
        case Structural.GUARD | Structural.SCAN:
            return x
        case Structural.SEARCHSORTED | Structural.SUPPRESS:
            return operands[1]
        case Structural.DESCEND:
            return (operands[1][0], x[0])
        case Structural.TRANSPOSE:
            return tuple(x[axis] for axis in value.axes)
        case Structural.RESHAPE:
            return _reshaped(x, value.operands[0].shape, shape)
        case Structural.SLICE:
            *before, index, _ = value.params["key"]
            axis = len(before)
            cut = [changed(x[axis], shape[axis], lambda each: each.sliced(index))] if isinstance(index, slice) else []
            return _replaced(x, axis, *([x[axis]] if index == slice(None) else cut))
        case Structural.WINDOWS:
            return reduce(lambda dims, window: _windowed(dims, window, shape), value.params["windows"], x)
        case Structural.ARGSORT if (ranked := found[value.operands[0]].points_into) and _is_sorted(x[value.axes[0]]):
            return _replaced(x, value.axes[0], ranked if size_of(ranked) == value.line_length else x[value.axes[0]])
        case Structural.REDUCE | Structural.ARG_REDUCE | Structural.SORT | Structural.ARGSORT | Structural.TOP_K:
            return tuple(
                changed(dim, shape[axis], Axis.without_coordinates) if axis in value.axes else dim
                for axis, dim in enumerate(x)
            )
        case Structural.CONCAT:
            return _concatenated(operands, value.axes[0])
        case Structural.GATHER:
            return _gathered(value, found, known)
        case Structural.SCATTER:
            return _scattered(value, found, known)
        case Structural.MATMUL:
            y = operands[1]
            meet(x[-1], y[-2], x, y, TRANSPOSE)
            return (*(meet(*pair, x, y) for pair in zip(x[:-2], y[:-2], strict=True)), x[-2], y[-1])
    return unnamed(shape)


def _points_into(value: Value, operands: Sequence[Labels]) -> Dim | None:
    if value.primitive in _FINDS_POSITIONS:
        return operands[0].dims[value.axes[0]]
    if value.primitive is Structural.NONZERO and len(operands[0].dims) == 1:
        return operands[0].dims[0]
    if value.primitive in _KEEPS_POSITIONS and value.dtype.is_integer:
        return operands[-1 if value.primitive is Elementwise.SELECT else 0].points_into
    return None


def _sized(labels: Labels, shape: Shape) -> Labels:
    """The size may be a guess, and then positions that were worked out do not fit it."""

    def sized(dim: Dim, size: int) -> Dim:
        fitting = (axis for axis in axes_of(dim) if not axis.span or len(axis.span[0]) == size)
        return (Factor(size, tuple(fitting)),) if size_of(dim) == UNKNOWN else dim

    return labels._replace(dims=tuple(map(sized, labels.dims, shape)))


def _reshaped(dims: Dims, before: Shape, after: Shape) -> Dims:
    """Axes that are merged come apart again with their names. One that is split leaves its name to its first part."""
    result = list(unnamed(after))
    if min((*before, *after), default=1) < 1:
        return tuple(result)
    for sources, targets in matching_axes(before, after):
        if len(sources) == len(targets) == 1:
            result[targets[0]] = dims[sources[0]]
            continue
        factors = [factor for axis in sources for factor in dims[axis]]
        for parts, made in matching_axes(tuple(each.size for each in factors), tuple(after[axis] for axis in targets)):
            if len(made) == 1:
                result[targets[made[0]]] = _merged(tuple(factors[part] for part in parts))
            elif len(parts) == 1:
                whole, first = factors[parts[0]], targets[made[0]]
                result[first] = _moved((whole,), Window(0, *[whole.size // after[first]] * 2), after[first])
    units = _unit_axes(before)
    for place, targets in _unit_axes(after).items():
        # Of neighbouring size-1 axes, a reduction drops those that it has made.
        there = [dims[axis] for axis in units.get(place, ())]
        there = there if len(there) == len(targets) else [dim for dim in there if axes_of(dim) and not _is_sorted(dim)]
        for axis, dim in zip(targets, there, strict=True) if len(there) == len(targets) else ():
            result[axis] = dim
    return tuple(result)


def _merged(dim: Dim) -> Dim:
    """The parts of an axis that was split, such as years and months, are that axis again."""
    if not dim[1:] or any(factor.axes for factor in dim[1:]):
        return dim
    axes = tuple(filter(None, (axis.unblocked(size_of(dim[1:])) for axis in dim[0].axes)))
    return (Factor(size_of(dim), axes),) if axes else dim


def _unit_axes(shape: Shape) -> dict[int, list[int]]:
    """The size-1 axes, by how many elements the axes before them have."""
    found: dict[int, list[int]] = {}
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        found.setdefault(prod(shape[:axis]), []).append(axis)
    return found


def _is_sorted(dim: Dim) -> bool:
    return all(axis.grid is None for axis in axes_of(dim))


def _windowed(dims: Dims, window: Window, shape: Shape) -> Dims:
    dim, places = dims[window.axis], shape[window.axis]
    return (*_replaced(dims, window.axis, _moved(dim, window, places)), *unnamed((window.length,)))


def _moved(dim: Dim, window: Window, places: int) -> Dim:
    return changed(dim, places, lambda axis: axis.windowed(window, places))


def _concatenated(parts: Sequence[Dims], along: int) -> Dims:
    def beside(first: Dims, second: Dims) -> Dims:
        pairs = enumerate(zip(first, second, strict=True))
        return tuple(a if axis == along else meet(a, b, first, second) for axis, (a, b) in pairs)

    pieces = [(next(iter(axes_of(dims[along])), None), size_of(dims[along])) for dims in parts]
    has_one_name = len({axis.name for axis, _ in pieces if axis}) == 1
    joined = Factor(sum(size for _, size in pieces), (concatenated(pieces),) if has_one_name else ())
    return _replaced(reduce(beside, parts), along, (joined,))


def _gathered(value: Value, found: Mapping[Value, Labels], known: _Known) -> Dims:
    if taken := taken_along(value):
        x, indices = found[taken.x].dims, found[taken.along]
        _require_indexes(indices, x, taken.axis)
        kept = (
            dim if axis != taken.axis and size == size_of(dim) else unnamed((1,))[0]
            for axis, (dim, size) in enumerate(zip(x, taken.extent, strict=True))
        )
        return broadcast(tuple(kept), indices.dims, unnamed(value.shape))
    x, indices, (axis,) = found[value.operands[0]].dims, found[value.operands[1]], value.axes
    _require_indexes(indices, x, axis)
    if len(indices.dims) != 1 or not axes_of(x[axis]) or not _is_sorted(indices.dims[0]):
        return _replaced(x, axis, *indices.dims)
    picks = known(value.operands[1])
    return _replaced(x, axis, changed(x[axis], value.shape[axis], lambda each: each.taken(picks)))


def _require_indexes(indices: Labels, x: Dims, axis: int) -> None:
    """Positions that were found along one array, or a mask, must be used along an axis that lines up with it."""
    if indices.points_into:
        meet(x[axis], indices.points_into, x, (indices.points_into,), "index the axis of that name, as in a[:, i]")


def _scattered(value: Value, found: Mapping[Value, Labels], known: _Known) -> Dims:
    (x, indices, updates), (axis,) = (found[operand] for operand in value.operands), value.axes
    _require_indexes(indices, x.dims, axis)
    # An assignment indexes the tensor's flat positions, which then say where the updates go.
    steps = [value.operands[1]]
    while steps[-1].primitive in (*VIEWS, Structural.GATHER):
        steps.append(steps[-1].operands[0])
    if steps[-1].primitive is Structural.IOTA and steps.pop().shape == value.shape:
        places = x
        for step in reversed(steps):
            places = Labels(_dims_of(step, {**found, step.operands[0]: places}, known))
        broadcast(places.dims, updates.dims)
    met = broadcast(_replaced(x.dims, axis, *indices.dims), updates.dims)
    return (*met[:axis], x.dims[axis], *met[axis + len(indices.dims) :])


def _evaluated(value: Value, arrays: Mapping[Name, Array]) -> Array | None:
    """Its elements, if they follow cheaply from constants and from inputs that are at hand."""
    leaves = (each for each in in_dependency_order([value]) if each.primitive is Structural.INPUT)
    if all(leaf.params.get("name") in arrays for leaf in leaves):
        with suppress(TensorOpsError):  # If a guard refuses, it will again when the item runs.
            if (plan := make_plan([value], TRUSTED)).work <= _MOST_WORK:
                return ReferenceBackend().compile(plan)(arrays)[0]
    return None


def _replaced(dims: Dims, axis: int, *new: Dim) -> Dims:
    return (*dims[:axis], *new, *dims[axis + 1 :])
