"""Hand-scheduled kernels for the primitives that are not fused. Each module has one's code and the way to call it."""

from collections.abc import Callable
from functools import partial

from tensorops.ops import reference
from tensorops.ops.backends.cpu import primitives
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.routines import coordinates, scatter, top_k, trees
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN

COMMON = (*coordinates.COMMON, *top_k.COMMON, *scatter.COMMON)

_ROUTINES: dict[object, Callable[..., Callable[..., Array | None]]] = {
    Structural.DESCEND: trees.routine,
    Structural.NONZERO: coordinates.routine,
    Structural.SCATTER: scatter.routine,
    Structural.TOP_K: top_k.routine,
}


def function(value: Value, limits: Limits, runtime: Runtime) -> Callable[..., Array]:
    """A routine gives `None` where it has no compiled kernel, and then NumPy does the work."""
    in_numpy = reference.function(value, limits)
    sizes = [operand.size for operand in value.operands]
    if (
        max(value.size, *sizes) < primitives.SMALL
        or 0 in sizes
        or any(UNKNOWN in each.shape for each in value.operands)
    ):
        return in_numpy
    if value.primitive in (Structural.SORT, Structural.ARGSORT, Structural.TOP_K):
        in_numpy = partial(in_numpy, each=runtime.threads.map)
    if value.primitive not in _ROUTINES:
        return in_numpy
    routine = _ROUTINES[value.primitive](value, limits, runtime)
    return lambda *operands: in_numpy(*operands) if (result := routine(*operands)) is None else result
