"""What each primitive means, in NumPy. It defines the answers that every back end must give."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.tiling import Tiling
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.reference import elementwise, reductions, sorting, structural
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import TRUSTED, Limits

FUNCTIONS = structural.FUNCTIONS | reductions.FUNCTIONS | sorting.FUNCTIONS

_MOST_AT_ONCE, _BLOCK = 2**22, 2**16  # elements


def function(value: Value, limits: Limits) -> Callable[..., Array]:
    """The function from the arrays of a value's operands to its own."""
    if isinstance(value.primitive, Elementwise):
        whole = elementwise.function(value.primitive, value.operands[-1].dtype, value.dtype)
        return partial(_in_blocks, whole, value.dtype) if value.size > _MOST_AT_ONCE else whole
    extra = {"limits": limits} if value.primitive is Structural.NONZERO else {}
    return partial(FUNCTIONS[value.primitive], **value.params, **extra)


@np.errstate(all="ignore")
def evaluate(value: Value) -> Array:
    """Of a value that follows from constants alone."""
    if value.primitive is Structural.CONSTANT:
        return value.params["array"]  # type: ignore[no-any-return]
    return evaluator([value], (), partial(function, limits=TRUSTED))()[0]


def evaluator(
    results: Sequence[Value], given: Sequence[Value], function_for: Callable[[Value], Callable[..., Array]]
) -> Callable[..., list[Array]]:
    """A function from the arrays of some values to those of others, which drops each array after its last use."""
    program, needed_later = [], set(results)
    for value in reversed(in_dependency_order(results, set(given))):
        program.append((value, _leaf(value) or function_for(value), set(value.operands) - needed_later))
        needed_later.update(value.operands)
    program.reverse()

    def evaluate(*operands: Array) -> list[Array]:
        arrays = dict(zip(given, operands, strict=True))
        for value, function, finished in program:
            check_cancelled()
            arrays[value] = np.asarray(function(*[arrays[operand] for operand in value.operands]))
            for operand in finished:
                del arrays[operand]
        return [arrays[result] for result in results]

    return evaluate


def _leaf(value: Value) -> Callable[[], Array] | None:
    return (lambda: value.params["array"]) if value.primitive is Structural.CONSTANT else None


def _in_blocks(apply: Callable[..., Array], dtype: DType, *operands: Array) -> Array:
    """Applies an elementwise function a block at a time, so that it can be cancelled and its temporaries are small."""
    stretched = np.broadcast_arrays(*operands)
    out = np.empty(stretched[0].shape, dtype.numpy)
    if out.size:
        tiling = Tiling.of(out.shape, _BLOCK)
        for tile in map(tiling.tile, range(tiling.total)):
            check_cancelled()
            out[tile] = apply(*(operand[tile] for operand in stretched))
    return out
