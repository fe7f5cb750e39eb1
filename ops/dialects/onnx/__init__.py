"""ONNX operators, with the rules of opset 26. Attrs that ONNX types as integers for flags are bools here too."""

from tensorops.ops.dialects.onnx import (
    activations,
    convolution,
    elementwise,
    functions,
    indexing,
    normalization,
    quantization,
    reductions,
    resizing,
    searching,
    tensors,
)
from tensorops.ops.dialects.onnx.common import dialect

__all__ = [
    "activations",
    "convolution",
    "dialect",
    "elementwise",
    "functions",
    "indexing",
    "normalization",
    "quantization",
    "reductions",
    "resizing",
    "searching",
    "tensors",
]
