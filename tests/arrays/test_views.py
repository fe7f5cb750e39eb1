"""Views, copies and scalars, held to NumPy by running the same lines on both."""

import numpy as np
import pytest

import tensorops.array_api as xp
from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.array_api import running

X = np.arange(1.0, 13).reshape(3, 4)

PROGRAMS = [
    "x[0][1] = 9; y = x[0]",
    "for y in x: y /= y.sum()",
    "y = x.T; y[0] = 5; x[1] = 6",
    "y = x.ravel(); y[0] = 7; x += 1",
    "y = x.T.ravel(); y[0] = 7; x[1] = 0",
    "y = x[:, ::2].reshape(-1); y[0] = 7",
    "y = x[:, :2].reshape(-1); y[0] = 7",
    "z = x.T * 2; y = z.ravel(); z.T.ravel()[1] = 0; y[2] = -1; x = z",
    "y = (x.T + x.reshape(4, 3)).reshape(-1); y[0] = 7",
    "z = x.reshape(3, 2, 2).transpose(1, 0, 2); x = z @ z.mT; y = x.transpose(1, 0, 2).reshape(3, 6); y += 1",
    "z = x.reshape(1, 3, 2, 2).transpose(0, 2, 3, 1); x = z @ z.mT; y = x.ravel(); y += 1",
    "y = x.flatten(); y[0] = 7; ns.reshape(x, (-1,), copy=True)[1] = 7",
    "y = x[[0, 1]]; y[0] = 7",
    "y = x[x[:, 0].argmax()]; y[0] = 7; x[2, 1] = 8",
    "y = x[ns.asarray(1)]; y[0] = 7",
    "y = x[x > 4]; y[1:][::2] = 0; y.reshape(2, -1)[1] += 1",
    "y = np.split(x, 2, axis=1)[1]; y += 1; x *= 2",
    "y = ns.broadcast_to(x[0], (2, 4)); x += 1",
    "y, _ = ns.broadcast_arrays(x[0], x); x += 1",
    "y = np.diag(x); x[1] = 0",
    "y = np.lib.stride_tricks.sliding_window_view(x, 2, 1); x -= 1",
    "y = np.fliplr(x); y[0, 0] = 0",
    "y = ns.real(x); y[0] = 0",
    "y = np.cumsum(x, 1, out=x[::-1]); y[0] = 0",
    "y = x.copy(); np.divmod(x, 5, out=(x, y))",
    "y = x[1]; np.place(y, y > 6, [0]); y.put([0], [3]); np.nan_to_num(x, copy=False)[0] = 0",
    "y = x.T[1:]; y *= -1; y.sort(); x[0].fill(2)",
    "y, z = x[0], x[1]; x[0] = z; y *= 2; x[1] = y",
    "y = x.max(); z = y; z *= 0.5",
    "y = x[0, 0]; z = y; z += 1; x[0, 0] = 5",
    "y = x.sum(); y += x[0]",
    "y = ns.asarray(1.0); z = y; z += 1; y[...] *= 3",
    "y = x[0, 0, ...]; y += 1; x *= 2",
    "z = x.sum(); y = ns.asarray(z); y += 1; x[0] = z",
    "y = ns.zeros(()); z = y; z += 1",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_as_numpy(program):
    actual, expected = ({"np": np, "ns": ns, "x": ns.asarray(X.copy())} for ns in (xp, np))
    for names in (actual, expected):
        exec(program, names)
    for name in "xy":
        assert_same_bits(np.asarray(actual[name]), np.asarray(expected[name]))


@pytest.mark.parametrize(
    ("program", "kind", "said"),
    [
        ("x.max()[...] = 0", TypeError, "scalar"),
        ("np.add(1, 2, out=x.max())", TypeError, "scalar"),
        ("xp.broadcast_to(x, (2, 3, 4))[0] = 0", ValueError, "read-only"),
        ("np.diagonal(x)[0] = 0", ValueError, "read-only"),
        ("y = x[:, [0, 2]]; z = y.ravel(); y[0] = 0", errors.InvalidRequest, r"flatten\(\)"),
        ("np.einsum('ij->ji', x)[0] = 0", errors.InvalidRequest, "einsum"),
    ],
)
def test_a_write_that_could_be_lost_is_refused(program, kind, said):
    with pytest.raises(kind, match=said):
        exec(program, {"np": np, "xp": xp, "x": xp.asarray(X)})


def test_shared_memory_is_read_and_written_at_the_line():
    data = X.copy()
    x = xp.asarray(data, copy=False)
    before, column = x + 0, x[:, 0]
    data[0] = 0
    column[1] = -1
    assert (before.tolist(), column.tolist(), data[1, 0]) == (X.tolist(), [0, -1, 9], -1)
    assert np.asarray(x, copy=False) is data


def test_memory_that_cannot_change_is_not_copied(monkeypatch):
    data, sent, run = np.frombuffer(X.tobytes()), [], running.local.run_nodes
    monkeypatch.setattr(running.local, "run_nodes", lambda *call: sent.extend(call[1].values()) or run(*call))
    assert float(xp.sum(xp.asarray(data, copy=False))) == 78
    assert np.shares_memory(sent[0], data)


def test_a_write_into_computed_values_does_not_reach_the_array():
    x = xp.asarray(X) + 1
    for _ in range(2):
        np.asarray(x)[:] = xp.compute(x)[0][:] = 0
        if (exported := np.from_dlpack(x)).flags.writeable:  # In NumPy 2.2.0 it never is.
            exported[:] = 0
    assert_same_bits(np.asarray(x), X + 1)
    assert not np.from_dlpack(x, copy=False).flags.writeable


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("copy", [True, False])
def test_a_shuffle_does_not_repeat_rows(copy):
    x = xp.asarray(np.arange(12).reshape(6, 2), copy=copy)
    x[0] = x[1]
    x[1] = x[0]
    assert x[:2].tolist() == [[2, 3], [2, 3]]
    with pytest.raises(ValueError, match="permutation"):
        np.random.default_rng(0).shuffle(x)
    np.random.default_rng(0).shuffle(vector := xp.arange(6))
    assert vector.tolist() == np.random.default_rng(0).permutation(6).tolist()


def test_a_frozen_array_is_not_copied():
    data = np.arange(6.0)
    data.flags.writeable = False
    assert xp.asarray(data, copy=False)._node.form.values is data


@pytest.mark.parametrize("copy", [True, False])
def test_which_arrays_may_share_memory(copy):
    def answers(x, data):
        return [np.may_share_memory(other, x) for other in (x, x.T[1], x + 0, x.copy(), x[0, 0], data, X)]

    data = X.copy()
    assert answers(xp.asarray(data, copy=copy), data) == answers(np.asarray(data, copy=copy), data)
