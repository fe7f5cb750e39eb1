"""Quantised TFLite ops at thousands of scales, bit for bit against LiteRT's reference kernels.

Whether a kernel combines scales in float32 or in float64 seldom shows at random. So half of the output scales put the
multiplier within a last bit of a short fraction, where many results lie next to a tie.
DIFFERENTIAL_CALLS and DIFFERENTIAL_SEED vary the calls.
"""

import os
import zlib
from functools import partial

import numpy as np
import pytest

from support.engines import engine_with, run
from support.random_tflite_layers import ACTIVATIONS
from support.runtimes import Refusal, needs_runtimes
from tensorops.schemas.errors import Unprocessable

pytestmark = needs_runtimes

SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
BYTES = ("int8", "uint8")


def scale(rng, low=-9, high=-2):
    return float(np.float32(2 ** rng.uniform(low, high)))


def spread(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def levels(rng, dtype):
    return np.arange(256, dtype="uint8").view(dtype) if dtype in BYTES else spread(rng, dtype, 1024)


def zero_point(rng, dtype):
    return 0 if dtype == "int16" else int(spread(rng, dtype))


def quantized(rng, role, dtype, *exponents):
    return {f"{role}_scale": scale(rng, *exponents), f"{role}_zero_point": zero_point(rng, dtype)}


def output(rng, dtype, step, exponent):
    """The quantisation under which `step` comes to about 2^exponent of the result's steps."""
    fraction = rng.choice([rng.uniform(0.5, 1), rng.choice([4, 5, 6, 7]) / 8])
    factor = fraction * 2.0 ** (exponent + rng.integers(-1, 2))
    return {"output_scale": float(np.float32(step / factor)), "output_zero_point": zero_point(rng, dtype)}


def fused(rng):
    return {"fused_activation_function": str(rng.choice(ACTIVATIONS))}


def summed(rng, dtype):
    attrs = quantized(rng, "x", dtype) | quantized(rng, "y", dtype) | fused(rng)
    attrs |= output(rng, dtype, attrs[rng.choice(["x_scale", "y_scale"])], -1)
    return [spread(rng, dtype, 2048), spread(rng, dtype, 2048)], attrs


def summed_by_shifts(rng, dtype):
    """LiteRT takes a scale for a power of two if its logarithm is within 0.001 of a whole number."""
    shifts = rng.permutation([0, rng.choice([0, -1, -2, -7, -14, -15, 1])]).tolist()
    exponents = np.array([*shifts, 0]) - rng.integers(16) + rng.choice([0, 0, 0, 0, 0.0009, -0.0011], 3)
    attrs = dict(zip(("x_scale", "y_scale", "output_scale"), (2.0**exponents).tolist(), strict=True))
    return [levels(rng, dtype), levels(rng, dtype)], attrs | fused(rng) | {"pot_scale_int16": True}


def product(rng, dtype):
    attrs = quantized(rng, "x", dtype) | quantized(rng, "y", dtype) | fused(rng)
    attrs |= output(rng, dtype, attrs["x_scale"] * attrs["y_scale"], -6 if dtype in BYTES else -12)
    return [spread(rng, dtype, 8192), spread(rng, dtype, 8192)], attrs


def layer(rng, dtype, x_shape, filter_shape):
    """Each has 32 channels. Weights of -1 to 1 keep the sums small, so that ties are many."""
    attrs = quantized(rng, "input", dtype) | fused(rng) | {"filter_scale": (first := scale(rng))}
    attrs |= output(rng, dtype, attrs["input_scale"] * first, -1)
    if dtype == "uint8":
        attrs["filter_zero_point"] = int(rng.integers(1, 255))
    elif rng.random() < 0.5:
        factors = rng.choice([0, 1e-33, 0.25, 0.5, 0.75, 1, *rng.uniform(0.1, 1, 6)], 32)
        attrs["filter_scale"] = np.float32(first * factors).tolist()
    weights = (rng.integers(-1, 2, filter_shape) + attrs.get("filter_zero_point", 0)).astype(dtype)
    return [spread(rng, dtype, *x_shape), weights, rng.integers(-99, 99, 32, "int32")], attrs


def mean(rng, dtype):
    count, attrs = int(rng.choice([1, 2, 3, 4, 7, 49])), quantized(rng, "input", dtype)
    attrs |= output(rng, dtype, attrs["input_scale"], 0) | {"axis": [1, 2], "keep_dims": bool(rng.integers(2))}
    return [spread(rng, dtype, 1, count, 1, 512)], attrs


def relu(rng, dtype):
    attrs = quantized(rng, "x", dtype) | {"activation": str(rng.choice(ACTIVATIONS[2:]))}
    return [levels(rng, dtype)], attrs | output(rng, dtype, attrs["x_scale"], 0)


def activation_range(rng, dtype):
    """The activation's bounds lie next to a tie."""
    activation, bound = [("RELU6", 6), ("RELU_N1_TO_1", 1)][rng.integers(2)]
    attrs = {"output_scale": bound / (rng.integers(1, 120) + 0.5), "output_zero_point": zero_point(rng, dtype)}
    attrs |= {"filter_height": 1, "filter_width": 1, "fused_activation_function": activation}
    return [levels(rng, dtype).reshape(1, 1, 1, -1)], attrs


def softmax(rng, dtype):
    return [spread(rng, dtype, 128, 4)], {
        "x_scale": scale(rng, -10, 0),
        "beta": float(rng.choice([1, scale(rng, -2, 2)])),
    }


def by_table(rng, dtype, output_scale, middle):
    attrs = {"output_scale": output_scale, "output_zero_point": middle + 128 * (dtype == "uint8")}
    return [levels(rng, dtype)], attrs | quantized(rng, "x", dtype)


def per_channel(rng, role, dtype):
    scales, points = ([draw() for _ in range(8)] for draw in (partial(scale, rng), partial(zero_point, rng, dtype)))
    return {f"{role}_scale": scales, f"{role}_zero_point": points, "quantized_dimension": 1}


def quantize(rng, dtype):
    attrs = per_channel(rng, "output", dtype) if rng.random() < 0.5 else quantized(rng, "output", dtype)
    halves = rng.integers(-300, 300, (16, 8, 4)) / 2
    return [np.float32(halves * np.reshape(attrs["output_scale"], (-1, 1)))], attrs | {"out_data_type": dtype}


def requantize(rng, dtype):
    attrs, after = quantized(rng, "x", dtype), str(rng.choice(["int8", "int16" if dtype == "int16" else "uint8"]))
    attrs |= output(rng, after, attrs["x_scale"], np.iinfo(after).bits - np.iinfo(dtype).bits)
    return [levels(rng, dtype)], attrs | {"out_data_type": after}


def dequantize(rng, dtype):
    attrs = per_channel(rng, "x", dtype) if dtype in BYTES and rng.random() < 0.5 else quantized(rng, "x", dtype)
    return [levels(rng, dtype).reshape(-1, 8, 4)], attrs


ALL = (*BYTES, "int16")
FAMILIES = {
    "add": ("quantized_add", summed, ALL),
    "sub": ("quantized_sub", summed, ALL),
    "add by shifts": ("quantized_add", summed_by_shifts, ["int16"]),
    "sub by shifts": ("quantized_sub", summed_by_shifts, ["int16"]),
    "mul": ("quantized_mul", product, ALL),
    "conv": ("conv_2d", partial(layer, x_shape=(1, 6, 6, 2), filter_shape=(32, 1, 1, 2)), BYTES),
    "depthwise": ("depthwise_conv_2d", partial(layer, x_shape=(1, 6, 6, 32), filter_shape=(1, 1, 2, 32)), BYTES),
    "dense": ("fully_connected", partial(layer, x_shape=(36, 2), filter_shape=(32, 2)), BYTES),
    "mean": ("mean", mean, BYTES),
    "relu": ("quantized_relu", relu, BYTES),
    "activation": ("max_pool_2d", activation_range, ALL),
    "softmax": ("softmax", softmax, BYTES),
    "logistic": ("quantized_logistic", partial(by_table, output_scale=1 / 256, middle=-128), BYTES),
    "tanh": ("quantized_tanh", partial(by_table, output_scale=1 / 128, middle=0), BYTES),
    "quantize": ("quantize", quantize, ALL),
    "requantize": ("quantize", requantize, ALL),
    "dequantize": ("dequantize", dequantize, ALL),
}
CALLS = -(-int(os.environ.get("DIFFERENTIAL_CALLS", 2000)) // len(FAMILIES))


@pytest.mark.parametrize("family", FAMILIES)
def test_litert_gives_the_same_bits(runtimes, family):
    (name, draw, dtypes), engine = FAMILIES[family], engine_with(backend="reference")
    complaints, compared = [], 0
    for number in range(CALLS):
        dtype = dtypes[number % len(dtypes)]
        inputs, attrs = draw(np.random.default_rng([SEED, zlib.crc32(family.encode()), number]), dtype)
        theirs = runtimes.run(f"tflite.{name}", inputs, attrs)
        try:
            ours = run(engine, f"tflite.{name}", *inputs, **attrs)
        except Unprocessable as error:
            complaints += [(number, dtype, error.detail)] * (not isinstance(theirs, Refusal))
            continue
        compared += 1
        if isinstance(theirs, Refusal):
            complaints.append((number, dtype, theirs.reason))
        elif (ours.dtype, ours.shape, ours.tobytes()) != (theirs.dtype, theirs.shape, theirs.tobytes()):
            complaints.append((number, dtype, f"{(ours != theirs).sum()} differ", attrs))
    assert not complaints, f"{len(complaints)} of {CALLS} calls"
    assert compared > CALLS * 0.7
