"""Seeded random calls of ONNX's larger operators, with optional operands and attrs left out."""

from functools import partial
from typing import NamedTuple

import numpy as np

from support.random_signal_layers import SIGNAL_LAYERS


class Layer(NamedTuple):
    inputs: list
    """An operand that is left out is `None`."""
    attrs: dict
    outputs: int = 1


class Draw:
    def __init__(self, rng):
        self.rng = rng

    def int(self, low, high):
        """From low to high, both included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def maybe(self, value):
        return self.pick(value, None)

    def some(self, **attrs):
        return {name: value for name, value in attrs.items() if self.int(0, 2)}

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def shape(self, least=1, most=4):
        return self.ints(self.int(least, most), 1, 5)

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def positive(self, *shape):
        return self.rng.uniform(0.01, 2, shape).astype(np.float32)

    def integers(self, dtype, shape, low=None, high=None):
        info = np.iinfo(dtype)
        return self.rng.integers(
            info.min if low is None else low, info.max if high is None else high, shape, dtype, True
        )

    def tensor(self, *shape):
        return self.pick(
            self.floats(*shape), self.integers("int32", shape, -3, 3), self.integers("int64", shape, -3, 3)
        )


def sliding(draw, *, pools=False):
    """The input's sizes, and the attrs of a window on them."""
    rank = draw.pick(1, 2, 2, 3)
    kernel = draw.ints(rank, 1, 3)
    attrs = draw.some(strides=draw.ints(rank, 1, 3))
    # With auto_pad, onnxruntime ignores dilations, and pads by a negative amount where the stride passes the kernel.
    if draw.int(0, 2) or any(np.greater(attrs.get("strides", 1), kernel)):
        pads = [draw.int(0, size - 1 if pools else 3) for size in kernel * 2]
        attrs |= draw.some(pads=pads, dilations=draw.ints(rank, 1, 2))
    else:
        attrs["auto_pad"] = draw.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    return (
        draw.ints(rank, 5, 9),
        kernel,
        attrs | ({"kernel_shape": kernel} if pools else draw.some(kernel_shape=kernel)),
    )


def filters(draw):
    """The shapes of an input and of its filters, and the attrs."""
    (space, kernel, attrs), group, depth = sliding(draw), draw.pick(1, 1, 2, 3), draw.int(1, 3)
    attrs |= {"group": group} if group > 1 else {}
    return (draw.int(1, 2), group * depth, *space), (group * draw.int(1, 3), depth, *kernel), attrs


def conv(draw):
    x, w, attrs = filters(draw)
    return Layer([draw.floats(*x), draw.floats(*w), draw.maybe(draw.floats(w[0]))], attrs)


def conv_transpose(draw):
    x, w, attrs = filters(draw)
    strides, rank = attrs.get("strides", [1] * len(x[2:])), len(x) - 2
    attrs |= draw.some(output_padding=[draw.int(0, stride - 1) for stride in strides])
    if "pads" in attrs:
        attrs["pads"] = draw.ints(2 * rank, 0, 2)
    elif "auto_pad" not in attrs and draw.int(0, 1):
        attrs["output_shape"] = [
            (size - 1) * stride + draw.int(0, 1) for size, stride in zip(x[2:], strides, strict=True)
        ]
    bias = draw.maybe(draw.floats(w[1] * attrs.get("group", 1)))
    return Layer([draw.floats(*x), draw.floats(x[1], *w[1:]), bias], attrs)


def conv_integer(draw):
    x, w, attrs = filters(draw)
    zeros = [draw.maybe(draw.integers("uint8", ())) for _ in "xw"]
    return Layer([draw.integers("uint8", x), draw.integers("uint8", w), *zeros], attrs)


def quantized(draw, dtype, shape, each=()):
    """Without VNNI, onnxruntime saturates pairs of products, so signed values keep to 7 bits."""
    bounds = (-63, 63) if dtype == "int8" else ()
    return [draw.integers(dtype, shape, *bounds), draw.positive(*each) / 50, np.full(each, draw.int(0, 60), dtype)]


def q_linear_conv(draw):
    x, w, attrs = filters(draw)
    weights = quantized(draw, draw.pick("uint8", "int8"), w, draw.pick((), w[:1]))
    bias = draw.maybe(draw.integers("int32", w[:1], -5000, 5000))
    return Layer([*quantized(draw, "uint8", x), *weights, draw.positive(), draw.integers("uint8", ()), bias], attrs)


