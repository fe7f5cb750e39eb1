"""The random ops' formulas in NumPy and Python's integers, over a Threefry of their own."""

import numpy as np

KNOWN_ANSWERS = [
    (0, 0, 0x6B200159_99BA4EFE),
    (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
    (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
]
"""Random123's for threefry2x32 with 20 rounds: a key, a counter and the result."""

SEED = 2**53 - 1


def threefry(key, counter):
    keys = [*divmod(key, 2**32), (key >> 32) ^ (key % 2**32) ^ 0x1BD11BDA]
    a, b = (counter >> 32) + keys[0], counter + keys[1]
    for done in range(1, 21):
        bits, b = (13, 15, 26, 6, 17, 29, 16, 24)[(done - 1) % 8], b % 2**32
        a, b = a + b, (b << bits | b >> 32 - bits) ^ (a + b)
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + keys[(done // 4 + 1) % 3] + done // 4
    return a % 2**32 << 32 | b % 2**32


def bits(shape, start=0, *, seed=SEED, draw=0):
    counters = start + np.arange(np.prod(shape, dtype=int)).astype(object)
    return threefry(threefry(seed, draw), counters).reshape(shape)


def fractions(shape, digits=53, **which):
    return (bits(shape, **which) >> 64 - digits).astype(float) / 2**digits


def normal(shape, dtype):
    first = bits(shape)
    digits, angle = (53, (bits(shape, 2**63) >> 11) / 2**53) if dtype == "f8" else (31, (first % 2**32 >> 8) / 2**24)
    radius = np.sqrt(-2 * np.log(((first >> 64 - digits).astype(float) + 0.5) / 2**digits))
    return (radius * np.cos(2 * np.pi * angle.astype(float))).astype(dtype)


def integers(low, high, shape):
    return (low + ((bits(shape) << 64 | bits(shape, 2**63)) * (high - low) >> 128)).astype(np.int64)


def categorical(logits, count):
    totals = np.cumsum(np.exp(logits), -1)
    shares = fractions((len(logits), count)) * totals[:, -1:]
    return np.array([np.searchsorted(*pair, "right") for pair in zip(totals, shares, strict=True)])


def formulas():
    """Each op, its operands and attrs, and its result for `SEED`."""
    shape, p = [3, 7], np.linspace(0, 1, 21).reshape(3, 7)
    logits, like = np.where(p == 0.5, -np.inf, np.sin(9 * p)), p.astype("f4")
    uniform, normal32 = 3 * fractions(shape, 24).astype("f4") - 1, 9 + 2 * normal(shape, "f4")
    return [
        ("numpy.uniform", [p, 2], {}, p + (2 - p) * fractions(shape)),
        ("numpy.normal", [9, p], {}, 9 + p * normal(shape, "f8")),
        ("numpy.integers", [-(2**63), 2**62 + 1], {"size": shape}, integers(-(2**63), 2**62 + 1, shape)),
        ("numpy.integers", [256], {"size": shape, "dtype": "uint8"}, integers(0, 256, shape).astype("u1")),
        ("numpy.bernoulli", [p], {}, fractions(shape) < p),
        ("numpy.categorical", [logits.T], {"axis": 0}, categorical(logits, 1)[:, 0]),
        ("onnx.RandomUniform", [], {"shape": shape, "low": -1, "high": 2}, uniform),
        ("onnx.RandomUniformLike", [p > 0], {"low": -1, "high": 2, "dtype": 1}, uniform),
        ("onnx.RandomNormal", [], {"shape": shape, "mean": 9, "scale": 2}, normal32),
        ("onnx.RandomNormalLike", [like], {"mean": 9, "scale": 2}, normal32),
        ("onnx.Bernoulli", [like], {}, (fractions(shape) < like).astype("f4")),
        ("onnx.Multinomial", [logits], {"sample_size": 40}, categorical(logits, 40).astype("i4")),
        ("onnx.Dropout", [p, 0.75, True], {}, 4 * p * (fractions(shape) < 0.25)),
    ]
