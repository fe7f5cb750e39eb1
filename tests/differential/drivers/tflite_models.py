"""Writes .tflite files with LiteRT's own schema, from ops and attrs as the dialect names them."""

from itertools import chain, repeat

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

PREDICATES = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
WEIGHTED = {"conv_2d", "depthwise_conv_2d", "fully_connected"}
KEEPING = {"max_pool_2d", "average_pool_2d", "pad", "space_to_batch_nd"}  # their input's quantisation
LSTM = "unidirectional_sequence_lstm"
CONSTANTS = {
    **{"reshape": ["shape"], "broadcast_to": ["shape"], "transpose": ["perm"]},
    **{"mean": ["axis"], "pad": ["paddings"], "strided_slice": ["begin", "end", "strides"]},
}
KNOWN = {
    **dict.fromkeys(["sum", "arg_max", "arg_min", "topk_v2", "cumsum", "expand_dims", "tile", "reverse_v2"], (1,)),
    **{f"reduce_{name}": (1,) for name in ("max", "min", "prod", "any", "all")},
    **dict.fromkeys(["mirror_pad", "one_hot", "resize_bilinear", "resize_nearest_neighbor"], (1,)),
    **dict.fromkeys(["split_v", "slice", "space_to_batch_nd", "batch_to_space_nd"], (1, 2)),
    **{"split": (0,), "fill": (0,), "range": (0, 1, 2), "broadcast_args": (0, 1)},
    **{"transpose_conv": (0, 1, 3), "svdf": (1, 2, 3), LSTM: range(1, 13)},
}
"""The places of the operands that a model holds as constants."""
ROLES = {
    **dict.fromkeys([*WEIGHTED, "mean", "sum"], ("input",)),
    **dict.fromkeys(KEEPING, ("output",) * 2),
    "prelu": ("x", "alpha"),
    "embedding_lookup": ("lookup", "value"),
    "transpose_conv": ("output_shape", "filter", "input", "bias"),
    "svdf": ("input", "weights_feature", "weights_time", "bias", "state"),
    LSTM: ("input", *map(str, range(12)), "output_state", "cell_state"),
}
"""What the attrs call each operand, if not x and y."""
OPTIONS = {
    **{name: name.title().replace("_", "") for name in KNOWN if name.startswith(("arg", "resize", "split"))},
    **{name: name.title().replace("_", "") for name in ("cumsum", "mirror_pad", "one_hot", "transpose_conv", "gelu")},
    **{name: name.title().replace("_", "") for name in ("leaky_relu", "depth_to_space", "space_to_depth", "gather")},
    **{name: name.title() for name in ("shape", "squeeze", "pack", "unpack")},
    **{name: "Reducer" for name in KNOWN if name.startswith(("sum", "reduce"))},
    **{"batch_matmul": "BatchMatMul", "l2_normalization": "L2Norm", "svdf": "SVDF", LSTM: "UnidirectionalSequenceLSTM"},
    **{name: name.title().replace("_", "") for name in ("add", "sub", "mul", "div", "softmax", "concatenation")},
    **{"conv_2d": "Conv2D", "depthwise_conv_2d": "DepthwiseConv2D", "fully_connected": "FullyConnected"},
    **{"max_pool_2d": "Pool2D", "average_pool_2d": "Pool2D", "mean": "Reducer", "strided_slice": "StridedSlice"},
}
ENUMERATED = {"padding": schema.Padding, "fused_activation_function": schema.ActivationFunctionType}
ENUMERATED |= {"mode": schema.MirrorPadMode, "out_type": schema.TensorType, "output_type": schema.TensorType}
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
                    setattr(options, field, getattr(ENUMERATED[attr], value.upper()) if attr in ENUMERATED else value)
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
    stated = fixed.get(op) or attrs.get("out_data_type") or attrs.get("out_type") or attrs.get("output_type")
    places = {"transpose_conv": 2, **dict.fromkeys(["split", "fill", "embedding_lookup", "one_hot"], -1)}
    return stated or inputs[places.get(op, -1 if op.startswith("select") else 0)].dtype.name


def lone_operator(op, inputs, attrs):
    """A model of one operator, and the inputs that it takes, which are named x0 and so on by their places in the op."""
    op, model, given = op.removeprefix("quantized_"), Builder(), dict(enumerate(inputs))
    if op == "pad":
        attrs = {**attrs, "paddings": given.pop(1)}
    if op == "depthwise_conv_2d":
        attrs = {**attrs, "depth_multiplier": inputs[1].shape[3] // inputs[0].shape[3]}
    if op == "softmax":
        usual = {"int8": (2**-8, -128), "int16": (2**-15, 0)}.get(inputs[0].dtype.name, (2**-8, 0))
        scale, zero_point = (2**-16, -(2**15)) if "out_data_type" in attrs else usual
        attrs = {"output_scale": scale, "output_zero_point": zero_point, **attrs}
    if op in KEEPING:
        attrs = {"output_scale": 1.0, **attrs}
    if op == "transpose_conv" and "input_scale" in attrs:
        attrs = {**attrs, "bias_scale": np.float32(attrs["input_scale"]) * np.float32(attrs["filter_scale"])}
    if op == LSTM:
        attrs = {f"{place}_scale": scale for place, scale in enumerate(attrs.get("weight_scales", ()))} | attrs
        attrs |= {f"output_{each}": attrs.get(f"hidden_{each}") for each in ("scale", "zero_point")}
    operands, fed = [], []
    for (place, x), role in zip(given.items(), chain(ROLES.get(op, "xy"), repeat("z")), strict=False):
        if op in WEIGHTED and place:
            operands += model.weights(op, "y", operands[0], *[*inputs, None][1:3], attrs)
            break
        is_known = place in KNOWN.get(op, ())
        scales = quantization(attrs, "z" if is_known and op in KEEPING else role)
        operands.append((model.constant if is_known else model.input)(f"x{place}", x, *scales))
        model.graph.tensors[-1].isVariable = role.endswith("state")
        fed += [] if is_known else [x]
    if op == LSTM:
        operands = [*operands[:9], -1, -1, -1, *operands[9:13], -1, -1, *operands[13:], -1, -1, -1, -1]
    # Scales for each channel must suit it from the start, and SLICE keeps a shape that has no free size.
    shape = {"quantize": inputs[0].shape, "slice": ()}.get(op, (2,))
    model.operator(
        op, "y", operands, {"values_count": len(inputs), **attrs}, dtype := result_dtype(op, inputs, attrs), shape
    )
    (operator,) = model.graph.operators
    further = ["int32"] if op == "topk_v2" else [dtype] * (attrs.get("num_splits", attrs.get("num", 1)) - 1)
    operator.outputs += [model.tensor(f"y{place}", each, shape) for place, each in enumerate(further, 1)]
    if "hidden_scale" in attrs:
        operator.intermediates = [model.tensor(f"i{n}", "int8", [0], *quantization(attrs, "hidden")) for n in range(5)]
    return model, fed
