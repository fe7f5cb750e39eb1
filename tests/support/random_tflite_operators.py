"""Seeded random calls of TFLite's activations, reductions, resizes, recurrent layers and ops on shapes and indices.

All are valid, and as in random_tflite_layers.py the floats that are summed are halves.
"""

from functools import partial

import numpy as np

from support.random_tflite_layers import ACTIVATIONS, quantized, scale, values, weighted

i32 = partial(np.array, dtype=np.int32)
ANY = ("float32", "int8", "uint8", "int16", "int32", "int64")
LIMITS = {"int8": (-127, 127), "int16": (-9999, 9999), "int32": (-9999, 9999)}


def some(draw, shape=None, dtypes=ANY):
    return values(draw, draw.pick(*dtypes), draw.shape() if shape is None else shape)


def flags(draw, *names):
    return {name: draw.pick(True, False) for name in names}


def activation(draw, *dtypes, **choices):
    dtype, shape = draw.pick(*dtypes), draw.pick(draw.shape(), [999])
    attrs = quantized(draw, "x", dtype) | quantized(draw, "output", dtype)
    x = draw.floats(*shape) * 3 if dtype == "float32" else values(draw, dtype, shape)
    return [x], attrs | {name: draw.pick(*each) for name, each in choices.items()}


def rsqrt(draw):
    (x,), attrs = activation(draw, "int8", "int16")
    return [np.maximum(x, attrs["x_zero_point"])], attrs


def two(draw, other, *dtypes):
    (x,), attrs = activation(draw, *dtypes)
    shape = [draw.pick(size, size, 1) for size in x.shape[draw.int(0, x.ndim - 1) :]]
    attrs |= quantized(draw, other, x.dtype.name)
    return [x, values(draw, x.dtype.name, shape)], attrs | ({"output_scale": scale(draw, -1)} if other == "y" else {})


def reduction(draw, *dtypes, is_scaled=False):
    x = some(draw, draw.ints(draw.int(1, 3), 1, 3), dtypes) if dtypes else draw.floats(*draw.shape()) > 0
    attrs = flags(draw, "keep_dims")
    if is_scaled and x.itemsize < 4:
        attrs |= quantized(draw, "input", x.dtype.name) | quantized(draw, "output", x.dtype.name, -3)
    x = x.clip(-1.5, 1.5) if x.dtype == "float32" else x % 3 - 1 if x.itemsize >= 4 else x  # Products stay exact.
    return [x, i32([draw.axis(x.ndim) for _ in range(draw.int(1, 3))])], attrs


def along(draw, *dtypes, extra=0, **choices):
    x = some(draw, dtypes=dtypes)
    return [x, i32(draw.axis(x.ndim + extra))], {name: draw.pick(*each) for name, each in choices.items()}


def top_k(draw):
    return [x := some(draw), i32(draw.int(1, x.shape[-1]))], {}


def several(draw, *dtypes):
    x = some(draw, dtypes=dtypes)
    return [x, *(values(draw, x.dtype.name, x.shape) for _ in range(draw.int(1, 3)))], {}


def pack(draw):
    parts, _ = several(draw, *ANY)
    return parts, {"axis": draw.axis(parts[0].ndim + 1)}


def unpack(draw):
    x = some(draw, dtypes=ANY[:-1])
    return [x], {"axis": (axis := draw.axis(x.ndim)), "num": x.shape[axis]}


def split(draw):
    shape, count = draw.shape(), draw.int(1, 3)
    shape[axis := draw.axis(len(shape))] *= count
    return [i32(axis), some(draw, shape)], {"num_splits": count}


def split_v(draw):
    shape, lengths = draw.shape(), draw.ints(draw.int(1, 4), 1, 3)
    shape[axis := draw.axis(len(shape))] = sum(lengths)
    place = draw.axis(len(lengths))
    lengths[place] = draw.pick(-1, lengths[place])
    return [some(draw, shape), i32(lengths), i32(axis)], {"num_splits": len(lengths)}


def squeeze(draw):
    x = some(draw, [draw.pick(1, 1, 2, 3) for _ in range(draw.int(1, 5))])
    units = [axis - draw.pick(0, x.ndim) for axis, size in enumerate(x.shape) if size == 1]
    return [x], {"squeeze_dims": units[: draw.int(0, 2)]}


