"""The Tensor Operator Set Architecture, at level 8K. What it leaves undefined is `unpredictable_result`."""

from tensorops.ops.dialects.tosa import (
    constants,
    conversions,
    convolution,
    elementwise,
    indexing,
    layout,
    pooling,
    products,
    reductions,
    resizing,
)
from tensorops.ops.dialects.tosa.common import dialect

__all__ = [
    "constants",
    "conversions",
    "convolution",
    "dialect",
    "elementwise",
    "indexing",
    "layout",
    "pooling",
    "products",
    "reductions",
    "resizing",
]
