"""Seeded random calls of onnxruntime's own operators. Its uint8 by int8 sums saturate, so weights have 7 bits."""

from functools import partial

import numpy as np

from support.random_layers import Layer, sliding

ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh"), ()),
    **{"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")},
}
OF_GEMM = {
    **ACTIVATIONS,
    "Softplus": (),
    "Softsign": (),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
}


def scale(draw, *shape):
    return draw.positive(*shape) / np.float32(20)


def steps(draw, dtype, *shape):
    return draw.integers(dtype, shape)


def weights(draw, dtype, *shape):
    return draw.integers(dtype, shape, *((-64, 63) if dtype == "int8" else (0, 255)))


def gelu(draw, has_bias=False, **attrs):
    x = draw.floats(*draw.shape()) * 3
    return Layer([x, draw.floats(x.shape[-1])][: 1 + has_bias], draw.some(**attrs))


def simplified_layer_normalization(draw):
    x = draw.floats(*draw.shape())
    axis = draw.axis(x.ndim)
    return Layer([x, draw.floats(*x.shape[axis:])], {"axis": axis, **draw.some(epsilon=0.1)}, 2)


def skip_layer_normalization(draw, vectors):
    x = draw.floats(*draw.ints(2, 1, 4), draw.int(4, 40))
    skip = draw.floats(*draw.pick(x.shape, x.shape[1:], (1, *x.shape[1:])))
    gamma, *others = (draw.floats(x.shape[2]) for _ in range(vectors))
    return Layer([x, skip, gamma, *map(draw.maybe, others)], draw.some(epsilon=0.1), 4)


def embed_layer_normalization(draw, is_quantized=False):
    shape, size, has_segments = draw.ints(2, 1, 5), draw.int(4, 20), draw.int(0, 1)
    ids, segments, places = (draw.integers("int32", shape, 0, 5) for _ in range(3))
    mask = draw.maybe(np.int32(np.arange(shape[1]) < draw.integers("int32", (shape[0], 1), 0, 5)))
    make = partial(steps, draw, "uint8") if is_quantized else draw.floats

    def five(each):
        return [None if n == 2 and not has_segments else each(n) for n in range(5)]

    inputs = [ids, segments if has_segments else None, *five(lambda n: make(*[6] * (n < 3), size)), mask]
    if is_quantized:
        return Layer([*inputs, *five(lambda n: scale(draw)), *five(lambda n: make())], draw.some(epsilon=0.1), 2)
    return Layer([*inputs, draw.pick(None, places, places[:1])], draw.some(epsilon=0.1), 3)


def fused_mat_mul(draw):
    stack, (rows, inner, columns) = draw.ints(draw.int(0, 2), 1, 3), draw.ints(3, 1, 9)
    inputs, attrs = [], draw.some(alpha=0.3)
    for name, x in (("A", draw.floats(*stack, rows, inner)), ("B", draw.floats(*stack, inner, columns))):
        attrs |= {f"trans{name}": draw.int(0, 1), f"transBatch{name}": draw.int(0, len(stack) > 0)}
        x = x.swapaxes(-1, -2) if attrs[f"trans{name}"] else x
        inputs.append(np.moveaxis(x, -2, 0) if attrs[f"transBatch{name}"] else x)
    return Layer(inputs, attrs)


def transposing(draw, a, b):
    attrs = draw.some(transA=draw.int(0, 1), transB=draw.int(0, 1), alpha=0.7)
    return a.T if attrs.get("transA") else a, b.T if attrs.get("transB") else b, attrs


def fused_gemm(draw):
    (rows, inner, columns), activation = draw.ints(3, 1, 9), draw.pick(*OF_GEMM)
    a, b, attrs = transposing(draw, draw.floats(rows, inner), draw.floats(inner, columns))
    attrs |= {f"activation_{name}": float(draw.positive()) for name in OF_GEMM[activation]} | draw.some(beta=0.5)
    return Layer([a, b, draw.maybe(draw.floats(columns))], attrs | {"activation": activation})


def fused_conv(draw):
    choices, (batch, channels, filters), group = (
        {**ACTIVATIONS, "HardSwish": (), "Clip": ("low", "high")},
        draw.ints(3, 1, 3),
        draw.int(1, 2),
    )
    sizes, kernel, attrs = sliding(draw)
    residual = None
    if draw.int(0, 1):
        attrs, residual = {"auto_pad": "SAME_UPPER"}, draw.floats(batch, filters * group, *sizes)
    attrs |= {"group": group, "activation": (activation := draw.pick(*choices))}
    if count := len(choices[activation]):
        attrs["activation_params"] = sorted(draw.positive(count).tolist())
    x, w = draw.floats(batch, channels * group, *sizes), draw.floats(filters * group, channels, *kernel)
    return Layer([x, w, draw.maybe(draw.floats(len(w))), residual], attrs)


