"""Seeded random calls of the TFLite operators that models are made of, in float32, quantised and with int8 weights.

Floats that are summed are halves, which any order sums exactly, so every result must have LiteRT's bits.
"""

from functools import partial

import numpy as np

ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU_N1_TO_1", "RELU6"]
MIXED = [("float32", "int8"), ("int16", "int8")]


def scale(draw, middle=-5, spread=2):
    exponent = draw.rng.uniform(middle - spread, middle + spread)
    return float(np.float32(2 ** draw.pick(exponent, exponent, round(exponent))))  # Powers of two make ties.


def quantized(draw, role, dtype, middle=-5):
    if dtype == "float32":
        return {}
    zero_point = 0 if dtype in ("int16", "int32") else int(draw.integers(dtype, ()))
    return {f"{role}_scale": scale(draw, middle), f"{role}_zero_point": zero_point}


def values(draw, dtype, shape):
    if dtype == "float32":
        return (draw.integers("int8", shape, -8, 8) / 2).astype(dtype)
    return draw.integers(dtype, shape)


def weighted(draw, x_shape, filter_shape, channels, attrs, *, is_grouped=False):
    """Under floats, LiteRT needs a scale for each channel of a grouped convolution."""
    dtype, kind = draw.pick(*[("int8", "int8")] * 3, ("uint8", "uint8"), ("float32", "float32"), *MIXED)
    is_hybrid = (dtype, kind) == MIXED[0]
    x = draw.floats(*x_shape) if is_hybrid else values(draw, dtype, x_shape)
    weights = draw.integers(kind, filter_shape, -127) if kind == "int8" else values(draw, kind, filter_shape)
    bias = values(draw, dtype, [channels]) if dtype == "float32" else draw.integers("int32", [channels], -9999, 9999)
    bias = bias.astype("int64") << 8 if dtype == "int16" else bias
    attrs |= quantized(draw, "input", dtype) | quantized(draw, "output", dtype, -1)
    if kind == "uint8":
        attrs |= quantized(draw, "filter", kind)
    elif kind == "int8":
        attrs["filter_scale"] = [
            scale(draw) for _ in range(channels if is_hybrid and is_grouped else draw.pick(1, channels))
        ]
        if is_hybrid and draw.pick(True, False):  # Equal scales select another kernel.
            attrs["filter_scale"] = attrs["filter_scale"][:1] * len(attrs["filter_scale"])
    return [x, weights, bias], attrs | {"fused_activation_function": draw.pick(*ACTIVATIONS)}


def sliding(draw, window, channels, dilation=(1, 1)):
    padding = draw.pick("SAME", "VALID")
    least = [(length - 1) * gap + 1 if padding == "VALID" else 1 for length, gap in zip(window, dilation, strict=True)]
    shape = [draw.int(1, 2), *(size + draw.int(0, 6) for size in least), channels]
    return shape, {"padding": padding, "stride_h": draw.int(1, 3), "stride_w": draw.int(1, 3)}


def convolution(draw, *, is_depthwise):
    window, dilation, depth = draw.ints(2, 1, 3), draw.pick([1, 1], draw.ints(2, 1, 3)), draw.pick(1, 2, 3, 19)
    groups = depth if is_depthwise else draw.pick(1, 1, 1, 2)
    filters = groups * draw.int(1, 3)
    shape, attrs = sliding(draw, window, depth if is_depthwise else depth * groups, dilation)
    attrs |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    filter_shape = [1, *window, filters] if is_depthwise else [filters, *window, depth]
    return weighted(draw, shape, filter_shape, filters, attrs, is_grouped=is_depthwise or groups > 1)


def fully_connected(draw):
    units, depth = draw.pick(1, 2, 5, 18), draw.pick(1, 3, 4, 35)
    attrs = draw.some(keep_num_dims=True, asymmetric_quantize_inputs=True)
    inputs, attrs = weighted(draw, [*draw.shape(0, 2), depth], [units, depth], units, attrs)
    return inputs[: draw.pick(2, 3, 3)], attrs


def pool(draw):
    window, dtype = draw.ints(2, 1, 4), draw.pick("int8", "int8", "uint8", "int16", "float32")
    shape, attrs = sliding(draw, window, draw.int(1, 3))
    attrs |= {"filter_height": window[0], "filter_width": window[1], **quantized(draw, "output", dtype)}
    return [values(draw, dtype, shape)], attrs | {"fused_activation_function": draw.pick(*ACTIVATIONS)}


def mean(draw):
    shape, dtype = draw.shape(), draw.pick("int8", "int8", "uint8", "int16", "float32")
    attrs = {"axis": [draw.axis(len(shape)) for _ in range(draw.int(1, 3))], **draw.some(keep_dims=True)}
    before = quantized(draw, "input", dtype)
    kept = {name.replace("input", "output"): value for name, value in before.items()}
    return [values(draw, dtype, shape)], attrs | before | draw.pick(kept, quantized(draw, "output", dtype))


