"""What random calls reach too seldom: every pair of quantised values, and XNNPACK."""

import numpy as np
import pytest

from support.differential import judge
from support.engines import run
from support.random_calls import quantization
from support.runtimes import Refusal, needs_runtimes
from support.tensors import assert_same_bits
from tensorops.ops import catalogue
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue

pytestmark = needs_runtimes


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
def test_quantized_add_is_bit_for_bit(tuned, runtimes, dtype):
    rng, (low, high) = np.random.default_rng(0), dtype.bounds
    levels = np.linspace(low, high, 256).astype(dtype.numpy)
    x, y = (np.ascontiguousarray(grid) for grid in np.meshgrid(levels, levels))
    compared = 0
    for _ in range(60):
        attrs = quantization(rng, x)
        theirs = runtimes.run("tflite.quantized_add", [x, y], attrs)
        if isinstance(theirs, Refusal):
            with pytest.raises(InvalidValue):
                run(tuned, "tflite.quantized_add", x, y, **attrs)
        else:
            assert_same_bits(run(tuned, "tflite.quantized_add", x, y, **attrs), theirs)
            compared += 1
    assert compared > 40


def test_xnnpack_rounds_a_quantized_sum_differently_by_one(tuned, runtimes):
    x, y = (np.ascontiguousarray(grid) for grid in np.meshgrid(*[np.arange(-128, 128, dtype=np.int8)] * 2))
    attrs = {"x_scale": 0.25, "y_scale": 0.125, "output_scale": 0.5}
    theirs = runtimes.run("tflite.quantized_add", [x, y], {**attrs, "resolver": "xnnpack"})
    assert abs(run(tuned, "tflite.quantized_add", x, y, **attrs).astype(int) - theirs).max() == 1


@pytest.mark.parametrize("op", ["tflite.add", "tflite.sub", "tflite.mul", "tflite.div"])
@pytest.mark.parametrize(("kernels", "departing"), [("builtin", [True, False]), ("xnnpack", [False, True])])
def test_infinities_are_clamped_or_subnormals_flushed(tuned, runtimes, op, kernels, departing):
    small = 1e-41 if op in ("tflite.add", "tflite.sub") else 2
    inputs = [np.array([np.inf, 1e-40], np.float32), np.array([1, small], np.float32)]
    ours, theirs = run(tuned, op, *inputs), runtimes.run(op, inputs, {"resolver": kernels})
    assert (ours != theirs).tolist() == departing
    assert judge(catalogue.find(op), inputs, {}, ours, theirs, kernels) == ("departure", "")


def test_a_departure_excuses_only_its_own_elements():
    inputs = [np.array([np.inf, 1], np.float32)] * 2
    ours, theirs = np.array([np.inf, 2], np.float32), np.array([3e38, 2.5], np.float32)
    assert judge(catalogue.find("tflite.add"), inputs, {}, ours, theirs)[0] == "disagreement"
