"""What the TOSA reference model must be told of the operators that are not elementwise."""

import ml_dtypes
import numpy as np
from tosa_tools import tosa_serializer as tosa

FLOATS = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32"}
CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d")
REDUCTIONS = [f"reduce_{how}" for how in ("all", "any", "max", "min", "product", "sum")]
ZERO_POINTS = {
    **dict.fromkeys(CONVOLUTIONS, ("input_zp", "weight_zp")),
    "avg_pool2d": ("input_zp", "output_zp"),
    "matmul": ("A_zp", "B_zp"),
}


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def tosa_dtype(dtype):
    return getattr(tosa.DType, FLOATS.get(dtype.name) or dtype.name.upper())


def slid(x, kernel, channels, attrs):
    pad, stride, dilation = attrs["pad"], attrs["stride"], attrs.get("dilation", [1, 1])
    spans = [(length - 1) * gap + 1 for length, gap in zip(kernel, dilation, strict=True)]
    sizes = [(x[1 + n] + pad[2 * n] + pad[2 * n + 1] - span) // stride[n] + 1 for n, span in enumerate(spans)]
    return [x[0], *sizes, channels]


def spread(x, w, _, *, out_pad, stride, **attrs):
    return [x[0], *((x[1 + n] - 1) * stride[n] + sum(out_pad[2 * n : 2 * n + 2]) + w[1 + n] for n in (0, 1)), w[0]]


def resized(x, *, scale, offset, border, mode):
    sizes = [((x[1 + n] - 1) * scale[2 * n] - offset[n] + border[n]) // scale[2 * n + 1] + 1 for n in (0, 1)]
    return [x[0], *sizes, x[3]]


def joined(*parts, axis):
    return [sum(part[axis] for part in parts) if n == axis else size for n, size in enumerate(parts[0])]


RESULTS = {
    **dict.fromkeys(["conv2d", "conv3d"], lambda x, w, _, **attrs: slid(x, w[1:-1], w[0], attrs)),
    "depthwise_conv2d": lambda x, w, _, **attrs: slid(x, w[:2], w[2] * w[3], attrs),
    "transpose_conv2d": spread,
    **dict.fromkeys(["avg_pool2d", "max_pool2d"], lambda x, **attrs: slid(x, attrs["kernel"], x[3], attrs)),
    "matmul": lambda a, b, **_: [*a[:2], b[2]],
    **dict.fromkeys(REDUCTIONS, lambda x, axis, **_: [1 if n == axis else size for n, size in enumerate(x)]),
    "argmax": lambda x, axis, **_: [size for n, size in enumerate(x) if n != axis],
    "slice": lambda x, start, size: size,
    "pad": lambda x, padding, **_: [size + sum(padding[2 * n : 2 * n + 2]) for n, size in enumerate(x)],
    "concat": joined,
    "gather": lambda values, indices: [*indices, values[2]],
    "resize": resized,
    **dict.fromkeys(["reverse", "scatter", "identity", "const", "const_shape"], lambda x, *others, **_: x),
}
"""From the operands' shapes and the attrs, the result's shape."""


def result_of(name, inputs, attrs):
    dtype = inputs[0].dtype.name
    widens = name in (*CONVOLUTIONS, "matmul") or attrs.get("mode") == "BILINEAR"
    if name == "argmax" or (widens and dtype == "int8"):
        dtype = "int32"
    shape = RESULTS[name](*(x.shape for x in inputs), **attrs)
    return numpy_dtype(attrs.get("out_dtype", dtype)), [max(size, 1) for size in shape]


def attributes_of(name, x, attrs):
    given = {**attrs, "local_bound": False}
    given["nan_mode"] = getattr(tosa.NanPropagationMode, attrs.get("nan_mode", "PROPAGATE"))
    given["mode"] = getattr(tosa.ResizeMode, attrs.get("mode", "NEAREST"))
    given["acc_type"] = tosa_dtype(numpy_dtype(attrs.get("acc_type", "int32")))
    fields = {
        **dict.fromkeys(CONVOLUTIONS, "pad stride dilation local_bound acc_type"),
        "transpose_conv2d": "out_pad stride local_bound acc_type",
        "avg_pool2d": "kernel stride pad acc_type",
        "max_pool2d": "kernel stride pad nan_mode",
        **dict.fromkeys([*REDUCTIONS, "concat", "reverse"], "axis"),
        **dict.fromkeys(["argmax", "reduce_max", "reduce_min"], "axis nan_mode"),
        "resize": "mode",
    }
    return [given[field] for field in fields.get(name, "").split()]


def write_constant(block, name, values):
    attribute = tosa.TosaSerializerAttribute()
    if name == "const":
        block.addTensor("output", values.shape, tosa_dtype(values.dtype), values)
        attribute.ConstAttribute()
    else:
        block.addShape("output", len(values), values)
        attribute.ConstShapeAttribute()
    block.addOperator(getattr(tosa.Op, name.upper()), [], ["output"], attribute)
    block.addOutput("output")
