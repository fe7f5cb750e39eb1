"""Plain ops: NumPy 2's results, under the names, operands and attrs of the Python array API standard."""

from tensorops.ops.dialects.numpy import (
    creation,
    distributions,
    elementwise,
    indexing,
    loops,
    manipulation,
    products,
    sampling,
    searching,
    statistics,
)
from tensorops.ops.dialects.numpy.promotion import dialect

__all__ = [
    "creation",
    "dialect",
    "distributions",
    "elementwise",
    "indexing",
    "loops",
    "manipulation",
    "products",
    "sampling",
    "searching",
    "statistics",
]
