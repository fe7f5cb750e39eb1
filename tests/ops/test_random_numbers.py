"""Random ops: their numbers, and what those depend on."""

import math

import numpy as np
import onnx
import pytest

from support import random_numbers
from support.diffs import diff_of
from support.engines import arrays, compiling_engine, engine_with, graph_of
from support.random_numbers import KNOWN_ANSWERS, SEED, formulas, fractions
from support.tensors import assert_same_bits
from tensorops import errors, ops
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value, elementwise
from tensorops.ops.planning.plan import make_plan
from tensorops.schemas import seeds
from tensorops.schemas.dtypes import DType

N = 20_000


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine()


def draw(engine, expr, seed=SEED, **inputs):
    return arrays(engine, graph_of(engine, expr=expr, inputs=inputs, seed=seed))


def load(folder, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 22]> g {text}'), folder / "m.onnx")
    return ops.load(folder / "m.onnx")


def test_the_generator_gives_the_known_answers(reference, compiled):
    keys, counters, answers = np.array(KNOWN_ANSWERS * 13, np.uint64).T
    leaves = (Value(Structural.INPUT, (), DType.UINT64, keys.shape, {"name": name}) for name in (0, 1))
    plan = make_plan([elementwise(Elementwise.THREEFRY, *leaves)], reference.limits)
    for engine in (reference, compiled):
        assert_same_bits(*engine.backend.compile(plan)({0: keys.copy(), 1: counters.copy()}), answers)
    assert all(random_numbers.threefry(key, counter) == answer for key, counter, answer in KNOWN_ANSWERS)


@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), formulas())
def test_each_op_follows_its_formula(op, inputs, attrs, expected):
    actual = ops.call(op, *inputs, seed=SEED, **attrs)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, 4 * np.finfo(expected.dtype).eps, strict=True)
    else:
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("expr", "below"),
    [
        (f"uniform(-1, 3, {N})", lambda x: (x + 1) / 4),
        (f"normal(1, 3, {N})", lambda x: (1 + math.erf((x - 1) / 3 / 2**0.5)) / 2),
        (f"normal(size={N}, dtype=float32)", lambda x: (1 + math.erf(x / 2**0.5)) / 2),
        (f"integers(0, 3 << 61, {N})", lambda x: x / (3 << 61)),
    ],
)
def test_kolmogorov_and_smirnov_s_test(reference, expr, below):
    ordered = np.sort(*draw(reference, expr))
    assert abs([*map(below, ordered.tolist())] - np.arange(N) / N).max() < 1.63 / N**0.5  # at the 1% level


def test_classes_come_as_often_as_they_should(reference):
    p = np.array([0, 0.1, 0.6, 0, 0.3, 0])
    picks, flips = draw(reference, f"categorical(log(p) + 900, {N}), bernoulli(p, ({N}, 6))", p=p)
    for counts in (np.bincount(picks, minlength=6), flips.sum(0)):
        assert (abs(counts - N * p) <= 3 * np.sqrt(N * p * (1 - p))).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_never_gives_the_upper_bound(reference, dtype):
    (x,) = draw(reference, f"uniform(1, 2, {N}, dtype={dtype})")
    assert (x.dtype.name, x.min(), x.max() < 2) == (dtype, 1, True)


@pytest.mark.slow
def test_kernels_give_the_reference_s_bits_at_every_size(reference, compiled):
    expr = "normal(x), normal(astype(x, float64)), uniform(x, 9), integers(astype(x, int8), 99), categorical(x / 0.7)"
    for size in range(30, 39):  # The later ones have symbolic sizes.
        x = np.linspace(-3, 3, 5 * size, dtype="f4").reshape(size, 5).T
        for ours, right in zip(draw(compiled, expr, size, x=x), draw(reference, expr, size, x=x), strict=True):
            assert_same_bits(ours, right)


