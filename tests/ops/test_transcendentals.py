"""exp, log, tanh and erf are within 2 ulp, and have the same bits however they are computed."""

import math
import os

import numpy as np
import pytest

from support.engines import AVX2, compiling_engine, run
from support.tensors import assert_same_bits, assert_same_values, edges, strided
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.reference import elementwise
from tensorops.schemas.dtypes import DType
from tensorops.schemas.rounding import round_to

NAMES = ["exp", "log", "tanh", "erf"]
STEP = int(os.environ.get("TRANSCENDENTALS_STEP", "1021"))
"""Every so many float32 values are tried. 1 tries them all, in some minutes."""


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine()


def in_float64(engine, name, x):
    """libm's erf or NumPy's function, whose errors are far below those of float32."""
    with np.errstate(all="ignore"):
        return run(engine, "erf", x.astype(float)) if name == "erf" else getattr(np, name)(x.astype(float))


def ulps(actual, exact):
    """An infinity counts as the power of two that follows the largest float."""
    with np.errstate(all="ignore"):
        assert (np.isnan(actual) == np.isnan(exact)).all()
        actual, exact = (np.clip(each.astype(float), -(2.0**128), 2.0**128) for each in (actual, exact))
        unit = np.ldexp(1.0, np.clip(np.frexp(exact)[1] - 24, -149, 104))
        return np.nanmax(np.abs(actual - exact) / np.where(exact == 0, 2.0**-149, unit), initial=0)


@pytest.mark.parametrize("name", NAMES)
def test_float32_is_within_2_ulp(compiled, name):
    worst = 0
    for start in range(0, 2**32, STEP << 18):
        x = np.arange(start, min(start + (STEP << 18), 2**32), STEP, np.uint32).view(np.float32)
        worst = max(worst, ulps(run(compiled, name, x), in_float64(compiled, name, x)))
    print(f"{name}: {worst:.3f} ulp")
    assert worst <= 2


def test_special_values(compiled):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], np.float32)
    assert_same_values(run(compiled, "exp", x), np.array([1, 1, np.inf, 0, np.nan], np.float32))
    assert_same_values(run(compiled, "log", x), np.array([-np.inf, -np.inf, np.inf, np.nan, np.nan], np.float32))
    for name in ("tanh", "erf"):
        assert_same_values(run(compiled, name, x), np.array([0.0, -0.0, 1, -1, np.nan], np.float32))
    assert_same_values(run(compiled, "log", np.array([1, -1, -1e-45], "f4")), np.array([0, np.nan, np.nan], "f4"))


def test_float64_erf_is_libm_s(compiled, reference):
    x = np.linspace(-7, 7, 1001)
    for engine in (compiled, reference):
        assert_same_bits(run(engine, "erf", x), np.array([math.erf(each) for each in x]))


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16])
@pytest.mark.parametrize("name", NAMES)
def test_every_tier_gives_the_same_bits(compiled, tuned, reference, name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy) if dtype.is_half else edges(dtype)
    if dtype is DType.FLOAT32:
        rng = np.random.default_rng(0)
        x = np.concatenate([x, np.frombuffer(rng.bytes(2**16), "f4"), rng.normal(0, 3, 2**16).astype("f4")])
    expected = run(reference, name, x)
    for engine in (compiled, tuned, compiling_engine(AVX2)):
        assert_same_bits(run(engine, name, x), expected)
    assert_same_bits(run(tuned, name, strided(x[:7])), expected[:7])
    if dtype.is_half:  # at most one step from the correctly rounded value
        nearest = round_to(in_float64(compiled, name, x), dtype)
        steps = expected.view(np.int16).astype(int) - nearest.view(np.int16)
        with np.errstate(invalid="ignore"):
            assert np.abs(steps[nearest == nearest]).max() <= 1


def test_the_reference_s_fused_multiply_add_rounds_once():
    """Each exact result lies just off a tie between two float32 values, and in float64 would round onto it."""
    fma = elementwise.function(Elementwise.FMA, DType.FLOAT32, DType.FLOAT32)
    a, b = np.float32([1 + 2**-12] * 2), np.float32([1 + 2**-12] * 2)
    assert fma(a, b, np.float32([2**-80, -(2**-80)])).tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11]
