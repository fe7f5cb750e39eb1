"""Sums are accurate at any length, and depend on the values, the shape and the axes alone."""

import math

import numpy as np
import pytest

from support.engines import AVX2, compiling_engine, evaluate, run
from support.random_graphs import behind_a_fence
from support.tensors import assert_same_bits, strided
from tensorops.schemas.dtypes import DType


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine()


@pytest.fixture(params=["reference", "tuned", "compiled"])
def engine(request):
    return request.getfixturevalue(request.param)


SHAPES_AND_AXES = [
    ((2**20 + 3,), [0]),
    ((300_001, 3), [0]),
    ((300_001, 3), [1]),
    ((3, 300_001), [1]),
    ((5003, 70), [0]),
    ((5003, 70), [1]),
    ((37, 5, 41, 53), [0, 2, 3]),
    ((37, 5, 41, 53), [0, 2]),
    ((3, 2, 150_001), [0, 1, 2]),
]


@pytest.mark.parametrize(("shape", "axes"), SHAPES_AND_AXES)
def test_a_sum_of_values_that_round(compiled, tuned, reference, shape, axes):
    x = np.random.default_rng(0).lognormal(0, 3, shape).astype("f4") * np.resize(np.float32([1, 1, -1]), shape)
    expected = run(reference, "sum", x, axis=axes)
    error = np.abs(expected - x.sum(tuple(axes), np.float64))
    assert (error <= 2**-23 * np.abs(x).sum(tuple(axes), np.float64)).all()
    for engine in (compiled, tuned, compiling_engine(AVX2, threads=1)):
        for layout in (np.asarray, np.asfortranarray):
            assert_same_bits(run(engine, "sum", layout(x), axis=axes), expected)


@pytest.mark.parametrize(("shape", "axes"), SHAPES_AND_AXES)
def test_float64_shows_any_other_order(compiled, tuned, reference, shape, axes):
    x = np.random.default_rng(0).normal(size=shape)
    expected = run(reference, "sum", x, axis=axes)
    for engine, layout in ((compiled, np.asarray), (compiled, strided), (tuned, np.asfortranarray)):
        assert_same_bits(run(engine, "sum", layout(x), axis=axes), expected)


@pytest.mark.parametrize("columns", [1, 15, 16, 32_768, 32_769])
def test_large_terms_that_cancel(engine, columns):
    x = np.repeat(np.float32([[1e8], [1], [-1e8]]), columns, 1)
    assert (run(engine, "sum", x, axis=0) == 1).all()
    assert (run(engine, "sum", x.T.copy(), axis=1) == 1).all()


def test_errors_do_not_pile_up(engine):
    assert run(engine, "sum", np.full((1_000_000, 2), 0.1, "f4"), axis=0).tolist() == [100_000] * 2
    assert run(engine, "std", np.full((3_000_000, 3), 291.7, "f4"), axis=0).max() < 0.001
    for shape in ((2**20,), (2**18, 3), (2**14, 20)):
        total = run(engine, "sum", np.full(shape, 0.1), axis=0)
        np.testing.assert_allclose(total, math.fsum([0.1] * shape[0]), rtol=1e-14)


def test_16_bit_running_totals_are_kept_in_float32(engine):
    assert run(engine, "cumulative_sum", np.ones(640, DType.BFLOAT16.numpy))[-1] == 640
    assert run(engine, "onnx.CumSum", np.ones(3000, "f2"), 0)[-1] == 3000
    x = np.full(500, 1.004, "f2")
    assert_same_bits(run(engine, "cumulative_prod", x), np.cumprod(x, dtype="f4").astype("f2"))


@pytest.mark.parametrize("shape", [(5000,), (70, 300), (300, 3)])
def test_running_totals_and_products_are_numpy_s(engine, shape):
    x = np.random.default_rng(0).normal(1, 0.1, shape).astype("f4")
    for axis in range(x.ndim):
        assert_same_bits(run(engine, "cumulative_sum", x, axis=axis), np.cumsum(x, axis))
        assert_same_bits(run(engine, "prod", x, axis=axis), np.take(np.cumprod(x, axis), -1, axis))


@pytest.mark.parametrize("length", [2, 50, 2**18 + 5])
def test_zeros_and_nans_in_any_position(engine, length):
    for position in (0, length - 1):
        x = np.full(length, -0.0, "f4")
        assert_same_bits(np.stack(evaluate(engine, "sum(x), max(x), min(-x)", x=x)), np.float32([0.0, -0.0, 0.0]))
        x[position] = 0.0
        assert_same_bits(np.stack(evaluate(engine, "max(x), min(x), min(-x)", x=x)), np.float32([0.0, -0.0, -0.0]))
        assert [each.item() for each in evaluate(engine, "argmax(x), argmin(x)", x=x)] == [0, 0]
        x.view("u4")[position] = 0xFFC01234
        assert_same_bits(np.stack(evaluate(engine, "sum(x), max(x), min(x)", x=x)), np.float32([np.nan] * 3))
        assert [each.item() for each in evaluate(engine, "argmax(x), argmin(x)", x=x)] == [position] * 2


@pytest.mark.parametrize("width", [16, 44, 128, 300, 1300])
def test_bags_of_gathered_rows(compiled, reference, width):
    rng = np.random.default_rng(0)
    inputs = {"table": rng.standard_normal((50, width), "f4"), "ids": behind_a_fence(rng.integers(-50, 50, (9, 20)))}
    for expr in ("mean(take(table, ids, axis=0), axis=1)", "max(take(table, ids[:, ::-1], axis=0), axis=1)"):
        assert_same_bits(*evaluate(compiled, expr, **inputs), *evaluate(reference, expr, **inputs))
