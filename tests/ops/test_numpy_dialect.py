"""Plain ops against NumPy itself, on every dtype."""

import itertools
import math
import warnings

import numpy as np
import pytest

from support.tensors import assert_close, assert_same_bits, assert_same_values, edges, moderate
from tensorops import errors, ops
from tensorops.ops.catalogue import OPS
from tensorops.ops.ir.functions import FUNCTIONS
from tensorops.schemas.dtypes import DType

BF16 = DType.BFLOAT16.numpy
NATIVE = [dtype for dtype in DType if dtype is not DType.BFLOAT16]
NAMES = [name.removeprefix("numpy.") for name in OPS if name.startswith("numpy.")]
UFUNCS = [name for name in NAMES if isinstance(getattr(np, name, None), np.ufunc) and name not in ("matmul", "vecdot")]


def numpy_s(function, *inputs, **attrs):
    """NumPy's answer, or None where it refuses."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return function(*inputs, **attrs)
        except (TypeError, ValueError, IndexError, OverflowError):
            return None


def comparison_for(name):
    """Some functions are our own, and test_functions.py holds those to the exact values."""
    is_rounded = name in (*FUNCTIONS, "pow") and name not in ("floor_divide", "remainder", "nextafter")
    return assert_close if is_rounded else assert_same_values


def nextafter(a, b):
    """Of two float16 zeros, NumPy gives the second only from 2.6 on."""
    result = np.nextafter(a, b)
    return np.where((a == 0) & (b == 0), np.asarray(b, result.dtype), result)


def agree(name, *inputs, oracle=None, compare=assert_same_values, **attrs):
    expected = numpy_s(oracle or (nextafter if name == "nextafter" else getattr(np, name)), *inputs, **attrs)
    if expected is None:
        with pytest.raises(errors.Unprocessable):
            ops.call(name, *inputs, **attrs)
    elif isinstance(expected, tuple):
        for part, wanted in zip(ops.call(name, *inputs, **attrs), expected, strict=True):
            compare(part, wanted)
    else:
        compare(ops.call(name, *inputs, **attrs), expected)


@pytest.mark.parametrize("name", [*UFUNCS, "round"])
def test_ufuncs_at_the_edges_of_every_pair_of_dtypes(name):
    compare = comparison_for(name)
    if getattr(getattr(np, name), "nin", 1) == 1:
        for dtype in NATIVE:
            if name == "positive" and dtype is DType.BOOL:
                continue  # NumPy takes it from 2.6 on, but the array API standard does not.
            x = edges(dtype)[edges(dtype) != 0] if name == "reciprocal" and not dtype.is_float else edges(dtype)
            agree(name, x, compare=compare)
        return
    for left, right in itertools.product(NATIVE, NATIVE):
        agree(name, edges(left)[:, None], edges(right), compare=compare)
        if name == "pow":
            agree(name, edges(left)[:, None], edges(right)[edges(right) >= 0], compare=compare)


@pytest.mark.parametrize("name", UFUNCS)
def test_bfloat16_is_float32_rounded_once(name):
    x = edges(DType.BFLOAT16)
    inputs = [x] if getattr(np, name).nin == 1 else [x[:, None], x]
    if name == "nextafter":
        agree(name, *inputs)
    elif (wide := numpy_s(getattr(np, name), *(each.astype(np.float32) for each in inputs))) is not None:
        assert_same_values(ops.call(name, *inputs), wide if wide.dtype == bool else numpy_s(wide.astype, BF16))


@pytest.mark.parametrize("name", ["add", "divide", "maximum", "less", "equal", "pow", "bitwise_and", "floor_divide"])
@pytest.mark.parametrize("scalar", [True, 2, -1, 0.5, 300, 2**63, math.nan])
def test_bare_scalars_are_weak(name, scalar):
    for dtype in NATIVE:
        x = edges(dtype)
        if (name, scalar) == ("pow", 0.5):  # NumPy's own answers for these depend on whether the exponent is a scalar.
            x = x[~(np.signbit(x) & ((x == 0) | np.isinf(x)))]
        if dtype is DType.FLOAT16 and scalar == 2**63:
            with pytest.raises(errors.Unprocessable):  # NumPy would make it an infinity
                ops.call(name, x, scalar)
        elif not (dtype is DType.BOOL and scalar == 2**63) and not (name == "pow" and dtype is DType.BOOL):
            agree(name, x, scalar, compare=comparison_for(name))
            agree(name, scalar, x, compare=comparison_for(name))


@pytest.mark.parametrize(
    ("other", "result"),
    [("bool", "bfloat16"), ("int8", "bfloat16"), ("int16", "float32"), ("int32", "float64"), ("float16", "float32")],
)
def test_bfloat16_promotes_as_float16_does(other, result):
    x, y = np.ones(2, BF16), np.ones(2, other)
    assert ops.call("add", x, y).dtype == ops.call("where", [True, False], y, x).dtype == result
    assert ops.call("add", x, 0.5).dtype == BF16


def test_where_clip_and_add_in_place_on_every_pair_of_dtypes():
    def in_place(x, y):
        return np.add(x, y, out=x.copy())

    def isin(x, y):
        """By its definition. `np.isin` errs on 64-bit integers that round to one float."""
        return (x[:, None] == y).any(axis=1)

    for left, right in itertools.product(NATIVE, NATIVE):
        x, y = np.broadcast_arrays(edges(left)[:, None], edges(right))
        agree("where", edges(right), x, y)
        agree("add_", x, y, oracle=in_place)
        agree("clip", x, y, y[:, ::-1], compare=assert_close)
        agree("isin", edges(left), edges(right), oracle=isin)
    agree("clip", edges(DType.UINT8), -5, 300)
    agree("clip", edges(DType.UINT8), None, 7)


def test_casts():
    for source, target in itertools.product(NATIVE, NATIVE):
        x = edges(source)
        if source.is_float and target.is_integer:  # beyond the range, NumPy's answer depends on the processor
            x = x[[np.isfinite(value) and target.bounds[0] <= int(value) <= target.bounds[1] for value in x]]
        agree("astype", x, dtype=target.numpy, oracle=lambda x, dtype: x.astype(dtype))
    beyond = np.array([np.nan, np.inf, -1e30, 300.7, -1.5])
    assert ops.call("astype", beyond, dtype="int32").tolist() == [-(2**31)] * 3 + [300, -1]
    assert ops.call("astype", beyond, dtype="uint8").tolist() == [0, 0, 0, 44, 255]


@pytest.mark.parametrize(
    "x", [np.array([1 + 2**-8 + 2**-40]), np.array([2**30 + 2**22 + 1], "i4"), np.array([2**62 + 2**54 + 1])]
)
def test_a_cast_to_bfloat16_rounds_once(x):
    """Each value lies just above a tie, by less than float32 can show."""
    assert float(ops.call("astype", x, dtype="bfloat16")[0]) == 2 ** math.floor(math.log2(x[0])) * (1 + 2**-7)


def samples(dtypes=NATIVE):
    rng = np.random.default_rng(0)
    for dtype, shape in itertools.product(dtypes, [(), (7,), (0,), (3, 4), (0, 3), (2, 3, 4)]):
        x = moderate(rng, dtype, shape)
        yield x
        if dtype.is_float and x.size > 1:
            yield np.where(rng.random(shape) < 0.4, rng.choice([np.nan, np.inf, -0.0], shape), x).astype(x.dtype)


def roughly(actual, expected):
    assert_close(actual, expected, scale=4)


@pytest.mark.parametrize(
    "name",
    "sum prod mean var std max min any all count_nonzero nansum nanmean nanmax nanmin argmax argmin".split(),  # noqa: SIM905
)
def test_reductions(name):
    for x, axis, keepdims in itertools.product(samples(), [None, 0, -1, (0, 1), ()], [False, True]):
        if not (x.ndim == 0 and axis in (0, -1)) and not (name.startswith("arg") and isinstance(axis, tuple)):
            agree(name, x, axis=axis, keepdims=keepdims, compare=roughly)


def test_reduction_attrs():
    x = np.arange(12, dtype=np.int8).reshape(3, 4) * 10
    agree("sum", x, dtype=np.int8)
    agree("var", x, correction=1, axis=1, compare=assert_close)
    agree("std", x, ddof=3, axis=0, compare=assert_close)
    assert ops.call("sum", np.ones(1000, BF16)) == 1000  # Added up in bfloat16, it would stop at 256.


ALONG_AN_AXIS = {
    "cumulative_sum": {"include_initial": True},
    "cumulative_prod": {},
    "diff": {"n": 2},
    "sort": {"stable": True},
    "argsort": {"stable": True},
    "flip": {},
    "unstack": {},
    "expand_dims": {},
    "squeeze": {},
    "roll": {"shift": -5},
    "repeat": {"repeats": 2},
    "take": {"indices": [[2, -1], [0, 0]]},
}


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_along_an_axis(name):
    for x, axis in itertools.product(samples(), [0, -1, 2]):
        if x.ndim and not (name == "take" and x.size == 0):
            agree(name, x, axis=axis, **ALONG_AN_AXIS[name])


REARRANGEMENTS = [
    ("argwhere", {}),
    ("nonzero", {}),
    ("matrix_transpose", {}),
    ("permute_dims", {"axes": (2, 0, 1)}),
    ("moveaxis", {"source": (0, 1), "destination": (-1, 0)}),
    ("reshape", {"shape": (-1, 2)}),
    ("broadcast_to", {"shape": (2, 3, 4)}),
    ("roll", {"shift": 3}),
    ("roll", {"shift": (1, 2), "axis": (0, 1)}),
    ("tile", {"reps": (2, 1, 0)}),
    ("tile", {"reps": 3}),
    ("repeat", {"repeats": [2, 0, 1], "axis": -2}),
    ("expand_dims", {"axis": (0, -1)}),
    ("flip", {}),
    ("diff", {"prepend": np.int8(1), "append": np.int8(0)}),
]


@pytest.mark.parametrize(("name", "attrs"), REARRANGEMENTS)
def test_rearranging(name, attrs):
    for x in samples([DType.INT16, DType.FLOAT32]):
        agree(name, x, **attrs)


def test_several_operands():
    rng = np.random.default_rng(0)
    for left, right in itertools.product(NATIVE, [DType.BOOL, DType.INT8, DType.UINT64, DType.FLOAT32]):
        x, y = moderate(rng, left, (2, 3)), moderate(rng, right, (2, 3))
        for axis in (0, -1, 3):
            agree("concat", x, y, axis=axis, oracle=lambda *parts, axis: np.concat(parts, axis=axis))
            agree("stack", x, y, axis=axis, oracle=lambda *parts, axis: np.stack(parts, axis=axis))
        agree("broadcast_arrays", x[:, :1], y[0])
        for side in ("left", "right"):
            agree("searchsorted", np.sort(x[0]), y, side=side)
        agree("searchsorted", x[0], y, sorter=np.argsort(x[0]))
        for a, b in ((x, y.T), (x[0], y.T), (x, y[0]), (x[0], y[0]), (x[None], y.T), (x, y), (x[:, :0], y.T[:0])):
            agree("matmul", a, b)


def test_making_tensors():
    for attrs in ({"stop": 5}, {"start": 7, "stop": -3, "step": -3}, {"start": 0.1, "stop": 1, "step": 0.15}):
        agree("arange", **attrs)
        agree("arange", **attrs, dtype=np.float32)
    agree("arange", start=0.0, stop=3)
    assert ops.call("arange", start=4).tolist() == [0, 1, 2, 3]
    for value in (True, 7, 0.5):
        agree("full", shape=(2, 0, 1), fill_value=value)
        agree("full", shape=3, fill_value=value, dtype=np.float16)
    with pytest.raises(errors.InvalidTensor):
        ops.call("full", shape=[1], fill_value=300, dtype="uint8")
    with pytest.raises(errors.InvalidValue):
        ops.call("arange", stop=3, step=0)


def test_descending_order_is_stable_with_nan_first():
    for x in samples(list(DType)):
        if x.ndim == 1:
            order = sorted(range(x.size), key=lambda i, x=x: (x[i] == x[i], 0 if x[i] != x[i] else -float(x[i]), i))
            assert ops.call("argsort", x, descending=True).tolist() == order
            assert_same_values(ops.call("sort", x, descending=True), x[order])
        for axis in range(x.ndim):
            for k in {0, x.shape[axis] // 2, x.shape[axis]}:
                values, indices = ops.call("top_k", x, k=k, axis=axis)
                assert_same_bits(indices, ops.call("argsort", x, axis=axis, descending=True).take(range(k), axis))
                assert_same_bits(values, np.take_along_axis(x, indices, axis))


def test_indexing():
    x = np.arange(24.0).reshape(2, 3, 4)
    agree("take", x, [23, -24])
    agree("take_along_axis", x, np.array([[[2], [-1]]]), axis=1)
    agree("take_along_axis", x[:1], np.array([[[3]], [[0]]], np.uint8), axis=2)
    assert ops.call("scatter_add", [0, 0, 0], [2, 0, -1], [1, 10, 100]).tolist() == [10, 0, 101]
    assert ops.call("scatter_add", np.zeros((2, 2)), [1, 1], [[1, 2], [3, 4]]).tolist() == [[0, 0], [4, 6]]
    assert ops.call("scatter_add", np.zeros((2, 2)), [[1, 1], [0, 1]], 1, axis=1).tolist() == [[0, 2], [1, 1]]
    assert_same_bits(ops.call("getitem", x, key=[-1, None, "...", [None, None, -2]]), x[-1, None, ..., ::-2])


@pytest.mark.parametrize("index", [[3], [-4], [-(2**63)], np.array([2**64 - 1], np.uint64)])
def test_an_index_out_of_range_is_refused(index):
    for op, rest in (("take", []), ("take_along_axis", []), ("scatter_add", [1])):
        with pytest.raises(errors.InvalidValue, match=f"numpy.{op}: an index is out of range"):
            ops.call(op, [1, 2, 3], index, *rest)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_float])
def test_functions_that_numpy_lacks(dtype):
    x = np.array([[-1000, -20, -1, 0, 0.5, 20], [1000, 1000, -np.inf, 3, 2, 1]], dtype.numpy)
    wide = x.astype(float)
    shifted = wide - wide.max(-1, keepdims=True)
    log_softmax = shifted - np.logaddexp.reduce(shifted, -1, keepdims=True)
    oracles = {"erf": np.vectorize(math.erf)(wide), "softmax": np.exp(log_softmax), "log_softmax": log_softmax}
    for name, exact in (oracles | {"sigmoid": np.exp(-np.logaddexp(0, -wide))}).items():
        expected = exact.astype(dtype.numpy)
        assert_close(ops.call(name, x), expected, scale=1 if name == "log_softmax" else 0)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_integer])
def test_saturating_add(dtype):
    x = edges(dtype)
    expected = np.clip(x.astype(object)[:, None] + x.astype(object), *dtype.bounds).astype(dtype.numpy)
    assert_same_bits(ops.call("saturating_add", x[:, None], x), expected)
