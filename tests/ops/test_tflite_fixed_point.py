"""TFLite's requantisation, against its kernels' formulas in Python's integers."""

import math
from fractions import Fraction

import numpy as np
import pytest

from support.engines import compiling_engine, run
from support.tensors import assert_same_bits

ROUNDINGS = ["twice", "once", "float64"]
RANGES = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


@pytest.fixture(scope="module")
def compiling():
    return compiling_engine()


def wrapped(x):
    return (x + 2**31) % 2**32 - 2**31


def nearest(x):
    """With a half rounded away from zero."""
    return math.floor(abs(Fraction(x)) + Fraction(1, 2)) * (-1 if x < 0 else 1)


def fixed_point(factor):
    fraction, exponent = math.frexp(factor)
    multiplier = nearest(fraction * 2**31)
    multiplier, exponent = (2**30, exponent + 1) if multiplier == 2**31 else (multiplier, exponent)
    return (multiplier, exponent) if exponent >= -31 else (0, 0)


def multiplied(x, multiplier, exponent, rounding):
    if rounding == "once":
        return (x * multiplier + 2 ** (30 - exponent)) >> 31 - exponent
    product = wrapped(x << max(exponent, 0)) * multiplier
    high = (product + 2**30) // 2**31 if product >= 0 else -((2**30 - 1 - product) // 2**31)
    mask = 2 ** max(-exponent, 0) - 1
    return (high >> max(-exponent, 0)) + ((high & mask) > (mask >> 1) + (high < 0))


def scaled(x, factor, rounding):
    return nearest(x * factor) if rounding == "float64" else multiplied(x, *fixed_point(factor), rounding)


def stored(steps, dtype, zero_point, scale=1, activation="NONE"):
    limits = np.iinfo(dtype)
    low, high = (end if end is None else zero_point + nearest(float32(end / scale)) for end in RANGES[activation])
    steps = np.array(steps, object) + zero_point
    steps = steps.clip(limits.min if low is None else low, limits.max if high is None else high)
    return steps.clip(limits.min, limits.max).astype(dtype)


def float32(x):
    return float(np.float32(x))


def any_of(rng, dtype, size):
    """Half of them are the dtype's ends."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.where(rng.random(size) < 0.5, rng.choice([low, high], size), rng.integers(low, high, size)).astype(dtype)


def zero_point_of(rng, dtype):
    return 0 if dtype == "int16" else int(any_of(rng, dtype, ()))


def scales_of(rng, exponents, count):
    """Powers of two make ties. The last fraction, times 1 + 2^-15, makes a multiplier of 2^31 - 2."""
    fractions = [rng.choice([0.5, 0.75, rng.uniform(0.5, 1), 1 - 2**-15]) for _ in range(count)]
    return [float32(fraction * 2.0 ** rng.integers(*exponents)) for fraction in fractions]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.slow
def test_a_layer_scales_any_sum(reference, compiling, rounding):
    rng, channels = np.random.default_rng(1), 35
    for number in range(96):
        dtype, activation = str(rng.choice(["int8", "uint8"])), str(rng.choice(list(RANGES)))
        exponents = [(-12, -4), (-34, 0), (-2, 1), (-34, 29)][number % 4]
        scales = scales_of(rng, exponents, 1 if number % 3 == 2 else channels)
        before, after, zero_point = float(rng.choice([1, 1 + 2**-15])) / 16, 1 / 16, zero_point_of(rng, dtype)
        factors = np.broadcast_to([before * scale / after for scale in scales], channels)
        ties = ((rng.integers(-260, 260, channels) + 0.5) / factors).clip(-(2**31), 2**31 - 1).astype("int32")
        bias = np.where(rng.random(channels) < 0.7, ties, any_of(rng, "int32", channels))
        x = np.arange(7, dtype=dtype).reshape(-1, 1)
        attrs = {"input_scale": before, "input_zero_point": 3, "filter_scale": scales, "output_scale": after}
        attrs |= {"output_zero_point": zero_point, "fused_activation_function": activation, "rounding": rounding}
        pairs = list(zip(bias.tolist(), factors.tolist(), strict=True))
        steps = [[scaled(wrapped(each + row), factor, rounding) for each, factor in pairs] for row in range(-3, 4)]
        for engine in (reference, compiling)[: 1 + (number < 4)]:
            actual = run(engine, "tflite.fully_connected", x, np.ones((channels, 1), dtype), bias, **attrs)
            assert_same_bits(actual, stored(steps, dtype, zero_point, after, activation))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
@pytest.mark.slow
def test_a_pair_is_combined_at_any_scales(reference, compiling, name, rounding):
    rng = np.random.default_rng(2)
    for number in range(45):
        dtype, activation = ["int8", "uint8", "int16"][number % 3], str(rng.choice(list(RANGES)))
        x, y, zeros = any_of(rng, dtype, 70), any_of(rng, dtype, 70), [zero_point_of(rng, dtype) for _ in range(3)]
        first, second = rng.permutation(scales_of(rng, (-4, 0), 1) + scales_of(rng, (-40 if number % 2 else -6, 0), 1))
        (last,) = scales_of(rng, (-12 if number % 5 == 4 else -3, 2), 1)
        pairs = [(a - zeros[0], b - zeros[1]) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        if name == "mul":
            steps = [scaled(a * b, first * second / last, rounding) for a, b in pairs]
        else:
            room, common, sign = 2 ** (15 if dtype == "int16" else 20), 2 * max(first, second), 1 - 2 * (name == "sub")
            totals = [
                scaled(a * room, first / common, rounding) + sign * scaled(b * room, second / common, rounding)
                for a, b in pairs
            ]
            steps = [scaled(total, common / (room * last), rounding) for total in totals]
        attrs = {"x_scale": first, "y_scale": second, "output_scale": last, "fused_activation_function": activation}
        attrs |= dict(zip(("x_zero_point", "y_zero_point", "output_zero_point"), zeros, strict=True))
        for engine in (reference, compiling)[: 1 + (number < 3 and rounding == "twice")]:
            actual = run(engine, f"tflite.quantized_{name}", x, y, rounding=rounding, **attrs)
            assert_same_bits(actual, stored(steps, dtype, zeros[2], last, activation))


@pytest.mark.parametrize("count", [1, 49, 2**23 + 2**17])
def test_a_mean_does_not_overflow(reference, count):
    attrs = {"input_scale": 0.75, "input_zero_point": 127, "output_scale": 1, "output_zero_point": 100}
    assert run(reference, "tflite.mean", np.full(count, -128, "int8"), [0], **attrs) == nearest(-255 * 0.75) + 100


def test_floats_next_to_a_half_are_rounded_to_the_nearest(reference, compiling):
    halves = np.float32([0.5, 1.5, 2.5, 1023.5, 32766.5, 2**23 - 0.5, 2**24])
    x = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf)])
    x = np.concatenate([x, -x])
    for engine in (reference, compiling):
        actual = run(engine, "tflite.quantize", x, output_scale=1, out_data_type="int16")
        assert_same_bits(actual, stored([*map(nearest, x.tolist())], "int16", 0))
