"""One module for each system whose rules we follow. They hold declarations only."""

from tensorops.ops.dialects import nd4j, numpy, onnx, onnxml, ort, popxl, tflite, tosa

DIALECTS = tuple(module.dialect for module in (numpy, onnx, onnxml, ort, tosa, tflite, nd4j, popxl))
