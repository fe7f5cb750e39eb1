import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorops.array_api as xp
from support.tensors import assert_same_bits
from tensorops import errors, ops

X = np.arange(24.0).reshape(2, 3, 4)
ROWS, COLUMNS = np.array([True, False, True]), np.array([False, True, False, True])

KEYS = [
    np.s_[1],
    np.s_[...],
    np.s_[()],
    np.s_[-1, ::-2, None, 1:],
    np.s_[:, 5:],
    np.s_[np.int64(1), np.array(2)],
    np.s_[[1, 0, 1]],
    np.s_[[]],
    np.s_[:, np.array([[2], [0]]), np.array([-1, 0], np.int8)],
    np.s_[[1, 0], :, [3, 2]],
    np.s_[X % 5 == 0],
    np.s_[X < 0],
    np.s_[X[..., 0] > 4],
    np.s_[:, ROWS],
    np.s_[..., COLUMNS],
    np.s_[1, :, COLUMNS],
    np.s_[None, ::-1, ROWS, 0],
    np.s_[:, X[0] > 6],
    np.s_[:, ROWS, COLUMNS],
    np.s_[[1, 0], ROWS],
    np.s_[True],
    np.s_[:, False],
]


def lazily(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(xp.asarray(part) if isinstance(part, np.ndarray) else part for part in parts)


def assert_as_numpy(x, key):
    picked = np.asarray(x[key])
    values = -np.arange(picked.size, dtype=x.dtype).reshape(picked.shape)
    actual, expected = [xp.asarray(x)[lazily(key)]], [picked]
    for value in (7, values, values[..., :1] if values.ndim and values.shape[-1] else values):
        actual.append(xp.asarray(x))
        expected.append(x.copy())
        actual[-1][lazily(key)] = expected[-1][key] = value
    for pair in zip(xp.compute(*actual), expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reading_and_assigning(key):
    assert_as_numpy(X, key)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_random_keys(data):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4))
    x = np.arange(np.prod(shape)).reshape(shape)
    assert_as_numpy(x, data.draw(arrays.basic_indices(shape, allow_newaxis=True)))
    start = data.draw(st.integers(0, len(shape) - 1))
    stop = data.draw(st.integers(start + 1, len(shape)))
    basic = [data.draw(st.slices(size) | (st.integers(-size, size - 1) if size else st.nothing())) for size in shape]
    assert_as_numpy(x, (*basic[:start], data.draw(arrays.arrays(bool, shape[start:stop])), *basic[stop:]))


def test_updating_through_a_mask():
    x, expected = xp.asarray(X), X.copy()
    for each in (x, expected):
        each[each > 20] *= -1
        each[:, ROWS] += each[:, ~ROWS]
        each[each < 5] = each[each < 5][::-1]
    assert_same_bits(np.asarray(x), expected)


def test_a_mask_in_an_expression():
    assert_same_bits(ops.evaluate("x[x > 20] * 2", x=X), X[X > 20] * 2)


@pytest.mark.parametrize(
    "key", [2, (0, 0, 0, 0), (..., ...), 1.5, "a", ROWS, np.s_[:, :, ROWS], np.s_[[0], COLUMNS], X[None] > 0, [0.5]]
)
def test_a_wrong_key_is_refused_at_once(key):
    x = xp.asarray(X)
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 0


def test_wrong_values_are_refused():
    x = xp.asarray(X)
    for key, values in ((0, np.ones(3)), (..., np.ones((2, 2, 3, 4))), (np.s_[:, ROWS], np.ones(3))):
        with pytest.raises(errors.ShapeMismatch):
            x[key] = values
    x[x > 20] = np.ones(2)
    with pytest.raises(errors.InvalidValue, match="2 values"):
        np.asarray(x)
    with pytest.raises(errors.InvalidValue, match="out of range"):
        np.asarray(xp.asarray(X)[[2]])
