"""TensorFlow Lite, now LiteRT."""

from tensorops.ops.dialects.tflite import elementwise, layout, quantized, selecting
from tensorops.ops.dialects.tflite.common import dialect

__all__ = ["dialect", "elementwise", "layout", "quantized", "selecting"]
