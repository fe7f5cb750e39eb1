"""The Tensor Operator Set Architecture, at level 8K. What it leaves undefined is `unpredictable_result`."""

from tensorops.ops.dialects.tosa import conversions, elementwise, layout
from tensorops.ops.dialects.tosa.common import dialect

__all__ = ["conversions", "dialect", "elementwise", "layout"]
