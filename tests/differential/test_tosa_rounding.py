"""TOSA's sums of floats that must round, against the reference model. The other random calls sum exactly."""

import numpy as np
import pytest

from support.engines import run
from support.random_layers import Draw
from support.random_tosa_layers import TOSA_LAYERS
from support.runtimes import Refusal, needs_runtimes

pytestmark = needs_runtimes

SUMS = ["conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d", "matmul", "avg_pool2d", "reduce_sum"]


def most_terms(name, inputs, attrs):
    if name in ("matmul", "reduce_sum"):
        return inputs[0].shape[attrs.get("axis", 2)]
    if name == "avg_pool2d":
        return np.prod(attrs["kernel"])
    return np.prod(inputs[1].shape[:2] if name == "depthwise_conv2d" else inputs[1].shape[1:])


@pytest.mark.parametrize("name", SUMS)
def test_a_float32_sum_differs_by_no_more_than_its_order_explains(tuned, runtimes, name):
    """In any order, n terms and one more step err by n + 1 half-epsilons of their magnitudes' sum, on each side."""
    op, draw, compared = f"tosa.{name}", Draw(np.random.default_rng(0)), 0
    for inputs, attrs in (TOSA_LAYERS[op](draw) for _ in range(60)):
        floats = [draw.floats(*x.shape) for x in inputs]
        if inputs[0].dtype != np.float32 or isinstance(theirs := runtimes.run(op, floats, attrs), Refusal):
            continue
        magnitudes = runtimes.run(op, [*map(abs, floats)], attrs)
        bound = (most_terms(name, inputs, attrs) + 1) * np.finfo(np.float32).eps * magnitudes
        assert (abs(run(tuned, op, *floats, **attrs) - theirs) <= bound).all(), attrs
        compared += 1
    assert compared
