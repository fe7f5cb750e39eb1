"""TensorFlow Lite, now LiteRT."""

from tensorops.ops.dialects.tflite import elementwise, layers, layout, quantized, selecting, softmax
from tensorops.ops.dialects.tflite.common import dialect

__all__ = ["dialect", "elementwise", "layers", "layout", "quantized", "selecting", "softmax"]