def box(draw):
    x = some(draw)
    begin = [draw.int(0, size - 1) for size in x.shape]
    lengths = [draw.pick(-1, draw.int(1, size - start)) for size, start in zip(x.shape, begin, strict=True)]
    return [x, i32(begin), i32(lengths)], {}


def range_(draw):
    start, step = draw.int(-9, 9), draw.pick(1, 2, 3, -1, -4)
    return [*map(i32, (start, start + int(np.sign(step)) * draw.int(0, 12), step))], {}


def broadcast_args(draw):
    shape = draw.shape()
    return [i32([draw.pick(1, size, size) for size in shape[draw.int(0, len(shape) - 1) :]]) for _ in range(2)], {}


def mirror_pad(draw):
    x, mode = some(draw), draw.pick("REFLECT", "SYMMETRIC")
    return [x, i32([draw.ints(2, 0, size - (mode == "REFLECT")) for size in x.shape])], {"mode": mode}


def gather(draw):
    x = some(draw)
    batch_dims = draw.int(0, axis := draw.int(0, x.ndim - 1))
    index = draw.integers(draw.pick("int32", "int64"), [*x.shape[:batch_dims], *draw.shape(0, 2)], 0, x.shape[axis] - 1)
    from_end = index.ndim * draw.pick(0, batch_dims < index.ndim)
    return [x, np.asarray(index)], {"axis": axis - draw.pick(0, x.ndim), "batch_dims": batch_dims - from_end}


def gather_nd(draw):
    x, outer = some(draw), draw.shape(0, 2)
    columns = [draw.integers("int32", outer, 0, size - 1) for size in x.shape[: draw.int(1, x.ndim)]]
    return [x, np.stack(columns, -1)], {}


def embedding_lookup(draw):
    table = some(draw, draw.shape(2, 3), ("float32", "int8"))
    inputs, attrs = [draw.integers("int32", [draw.int(1, 6)], 0, len(table) - 1), table], {}
    if table.dtype == "int8":
        attrs = {"value_scale": [scale(draw) for _ in range(draw.pick(1, len(table)))], "out_data_type": "float32"}
    return inputs, attrs


def one_hot(draw):
    index, both = draw.integers("int32", draw.shape(1, 3), -1, 4), some(draw, [2], ("float32", "int32"))
    return [index, i32(draw.int(1, 4)), both[0, ...], both[1, ...]], {"axis": draw.int(-1, index.ndim)}


def update_slice(draw):
    x = some(draw, dtypes=("float32", "int8", "int32"))
    update = values(draw, x.dtype.name, [draw.pick(size, draw.int(1, size)) for size in x.shape])
    return [x, update, i32(draw.ints(x.ndim, -1, 4))], {}


def resize(draw, *pairs):
    shape, dtype = [draw.int(1, 2), *draw.ints(2, 1, 9), draw.int(1, 3)], draw.pick(*ANY[:4])
    x = draw.floats(*shape) if dtype == "float32" else values(draw, dtype, shape)
    corners, centres = draw.pick((False, False), (True, False), (False, True), *pairs)
    return [x, i32(draw.ints(2, 1, draw.pick(4, 25)))], {"align_corners": corners, "half_pixel_centers": centres}


def blocks(draw, *powers):
    size = draw.int(1, 3)
    shape = [draw.int(1, 2) * size**power for power in powers]
    return [some(draw, shape, ("float32", "int8", "uint8", "int32"))], {"block_size": size}


def space_to_batch(draw):
    block = draw.ints(draw.int(1, 2), 1, 3)
    ends = [draw.ints(2, 0, 2) for _ in block]
    space = [length * draw.int(1, 2) + -sum(pair) % length for length, pair in zip(block, ends, strict=True)]
    x = some(draw, [draw.int(1, 2), *space, draw.int(1, 2)], ANY[:3])
    return [x, i32(block), i32(ends)], {"output_zero_point": draw.int(0, 9)} if x.itemsize == 1 else {}


def batch_to_space(draw):
    block = draw.ints(draw.int(1, 2), 1, 3)
    x = some(draw, [draw.int(1, 2) * int(np.prod(block)), *draw.ints(len(block), 3, 4), draw.int(1, 2)], ANY[:3])
    return [x, i32(block), i32([draw.ints(2, 0, 1) for _ in block])], {}


