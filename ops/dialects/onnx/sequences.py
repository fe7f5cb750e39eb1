"""Sequences and optionals, as two tensors: all the elements' `values` in one vector, and their `shapes` as rows.

So a loop can carry one like any tensor. An optional is a sequence of at most one element.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, TypeAlias

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx.common import INDEX, INT64, DataType, dialect, ints
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced, sizes_of
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Checker, Operand, indices, known, sizes
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidValue, RankMismatch, ShapeMismatch
from tensorops.schemas.tensors import Shape, show

Parts: TypeAlias = tuple[Value, Value]

_PARTS = ("values", "shapes")
_VALUES, _SHAPES, _KNOWN_SHAPES = Operand("values"), indices("shapes", INT64), sizes("shapes", INT64)
_RANKS = [rank_of("values", exactly=1), rank_of("shapes", exactly=2)]
_PAIR: list[Any] = [[1, 2, 3, 4], [[2], [2]]]

declare = dialect.with_defaults(
    evidence="Checked in whole models against onnxruntime 1.32.0.",
    notes=["A sequence is two tensors: its elements' `values` in one vector, and their `shapes` as rows."],
).op


@declare("SequenceEmpty", [], outputs=_PARTS)
def sequence_empty(*, dtype: DataType = DType.FLOAT32) -> Parts:
    """A sequence without elements."""
    return constant([], dtype), prim.reshape(constant([], DType.INT64), (0, 0))


@declare("SequenceConstruct", [Operand("inputs", variadic=True)], outputs=_PARTS)
def sequence_construct(*inputs: Value) -> Parts:
    """A sequence of these tensors, which have one rank."""
    if len({each.rank for each in inputs}) > 1:
        raise RankMismatch("the elements of a sequence need one rank")
    shapes = constant([size for each in inputs for size in each.shape], DType.INT64)
    values = prim.concat([prim.reshape(each, (each.size,)) for each in inputs], 0)
    return values, prim.reshape(shapes, (len(inputs), inputs[0].rank))


@declare(
    "SplitToSequence",
    [Operand("input"), known("split", INDEX, optional=True)],
    outputs=_PARTS,
)
def split_to_sequence(x: Value, split: Array | None, *, axis: int = 0, keepdims: bool = True) -> Parts:
    """Parts of these sizes along an axis, or all of one size but the last, or else of size 1."""
    length = x.shape[axis := one_axis(axis, x.rank)]
    if split is not None and split.ndim:
        lengths = ints(split, split.size)
        if sum(lengths) != length or min(lengths, default=0) < 0:
            raise ShapeMismatch(f"split needs sizes that add up to {length}, the size of axis {axis}")
    elif (step := 1 if split is None else int(split)) < 1:
        raise InvalidValue("split needs to be positive")
    elif length % step:
        lengths = [min(step, length - start) for start in range(0, length, step)]
    else:
        rows = _moved(prim.reshape(x, replaced(x.shape, axis, length // step, step)), axis, 0)
        shape = replaced(x.shape, axis, *[step] * (keepdims or split is not None))
        row = constant(list(shape), DType.INT64)
        return prim.reshape(rows, (x.size,)), prim.broadcast_to(row, (length // step, len(shape)))
    composites.result_count(len(lengths))
    starts = [sum(lengths[:position]) for position in range(len(lengths))]
    parts = [prim.slice_axis(x, axis, slice(start, start + size)) for start, size in zip(starts, lengths, strict=True)]
    return sequence_construct(*parts) if parts else sequence_empty(dtype=x.dtype)


@declare(
    "SequenceInsert",
    [_VALUES, _SHAPES, Operand("tensor"), known("position", INDEX, optional=True)],
    shape=[*_RANKS, one_element("position")],
    outputs=_PARTS,
    takes_checker=True,
    example={"inputs": [*_PAIR, [5]]},
)
def sequence_insert(checker: Checker, values: Value, shapes: Value, tensor: Value, position: Array | None) -> Parts:
    """The sequence with one more element, by default at its end."""
    count, new = shapes.shape[0], sequence_construct(tensor)
    place = count if position is None else _place(position, count, count)
    if count and shapes.shape[1] != tensor.rank:
        raise RankMismatch(f"the elements of the sequence have rank {shapes.shape[1]}, got {show(tensor.shape)}")
    start = values.size if position is None else _spans(values, checker.values_of(shapes))[place]
    return (_spliced(values, start, start, new[0]), _spliced(shapes, place, place, new[1])) if count else new


@declare(
    "SequenceErase",
    [_VALUES, _SHAPES, known("position", INDEX, optional=True)],
    shape=[*_RANKS, one_element("position")],
    outputs=_PARTS,
    takes_checker=True,
    example={"inputs": _PAIR},
)
def sequence_erase(checker: Checker, values: Value, shapes: Value, position: Array | None) -> Parts:
    """The sequence without one element, by default its last."""
    place = _place(position, shapes.shape[0], shapes.shape[0] - 1)
    start, stop = _spans(values, checker.values_of(shapes))[place : place + 2]
    return _spliced(values, start, stop), _spliced(shapes, place, place + 1)


@declare(
    "SequenceAt",
    [_VALUES, _KNOWN_SHAPES, indices("position", INDEX)],
    shape=[*_RANKS, one_element("position")],
    takes_checker=True,
    example={"inputs": [*_PAIR, -1]},
)
def sequence_at(checker: Checker, values: Value, shapes: Array, position: Value) -> Value:
    """One element. A negative position counts from the end."""
    if rows := _as_rows(values, shapes):
        return composites.take(rows, prim.reshape(position, ()), 0)
    place = _place(checker.values_of(position), len(shapes), len(shapes) - 1)
    return next(_elements(values, shapes, [place]))


@declare("SequenceLength", [_VALUES, _SHAPES], shape=_RANKS, example={"inputs": _PAIR})
def sequence_length(values: Value, shapes: Value) -> Value:
    """How many elements there are."""
    return constant(shapes.shape[0], DType.INT64)


@declare("ConcatFromSequence", [_VALUES, _KNOWN_SHAPES], shape=_RANKS, example={"inputs": _PAIR, "attrs": {"axis": 0}})
def concat_from_sequence(values: Value, shapes: Array, *, axis: int, new_axis: bool = False) -> Value:
    """The elements, joined along one of their axes or a new one."""
    if not len(shapes):
        raise ShapeMismatch("the sequence is empty")
    axis = one_axis(axis, shapes.shape[1] + new_axis)
    if rows := _as_rows(values, shapes):
        moved, shape = _moved(rows, 0, axis), rows.shape[1:]
        return moved if new_axis else prim.reshape(moved, replaced(shape, axis, len(shapes) * shape[axis]))
    parts = _elements(values, shapes, range(len(shapes)))
    return prim.concat([composites.with_unit_axes(each, axis) if new_axis else each for each in parts], axis)


@declare("Optional", [Operand("input", optional=True)], outputs=_PARTS, example={"inputs": [[1, 2]]})
def optional(x: Value | None, *, type: DataType = DType.FLOAT32) -> Parts:
    """An optional that holds the input, or else nothing of this dtype."""
    return sequence_construct(x) if x else sequence_empty(dtype=type)


@declare(
    "OptionalHasElement",
    [Operand("values", optional=True), indices("shapes", INT64, optional=True)],
    shape=_RANKS[1:],
    example={"inputs": [[1, 2], [[2]]]},
)
def optional_has_element(values: Value | None, shapes: Value | None) -> Value:
    """Whether it holds anything. A plain tensor, without `shapes`, does."""
    return constant(bool(shapes.shape[0] if shapes else values), DType.BOOL)


@declare(
    "OptionalGetElement",
    [_VALUES, sizes("shapes", INT64, optional=True)],
    shape=_RANKS[1:],
    example={"inputs": [[1, 2], [[2]]]},
)
def optional_get_element(values: Value, shapes: Array | None) -> Value:
    """What it holds. A plain tensor, without `shapes`, is itself."""
    if shapes is not None and len(shapes) != 1:
        raise InvalidValue("the optional holds nothing")
    return values if shapes is None else prim.reshape(values, _shapes(shapes)[0])


def _shapes(shapes: Array) -> list[Shape]:
    return [*map(sizes_of, shapes.tolist())]


def _spans(values: Value, shapes: Array) -> list[int]:
    """Where each element starts, and the last one stops."""
    starts = [0]
    for shape in _shapes(shapes):
        starts.append(starts[-1] + prod(shape))
    if starts[-1] != values.size:
        raise ShapeMismatch(f"the shapes come to {starts[-1]} values, but there are {values.size}")
    return starts


def _elements(values: Value, shapes: Array, places: Sequence[int]) -> Iterator[Value]:
    starts, all_shapes = _spans(values, shapes), _shapes(shapes)
    return (prim.reshape(prim.slice_axis(values, 0, slice(*starts[n : n + 2])), all_shapes[n]) for n in places)


def _as_rows(values: Value, shapes: Array) -> Value | None:
    """The elements along a new first axis, if they have one shape."""
    is_regular = len(shapes) and (shapes == shapes[0]).all()
    return prim.reshape(values, (len(shapes), *_shapes(shapes[:1])[0])) if is_regular else None


def _place(position: Array | None, count: int, last: int) -> int:
    place = last if position is None else position.item()
    if not -count <= place <= last or last < 0:
        raise InvalidValue(f"the position is out of range for a sequence of {count} elements")
    return int(place + count if place < 0 else place)


def _spliced(x: Value, start: int, stop: int, *new: Value) -> Value:
    return prim.concat([prim.slice_axis(x, 0, slice(start)), *new, prim.slice_axis(x, 0, slice(stop, None))], 0)


def _moved(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    return prim.transpose(x, [*order[:destination], source, *order[destination:]])
