"""A result depends on its operands' values: not on their size, their bytes, or what became of an earlier call's."""

import math

import numpy as np
import pytest

from support.engines import arrays, call_of, compiling_engine, engine_with, evaluate, run
from support.random_expressions import RandomExpression
from support.tensors import assert_same_bits, assert_same_values, edges
from tensorops import errors, ops
from tensorops.ops import catalogue
from tensorops.schemas.dtypes import DType

FLOATS = [dtype for dtype in DType if dtype.is_float]


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 90), marks=pytest.mark.slow)], ids=str)
def test_large_expressions_give_what_numpy_does_compiled_or_not(tuned, seeds):
    engines = compiling_engine(), tuned
    for seed in seeds:
        each = RandomExpression(seed, is_large=True)
        for engine in engines:
            (result,) = evaluate(engine, each.text, **each.inputs)
            assert (result.dtype, result.shape) == (each.expected.dtype, each.expected.shape), each.text
            assert np.array_equal(result, each.expected), each.text


def test_taking_along_a_long_axis_a_tile_at_a_time(tuned):
    rng = np.random.default_rng(0)
    x = rng.random((60_000, 50), np.float32)
    values, _ = arrays(tuned, call_of(tuned, "top_k", x, k=10))
    assert_same_bits(values, np.sort(x)[:, :-11:-1])
    wide, picks = x[:, :20].astype(np.float64), rng.integers(0, 20, (60_000, 20))
    (result,) = evaluate(tuned, "exp(take_along_axis(x, i))", x=wide, i=picks)
    assert_same_bits(result, ops.call("exp", np.take_along_axis(wide, picks, -1)))


def test_a_plan_keeps_none_of_a_caller_s_memory():
    x, bins = np.arange(10.0), np.array([0.0, 2, 5, 10])
    ops.call("histogram", x, bins)
    bins *= 10
    counts, returned = ops.call("histogram", x, np.array([0.0, 2, 5, 10]))
    assert (counts.tolist(), returned.tolist()) == ([2, 3, 5], [0, 2, 5, 10])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["pow", "atan2", "hypot", "logaddexp", "remainder", "maximum", "minimum"])
@pytest.mark.slow
def test_a_broadcast_changes_no_bit(tuned, op, dtype):
    rng = np.random.default_rng(0)
    x = np.concat([edges(dtype), (rng.random(1000) * 10).astype(dtype.numpy)])
    y = np.array([-1, -0.0, 0, 0.5, 1, 1.7, 2, 3, 8], dtype.numpy)
    dense = run(tuned, op, np.tile(x, (len(y), 1)), y[:, None].repeat(len(x), 1))
    assert_same_values(run(tuned, op, x, y[:, None]), dense)
    for number, row in zip(y, dense, strict=True):
        for alone in (float(number), np.array(number), np.array([number])):
            assert_same_values(run(tuned, op, x, alone), row)
        assert_same_values(np.array([run(tuned, op, np.array(each), np.array(number)) for each in x[:60]]), row[:60])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_root_as_a_power_has_the_special_values_of_pow(dtype):
    x = np.tile(np.array([-np.inf, -0.0, -1, 4], dtype.numpy), 1000)
    expected = np.tile(np.array([np.inf, 0, np.nan, 2], dtype.numpy), 1000)
    for engine in (compiling_engine(), engine_with(backend="reference")):
        assert_same_values(run(engine, "pow", x, 0.5), expected)


@pytest.mark.parametrize("repeats", [1, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_any_byte_but_zero_is_the_same_true(tuned, repeats):
    """Each op's example, with bools for as many of its first operands as it takes."""
    dirty = np.tile(np.uint8([[2, 255, 1, 0], [0, 128, 3, 2]]), (1, repeats))
    tried = set()
    for name, op in catalogue.OPS.items():
        example = catalogue.example(op)
        for shaped, count in ((shaped, count) for shaped in (dirty, dirty[0]) for count in (1, 2, 3)):
            rest, attrs = example["inputs"][count:], example.get("attrs", {})
            operands = [shaped, shaped[..., ::-1], shaped][:count]
            try:
                call = call_of(tuned, name, *[each != 0 for each in operands], *rest, **attrs)
                if not (prepared := tuned.prepare(call)) or prepared.plan.work < 10**7:
                    expected = arrays(tuned, call)
                else:
                    continue
            except errors.TensorOpsError:
                continue
            results = arrays(tuned, call_of(tuned, name, *[each.view(bool) for each in operands], *rest, **attrs))
            for result, right in zip(results, expected, strict=True):
                result = result.view(np.uint8) != 0 if result.dtype == bool else result
                np.testing.assert_array_equal(result, right, name)
            tried.add(name)
    assert {"numpy.argsort", "numpy.top_k", "numpy.searchsorted", "numpy.unique_all", "numpy.matmul"} <= tried


@pytest.mark.parametrize("name", ["equal", "not_equal", "less", "greater_equal", "logical_xor", "bitwise_xor"])
def test_a_true_that_is_broadcast_may_be_any_byte_too(name):
    dirty = np.tile(np.uint8([[2, 255, 1, 0], [3, 128, 0, 2]]), (1, 5000))
    for other in (dirty[0, 0, ...], dirty[:, :1]):
        for first, second in ((dirty, other), (other, dirty)):
            result = ops.call(name, first.view(bool), second.view(bool))
            assert_same_bits(result, getattr(np, name)(first != 0, second != 0))


@pytest.mark.parametrize(
    ("left", "right"),
    [((10**6,), (10**6,)), ((32_000,), (32_000,)), ((3, 300_001), (300_001, 5)), ((2, 1, 26, 33_000), (2, 33_000, 7))],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_a_long_product_keeps_its_digits(tuned, reference, left, right, dtype):
    a, b = np.full(left, 0.1, dtype), np.full(right, 0.1, dtype)
    a[..., ::2] *= 3
    exact = math.fsum(a.reshape(-1, left[-1])[0].tolist()) * float(dtype(0.1))
    for engine in (compiling_engine(), tuned, reference):
        for layout in (np.asarray, np.asfortranarray):
            result = run(engine, "matmul", layout(a), layout(b))
            assert result.shape == (a @ b).shape
            np.testing.assert_allclose(result, exact, rtol=2**8 * np.finfo(dtype).eps)


def test_a_long_product_copies_neither_operand(tuned):
    vector, table = np.ones(100_000, np.float32), np.ones((100_000, 64), np.float32)
    for operands in ((vector, table), (table.T, vector), (table.T, table)):
        assert tuned.prepare(call_of(tuned, "matmul", *operands)).plan.most_bytes < vector.nbytes
