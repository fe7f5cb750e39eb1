import pickle

import numpy as np
import pytest

import tensorops.array_api as xp
from support.tensors import assert_close, assert_same_bits
from tensorops import errors
from tensorops.array_api import numpy_functions, running
from tensorops.array_api.graph import Node, Parameter
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import UNKNOWN, Tensor

X = np.array([[1.5, -2, 3], [4, 0.5, -6]])


@pytest.fixture
def calls(monkeypatch):
    made, run = [], running.local.run_nodes
    monkeypatch.setattr(running.local, "run_nodes", lambda *request: made.append(request) or run(*request))
    return made


def free(*shape, dtype=DType.FLOAT32):
    form = Tensor(dtype, tuple(UNKNOWN if size is None else size for size in shape))
    return xp.Array(Node(form, Parameter("x"), is_traced=True))


def test_nothing_runs_until_values_are_needed_and_then_one_call_does(calls):
    x = xp.asarray(X, dtype=xp.float32)
    y = xp.sum(xp.where(x > 0, x, 0) @ x.T, axis=0)
    assert (y.shape, y.dtype, y.size, y.ndim, y.device, len(y)) == ((2,), xp.float32, 2, 1, "cpu", 2)
    assert (repr(y), calls) == ("Array(<lazy>, shape=[2], dtype=float32)", [])
    first, again, given = xp.compute(y, y, x)
    assert len(calls) == 1
    assert first.tolist() == again.tolist() == (X.clip(0) @ X.T).sum(0).tolist()
    assert not np.shares_memory(first, again)
    given[:] = 0
    assert np.from_dlpack(x + 0).tolist() == x.tolist() == X.tolist()
    best = xp.argmax(x[:, 0])
    assert (bool(y[0] > 0), float(x[0, 0]), int(best), "ab"[best], f"{x[0, 0]:.2f}") == (True, 1.5, 1, "b", "1.50")


def test_data_is_copied_unless_that_is_declined():
    data = X.copy()
    copied, operand, shared = xp.asarray(data), xp.zeros(3) + data, xp.asarray(data, copy=False)
    data[:] = 0
    assert [each.tolist() for each in xp.compute(copied, operand, shared[::1])] == [X.tolist()] * 2 + [data.tolist()]
    np.asarray(copied)[:] = np.asarray(copied.T)[:].T[:] = 0
    assert copied.tolist() == X.tolist()
    with pytest.raises(ValueError, match="copy"):
        xp.asarray(data, dtype=xp.int8, copy=False)


def test_lists_of_arrays_stay_lazy(calls):
    x = xp.asarray(X)
    y = xp.asarray([[x[0, 0], 2], [xp.max(x), x[1, 2]]])
    assert not calls
    assert y.tolist() == [[1.5, 2], [4, -6]]


