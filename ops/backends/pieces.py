"""Computing what follows from a program's weights a piece at a time, so that its size takes no memory."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tensorops.ops import reference
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import LEAVES, VIEWS, Structural
from tensorops.ops.ir.tiling import Tiling
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.regions import Box, cut, index_of, whole
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import Shape

_PIECE = 2**20  # elements
_MOST_REPEATED = 3  # times the work of computing it whole


def boxes(shape: Shape, each: int = 1) -> list[Box]:
    """The pieces of a shape in row-major order, if each position stands for so many elements."""
    if not shape or 0 in shape:
        return [whole(shape)]
    tiling = Tiling.of(shape, max(_PIECE // each, 1))
    rest = whole(shape[tiling.split + 1 :])
    return [(*(range(part.start, part.stop) for part in tiling.tile(number)), *rest) for number in range(tiling.total)]


def in_order(value: Value) -> Iterator[Array]:
    """All of it. A sum is cut by the size of its terms."""
    largest = max(
        (each.size for each in in_dependency_order([value]) if each.primitive not in LEAVES | VIEWS), default=0
    )
    return evaluate(value, boxes(value.shape, max(largest // value.size, 1)))


def evaluate(value: Value, wanted: Sequence[Box]) -> Iterator[Array]:
    """These boxes of a value. Where each would need most of the whole, as after a sum of all, that is computed once."""
    constants = {each for each in in_dependency_order([value]) if each.primitive is Structural.CONSTANT}
    is_cut = len(wanted) > 1 and (
        len(wanted) * _work(cut([value], wanted[0], constants).values) <= _MOST_REPEATED * _work([value])
    )
    array = None if is_cut else reference.evaluate(value)
    for box in wanted:
        check_cancelled()
        yield _evaluate_box(value, box, constants) if array is None else array[index_of(box) or ...]


@np.errstate(all="ignore")
def _evaluate_box(value: Value, box: Box, constants: set[Value]) -> Array:
    part = cut([value], box, constants)
    operands = [constant.params["array"][index_of(needed) or ...] for constant, needed in part.reads]
    return reference.evaluator(part.values, part.inputs, partial(reference.function, limits=TRUSTED))(*operands)[0]


def _work(results: Sequence[Value]) -> int:
    """The elements that are read. A reshape copies, unless its operand is contiguous."""
    return sum(
        operand.size
        for value in in_dependency_order(results)
        for operand in value.operands
        if value.primitive not in VIEWS or (value.primitive is Structural.RESHAPE and operand.primitive not in LEAVES)
    )