def transpose_conv(draw):
    window, steps, space = (np.array(draw.ints(2, 1, most)) for most in (4, 3, 4))
    batch, depth, filters, padding = draw.int(1, 2), draw.pick(1, 3, 19), draw.int(1, 3), draw.pick("SAME", "VALID")
    sizes = (space - 1) * steps + (window if padding == "VALID" else 1) + [draw.int(0, step - 1) for step in steps]
    attrs = {"padding": padding, "stride_h": int(steps[0]), "stride_w": int(steps[1])}
    shapes = [batch, *space, depth], [filters, *window, depth]
    (x, weights, bias), attrs = weighted(draw, *shapes, filters, attrs, is_grouped=True)
    if (x.dtype, weights.dtype) == ("float32", "int8"):  # LiteRT scales each term, which is exact for powers of two.
        x = draw.integers("uint8", x.shape).astype(x.dtype) / 64
        x[:, 0, 0, 0], attrs["filter_scale"] = 255 / 64, [2.0 ** draw.int(-9, -5) for _ in range(filters)]
    return [i32([batch, *sizes, filters]), weights, x, bias][: draw.pick(3, 4, 4)], attrs


def batch_matmul(draw):
    pairs = [("float32", "float32"), ("int8", "int8"), ("int16", "int16"), ("int16", "int8"), ("float32", "int8")]
    (left, right), (rows, depth, columns), batch = (
        draw.pick(*pairs),
        draw.ints(3, 1, 9),
        draw.ints(draw.int(0, 2), 1, 3),
    )
    attrs = flags(draw, "adj_x", "adj_y", "asymmetric_quantize_inputs")
    x = values(draw, left, [*batch, *[rows, depth][:: -1 if attrs["adj_x"] else 1]])
    stack = [draw.pick(size, 1) for size in batch[draw.int(0, len(batch)) :]]
    y = values(draw, right, [*stack, *[depth, columns][:: -1 if attrs["adj_y"] else 1]])
    attrs |= (
        quantized(draw, "x", left)
        | quantized(draw, "y", right)
        | quantized(draw, "output", left, 6 if right == "int16" else -1)
    )
    return [x, y], attrs | ({"y_zero_point": 0} if left != right else {})


def lstm(draw):
    dtype, kind = draw.pick(("float32", "float32"), ("float32", "int8"), ("int8", "int8"), ("int8", "int8"))
    (batch, steps), features, size = draw.ints(2, 1, 4), draw.pick(1, 3, 20), draw.pick(1, 2, 17)
    attrs = flags(draw, "time_major", "asymmetric_quantize_inputs")
    attrs |= {"fused_activation_function": "TANH", "cell_clip": draw.pick(0.0, 0.7, 10.0)}

    def tensor(dtype, *shape):
        return draw.floats(*shape) / 4 if dtype == "float32" else draw.integers(dtype, shape, *LIMITS[dtype])

    x = tensor(dtype, *((steps, batch) if attrs["time_major"] else (batch, steps)), features)
    weights = [tensor(kind, size, depth) for depth in [features] * 4 + [size] * 4]
    biases = [tensor("int32" if dtype == "int8" else dtype, size) for _ in range(4)]
    states = [tensor(each, batch, size) for each in (dtype, "int16" if dtype == "int8" else dtype)]
    if kind == "int8":
        attrs["weight_scales"] = [scale(draw, -8, 1) for _ in weights]
    if dtype == "int8":
        attrs |= quantized(draw, "input", dtype, -6) | {"cell_state_scale": 2.0 ** draw.int(-15, -9)}
        for role in ("output_state", "hidden"):
            attrs |= {f"{role}_scale": scale(draw, -7, 1), f"{role}_zero_point": draw.int(-20, 20)}
    return [x, *weights, *biases, *states], attrs