@pytest.mark.parametrize(
    ("make", "kinds", "said"),
    [
        (lambda x: x + xp.ones(2), (errors.ShapeMismatch, ValueError), r"\[2, 3\] and \[2\]"),
        (lambda x: x @ x, (errors.ShapeMismatch, ValueError), "inner sizes"),
        (lambda x: x & 1, (errors.DTypeUnsupported, TypeError), "float64"),
        (lambda x: xp.sum(x, axis=2), (errors.ShapeMismatch,), "axis 2"),
        (lambda x: x.astype(xp.int8) + 300, (errors.InvalidTensor,), "int8"),
        (lambda x: x.astype(xp.int8).__iadd__(0.5), (errors.DTypeMismatch, TypeError), "cannot go into"),
        (lambda x: x[0].__iadd__(x), (errors.ShapeMismatch,), "cannot go into"),
        (lambda x: x[:1].__iadd__(x), (errors.ShapeMismatch,), "broadcast"),
        (lambda x: x * 1j, (errors.InvalidTensor,), "complex128"),
        (lambda x: x + "a", (TypeError,), "unsupported operand"),
        (lambda x: xp.asarray(["a"]), (errors.InvalidTensor,), "not supported"),
        (lambda x: xp.asarray(np.ma.masked_array([1], [True])), (errors.InvalidTensor,), "mask"),
        (lambda x: xp.zeros(2, dtype=complex), (errors.InvalidTensor, TypeError), "complex128"),
        (lambda x: x.to_device("tpu"), (errors.InvalidRequest,), "not a device"),
        (lambda x: x.to_device("ipu:0") + x.to_device("ipu:1"), (errors.PlacementMismatch,), "same device"),
        (lambda x: bool(x > 0), (errors.RankMismatch, ValueError), "xp.any"),
        (lambda x: xp.call("onnx.Add", x, x.astype(xp.int8)), (errors.DTypeMismatch,), "onnx.Add"),
        (lambda x: xp.call("clip", x, max=x), (errors.InvalidRequest,), "by position"),
        (lambda x: np.add(x, 1, out=x.astype(xp.int8)), (errors.DTypeMismatch, TypeError), "cannot go into"),
        (lambda x: np.shares_memory(x, x[0]), (TypeError,), "no addresses"),
        (lambda x: np.asarray(x, copy=False), (ValueError,), "copy is False"),
        (lambda x: xp.reshape(x.T, (-1,), copy=False), (ValueError,), "copy is False"),
        (lambda x: x[:, ::-1].ravel("K"), (ValueError,), "order 'K'"),
        (lambda x: x.astype(xp.int8).__setitem__(0, [1, 2, 300]), (OverflowError,), "int8"),
        (lambda x: free(None, 3) + xp.ones(2), (errors.ShapeMismatch,), r"\[\?, 3\] and \[2\]"),
        (lambda x: xp.compute(x, client="localhost"), (TypeError,), "Client"),
        (lambda x: xp.unstack(free(None)), (errors.InvalidGraph,), "no value"),
        (lambda x: free(None).squeeze(), (errors.InvalidGraph,), "not known yet"),
    ],
)
def test_a_mistake_raises_where_it_is_made(make, kinds, said):
    with pytest.raises(kinds[0], match=said) as caught:
        make(xp.asarray(X))
    assert all(isinstance(caught.value, kind) for kind in kinds)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: free(None, 3) * free(None, 1), (None, 3)),
        (lambda: free(None, None) + xp.ones(11), (None, 11)),
        (lambda: free(None, None) @ xp.ones((11, 13)), (None, 13)),
        (lambda: xp.concat([free(None, None, None), free(None, None, 11)]), (None, None, 11)),
        (lambda: xp.reshape(free(None), (-1, 11)), (None, 11)),
        (lambda: xp.reshape(free(None, None), (11, 13)), (11, 13)),
        (lambda: xp.reshape(free(None, 4), (11, 12)), (11, 12)),
        (lambda: free(None)[:5], (None,)),
        (lambda: free(None)[100_000:], (None,)),
        (lambda: free(None, None)[100_000], (None,)),
        (lambda: xp.squeeze(free(None, None), 0), (None,)),
        (lambda: xp.top_k(free(None, None), 7).values, (None, 7)),
        (lambda: xp.max(free(None, 2), axis=0), (2,)),
        (lambda: free(None, 2)[free(None, dtype=DType.BOOL)], (None, 2)),
        (lambda: free(None, None)[:, np.ones(11, bool)], (None, None)),
        (lambda: xp.repeat(free(3, 2), free(3, dtype=DType.INT64), axis=0), (None, 2)),
    ],
)
def test_sizes_that_follow_from_free_ones(make, shape):
    assert tuple(size if isinstance(size, int) else None for size in make().shape) == shape


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: xp.ones(9)[:n],
        lambda x, n: X[n:],
        lambda x, n: [1, 2][:: x.size],
        lambda x, n: x.reshape(n, -1),
        lambda x, n: xp.zeros(x.shape),
        lambda x, n: xp.arange(0, n),
        lambda x, n: xp.eye(2, n),
        lambda x, n: xp.sum(x, axis=n),
        lambda x, n: xp.clip(x, max=n),
        lambda x, n: x / n,
        lambda x, n: 2 * n,
        lambda x, n: n == 1,
        lambda x, n: n in {1, 2},
        lambda x, n: n or 1,
        lambda x, n: x.shape == free(None, 2).shape,
        lambda x, n: np.prod(x.shape),
        lambda x, n: X[: xp.broadcast_shapes(x.shape, (2,))[0]],
    ],
)
def test_a_free_size_cannot_be_misread(use):
    x = free(None, 2)
    with pytest.raises(errors.TensorOpsError, match="not known until the graph runs"):
        use(x, x.shape[0])


