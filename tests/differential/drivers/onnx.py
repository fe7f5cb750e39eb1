"""onnxruntime, on a model of one node or on the `model` that is its first input, with its graph optimisations off."""

import ctypes

import numpy as np
import onnx
import onnxruntime
from onnx import helper

OPSET = 24
LATER = {"BitShift": 28, "Celu": 28, "Mod": 28, "SpaceToDepth": 28}
"""These take more in a later opset, for which onnxruntime lacks the kernels of some others."""


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(name, inputs, attrs):
    """The node has so many `results`, of which the model gives the one that is `wanted`."""
    opset = attrs.pop("opset", LATER.get(name, OPSET))
    results, wanted = attrs.pop("results", 1), attrs.pop("wanted", 0)
    attrs = {key: code_of(value) if key == "to" else value for key, value in attrs.items()}
    names = ["" if x is None else f"input{index}" for index, x in enumerate(inputs)]
    described = [
        helper.make_tensor_value_info(each, code_of(x.dtype), x.shape)
        for each, x in zip(names, inputs, strict=True)
        if each
    ]
    while names and not names[-1]:
        names.pop()
    node = helper.make_node(name, names, [f"output{index}" for index in range(results)], **attrs)
    graph = helper.make_graph([node], name, described, [onnx.ValueInfoProto(name=f"output{wanted}")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11).SerializeToString()


def session_of(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def run(name, inputs, attrs):
    if name == "model":
        session = session_of(inputs[0].tobytes())
        feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs[1:], strict=True)}
        return session.run(None, feeds)[attrs["wanted"]]
    session = session_of(model_of(name, inputs, attrs))
    # By way of raw memory, since its NumPy interface has no bfloat16.
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    feeds = {f"input{index}": wrap(x, code_of(x.dtype)) for index, x in enumerate(inputs) if x is not None}
    (result,) = session.run_with_ort_values(None, feeds)
    dtype = helper.tensor_dtype_to_np_dtype(result.element_type())
    size = int(np.prod(result.shape())) * dtype.itemsize
    return np.frombuffer(ctypes.string_at(result.data_ptr(), size) if size else b"", dtype).reshape(result.shape())
