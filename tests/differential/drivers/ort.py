"""onnxruntime, on one of its own operators. Several results come as the bytes of an .npz file."""

import io

import numpy as np
import onnx
from onnx import helper

from drivers.onnx import code_of, session_of


def run(name, inputs, attrs):
    results = attrs.pop("results", None)
    names = ["" if x is None else f"input{index}" for index, x in enumerate(inputs)]
    feeds = {each: x for each, x in zip(names, inputs, strict=True) if each}
    outputs = [
        f"output{index}" for index in range(results or 1 + 2 * (name == "GroupQueryAttention") + ("EmbedLayer" in name))
    ]
    domain = "" if name == "SimplifiedLayerNormalization" else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, domain=domain, **attrs)],
        name,
        [helper.make_tensor_value_info(each, code_of(x.dtype), x.shape) for each, x in feeds.items()],
        [onnx.ValueInfoProto(name=each) for each in outputs],
    )
    if name == "MultiHeadAttention" and results == 4:  # It cannot infer this one.
        graph.output[3].type.tensor_type.elem_type = code_of(inputs[0].dtype)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    arrays = session_of(model.SerializeToString()).run(None, feeds)
    np.savez(file := io.BytesIO(), *arrays)
    return np.frombuffer(file.getvalue(), np.uint8) if results else arrays[0]
