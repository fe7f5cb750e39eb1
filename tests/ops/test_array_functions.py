"""The plain ops that make tensors, multiply them, index them or describe their values, against NumPy itself."""

import warnings
from itertools import product
from typing import get_args

import numpy as np
import pytest

from support.random_layers import Draw, einsum
from support.tensors import assert_close, assert_same_bits, assert_same_values
from tensorops import errors, ops
from tensorops.ops.dialects.numpy.distributions import Method
from tensorops.schemas.dtypes import DType

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 4, 5))
GAPPY = np.where(RNG.random(X.shape) < 0.4, np.nan, X) + np.float64([0, 0, np.nan])[:, None, None]
INPUTS = {
    "x": X,
    "gappy": GAPPY,
    "f": X.astype(np.float32),
    "n": RNG.integers(-3, 9, X.shape).astype(np.int8),
    "i": np.array([[2, -1], [0, 2]]),
    "j": np.array([1, -3], np.int8),
}


def assert_like_numpy(expr, compare=assert_close, **inputs):
    inputs = inputs or INPUTS
    with warnings.catch_warnings(action="ignore"):
        expected = eval(expr, {**vars(np), **inputs})
    actual = ops.evaluate(expr, **inputs)
    for pair in zip(*(each if isinstance(expected, tuple) else [each] for each in (actual, expected)), strict=True):
        compare(pair[0], np.asarray(pair[1]))


@pytest.mark.parametrize(
    "expr",
    [
        *(
            "zeros([2, 3])",
            "ones(4, int8)",
            "ones([], bool)",
            "zeros_like(n)",
            "ones_like(n, float16)",
            "full_like(f, 2.5)",
        ),
        *("eye(3)", "eye(2, 4, 1)", "eye(3, k=-5, dtype=bool)", "eye(0)", "asarray(n, dtype=float32)", "real(x)"),
        *("linspace(0, 1, 7)", "linspace(-3, 0.1, 11, endpoint=False)", "linspace(2, 3, 1)", "linspace(2, 3, 0)"),
        *("linspace(-5, 5, 4, dtype=int32)", "linspace(0, 5e-324, 5)", "linspace(1, 1, 3, dtype=float32)"),
        *(
            "tril(x)",
            "triu(gappy, k=1)",
            "tril(n > 0, k=-2)",
            "meshgrid(j, x[0, 0], i)",
            "meshgrid(j, i, indexing='ij')",
        ),
        *(
            "pad(n, 2)",
            "pad(x, [1, 0], constant_values=[7, 8])",
            "pad(i, [[1, 0], [2, 3]], constant_values=[[1, 2], [3, 4]])",
        ),
        *(
            f"pad(x[:, :1], [[7, 1], [2, 0], [0, 12]], mode='{mode}')"
            for mode in ("edge", "reflect", "symmetric", "wrap")
        ),
        *("x[i]", "x[:, i]", "x[i, j]", "x[j, :, i]", "x[..., j]", "x[1, :, j]", "x[:, 1, j]", "x[None, j, ..., None]"),
        *("x[j, None, j]", "x[[0, 2], 1:]", "x[argmax(j)]", "x[j, ..., j, j]", "x[:, j, ..., j]", "x[i % 2][0]"),
        *(
            "unique_all(n)",
            "unique_counts(n > 2)",
            "unique_inverse(n[:0])",
            "unique_all(gappy[0, 0])",
            "unique_all(n[0, 0, 0])",
        ),
        *(
            "bincount(abs(n[0, 0]))",
            "bincount(i[1], minlength=5)",
            "bincount(i[1], f[0, 0, :2])",
            "bincount(j[:0], minlength=2)",
        ),
        *("histogram(x)", "histogram(f, 7)", "histogram(gappy, bins=10, range=[-1, 1])", "histogram(n, [0, 1, 1, 8])"),
        *(
            "histogram(x * 0)",
            "histogram(x[:0], 3)",
            "histogram(n, 4, weights=n * 0 + 1)",
            "histogram(n, 3, density=True)",
        ),
        *(
            "median(x)",
            "median(f, axis=1)",
            "median(n, axis=(0, 2), keepdims=True)",
            "median(gappy, axis=2)",
            "median(n > 0)",
        ),
        *("nanmedian(gappy, axis=1)", "nanmedian(gappy)", "median(x[:, :0], axis=1)", "median(x[0, 0, 0])"),
        *("matmul(n, matrix_transpose(n), dtype=int32)", "matmul(i, j, dtype=float64)"),
    ],
)
def test_exact_results(expr):
    assert_like_numpy(expr, assert_same_values)


