"""Seeded random calls of the TOSA operators that are not elementwise. Some break a rule on purpose.

TOSA leaves the order of a sum of floats open. The floats that are summed here are small enough to be summed exactly, so
every order must give the same bits. Rounding is held to TOSA's own bounds in tests/conformance.
"""

from functools import partial

import numpy as np

from support.tensors import edges
from tensorops.schemas.dtypes import DType

FLOATS = ["float16", "bfloat16", "float32"]
INTEGERS = ["int8", "int16", "int32"]
ACCUMULATORS = {"float16": ["float16", "float32"], "bfloat16": ["float32"], "float32": ["float32"]}


def rarely(draw):
    return not draw.int(0, 24)


def off(draw):
    """Mostly 0."""
    return draw.pick(-1, 1) * rarely(draw)


def exact(draw, dtype, shape):
    if dtype in FLOATS:
        return (draw.integers("int8", shape, -4, 4) / 2).astype(DType(dtype).numpy)
    return draw.integers(dtype, shape)


def anything(draw, dtype, shape):
    """With ties, infinities, NaNs and both zeros."""
    if dtype == "bool":
        return np.asarray(draw.rng.random(shape) < draw.pick(0.1, 0.5, 0.9))
    if dtype not in FLOATS:
        return np.asarray(draw.pick(draw.integers(dtype, shape), draw.rng.choice(edges(DType(dtype)), shape)), dtype)
    special = draw.rng.choice([0.0, -0.0, 0.0, -0.0, np.nan, np.inf, -np.inf, -1, 1], shape)
    chosen = np.where(draw.rng.random(shape) < draw.pick(0, 0.3, 1), special, draw.floats(*shape))
    return chosen.astype(DType(dtype).numpy)


def stored(draw, shape, dtype=None):
    return anything(draw, dtype or draw.pick("bool", *INTEGERS, *FLOATS), shape)


def summing(draw, dtype, *zero_points):
    attrs = {name: draw.int(-128, 127) if dtype == "int8" else int(rarely(draw)) for name in zero_points}
    return attrs | {"acc_type": "float16" if rarely(draw) else draw.pick(*ACCUMULATORS.get(dtype, ["int32"]))}


def nan_mode(draw):
    return {"nan_mode": draw.pick("PROPAGATE", "IGNORE")}


def sliding(draw, kernel, *, pools=False):
    """The input's sizes, which mostly fit the windows exactly, and the attrs."""
    stride, dilation = draw.ints(len(kernel), 1, 3), draw.ints(len(kernel), 1, 1 if pools else 3)
    space, pad = [], []
    for length, step, gap in zip(kernel, stride, dilation, strict=True):
        pad += draw.ints(2, 0, length - 1 + rarely(draw) if pools else 3)
        size = (length - 1) * gap + 1 + draw.int(0, 4) * step - sum(pad[-2:])
        space.append((size if size > 0 else (size - 1) % step + 1) + rarely(draw))
    return space, {"pad": pad, "stride": stride, **({"kernel": kernel} if pools else {"dilation": dilation})}


def filtering(draw, x_shape, weight_shape, channels, attrs):
    dtype, count = draw.pick("int8", "int8", "int8", *FLOATS), draw.pick(channels, channels, 1) + rarely(draw)
    bias = draw.integers("int32", count, -(2**20), 2**20) if dtype == "int8" else exact(draw, dtype, count)
    inputs = [exact(draw, dtype, x_shape), exact(draw, dtype, weight_shape), bias]
    return inputs, attrs | summing(draw, dtype, "input_zp", "weight_zp")


def conv(draw, rank):
    kernel, depth, filters = draw.ints(rank, 1, 3), draw.int(1, 9 if rank == 2 else 3), draw.int(1, 5)
    space, attrs = sliding(draw, kernel)
    return filtering(draw, (draw.int(1, 2), *space, depth), (filters, *kernel, depth + rarely(draw)), filters, attrs)


def depthwise(draw):
    kernel, depth, each = draw.ints(2, 1, 4), draw.int(1, 5), draw.int(1, 3)
    space, attrs = sliding(draw, kernel)
    return filtering(draw, (draw.int(1, 2), *space, depth), (*kernel, depth + rarely(draw), each), depth * each, attrs)


def transposed(draw):
    kernel, depth, filters = draw.ints(2, 1, 4), draw.int(1, 5), draw.int(1, 4)
    out_pad = [draw.int(1 - length - rarely(draw), 3) for length in kernel for _ in range(2)]
    attrs = {"out_pad": out_pad, "stride": draw.ints(2, 1, 3)}
    return filtering(draw, (draw.int(1, 2), *draw.ints(2, 1, 6), depth), (filters, *kernel, depth), filters, attrs)


def matmul(draw):
    dtype, batch, (rows, inner, columns) = draw.pick("int8", "int8", *FLOATS), draw.int(1, 3), draw.ints(3, 1, 20)
    rows, inner, columns = draw.pick((rows, inner, columns), draw.ints(3, 1, 4))
    a, b = (
        exact(draw, dtype, (batch, rows, inner)),
        exact(draw, dtype, (batch + rarely(draw), inner + rarely(draw), columns)),
    )
    attrs = summing(draw, dtype, "A_zp", "B_zp")
    attrs["out_dtype"] = attrs.pop("acc_type")
    return [a, b], attrs


