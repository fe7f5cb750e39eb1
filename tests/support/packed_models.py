"""ONNX models with weights of under a byte, or in 8-bit floats."""

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper


def model_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def random_codes(rng, name, *shape):
    """Any that are finite."""
    dtype = getattr(ml_dtypes, name, name)
    info = ml_dtypes.iinfo(dtype) if "int" in name else ml_dtypes.finfo(dtype)
    codes = rng.integers(0, 2**info.bits, shape, np.uint8).view(dtype)
    return np.where(np.isfinite(codes.astype("f4")), codes, np.zeros((), dtype))
