"""TensorFlow Lite, now LiteRT."""

from tensorops.ops.dialects.tflite import (
    activations,
    elementwise,
    images,
    indexing,
    layers,
    layout,
    quantized,
    recurrent,
    reductions,
    selecting,
    shapes,
    softmax,
)
from tensorops.ops.dialects.tflite.common import dialect

__all__ = [
    "activations",
    "dialect",
    "elementwise",
    "images",
    "indexing",
    "layers",
    "layout",
    "quantized",
    "recurrent",
    "reductions",
    "selecting",
    "shapes",
    "softmax",
]
