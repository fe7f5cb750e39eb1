"""onnxruntime's own operators, of the domain `com.microsoft`: those that its optimisers and quantisers write."""

from tensorops.ops.dialects.ort import activations, attention, blocks, normalization, products, qlinear, recurrent
from tensorops.ops.dialects.ort.common import dialect

__all__ = ["activations", "attention", "blocks", "dialect", "normalization", "products", "qlinear", "recurrent"]