def pool(draw, *, averages):
    dtype = draw.pick("int8", "int8", "int16", *FLOATS)
    space, attrs = sliding(draw, draw.ints(2, 1, draw.pick(3, 7)), pools=True)
    x = (exact if averages else anything)(draw, dtype, (draw.int(1, 2), *space, draw.int(1, 4)))
    return [x], attrs | (summing(draw, dtype, "input_zp", "output_zp") if averages else nan_mode(draw))


def axis_of(draw, shape):
    return {"axis": draw.pick(-1, len(shape)) if rarely(draw) else draw.int(0, len(shape) - 1)}


def along(draw, dtypes, values=anything, *, has_nan_mode=False):
    shape = draw.pick(draw.shape(1, 4), draw.shape(1, 4), draw.ints(6, 1, 2), [draw.int(17, 70)])
    return [values(draw, draw.pick(*dtypes), shape)], axis_of(draw, shape) | (nan_mode(draw) if has_nan_mode else {})


def terms(draw, dtype, shape):
    """Some sums of integers overflow."""
    if dtype == "bfloat16":  # It has 8 bits.
        return draw.integers("int8", shape, -1, 1).astype(DType(dtype).numpy)
    return exact(draw, dtype, shape) if dtype in FLOATS else exact(draw, dtype, shape) >> draw.pick(0, 2, 8, 20)


def factors(draw, dtype, shape):
    return draw.rng.choice([1, -1] * (max(shape) // 4 + 1) + [2, 0.5], shape).astype(DType(dtype).numpy)


def box(draw):
    shape = draw.shape()
    start = [draw.int(0, size - 1) for size in shape]
    size = [draw.int(1, size - first) + off(draw) for size, first in zip(shape, start, strict=True)]
    return [stored(draw, shape)], {"start": [first + off(draw) for first in start], "size": size}


def pad(draw):
    x = stored(draw, draw.shape())
    padding = draw.ints(2 * x.ndim, -rarely(draw), 2)
    return [x], {"padding": padding, "pad_const": bool(draw.int(0, 1)) if x.dtype == bool else draw.int(-128, 127)}


def concat(draw):
    first = stored(draw, shape := draw.shape())
    attrs = axis_of(draw, shape)
    shapes = [
        [draw.int(1, 4) if n == attrs["axis"] else size + rarely(draw) for n, size in enumerate(shape)]
        for _ in range(draw.int(0, 3))
    ]
    return [first, *(stored(draw, each, first.dtype.name) for each in shapes)], attrs


def rows(draw, *, scatters):
    batch, count, channels = draw.ints(3, 1, 5)
    values, picked = stored(draw, (batch, count, channels), draw.pick(*INTEGERS, *FLOATS)), draw.int(1, count)
    index = np.int32([draw.rng.choice(count, picked, not scatters or rarely(draw)) for _ in range(batch)]) + off(draw)
    return [values, index, *[stored(draw, (batch, picked, channels), values.dtype.name)] * scatters], {}


def resize(draw):
    mode, shape = draw.pick("NEAREST", "BILINEAR"), [draw.int(1, 2), *draw.ints(2, 1, 6), draw.int(1, 3)]
    dtype = draw.pick("int8", "int8", *FLOATS, *["int16"] * (mode == "NEAREST"))
    attrs = {"scale": [], "offset": [], "border": [], "mode": mode}
    for size in shape[1:3]:
        unit, step = draw.pick(1, 2, 4) if dtype in FLOATS else draw.int(1, 7), draw.int(1, 5)
        offset, border = draw.int(-unit, unit - 1), draw.int(-unit, unit - 1)
        attrs["scale"] += [unit, step]
        attrs["offset"].append(offset)
        attrs["border"].append(border - ((size - 1) * unit - offset + border) % step + off(draw))
    return [exact(draw, dtype, shape)], attrs


def alone(draw):
    return [stored(draw, draw.shape(0, 4))], {}


ORDERED = partial(along, dtypes=[*INTEGERS, *FLOATS], has_nan_mode=True)
TOSA_LAYERS = {
    "tosa.argmax": partial(ORDERED, dtypes=["int8", "int16", *FLOATS]),
    "tosa.avg_pool2d": partial(pool, averages=True),
    "tosa.concat": concat,
    "tosa.const": alone,
    "tosa.const_shape": lambda draw: ([draw.integers("int64", draw.int(1, 6), -9, 2**20)], {}),
    "tosa.conv2d": partial(conv, rank=2),
    "tosa.conv3d": partial(conv, rank=3),
    "tosa.depthwise_conv2d": depthwise,
    "tosa.gather": partial(rows, scatters=False),
    "tosa.identity": alone,
    "tosa.matmul": matmul,
    "tosa.max_pool2d": partial(pool, averages=False),
    "tosa.pad": pad,
    "tosa.reduce_all": partial(along, dtypes=["bool"]),
    "tosa.reduce_any": partial(along, dtypes=["bool"]),
    "tosa.reduce_max": ORDERED,
    "tosa.reduce_min": ORDERED,
    "tosa.reduce_product": partial(along, dtypes=FLOATS, values=factors),
    "tosa.reduce_sum": partial(along, dtypes=["int32", "int32", *FLOATS], values=terms),
    "tosa.resize": resize,
    "tosa.reverse": partial(along, dtypes=["bool", *INTEGERS, *FLOATS]),
    "tosa.scatter": partial(rows, scatters=True),
    "tosa.slice": box,
    "tosa.transpose_conv2d": transposed,
}