def quantized_matrix(draw, dtype, inner, columns):
    each = draw.pick((), (columns,))
    return weights(draw, dtype, inner, columns), scale(draw, *each) / 9, weights(draw, dtype, *each)


def integer_product(draw, is_dynamic=False):
    shape, columns = draw.shape(2, 3), draw.int(1, 20)
    b, b_scale, b_zero = quantized_matrix(draw, draw.pick("uint8", "int8"), shape[-1], columns)
    b_zero, bias, a_zero = map(draw.maybe, (b_zero, draw.floats(columns), steps(draw, "uint8")))
    if is_dynamic:
        return Layer([draw.floats(*shape), b, b_scale, b_zero, bias], {})
    return Layer([steps(draw, "uint8", *shape), b, scale(draw), b_scale, a_zero, b_zero, bias], {})


def q_gemm(draw):
    (rows, inner, columns), (left, right) = (
        draw.ints(3, 1, 20),
        draw.pick(["uint8"] * 2, ["uint8", "int8"], ["int8"] * 2),
    )
    b, *scaling = quantized_matrix(draw, right, inner, columns)
    a, b, attrs = transposing(draw, steps(draw, left, rows, inner), b)
    c = draw.maybe(draw.integers("int32", draw.pick((columns,), (rows, 1), (rows, columns)), -999, 999))
    return Layer(
        [a, scale(draw), steps(draw, left), b, *scaling, c, *draw.pick([], [scale(draw), steps(draw, left)])], attrs
    )


def dynamic_quantize_lstm(draw):
    (length, batch, features, size), dtype = draw.ints(4, 1, 5), draw.pick("uint8", "int8")
    direction = draw.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    each = draw.pick((ways,), (ways, 4 * size))
    w, r = (weights(draw, dtype, ways, rows, 4 * size) for rows in (features, size))
    shapes = (ways, 8 * size), (ways, batch, size), (ways, batch, size), (ways, 3 * size)
    bias, *states = (draw.maybe(draw.floats(*shape)) for shape in shapes)
    zeros = np.full(each, 120 * (dtype == "uint8"), dtype)
    scalings = [scale(draw, *each) / 9, zeros, scale(draw, *each) / 9, zeros]
    attrs = {"direction": direction, "hidden_size": size, **draw.some(input_forget=draw.int(0, 1))}
    return Layer([draw.floats(length, batch, features), w, r, bias, None, *states, *scalings], attrs, 3)


