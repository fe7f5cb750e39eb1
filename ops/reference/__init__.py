"""What each primitive means, in NumPy. It defines the answers that every back end must give."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.tiling import Tiling
from tensorops.ops.ir.value import Value
from tensorops.ops.reference import elementwise, reductions, sorting, structural
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import Limits

FUNCTIONS = structural.FUNCTIONS | reductions.FUNCTIONS | sorting.FUNCTIONS

_MOST_AT_ONCE, _BLOCK = 2**22, 2**16  # elements


def function(value: Value, limits: Limits) -> Callable[..., Array]:
    """The function from the arrays of a value's operands to its own."""
    if isinstance(value.primitive, Elementwise):
        whole = elementwise.function(value.primitive, value.operands[-1].dtype, value.dtype)
        return partial(_in_blocks, whole, value.dtype) if value.size > _MOST_AT_ONCE else whole
    extra = {"limits": limits} if value.primitive is Structural.NONZERO else {}
    return partial(FUNCTIONS[value.primitive], **value.params, **extra)


def _in_blocks(apply: Callable[..., Array], dtype: DType, *operands: Array) -> Array:
    """Applies an elementwise function a block at a time, so that it can be cancelled and its temporaries are small."""
    stretched = np.broadcast_arrays(*operands)
    out = np.empty(stretched[0].shape, dtype.numpy)
    if out.size:
        tiling = Tiling.of(out.shape, _BLOCK)
        for tile in map(tiling.tile, range(tiling.total)):
            checkpoint()
            out[tile] = apply(*(operand[tile] for operand in stretched))
    return out