def softmax(draw):
    shape, dtype = [*draw.shape(0, 3), draw.pick(1, 2, 10, 300)], draw.pick("int8", "int8", "uint8", "int16", "float32")
    attrs = {"beta": draw.pick(1.0, 1.0, 0.5, 3.0)} | (
        {} if dtype == "float32" else {"x_scale": scale(draw, -12 if dtype == "int16" else -4, 4)}
    )
    attrs |= draw.pick({}, {"out_data_type": "int16"}) if dtype == "int8" else {}
    return [values(draw, dtype, shape)], attrs


def relu(draw):
    dtype = draw.pick("int8", "uint8", "int16")
    attrs = quantized(draw, "x", dtype) | quantized(draw, "output", dtype)
    return [values(draw, dtype, draw.shape())], attrs | {"activation": draw.pick(*ACTIVATIONS[2:])}


def by_table(draw, output_scale, middle):
    """LiteRT takes one scale and zero point for each function's result."""
    if (dtype := draw.pick("int8", "uint8", "int16")) == "int16":
        return [values(draw, dtype, draw.pick(draw.shape(), [999]))], {
            "output_scale": 2**-15,
            "x_scale": scale(draw, -12),
        }
    attrs = {"output_scale": output_scale, "output_zero_point": middle + 128 * (dtype == "uint8")}
    return [values(draw, dtype, draw.pick(draw.shape(), [999]))], attrs | quantized(draw, "x", dtype)


def quantize(draw):
    before = draw.pick("float32", "float32", "int8", "uint8", "int16", "int32")
    targets = {"float32": ["int8", "uint8", "int16"], "int16": ["int8", "int16", "int32"], "int32": ["int8", "int16"]}
    after = draw.pick(*targets.get(before, ["int8", "uint8"]))
    attrs = quantized(draw, "x", before) | quantized(draw, "output", after)
    x = values(draw, "int16" if before == "int32" else before, draw.shape()).astype(before)
    if before == "float32":  # with ties
        x = draw.pick(draw.floats(*x.shape) * 4, x * np.float32(attrs["output_scale"]))
    return [x], attrs | {"out_data_type": after}


def dequantize(draw):
    shape, dtype = draw.shape(), draw.pick("int8", "int8", "uint8", "int16", "float16")
    if dtype == "float16":
        return [draw.floats(*shape).astype(dtype)], {}
    attrs, axis = quantized(draw, "x", dtype), draw.int(0, len(shape) - 1)
    if dtype != "int16" and draw.pick(True, False):
        attrs |= {"x_scale": [scale(draw) for _ in range(shape[axis])], "quantized_dimension": axis}
    return [values(draw, dtype, shape)], attrs


def pad(draw):
    shape, dtype = draw.shape(), draw.pick("int8", "uint8", "float32", "int32")
    attrs = {"output_zero_point": int(draw.integers(dtype, ()))} if dtype.endswith("8") else {}
    inputs = [values(draw, dtype, shape), draw.integers("int32", (len(shape), 2), 0, 2), values(draw, dtype, ())]
    return [*map(np.asarray, inputs[: draw.pick(2, 2, 3)])], attrs


def concatenation(draw):
    shape, dtype = draw.shape(), draw.pick("int8", "float32", "int32", "int64")
    axis, parts = draw.axis(len(shape)), []
    for _ in range(draw.int(1, 3)):
        shape[axis] = draw.int(1, 3)
        parts.append(values(draw, dtype, shape))
    return parts, {"axis": axis}


def strided_slice(draw):
    shape = draw.shape()
    count = draw.pick(len(shape), len(shape), draw.int(1, len(shape)))
    attrs = {"begin": draw.ints(count, -6, 6), "end": draw.ints(count, -6, 6)}
    attrs |= {"strides": [draw.pick(1, 1, 1, 2, 3, -1, -2) for _ in range(count)]}
    attrs |= draw.some(begin_mask=draw.int(0, 2**count - 1), end_mask=draw.int(0, 2**count - 1))
    place, mask = draw.int(0, count - 1), draw.pick(None, "shrink_axis_mask", "ellipsis_mask", "new_axis_mask")
    if mask == "shrink_axis_mask":
        attrs["begin"][place], attrs["strides"][place] = draw.axis(shape[place]), 1
    return [values(draw, draw.pick("int8", "float32", "int32"), shape)], attrs | ({mask: 1 << place} if mask else {})


TFLITE_LAYERS = {
    "tflite.average_pool_2d": pool,
    "tflite.concatenation": concatenation,
    "tflite.conv_2d": partial(convolution, is_depthwise=False),
    "tflite.depthwise_conv_2d": partial(convolution, is_depthwise=True),
    "tflite.dequantize": dequantize,
    "tflite.fully_connected": fully_connected,
    "tflite.max_pool_2d": pool,
    "tflite.mean": mean,
    "tflite.pad": pad,
    "tflite.quantize": quantize,
    "tflite.quantized_logistic": partial(by_table, output_scale=1 / 256, middle=-128),
    "tflite.quantized_relu": relu,
    "tflite.quantized_tanh": partial(by_table, output_scale=1 / 128, middle=0),
    "tflite.softmax": softmax,
    "tflite.strided_slice": strided_slice,
}