def mat_mul_n_bits(draw):
    bits, size, inner, columns = draw.pick(2, 4, 4, 8), draw.pick(16, 32, 128), draw.int(1, 300), draw.int(1, 40)
    count = -(-inner // size)
    inner = draw.pick(inner, count * size)
    zeros = [None, steps(draw, "uint8", columns, -(-count * bits // 8)), *[draw.positive(columns, count)] * (bits == 4)]
    groups = (
        draw.pick(None, None, draw.integers("int32", inner, 0, count - 1)) if bits == 4 and inner % size == 0 else None
    )
    a, b = draw.floats(*draw.shape(1, 2), inner), steps(draw, "uint8", columns, count, size * bits // 8)
    zeros = zeros if groups is None else zeros[::2]  # With g_idx, onnxruntime passes over packed zero points.
    inputs = [a, b, scale(draw, columns, count) / 2**bits, draw.pick(*zeros), groups, draw.maybe(draw.floats(columns))]
    return Layer(inputs, {"K": inner, "N": columns, "bits": bits, "block_size": size})


def gather_block_quantized(draw):
    bits, size, rows, count = draw.pick(2, 4, 8), draw.pick(16, 32), draw.shape(1, 2), draw.int(1, 5)
    data, zeros = (steps(draw, "uint8", *rows, -(-each * bits // 8)) for each in (count * size, count))
    picked = draw.integers(draw.pick("int32", "int64"), draw.shape(1, 2), -rows[0], rows[0] - 1)
    attrs = {"bits": bits, "block_size": size, "quantize_axis": len(rows)}
    return Layer([data, picked, scale(draw, *rows, count), draw.maybe(zeros)], attrs)


def conversion(draw, is_quantizing=False):
    shape, dtype = draw.shape(), draw.pick("uint8", "int8", "uint16", "int16")
    axis = draw.axis(len(shape))
    each, x = draw.pick((), (shape[axis],)), draw.floats(*shape) if is_quantizing else steps(draw, dtype, *shape)
    return Layer([x, scale(draw, *each), steps(draw, dtype, *each)], {"axis": axis})


def quantized(draw, *shapes):
    """A tensor, a scale and a zero point for each shape, and then the result's two. A shared scale makes ties."""
    dtype, shared = draw.pick("uint8", "int8"), scale(draw)

    def scaling():
        return [draw.pick(scale(draw), shared, shared * 2), steps(draw, dtype)]

    return [*(each for shape in shapes for each in (steps(draw, dtype, *shape), *scaling())), *scaling()]


def binary(draw):
    shape = draw.ints(3, 2, 12)
    shapes = [shape, draw.pick(shape, shape, [], shape[2:], [shape[1], 1])]
    return Layer(quantized(draw, *draw.pick(shapes, shapes[::-1])), {})


def unary(draw, **attrs):
    return Layer(quantized(draw, draw.ints(2, 9, 30)), draw.some(**attrs))


def softmax(draw):
    x, x_scale, x_zero, _, _ = quantized(draw, draw.ints(draw.int(1, 3), 2, 9))
    result = np.float32(draw.pick(1 / 255, 1 / 256, 0.01)), x.dtype.type(np.iinfo(x.dtype).min)
    x = x // draw.pick(1, 64)
    return Layer([x, x_scale, x_zero, *result], {"axis": draw.axis(x.ndim), "opset": draw.pick(11, 13)})


def pool(draw, is_global=False):
    (sizes, kernel, attrs), (batch, channels), is_last = sliding(draw, pools=True), draw.ints(2, 1, 4), draw.int(0, 1)
    attrs.pop("dilations", None)
    attrs |= draw.some(ceil_mode=draw.int(0, 1), count_include_pad=draw.int(0, 1))
    sizes = draw.pick(sizes, sizes, sizes, kernel)
    shape = [batch, *sizes, channels] if is_last else [batch, channels, *sizes]
    return Layer(quantized(draw, shape), {**({} if is_global else attrs), "channels_last": is_last})


def where(draw):
    shape = draw.shape()
    inputs = quantized(draw, shape, draw.pick(shape, shape[-1:]))
    return Layer([draw.floats(*shape) > 0, *inputs], {})


def concat(draw):
    shape = draw.shape()
    *inputs, y_scale, y_zero = quantized(draw, *[shape] * draw.int(2, 3))
    return Layer([y_scale, y_zero, *inputs], {"axis": draw.axis(len(shape))})


def masking(draw, batch, length, total):
    """A mask, and the attrs of every attention. A row may be all hidden, so mask_filter_value is small."""
    ends = draw.integers("int32", batch, 0, total)
    masks = [ends, *(draw.integers("int32", shape, 0, 1) for shape in ((batch, total), (batch, length, total)))]
    attrs = {"mask_filter_value": draw.pick(-3.0, -50.0), **draw.some(scale=0.3, unidirectional=draw.int(0, 1))}
    return draw.pick(None, *masks), attrs


def attention_bias(draw, batch, heads, length, total):
    return draw.maybe(draw.floats(draw.pick(1, batch), draw.pick(1, heads), length, total))


def attention(draw, is_quantized=False):
    (batch, length, heads, size, features), held = draw.ints(5, 1, 4), draw.pick(0, 3)
    mask, attrs = masking(draw, batch, length, length + held)
    if mask is not None and mask.ndim == 1 and draw.int(0, 1):
        mask = np.concat([mask, draw.integers("int32", batch, 0, 2)])
    past, widths = draw.floats(2, batch, heads, held, size) if held else None, [heads * size] * 3
    attrs["num_heads"] = heads
    if is_quantized:
        w, w_scale, w_zero = quantized_matrix(draw, draw.pick("uint8", "int8"), features, sum(widths))
        x, bias = steps(draw, "uint8", batch, length, features), draw.floats(sum(widths))
        return Layer([x, w, bias, scale(draw) / 4, w_scale, mask, steps(draw, "uint8"), w_zero, past], attrs, 2)
    if not held and draw.int(0, 1):
        attrs["qkv_hidden_sizes"] = widths = [*widths[:2], heads * draw.int(1, 5)]
    inputs = [draw.floats(batch, length, features), draw.floats(features, sum(widths)), draw.floats(sum(widths))]
    bias = None if held else attention_bias(draw, batch, heads, length, length)
    return Layer([*inputs, mask, past, bias], attrs, 2 - ("qkv_hidden_sizes" in attrs))


def multi_head_attention(draw):
    (batch, length, heads, size), held = draw.ints(4, 1, 4), draw.pick(0, 0, 3)
    keys = length if held else draw.int(1, 5)
    mask, attrs = masking(draw, batch, length, keys + held)
    is_by_head = not held and draw.int(0, 1)
    k, v = draw.floats(2, *((batch, heads, keys, size) if is_by_head else (batch, keys, heads * size)))
    inputs = [draw.floats(batch, length, heads * size), k, v, draw.maybe(draw.floats(3 * heads * size)), mask]
    inputs += [attention_bias(draw, batch, heads, length, keys + held)]
    past = draw.floats(2, batch, heads, held, size) if held else []
    return Layer([*inputs, *past], attrs | {"num_heads": heads}, 1 if is_by_head else 4)


def rotary_embedding(draw):
    (batch, length, heads), size = draw.ints(3, 1, 4), 2 * draw.int(2, 5)
    attrs = draw.pick({}, {"num_heads": heads, "rotary_embedding_dim": draw.pick(2, size)}) | draw.some(interleaved=1)
    x = draw.floats(*draw.pick((batch, heads, length, size), (batch, length, heads * size)))
    positions = draw.integers("int64", draw.pick((1,), (batch, length)), 0, 4)
    return Layer([x, positions, *draw.floats(2, 9, attrs.get("rotary_embedding_dim", size) // 2)], attrs)


def group_query_attention(draw):
    (batch, length, groups, each), size, held = draw.ints(4, 1, 3), draw.pick(16, 32), draw.pick(0, 5)
    batch = 1 if held and length > 1 else batch
    starts = draw.integers("int32", batch, 1, held) if held else np.zeros(batch, "int32")
    heads, total = groups * each, starts.max() + length
    given = [draw.floats(batch, length, count * size) for count in (heads, groups, groups)]
    given = draw.pick(given, [np.concat(given, 2), None, None])
    past = draw.floats(2, batch, groups, draw.pick(starts.max(), 12), size) if held else [None, None]
    attrs = draw.some(scale=0.1, softcap=2.0, smooth_softmax=draw.int(0, 1))
    attrs |= draw.pick({}, {"local_window_size": draw.int(1, 4)}, {"causal": 0})
    rotation = [None] * 3
    if draw.int(0, 1):
        attrs |= {"do_rotary": 1, "rotary_interleaved": draw.int(0, 1)}
        rotation = [
            *draw.floats(2, 16, draw.pick(8, size // 2)),
            draw.maybe(draw.integers("int64", (batch, length), 0, 9)),
        ]
    rest = [attention_bias(draw, batch, heads, length, total), draw.maybe(draw.floats(heads))]
    inputs = [*given, *past, starts + length - 1, total, *rotation, *rest]
    return Layer(inputs, attrs | {"num_heads": heads, "kv_num_heads": groups}, 3)


ORT_LAYERS = {
    "Attention": attention,
    "BiasGelu": partial(gelu, has_bias=True),
    "DequantizeLinear": conversion,
    "DynamicQuantizeLSTM": dynamic_quantize_lstm,
    "DynamicQuantizeMatMul": partial(integer_product, is_dynamic=True),
    "EmbedLayerNormalization": embed_layer_normalization,
    "FastGelu": lambda draw: gelu(draw, draw.int(0, 1)),
    "FusedConv": fused_conv,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_mat_mul,
    "GatherBlockQuantized": gather_block_quantized,
    "Gelu": gelu,
    "GroupQueryAttention": group_query_attention,
    "MatMulIntegerToFloat": integer_product,
    "MatMulNBits": mat_mul_n_bits,
    "MultiHeadAttention": multi_head_attention,
    "QAttention": partial(attention, is_quantized=True),
    "QEmbedLayerNormalization": partial(embed_layer_normalization, is_quantized=True),
    "QGemm": q_gemm,
    "QLinearAdd": binary,
    "QLinearAveragePool": pool,
    "QLinearConcat": concat,
    "QLinearGlobalAveragePool": partial(pool, is_global=True),
    "QLinearLeakyRelu": partial(unary, alpha=0.25),
    "QLinearMul": binary,
    "QLinearSigmoid": unary,
    "QLinearSoftmax": softmax,
    "QLinearWhere": where,
    "QuantizeLinear": partial(conversion, is_quantizing=True),
    "QuickGelu": partial(gelu, alpha=1.0),
    "RotaryEmbedding": rotary_embedding,
    "SimplifiedLayerNormalization": simplified_layer_normalization,
    "SkipLayerNormalization": partial(skip_layer_normalization, vectors=3),
    "SkipSimplifiedLayerNormalization": partial(skip_layer_normalization, vectors=2),
}