@pytest.mark.parametrize(
    ("expr", "error"),
    [
        ("uniform(2, 1)", errors.InvalidValue),
        ("uniform(0, 1e5, dtype=float16)", errors.InvalidValue),
        ("uniform(dtype=int8)", errors.DTypeUnsupported),
        ("normal(0, [1, -1])", errors.InvalidValue),
        ("normal([1, 2], size=3)", errors.ShapeMismatch),
        ("normal(size=-1)", errors.ShapeMismatch),
        ("normal(size=(1000000, 1000000))", errors.LimitExceeded),
        ("onnx.Multinomial([[0.0]], sample_size=1e300)", errors.LimitExceeded),
        ("integers(3, 3)", errors.InvalidValue),
        ("integers(257, dtype=uint8)", errors.InvalidValue),
        ("bernoulli([0.5, nan])", errors.InvalidValue),
        ("categorical([[0, 1], [-inf, -inf]])", errors.InvalidValue),
        ("categorical([0, inf])", errors.InvalidValue),
        ("categorical(zeros((2, 0)))", errors.ShapeMismatch),
        ("onnx.RandomNormalLike([1, 2])", errors.DTypeUnsupported),
        ("onnx.Dropout([1.0], 1.0, True)", errors.InvalidValue),
    ],
)
def test_refusals(expr, error):
    with pytest.raises(error):
        ops.evaluate(expr)


def test_nodes_are_numbered_as_written_whatever_runs(reference):
    first, second, third = (fractions([5], draw=number) for number in range(3))
    a, b, c = draw(reference, "a = b = uniform(size=5); a - b, uniform(size=5), uniform(size=5)")
    assert (a.tolist(), b.tolist(), c.tolist()) == ([0] * 5, second.tolist(), third.tolist())
    nodes = [{"name": name, "op": "uniform", "attrs": {"size": 5}} for name in "abc"]
    nodes[1]["when"] = "taken"
    for taken, name, expected in ((True, "a", first), (True, "b", second), (True, "c", third), (False, "c", third)):
        call = graph_of(reference, nodes=nodes, inputs={"taken": taken}, outputs=[name], seed=SEED)
        assert_same_bits(*arrays(reference, call), expected)


def test_a_new_seed_plans_nothing(monkeypatch):
    engine, expr = engine_with(), "onnx.ConstantOfShape(integers(2, 3, size=1)) + onnx.RandomUniform(shape=2)"
    first = [draw(engine, expr, seed)[0].tolist() for seed in range(8)]
    monkeypatch.setattr(engine, "_plan_stage", None)
    assert draw(engine, expr, 8)[0].tolist() not in first


def test_repeated_calls_in_process_heed_their_seeds():
    x = np.zeros(5)
    for sample in (
        lambda **seed: ops.call("uniform", x, **seed),
        lambda **seed: ops.evaluate("uniform(x)", x=x, **seed),
    ):
        for seed in (1, np.int64(2), 1, 0):
            assert_same_bits(sample(seed=seed), fractions([5], seed=int(seed)))
        assert len({sample().tobytes() for _ in range(4)}) == 4
        for bad in (-1, 2**53, 0.5, True, "1"):
            with pytest.raises(errors.InvalidRequest, match="seed"):
                sample(seed=bad)


def test_an_input_may_still_be_named_seed():
    assert ops.evaluate("seed + 1", seed=np.int64([-4])).tolist() == [-3]
    assert_same_bits(ops.evaluate("uniform(size=2)  # by seed", seed=SEED), fractions([2]))


