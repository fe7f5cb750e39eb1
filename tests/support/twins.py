"""Small float models, their quantised twins, and a TFLite model's float twin in ONNX."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorops.ops import importers
from tensorops.ops.local import LoadedProgram
from tensorops.schemas.limits import Limits


class Builder:
    """An ONNX graph, in which each node is named after its result. An operand is a name or an array."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def constant(self, name, values):
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add(self, op, name, *operands, **attrs):
        named = [x if isinstance(x, str) else self.constant(f"{name}.{n}", x) for n, x in enumerate(operands)]
        self.nodes.append(helper.make_node(op, named, [name], name, **attrs))
        return name

    def model(self, shape, *outputs, dtype=onnx.TensorProto.FLOAT):
        given = [helper.make_tensor_value_info("x", dtype, shape)]
        results = [helper.make_tensor_value_info(name, dtype, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "twin", given, results, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def definition(model):
    return importers.definition_of(model.SerializeToString(), {}, Limits())


def images(count, shape=(1, 3, 12, 12), seed=0):
    return list(np.random.default_rng(seed).standard_normal((count, *shape), np.float32))


def convnet():
    """Its nodes are conv1, relu1, pool, conv2, relu2, conv3, sum, flat and y."""
    rng, net = np.random.default_rng(0), Builder()

    def layer(op, name, x, *shape, **attrs):
        weights = rng.standard_normal(shape, np.float32) * np.float32(2 / np.prod(shape[1:])) ** 0.5
        return net.add(op, name, x, weights, rng.standard_normal(shape[0], np.float32) / 4, **attrs)

    x = net.add("Relu", "relu1", layer("Conv", "conv1", "x", 8, 3, 3, 3, pads=[1] * 4))
    x = net.add("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.add("Relu", "relu2", layer("Conv", "conv2", x, 8, 8, 3, 3, pads=[1] * 4))
    x = net.add("Add", "sum", layer("Conv", "conv3", x, 8, 8, 3, 3, pads=[1] * 4), "pool")
    return net.model([1, 3, 12, 12], layer("Gemm", "y", net.add("Flatten", "flat", x), 10, 288, transB=1))


def quantised(model, samples, stretched=None):
    """Its QDQ form, with one scale for each tensor. `stretched` has factors for some tensors' ranges, by name."""
    program, net = LoadedProgram(definition(model)), Builder()
    seen = [program.run([x], all_tensors=True) | {"x": x} for x in samples]
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    clamped = {node.input[0] for node in model.graph.node if node.op_type == "Relu"}

    def rounded(name, source):
        low, high = (end(0, *(end(each[name].flat) for each in seen)) for end in (min, max))
        scale = np.float32((high - low) / 255)
        grid = scale * np.float32((stretched or {}).get(name, 1)), np.int8(round(-128 - low / scale))
        steps = net.add("QuantizeLinear", f"{name}.steps", source, *grid)
        return net.add("DequantizeLinear", f"{name}.real", steps, *grid)

    def operand(name):
        if (array := weights.get(name)) is None or array.ndim < 2:
            return names[name] if array is None else array
        scale = abs(array).max() / 127
        return net.add("DequantizeLinear", name, np.rint(array / scale).astype(np.int8), scale)

    names = {"x": rounded("x", "x")}
    for node in model.graph.node:
        (name,), operands = node.output, [*map(operand, node.input)]
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        result = operands[0] if node.op_type == "Relu" else net.add(node.op_type, f"{name}.exact", *operands, **attrs)
        names[name] = result if name in clamped else rounded(name, result)
    return net.model(samples[0].shape, *(names[each.name] for each in model.graph.output))


def channels_first(tflite):
    """A float ONNX model with the weights of a TFLite model's definition, which may be quantised."""
    net, ((first, declared),) = Builder(), tflite["inputs"].items()
    names, constants = {first: "x"}, {}
    for number, node in enumerate(tflite["nodes"]):
        if node["op"] == "onnx.Constant":
            (given,) = node["inputs"]
            constants[node["name"]] = np.frombuffer(given["data"], given["dtype"]).reshape(given["shape"])
            continue
        kind, attrs, name = node["op"][7:].removeprefix("quantized_"), node["attrs"], f"node{number}"
        x, *rest = (names.get(each, constants.get(each)) if type(each) is str else each for each in node["inputs"])
        window = {"strides": [attrs.get("stride_h"), attrs.get("stride_w")]}
        window["auto_pad"] = "SAME_UPPER" if attrs.get("padding") == "SAME" else "VALID"
        if "conv" in kind or kind == "fully_connected":
            scale = np.float32(attrs.get("filter_scale", 1)).reshape(-1)
            weights = rest[0].transpose(3, 1, 2, 0) if "depthwise" in kind else rest[0]
            weights, bias = (weights.T * scale).T, np.float32(rest[1]) * scale * np.float32(attrs.get("input_scale", 1))
        if "conv" in kind:
            window |= {"group": len(weights) if "depthwise" in kind else 1}
            dilations = [attrs["dilation_h_factor"], attrs["dilation_w_factor"]]
            net.add("Conv", name, x, weights.transpose(0, 3, 1, 2), bias, dilations=dilations, **window)
        elif kind == "fully_connected":
            net.add("Gemm", name, x, weights, bias, transB=1)
        elif "pool" in kind:
            op = "MaxPool" if "max" in kind else "AveragePool"
            net.add(op, name, x, kernel_shape=[attrs["filter_height"], attrs["filter_width"]], **window)
        elif kind == "pad":
            net.add("Pad", name, x, np.int64(rest[0])[[0, 3, 1, 2]].T.ravel())
        elif kind == "strided_slice":
            starts, ends, steps = (np.int64(each)[[0, 3, 1, 2]] for each in rest)
            net.add("Slice", name, x, starts, ends, np.arange(4), steps)
        elif kind == "mean":
            net.add("ReduceMean", name, x, np.int64([2, 3]), keepdims=0)
        else:
            plain = {"add": "Add", "concatenation": "Concat", "reshape": "Flatten", "softmax": "Softmax"}
            others = rest if kind != "reshape" else ()
            net.add(plain[kind], name, x, *others, **({} if kind == "add" else {"axis": 1}))
        if (activation := attrs.get("fused_activation_function", "NONE")) != "NONE":
            ends = np.float32([0, 6]) if activation == "RELU6" else ()
            name = net.add("Clip" if len(ends) else "Relu", f"{name}.active", name, *ends)
        names[node["name"]] = name
    _, height, width, channels = declared["shape"]
    return net.model([1, channels, height, width], *map(names.get, tflite["outputs"]))
