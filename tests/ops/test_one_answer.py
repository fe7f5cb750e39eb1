"""No bit of a result depends on the batch, zeros at the end, the layout, the threads or which tensors are asked for."""

import math
from fractions import Fraction

import numpy as np
import pytest

from support.engines import arrays, compiling_engine, evaluate, run
from support.tensors import assert_same_bits, strided
from tensorops import ops
from tensorops.ops import selftest
from tensorops.ops.selftest.cases import CASES
from tensorops.ops.settings import EngineSettings
from tensorops.service.cli import main

MODELS = [case for case in CASES if case.is_model]


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine()


def normal(seed, *shape, dtype="f4"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def tree(terms):
    half = 1 << (len(terms) - 1).bit_length() >> 1
    return tree(terms[:half]) + tree(terms[half:]) if half else terms[0]


@pytest.mark.parametrize("length", [1, 3, 4, 7, 16, 17, 1023, 1024, 1025, 7 * 1024 + 5, 300_001])
def test_a_sum_has_the_order_that_the_manual_gives(compiled, tuned, reference, length):
    x = normal(length, length, dtype="f8")
    blocks = (x[start : start + 1024] for start in range(0, length, 1024))
    expected = np.array(tree([np.cumsum([0, *block[lane::16]])[-1] for block in blocks for lane in range(16)]))
    for engine in (compiled, tuned, reference):
        assert_same_bits(run(engine, "sum", x), expected)
        for columns in (3, 17) if length < 10**5 else (3,):
            table = np.repeat(x[:, None], columns, 1)
            for layout in (np.asarray, np.asfortranarray):
                assert_same_bits(run(engine, "sum", layout(table), axis=0), expected.repeat(columns))
                assert_same_bits(run(engine, "sum", layout(table.T), axis=1), expected.repeat(columns))


@pytest.mark.parametrize("length", [1, 255, 257, 3 * 2**14 + 300])
def test_a_product_has_the_order_that_the_manual_gives(compiled, reference, length):
    def run_of(pairs):
        total = 0.0
        for x, y in pairs:
            total = float(Fraction(x) * Fraction(y) + Fraction(total))
        return total

    a, b = normal(0, 2, length, dtype="f8")
    runs = [run_of(zip(a[at : at + 256], b[at : at + 256], strict=True)) for at in range(0, length, 256)]
    expected = np.array(tree([np.cumsum(runs[at : at + 64])[-1] for at in range(0, len(runs), 64)]))
    for engine in (compiled, reference):
        assert_same_bits(run(engine, "matmul", a, b), expected)


BY_ROWS = [
    "x @ w",
    "x @ w[:, 0]",
    "permute_dims(permute_dims(w) @ permute_dims(x))",
    "einsum('bi,bi->b', x, permute_dims(w[:, :1]))",
    "einsum('bi,ij->bj', x, w[:, :1])",
    "einsum('bi,ij,kj->bk', x, w, w[:2])",
    "vecdot(x, x)",
    "softmax(x) * var(x, axis=1, keepdims=True)",
    "sum(reshape(x, (-1, 20, 15)), axis=(1, 2))",
    "sum(permute_dims(x), axis=0)",
    "sin(x * 1e5) + abs(x) ** x",
    "onnx.LayerNormalization(x, w[:, 0])",
    "onnx.InstanceNormalization(reshape(x, (-1, 3, 10, 10)), w[0, :3], w[1, :3])",
    "onnx.Conv(reshape(x, (-1, 3, 10, 10)), reshape(w[:27], (-1, 3, 3, 3)), pads=[1, 1, 1, 1])",
    "onnx.ConvTranspose(reshape(x, (-1, 3, 10, 10)), reshape(w[:27], (3, -1, 3, 3)), strides=[2, 2])",
    "onnx.AveragePool(reshape(x, (-1, 3, 10, 10)), kernel_shape=[5, 4])",
]


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("expr", BY_ROWS)
@pytest.mark.slow
def test_a_row_gives_what_it_gives_alone(compiled, tuned, reference, expr, dtype):
    x, w = normal(1, 37, 300, dtype=dtype), normal(2, 300, 21, dtype=dtype)
    (together,) = evaluate(reference, expr, x=x, w=w)
    for engine, layout, rows in (
        (compiled, np.asarray, slice(None)),
        (compiled, np.asarray, slice(5, 6)),
        (compiled, np.asfortranarray, slice(30, 33)),
        (tuned, strided, slice(8, 25)),
    ):
        assert_same_bits(*evaluate(engine, expr, x=layout(x[rows]), w=layout(w)), together[rows])


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))])
def test_zeros_at_the_end_and_threads_change_no_bit(compiled, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([int(2 ** rng.uniform(0, most)) for most in (12, 6, 3)])
    x, axes = normal(seed, *shape, dtype="f8"), np.flatnonzero(rng.random(3) < 0.5).tolist() or [int(np.argmax(shape))]
    padded = np.pad(x, [(0, rng.integers(0, 2 * size + 20) * (axis in axes)) for axis, size in enumerate(shape)])
    alone = compiling_engine(threads=1)
    assert_same_bits(run(compiled, "sum", padded, axis=axes), run(alone, "sum", x, axis=axes))
    a, b = normal(seed, 2, 5, int(2 ** rng.uniform(0, 16)))
    wide = np.pad([a, b], [(0, 0), (0, 0), (0, int(2 ** rng.uniform(0, 16)))])
    assert_same_bits(run(compiled, "matmul", wide[0], wide[1].T), run(alone, "matmul", a, b.T))


@pytest.mark.parametrize(("length", "padded"), [(1, 9), (5, 16), (12, 300)])
def test_a_masked_sentence_gives_what_it_gives_alone(compiled, length, padded):
    expr = """
        scores = (x @ w) @ matrix_transpose(x) * 0.01 + (1 - mask[:, None]) * -3e38
        h = onnx.LayerNormalization(x + softmax(scores) @ x, w[0])
        sum(h * mask[:, :, None], axis=1) / sum(mask, axis=1, keepdims=True)
    """
    x, w, mask = normal(0, 3, padded, 40), normal(1, 40, 40), np.ones((3, padded), "f4")
    mask[1, length:] = 0
    (alone,) = evaluate(compiled, expr, x=x[1:2, :length], w=w, mask=mask[1:2, :length])
    assert_same_bits(evaluate(compiled, expr, x=x, w=w, mask=mask)[0][1:2], alone)


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case.title)
def test_asking_for_inner_tensors_changes_no_bit(compiled, case):
    expected = arrays(compiled, selftest.call_of(case))
    *statements, last = case.expr.strip().splitlines()
    asked = evaluate(compiled, "\n".join([*statements, f"{last}, h"]).strip(), **case.inputs())
    for pair in zip(asked[:-1], expected, strict=True):
        assert_same_bits(*pair)


