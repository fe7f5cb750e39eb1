"""What each primitive means, in NumPy. It defines the answers that every back end must give."""

from collections.abc import Callable
from functools import partial

from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value
from tensorops.ops.reference import elementwise, reductions, sorting, structural
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

FUNCTIONS = structural.FUNCTIONS | reductions.FUNCTIONS | sorting.FUNCTIONS


def function(value: Value, limits: Limits) -> Callable[..., Array]:
    """The function from the arrays of a value's operands to its own."""
    if isinstance(value.primitive, Elementwise):
        return elementwise.function(value.primitive, value.operands[-1].dtype, value.dtype)
    extra = {"limits": limits} if value.primitive is Structural.NONZERO else {}
    return partial(FUNCTIONS[value.primitive], **value.params, **extra)