def test_a_node_s_own_seed_holds_unless_the_call_gives_one(tmp_path):
    text = "(double[N] x) => (double[N] own, double[N] free) { own = RandomUniformLike<seed = 7.0>(x)"
    model, x = load(tmp_path, text + " free = RandomUniformLike(x) }"), np.zeros(5)
    runs = [model.run([x]) for _ in range(3)]
    assert len({run.seed for run in runs}) == len({run["free"].tobytes() for run in runs}) == 3
    for run in runs:
        assert_same_bits(run["own"], fractions([5], seed=7))
        np.testing.assert_equal(model.run([x], seed=run.seed), run)
    assert_same_bits(model.run([x], seed=8)["own"], fractions([5], seed=8))
    assert seeds.derived(runs[0].seed, "a") in seeds.DRAWN
    assert seeds.derived(8, "a") not in seeds.DRAWN


def test_dropout_draws_only_if_it_may_train(tmp_path):
    x = np.ones(50, "f4")
    assert load(tmp_path, "(float[N] x) => (float[N] y) { y = Dropout(x) }").run([x], seed=1).seed is None
    model = load(tmp_path, "(float[N] x, bool t) => (float[N] y, bool[N] mask) { y, mask = Dropout(x, , t) }")
    y, mask = model.run([x, True], seed=SEED).values()
    assert_same_bits(mask, fractions([50]) < 0.5)
    assert_same_bits(y, 2 * x * mask)
    assert_same_bits(model.run([x, False])["y"], x)


def looped(engine, body, count, carry, stack, *inputs):
    node = {"name": "n", "op": "loop", "inputs": [count, *inputs], "outputs": ["last", "rows"]}
    node["attrs"] = {"body": body, "carry": carry, "stack": stack}
    return arrays(engine, graph_of(engine, nodes=[node], outputs=["last", "rows"], seed=SEED))


def test_each_iteration_draws_anew_whether_or_not_shapes_change(reference, compiled):
    fixed = {"inputs": ["x"], "expr": "u = uniform(size=3); y = x + u"}
    growing = {"inputs": ["x"], "expr": "u = uniform(size=3); y = concat([x, u])"}
    first = random_numbers.threefry(0, 0)
    expected = np.array([fractions([3], draw=first + turn * 2**32) for turn in range(6)])
    for engine in (reference, compiled):
        for body, last in ((fixed, expected.cumsum(0)[-1]), (growing, np.append([0, 0, 0], expected))):
            carried, rows = looped(engine, body, 6, {"x": "y"}, ["u"], np.zeros(3))
            assert_same_bits(rows, expected)
            assert_same_bits(carried, last)


def test_nested_loops_never_repeat_a_number(reference):
    inner = {"body": {"inputs": ["x"], "expr": "u = stack([uniform(), uniform()])"}, "stack": ["u"]}
    nodes = [{"name": name, "op": "loop", "inputs": [3, "x"], "attrs": inner} for name in "ab"]
    nodes.append({"name": "both", "op": "stack", "inputs": ["a", "b"]})
    _, rows = looped(reference, {"inputs": ["x"], "nodes": nodes}, 4, {"x": "x"}, ["both"], 0.0)
    assert len(np.unique(rows)) == rows.size == 4 * 2 * 3 * 2


def test_a_node_with_its_own_seed_draws_anew_in_a_model_s_loop(tmp_path):
    body = "b (int64 i, bool c) => (bool d, float[2] u) { d = Identity(c) u = RandomNormal<shape = [2], seed = 1.5>() }"
    model = load(tmp_path, f"(int64 n) => (float[N, 2] y) {{ y = Loop<body = {body}>(n, ) }}")
    rows = model.run([5])["y"]
    assert len(np.unique(rows)) == 10
    assert_same_bits(model.run([3])["y"], rows[:3])


def test_a_diff_gives_both_sides_one_seed():
    model, other = ({"expr": f"y = x * {factor}; z = normal(y); z + 1"} for factor in (1, 2))
    assert diff_of(model, [np.ones(4)], model)["agree"]
    reply = diff_of(model, [np.ones(4)], other, seed=5)
    assert reply["seed"] == 5
    assert [(layer["count"], layer["own_count"]) for layer in reply["layers"]][-1] == (4, 0)