def test_a_power_of_two_numbers_in_an_expression_is_ours_too():
    x = np.ones(1)
    assert_same_bits(ops.evaluate("x * 1.7 ** 91.3", x=x), ops.call("pow", x * 1.7, x * 91.3))


@pytest.mark.parametrize("how", ["max", "min"])
def test_of_two_zeros_a_scatter_keeps_the_later(reference, how):
    x, updates = np.float32([0.0, -0.0, -0.0]), np.float32([-0.0, -0.0, 0.0])
    result = run(reference, "onnx.ScatterElements", x, np.array([0, 1, 1]), updates, reduction=how)
    assert [math.copysign(1, each) for each in result] == [-1, 1, -1]


def test_the_short_selftest_passes(capsys):
    assert main(["selftest"]) == 0
    assert "all have the recorded bits" in capsys.readouterr().out


def test_the_selftest_names_a_call_that_has_other_bits(monkeypatch, capsys):
    monkeypatch.setattr("tensorops.ops.reference.multiply_add.RUN", 128)
    assert main(["selftest"]) == 1
    assert "a @ b of float32 [19, 300] [300, 41] has other bits in NumPy\n" in capsys.readouterr().out


@pytest.mark.slow
def test_every_recorded_call_has_its_bits():
    assert [*selftest.recorded()] == [case.name for case in CASES]
    assert not [*selftest.faults(CASES, EngineSettings())]
