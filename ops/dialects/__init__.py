"""One module for each system whose rules we follow. They hold declarations only."""

from tensorops.ops.dialects import nd4j, numpy, onnx, onnxml, popxl, tflite, tosa

DIALECTS = (numpy.dialect, onnx.dialect, onnxml.dialect, tosa.dialect, tflite.dialect, nd4j.dialect, popxl.dialect)
