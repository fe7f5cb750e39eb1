"""One module for each system whose rules we follow. They hold declarations only."""

from tensorops.ops.dialects import nd4j, numpy, onnx, popxl, tflite, tosa

DIALECTS = (numpy.dialect, onnx.dialect, tosa.dialect, tflite.dialect, nd4j.dialect, popxl.dialect)
