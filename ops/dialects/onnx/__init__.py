"""ONNX operators, with the rules of opset 29. Attrs that ONNX types as integers for flags are bools here too."""

from tensorops.ops.dialects.onnx import (
    activations,
    attention,
    convolution,
    elementwise,
    indexing,
    losses,
    normalization,
    quantization,
    recurrent,
    reductions,
    resizing,
    searching,
    sequences,
    tensors,
    windows,
)
from tensorops.ops.dialects.onnx.common import dialect

__all__ = [
    "activations",
    "attention",
    "convolution",
    "dialect",
    "elementwise",
    "indexing",
    "losses",
    "normalization",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "searching",
    "sequences",
    "tensors",
    "windows",
]
