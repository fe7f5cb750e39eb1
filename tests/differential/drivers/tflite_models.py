"""Writes .tflite files with LiteRT's own schema, from ops and attrs as the dialect names them."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

PREDICATES = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
WEIGHTED = {"conv_2d", "depthwise_conv_2d", "fully_connected"}
CONSTANTS = {
    **{"reshape": ["shape"], "broadcast_to": ["shape"], "transpose": ["perm"]},
    **{"mean": ["axis"], "pad": ["paddings"], "strided_slice": ["begin", "end", "strides"]},
}
OPTIONS = {
    **{name: name.title().replace("_", "") for name in ("add", "sub", "mul", "div", "softmax", "concatenation")},
    **{"conv_2d": "Conv2D", "depthwise_conv_2d": "DepthwiseConv2D", "fully_connected": "FullyConnected"},
    **{"max_pool_2d": "Pool2D", "average_pool_2d": "Pool2D", "mean": "Reducer", "strided_slice": "StridedSlice"},
}
ENUMERATED = {"padding": schema.Padding, "fused_activation_function": schema.ActivationFunctionType}
DEFAULTS = {"stride_h": 1, "stride_w": 1, "depth_multiplier": 1, "beta": 1.0, "pot_scale_int16": False}


class Builder:
    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.buffers, self.model.subgraphs = 3, [schema.BufferT()], [self.graph]
        self.model.operatorCodes, self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], [], []

    def tensor(self, name, dtype, shape, scale=None, zero_point=0, axis=0):
        made = schema.TensorT()
        made.name, made.type, made.shape = name, getattr(schema.TensorType, dtype.upper()), list(shape)
        if scale is not None and "int" in dtype:
            made.quantization = schema.QuantizationParametersT()
            made.quantization.scale, made.quantization.quantizedDimension = np.ravel(scale).tolist(), axis
            made.quantization.zeroPoint = np.broadcast_to(zero_point, np.size(scale)).tolist()
        self.graph.tensors.append(made)
        return len(self.graph.tensors) - 1

    def input(self, name, array, *quantization):
        self.graph.inputs.append(self.tensor(name, array.dtype.name, array.shape, *quantization))
        return self.graph.inputs[-1]

    def constant(self, name, array, *quantization):
        index = self.tensor(name, array.dtype.name, array.shape, *quantization)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
        return index

    def weights(self, op, result, x, weights, bias, attrs):
        """The indices of a layer's filter and bias."""
        scale, axis = attrs.get("filter_scale"), 3 * (op == "depthwise_conv_2d")
        found = [self.constant(f"{result}/filter", weights, scale, attrs.get("filter_zero_point", 0), axis)]
        before = self.graph.tensors[x].quantization
        joint = before and np.float32(before.scale) * np.float32(scale)
        return [*found, -1 if bias is None else self.constant(f"{result}/bias", bias, joint)]

    def operator(self, op, name, operands, attrs, dtype, shape=(2,)):
        """Gives its result's index. SELECT would keep the shape of a placeholder that had one element."""
        operator, code = schema.OperatorT(), schema.OperatorCodeT()
        builtin = "PADV2" if op == "pad" and operands[1:] else attrs.get("activation", op.upper())
        code.builtinCode = getattr(schema.BuiltinOperator, builtin)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), 2 if op == "broadcast_to" else 1
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        constants = [self.constant(f"{name}/{each}", np.int32(attrs[each])) for each in CONSTANTS.get(op, ())]
        operator.inputs = [operands[0], *constants, *operands[1:]]
        self.graph.outputs = operator.outputs = [self.tensor(name, dtype, shape, *quantization(attrs, "output"))]
        if kind := OPTIONS.get(op):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            options = operator.builtinOptions = getattr(schema, f"{kind}OptionsT")()
            for attr, value in (DEFAULTS | attrs).items():
                if hasattr(options, field := attr[0] + attr.title().replace("_", "")[1:]):
                    setattr(options, field, getattr(ENUMERATED[attr], value) if attr in ENUMERATED else value)
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def packed(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def quantization(attrs, role):
    return attrs.get(f"{role}_scale"), attrs.get(f"{role}_zero_point", 0), attrs.get("quantized_dimension", 0)


def result_dtype(op, inputs, attrs):
    fixed = {"where": "int64", "dequantize": "float32", **dict.fromkeys(PREDICATES, "bool")}
    return fixed.get(op) or attrs.get("out_data_type") or inputs[0 if op in WEIGHTED else -1].dtype.name


def lone_operator(op, inputs, attrs):
    """A model of one operator, and the inputs that it takes. The others are its constants."""
    op, model = op.removeprefix("quantized_"), Builder()
    if op == "pad":
        inputs, attrs = inputs[::2], {**attrs, "paddings": inputs[1]}
    if op == "depthwise_conv_2d":
        attrs = {**attrs, "depth_multiplier": inputs[1].shape[3] // inputs[0].shape[3]}
    if op == "softmax":
        attrs = {"output_scale": 1 / 256, "output_zero_point": -128 * (inputs[0].dtype == "int8"), **attrs}
    if op in ("max_pool_2d", "average_pool_2d", "pad"):  # These keep their input's quantisation.
        attrs = {"output_scale": 1.0, **attrs}
        roles = ["output"] * 2
    else:
        roles = ["input"] if op in (*WEIGHTED, "mean") else [*"xy", *"z" * len(inputs)]
    operands = [
        model.input(f"x{place}", x, *quantization(attrs, role))
        for place, (x, role) in enumerate(zip(inputs, roles, strict=False))
    ]
    if op in WEIGHTED:
        operands += model.weights(op, "y", operands[0], *[*inputs, None][1:3], attrs)
    shape = inputs[0].shape if op == "quantize" else (2,)  # Scales for each channel must suit it from the start.
    model.operator(op, "y", operands, attrs, result_dtype(op, inputs, attrs), shape)
    return model, inputs[: len(model.graph.inputs)]