def test_a_size_that_depends_on_data_is_computed_in_process():
    x = xp.asarray(X)
    positive = x[x > 0]
    assert float(xp.mean(positive)) == X[X > 0].mean()
    assert (len(positive), positive.shape, x[x > 9].size) == (4, (4,), 0)
    assert [float(each) for each in x[x < 0]] == [-2, -6]
    values, counts = xp.unique_counts(xp.asarray([3, 1, 3]))
    assert xp.repeat(values, counts).tolist() == [1, 3, 3]


def test_dtype_functions_know_the_16_bit_floats():
    assert xp.result_type(xp.bfloat16, xp.float16) == xp.float32
    assert xp.result_type(xp.ones(1, dtype=xp.bfloat16), 1.5, xp.int8) == xp.bfloat16
    assert (xp.finfo(xp.bfloat16).eps, xp.isdtype(xp.bfloat16, "real floating")) == (2**-7, True)


WRITTEN_FOR_NUMPY = [
    lambda x: np.exp(x - x.max(-1, keepdims=True)) / np.sum(np.exp(x), axis=-1, keepdims=True),
    lambda x: (X + x) * np.float32(2) - 2**x // 1 % 3 + abs(-x),
    lambda x: (x - x.mean(0)) / x.std(0, ddof=1) + x.var() + x.prod() + x.min(),
    lambda x: np.where(np.isfinite(x) & (x > 0), np.clip(x, 1, None), x.clip(max=-3)),
    lambda x: np.where(x > 0)[1] + np.nonzero(x > 0)[0] + np.argwhere(x > 0)[:, 0],
    lambda x: np.concatenate([x, X], 1).reshape(3, -1).transpose().swapaxes(0, 1).ravel().cumsum(),
    lambda x: np.stack([np.dot(x, x.T), x.dot(X.T), np.tensordot(x, x, (1, 1)), np.einsum("ij,kj", x, x)]),
    lambda x: np.outer(x, np.dot(2, x[0])) + np.cumprod(x)[:, None] + np.median(x),
    lambda x: np.take_along_axis(x, x.argsort(), 1) + np.sort(x, None)[:3] + np.take(x, [0, 5, 2]),
    lambda x: np.roll(np.flip(np.tile(np.repeat(x, 2, 0), 2)), 1) + np.diff(np.triu(x)).sum(),
    lambda x: np.full_like(x, 2) + np.zeros_like(x, int) + np.isin(x, [3, 4]) + np.searchsorted([0, 2], x),
    lambda x: np.moveaxis(np.expand_dims(np.copy(x), 0), 0, 2).squeeze() + np.broadcast_to(np.round(x[0]), (2, 3)),
    lambda x: np.isin(x.astype(np.float32) / 5, 0.1) + (x == None) + (x[0] != range(3)),  # noqa: E711
    lambda x: np.stack([x.astype(np.float32)[0, 0], 0.1]) + x.T.ravel("K")[:2] + x.reshape(3, 2, order="F"),
    lambda x: np.amax(x) + np.nanmean(x, 1) + x.argmax(1) + np.count_nonzero(x) + np.shape(x)[1] + (x > 0).all(),
]


@pytest.mark.parametrize("function", WRITTEN_FOR_NUMPY)
def test_numpy_functions_and_methods_stay_lazy(function, calls):
    result = function(xp.asarray(X))
    assert (type(result), calls) == (xp.Array, [])
    assert_close(np.asarray(result), function(X))


def test_numpy_computes_what_no_op_does(calls):
    x = xp.asarray(X) + 0
    assert np.linalg.norm not in numpy_functions.FUNCTIONS
    assert np.linalg.norm(x) == np.linalg.norm(X)
    assert_same_bits(np.sum(x, where=x > 0), np.sum(X, where=X > 0))
    assert len(calls) == 2  # x, and then the mask
    assert_same_bits(np.add.reduce(x), X.sum(0))
    total = np.zeros_like(X)
    total += x
    assert_same_bits(total, X)


def test_ops_beyond_the_standard():
    x = xp.asarray(X, dtype=xp.float32)
    assert [part.tolist() for part in xp.top_k(x, 1)] == [[[3], [4]], [[2], [0]]]
    assert xp.call("tflite.select", [True, False], x, 0).tolist() == [[1.5, -2, 3], [0, 0, 0]]
    assert not xp.any(xp.eye(2, k=-(2**70)))
    assert xp.call("pad", x, [[0, 1], [0, 0]]).shape == (3, 3)
    assert_close(np.asarray(xp.softmax(xp.asarray(X))), np.exp(X) / np.exp(X).sum(-1, keepdims=True))