def svdf(draw):
    (batch, units, rank), (features, memory) = draw.ints(3, 1, 3), draw.ints(2, 1, 9)
    filters, is_float = units * rank, draw.pick(True, False)
    shapes = [batch, features], [filters, features], [filters, memory], [units], [batch, filters * memory]
    if is_float:
        attrs = {"rank": rank, "fused_activation_function": draw.pick(*ACTIVATIONS)}
        inputs = [values(draw, "float32", shape) for shape in shapes]
        if draw.pick(True, False):  # int8 weights, and an input that is quantised without loss
            attrs |= {
                "weights_feature_scale": 0.5,
                "weights_time_scale": 0.25,
                **flags(draw, "asymmetric_quantize_inputs"),
            }
            inputs[:3] = abs(inputs[0]), *(draw.integers("int8", shape, -9, 9) for shape in shapes[1:3])
            inputs[0][:, 0] = 127.5 if attrs["asymmetric_quantize_inputs"] else 63.5
        return inputs, attrs
    dtypes = ["int8", "int8", "int16", "int32", "int16"]
    attrs = {"rank": rank, "fused_activation_function": "RELU", "weights_feature_scale": scale(draw)}
    attrs |= quantized(draw, "input", "int8") | quantized(draw, "output", "int8", -2)
    attrs |= {"weights_time_scale": scale(draw, -14), "state_scale": scale(draw, -8)}
    return [draw.integers(dtype, shape, *LIMITS[dtype]) for dtype, shape in zip(dtypes, shapes, strict=True)], attrs


def of_floats(*dtypes, **choices):
    return lambda draw: activation(draw, "float32", *dtypes, **choices)


_OPERATORS = {
    "add_n": lambda draw: several(draw, "float32", "int32"),
    "arg_max": lambda draw: along(draw, *ANY[:3], "int32", output_type=["int32", "int64"]),
    "arg_min": lambda draw: along(draw, *ANY[:3], "int32", output_type=["int32", "int64"]),
    "batch_matmul": batch_matmul,
    "batch_to_space_nd": batch_to_space,
    "broadcast_args": broadcast_args,
    "cumsum": lambda draw: along(draw, "float32", "int32", "int64", exclusive=[True, False], reverse=[True, False]),
    "depth_to_space": lambda draw: blocks(draw, 0, 0, 0, 2),
    "dynamic_update_slice": update_slice,
    "elu": of_floats(),
    "embedding_lookup": embedding_lookup,
    "expand_dims": lambda draw: along(draw, *ANY, extra=1),
    "fill": lambda draw: ([i32(draw.shape()), np.asarray(some(draw, (), ("float32", "int32", "int64")))], {}),
    "gather": gather,
    "gather_nd": gather_nd,
    "gelu": of_floats("int8", "uint8", "int16", approximate=[True, False]),
    "hard_swish": of_floats("int8", "uint8"),
    "l2_normalization": lambda draw: ([some(draw, dtypes=["float32"])], {}),
    "leaky_relu": of_floats("int8", "uint8", "int16", alpha=[0.01, 0.2, 0.5, 1.5, -0.3]),
    "log_softmax": of_floats(),
    "mirror_pad": mirror_pad,
    "one_hot": one_hot,
    "pack": pack,
    "prelu": lambda draw: two(draw, "alpha", *ANY[:3]),
    "quantized_elu": lambda draw: activation(draw, "int8"),
    "quantized_rsqrt": rsqrt,
    "quantized_squared_difference": lambda draw: two(draw, "y", "int8"),
    "range": range_,
    "reduce_all": reduction,
    "reduce_any": reduction,
    "reduce_max": lambda draw: reduction(draw, *ANY),
    "reduce_min": lambda draw: reduction(draw, *ANY),
    "reduce_prod": lambda draw: reduction(draw, "float32", "int32", "int64"),
    "relu_0_to_1": of_floats(),
    "resize_bilinear": resize,
    "resize_nearest_neighbor": lambda draw: resize(draw, (True, True)),
    "reverse_v2": lambda draw: ([x := some(draw), i32([draw.axis(x.ndim)])], {}),
    "shape": lambda draw: ([some(draw)], {"out_type": draw.pick("int32", "int64")}),
    "slice": box,
    "space_to_batch_nd": space_to_batch,
    "space_to_depth": lambda draw: blocks(draw, 0, 1, 1, 0),
    "split": split,
    "split_v": split_v,
    "squeeze": squeeze,
    "sum": lambda draw: reduction(draw, *ANY, is_scaled=True),
    "svdf": svdf,
    "tile": lambda draw: ([x := some(draw), i32(draw.ints(x.ndim, 1, 2))], {}),
    "topk_v2": top_k,
    "transpose_conv": transpose_conv,
    "unidirectional_sequence_lstm": lstm,
    "unpack": unpack,
    "zeros_like": lambda draw: ([some(draw, dtypes=("float32", "int32", "int64"))], {}),
}
TFLITE_OPERATORS = {f"tflite.{name}": call for name, call in _OPERATORS.items()}