def matrices(draw):
    rows, inner, columns = draw.ints(3, 1, 20)
    batch = draw.shape(0, 2)
    right = quantized(draw, draw.pick("uint8", "int8"), (inner, columns), draw.pick((), (columns,)))
    return quantized(draw, "uint8", (*batch, rows, inner)), right


def mat_mul_integer(draw):
    a, b = matrices(draw)
    return Layer([a[0], b[0], draw.maybe(a[2]), draw.maybe(b[2])], {})


def q_linear_mat_mul(draw):
    a, b = matrices(draw)
    return Layer([*a, *b, draw.positive(), draw.integers("uint8", ())], {})


def scales_for(draw, shape):
    """The shape of a scale, and the attrs that go with it."""
    axis, block = draw.axis(len(shape)), draw.int(1, 3)
    blocks = [-(-size // block) if each == axis % len(shape) else size for each, size in enumerate(shape)]
    return draw.pick(((), {}), ((shape[axis],), {"axis": axis}), (blocks, {"axis": axis, "block_size": block}))


def quantize(draw):
    (each, attrs) = scales_for(draw, shape := draw.shape(2))
    zero = draw.maybe(draw.integers(draw.pick("uint8", "int8", "uint16", "int16"), each, 0, 100))
    return Layer(
        [np.round(draw.floats(*shape) * 400) / 4, draw.pick(draw.positive(*each), np.full(each, 0.5, "f4")), zero],
        attrs,
    )


def dequantize(draw):
    (each, attrs), dtype = scales_for(draw, shape := draw.shape(2)), draw.pick("uint8", "int8", "uint16", "int16")
    return Layer([draw.integers(dtype, shape), draw.positive(*each), draw.maybe(draw.integers(dtype, each))], attrs)


def pool(draw, **more):
    space, _, attrs = sliding(draw, pools=True)
    space = draw.pick(space, space, draw.ints(len(space), 2, 3))  # The kernel may be larger.
    attrs |= draw.some(**{name: draw.pick(*choices) for name, choices in more.items()})
    attrs |= {} if "auto_pad" in attrs else draw.some(ceil_mode=1)
    return Layer([draw.floats(*draw.ints(2, 1, 3), *space)], attrs, draw.int(1, 2) if "storage_order" in more else 1)


def image(draw, **attrs):
    return Layer([draw.floats(*draw.shape(3, 5))], draw.some(**attrs))


def by_channel(draw, count, **attrs):
    shape = draw.shape(3, 5)
    return Layer([draw.floats(*shape), *(draw.positive(shape[1]) for _ in range(count))], draw.some(**attrs))


def group_norm(draw):
    groups, each = draw.ints(2, 1, 3)
    x = draw.floats(2, groups * each, *draw.ints(2, 2, 4))
    return Layer(
        [x, draw.floats(x.shape[1]), draw.floats(x.shape[1])], {"num_groups": groups, **draw.some(epsilon=0.1)}
    )


def layer_norm(draw, *, has_bias):
    shape = draw.ints(draw.int(1, 4), 3, 5)
    attrs = draw.some(axis=draw.axis(len(shape)), epsilon=0.01)
    scale, bias = (draw.floats(*shape[attrs.get("axis", -1) :]) for _ in range(2))
    return Layer(
        [draw.floats(*shape), scale, *[draw.maybe(bias)] * has_bias], attrs, draw.pick(1, 3) if has_bias else 1
    )


def resize(draw):
    x, mode = draw.floats(*draw.ints(2, 1, 2), *draw.ints(2, 2, 9)), draw.pick("nearest", "linear", "cubic")
    how = draw.pick(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    )
    attrs = {"mode": mode, "coordinate_transformation_mode": how}
    if mode == "nearest":
        attrs |= draw.some(nearest_mode=draw.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    elif how != "tf_crop_and_resize" and draw.int(0, 1):
        attrs |= {"antialias": 1, **draw.some(exclude_outside=1)}
    attrs |= draw.some(cubic_coeff_a=-0.5, exclude_outside=1) if mode == "cubic" else {}
    leading = 0 if "axes" in (attrs := attrs | draw.some(axes=[2, 3])) else 2
    roi = None
    if how == "tf_crop_and_resize":
        attrs |= draw.some(extrapolation_value=7.0)
        roi = np.float32(
            [*[0] * leading, *draw.rng.uniform(-0.2, 0.4, 2), *[1] * leading, *draw.rng.uniform(0.6, 1.2, 2)]
        )
    sizes = draw.ints(2, 1, 14)
    # onnxruntime copies an axis whose size stays.
    sizes = [new + (new == old) for new, old in zip(sizes, x.shape[2:], strict=True)]
    if draw.int(0, 1):
        scales = [*[1] * leading, *(draw.pick(0.5, 0.7, 1.5, 2, 2.6, 3) for _ in range(2))]
        return Layer([x, roi, np.float32(scales)], attrs)
    return Layer([x, roi, None, np.int64([*x.shape[:leading], *sizes])], attrs)


def upsample(draw, opset):
    scales = np.float32([1, 1, *(draw.pick(*[0.5, 0.7] * (opset == 10), 1, 1.5, 2, 3) for _ in range(2))])
    return Layer([draw.floats(1, 2, *draw.ints(2, 2, 6)), scales], {"opset": opset, **draw.some(mode="linear")})


def top_k(draw):
    x = draw.tensor(*draw.shape())
    attrs = draw.some(axis=draw.axis(x.ndim), largest=0)
    return Layer([x, np.int64([draw.int(0, x.shape[attrs.get("axis", -1)])])], attrs, 2)


def unique(draw):
    x = draw.integers(draw.pick("int64", "int8"), draw.shape(1, 3), -1, 1).astype(draw.pick("int64", "float32"))
    return Layer([x], draw.some(axis=draw.axis(x.ndim), sorted=0), draw.int(1, 4))


def suppression(draw):
    batches, classes, count = *draw.ints(2, 1, 3), draw.int(1, 40)
    thresholds = [draw.maybe(np.float32([draw.rng.uniform(0, 0.8)])) for _ in range(2)]
    most = draw.pick(None, *[np.int64([draw.int(0, 12)])] * 5)
    boxes, scores = draw.positive(batches, count, 4), np.round(draw.positive(batches, classes, count), 1)
    return Layer([boxes, scores, most, *thresholds], draw.some(center_point_box=1))


def scatter_elements(draw, **attrs):
    x = draw.tensor(*draw.shape())
    attrs |= draw.some(
        axis=draw.axis(x.ndim), **({} if attrs else {"reduction": draw.pick("add", "mul", "max", "min")})
    )
    size, shape = x.shape[attrs.get("axis", 0)], [draw.int(1, size) for size in x.shape]
    return Layer(
        [x, draw.integers("int64", shape, -size, size - 1), draw.integers("int8", shape, -3, 3).astype(x.dtype)], attrs
    )


def scatter_nd(draw):
    x, leading = draw.tensor(*draw.shape()), draw.shape(0, 2)
    named = x.shape[: draw.int(1, x.ndim)]
    index = np.stack([draw.integers("int64", leading, -size, size - 1) for size in named], -1)
    updates = draw.integers("int8", [*leading, *x.shape[len(named) :]], -3, 3).astype(x.dtype)
    return Layer([x, index, updates], draw.some(reduction=draw.pick("add", "mul", "max", "min")))


def tensor_scatter(draw):
    shape = draw.shape(3, 4)
    attrs = draw.some(axis=draw.int(1, len(shape) - 1), mode="circular")
    axis = attrs.get("axis", len(shape) - 2)
    length = draw.int(1, shape[axis])
    starts = draw.integers("int64", shape[:1], 0, 20 if "mode" in attrs else shape[axis] - length)
    return Layer(
        [draw.floats(*shape), draw.floats(*shape[:axis], length, *shape[axis + 1 :]), draw.maybe(starts)], attrs
    )


def einsum(draw):
    sizes, has_batch = dict(zip("abcdE", draw.ints(5, 1, 4), strict=True)), draw.int(0, 1)
    terms = ["".join(draw.rng.choice(list(sizes), draw.int(1, 3))) for _ in range(draw.int(1, 3))]
    kept = [label for label in draw.rng.permutation(sorted(set("".join(terms)))) if draw.int(0, 1)]
    equation = ",".join("..." * has_batch + term for term in terms) + draw.pick(
        "", f"->{'...' * has_batch}{''.join(kept)}"
    )
    return Layer([draw.floats(*[2] * has_batch, *map(sizes.get, term)) for term in terms], {"equation": equation})


def attention(draw):
    batch, groups, each, queries, size, past = *draw.ints(3, 1, 2), draw.int(1, 4), draw.int(2, 6), draw.pick(0, 0, 3)
    q, k, v = (draw.floats(batch, heads, queries, size) for heads in (groups * each, groups, groups))
    # In mode 2, onnxruntime gives the lowest finite float for a hidden key.
    attrs = draw.some(scale=0.3, is_causal=1, softcap=1.5, qk_matmul_output_mode=draw.pick(0, 1, 3))
    if draw.int(0, 1):
        q, k, v = (x.transpose(0, 2, 1, 3).reshape(batch, queries, -1) for x in (q, k, v))
        attrs |= {"q_num_heads": groups * each, "kv_num_heads": groups}
    mask = draw.floats(queries, queries + past)
    mask = draw.pick(None, mask, mask > 0)
    cache = [draw.floats(batch, groups, past, size) for _ in range(2 * bool(past))]
    if not past and draw.int(0, 1):
        return Layer([q, k, v, mask, None, None, draw.integers("int64", batch, 0, queries)], attrs)
    return Layer([q, k, v, mask, *cache], attrs, 4)


def rotary(draw):
    batch, heads, length, half = draw.ints(4, 1, 3)
    x, attrs = draw.floats(batch, heads, length, 2 * half + 2), draw.some(interleaved=1, rotary_embedding_dim=2 * half)
    if draw.int(0, 1):
        x, attrs["num_heads"] = x.reshape(batch, length, -1), heads
    ids, width = draw.maybe(draw.integers("int64", (batch, length), 0, 9)), half + ("rotary_embedding_dim" not in attrs)
    if "rotary_embedding_dim" in attrs:
        attrs["num_heads"] = heads
    return Layer([x, *(draw.floats(*((batch, length) if ids is None else (10,)), width) for _ in "cs"), ids], attrs)


def loss(draw, outputs):
    shape = [draw.int(2, 4), 4, *draw.shape(0, 2)]
    labels = draw.integers("int64", [shape[0], *shape[2:]], 0, 3)
    labels.flat[0] = 0
    attrs = draw.some(ignore_index=2, reduction=draw.pick("none", "sum"))
    return Layer([draw.floats(*shape), labels, draw.maybe(draw.positive(4))], attrs, draw.int(1, outputs))


def one_hot(draw):
    index = draw.integers("int64", draw.shape(1, 3), -6, 6)
    return Layer([index, np.int64([draw.int(1, 5)]), draw.floats(2)], draw.some(axis=draw.axis(index.ndim + 1)))


def reverse_sequence(draw):
    x, batch = draw.floats(*draw.shape(2)), draw.int(0, 1)
    lengths = draw.integers("int64", x.shape[batch], 1, x.shape[1 - batch])
    return Layer([x, lengths], {"batch_axis": batch, "time_axis": 1 - batch})


def blocks(draw, *, to_space):
    size, (channels, height, width) = draw.int(1, 3), draw.ints(3, 1, 3)
    shape = (channels * size * size, height, width) if to_space else (channels, height * size, width * size)
    return Layer([draw.floats(2, *shape)], {"blocksize": size, **draw.some(mode="CRD")})


def crop(draw):
    x = draw.floats(*draw.shape(2))
    attrs = draw.some(axes=[draw.axis(x.ndim)])
    return Layer([x, np.int64(draw.ints(1 if attrs else x.ndim, 1, 7))], attrs)


def clip_by_attrs(draw):
    x = np.append(draw.floats(5), [np.inf, -np.inf]).astype(draw.pick("float16", "float32"))
    return Layer([x], {"opset": 10, **draw.some(min=draw.pick(-0.3, -3.4e38), max=draw.pick(0.7, 3.4e38))})


def pad_by_attrs(draw):
    x = draw.floats(*draw.ints(2, 3, 5)).astype(draw.pick("float16", "float32"))
    attrs = draw.some(mode=draw.pick("reflect", "edge"), value=draw.pick(0.3, -3.4e38))
    return Layer([x], {"opset": 10, "pads": draw.ints(4, 0, 2), **attrs})


def batch_norm_in_training(draw):
    inputs, attrs, _ = by_channel(draw, 4, epsilon=0.1, momentum=0.5)
    return Layer(inputs, {"opset": 9, **attrs}, 5)


def window(draw):
    return Layer([np.array(draw.int(2, 20))], draw.some(periodic=0))


def recurrent(draw, gates, **more):
    (steps, batch, features, size), direction = draw.ints(4, 1, 5), draw.pick("forward", "reverse", "bidirectional")
    ways, states = 1 + (direction == "bidirectional"), 1 + (gates == 4)
    inputs = [draw.floats(steps, batch, features), *(draw.floats(ways, gates * size, n) / 2 for n in (features, size))]
    optional = [draw.floats(ways, 2 * gates * size), draw.integers("int32", batch, 0, steps)]
    optional += [draw.floats(ways, batch, size) for _ in range(states)] + [draw.floats(ways, 3 * size)] * (gates == 4)
    attrs = {"hidden_size": size, "direction": direction, **draw.some(**more), **draw.pick({}, {}, {"clip": 0.8})}
    if not draw.int(0, 2):
        names = [draw.pick("Tanh", "Sigmoid", "Softsign", "HardSigmoid") for _ in range(ways * max(gates - 1, 1))]
        count = len(names) if gates == 1 else names.count("HardSigmoid")
        numbers = {"activation_alpha": [0.3] * count, "activation_beta": [0.4] * count} if count else {}
        attrs |= {"activations": names, **numbers}
    return Layer([*inputs, *map(draw.maybe, optional)], attrs, 1 + states)


LAYERS = {
    **SIGNAL_LAYERS,
    "Attention": attention,
    "AveragePool": partial(pool, count_include_pad=[1]),
    "BatchNormalization": partial(by_channel, count=4, epsilon=0.1),
    "BatchNormalization@9": batch_norm_in_training,
    "BlackmanWindow": window,
    "CenterCropPad": crop,
    "Clip@6": clip_by_attrs,
    "Conv": conv,
    "ConvInteger": conv_integer,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": partial(blocks, to_space=True),
    "DequantizeLinear": dequantize,
    "Dropout": lambda draw: Layer([draw.floats(*draw.shape()), draw.maybe(np.array(0.3, "f4"))], {}, draw.int(1, 2)),
    "Dropout@7": lambda draw: Layer([draw.floats(*draw.shape())], {"opset": 9, **draw.some(ratio=0.3)}),
    "DynamicQuantizeLinear": lambda draw: Layer(
        [(draw.floats(*draw.shape()) + draw.int(-3, 3)) * draw.int(0, 3)], {}, 3
    ),
    "Einsum": einsum,
    "EyeLike": lambda draw: Layer([draw.tensor(*draw.shape(2, 2))], draw.some(k=draw.int(-3, 3), dtype=11)),
    "GlobalAveragePool": image,
    "GlobalLpPool": lambda draw: Layer([draw.floats(*draw.shape(3, 5))], {"opset": 21, **draw.some(p=draw.int(1, 3))}),
    "GlobalMaxPool": image,
    "GroupNormalization": group_norm,
    "GRU": partial(recurrent, gates=3, linear_before_reset=1),
    "HammingWindow": window,
    "HannWindow": window,
    "InstanceNormalization": partial(by_channel, count=2, epsilon=0.1),
    "LRN": lambda draw: Layer(
        [draw.floats(*draw.shape(4))], {"size": draw.pick(1, 3, 5), **draw.some(alpha=0.5, beta=0.6, bias=2.0)}
    ),
    "LSTM": partial(recurrent, gates=4, input_forget=1),
    "LayerNormalization": partial(layer_norm, has_bias=True),
    "LpNormalization": lambda draw: image(draw, p=1, axis=draw.axis(3)),
    "LpPool": partial(pool, p=[1, 3]),
    "MatMulInteger": mat_mul_integer,
    "MaxPool": partial(pool, storage_order=[1]),
    "MeanVarianceNormalization": lambda draw: Layer([draw.floats(*draw.ints(4, 3, 5))], draw.some(axes=[1, 2])),
    "NegativeLogLikelihoodLoss": partial(loss, outputs=1),
    "NonMaxSuppression": suppression,
    "OneHot": one_hot,
    "Pad@2": pad_by_attrs,
    "QLinearConv": q_linear_conv,
    "QLinearMatMul": q_linear_mat_mul,
    "QuantizeLinear": quantize,
    "RMSNormalization": partial(layer_norm, has_bias=False),
    "RNN": partial(recurrent, gates=1),
    "Resize": resize,
    "Resize@10": partial(upsample, opset=10),
    "ReverseSequence": reverse_sequence,
    "RotaryEmbedding": rotary,
    "Scatter": partial(scatter_elements, opset=10),
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "SoftmaxCrossEntropyLoss": partial(loss, outputs=2),
    "SpaceToDepth": partial(blocks, to_space=False),
    "TensorScatter": tensor_scatter,
    "TopK": top_k,
    "Trilu": lambda draw: Layer(
        [draw.floats(*draw.shape(2)), draw.maybe(np.array(draw.int(-5, 5)))], draw.some(upper=0)
    ),
    "Unique": unique,
    "Upsample": partial(upsample, opset=9),
}
