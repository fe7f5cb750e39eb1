"""The edges of TOSA's larger operators, which random calls seldom reach."""

import numpy as np
import pytest

from support.tensors import assert_same_bits
from tensorops import ops
from tensorops.schemas import errors


def test_a_long_sum_of_products_is_exact_until_it_leaves_int32():
    def product(depth):
        a = np.full((1, 1, depth), -128, np.int8)
        return ops.call("tosa.matmul", a, a.reshape(1, depth, 1), A_zp=127, B_zp=126)

    assert product(33_100).item() == 33_100 * 255 * 254
    with pytest.raises(errors.UnpredictableResult, match="overflows int32"):
        product(33_200)


def test_a_bias_may_not_overflow():
    one = np.ones((1, 1, 1, 1), np.int8)
    assert ops.call("tosa.conv2d", one, one, np.int32([2**31 - 2])).item() == 2**31 - 1
    with pytest.raises(errors.UnpredictableResult, match="bias"):
        ops.call("tosa.conv2d", one, one, np.int32([2**31 - 1]))


def test_a_running_sum_may_not_overflow_though_its_end_fits():
    with pytest.raises(errors.UnpredictableResult):
        ops.call("tosa.reduce_sum", np.int32([2**31 - 1, 1, -5]), axis=0)


def test_level_8k_bounds_a_stride():
    x = np.ones((1, 1, 1, 1), np.int8)
    assert ops.call("tosa.max_pool2d", x, kernel=[1, 1], stride=[8192, 1]).item() == 1
    with pytest.raises(errors.UnpredictableResult, match="8192"):
        ops.call("tosa.max_pool2d", x, kernel=[1, 1], stride=[8193, 1])


def test_an_ignored_nan_wins_only_among_nans():
    x = np.float32([[np.nan, -np.inf], [np.nan, np.nan]])
    assert ops.call("tosa.argmax", x, axis=1, nan_mode="IGNORE").tolist() == [1, 0]
    np.testing.assert_array_equal(ops.call("tosa.reduce_max", x, axis=1, nan_mode="IGNORE"), [[-np.inf], [np.nan]])


def test_a_tie_of_zeros_is_settled_by_position():
    x = np.float32([[-0.0, 0.0], [0.0, -0.0]])
    assert_same_bits(ops.call("tosa.reduce_max", x, axis=1), x[:, :1])
    assert_same_bits(ops.call("tosa.reduce_min", x, axis=1), x[:, 1:])


def test_padding_that_the_windows_skip_takes_no_memory():
    x, weight = np.ones((1, 1, 1, 64), np.int8), np.full((1, 1, 64, 1), 3, np.int8)
    result = ops.call("tosa.depthwise_conv2d", x, weight, np.int32([1]), pad=[8192] * 4, stride=[8192, 8192])
    assert result[0, :, :, 0].tolist() == [[1, 1, 1], [1, 4, 1], [1, 1, 1]]
