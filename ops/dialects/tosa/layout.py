"""Rearranging tensors."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding as pads
from tensorops.ops.dialects.tosa.common import MOST_AXES, STORABLE, TENSOR, dialect, stated_axis
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import RankExceeded, RankMismatch, ShapeMismatch, UnpredictableResult
from tensorops.schemas.inputs import Ints
from tensorops.schemas.tensors import show

MOST_JOINED = 64
INPUT = Operand("input1", STORABLE)
WITH_AXES = [*TENSOR, rank_of("input1", at_least=1)]
MATRIX = {"dtype": "int32", "data": [[1, 2, 3], [4, 5, 6]]}


def _positive(name: str, operand: Array) -> list[int]:
    numbers = composites.vector(name, operand)
    if len(numbers) > MOST_AXES:
        raise RankExceeded(f"the result may have rank {MOST_AXES} at most, got rank {len(numbers)}")
    if any(number < 1 for number in numbers):
        raise ShapeMismatch(f"every number in {name} must be 1 or more; TOSA infers none, and has no empty tensors")
    return numbers


@dialect.op("reshape", [INPUT, known("shape")], example={"inputs": [MATRIX, [3, 2]]})
def reshape(x: Value, shape: Array) -> Value:
    """The same elements in another shape, whose sizes are all stated."""
    return prim.reshape(x, _positive("shape", shape))


@dialect.op("tile", [INPUT, known("multiples")], shape=WITH_AXES, example={"inputs": [MATRIX, [1, 2]]})
def tile(x: Value, multiples: Array) -> Value:
    """Repeat the whole tensor along each axis."""
    counts = _positive("multiples", multiples)
    if len(counts) != x.rank:
        raise ShapeMismatch(f"multiples needs one count for each of {x.rank} axes, got {len(counts)}")
    return composites.tiled(x, tuple(counts))


@dialect.op("transpose", [INPUT], shape=WITH_AXES, example={"inputs": [MATRIX], "attrs": {"perms": [1, 0]}})
def transpose(x: Value, *, perms: Ints) -> Value:
    """Put the axes in this order. None is counted from the end."""
    return composites.permuted(x, perms)


def _for_each_axis(name: str, operand: Array, x: Value, each: int = 1) -> list[int]:
    numbers = composites.vector(name, operand)
    if len(numbers) != each * x.rank:
        raise ShapeMismatch(f"{name} needs {each * x.rank} numbers for shape {show(x.shape)}, got {len(numbers)}")
    return numbers


@dialect.op(
    "slice", [INPUT, known("start"), known("size")], shape=WITH_AXES, example={"inputs": [MATRIX, [0, 1], [2, 2]]}
)
def sliced(x: Value, start: Array, size: Array) -> Value:
    """A box of this size from this start. It is not empty, and lies wholly within the input."""
    box = zip(_for_each_axis("start", start, x), _for_each_axis("size", size, x), x.shape, strict=True)
    for axis, (first, count, whole) in enumerate(box):
        if not 0 <= first < first + count <= whole:
            raise ShapeMismatch(
                f"start {first} and size {count} must pick 1 or more of the {whole} elements of axis {axis}"
            )
        x = prim.slice_axis(x, axis, slice(first, first + count))
    return x


@dialect.op(
    "pad",
    [INPUT, known("padding"), Operand("pad_const", STORABLE, optional=True)],
    shape=[*WITH_AXES, one_element("pad_const")],
    example={"inputs": [MATRIX, [0, 1, 2, 0]]},
)
def pad(x: Value, padding: Array, pad_const: Value | None) -> Value:
    """Surround the input with pad_const, or zeros. padding has the amounts before and after each axis in turn."""
    amounts = _for_each_axis("padding", padding, x, 2)
    if min(amounts) < 0:
        raise ShapeMismatch("padding cannot be negative; slice instead")
    for axis in range(x.rank):
        x = pads.with_value(x, axis, amounts[2 * axis], amounts[2 * axis + 1], 0 if pad_const is None else pad_const)
    return x


@dialect.op("concat", [Operand("input1", STORABLE, variadic=True)], shape=WITH_AXES, example={"attrs": {"axis": 0}})
def concat(*parts: Value, axis: int) -> Value:
    """Join up to 64 tensors along an axis."""
    if len(parts) > MOST_JOINED:
        raise UnpredictableResult(f"level 8K joins {MOST_JOINED} tensors at most, got {len(parts)}; join in steps")
    if len({part.rank for part in parts}) > 1:
        raise RankMismatch("the tensors need equal ranks; reshape them")
    return prim.concat(parts, stated_axis(axis, parts[0]))


@dialect.op("reverse", [INPUT], shape=WITH_AXES, example={"inputs": [MATRIX], "attrs": {"axis": 1}})
def reverse(x: Value, *, axis: int) -> Value:
    """Reverse the order along an axis."""
    return composites.flipped(x, stated_axis(axis, x))