@pytest.mark.parametrize(
    "expr",
    [
        *(
            "tensordot(x, x, 3)",
            "tensordot(n, j, axes=0)",
            "tensordot(x, f, axes=[[2, 0], [2, 0]])",
            "tensordot(x[0], x[0, 0], 1)",
        ),
        *("vecdot(x, f[0])", "vecdot(n, n[:1], axis=-2)", "einsum('ii', i)", "einsum('...j,...j', x, f[0, :1])"),
        *("einsum('ij,jk,k->i', i, i, j)", "einsum('ij,ij->j', x[0], x[0, :1])", "einsum('ij,ij->', x[0], x[0, :1])"),
        *("nanvar(gappy, axis=1)", "nanstd(gappy, axis=(1, 2), ddof=1)", "nanvar(gappy, axis=0, ddof=1)", "nanvar(n)"),
        *(
            "quantile(f, 0.9, axis=0)",
            "quantile(f, [0.1, 1], axis=(0, 2), keepdims=True)",
            "quantile(gappy, 0.5, axis=2)",
        ),
        *("nanquantile(gappy, [0, 0.3], axis=1)", "quantile(n, q=0.25)", "histogram(x, 4, weights=f)"),
    ],
)
def test_results_that_round(expr):
    assert_like_numpy(expr)


@pytest.mark.parametrize("method", get_args(Method))
def test_every_method_of_quantile(method):
    for size in (1, 2, 4, 5, 10):
        assert_like_numpy(f"quantile(x, q, method='{method}')", x=X.ravel()[:size], q=np.arange(41) / 40)


def test_quantiles_and_medians_neither_overflow_nor_turn_infinities_into_nan():
    assert ops.call("quantile", [1, 2, np.inf], [0.5, 0.75, 1]).tolist() == [2, np.inf, np.inf]
    assert ops.call("quantile", np.int8([-128, 127]), 0.5) == -0.5
    assert ops.call("median", [1.6e308, 1.6e308]) == 1.6e308


def test_values_on_the_edges_of_bins():
    for dtype, bins in product((np.float32, np.float64), (3, 10, 49, 1000)):
        edges = np.linspace(0.1, 0.8, bins + 1).astype(dtype)
        x = np.concat([edges, np.nextafter(edges, dtype(9)), np.nextafter(edges, dtype(-9))])
        assert_like_numpy(f"histogram(x, {bins}, range=[0.1, 0.8])", assert_same_bits, x=x)


def test_random_einsums():
    for seed in range(150):
        operands, attrs, _ = einsum(Draw(np.random.default_rng(seed)))
        whole = [(4 * x).astype(np.int32) for x in operands]
        assert_same_bits(ops.call("einsum", *whole, **attrs), np.asarray(np.einsum(attrs["equation"], *whole)))


def test_sixteen_bit_floats_are_summed_in_float32():
    ones = np.ones(1000, DType.BFLOAT16.numpy)
    assert ops.evaluate("vecdot(x, x), einsum('i,i', x, x), matmul(x, x, dtype=float32)", x=ones) == (1000,) * 3


def test_put_along_axis():
    for axis, indices in ((1, np.argsort(X, 1)[:, :2]), (-1, np.zeros((1, 1, 2), int)), (None, np.array([59, -2]))):
        values = RNG.random(indices.shape)
        np.put_along_axis(expected := INPUTS["f"].copy(), indices, values, axis)
        assert_same_bits(ops.call("put_along_axis", INPUTS["f"], indices, values, axis=axis), expected)


@pytest.mark.parametrize(
    ("expr", "error"),
    [
        ("x[i + 1]", errors.InvalidValue),
        ("x[f]", errors.DTypeUnsupported),
        ("x[j, j, j, j]", errors.ShapeMismatch),
        ("x[j, [0, 1, 2]]", errors.ShapeMismatch),
        ("bincount(j)", errors.InvalidValue),
        ("bincount([1000000000000000])", errors.LimitExceeded),
        ("histogram(gappy)", errors.InvalidValue),
        ("histogram(x, [2, 1])", errors.InvalidValue),
        ("quantile(x, 1.5)", errors.InvalidValue),
        ("einsum('ij->k', i)", errors.InvalidValue),
        ("einsum('ij', x)", errors.RankMismatch),
        ("einsum('ijk,ij', x, i)", errors.ShapeMismatch),
        ("pad(x, -1)", errors.ShapeMismatch),
        ("tensordot(x, x, 1)", errors.ShapeMismatch),
    ],
)
def test_refusals(expr, error):
    with pytest.raises(error):
        ops.evaluate(expr, **INPUTS)


@pytest.mark.parametrize(
    ("expr", "plain"),
    [
        ("p = softmax(x); top_k(p * f, k=2)", "top_k(softmax(x) * f, k=2)"),
        ("\n    a = b = x + 1  # twice\n\n    x = a * b\n    x - a\n  ", "(x + 1) * (x + 1) - (x + 1)"),
        ("best, places = top_k(x, 2)\r\nplaces, best", "top_k(x, 2).indices, top_k(x, 2).values"),
        ("top = top_k(x, 2); top.indices", "top_k(x, 2).indices"),
        ("x, f = f, x; x / f", "f / x"),
        ("a, b = unstack(i); a - b", "i[0] - i[1]"),
        ("k = 2; last = -1; sum(x[:k], axis=last) * k", "sum(x[:2], axis=-1) * 2"),
        ("half = 1 / 2; f * half", "f * 0.5"),
        ("max = max(x); concat([[1.0], max[None]])", "concat([[1.0], max(x)[None]])"),
    ],
)
def test_local_names(expr, plain):
    np.testing.assert_equal(ops.evaluate(expr, **INPUTS), ops.evaluate(plain, **INPUTS))
